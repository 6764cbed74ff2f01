"""The embedded broker as a backend. The ZeroMQ hub serves the same engine to several proxies."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from twisted.internet.defer import Deferred, fail, succeed

from proxy.backends.embedded.database import Database, SavedQueue
from proxy.backends.embedded.journal import Account, Journal
from proxy.backends.embedded.queues import Queue, QueueFeed
from proxy.backends.embedded.runs import Run, cut
from proxy.backends.embedded.spill import Spiller
from proxy.backends.embedded.topics import Listener, Post, Topics
from proxy.core.address import QUEUE, TOPIC, Address, is_temporary
from proxy.core.backend import (
    Backend,
    Bounce,
    Parcel,
    QueueInfo,
    QueueReader,
    TopicFeed,
    bounce_all,
)
from proxy.core.errors import NotFound, OverLimit, ProxyError, Unavailable
from proxy.core.locks import Lock
from proxy.core.message import Message
from proxy.core.packing import pack_messages
from proxy.core.topology import QueueSpec

_CLOSED = "the embedded backend is not open"


@dataclass(slots=True)
class _Arrival:
    """A parcel made ready for its queue."""

    address: Address
    queue: Queue
    runs: list[Run]
    packed: dict[Run, bytes]
    """The runs that must be in the file before they are confirmed."""

    @property
    def size(self) -> int:
        return sum(map(len, self.packed.values()))


class _Broker:
    """All that exists between one `connect` and `close`."""

    def __init__(self, journal: Journal, saved: list[SavedQueue], memory_bytes: int) -> None:
        self.journal = journal
        self.queues: dict[str, Queue] = {}
        self.topics = Topics()
        self._spiller = Spiller(memory_bytes, self.queues, journal)
        self._memory = self._spiller.memory
        self._ids = itertools.count(max((each.id for each in saved), default=0) + 1)
        for each in saved:
            self._add(Account(each.id, each.name, each.size)).restore(each.end, each.messages)

    def shut(self) -> None:
        self._spiller.stop()
        for queue in self.queues.values():
            queue.shut()
        self.queues.clear()

    def declare(self, name: str) -> Queue:
        queue = self.queues.get(name)
        if queue is None:
            queue = self._add(Account(next(self._ids), name))
            if not queue.temporary:
                self.journal.save(queue.account, sync=True)
        return queue

    def delete(self, name: str) -> None:
        if queue := self.queues.pop(name, None):
            queue.shut(NotFound("the queue was deleted"))
            if queue.account.size or not queue.temporary:
                self.journal.delete(queue.account, sync=not queue.temporary)

    def publish(self, parcels: Sequence[Parcel], atomic: bool) -> Deferred[list[Bounce]]:
        arrivals: list[_Arrival] = []
        posts: list[Post] = []
        bounces: list[Bounce] = []
        stores = False
        for address, messages in parcels:
            exchange, key = address
            if exchange == QUEUE and (key in self.queues or not is_temporary(key)):
                arrivals.append(arrival := self._prepare(address, messages))
                stores = stores or bool(arrival.packed)
            elif exchange == TOPIC:
                posts.append(Post(self.topics.tree.match(key), messages.copy()))
            else:
                bounces += [Bounce(address, message) for message in messages]
        together = atomic and stores
        if together and not self.journal.fits(sum(arrival.size for arrival in arrivals)):
            return succeed(bounce_all(parcels, self._over_quota()))
        accepted = []
        for arrival in arrivals:
            if arrival.packed and not self.journal.fits(arrival.size):
                bounces += _refuse(arrival.address, arrival.runs, self._over_quota())
            else:
                self._enqueue(arrival, together)
                accepted.append(arrival)
        for post in posts:
            post.held = together
            self.topics.append(post)
        if not (stores and any(arrival.packed for arrival in accepted)):
            return succeed(bounces)

        def stored(error: ProxyError | None) -> None:
            for arrival in accepted:
                bounces.extend(self._conclude(arrival, error))
            if together:
                for post in posts:
                    post.held = False
                    post.messages = [] if error else post.messages
                self.topics.wake()
            confirmed.callback(bounce_all(parcels, error) if together and error else bounces)

        # Apart from the journal's, so that a caller who cancels it leaves no run held.
        confirmed: Deferred[list[Bounce]] = Deferred()
        self.journal.flush().addCallback(stored)
        return confirmed

    def _add(self, account: Account) -> Queue:
        queue = self.queues[account.name] = Queue(account, self.journal, self._memory)
        return queue

    def _prepare(self, address: Address, messages: list[Message]) -> _Arrival:
        queue = self.declare(address.key)
        arrival = _Arrival(address, queue, cut(messages, not queue.temporary), {})
        waits = not queue.has_takers_for(len(messages))
        # Over budget even a transient message waits for the disk, which slows its sender.
        spills = waits and self._memory.used > self._memory.budget
        for run in arrival.runs:
            if run.durable or spills:
                arrival.packed[run] = data = pack_messages(run.messages)
                run.size = len(data)
            if waits:
                run.weigh()
        return arrival

    def _enqueue(self, arrival: _Arrival, together: bool) -> None:
        queue = arrival.queue
        for run in arrival.runs:
            queue.append(run)
            run.held = together or run in arrival.packed
        for run, data in arrival.packed.items():
            self.journal.add(queue.account, run, data)
        if not together:
            arrival.runs = list(arrival.packed)
        queue.wake()

    @staticmethod
    def _conclude(arrival: _Arrival, error: ProxyError | None) -> list[Bounce]:
        """Let the held runs go, on to their readers or back to their senders."""
        if error:
            arrival.queue.withdraw(set(arrival.runs))
            return _refuse(arrival.address, arrival.runs, error)
        for run in arrival.runs:
            run.held = False
        arrival.queue.wake()
        return []

    def _over_quota(self) -> ProxyError:
        return OverLimit(f"the disk quota of {self.journal.limit()} bytes is used up")


def _refuse(address: Address, runs: list[Run], error: ProxyError) -> list[Bounce]:
    return [Bounce(address, message, error) for run in runs for message in run.messages]


class Engine(Backend):
    has_native_clients = False

    def __init__(
        self,
        path: Path,
        memory_bytes: int,
        min_free_bytes: int,
        disk_limit: Callable[[], int | None],
    ) -> None:
        self._path = path
        self._min_free_bytes = min_free_bytes
        self._disk_limit = disk_limit
        self._memory_bytes = memory_bytes
        self._opened: _Broker | None = None
        self._changing = Lock()

    @property
    def _broker(self) -> _Broker:
        if self._opened is None:
            raise Unavailable(_CLOSED)
        return self._opened

    async def connect(self, lost: Callable[[ProxyError], None]) -> None:
        async with self._changing:
            if self._opened is None:
                journal = Journal(Database(self._path, self._min_free_bytes), self._disk_limit)
                try:
                    saved = await journal.open()
                except Exception:
                    await journal.close()
                    raise
                self._opened = _Broker(journal, saved, self._memory_bytes)

    async def close(self) -> None:
        async with self._changing:
            broker, self._opened = self._opened, None
            if broker:
                broker.shut()
                await broker.journal.close()

    def publish(self, parcels: Sequence[Parcel], atomic: bool = False) -> Deferred[list[Bounce]]:
        if self._opened is None:
            return fail(Unavailable(_CLOSED))
        return self._opened.publish(parcels, atomic)

    async def consume(self, queue: str, window: int, reader: QueueReader) -> QueueFeed:
        if queue not in self._broker.queues:
            raise NotFound("there is no such queue")
        return self._broker.queues[queue].attach(window, reader)

    async def listen(self, pattern: str, received: Callable[[list[Message]], None]) -> TopicFeed:
        return Listener(self._broker.topics, pattern, received)

    async def declare_queue(self, name: str, spec: QueueSpec) -> None:
        broker = self._broker
        is_new = name not in broker.queues
        queue = broker.declare(name)
        if queue.temporary and spec.expires:
            queue.expire_when_unused(spec.expires / 1000, lambda: broker.delete(name))
        elif is_new and not queue.temporary:
            # If this fails it is tried again, at the latest with the queue's first message.
            await broker.journal.flush()

    async def find_queue(self, name: str) -> QueueInfo | None:
        queue = self._broker.queues.get(name)
        return QueueInfo(queue.depth, len(queue.feeds)) if queue else None

    async def delete_queue(self, name: str) -> None:
        broker = self._broker
        broker.delete(name)
        if not is_temporary(name):
            await broker.journal.flush()

    async def list_queues(self) -> list[str]:
        return [name for name, queue in self._broker.queues.items() if not queue.temporary]
