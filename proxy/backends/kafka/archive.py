"""Lasting copies of commits, since Kafka forgets a commit that nobody has renewed for a week.

They lie in a compacted topic, under the key `TOPIC:PARTITION`, as `OFFSET METADATA`. This is a
stored format. A copy that is out of date does no harm: what it calls settled stays settled.
"""

from collections.abc import Iterable, Mapping

from proxy.backends.kafka.cluster import Cluster, Commit, Partition, Topic
from proxy.backends.kafka.fetcher import Fetcher, Stream, weight
from proxy.backends.kafka.link import REQUEST_SECONDS, Link
from proxy.backends.kafka.publisher import Publisher
from proxy.backends.kafka.records import Record
from proxy.core import clock
from proxy.core.locks import Lock

TOPIC_SETTINGS = {"cleanup.policy": "compact", "segment.ms": 600_000}


class Archive:
    def __init__(
        self, link: Link, cluster: Cluster, fetcher: Fetcher, publisher: Publisher, topic: str
    ) -> None:
        self._link = link
        self._cluster = cluster
        self._fetcher = fetcher
        self._publisher = publisher
        self._topic = topic
        self._copies: dict[bytes, bytes | None] | None = None
        """Read once. No commit that is made after that can expire while this proxy runs."""
        self._reading = Lock()

    async def find(self, partitions: Iterable[Partition]) -> dict[Partition, Commit]:
        async with self._reading:
            if self._copies is None:
                self._copies = await self._read()
        found = {}
        for partition in partitions:
            offset, _, metadata = (self._copies.get(_key(partition)) or b"").partition(b" ")
            if offset.isdigit():
                found[partition] = Commit(int(offset), metadata.decode())
        return found

    async def keep(self, commits: Mapping[Partition, Commit]) -> None:
        if await self._cluster.find(self._topic) is None:
            await self._cluster.create(self._topic, 1, TOPIC_SETTINGS)
        for partition, (offset, metadata) in commits.items():
            self._publisher.write(self._topic, f"{offset} {metadata}".encode(), _key(partition))
        await clock.within(REQUEST_SECONDS, self._publisher.written(), f"topic {self._topic}")

    async def forget(self, topic: Topic) -> None:
        if await self._cluster.find(self._topic) is not None:
            for partition in topic.partitions:
                self._publisher.write(self._topic, None, _key(partition))

    async def _read(self) -> dict[bytes, bytes | None]:
        copies: dict[bytes, bytes | None] = {}
        if await self._cluster.find(self._topic) is None:
            return copies
        partition, moved = (self._topic, 0), clock.Signal()
        [start], [end] = await clock.gather(
            [self._cluster.starts([partition]), self._cluster.ends([partition])]
        )

        def arrived(records: list[Record]) -> None:
            stream.taken += weight(records)
            copies.update((record.key(), record.value()) for record in records)
            moved.fire()

        stream = Stream(partition, start, arrived, self._link.fail)
        self._fetcher.start(stream)
        try:
            while stream.position < end:
                await self._link.wait(moved)
        finally:
            self._fetcher.stop(stream)
        return copies


def _key(partition: Partition) -> bytes:
    topic, number = partition
    return f"{topic}:{number}".encode()
