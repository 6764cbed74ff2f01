"""The backend contract, put together from the other modules."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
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
from proxy.core.address import is_temporary, queue_address
from proxy.core.backend import (
    Backend,
    BackendContext,
    Bounce,
    Delivery,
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
        self._delivery_limits: dict[str, int] = {}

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
        renew = partial(self._renew_if_worn, queue)
        feed = QueueFeed(channel, self._names.queue(queue), self._translator, reader, renew)
        await feed.open(window)
        session.feeds.add(feed)
        return feed

    async def listen(self, pattern: str, received: Callable[[list[Message]], None]) -> TopicFeed:
        return await self._connected().topics.listen(pattern, received)

    async def declare_queue(self, name: str, spec: QueueSpec) -> None:
        await self._queues.declare(name, spec)
        if spec.queue_type == "quorum" and spec.delivery_limit is not None:
            self._delivery_limits[name] = spec.delivery_limit

    async def find_queue(self, name: str) -> QueueInfo | None:
        return await self._queues.find(name)

    async def delete_queue(self, name: str) -> None:
        await self._queues.delete(name)
        self._delivery_limits.pop(name, None)

    async def list_queues(self) -> list[str] | None:
        if self._management is None:
            return None
        names = map(self._names.own, await self._management.queues())
        return [name for name in names if name is not None and not is_temporary(name)]

    async def _renew_if_worn(self, queue: str, feed: Feed, deliveries: list[Delivery]) -> None:
        """Put fresh copies at the end of a quorum queue rather than give back too often.

        It counts each return, and drops a message after too many. No other queue counts past 1.
        """
        usual = self._settings.options.delivery_limit
        declared = self._delivery_limits.get(queue)
        worn = max(2, usual * 3 // 4) if declared is None else min(declared, usual) * 3 // 4
        if any(delivery.attempts >= worn for delivery in deliveries):
            copies = self.publish([(queue_address(queue), [each.message for each in deliveries])])
            bounces = await within(_CLOSE_SECONDS, copies, "renewing messages")
            refused = {bounce.message for bounce in bounces}
            feed.settle([each for each in deliveries if each.message not in refused])

    def _connected(self) -> _Session:
        if self._session is None or self._session.link.error:
            raise Unavailable("not connected to RabbitMQ")
        return self._session

    async def _request(self, method: Any) -> Any:
        return await self._connected().link.request(method)
