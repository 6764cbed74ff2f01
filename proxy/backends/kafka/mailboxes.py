"""Temporary queues. They share one topic, from which each proxy picks the records for its own."""

from __future__ import annotations

from collections import deque
from itertools import repeat

from proxy.backends.kafka.cluster import Cluster, Topic
from proxy.backends.kafka.feed import WindowedFeed
from proxy.backends.kafka.fetcher import READ_AHEAD_BYTES, Fetcher, Stream, weight
from proxy.backends.kafka.link import Link
from proxy.backends.kafka.records import QUEUE_NAME, Record, Records, addressee
from proxy.core import clock
from proxy.core.address import queue_address
from proxy.core.backend import Delivery, QueueReader
from proxy.core.errors import NotFound


class Mailbox:
    def __init__(self) -> None:
        self.waiting: deque[Record] = deque()
        self.weight = 0
        self.out: dict[int, Record] = {}
        self.next_offset = 0
        self.lent_up_to = 0
        self.overflowed = False
        """Whether its records from `next_offset` on were left in the topic, to be read again."""
        self.feed: MailboxFeed | None = None

    def take_back(self) -> None:
        returned = list(self.out.values())
        self.waiting.extendleft(reversed(returned))
        self.weight += weight(returned)
        self.out = {}
        self.feed = None


class Mailboxes:
    """Unlike the rest of the backend's state, these outlast a reconnect."""

    def __init__(self) -> None:
        self.by_name: dict[str, Mailbox] = {}
        self._moved = clock.Signal()
        self._topic_id = ""
        self._position = 0

    async def attach(
        self, link: Link, cluster: Cluster, fetcher: Fetcher, records: Records, topic: Topic
    ) -> None:
        self.link, self._cluster, self._fetcher, self.records = link, cluster, fetcher, records
        self.topic = topic
        self._partition = (topic.name, 0)
        [start], [end] = await clock.gather(
            [cluster.starts([self._partition]), cluster.ends([self._partition])]
        )
        same_log = topic.id == self._topic_id and self._position <= end
        self._topic_id = topic.id
        offset = self._position if same_log else start
        for mailbox in self.by_name.values():
            mailbox.take_back()
            if not same_log:
                mailbox.next_offset = mailbox.lent_up_to = 0
            if mailbox.overflowed:
                mailbox.overflowed = False
                offset = min(offset, mailbox.next_offset)
        self._read_from(max(offset, start) if self.by_name else end)

    def open(self, name: str, window: int, reader: QueueReader) -> MailboxFeed:
        if (mailbox := self.by_name.get(name)) is None:
            raise NotFound(f"this proxy has no temporary queue {name}")
        mailbox.feed = MailboxFeed(self, name, mailbox, window, reader)
        clock.soon(mailbox.feed.deal)
        return mailbox.feed

    async def catch_up(self) -> None:
        [end] = await self._cluster.ends([self._partition])
        while self._position < end:
            await self.link.wait(self._moved)

    def refill(self, mailbox: Mailbox) -> None:
        if mailbox.overflowed and mailbox.weight < READ_AHEAD_BYTES / 2:
            mailbox.overflowed = False
            self._fetcher.stop(self._stream)
            self._read_from(min(mailbox.next_offset, self._position))

    def _read_from(self, offset: int) -> None:
        self._position = offset
        self._stream = Stream(self._partition, offset, self._arrived, self.link.fail)
        self._fetcher.start(self._stream)

    def _arrived(self, records: list[Record]) -> None:
        self._stream.taken += weight(records)
        self._position = self._stream.position
        feeds = {}
        for record in records:
            mailbox = self.by_name.get(addressee(record, QUEUE_NAME) or "")
            if mailbox is None or mailbox.overflowed or record.offset() < mailbox.next_offset:
                continue
            if mailbox.weight >= READ_AHEAD_BYTES:
                mailbox.overflowed, mailbox.next_offset = True, record.offset()
                continue
            mailbox.waiting.append(record)
            mailbox.weight += weight([record])
            mailbox.next_offset = record.offset() + 1
            if mailbox.feed is not None:
                feeds[mailbox.feed] = mailbox
        for feed in feeds:
            feed.deal()
        self._moved.fire()


class MailboxFeed(WindowedFeed):
    def __init__(
        self, mailboxes: Mailboxes, name: str, mailbox: Mailbox, window: int, reader: QueueReader
    ) -> None:
        super().__init__(mailboxes.link, window, reader)
        self._mailboxes = mailboxes
        self._address = queue_address(name)
        self._mailbox = mailbox

    async def catch_up(self) -> None:
        self._check()
        self.deal()
        await self._mailboxes.catch_up()
        self._check()

    async def close(self) -> None:
        self._end()
        if self._mailbox.feed is self:
            self._mailbox.take_back()

    def _take(self, room: int) -> list[Delivery]:
        mailbox, mailboxes = self._mailbox, self._mailboxes
        records = [mailbox.waiting.popleft() for _ in range(min(room, len(mailbox.waiting)))]
        mailbox.weight -= weight(records)
        deliveries = []
        messages = mailboxes.records.messages(records, repeat(self._address), mailboxes.topic.id)
        for record, message in zip(records, messages, strict=True):
            offset = record.offset()
            deliveries.append(Delivery(message, self, record, int(offset < mailbox.lent_up_to)))
            mailbox.out[id(record)] = record
            mailbox.lent_up_to = max(mailbox.lent_up_to, offset + 1)
        mailboxes.refill(mailbox)
        return deliveries

    def _remove(self, deliveries: list[Delivery]) -> None:
        for delivery in deliveries:
            del self._mailbox.out[id(delivery.tag)]
