"""The backend contract on Kafka, and the wiring of its parts."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from twisted.internet import defer
from twisted.internet.defer import Deferred

from proxy.backends.kafka import claims
from proxy.backends.kafka.archive import Archive
from proxy.backends.kafka.catalog import Catalog
from proxy.backends.kafka.claims import Claims
from proxy.backends.kafka.clients import Clients
from proxy.backends.kafka.cluster import Cluster, Topic
from proxy.backends.kafka.fetcher import Fetcher
from proxy.backends.kafka.ledger import Ledger
from proxy.backends.kafka.link import Link
from proxy.backends.kafka.mailboxes import Mailbox, Mailboxes
from proxy.backends.kafka.names import Names
from proxy.backends.kafka.options import KafkaOptions, client_settings
from proxy.backends.kafka.publisher import Publisher
from proxy.backends.kafka.queues import Queues
from proxy.backends.kafka.records import Records
from proxy.backends.kafka.topics import Topics
from proxy.backends.urls import parse_options
from proxy.core import clock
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
from proxy.core.errors import NotFound, ProxyError, Unavailable
from proxy.core.message import Message
from proxy.core.topology import QueueSpec

SHARED_TOPIC_SETTINGS = {"retention.ms": 3_600_000, "segment.ms": 600_000}
CLOSE_SECONDS = 10


class KafkaBackend(Backend):
    def __init__(self, context: BackendContext) -> None:
        self._options = parse_options(KafkaOptions, context)
        self._settings = client_settings(context, self._options)
        self._replies = context.replies
        self._names = Names(context.prefix, self._options.topics.get(context.tenant, {}))
        self._member = secrets.token_hex(8)
        self._mailboxes = Mailboxes()
        self._link: Link | None = None
        self._connected = False
        self._disposing = 0
        self._disposed = clock.Signal()

    async def connect(self, lost: Callable[[ProxyError], None]) -> None:
        # Nothing that an earlier producer still holds may land after what the core now repeats.
        await self._disconnect()
        link = self._link = Link()
        clients = Clients(link, self._settings, self._options)
        fetchers: list[Fetcher] = []
        self._disposing += 1
        clock.spawn(self._dispose_when_over(link, clients, fetchers))
        try:
            await link.in_thread(lambda: clients.open(self._names.group))
            fetchers.append(Fetcher(link, clients.consumer))
            await self._wire(link, clients, fetchers[0])
            link.check()
        except BaseException:
            await self._disconnect()
            raise
        link.lost = lost
        self._connected = True

    async def _wire(self, link: Link, clients: Clients, fetcher: Fetcher) -> None:
        names, options = self._names, self._options
        cluster = self._cluster = Cluster(link, clients, options, names.group)
        self._catalog = Catalog(link, cluster, clients.producer, names, options.partitions)
        records = Records(names, self._replies, self._catalog.topic_name)
        self._publisher = Publisher(
            link,
            clients,
            self._catalog,
            records,
            f"{names.group}.{self._member}",
            options.max_message_bytes,
        )
        replies, *_ = await clock.gather(
            [
                self._shared_topic(names.replies, SHARED_TOPIC_SETTINGS),
                self._shared_topic(names.topics, SHARED_TOPIC_SETTINGS),
                self._shared_topic(names.claims, claims.TOPIC_SETTINGS),
            ]
        )
        await cluster.committed(replies.partitions)  # Shows now if the group is out of bounds.
        await self._mailboxes.attach(link, cluster, fetcher, records, replies)
        self._claims = Claims(link, self._publisher, names.claims, self._member)
        await self._claims.join(cluster, fetcher)
        archive = Archive(link, cluster, fetcher, self._publisher, names.archive)
        self._ledger = Ledger(link, cluster, self._catalog, self._claims, archive)
        self._queues = Queues(link, cluster, fetcher, self._claims, records, self._ledger)
        self._topics = Topics(link, cluster, fetcher, records, names)

    async def _shared_topic(self, name: str, settings: Mapping[str, object]) -> Topic:
        return await self._cluster.find(name) or await self._cluster.create(name, 1, settings)

    async def _dispose_when_over(
        self, link: Link, clients: Clients, fetchers: list[Fetcher]
    ) -> None:
        def close_clients() -> None:
            for fetcher in fetchers:
                fetcher.join()
            clients.close()

        with suppress(Unavailable):
            await link.wait(clock.Signal())
        try:
            await link.dispose(close_clients)
        finally:
            self._disposing -= 1
            self._disposed.fire()

    async def _disconnect(self) -> None:
        self._connected = False
        if self._link is not None:
            self._link.lost = None
            self._link.fail(Unavailable("the connection to Kafka is closed"))
        while self._disposing:
            await self._disposed.wait()

    async def close(self) -> None:
        with suppress(ProxyError):
            self._check().lost = None
            await clock.within(CLOSE_SECONDS, self._leave(), "Kafka")
        await self._disconnect()

    async def _leave(self) -> None:
        await clock.gather(feed.close() for feed in list(self._queues.feeds.values()))
        await self._claims.leave()
        await self._ledger.trim()

    def _check(self) -> Link:
        if self._link is None or not self._connected:
            raise Unavailable("not connected to Kafka")
        self._link.check()
        return self._link

    def publish(self, parcels: Sequence[Parcel], atomic: bool = False) -> Deferred[list[Bounce]]:
        try:
            self._check()
        except Unavailable as error:
            return defer.fail(error)
        return self._publisher.publish(parcels, atomic)

    async def check_atomic(self) -> None:
        self._check()
        await self._publisher.transactor()

    async def consume(self, queue: str, window: int, reader: QueueReader) -> Feed:
        self._check()
        if is_temporary(queue):
            return self._mailboxes.open(queue, window, reader)
        if (topic := await self._catalog.find(queue)) is None:
            raise NotFound(f"there is no queue {queue}")
        return await self._queues.open(queue, topic, window, reader)

    async def listen(self, pattern: str, received: Callable[[list[Message]], None]) -> TopicFeed:
        self._check()
        return await self._topics.listen(pattern, received)

    async def declare_queue(self, name: str, spec: QueueSpec) -> None:
        self._check()
        if is_temporary(name):
            self._mailboxes.by_name.setdefault(name, Mailbox())
        else:
            await self._catalog.ensure(name)

    async def find_queue(self, name: str) -> QueueInfo | None:
        self._check()
        if is_temporary(name):
            return await self._find_temporary(name)
        if (topic := await self._catalog.find(name)) is None:
            return None
        try:
            return QueueInfo(await self._queues.depth(name, topic))
        except NotFound:
            return None

    async def _find_temporary(self, name: str) -> QueueInfo | None:
        if mailbox := self._mailboxes.by_name.get(name):
            await self._mailboxes.catch_up()
            return QueueInfo(None if mailbox.overflowed else len(mailbox.waiting))
        if self._claims.alone:
            await self._claims.speak()  # Another proxy may have only just come.
        return None if self._claims.alone else QueueInfo(None)

    async def delete_queue(self, name: str) -> None:
        self._check()
        if is_temporary(name):
            self._mailboxes.by_name.pop(name, None)
        elif topic := await self._catalog.find(name):
            if feed := self._queues.feeds.get(name):  # Its last commit may still be under way.
                await feed.close()
            if await self._cluster.is_own(topic.name):
                await self._ledger.delete(topic)
                self._catalog.known.pop(name, None)
            else:
                with suppress(NotFound):
                    await self._ledger.skip_to_end(topic)

    async def list_queues(self) -> list[str]:
        """A topic that the proxy neither made nor has read is somebody else's business."""
        self._check()
        partitions = await self._catalog.partitions()
        read = {topic for topic, _ in await self._cluster.committed(partitions)}
        queues = []
        for topic in sorted({topic for topic, _ in partitions}):
            queue = self._names.queue_in(topic)
            if queue is not None and (topic in read or await self._cluster.is_own(topic)):
                queues.append(queue)
        return queues
