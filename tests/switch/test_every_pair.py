"""Live traffic goes through a switch between every two backends."""

from itertools import pairwise, permutations

import pytest

from tests.switch.natives import left_on
from tests.switch.operator import Operator
from tests.switch.traffic import Traffic

MAIN = ("embedded", "rabbitmq", "activemq", "kafka", "zeromq")
# Going round five backends in strides of 1 to 4 takes each ordered pair once.
TOURS = [[MAIN[step * stride % 5] for step in range(6)] for stride in range(1, 5)]
TOURS.append(["rabbitmq", "artemis", "kafka", "artemis", "rabbitmq"])
assert set(permutations(MAIN, 2)) <= {pair for tour in TOURS for pair in pairwise(tour)}

DURABLE = {"id": "inbox", "durable": "true", "auto-delete": "false"}
QUEUES = ("work", "auto", "calls", "backlog")


def go_round(tour, sending, receiving, backend_url):
    subscriber = receiving.stomp()
    subscriber.subscribe("/topic/news.#", DURABLE)
    subscriber.disconnect()
    operator = Operator(sending)
    with Traffic(sending, receiving) as traffic:
        for source, target in pairwise(tour):
            traffic.flow()
            operator.flip(target)
            traffic.flow()
            operator.finish()
            assert left_on(source, backend_url(source), sending, QUEUES) == 0, (source, target)
        traffic.check()
    expected = [str(number) for number in range(traffic.sent)]
    for destination, headers in (("/queue/backlog", None), ("/topic/news.#", DURABLE)):
        reader = receiving.stomp()
        reader.subscribe(destination, headers)
        reader.send(destination.replace("#", "end"), "end")
        assert reader.texts_until("end") == expected


@pytest.mark.parametrize("tour", TOURS, ids="-".join)
def test_nothing_is_lost_repeated_or_reordered(tour, start_on, backend_url):
    proxy = start_on(*dict.fromkeys(tour))
    go_round(tour, proxy, proxy, backend_url)


# An embedded backend is one process's own, so a fleet goes round the others.
SHARED = MAIN[1:]
FLEET_TOURS = [
    [SHARED[index] for index in order]
    for order in ((0, 1, 2, 3, 0), (0, 3, 2, 1, 0), (0, 2, 0), (1, 3, 1))
]
FLEET_TOURS.append(["zeromq", "artemis", "zeromq"])
assert set(permutations(SHARED, 2)) <= {pair for tour in FLEET_TOURS for pair in pairwise(tour)}


@pytest.mark.parametrize("tour", FLEET_TOURS, ids="-".join)
def test_two_proxies_switch_together(tour, start_on, backend_url, control_store):
    first, second = start_on(*dict.fromkeys(tour), control_store=control_store)
    go_round(tour, second, first, backend_url)
