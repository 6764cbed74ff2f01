"""What one tenant's flood does to another tenant's round trips."""

import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from time import perf_counter

from ..clients.base import Loop
from ..clients.stomp import StompClient
from ..messages import Destination, InOrder
from ..rows import SMALL, Throughput
from .figure import Figure

CALLS_PER_SECOND = 200
QUOTA = 5000
_ROUNDS = 3
_SECONDS = 2
_LEAD_SECONDS = 0.3


def round_trips(port):
    """Microseconds for each request to reach a worker, and its reply to come back."""
    check, times, queue = InOrder(SMALL), [], Destination()
    with Loop() as loop:
        StompClient(loop, port).serve(queue, SMALL)
        ask = StompClient(loop, port).caller(queue, SMALL, check.take)
        end = perf_counter() + _LEAD_SECONDS + _SECONDS
        while (start := perf_counter()) < end:
            ask([number := check.count])
            loop.run_until(lambda number=number: check.count > number)
            if start > end - _SECONDS:
                times.append((perf_counter() - start) * 1e6)
            loop.run_to(start + 1 / CALLS_PER_SECOND)
    return times


def flood(port):
    connect = partial(StompClient, port=port)
    return Throughput(window=5000)(connect, _SECONDS + 2 * _LEAD_SECONDS)["/s"]


def beside_flood(stage, quotas):
    alone, beside, rates = [], [], []
    tenants = {"quiet": {}, "loud": {"quotas": quotas}}
    with stage.proxy(tenants=tenants) as proxy, ProcessPoolExecutor(1) as flooder:
        undisturbed = flooder.submit(flood, proxy.port("loud")).result()
        for _ in range(stage.sized(_ROUNDS)):
            alone += round_trips(proxy.port("quiet"))
            flooding = flooder.submit(flood, proxy.port("loud"))
            beside += round_trips(proxy.port("quiet"))
            rates.append(flooding.result())
    for percentile, goal in ((50, None), (99, 2)):
        calm, loud = (
            statistics.quantiles(each, n=100, method="inclusive")[percentile - 1]
            for each in (alone, beside)
        )
        detail = f"{calm:,.0f} µs alone, {loud:,.0f} µs beside the flood"
        yield Figure(f"p{percentile} round trip", loud / calm, "x", at_most=goal, detail=detail)
    detail = f"{undisturbed:,.0f}/s with no neighbour"
    yield Figure("the flood", statistics.median(rates), "/s", detail=detail)


MEASUREMENTS = {
    "flood": partial(beside_flood, quotas={}),
    "flood-under-quota": partial(beside_flood, quotas={"messages_per_second": QUOTA}),
}
