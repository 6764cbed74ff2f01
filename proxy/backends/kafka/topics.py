"""Publish and subscribe: one reader for each Kafka topic, with patterns matched in the proxy."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from proxy.backends.kafka.cluster import Cluster, Partition, Topic
from proxy.backends.kafka.fetcher import Fetcher, Stream, weight
from proxy.backends.kafka.link import Link
from proxy.backends.kafka.names import Names
from proxy.backends.kafka.records import TOPIC_NAME, Record, Records, addressee
from proxy.core import clock
from proxy.core.address import topic_address
from proxy.core.backend import TopicFeed
from proxy.core.errors import NotFound, Unavailable
from proxy.core.message import Message
from proxy.core.patterns import PatternTree

CHECK_SECONDS = 2


class Source:
    """A Kafka topic that is being read."""

    def __init__(self, topic: Topic, name: str | None) -> None:
        self.topic = topic
        self.name = name
        """The tenant's name for it, or None for the shared one, whose records carry theirs."""
        self.listeners: PatternTree[Listener] = PatternTree()
        self.streams: dict[Partition, Stream] = {}


class Listener(TopicFeed):
    def __init__(
        self, topics: Topics, pattern: str, received: Callable[[list[Message]], None]
    ) -> None:
        self._topics = topics
        self.pattern = pattern
        self.received = received
        self.sources: list[Source] = []
        self.starts: dict[Partition, int] = {}

    async def catch_up(self) -> None:
        await self._topics.catch_up(self)

    async def close(self) -> None:
        self._topics.remove(self)


class Topics:
    def __init__(
        self, link: Link, cluster: Cluster, fetcher: Fetcher, records: Records, names: Names
    ) -> None:
        self._link = link
        self._cluster = cluster
        self._fetcher = fetcher
        self._records = records
        self._names = names
        self._sources: dict[str, Source] = {}
        self._moved = clock.Signal()
        link.every(CHECK_SECONDS, self._check_sources)

    async def listen(self, pattern: str, received: Callable[[list[Message]], None]) -> Listener:
        matcher: PatternTree[str] = PatternTree()
        matcher.add(pattern, pattern)
        names: dict[str, str | None] = {
            topic: name for name, topic in self._names.mapped.items() if matcher.match(name)
        }
        if pattern not in self._names.mapped:
            names[self._names.topics] = None
        topics = await clock.gather(map(self._find, names))
        partitions = [partition for topic in topics for partition in topic.partitions]
        listener = Listener(self, pattern, received)
        # "The end" would be looked up later, and miss what is published in between.
        listener.starts = dict(zip(partitions, await self._cluster.ends(partitions), strict=True))
        for topic in topics:
            source = self._sources.setdefault(topic.name, Source(topic, names[topic.name]))
            source.listeners.add(pattern, listener)
            listener.sources.append(source)
            if not source.streams:
                for partition in topic.partitions:
                    self._read(source, partition, listener.starts[partition])
        return listener

    async def catch_up(self, listener: Listener) -> None:
        streams = [stream for source in listener.sources for stream in source.streams.values()]
        ends = await self._cluster.ends(stream.partition for stream in streams)
        for stream, end in zip(streams, ends, strict=True):
            while stream.open and stream.position < end:
                await self._link.wait(self._moved)

    def remove(self, listener: Listener) -> None:
        while listener.sources:
            source = listener.sources.pop()
            source.listeners.remove(listener.pattern, listener)
            if not source.listeners:
                del self._sources[source.topic.name]
                for stream in source.streams.values():
                    self._fetcher.stop(stream)
        self._moved.fire()

    async def _find(self, name: str) -> Topic:
        if (topic := await self._cluster.find(name)) is None:
            raise NotFound(f"the Kafka topic {name} does not exist")
        return topic

    def _read(self, source: Source, partition: Partition, offset: int) -> None:
        arrived = partial(self._arrived, source, partition)
        source.streams[partition] = Stream(partition, offset, arrived, self._link.fail)
        self._fetcher.start(source.streams[partition])

    def _arrived(self, source: Source, partition: Partition, records: list[Record]) -> None:
        source.streams[partition].taken += weight(records)
        wanted, addresses, audiences = [], [], []
        for record in records:
            name = source.name if source.name is not None else addressee(record, TOPIC_NAME)
            if name is not None and (listeners := source.listeners.match(name)):
                wanted.append(record)
                addresses.append(topic_address(name))
                audiences.append(listeners)
        batches: dict[Listener, list[Message]] = {}
        messages = self._records.messages(wanted, addresses, source.topic.id)
        for record, message, listeners in zip(wanted, messages, audiences, strict=True):
            for listener in listeners:
                if record.offset() >= listener.starts.get(partition, 0):
                    batches.setdefault(listener, []).append(message)
        for listener, batch in batches.items():
            if listener.sources:
                listener.received(batch)
        self._moved.fire()

    async def _check_sources(self) -> None:
        """A consumer is not told when its topic is deleted or grows."""
        sources = {source.topic: source for source in self._sources.values()}
        for old in await self._cluster.changed(sources):
            new = await self._cluster.find(old.name)
            if self._sources.get(old.name) is not (source := sources[old]):
                continue
            if new is None or new.id != old.id:
                self._link.fail(Unavailable(f"the Kafka topic {old.name} has been deleted"))
                return
            source.topic = new
            for partition in new.partitions[old.width :]:
                self._read(source, partition, 0)
