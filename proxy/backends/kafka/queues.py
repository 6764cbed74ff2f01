"""A queue over a log: records are lent out and settled one by one, in any order."""

from __future__ import annotations

from collections import deque
from contextlib import suppress
from functools import partial
from itertools import groupby, islice, repeat
from operator import itemgetter
from typing import NamedTuple

from proxy.backends.kafka.claims import Claims
from proxy.backends.kafka.cluster import Cluster, Topic
from proxy.backends.kafka.feed import WindowedFeed
from proxy.backends.kafka.fetcher import Fetcher, Stream, weight
from proxy.backends.kafka.ledger import Account, Ledger
from proxy.backends.kafka.link import Link
from proxy.backends.kafka.progress import Progress
from proxy.backends.kafka.records import Record, Records
from proxy.core import clock
from proxy.core.address import queue_address
from proxy.core.backend import Delivery, QueueReader
from proxy.core.errors import NotFound, ProxyError, Unavailable

CHECK_SECONDS = 2
_STEP = 256


class Lane(NamedTuple):
    """One partition of a queue."""

    progress: Progress
    stream: Stream
    ahead: deque[Record]
    """Fetched, and waiting for room in the window."""

    def has_passed(self, offset: int) -> bool:
        return (self.ahead[0].offset() if self.ahead else self.stream.position) >= offset


class Queues:
    """The feeds that are open, and what they work with."""

    def __init__(
        self,
        link: Link,
        cluster: Cluster,
        fetcher: Fetcher,
        claims: Claims,
        records: Records,
        ledger: Ledger,
    ) -> None:
        self.link = link
        self.cluster = cluster
        self.fetcher = fetcher
        self.claims = claims
        self.records = records
        self.ledger = ledger
        self.feeds: dict[str, QueueFeed] = {}
        link.every(CHECK_SECONDS, self._check_topics)

    async def open(self, queue: str, topic: Topic, window: int, reader: QueueReader) -> QueueFeed:
        while earlier := self.feeds.get(queue):
            await earlier.close()
        feed = self.feeds[queue] = QueueFeed(self, queue, topic, window, reader)
        return feed

    async def depth(self, queue: str, topic: Topic) -> int:
        feed = self.feeds.get(queue)
        account = feed.account if feed and feed.is_live and feed.topic == topic else None
        account = account or await self.ledger.read(topic)
        ends = await self.cluster.ends(topic.partitions)
        return sum(map(Progress.waiting, account.progress, ends))

    async def _check_topics(self) -> None:
        """A consumer is not told when its topic is deleted or grows."""
        feeds = {feed.topic: feed for feed in self.feeds.values()}
        for topic in await self.cluster.changed(feeds):
            feeds[topic].fail(Unavailable(f"the Kafka topic {topic.name} has changed"))


class QueueFeed(WindowedFeed):
    def __init__(
        self, queues: Queues, queue: str, topic: Topic, window: int, reader: QueueReader
    ) -> None:
        super().__init__(queues.link, window, reader)
        self.topic = topic
        self.account: Account | None = None
        """None while it waits for its turn among the proxies."""
        self._queues = queues
        self._address = queue_address(queue)
        self._lanes: deque[Lane] = deque()
        self._jammed = False
        """Whether a commit has no room to tell of one more unsettled record."""
        queues.claims.want(topic.name)
        clock.spawn(self._start())

    async def catch_up(self) -> None:
        self._check()
        if not await self._queues.claims.decide(self.topic.name):
            self._check()
            return
        await self._deal_until(lambda: self.account is not None)
        try:
            partitions = [lane.stream.partition for lane in self._lanes]
            ends = dict(zip(partitions, await self._queues.cluster.ends(partitions), strict=True))
        except ProxyError as error:
            self.fail(error)
            raise Unavailable(str(error)) from None
        await self._deal_until(
            lambda: (
                self._jammed
                or all(lane.has_passed(ends[lane.stream.partition]) for lane in self._lanes)
            )
        )

    async def close(self) -> None:
        self._end()
        for lane in self._lanes:
            self._queues.fetcher.stop(lane.stream)
            lane.ahead.clear()
        with suppress(ProxyError):
            await self._queues.ledger.commit()
        if self._queues.feeds.get(self._address.key) is self:
            del self._queues.feeds[self._address.key]
            self._queues.claims.release(self.topic.name)

    def fail(self, error: ProxyError) -> None:
        if self.is_live:
            self._end()
            clock.spawn(self._report(error))

    async def _report(self, error: ProxyError) -> None:
        await self.close()
        with suppress(ProxyError):
            if await self._queues.cluster.find(self.topic.name) is None:
                error = NotFound(f"the Kafka topic {self.topic.name} has been deleted")
            elif isinstance(error, NotFound):
                error = Unavailable(str(error))
        if self._link.error is None:
            self._reader.ended(error)

    async def _start(self) -> None:
        try:
            while not self._over and not self._queues.claims.owns(self.topic.name):
                await self._queues.claims.news()
            if self._over:
                return
            account = await self._queues.ledger.read(self.topic)
        except ProxyError as error:
            self.fail(error)
            return
        if self.is_live:
            self.account = account
            for partition, progress in zip(self.topic.partitions, account.progress, strict=True):
                ahead: deque[Record] = deque()
                stream = Stream(partition, progress.floor, partial(self._arrived, ahead), self.fail)
                self._lanes.append(Lane(progress, stream, ahead))
                self._queues.fetcher.start(stream)
            self._moved.fire()

    def _arrived(self, ahead: deque[Record], records: list[Record]) -> None:
        ahead.extend(records)
        clock.soon(self.deal)

    def _take(self, room: int) -> list[Delivery]:
        deliveries: list[Delivery] = []
        self._jammed = False
        self._lanes.rotate()  # No partition may starve the others.
        for lane in self._lanes:
            frontier = lane.progress.frontier
            deliveries += self._take_from(lane, room - len(deliveries))
            if not lane.ahead:
                lane.progress.reach(lane.stream.position)
            if self.account is not None and lane.progress.frontier != frontier:
                self._queues.ledger.touch(self.account)
        return deliveries

    def _take_from(self, lane: Lane, room: int) -> list[Delivery]:
        progress, stream, ahead = lane
        deliveries: list[Delivery] = []
        while ahead and (offset := ahead[0].offset()) < progress.frontier and room:
            if progress.deliver_again(offset):
                deliveries += self._lend(lane, [offset], 1)
                room -= 1
            else:
                stream.taken += weight([ahead.popleft()])
        # In steps, or each call on a jammed feed would look at the whole window.
        while offsets := [record.offset() for record in islice(ahead, min(room, _STEP))]:
            count = progress.deliver(offsets)
            deliveries += self._lend(lane, offsets[:count], 0)
            room -= count
            if count < len(offsets):
                self._jammed = True
                break
        return deliveries

    def _lend(self, lane: Lane, offsets: list[int], attempts: int) -> list[Delivery]:
        progress, stream, ahead = lane
        stream.taken += weight(list(islice(ahead, len(offsets))))
        # Each record is freed once it is read, so that the next finds its memory in the cache.
        records = (ahead.popleft() for _ in offsets)
        messages = self._queues.records.messages(records, repeat(self._address), self.topic.id)
        return [
            Delivery(message, self, (progress, offset), attempts)
            for message, offset in zip(messages, offsets, strict=True)
        ]

    def _remove(self, deliveries: list[Delivery]) -> None:
        for progress, tags in groupby([each.tag for each in deliveries], itemgetter(0)):
            progress.settle([offset for _, offset in tags])
        if self.account is not None:
            self._queues.ledger.touch(self.account)
