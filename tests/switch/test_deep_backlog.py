"""A backlog that keeps the mover's window full is not mistaken for one that has run out."""

from benchmarks.messages import Destination
from benchmarks.scale.traffic import drain, fill
from tests.switch.operator import Operator

COUNT = 200_000


def test_the_flip_waits_for_all_of_it(start_on):
    proxy, queue = start_on("embedded", "rabbitmq"), Destination()
    operator, port = Operator(proxy), proxy.ports["stomp"]
    fill(port, queue, range(COUNT))
    operator.flip("rabbitmq")
    fill(port, queue, range(COUNT, COUNT + 1))
    operator.finish()
    drain(port, queue, COUNT + 1)
