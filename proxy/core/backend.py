"""The contract between the core and a broker.

A backend is thin. It stores and feeds messages over one set of connections, and says when that is
lost. Reconnecting, resubscribing, holding and repeating sends, deadlines, selectors, groups,
redelivery and everything else that clients see is the core's work.

Everything is called, and calls back, on the reactor thread. Names are the tenant's own: the
backend adds the tenant's prefix and escapes what its broker cannot hold. While it is not
connected, and for whatever is under way when the connection goes, it raises `Unavailable`.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias

from twisted.internet.defer import Deferred

from proxy.core.address import Address
from proxy.core.errors import ProxyError
from proxy.core.message import Message
from proxy.core.replies import NativeReplies
from proxy.core.topology import Binding, ExchangeSpec, QueueSpec

Parcel: TypeAlias = tuple[Address, list[Message]]
"""Messages for one queue, topic or native reply address; with `Backend.exchanges`, any address."""

_arrivals = itertools.count()


@dataclass(frozen=True)
class BackendContext:
    """What `create(context) -> Backend`, the entry point for a URL scheme, is given.

    `create` opens nothing. It raises `Invalid` for a bad URL or option.
    """

    name: str
    url: str
    options: Mapping[str, Any]
    """The other keys of the backend's table in the configuration file."""
    tenant: str
    prefix: str
    data_dir: Path
    replies: NativeReplies
    config_dir: Path = Path()
    """What relative paths among the options are relative to."""
    disk_limit: Callable[[], int | None] = lambda: None
    """The tenant's present quota in bytes, for a backend that keeps messages on this machine."""


class Bounce(NamedTuple):
    """A message of a batch that was not stored."""

    address: Address
    message: Message
    error: ProxyError | None = None
    """Why it was refused, or None if there was simply nobody to give it to."""


def bounce_all(parcels: Sequence[Parcel], error: ProxyError | None) -> list[Bounce]:
    return [Bounce(address, each, error) for address, messages in parcels for each in messages]


class QueueInfo(NamedTuple):
    depth: int | None
    """Messages that wait on the broker, not counting those out on feeds. None if unknown."""
    consumers: int | None = None
    """Readers on the broker, with this backend's own feed as one. None if unknown."""


class Delivery:
    """A message on loan from a feed."""

    __slots__ = ("attempts", "feed", "message", "rank", "tag")

    def __init__(self, message: Message, feed: Feed | None, tag: Any, attempts: int = 0) -> None:
        self.message = message
        self.feed = feed
        self.tag = tag  # the backend's own
        self.attempts = attempts  # earlier deliveries; 1 where the broker only has a flag
        self.rank = next(_arrivals)  # lower goes first


class QueueReader(Protocol):
    def received(self, deliveries: list[Delivery]) -> None:
        """The next messages, in order. Never called before `consume` has returned its feed."""

    def ended(self, error: ProxyError) -> None:
        """This feed is over though the backend is connected, and its deliveries are void.

        After `NotFound` the queue is gone. After any other error the core opens a new feed.
        """


class Feed(ABC):
    """A queue's messages. It lasts until closed, ended or disconnected; then calls do nothing."""

    supply: Any = None  # the core's own note of whom the feed serves

    @abstractmethod
    def set_window(self, count: int) -> None:
        """Keep delivering while fewer than `count` (1 to 65,535) deliveries are unsettled.

        Widening must work, keeping order and the deliveries that are out. Narrowing is a wish.
        """

    @abstractmethod
    def settle(self, deliveries: list[Delivery]) -> None:
        """Remove these from the queue for good. They come in any order, each once."""

    def reject(self, deliveries: list[Delivery]) -> None:
        """Settle as refused, so that a broker that enforces arguments dead-letters them."""
        self.settle(deliveries)

    @abstractmethod
    async def catch_up(self) -> None:
        """Return once all that was confirmed before the call is delivered or the window is full.

        What other readers took counts as delivered. Raises `Unavailable` if the feed is over.
        """

    @abstractmethod
    async def close(self) -> None:
        """Make earlier settling final, and give the rest back in its order. Never raises."""


