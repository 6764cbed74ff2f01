"""Kafka's admin requests: topics, the ends of their logs, and committed offsets.

Each broker hears of a new or deleted topic in its own time, and any of them may be the one that
answers. So what contradicts an earlier answer is checked with the controller.
"""

import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from confluent_kafka import (
    OFFSET_INVALID,
    ConsumerGroupTopicPartitions,
    KafkaError,
    KafkaException,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import ConfigResource, OffsetSpec, ResourceType
from confluent_kafka.cimpl import NewTopic
from twisted.internet.defer import DeferredSemaphore

from proxy.backends.kafka.clients import Clients
from proxy.backends.kafka.link import REQUEST_SECONDS, STEP_SECONDS, Link, cause, translate
from proxy.backends.kafka.options import KafkaOptions
from proxy.core import clock
from proxy.core.errors import Forbidden, NotFound, Unavailable
from proxy.core.settings import MIB

Partition: TypeAlias = tuple[str, int]

# Kafka has no labels, so the proxy signs its topics with an unlikely value for a setting that only
# compacted topics heed. The signature comes and goes with the topic itself.
SIGNATURE = ("delete.retention.ms", "86406779")

_PROPAGATION_SECONDS = 2
_STALL_SECONDS = 1
_REMEMBERED_DELETIONS = 256
_PASSING = {
    KafkaError.COORDINATOR_LOAD_IN_PROGRESS,
    KafkaError.COORDINATOR_NOT_AVAILABLE,
    KafkaError.FENCED_LEADER_EPOCH,
    KafkaError.LEADER_NOT_AVAILABLE,
    KafkaError.NOT_COORDINATOR,
    KafkaError.NOT_LEADER_FOR_PARTITION,
    KafkaError.OFFSET_NOT_AVAILABLE,
    KafkaError.THROTTLING_QUOTA_EXCEEDED,
    KafkaError.UNKNOWN_LEADER_EPOCH,
    KafkaError._NOENT,  # "No leaders found"
    KafkaError._TIMED_OUT,
    KafkaError._TRANSPORT,
}


class Topic(NamedTuple):
    name: str
    id: str
    """Tells it from an earlier or later topic of the same name."""
    width: int

    @property
    def partitions(self) -> list[Partition]:
        return [(self.name, number) for number in range(self.width)]


class Commit(NamedTuple):
    offset: int
    metadata: str


class Cluster:
    def __init__(self, link: Link, clients: Clients, options: KafkaOptions, group: str) -> None:
        self._link = link
        self._clients = clients
        self._admin: Any = clients.admin
        self._options = options
        self._group = group
        self._brokers = 1
        """The most that there has been proof of. An outage must not mean fewer copies."""
        self._seen: set[str] = set()
        """The topics that there has been proof of."""
        self._deleted: deque[str] = deque(maxlen=_REMEMBERED_DELETIONS)
        """The ids of those last deleted from here."""
        # A broker takes a connection's requests one by one: keep the line short for quick ones.
        self._creating = DeferredSemaphore(4)
        self._asked_at: dict[Future[Any], float] = {}
        link.every(_STALL_SECONDS, self._look_again_if_stalled)

    async def find(self, name: str) -> Topic | None:
        try:
            found = await self._ask(
                f"looking up {name}",
                lambda: self._admin.describe_topics(TopicCollection([name]))[name],
                self._check_not_deleted,
                about=name,
            )
        except NotFound:
            return None
        self._seen.add(name)
        for partition in found.partitions:
            self._brokers = max(self._brokers, len(partition.replicas))
        return _topic(found)

    async def changed(self, topics: Collection[Topic]) -> list[Topic]:
        """Those that have been deleted, made again or given more partitions."""
        if not topics:
            return []
        self._link.check()
        futures = self._admin.describe_topics(TopicCollection([topic.name for topic in topics]))
        changed = []
        for topic in list(topics):
            future = futures[topic.name]
            with suppress(KafkaException):
                found = future.result() if future.done() else await self._answer(future)
                if _topic(found) == topic:
                    continue
            if await self.find(topic.name) != topic:
                changed.append(topic)
        return changed

    async def partitions(self) -> list[Partition]:
        """Of every topic."""
        listing = await self._ask("listing topics", self._list_topics)
        return [(name, n) for name, topic in listing.topics.items() for n in topic.partitions]

    async def create(self, name: str, partitions: int, settings: Mapping[str, object]) -> Topic:
        """Make a topic unless it exists, and wait until it can be used."""
        copies = self._options.replication
        if copies is None:
            cluster = await self._ask("counting the brokers", self._admin.describe_cluster)
            self._brokers = max(self._brokers, len(cluster.nodes))
            copies = min(3, self._brokers)
        config = {
            "cleanup.policy": "delete",
            "max.message.bytes": self._options.max_message_bytes,
            "min.insync.replicas": min(copies // 2 + 1, max(copies - 1, 1)),
            "retention.bytes": -1,
            "segment.bytes": 128 * MIB,
            "unclean.leader.election.enable": "false",
            **dict([SIGNATURE]),
            **settings,
        }
        new = NewTopic(name, partitions, copies, config={k: str(v) for k, v in config.items()})
        async with self._creating:
            await self._ask(
                f"creating {name}",
                lambda: self._admin.create_topics([new])[name],
                harmless=KafkaError.TOPIC_ALREADY_EXISTS,
            )
        deadline = time.monotonic() + REQUEST_SECONDS
        while (topic := await self.find(name)) is None:
            if time.monotonic() > deadline:
                raise NotFound(f"Kafka created {name}, but does not show it")
            await self._link.sleep(0.005)
        await self.ends(topic.partitions)
        return topic

    async def delete(self, topic: Topic) -> None:
        await self._ask(
            f"deleting {topic.name}",
            lambda: self._admin.delete_topics([topic.name])[topic.name],
            harmless=KafkaError.UNKNOWN_TOPIC_OR_PART,
        )
        deadline = time.monotonic() + _PROPAGATION_SECONDS
        while await self.find(topic.name) == topic and time.monotonic() < deadline:
            await self._link.sleep(0.005)
        self._deleted.append(topic.id)

    async def is_own(self, name: str) -> bool:
        """Whether a proxy created the topic."""
        resource = ConfigResource(ResourceType.TOPIC, name)
        try:
            config = await self._ask(
                f"reading the settings of {name}",
                lambda: self._admin.describe_configs([resource])[resource],
                about=name,
            )
        except (Forbidden, NotFound):
            return False
        key, value = SIGNATURE
        return key in config and config[key].value == value

    async def trim(self, floors: Mapping[Partition, int]) -> None:
        """Delete the records before these offsets."""
        self._link.check()
        positions = [TopicPartition(*partition, floor) for partition, floor in floors.items()]
        futures = self._admin.delete_records(positions)
        await clock.gather(
            # By a second try, the name could be another topic's.
            self._ask(f"trimming {each.topic}", partial(futures.get, each), patience=0)
            for each in futures
        )

    async def starts(self, partitions: Iterable[Partition]) -> list[int]:
        found = await clock.gather(self._locate(each, OffsetSpec.earliest()) for each in partitions)
        return [each.offset for each in found]

    async def ends(self, partitions: Iterable[Partition]) -> list[int]:
        found = await clock.gather(self._locate(each, OffsetSpec.latest()) for each in partitions)
        return [each.offset for each in found]

    async def recent(self, partition: Partition, milliseconds: int) -> int:
        """The offset of the first record that is at most this much older than the newest."""
        [end] = await self.ends([partition])
        newest = await self._locate(partition, OffsetSpec.max_timestamp())
        if newest.timestamp < 0:
            return end
        since = OffsetSpec.for_timestamp(newest.timestamp - milliseconds)
        offset: int = (await self._locate(partition, since)).offset
        return end if offset < 0 else offset

    async def committed(self, partitions: Iterable[Partition]) -> dict[Partition, Commit]:
        """The commits that exist for these partitions."""
        if not (wanted := [TopicPartition(*each) for each in partitions]):
            return {}
        found = await self._ask(
            f"reading the offsets of group {self._group}",
            lambda: self._link.submit(lambda: self._clients.committed(wanted)),
            _check_partitions,
        )
        return {
            (each.topic, each.partition): Commit(each.offset, each.metadata or "")
            for each in found
            if each.offset >= 0
        }

    async def commit(self, commits: Mapping[Partition, Commit]) -> None:
        deadline = time.monotonic() + REQUEST_SECONDS
        while commits and time.monotonic() < deadline:
            unknown = await self._commit(commits)
            commits = {at: commits[at] for at in unknown if await self._is_still_there(at[0])}

    async def _commit(self, commits: Mapping[Partition, Commit]) -> list[Partition]:
        """Gives the partitions that the coordinator does not know."""
        positions = [TopicPartition(*where, *commit) for where, commit in commits.items()]
        request = [ConsumerGroupTopicPartitions(self._group, positions)]
        answer = await self._ask(
            f"committing the offsets of group {self._group}",
            lambda: _only(self._admin.alter_consumer_group_offsets(request)),
            lambda answer: _check_partitions(answer.topic_partitions),
        )
        return [(each.topic, each.partition) for each in answer.topic_partitions if each.error]

    async def _locate(self, partition: Partition, spec: Any) -> Any:
        position = TopicPartition(*partition)
        return await self._ask(
            f"finding an offset in {position.topic}",
            # It sticks to the leader that it first found, so it gets several short tries.
            lambda: _only(self._admin.list_offsets({position: spec}, request_timeout=STEP_SECONDS)),
            _check_offset,
            about=position.topic,
        )

    def _list_topics(self) -> Future[Any]:
        return self._link.submit(lambda: self._admin.list_topics(timeout=STEP_SECONDS))

    async def _answer(self, request: Future[Any]) -> Any:
        self._asked_at[request] = time.monotonic()
        try:
            return await self._link.result(request)
        finally:
            self._asked_at.pop(request, None)

    async def _look_again_if_stalled(self) -> None:
        """The admin client waits for a dead broker until a listing tells it of the next."""
        if any(at < time.monotonic() - _STALL_SECONDS for at in self._asked_at.values()):
            with suppress(KafkaException):
                await self._link.result(self._list_topics())

    def _check_not_deleted(self, description: Any) -> None:
        if _topic(description).id in self._deleted:
            raise KafkaException(KafkaError(KafkaError.UNKNOWN_TOPIC_OR_PART))

    async def _is_still_there(self, name: str) -> bool:
        """For a topic that a broker has denied. A trial creation is what reaches the controller."""
        if name not in self._seen:
            return False
        self._link.check()
        try:
            trial = self._admin.create_topics([NewTopic(name, 1, 1)], validate_only=True)
            await self._answer(trial[name])
        except KafkaException as exception:
            error = cause(exception)
            if error.code() == KafkaError.TOPIC_ALREADY_EXISTS or _is_passing(error):
                return True
        self._seen.discard(name)
        return False

    async def _ask(
        self,
        doing: str,
        request: Callable[[], Future[Any]],
        check: Callable[[Any], None] = lambda answer: None,
        harmless: int | None = None,
        patience: float = REQUEST_SECONDS,
        about: str = "",
    ) -> Any:
        """Make a request, and again while leaders are on the move or the topic is news."""
        deadline = time.monotonic() + patience
        pause = 0.002
        while True:
            self._link.check()
            try:
                answer = await self._answer(request())
                check(answer)
                return answer
            except KafkaException as exception:
                error = cause(exception)
            if error.code() == harmless:
                return None
            refusal = translate(error, doing)
            is_news = isinstance(refusal, NotFound) and await self._is_still_there(about)
            if not (is_news or _is_passing(error)):
                raise refusal
            if time.monotonic() > deadline:
                raise Unavailable(str(refusal))
            await self._link.sleep(pause)
            pause = min(pause * 1.5, 0.25)


def _is_passing(error: KafkaError) -> bool:
    # While brokers start or stop, Kafka blames the replication factor for their being "fenced".
    fenced = error.code() == KafkaError.INVALID_REPLICATION_FACTOR and "fenced" in error.str()
    return fenced or error.code() in _PASSING


def _only(futures: Mapping[Any, Future[Any]]) -> Future[Any]:
    [future] = futures.values()
    return future


def _check_partitions(partitions: list[TopicPartition]) -> None:
    for each in partitions:
        # A topic that has just been deleted has no offsets to keep.
        if each.error and each.error.code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
            raise KafkaException(each.error)


def _check_offset(answer: Any) -> None:
    """When the leader does not answer, librdkafka gives this in place of an error."""
    if answer.offset == OFFSET_INVALID:
        raise KafkaException(KafkaError(KafkaError.LEADER_NOT_AVAILABLE))


def _topic(description: Any) -> Topic:
    # Java's spelling of the id, which is also safe in a URL.
    topic_id = str(description.topic_id).replace("+", "-").replace("/", "_")
    return Topic(description.name, topic_id, len(description.partitions))
