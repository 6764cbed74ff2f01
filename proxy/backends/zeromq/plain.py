"""Plain sockets, for ZeroMQ programs that know nothing of the hub. They acknowledge nothing."""

from __future__ import annotations

import itertools
import logging
import secrets
from collections import deque
from collections.abc import Callable

import zmq

from proxy.backends.zeromq.curve import SocketOptions
from proxy.backends.zeromq.hub import Listeners
from proxy.backends.zeromq.space import Space, Unanswered
from proxy.core.address import (
    MAX_NAME_BYTES,
    NATIVE,
    QUEUE,
    REPLY,
    TOPIC,
    Address,
    queue_address,
    topic_address,
)
from proxy.core.backend import Delivery, Feed, Parcel
from proxy.core.clock import later, sleep, spawn
from proxy.core.errors import ProxyError, Unavailable
from proxy.core.locks import Lock
from proxy.core.message import Headers, Message
from proxy.core.topology import PLAIN_QUEUE

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 16 * 1024 * 1024
_WINDOW = 100
_MAX_HOPS = 16
_MAX_ROUTING_ID_BYTES = 255
_RETRY_SECONDS = 1
_OPTIONS: SocketOptions = {zmq.MAXMSGSIZE: MAX_BODY_BYTES}

_next_id = map(f"zmq-{secrets.token_hex(6)}-".__add__, map(str, itertools.count(1))).__next__

Frames = list[bytes]


def _message(to: Address, body: Frames, headers: Headers, reply: Address | None = None) -> Message:
    return Message(_next_id(), to, headers, b"".join(body), reply_to=reply)


def _split_envelope(frames: Frames) -> tuple[Frames, Frames]:
    """Routing frames end with an empty one. A DEALER may leave that out."""
    end = frames.index(b"") + 1 if b"" in frames else 1
    if end > _MAX_HOPS or max(map(len, frames[:end])) > _MAX_ROUTING_ID_BYTES:
        end = 1  # Too much to keep for each request, so it is no envelope.
    return frames[:end], frames[end:]


class _Port:
    """A bound socket. What it receives is published, and reading waits until that is safe."""

    def __init__(self, space: Space, listeners: Listeners, kind: int, endpoint: str) -> None:
        self._space = space
        self._socket = listeners.bind(kind, endpoint, _OPTIONS, self._received, self._peers_changed)

    async def start(self) -> None:
        """Whatever must be done before the hub is ready."""

    def _read(self, frames: Frames) -> Message | None:
        """None for what is to be dropped."""
        return None

    def _peers_changed(self, change: int) -> None:
        """One more peer is connected, or one fewer."""

    def _received(self, arrivals: list[Frames]) -> None:
        self._socket.pause()
        spawn(self._publish(list(filter(None, map(self._read, arrivals)))))

    async def _publish(self, messages: list[Message]) -> None:
        try:
            parcels: list[Parcel] = []
            for to, group in itertools.groupby(messages, lambda message: message.destination):
                if to.exchange != REPLY:
                    parcels.append((to, list(group)))
                elif await self._space.engine.find_queue(self._space.queue(to.key)):
                    queue = queue_address(to.key)
                    parcels.append((queue, [each.changed(destination=queue) for each in group]))
            while any(each.error for each in await self._space.publish(parcels, atomic=True)):
                await sleep(_RETRY_SECONDS)
        except Unavailable:  # The hub is stopping.
            return
        self._socket.resume()


class TopicsIn(_Port):
    def __init__(self, space: Space, listeners: Listeners, endpoint: str) -> None:
        super().__init__(space, listeners, zmq.SUB, endpoint)
        self._socket.socket.subscribe(b"")

    def _read(self, frames: Frames) -> Message | None:
        if len(frames) < 2 or len(frames[0]) > MAX_NAME_BYTES:
            log.warning(
                "dropped a message that is not [topic, body] with a topic of up to 255 bytes"
            )
            return None
        return _message(topic_address(frames[0].decode(errors="replace")), frames[1:], {})


