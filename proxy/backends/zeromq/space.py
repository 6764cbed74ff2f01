"""The part of the hub's engine that one name prefix sees."""

from __future__ import annotations

import secrets
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from proxy.backends.embedded.engine import Engine
from proxy.core.address import NATIVE, QUEUE, TOPIC, Address
from proxy.core.backend import Bounce, Parcel
from proxy.core.clock import Signal
from proxy.core.message import Message

T = TypeVar("T")

_MAX_UNANSWERED = 100_000


class Unanswered(Generic[T]):
    """Requests under way, by tokens that cannot be guessed. The oldest are forgotten."""

    def __init__(self) -> None:
        self._requests: OrderedDict[str, T] = OrderedDict()

    def add(self, request: T) -> str:
        if len(self._requests) >= _MAX_UNANSWERED:
            self._requests.popitem(last=False)
        token = secrets.token_hex(12)
        self._requests[token] = request
        return token

    def take(self, token: str) -> T | None:
        return self._requests.pop(token, None)


class Space:
    def __init__(self, engine: Engine, prefix: str) -> None:
        self.engine = engine
        self.callers: Unanswered[Callable[[Message], object]] = Unanswered()
        self._laggards: set[object] = set()
        self._caught_up = Signal()
        # After a queue's name, so that the engine still knows a temporary one by its start.
        self._queue_suffix = "/" + prefix
        self._topic_word = "/" + prefix.replace(".", "/")

    def queue(self, name: str) -> str:
        return name + self._queue_suffix

    def topic(self, key: str) -> str:
        return f"{self._topic_word}.{key}"

    async def list_queues(self) -> list[str]:
        suffix, names = self._queue_suffix, await self.engine.list_queues()
        return [name.removesuffix(suffix) for name in names if name.endswith(suffix)]

    def set_lagging(self, listener: object, lagging: bool) -> None:
        """While any listener lags, sends to topics are not confirmed."""
        if lagging:
            self._laggards.add(listener)
        else:
            self._laggards.discard(listener)
            self._caught_up.fire()

    async def publish(self, parcels: Sequence[Parcel], atomic: bool = False) -> list[Bounce]:
        inner: list[Parcel] = []
        answers: list[Parcel] = []
        for to, messages in parcels:
            if to.exchange == NATIVE:
                answers.append((to, messages))
            else:
                key = self.queue(to.key) if to.exchange == QUEUE else self.topic(to.key)
                inner.append((Address(to.exchange, key), messages))
        bounces = await self.engine.publish(inner, atomic)
        refusal = next((each.error for each in bounces if each.error), None) if atomic else None
        for to, messages in answers:
            for message in messages:
                if not refusal and (answer := self.callers.take(to.key)):
                    answer(message)
                else:
                    bounces.append(Bounce(to, message, refusal))
        while self._laggards and any(to.exchange == TOPIC for to, _ in inner):
            await self._caught_up.wait()
        return bounces