class TopicFeed(ABC):
    """A pattern's messages, as they come. It lasts until closed or disconnected."""

    @abstractmethod
    async def catch_up(self) -> None:
        """Return once everything that was confirmed before the call is delivered."""

    @abstractmethod
    async def close(self) -> None:
        """Never raises."""


class Exchanges(ABC):
    """Offered by a broker that routes for itself, so that its native applications take part."""

    @abstractmethod
    async def declare(self, name: str, spec: ExchangeSpec) -> None:
        """Raises `Conflict` if it exists with other settings. The core does the auto-deleting."""

    @abstractmethod
    async def exists(self, name: str) -> bool: ...

    @abstractmethod
    async def delete(self, name: str) -> None: ...

    @abstractmethod
    async def bind(self, binding: Binding) -> None:
        """Raises `NotFound` if either end is missing."""

    @abstractmethod
    async def unbind(self, binding: Binding) -> None: ...


class Backend(ABC):
    """One tenant's use of one broker."""

    exchanges: Exchanges | None = None
    enforces_arguments = False
    """Whether the broker itself applies TTL, expiry, length, priority and dead-lettering."""
    has_native_clients = True
    """Whether programs can reach its queues and topics without going through a proxy."""

    @abstractmethod
    async def connect(self, lost: Callable[[ProxyError], None]) -> None:
        """Try each host once; raise a `ProxyError` naming the wrong address, login or certificate.

        After success, call `lost` once when any connection fails or falls silent, *before* failing
        the calls under way. All feeds are then over, and the core calls `connect` again.
        """

    @abstractmethod
    async def close(self) -> None:
        """Make settling final and let go of every socket, file and thread, in any state."""

    @abstractmethod
    def publish(self, parcels: Sequence[Parcel], atomic: bool = False) -> Deferred[list[Bounce]]:
        """Store a batch. Fires once every message is safe, but for the bounces that it lists.

        Many batches are under way at once and may finish in any order, but each queue and topic
        gets its messages in the order of the calls. A message comes out of a feed with every
        field as it went in. The lists stay the caller's, and are not changed.

        The core declares a queue before it publishes there. If it has gone since, bounce the
        message or make the queue again; but never make a temporary queue again.
        With `atomic`, store all or nothing if the broker can.
        """

    async def check_atomic(self) -> None:  # noqa: B027
        """Raise the reason if the broker is set up so that it would refuse every atomic batch."""

    def copies_itself(self, topic: str, queue: str) -> bool:
        """Whether the broker, unasked, puts what native clients send to the topic in the queue."""
        return False

    @abstractmethod
    async def consume(self, queue: str, window: int, reader: QueueReader) -> Feed:
        """Open the only feed that this backend has on the queue. May raise `NotFound`."""

    @abstractmethod
    async def listen(self, pattern: str, received: Callable[[list[Message]], None]) -> TopicFeed:
        """Deliver, once each, the matching topic messages published from the return onwards.

        Patterns are those of `proxy.core.patterns`. They may overlap, but each is asked for once.
        """

    @abstractmethod
    async def declare_queue(self, name: str, spec: QueueSpec) -> None:
        """Make the queue if it is missing. The core does the auto-deleting and the exclusion.

        Raises `Invalid` for a name that the broker cannot hold, and `Conflict` if the broker
        enforces arguments, some are given, and the queue exists with others.
        """

    @abstractmethod
    async def find_queue(self, name: str) -> QueueInfo | None:
        """None if there is no such queue. Never makes one."""

    @abstractmethod
    async def delete_queue(self, name: str) -> None:
        """Remove it with its messages, if it exists. The core has closed its feed."""

    async def list_queues(self) -> list[str] | None:
        """The tenant's queues but for temporary ones, or None if the broker will not say."""
        return None
