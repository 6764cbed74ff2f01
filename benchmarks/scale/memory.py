"""Whether memory stays flat while messages keep coming and cannot leave."""

from contextlib import suppress
from time import perf_counter

from tests.brokers import ZeroMQ
from tests.support.stomp import Closed

from ..clients.base import Loop
from ..clients.stomp import path, send_stencil
from ..messages import Destination, Failure, Shape
from .figure import Figure
from .stage import MIB
from .traffic import STORED, Peer, drain, fill

BACKLOG = 5_000_000
UNREAD = 500_000
FLOODERS = 4
_STEPS = 20
_SEND_SECONDS = 2
_FROZEN_SECONDS = 30


def flatness(what, samples):
    """The peak of the whole run against that of its first 40%, in which buffers fill."""
    early, late = max(samples[: len(samples) * 2 // 5 + 1]), max(samples)
    detail = f"{early / MIB:.0f} MiB early, {late / MIB:.0f} MiB late"
    return Figure(f"memory, {what}", late / early, "x", at_most=1.1, detail=detail)


def fill_in_steps(proxy, destination, count, shape=STORED):
    samples = []
    for step in range(_STEPS):
        numbered = range(count * step // _STEPS, count * (step + 1) // _STEPS)
        fill(proxy.port(), destination, numbered, shape)
        samples.append(proxy.resident())
    return samples


def backlog(stage):
    queue, count = Destination(), stage.sized(BACKLOG)
    with stage.proxy() as proxy:
        samples = fill_in_steps(proxy, queue, count)
        drain(proxy.port(), queue, count)
        yield flatness(f"{count:,} waiting, then read", [*samples, proxy.resident()])


def deaf_queue_subscriber(stage):
    queue, count = Destination(), stage.sized(UNREAD)
    with stage.proxy() as proxy:
        deaf = proxy.stomp(listener="main")
        deaf.subscribe(path(queue), ack="client")
        samples = fill_in_steps(proxy, queue, count)
        deaf.close()
        drain(proxy.port(), queue, count)
        yield flatness(f"{count:,} unread", samples)


def deaf_topic_subscriber(stage):
    topic, count = Destination("topic"), stage.sized(UNREAD)
    with stage.proxy() as proxy:
        deaf = proxy.stomp(listener="main")
        deaf.subscribe(path(topic))
        samples = fill_in_steps(proxy, topic, count, Shape())
        # What it did get has no gap, and ends with the reason or with the connection.
        got = 0
        with suppress(Closed):
            while got < count and (frame := deaf.read()).command == "MESSAGE":
                if Shape().numbers_of([frame.body]) != [got]:
                    raise Failure(f"the slow subscriber missed message {got}")
                got += 1
        yield flatness(f"{count:,} unread", samples)


class Flooder(Peer):
    """Writes whenever its socket has room, until it is turned away."""

    refused = False

    def flood(self, frames):
        if not self._stuck:
            self.post(frames)

    def read(self):
        try:
            super().read()
        except (Failure, ConnectionError):
            self.refused = True

    def flush(self):
        try:
            super().flush()
        except ConnectionError:
            self.refused = True

    def say_goodbye(self):
        pass


def frozen_backend(stage):
    queue, limits = Destination(), {"send_seconds": _SEND_SECONDS}
    frames = send_stencil(queue, STORED).copies(range(1000))
    with ZeroMQ() as hub, stage.proxy({"hub": hub.url}, limits=limits) as proxy:
        fill(proxy.port(), queue, range(1))
        hub.freeze()
        samples, refusals = [], 0
        with Loop() as loop:
            flooders = [Flooder(loop, proxy.port()) for _ in range(FLOODERS)]
            start = perf_counter()
            while (elapsed := perf_counter() - start) < _FROZEN_SECONDS:
                for place, flooder in enumerate(flooders):
                    if flooder.confirmed:
                        raise Failure("a send was confirmed while the backend was frozen")
                    if flooder.refused:
                        refusals += 1
                        flooder.disconnect()
                        flooders[place] = Flooder(loop, proxy.port())
                    flooders[place].flood(frames)
                loop.turn(0.005)
                if elapsed > len(samples) / 4:
                    samples.append(proxy.resident())
        hub.thaw()
        if not refusals:
            raise Failure("no producer was told that the backend is away")
        yield flatness(f"{refusals} floods refused", samples)


MEASUREMENTS = {
    "backlog": backlog,
    "deaf-queue-subscriber": deaf_queue_subscriber,
    "deaf-topic-subscriber": deaf_topic_subscriber,
    "frozen-backend": frozen_backend,
}
