"""The work of each row, written once for every protocol.

A row takes `connect`, which gives a client on a loop, and returns its figures.
"""

import statistics
from dataclasses import dataclass
from functools import partial
from time import perf_counter

from .clients.base import Loop
from .messages import Destination, Failure, InOrder, Shape

SMALL = Shape()
# Each cycle leaves a port in TIME_WAIT, and there are only so many.
MAX_CHURN_CYCLES = 5000


class Stream:
    """A producer that keeps `window` messages on their way to its consumers until a deadline."""

    def __init__(self, connect, destination, shape, window, consumers, acks):
        self._shape, self._window = shape, window
        self._sent = self._deadline = 0
        self._checks = [InOrder(shape) for _ in range(consumers)]
        for check in self._checks:
            connect().subscribe(destination, shape, partial(self._take, check), acks)
        self._producer = connect()
        self._producer.on_confirmed = self._refill
        self._send = self._producer.publisher(destination, shape)
        self.deliveries = 0

    def start(self, deadline):
        self._deadline = deadline
        self._refill()

    def finished(self):
        return self._completed() == self._sent

    def _take(self, check, bodies):
        check.take(bodies)
        if check.count > self._sent:
            raise Failure(f"message {check.count - 1} arrived, but was never sent")
        self.deliveries += len(bodies)
        self._refill()

    def _completed(self):
        confirmed = self._producer.confirmed if self._shape.confirmed else self._sent
        return min(confirmed, *[check.count for check in self._checks])

    def _refill(self):
        # The slowest consumer is at or behind the average, which is much cheaper to know.
        average = self.deliveries // len(self._checks)
        if self._sent - average > self._window * 0.75:
            return
        limit = self._completed() + self._window
        if limit - self._sent >= self._window / 4 and perf_counter() < self._deadline:
            self._send(range(self._sent, limit))
            self._sent = limit


@dataclass(frozen=True)
class Throughput:
    """Deliveries per second."""

    shape: Shape = SMALL
    window: int = 2000
    acks: bool = False
    streams: int = 1
    kind: str = "queue"
    consumers: int = 1

    def __call__(self, connect, seconds):
        with Loop() as loop:
            options = (self.shape, self.window, self.consumers, self.acks)
            streams = [
                Stream(partial(connect, loop), Destination(self.kind), *options)
                for _ in range(self.streams)
            ]
            start = perf_counter()
            for stream in streams:
                stream.start(start + seconds)
            loop.run_to(start + seconds)
            for stream in streams:
                loop.run_until(stream.finished)
            return {"/s": sum(stream.deliveries for stream in streams) / (perf_counter() - start)}


@dataclass(frozen=True)
class RoundTrips:
    """Requests answered per second, `at_once` at a time."""

    at_once: int

    def __call__(self, connect, seconds):
        unanswered = set()
        asked = 0

        def ask(count):
            nonlocal asked
            numbers = range(asked, asked + count)
            asked += count
            unanswered.update(numbers)
            send(numbers)

        def on_replies(bodies):
            for number in SMALL.numbers_of(bodies):
                if number not in unanswered:
                    raise Failure(f"reply {number} was repeated, or never asked for")
                unanswered.remove(number)
            if perf_counter() < start + seconds:
                ask(len(bodies))

        with Loop() as loop:
            queue = Destination()
            connect(loop).serve(queue, SMALL)
            send = connect(loop).caller(queue, SMALL, on_replies)
            start = perf_counter()
            ask(self.at_once)
            loop.run_until(lambda: not unanswered)
            return {"/s": asked / (perf_counter() - start)}


def churn(connect, seconds):
    """Connections per second that log in, have one message confirmed, and leave."""
    topic, shape = Destination("topic"), Shape(size=16, confirmed=True)

    def visit(loop):
        client = connect(loop)
        client.publisher(topic, shape)([0])
        loop.run_until(lambda: client.confirmed)
        client.disconnect()

    with Loop() as loop:
        start, cycles = perf_counter(), 0
        while perf_counter() < start + seconds and cycles < MAX_CHURN_CYCLES:
            visit(loop)
            cycles += 1
        return {"/s": cycles / (perf_counter() - start)}


@dataclass(frozen=True)
class Latency:
    """Microseconds from producer to consumer. Sending keeps its pace whatever the server does."""

    per_second: int
    shape: Shape = SMALL

    def __call__(self, connect, seconds):
        departures, arrivals = [], []
        check = InOrder(self.shape)

        def on_bodies(bodies):
            arrivals.extend([perf_counter()] * len(bodies))
            check.take(bodies)

        with Loop() as loop:
            queue = Destination()
            connect(loop).subscribe(queue, self.shape, on_bodies)
            send = connect(loop).publisher(queue, self.shape)
            # The first message may have to wait for its queue to be set up.
            send([0])
            loop.run_until(lambda: arrivals)
            arrivals.clear()
            start = perf_counter()
            for number in range(1, int(seconds * self.per_second) + 3):
                loop.run_to(start + number / self.per_second)
                departures.append(perf_counter())
                send([number])
            loop.run_until(lambda: len(arrivals) >= len(departures))
        delays = [(came - left) * 1e6 for left, came in zip(departures, arrivals, strict=True)]
        percentiles = statistics.quantiles(delays, n=100, method="inclusive")
        return {"p50 µs": percentiles[49], "p99 µs": percentiles[98]}


STANDARD = {
    "queue": Throughput(),
    "acked": Throughput(acks=True),
    "durable": Throughput(Shape(durable=True, confirmed=True), window=500, acks=True),
    "50-pairs": Throughput(window=20, acks=True, streams=50),
    "fanout-50": Throughput(window=200, kind="topic", consumers=50),
    "148KB": Throughput(Shape(size=148_000), window=16),
    "4MB": Throughput(Shape(size=3_970_000), window=4),
    "rpc-1": RoundTrips(at_once=1),
    "rpc-64": RoundTrips(at_once=64),
    "churn": churn,
}
SMALL_MESSAGE_ROWS = ("queue", "acked", "durable", "50-pairs", "fanout-50", "rpc-64")
ROWS = STANDARD | {
    "30-headers": Throughput(Shape(extra_headers=28)),
    "16B": Throughput(Shape(size=16)),
    "8KB": Throughput(Shape(size=8192), window=250),
    "latency": Latency(per_second=1000),
}