class TopicsOut(_Port):
    def __init__(self, space: Space, listeners: Listeners, endpoint: str) -> None:
        super().__init__(space, listeners, zmq.PUB, endpoint)

    async def start(self) -> None:
        await self._space.engine.listen(self._space.topic("#"), self._send)

    def _send(self, messages: list[Message]) -> None:
        for message in messages:
            self._socket.send([message.destination.key.encode(), message.body])


class _QueuePort(_Port):
    kind: int

    def __init__(self, space: Space, listeners: Listeners, endpoint: str, queue: str) -> None:
        super().__init__(space, listeners, self.kind, endpoint)
        self._address = queue_address(queue)

    async def start(self) -> None:
        await self._space.engine.declare_queue(self._space.queue(self._address.key), PLAIN_QUEUE)


class QueueIn(_QueuePort):
    kind = zmq.PULL

    def _read(self, frames: Frames) -> Message | None:
        return _message(self._address, frames, {})


class RequestsIn(_QueuePort):
    kind = zmq.ROUTER

    def _read(self, frames: Frames) -> Message | None:
        envelope, body = _split_envelope(frames)
        token = self._space.callers.add(lambda reply: self._socket.send([*envelope, reply.body]))
        return _message(self._address, body, {}, Address(NATIVE, token))


class QueueOut(_QueuePort):
    """Competes for the queue's messages, but only while some program is connected."""

    kind = zmq.PUSH

    def __init__(self, space: Space, listeners: Listeners, endpoint: str, queue: str) -> None:
        super().__init__(space, listeners, endpoint, queue)
        self._peers = 0
        self._feed: Feed | None = None
        self._unsent: deque[tuple[Delivery, Frames]] = deque()
        self._adjusting = Lock()

    def received(self, deliveries: list[Delivery]) -> None:
        self._unsent += [(each, self._write(each.message)) for each in deliveries]
        self._send()

    def ended(self, error: ProxyError) -> None:
        self._feed = None
        self._unsent.clear()
        later(_RETRY_SECONDS, self._peers_changed, 0)

    def _write(self, message: Message) -> Frames:
        return [message.body]

    def _send(self) -> None:
        sent = []
        while self._unsent and self._socket.send(self._unsent[0][1]):
            sent.append(self._unsent.popleft()[0])
        if self._feed:
            self._feed.settle(sent)
        self._socket.on_writable = self._send if self._unsent else None

    def _peers_changed(self, change: int) -> None:
        self._peers += change
        spawn(self._adjust())

    async def _adjust(self) -> None:
        async with self._adjusting:
            if self._peers and not self._feed:
                await self.start()
                name = self._space.queue(self._address.key)
                self._feed = await self._space.engine.consume(name, _WINDOW, self)
            elif self._feed and not self._peers:
                feed, self._feed = self._feed, None
                self._unsent.clear()
                await feed.close()


class RequestsOut(QueueOut):
    kind = zmq.DEALER

    def __init__(self, space: Space, listeners: Listeners, endpoint: str, queue: str) -> None:
        super().__init__(space, listeners, endpoint, queue)
        self._requests: Unanswered[Callable[[Frames], Message]] = Unanswered()

    def _write(self, message: Message) -> Frames:
        to = message.reply_to
        if to is None or to.exchange not in (QUEUE, REPLY, TOPIC, NATIVE):
            return [b"-", b"", message.body]
        headers = {key: value for key, value in message.headers.items() if key == "correlation-id"}
        token = self._requests.add(lambda body: _message(to, body, headers))
        return [token.encode(), b"", message.body]

    def _read(self, frames: Frames) -> Message | None:
        envelope, body = _split_envelope(frames)
        reply = self._requests.take(envelope[0].decode(errors="replace"))
        return reply(body) if reply else None
