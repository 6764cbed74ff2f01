"""Finds, makes and remembers the Kafka topics that hold a tenant's queues."""

from contextlib import suppress

from confluent_kafka import KafkaException, Producer

from proxy.backends.kafka.cluster import Cluster, Partition, Topic
from proxy.backends.kafka.link import Link
from proxy.backends.kafka.names import Names
from proxy.core import clock
from proxy.core.errors import Forbidden, Invalid

QUEUE_SETTINGS = {"retention.ms": -1, "segment.ms": 3_600_000}


class Catalog:
    def __init__(
        self, link: Link, cluster: Cluster, producer: Producer, names: Names, partitions: int
    ) -> None:
        self._link = link
        self._cluster = cluster
        self._producer = producer
        self._names = names
        self._partitions = partitions
        self.known: dict[str, Topic] = {}
        """By queue, as last seen."""

    def topic_name(self, queue: str) -> str:
        """Where the queue is, or would most likely be."""
        topic = self.known.get(queue)
        return self._names.spellings(queue)[0] if topic is None else topic.name

    async def find(self, queue: str) -> Topic | None:
        spellings = self._names.spellings(queue)
        if spellings[0] in self._names.mapped.values():
            raise Invalid(f"the Kafka topic {spellings[0]} is mapped as a topic, so is no queue")
        # The escaped spelling stays in force even after the topic that it gave way to has gone.
        *plain, escaped = await clock.gather(map(self._look_up, spellings))
        topic = escaped or next(iter(plain), None)
        if topic is None:
            self.known.pop(queue, None)
        elif topic != self.known.get(queue):
            await self._remember(queue, topic)
        return topic

    async def ensure(self, queue: str) -> Topic:
        if topic := await self.find(queue):
            return topic
        *plain, safe = self._names.spellings(queue)
        for name in plain:
            try:
                return await self._create(queue, name)
            except Invalid as refusal:
                if "collides" not in str(refusal):
                    raise
        return await self._create(queue, safe)

    async def partitions(self) -> list[Partition]:
        """Of all the topics that have the tenant's prefix."""
        return [each for each in await self._cluster.partitions() if self._names.covers(each[0])]

    async def _look_up(self, name: str) -> Topic | None:
        try:
            return await self._cluster.find(name)
        except Forbidden:  # Access may well have been granted for the plain spelling alone.
            return None

    async def _create(self, queue: str, name: str) -> Topic:
        topic = await self._cluster.create(name, self._partitions, QUEUE_SETTINGS)
        await self._remember(queue, topic)
        return topic

    async def _remember(self, queue: str, topic: Topic) -> None:
        # The producer may still believe that the topic is missing, or know an earlier one.
        with suppress(KafkaException):
            await self._link.in_thread(lambda: self._producer.list_topics(topic.name, timeout=1))
        self.known[queue] = topic
