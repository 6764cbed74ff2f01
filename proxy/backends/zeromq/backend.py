"""The backend that dials a hub."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import repeat
from typing import Any

from twisted.internet.defer import CancelledError, Deferred, fail

from proxy.backends.zeromq.connection import Connection
from proxy.backends.zeromq.curve import SocketOptions
from proxy.backends.zeromq.protocol import (
    VERSION,
    Command,
    encode,
    read_batch,
    read_error,
    write_batch,
)
from proxy.core.address import NATIVE, REPLY, Address
from proxy.core.backend import (
    Backend,
    Bounce,
    Delivery,
    Feed,
    Parcel,
    QueueInfo,
    QueueReader,
    TopicFeed,
)
from proxy.core.clock import within
from proxy.core.errors import ProxyError, Unavailable
from proxy.core.message import Message
from proxy.core.replies import NativeReplies
from proxy.core.topology import QueueSpec

_CONNECT_SECONDS = 10
_CLOSE_SECONDS = 5
_NOT_CONNECTED = "the ZeroMQ hub is not connected"


class _HubFeed:
    def __init__(self, connection: Connection, replies: NativeReplies) -> None:
        self._connection = connection
        self._replies = replies
        self._id = connection.new_id()

    async def open(self, obey: Callable[[Command], None], name: str, *arguments: Any) -> None:
        try:
            await self._connection.call(name, *arguments, id_=self._id)
        except CancelledError:
            self._connection.tell("close", self._id)
            raise
        self._connection.feeds[self._id] = obey

    async def catch_up(self) -> None:
        if self._id in self._connection.feeds:
            await self._connection.call("catch_up", self._id)
        if self._id not in self._connection.feeds:
            raise Unavailable("the feed is over")

    async def close(self) -> None:
        if self._connection.feeds.pop(self._id, None):
            with suppress(ProxyError):
                await self._connection.call("close", self._id)

    def _read(self, command: Command) -> list[Message]:
        return read_batch(command.arguments[0], iter(command.attachments), self._signed)

    def _signed(self, reply_to: Address) -> Address:
        return self._replies.sign(reply_to.key) if reply_to.exchange == NATIVE else reply_to


class _QueueFeed(_HubFeed, Feed):
    def __init__(
        self, connection: Connection, replies: NativeReplies, window: int, reader: QueueReader
    ) -> None:
        super().__init__(connection, replies)
        self._window = window
        self._reader = reader
        self._unsettled = 0
        self._untold = 0  # settled, but perhaps not yet known to the hub

    def set_window(self, count: int) -> None:
        self._window = count
        self._connection.tell("window", self._id, count)

    def settle(self, deliveries: list[Delivery]) -> None:
        link = self._connection.link
        frames = encode("settle", 0, (self._id, [delivery.tag for delivery in deliveries]))
        self._unsettled -= len(deliveries)
        self._untold += len(deliveries)
        if self._unsettled + self._untold < self._window // 2:
            link.send_before_long(frames)
        else:
            self._untold = 0
            link.send(frames)

    def obey(self, command: Command) -> None:
        if command.name == "deliver":
            _, tags, attempts = command.arguments
            messages = self._read(command)
            self._unsettled += len(messages)
            self._reader.received(list(map(Delivery, messages, repeat(self), tags, attempts)))
        else:
            del self._connection.feeds[self._id]
            self._reader.ended(read_error(command.arguments))


class _TopicFeed(_HubFeed, TopicFeed):
    def __init__(
        self,
        connection: Connection,
        replies: NativeReplies,
        received: Callable[[list[Message]], None],
    ) -> None:
        super().__init__(connection, replies)
        self._received = received

    def obey(self, command: Command) -> None:
        self._received(self._read(command))


class ZeroMQBackend(Backend):
    def __init__(
        self, host: str, port: int, keys: SocketOptions, prefix: str, replies: NativeReplies
    ) -> None:
        self._dial = partial(Connection, host, port, keys)
        self._prefix = prefix
        self._replies = replies
        self._latest: Connection | None = None

    @property
    def _connection(self) -> Connection:
        if self._latest is None or self._latest.lost is None:
            raise Unavailable(_NOT_CONNECTED)
        return self._latest

    async def connect(self, lost: Callable[[ProxyError], None]) -> None:
        connection = self._latest = self._dial()
        try:
            greeting = connection.call("hello", VERSION, self._prefix)
            timeout = await within(_CONNECT_SECONDS, greeting, connection.name)
        except Exception:
            connection.close()
            raise
        connection.link.keep_alive(timeout)
        connection.lost = lost

    async def close(self) -> None:
        connection, self._latest = self._latest, None
        if connection:
            was_connected, connection.lost = connection.lost, None
            connection.feeds.clear()
            try:
                if was_connected:
                    with suppress(ProxyError):
                        await within(_CLOSE_SECONDS, connection.call("bye"), connection.name)
            finally:
                connection.close()

    def publish(self, parcels: Sequence[Parcel], atomic: bool = False) -> Deferred[list[Bounce]]:
        try:
            connection = self._connection
        except Unavailable as error:
            return fail(error)
        sent = [(to, messages.copy()) for to, messages in parcels]
        attachments: list[bytes] = []
        batches = [(*to, write_batch(some, attachments, self._unsigned)) for to, some in sent]

        def bounces(places: list[Any]) -> list[Bounce]:
            return [
                Bounce(sent[parcel][0], sent[parcel][1][index], error and read_error(error))
                for parcel, index, error in places
            ]

        answer = connection.call("publish", batches, atomic, attachments=attachments)
        return answer.addCallback(bounces)

    async def consume(self, queue: str, window: int, reader: QueueReader) -> Feed:
        feed = _QueueFeed(self._connection, self._replies, window, reader)
        await feed.open(feed.obey, "consume", queue, window)
        return feed

    async def listen(self, pattern: str, received: Callable[[list[Message]], None]) -> TopicFeed:
        feed = _TopicFeed(self._connection, self._replies, received)
        await feed.open(feed.obey, "listen", pattern)
        return feed

    async def declare_queue(self, name: str, spec: QueueSpec) -> None:
        await self._connection.call("declare", name, spec.expires)

    async def find_queue(self, name: str) -> QueueInfo | None:
        found = await self._connection.call("find", name)
        return QueueInfo(*found) if found else None

    async def delete_queue(self, name: str) -> None:
        await self._connection.call("delete", name)

    async def list_queues(self) -> list[str]:
        return list(await self._connection.call("list"))

    def _unsigned(self, reply_to: Address) -> Address:
        caller = self._replies.verify(reply_to.key) if reply_to.exchange == REPLY else None
        return Address(NATIVE, caller) if caller else reply_to
