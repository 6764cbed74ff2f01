"""A client's subscription, as the core sees it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

from proxy.core.backend import Delivery
from proxy.core.clock import soon
from proxy.core.errors import ProxyError
from proxy.core.message import Message
from proxy.core.settings import MIB

if TYPE_CHECKING:
    from proxy.core.dispatcher import Dispatcher

UNLIMITED_PREFETCH = 10_000
_AUTO_ACK_PREFETCH = 2000
_AUTO_ACK_BYTES = 16 * MIB
_PREFETCH_BYTES = 512 * MIB
_LEAST_PREFETCH = 4


class Sink(Protocol):
    """The front end's side of a consumer."""

    def deliver(self, consumer: Consumer, deliveries: list[Delivery]) -> None:
        """Each must come back through the session's `ack` or `nack`, or by `release`."""

    def cancelled(self, consumer: Consumer, error: ProxyError | None) -> None:
        """No more will come: its queue was deleted or it is too slow. None ends a browse."""


class Source(Protocol):
    """A queue, one subscriber's share of a topic, or a browser's copy of a queue."""

    @property
    def dispatcher(self) -> Dispatcher: ...

    def settle(self, deliveries: list[Delivery]) -> None: ...

    def requeue(self, deliveries: list[Delivery], refused: bool) -> None:
        """`refused` if the client said so, rather than left."""

    def reject(self, deliveries: list[Delivery], fallback: str | None) -> None: ...

    def consumer_left(self) -> None: ...


class SharedCredit:
    """A limit on what several consumers hold together."""

    def __init__(self) -> None:
        self.limit = 0  # 0 for none
        self.used = 0
        self.consumers: dict[Consumer, None] = {}

    def set_limit(self, limit: int) -> None:
        self.limit = limit
        self.wake()

    def wake(self) -> None:
        for consumer in self.consumers:
            soon(consumer.source.dispatcher.deal)


@dataclass(frozen=True, slots=True)
class ConsumerOptions:
    auto_ack: bool = False
    """The front end itself acknowledges, once the socket has taken the bytes."""
    prefetch: int = 0
    """0 for no limit of the client's own."""
    prefetch_bytes: int = 0
    """Turned into a count by the typical size of a message. 0 for none."""
    shared_credit: SharedCredit | None = None
    selector: Callable[[Message], bool] | None = None
    filters: bool = False
    """The queue stands for a topic subscription, so what no selector wants is dropped."""
    priority: int = 0
    exclusive: bool = False
    """Others stand by while this one is there."""
    sole: bool = False
    """Others are refused while this one is there."""


class Consumer:
    """Gets nothing until `start`, so that the front end can answer the request first."""

    __slots__ = (
        "hand",
        "held",
        "in_line",
        "last_served",
        "limit",
        "options",
        "room",
        "sink",
        "source",
        "started",
        "stopped",
    )

    def __init__(self, source: Source, sink: Sink, options: ConsumerOptions) -> None:
        self.source = source
        self.sink = sink
        self.options = options
        self.held: set[Delivery] = set()
        self.started = self.stopped = False
        # The dispatcher's bookkeeping.
        self.limit = self.room = self.last_served = 0
        self.in_line = False
        self.hand: list[Delivery] = []

    def start(self) -> None:
        if not self.stopped:
            self.started = True
            if self.options.shared_credit is not None:
                self.options.shared_credit.consumers[self] = None
            self.source.dispatcher.start(self)

    def stop(self) -> None:
        """Deliver no more. What it holds can still be acknowledged."""
        if not self.stopped:
            self.stopped = True
            if self.options.shared_credit is not None:
                self.options.shared_credit.consumers.pop(self, None)
            self.source.dispatcher.remove(self)
            self.source.consumer_left()

    def cancel(self, error: ProxyError | None) -> None:
        self.stop()
        self.sink.cancelled(self, error)

    def change_credit(self, prefetch: int, shared: SharedCredit) -> None:
        """Put a started consumer under a shared limit. Its queue is then due for a review."""
        if self.options.shared_credit is None:
            shared.used += len(self.held)
            shared.consumers[self] = None
        self.options = replace(self.options, prefetch=prefetch, shared_credit=shared)
        self.fit(self.source.dispatcher.message_size)
        self.source.dispatcher.regroup()

    def fit(self, message_size: int) -> None:
        """Set how many it may hold, given how large messages are."""
        options, before = self.options, self.limit
        if options.auto_ack:
            count, size = _AUTO_ACK_PREFETCH, _AUTO_ACK_BYTES
        else:
            count, size = options.prefetch or UNLIMITED_PREFETCH, _PREFETCH_BYTES
        self.limit = min(count, max(size // message_size, _LEAST_PREFETCH))
        if options.prefetch_bytes:
            self.limit = min(self.limit, max(options.prefetch_bytes // message_size, 1))
        self.room = self.limit - len(self.held)
        if not self.stopped:
            self.source.dispatcher.credit += self.limit - before

    def has_room(self) -> bool:
        shared = self.options.shared_credit
        return self.room > 0 and not (shared and shared.limit and shared.used >= shared.limit)

    def let_go(self, deliveries: list[Delivery]) -> None:
        """Free the credit of deliveries that it holds."""
        self.held.difference_update(deliveries)
        self.room = self.limit - len(self.held)
        if (shared := self.options.shared_credit) is not None:
            shared.used -= len(deliveries)
            shared.wake()
        if not self.stopped:
            dispatcher = self.source.dispatcher
            dispatcher.held -= len(deliveries)
            dispatcher.has_room(self)
