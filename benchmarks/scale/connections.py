"""Ten thousand subscribed STOMP connections, with heart-beats both ways."""

from functools import partial
from time import perf_counter
from urllib.parse import urlsplit

from tests.brokers import RabbitMQ

from ..clients.base import Loop
from .figure import Figure
from .traffic import Peer, expect, numbers, send, subscribe

CONNECTIONS = 10_000
BEAT_MS = 5000
_AT_ONCE = 100


class Beating(Peer):
    def __init__(self, loop, port):
        self.heard = perf_counter()
        self.longest_silence = 0
        super().__init__(loop, port, **{"heart-beat": f"{BEAT_MS},{BEAT_MS}"})

    def received(self, data):
        self.listen()
        self.heard = perf_counter()
        super().received(data)

    def listen(self):
        self.longest_silence = max(self.longest_silence, perf_counter() - self.heard)


class Crowd(Loop):
    """Has its members beat in turn, so that their beats are spread over the interval."""

    def __init__(self, size):
        super().__init__()
        self.members = []
        self._size = size
        self._start, self._beats = perf_counter(), 0

    def __exit__(self, *_):
        super().__exit__(True)  # they drop their connections, all at once

    def turn(self, timeout):
        deadline = perf_counter() + timeout
        while True:
            due = int((perf_counter() - self._start) * 1000 / BEAT_MS * self._size)
            for beat in range(self._beats, due):
                if beat % self._size < len(self.members):
                    self.members[beat % self._size].write(b"\n")
            self._beats = due
            if super().turn(min(timeout, 0.02)):
                return True
            if perf_counter() >= deadline:
                return False

    def gather(self, port, destinations):
        for start in range(0, len(destinations), _AT_ONCE):
            for destination in destinations[start : start + _AT_ONCE]:
                self.members.append(member := Beating(self, port))
                member.post([subscribe(destination)])
            for member in self.members[start:]:
                member.wait()


def crowd(stage, url, own_queues):
    size = stage.sized(CONNECTIONS)
    destinations = [f"/queue/user{n}" if own_queues else "/topic/news" for n in range(size)]
    addressed = {destination: n for n, destination in enumerate(dict.fromkeys(destinations))}
    with stage.proxy({"measured": url}) as proxy, Crowd(size) as loop:
        sender = Peer(loop, proxy.port())
        sender.request([subscribe("/queue/warm-up"), send("/queue/warm-up", 0)])
        before, start = proxy.resident(), perf_counter()
        loop.gather(proxy.port(), destinations)
        joining = perf_counter() - start
        sender.request([send(*each) for each in addressed.items()], at_once=_AT_ONCE)
        for member, destination in zip(loop.members, destinations, strict=True):
            expect(numbers(member.take(1)), [addressed[destination]])
        cpu, start = proxy.cpu_seconds(), perf_counter()
        loop.run_to(start + 2 * BEAT_MS / 1000)
        busy = (proxy.cpu_seconds() - cpu) / (perf_counter() - start)
        for member in loop.members:
            member.listen()
            expect(member.messages, [])
        late = max(member.longest_silence for member in loop.members) * 1000 - BEAT_MS
        each = (proxy.resident() - before) / size / 1024
        joined = f"{size:,} joined in {joining:.1f} s"
        yield Figure("memory per connection", each, "KiB", at_most=11, detail=joined)
        idle = f"every {BEAT_MS / 1000:g} s, at {busy:.0%} of a core"
        yield Figure("latest heart-beat", max(late, 0), "ms late", at_most=0, detail=idle)
        if port := urlsplit(url).port:
            yield Figure("broker connections", proxy.connections_to(port), "")


def on_embedded(stage, own_queues):
    return crowd(stage, "embedded:", own_queues)


def on_rabbitmq(stage, own_queues):
    with RabbitMQ() as broker:  # its own, as removing the queues takes longer than a new broker
        yield from crowd(stage, broker.url, own_queues)


MEASUREMENTS = {
    "embedded-topic": partial(on_embedded, own_queues=False),
    "embedded-queues": partial(on_embedded, own_queues=True),
    "rabbitmq-topic": partial(on_rabbitmq, own_queues=False),
    "rabbitmq-queues": partial(on_rabbitmq, own_queues=True),
}
