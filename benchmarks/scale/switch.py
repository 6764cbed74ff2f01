"""What a switch costs a producer, and how fast it moves a backlog."""

import statistics
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from time import perf_counter, sleep

from tests.switch.operator import Operator

from ..clients.base import PATIENCE_SECONDS, Loop
from ..clients.stomp import StompClient
from ..messages import Destination, Failure, InOrder, Shape
from .figure import Figure
from .memory import flatness
from .traffic import drain, fill

BACKLOG = 1_000_000
RECEIPTED = Shape(durable=True, confirmed=True)
_CALM_SECONDS = 1
_POLL_SECONDS = 0.1


def pauses(backends, stage):
    """A producer waits for each receipt, and a consumer checks what comes, through each switch."""
    check, queue = InOrder(RECEIPTED), Destination()
    with stage.proxy(stage.urls(*backends)) as proxy, Loop() as loop, ThreadPoolExecutor() as aside:
        StompClient(loop, proxy.port()).subscribe(queue, RECEIPTED, check.take, acks=True)
        producer = StompClient(loop, proxy.port())
        send = producer.publisher(queue, RECEIPTED)

        def waits_during(work):
            waits = []
            while not work.done():
                number, start = producer.confirmed, perf_counter()
                send([number])
                loop.run_until(lambda number=number: producer.confirmed > number)
                waits.append((perf_counter() - start) * 1000)
            work.result()
            return waits

        def switch(target):
            Operator(proxy).switch(target)
            sleep(_CALM_SECONDS / 2)

        waits_during(aside.submit(sleep, _CALM_SECONDS))
        for source, target in pairwise(backends):
            calm = waits_during(aside.submit(sleep, _CALM_SECONDS))
            longest = max(waits_during(aside.submit(switch, target)))
            loop.run_until(lambda: check.count >= producer.confirmed)
            detail = f"before it: median {statistics.median(calm):.1f}, longest {max(calm):.0f}"
            yield Figure(f"{source} to {target}", longest, "ms", at_most=100, detail=detail)


def own_rates(stage, backend, count):
    """Messages per second that go into the backend through the proxy, and come out of it."""
    queue = Destination()
    with stage.proxy(stage.urls(backend)) as proxy:
        fill(proxy.port(), queue, range(1))
        return fill(proxy.port(), queue, range(1, count)), drain(proxy.port(), queue, count)


def move(proxy, target):
    """The seconds from the request to the flip, and the proxy's memory along the way."""
    operator, samples = Operator(proxy), []
    start = progressed = perf_counter()
    moved = 0
    operator.do(backend=target)
    while (status := operator.status())["phase"] != "linger":
        samples.append(proxy.resident())
        if (total := sum(queue["moved"] for queue in status["queues"])) > moved:
            moved, progressed = total, perf_counter()
        if perf_counter() - progressed > PATIENCE_SECONDS:
            raise Failure(f"the switch to {target} has stalled: {status}")
        sleep(_POLL_SECONDS)
    seconds = perf_counter() - start
    operator.finish()
    return seconds, samples


def backlog(stage):
    backends, queue, count = ("embedded", "rabbitmq", "kafka"), Destination(), stage.sized(BACKLOG)
    rates = {backend: own_rates(stage, backend, count // 4) for backend in backends}
    with stage.proxy(stage.urls(*backends)) as proxy:
        fill(proxy.port(), queue, range(count))
        for source, target in pairwise(backends):
            seconds, samples = move(proxy, target)
            rate, out, into = count / seconds, rates[source][1], rates[target][0]
            detail = f"{rate:,.0f}/s; out of {source} {out:,.0f}/s, into {target} {into:,.0f}/s"
            share = 100 * rate / min(out, into)
            yield Figure(f"{source} to {target}", share, "%", at_least=80, detail=detail)
            yield flatness(f"moving {count:,}", samples)
        drain(proxy.port(), queue, count)


MEASUREMENTS = {
    "pause-there-and-back": partial(pauses, ("embedded", "rabbitmq", "embedded")),
    "pause-onward": partial(pauses, ("rabbitmq", "kafka", "activemq", "artemis", "zeromq")),
    "backlog": backlog,
}
