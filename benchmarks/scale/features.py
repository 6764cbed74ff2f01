"""Whether a feature's cost grows faster than its work.

Each runs at two sizes, a factor of 10 apart. The figure is the proxy's CPU time for a unit of
work at the larger size over that at the smaller: about 1 if linear, and up to 10 if quadratic.
"""

import random
import re
import time
from contextlib import contextmanager
from functools import partial

from ..clients.base import Loop
from ..clients.stomp import encode, path
from ..messages import Destination
from .figure import Figure
from .traffic import Peer, answers, expect, numbers, send, subscribe

EACH = {"ack": "client-individual"}
WIDE = EACH | {"prefetch-count": 65_535}
_TRAFFIC = 20_000
_SMALL_BATCH = 100


class Trial:
    """One run of a feature at one size."""

    def __init__(self, proxy, loop):
        self.costs = {}
        self.queue = path(Destination())
        self.connect = partial(Peer, loop, proxy.port())
        self.loop = loop
        self._proxy = proxy

    @contextmanager
    def timed(self, step, units):
        start = self._proxy.cpu_seconds()
        yield
        self.costs[step] = (self._proxy.cpu_seconds() - start) / units


def take_and_ack(consumer, count):
    taken = []
    while len(taken) < count:
        batch = consumer.take(max(len(consumer.messages), 1))
        consumer.write_frames(answers(b"ACK", batch))
        taken += batch
    return taken


def selectors(trial, size):
    """Ten consumers in turn pick their tenth out of a backlog."""
    trial.connect().request([send(trial.queue, n, {"colour": f"c{n % 10}"}) for n in range(size)])
    with trial.timed("message", size):
        for colour in range(10):
            consumer = trial.connect()
            wish = {"selector": f"colour = 'c{colour}'", "prefetch-count": 100}
            consumer.request([subscribe(trial.queue, EACH | wish)])
            wanted = range(colour, size, 10)
            expect(numbers(take_and_ack(consumer, len(wanted))), wanted)


def wildcards(trial, size):
    """Each message matches one of the patterns."""
    topic, consumer = path(Destination("topic")), trial.connect()
    with trial.timed("subscription", size):
        consumer.request([subscribe(f"{topic}.{n}.*.#") for n in range(size)])
    frames = [send(f"{topic}.{n % size}.eu.paid", n) for n in range(_TRAFFIC)]
    with trial.timed("message", _TRAFFIC):
        trial.connect().request(frames, at_once=_SMALL_BATCH)
        expect(sorted(numbers(consumer.take(_TRAFFIC))), range(_TRAFFIC))


def delayed(trial, size):
    producer, consumer = trial.connect(), trial.connect()
    consumer.request([subscribe(trial.queue)])
    start = time.time()
    with trial.timed("accepted", size):
        producer.request([send(trial.queue, n, {"x-delay": 3_600_000}) for n in range(size)])
    accepting = time.time() - start
    with trial.timed("other message", _TRAFFIC):
        producer.request([send(trial.queue, n) for n in range(_TRAFFIC)])
        expect(numbers(consumer.take(_TRAFFIC)), range(_TRAFFIC))
    due = {"AMQ_SCHEDULED_TIME": int((time.time() + 1.5 * accepting) * 1000)}
    producer.request([send(trial.queue, n, due) for n in range(size)])
    with trial.timed("released", size):
        expect(sorted(numbers(consumer.take(size))), range(size))


def priorities(trial, size):
    """The backlog builds up behind a consumer that is busy."""
    producer, consumer, ranked = trial.connect(), trial.connect(), {"x-max-priority": 9}
    consumer.request([subscribe(trial.queue, EACH | ranked | {"prefetch-count": _SMALL_BATCH})])
    producer.request([send(trial.queue, 0)] * _SMALL_BATCH)
    held = consumer.take(_SMALL_BATCH)
    frames = [send(trial.queue, n, {"priority": n % 10}) for n in range(size)]
    with trial.timed("message", size):
        producer.request(frames, at_once=_SMALL_BATCH)
        consumer.request([subscribe(trial.queue, {"id": "wait", "selector": "FALSE"})])
        consumer.request([encode("UNSUBSCRIBE", {"id": "wait"}), *answers(b"ACK", held)])
        wanted = sorted(range(size), key=lambda n: -(n % 10))
        expect(numbers(take_and_ack(consumer, size)), wanted)


def length_limit(trial, size):
    """Twice as many are sent as fit."""
    frames = [send(trial.queue, n, {"x-max-length": size}) for n in range(2 * size)]
    with trial.timed("message", 2 * size):
        trial.connect().request(frames, at_once=_SMALL_BATCH)
        consumer = trial.connect()
        consumer.request([subscribe(trial.queue)])
        expect(numbers(consumer.take(size)), range(size, 2 * size))


