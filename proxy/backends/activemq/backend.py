"""The backend's life: finding a host, and ending everything together when a connection fails."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Annotated

from pydantic import Field
from twisted.internet.defer import Deferred, fail

from proxy.backends.activemq.codec import Codec
from proxy.backends.activemq.connection import Connection, Refused
from proxy.backends.activemq.feeds import PatternFeed, QueueFeed
from proxy.backends.activemq.flavour import Flavour, Link
from proxy.backends.activemq.publisher import Publisher, Queues
from proxy.backends.activemq.virtual import topic_of
from proxy.backends.urls import BrokerUrl
from proxy.core.address import is_temporary
from proxy.core.backend import (
    Backend,
    BackendContext,
    Bounce,
    Feed,
    Parcel,
    QueueInfo,
    QueueReader,
    TopicFeed,
)
from proxy.core.clock import within
from proxy.core.errors import Invalid, ProxyError, Unavailable
from proxy.core.message import Message
from proxy.core.topology import QueueSpec
from proxy.net.dial import CONNECT_SECONDS, TlsOptions, dial

_GOODBYE_SECONDS = 5


class Options(TlsOptions):
    heartbeat_seconds: Annotated[float, Field(ge=0.5, le=3600)] = 10
    native_groups: bool = True
    """Whether the broker sees `JMSXGroupID`, and so keeps a group on one of its consumers."""


class ActiveMQBackend(Backend):
    def __init__(
        self,
        context: BackendContext,
        url: BrokerUrl,
        options: Options,
        secure: bool,
        flavour: Flavour,
    ) -> None:
        self._context = context
        self._url = url
        self._options = options
        self._secure = secure
        self._flavour = flavour
        self._names = flavour.names
        self._codec = Codec(flavour, context.replies, options.native_groups)
        self._queues = Queues({}, {})
        self._connections: list[Connection] = []  # a new list for each attempt to connect
        self._publisher: Publisher | None = None  # only while connected

    async def connect(self, lost: Callable[[ProxyError], None]) -> None:
        errors: list[ProxyError] = []
        for host, port in self._url.hosts:
            connections = self._connections = []
            try:
                return await self._connect_to(host, port, lost)
            except BaseException as error:
                closed = connections is not self._connections
                self._drop(connections, Unavailable("the connection was given up"))
                if closed or not isinstance(error, ProxyError):
                    raise
                errors.append(error)
        # A host that answered knows better what is wrong than one that is down.
        kind = next((type(e) for e in errors if not isinstance(e, Unavailable)), Unavailable)
        raise kind("; ".join(map(str, errors)))

    async def _connect_to(self, host: str, port: int, lost: Callable[[ProxyError], None]) -> None:
        connections = self._connections
        dial_again = partial(self._dial, host, port, connections)
        inbound = await dial_again()
        await self._flavour.attach(Link(inbound, dial_again))
        publisher = Publisher(self._flavour, self._codec, self._queues)
        await publisher.open()
        if inbound.error:
            raise inbound.error

        def ended(cause: ProxyError) -> None:
            error = Unavailable(str(cause))
            if self._publisher is publisher:
                self._publisher = None
                inbound.error = error  # To the calls under way, this is no refusal.
                lost(error)
            self._drop(connections, error)

        inbound.lost = ended
        self._publisher = publisher

    async def _dial(self, host: str, port: int, connections: list[Connection]) -> Connection:
        peer, url, options = f"{host}:{port}", self._url, self._options
        tls = options.for_host(host, self._context.config_dir) if self._secure else None
        connection = await dial(host, port, Connection(peer, options.heartbeat_seconds), tls)
        connections[:] = [each for each in connections if not each.error] + [connection]
        login = {"host": url.path or host}
        if url.username is not None:
            login |= {"login": url.username, "passcode": url.password or ""}
        try:
            server = await within(CONNECT_SECONDS, connection.log_in(login), f"STOMP on {peer}")
            if not self._flavour.is_server(server):
                raise Invalid(f"{peer} is {server or 'a broker'!r}, not for {url.scheme}:// URLs")
            if connections is not self._connections:
                raise Unavailable("the connection was given up")
        except BaseException:
            connection.drop(Unavailable("the connection was given up"))
            raise
        return connection

    def _drop(self, connections: list[Connection], error: ProxyError) -> None:
        if connections is self._connections:
            self._connections = []
        for connection in list(connections):
            connection.drop(error)

    async def close(self) -> None:
        connections, connected = self._connections, self._publisher is not None
        self._publisher = None
        try:
            if connected:
                with suppress(ProxyError):
                    goodbye = self._flavour.link.inbound.disconnect()
                    await within(_GOODBYE_SECONDS, goodbye, "disconnecting")
        finally:
            self._drop(connections, Unavailable("the backend is closed"))

    def publish(self, parcels: Sequence[Parcel], atomic: bool = False) -> Deferred[list[Bounce]]:
        if self._publisher is None:
            return fail(Unavailable("the broker is not connected"))
        return self._publisher.publish(parcels, atomic)

    def copies_itself(self, topic: str, queue: str) -> bool:
        on_broker = self._names.on_broker
        return self._flavour.has_virtual_topics and topic_of(on_broker(queue)) == on_broker(topic)

    async def consume(self, queue: str, window: int, reader: QueueReader) -> Feed:
        with self._asking():
            feed = QueueFeed(self._flavour, self._codec, queue, window, reader)
            await feed.open()
            return feed

    async def listen(self, pattern: str, received: Callable[[list[Message]], None]) -> TopicFeed:
        with self._asking():
            feed = PatternFeed(self._flavour, self._codec, pattern, received)
            await feed.open()
            return feed

    async def declare_queue(self, name: str, spec: QueueSpec) -> None:
        with self._asking():
            await self._flavour.declare(self._names.on_broker(name), spec, is_temporary(name))
            self._queues.declared[name] = spec

    async def find_queue(self, name: str) -> QueueInfo | None:
        with self._asking():
            return await self._flavour.find(self._names.on_broker(name), is_temporary(name))

    async def delete_queue(self, name: str) -> None:
        with self._asking():
            self._queues.declared.pop(name, None)
            self._queues.had_durable.pop(name, None)
            await self._flavour.delete(self._names.on_broker(name), is_temporary(name))

    async def list_queues(self) -> list[str] | None:
        with self._asking():
            found = await self._flavour.queues()
        if found is None:
            return None
        names = {each: self._names.of_tenant(each) for each in found}
        return [
            name
            for each, name in names.items()
            if name and not is_temporary(name) and self._names.on_broker(name) == each
        ]

    @contextmanager
    def _asking(self) -> Iterator[None]:
        """A refusal is final unless it came with the loss of the connection."""
        publisher = self._publisher
        if publisher is None:
            raise Unavailable("the broker is not connected")
        try:
            yield
        except Refused as refusal:
            if publisher is self._publisher:
                raise refusal.final() from None
            raise
