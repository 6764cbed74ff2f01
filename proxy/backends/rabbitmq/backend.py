"""The backend contract, put together from the other modules."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakSet

from twisted.internet import defer
from twisted.internet.defer import Deferred

from proxy.backends.rabbitmq.feed import QueueFeed
from proxy.backends.rabbitmq.link import Link
from proxy.backends.rabbitmq.management import Management
from proxy.backends.rabbitmq.messages import Translator
from proxy.backends.rabbitmq.names import Names
from proxy.backends.rabbitmq.publisher import Publisher
from proxy.backends.rabbitmq.settings import Settings
from proxy.backends.rabbitmq.topics import Topics
from proxy.backends.rabbitmq.topology import NativeExchanges, Queues
from proxy.backends.rabbitmq.upkeep import Upkeep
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
from proxy.core.clock import gather, within
from proxy.core.errors import ProxyError, Unavailable
from proxy.core.message import Message
from proxy.core.topology import BUILT_IN_EXCHANGES, QueueSpec

_CLOSE_SECONDS = 3


class _Session(NamedTuple):
    link: Link
    publisher: Publisher
    topics: Topics
    feeds: WeakSet[QueueFeed]


class RabbitMQ(Backend):
    enforces_arguments = True
    exchanges: NativeExchanges

    def __init__(self, context: BackendContext) -> None:
        self._settings = settings = Settings.read(context)
        self._names = Names(context.prefix)
        self._translator = Translator(self._names, context.replies)
        self._queues = Queues(self._request, self._names)
        self.exchanges = NativeExchanges(self._request, self._names)
        url = settings.options.management_url
        self._management = Management(url, settings, context.config_dir) if url else None
        self._session: _Session | None = None
        self._dialling: Link | None = None

    async def connect(self, lost: Callable[[ProxyError], None]) -> None:
        problems: list[ProxyError] = []
        for host, port in self._settings.hosts:
            link = self._dialling = Link(self._settings, host, port)
            try:
                await self._prepare(link)
            except BaseException as problem:
                link.abort(Unavailable("gave up connecting"))
                if not isinstance(problem, ProxyError) or self._dialling is not link:
                    raise
                problems.append(problem)
                continue
            link.on_lost = lost
            publisher = Publisher(link.publishing, self._names, self._translator)
            topics = Topics(link, self._names, self._translator)
            self._session, self._dialling = _Session(link, publisher, topics, WeakSet()), None
            return
        kind = next((type(p) for p in problems if type(p) is not Unavailable), Unavailable)
        raise kind("; ".join(map(str, problems)))

    async def _prepare(self, link: Link) -> None:
        await link.open()
        if self._names.prefix:
            exchanges = NativeExchanges(link.request, self._names)
            for name, spec in BUILT_IN_EXCHANGES.items():
                await exchanges.declare(name, spec)

    async def close(self) -> None:
        dialling, self._dialling = self._dialling, None
        if dialling:
            dialling.abort(Unavailable("the backend is closed"))
        if session := self._session:
            session.link.on_lost = lambda error: None
            with suppress(Unavailable):
                closing = gather([feed.close() for feed in list(session.feeds)])
                await within(_CLOSE_SECONDS, closing, "closing")
            await session.link.close()

    def publish(self, parcels: Sequence[Parcel], atomic: bool = False) -> Deferred[list[Bounce]]:
        try:
            return self._connected().publisher.publish(parcels, atomic)
        except Unavailable as error:
            return defer.fail(error)

    async def consume(self, queue: str, window: int, reader: QueueReader) -> Feed:
        session = self._connected()
        channel = await session.link.feed_channel()
        upkeep = Upkeep(
            queue, self._queues, session.publisher, self._settings.options.delivery_limit
        )
        feed = QueueFeed(channel, self._names.queue(queue), self._translator, reader, upkeep)
        await feed.open(window)
        session.feeds.add(feed)
        return feed

    async def listen(self, pattern: str, received: Callable[[list[Message]], None]) -> TopicFeed:
        return await self._connected().topics.listen(pattern, received)

    async def declare_queue(self, name: str, spec: QueueSpec) -> None:
        await self._queues.declare(name, spec)

    async def find_queue(self, name: str) -> QueueInfo | None:
        return await self._queues.find(name)

    async def delete_queue(self, name: str) -> None:
        await self._queues.delete(name)

    async def list_queues(self) -> list[str] | None:
        if self._management is None:
            return None
        names = map(self._names.own, await self._management.queues())
        return [name for name in names if name is not None and not is_temporary(name)]

    def _connected(self) -> _Session:
        if self._session is None or self._session.link.error:
            raise Unavailable("not connected to RabbitMQ")
        return self._session

    async def _request(self, method: Any) -> Any:
        return await self._connected().link.request(method)