def consumers(trial, size):
    """Competing on one queue, each on its own connection."""
    workers = [trial.connect() for _ in range(size)]
    with trial.timed("joining", size):
        for worker in workers:
            worker.request([subscribe(trial.queue, EACH | {"prefetch-count": 1})])
    producer = trial.connect()
    with trial.timed("message", size):
        producer.request([send(trial.queue, n) for n in range(size)], at_once=1)
        jobs = [worker.take(1) for worker in workers]
        for worker, job in zip(workers, jobs, strict=True):
            worker.request(answers(b"ACK", job))
    expect(sorted(number for job in jobs for number in numbers(job)), range(size))
    with trial.timed("leaving", size):
        for worker in workers:
            worker.disconnect()


def groups(trial, size):
    """As many message groups as consumers."""
    consumer, count = trial.connect(), _TRAFFIC // size * size
    consumer.request([subscribe(trial.queue, {"id": n}) for n in range(size)])
    frames = [send(trial.queue, n, {"JMSXGroupID": n % size}) for n in range(count)]
    producer = trial.connect()
    producer.request(frames[:size])  # each group finds its consumer
    first = consumer.take(size)
    with trial.timed("message", count - size):
        producer.request(frames[size:], at_once=_SMALL_BATCH)
        taken = first + consumer.take(count - size)
    expect(sorted(numbers(taken)), range(count))
    takers = [re.search(b"\nsubscription:.*", each)[0] for each in taken]
    pairs = {(number % size, taker) for number, taker in zip(numbers(taken), takers, strict=True)}
    expect([len(pairs)], [size])


def queues(trial, size):
    """One connection reads them all, and leaves each with a message in hand."""
    names, consumer = [f"{trial.queue}.{n}" for n in range(size)], trial.connect()
    with trial.timed("queue made", size):
        trial.connect().request([send(name, n) for n, name in enumerate(names)])
    with trial.timed("subscription", size):
        consumer.request([subscribe(name, EACH) for name in names], at_once=_SMALL_BATCH)
        expect(sorted(numbers(consumer.take(size))), range(size))
    with trial.timed("leaving", size):
        leaving = [encode("UNSUBSCRIBE", {"id": name}) for name in names]
        consumer.request(leaving, at_once=_SMALL_BATCH)


def bindings(trial, size):
    """Each subscription has a queue of its own, bound to a topic exchange."""
    key, consumer = f"/exchange/amq.topic/{Destination().name}", trial.connect()
    frames = [subscribe(f"{key}.{n}.*", {"x-queue-name": f"{size}.{n}"}) for n in range(size)]
    with trial.timed("binding", size):
        consumer.request(frames, at_once=_SMALL_BATCH)
    with trial.timed("message", size):
        trial.connect().request([send(f"{key}.{n}.x", n) for n in range(size)], _SMALL_BATCH)
        expect(sorted(numbers(consumer.take(size))), range(size))


def answers_out_of_order(trial, size):
    """A consumer refuses all that it holds, then acknowledges it all; each time at random."""
    consumer, chance = trial.connect(), random.Random(0)
    consumer.request([subscribe(trial.queue, WIDE)])
    trial.connect().request([send(trial.queue, n) for n in range(size)])
    refusals = answers(b"NACK", chance.sample(consumer.take(size), size))
    with trial.timed("NACK", size):
        consumer.request(refusals, at_once=size)
        again = consumer.take(size)
    expect(sorted(numbers(again)), range(size))
    acks = answers(b"ACK", chance.sample(again, size))
    with trial.timed("ACK", size):
        consumer.request(acks, at_once=_SMALL_BATCH)
    consumer.request([send(trial.queue, size)])
    expect(numbers(consumer.take(1)), [size])


def growth(feature, full_size, stage):
    large = max(stage.sized(full_size), 100)
    costs = {}
    with stage.proxy() as proxy:
        for size in (large // 100, large // 10, large):  # the first warms it up
            with Loop() as loop:
                feature(trial := Trial(proxy, loop), size)
            costs[size] = trial.costs
    for step, cost in costs[large].items():
        small = costs[large // 10][step]
        detail = f"{small * 1e6:,.1f} µs at {large // 10:,}; {cost * 1e6:,.1f} µs at {large:,}"
        yield Figure(f"CPU per {step}", cost / small, "x", at_most=2, detail=detail)


MEASUREMENTS = {
    feature.__name__.replace("_", "-"): partial(growth, feature, size)
    for feature, size in {
        selectors: 50_000,
        wildcards: 1000,
        delayed: 100_000,
        priorities: 50_000,
        length_limit: 50_000,
        consumers: 2000,
        groups: 1000,
        queues: 10_000,
        bindings: 5000,
        answers_out_of_order: 50_000,
    }.items()
}
