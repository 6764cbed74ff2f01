"""What differs between the two brokers."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import NamedTuple, TypeAlias

from proxy.backends.activemq.connection import Connection
from proxy.backends.activemq.names import Names
from proxy.core.backend import Delivery, QueueInfo
from proxy.core.topology import QueueSpec

Route: TypeAlias = dict[str, str]
"""The headers of a SEND or SUBSCRIBE that say where."""


class Link(NamedTuple):
    """The way to one host, from a `connect` until it is lost."""

    inbound: Connection
    """Holds every feed. Nothing is published on it, so flow control never holds up an ACK."""
    dial: Callable[[], Awaitable[Connection]]
    """Opens another connection, which is closed with the link."""


class Progress(ABC):
    """How a feed is getting on."""

    spares = 0
    """Arrivals that were dropped, and so brought the reader no further."""

    @abstractmethod
    def arrivals(self) -> int:
        """How many messages it has had from the broker. Raises `Unavailable` if it is over."""

    def unsettled(self) -> int:
        """How many of those it has yet to acknowledge."""
        return 0

    def is_full(self) -> bool:
        return False


class Flavour(ABC):
    """Outlasts reconnections. Its methods take names as they are on the broker."""

    names: Names
    link: Link
    ack_header: str
    """The one that holds a MESSAGE's ack id, whatever headers its producer has set."""
    window_header: str
    least_weight: int
    """What the smallest message takes from a subscription's window."""
    keeps_one_order: bool
    """Whether a queue's order holds for persistent, transient and returned messages alike."""
    needs_prodding: bool
    """Whether a queue stops short of filling a window until something is acknowledged."""
    carries_priority: bool
    """Whether `priority` can be set without changing the order."""
    has_virtual_topics = False

    async def attach(self, link: Link) -> None:
        self.link = link

    @abstractmethod
    def is_server(self, server: str) -> bool:
        """Whether this flavour suits a broker that gives this name in CONNECTED."""

    @abstractmethod
    def route(self, name: str, topic: bool) -> Route:
        """For SEND."""

    def reply_to(self, name: str, topic: bool) -> str:
        """What native workers can answer to, once `prepare_replies` has been awaited."""
        return self.route(name, topic)["destination"]

    async def prepare_replies(self) -> None:
        return

    @abstractmethod
    def name_in(self, destination: str) -> str:
        """The name in the `destination` of a topic's MESSAGE."""

    @abstractmethod
    def header_name(self, written: str) -> str:
        """The name of a header, from how the broker writes it."""

    @abstractmethod
    def weight(self, headers: Mapping[str, str], body: bytes) -> int:
        """No less than what a MESSAGE takes from a subscription's window."""

    @abstractmethod
    def is_text(self, names: tuple[str, ...]) -> bool:
        """From the names of a MESSAGE's headers."""

    @abstractmethod
    def native_id(self, headers: Mapping[str, str]) -> str:
        """The same on each delivery."""

    def note_returned(self, acks: Iterable[str]) -> None:
        """These were handed to the core, and are going back."""
        return

    def recall_returned(self, deliveries: list[Delivery]) -> None:
        """Count an attempt for those that went back, if the broker does not."""
        return

    @abstractmethod
    def check_size(self, head_bytes: int, body_bytes: int) -> None:
        """Raises `Invalid`, naming the limit, for a large message that the broker cannot hold."""

    @abstractmethod
    async def reply_route(self, reply_to: str) -> Route | None:
        """Where a native caller waits. None if it has gone, or named something it should not."""

    @abstractmethod
    async def queue_source(self, name: str) -> Route:
        """For SUBSCRIBE. May raise `Refused`."""

    @abstractmethod
    async def topic_source(self, pattern: str, key: str) -> Route:
        """For SUBSCRIBE; `key` is unique to the subscription. May raise `Refused`."""

    @abstractmethod
    async def catch_up_queue(self, name: str, feed: Progress) -> None: ...

    @abstractmethod
    async def catch_up_topic(self, key: str, feed: Progress) -> None: ...

    async def fix_order(self, name: str) -> None:
        """Make a queue's transient messages go before persistent ones that are yet to be sent."""
        return

    @abstractmethod
    async def declare(self, name: str, spec: QueueSpec, temporary: bool) -> None: ...

    @abstractmethod
    async def find(self, name: str, likely: bool) -> QueueInfo | None:
        """If the broker will not say, the queue is taken to exist if that is `likely`."""

    @abstractmethod
    async def delete(self, name: str, temporary: bool) -> None: ...

    @abstractmethod
    async def queues(self) -> list[str] | None: ...
