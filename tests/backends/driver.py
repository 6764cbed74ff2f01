"""Drives a backend from a blocking test."""

import threading
from importlib.metadata import entry_points

from proxy.core.address import queue_address, topic_address
from proxy.core.backend import BackendContext
from proxy.core.message import Message, next_id
from proxy.core.replies import NativeReplies
from proxy.core.topology import PLAIN_QUEUE
from tests.support.reactor import in_reactor

PATIENCE_SECONDS = 30


def message(to, body=b"", headers=None, **fields):
    return Message(next_id(), to, headers or {}, body, **fields)


def numbered(to, numbers, size=0, **fields):
    """Messages whose bodies are the numbers, padded to `size`."""
    return [message(to, (b"%d" % number).ljust(size), **fields) for number in numbers]


def numbers(items):
    """The numbers in messages or deliveries made by `numbered`."""
    return [int(getattr(item, "message", item).body) for item in items]


class Inbox:
    """Collects what the reactor thread hands over."""

    def __init__(self):
        self.items = []
        self._changed = threading.Condition()

    def received(self, items):
        with self._changed:
            self.items += items
            self._changed.notify_all()

    def take(self, count):
        with self._changed:
            arrived = self._changed.wait_for(lambda: len(self.items) >= count, PATIENCE_SECONDS)
            assert arrived, f"only {len(self.items)} of {count} arrived"
            taken, self.items = self.items[:count], self.items[count:]
            return taken


class Reader(Inbox):
    """The reader of a queue feed or a topic feed."""

    def __init__(self):
        super().__init__()
        self.feed = None
        self.endings = Inbox()
        self.called_early = False

    def received(self, items):
        self.called_early |= self.feed is None
        super().received(items)

    def ended(self, error):
        self.endings.received([error])

    def rest(self):
        """Catches up, and takes whatever has come by that very moment."""

        async def caught_up():
            await self.feed.catch_up()
            return len(self.items)

        return self.take(in_reactor(caught_up))

    def settle(self, deliveries):
        in_reactor(self.feed.settle, deliveries)

    def drain(self, count):
        """Takes and settles that many deliveries."""
        taken = []
        while len(taken) < count:
            some = self.take(min(max(1, len(self.items)), count - len(taken)))
            self.settle(some)
            taken += some
        return taken

    def set_window(self, count):
        in_reactor(self.feed.set_window, count)

    def close(self):
        in_reactor(self.feed.close)


class Driver:
    """A backend, not yet connected. Methods of the contract that are not here go through `call`."""

    def __init__(self, url, folder, prefix="", tenant="shop", options=None, name="test", **context):
        self.replies = NativeReplies(b"secret", tenant, name)
        self.context = BackendContext(
            name, url, options or {}, tenant, prefix, folder, self.replies, **context
        )
        create = entry_points(group="mqproxy.backends")[url.partition(":")[0]].load()
        self.backend = in_reactor(create, self.context)
        self.losses = Inbox()
        self.declared = set()
        self.readers = []

    def call(self, method, *arguments):
        return in_reactor(getattr(self.backend, method), *arguments)

    def connect(self):
        self.call("connect", lambda error: self.losses.received([error]))
        return self

    def close(self):
        self.call("close")

    def declare(self, name, spec=PLAIN_QUEUE):
        self.call("declare_queue", name, spec)
        self.declared.add(name)
        return queue_address(name)

    def publish(self, *parcels, atomic=False):
        return self.call("publish", list(parcels), atomic)

    def send(self, messages):
        """Publishes to the first message's destination, and expects no bounce."""
        assert self.publish((messages[0].destination, messages)) == []
        return messages

    def post(self, topic, numbers):
        """Publishes to a topic that may have no listener."""
        to = topic_address(topic)
        assert not any(bounce.error for bounce in self.publish((to, numbered(to, numbers))))

    def consume(self, queue, window=1000):
        reader = Reader()

        async def open_feed():
            reader.feed = await self.backend.consume(queue, window, reader)

        in_reactor(open_feed)
        self.readers.append(reader)
        return reader

    def listen(self, pattern):
        reader = Reader()
        reader.feed = self.call("listen", pattern, reader.received)
        return reader
