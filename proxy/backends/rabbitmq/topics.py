"""Topics: one private queue for all of a tenant's patterns, which are told apart here."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from proxy.backends.rabbitmq.inflow import Inflow
from proxy.backends.rabbitmq.link import Link
from proxy.backends.rabbitmq.messages import Translator
from proxy.backends.rabbitmq.names import Names
from proxy.core.address import TEMPORARY_PREFIX, TOPIC
from proxy.core.backend import TopicFeed
from proxy.core.clock import spawn
from proxy.core.errors import Invalid, ProxyError, Unavailable
from proxy.core.locks import Locks
from proxy.core.message import Message
from proxy.core.patterns import PatternTree
from proxy.wire.amqp import spec


class _Listener(TopicFeed):
    def __init__(
        self, queue: _TopicQueue, pattern: str, received: Callable[[list[Message]], None]
    ) -> None:
        self.pattern = pattern
        self.received = received
        self.closed = False
        # Tells this binding from the one that an earlier listener may still be removing.
        self.arguments = {"x-mqproxy-listener": secrets.token_hex(8)}
        self._queue = queue

    async def catch_up(self) -> None:
        await self._queue.catch_up()

    async def close(self) -> None:
        if not self.closed:
            self.closed = True
            await self._queue.remove(self)


class _TopicQueue(Inflow):
    def __init__(self, link: Link, names: Names, translator: Translator) -> None:
        name = f"{TEMPORARY_PREFIX}topics.{secrets.token_hex(8)}"
        super().__init__(link.main.channel(), names.queue(name))
        self._link = link
        self._exchange = names.exchange(TOPIC)
        self._translator = translator
        self._listeners: PatternTree[_Listener] = PatternTree()

    async def open(self) -> None:
        try:
            self._channel.ask(spec.Queue.Declare(0, self._queue, exclusive=True, auto_delete=True))
            await self._channel.call(spec.Basic.Consume(0, self._queue, "topics", no_ack=True))
        except BaseException:
            self._channel.close()
            raise
        self._channel.on_end = lambda error: self._cancelled()

    async def add(self, pattern: str, received: Callable[[list[Message]], None]) -> TopicFeed:
        listener = _Listener(self, pattern, received)
        bind = spec.Queue.Bind(0, self._queue, self._exchange, pattern, False, listener.arguments)
        try:
            await self._link.request(bind)
            # What came earlier, for other patterns, is not this listener's.
            await self.catch_up()
        except BaseException:
            spawn(self.remove(listener))
            raise
        self._listeners.add(pattern, listener)
        return listener

    async def remove(self, listener: _Listener) -> None:
        pattern = listener.pattern
        self._listeners.remove(pattern, listener)
        with suppress(ProxyError):
            await self._link.request(
                spec.Queue.Unbind(0, self._queue, self._exchange, pattern, listener.arguments)
            )

    def _hand_over(self) -> None:
        batches: dict[_Listener, list[Message]] = {}
        arrived, self._arrived = self._arrived, []
        for deliver, properties, body in arrived:
            message, _ = self._translator.message(deliver, properties, body)
            for listener in self._listeners.match(deliver.routing_key):
                batches.setdefault(listener, []).append(message)
        for listener, messages in batches.items():
            if not listener.closed and self._link.error is None:
                listener.received(messages)

    def _cancelled(self) -> None:
        # Topic feeds cannot end by themselves, and must never be silently dead.
        self._link.abort(Unavailable("the proxy's topic queue was deleted on RabbitMQ"))


class Topics:
    def __init__(self, link: Link, names: Names, translator: Translator) -> None:
        self._new_queue = partial(_TopicQueue, link, names, translator)
        self._queue: _TopicQueue | None = None
        self._locks = Locks()

    async def listen(self, pattern: str, received: Callable[[list[Message]], None]) -> TopicFeed:
        if "\n" in pattern or "\r" in pattern:
            raise Invalid("RabbitMQ cannot subscribe to a topic with a line end in its name")
        async with self._locks.hold("opening"):
            if self._queue is None:
                queue = self._new_queue()
                await queue.open()
                self._queue = queue
        return await self._queue.add(pattern, received)
