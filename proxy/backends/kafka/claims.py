"""Which proxy reads which queue.

A consumer group would take seconds over each queue that is opened, so the proxies settle this
through the order of a Kafka topic instead. Each writes there, every second and after each change,
the queues that it wants. The offset of the record that first asks for a queue is its ticket, and
the lowest ticket among live proxies wins. Time is the broker's, from the records' timestamps.

No message is lost if two proxies ever read a queue at once: a commit only claims what was settled.
"""

from __future__ import annotations

import secrets
from typing import NamedTuple

from pydantic import BaseModel, ValidationError
from twisted.internet.defer import Deferred

from proxy.backends.kafka.cluster import Cluster
from proxy.backends.kafka.fetcher import Fetcher, Stream, weight
from proxy.backends.kafka.link import Link
from proxy.backends.kafka.publisher import Publisher
from proxy.backends.kafka.records import Record
from proxy.core import clock
from proxy.core.errors import Unavailable

TOPIC_SETTINGS = {
    "message.timestamp.type": "LogAppendTime",
    "retention.ms": 600_000,
    "segment.ms": 600_000,
}
BEAT_SECONDS = 1
LEASE_MS = 6000
SILENT_BEATS = 10


class Statement(BaseModel):
    """A record of the claims topic. This is a stored format."""

    member: str
    nonce: str
    tickets: dict[str, int | None]
    """By topic. None stands for this record's own offset."""
    asking: bool = False
    """Whether the others should show at once that they are alive."""
    leaving: bool = False


class Peer(NamedTuple):
    heard_at: int
    offset: int
    tickets: dict[str, int]


class Claims:
    def __init__(self, link: Link, publisher: Publisher, topic: str, member: str) -> None:
        self._link = link
        self._publisher = publisher
        self._topic = topic
        self._member = member
        self._wishes: set[str] = set()
        self._tickets: dict[str, int] = {}
        self._owned: set[str] = set()
        self._peers: dict[str, Peer] = {}
        self._heard_at = 0
        self._offset = -1
        self._unheard: Statement | None = None
        self._statements_heard = 0
        self._outdated = False
        self._asking = False
        self._leaving = False
        self._silent_beats = 0
        self._news = clock.Signal()

    @property
    def alone(self) -> bool:
        return not self._peers

    async def join(self, cluster: Cluster, fetcher: Fetcher) -> None:
        partition = (self._topic, 0)
        offset = await cluster.recent(partition, LEASE_MS)
        self._stream = Stream(partition, offset, self._arrived, self._link.fail)
        fetcher.start(self._stream)
        self._link.every(BEAT_SECONDS, self._beat)
        await self.speak()

    async def leave(self) -> None:
        self._leaving = True
        await self.speak()

    def want(self, topic: str) -> None:
        self._wishes.add(topic)
        self._announce()

    def release(self, topic: str) -> None:
        self._wishes.discard(topic)
        self._tickets.pop(topic, None)
        self._owned.discard(topic)
        self._announce()

    def owns(self, topic: str) -> bool:
        return topic in self._owned

    def is_anothers(self, topic: str) -> bool:
        return not self.owns(topic) and any(topic in peer.tickets for peer in self._peers.values())

    def news(self) -> Deferred[None]:
        """Fires when there may be a new owner."""
        return self._link.watch(self._news.wait())

    async def decide(self, topic: str) -> bool:
        """Wait until the topic is either ours or shown to be with a proxy that is still alive."""
        since = self._offset
        if self.is_anothers(topic):
            self._asking = True
            self._announce()
        while topic in self._wishes and not self.owns(topic):
            if any(peer.offset > since for peer in self._ahead(topic)):
                return False
            await self.news()
        return self.owns(topic)

    def _ahead(self, topic: str) -> list[Peer]:
        ticket = self._tickets.get(topic, 0)
        return [peer for peer in self._peers.values() if peer.tickets.get(topic, ticket) < ticket]

    async def _beat(self) -> None:
        self._silent_beats += 1
        if self._silent_beats > SILENT_BEATS:
            seconds = SILENT_BEATS * BEAT_SECONDS
            self._link.fail(Unavailable(f"Kafka has been silent for {seconds} s"))
        self._announce()

    async def speak(self) -> None:
        """Say how things stand, and read up to there."""
        self._announce()
        awaited = self._statements_heard + (1 if self._unheard is None else 2)
        while self._statements_heard < awaited:
            await self.news()

    def _announce(self) -> None:
        self._outdated = True
        clock.soon(self._write)

    def _write(self) -> None:
        # One at a time: the next statement has to quote the tickets that this one draws.
        if self._outdated and self._unheard is None and self._link.error is None:
            self._outdated = False
            self._unheard = Statement(
                member=self._member,
                nonce=secrets.token_hex(4),
                tickets={topic: self._tickets.get(topic) for topic in self._wishes},
                asking=self._asking,
                leaving=self._leaving,
            )
            self._asking = False
            self._publisher.write(self._topic, self._unheard.model_dump_json().encode())

    def _arrived(self, records: list[Record]) -> None:
        self._stream.taken += weight(records)
        for record in records:
            try:
                statement = Statement.model_validate_json(record.value() or b"")
            except ValidationError:
                continue
            self._read(statement, record.offset(), record.timestamp()[1])
        if self._link.error is None:
            waiting = self._tickets.keys() - self._owned
            self._owned.update(topic for topic in waiting if not self._ahead(topic))
            self._news.fire()
            self._write()

    def _read(self, statement: Statement, offset: int, now: int) -> None:
        self._offset = offset
        if statement == self._unheard:
            self._unheard = None
            self._statements_heard += 1
            self._heard_at = now
            self._silent_beats = 0
            self._tickets |= {
                topic: offset
                for topic, ticket in statement.tickets.items()
                if ticket is None and topic in self._wishes
            }
        elif statement.member != self._member:
            if self._tickets and now - self._heard_at > LEASE_MS:
                self._link.fail(Unavailable("Kafka: the other proxies have given this one up"))
            tickets = {t: offset if n is None else n for t, n in statement.tickets.items()}
            self._peers[statement.member] = Peer(now, offset, tickets)
            self._outdated |= statement.asking
            if statement.leaving:
                del self._peers[statement.member]
        self._peers = {m: p for m, p in self._peers.items() if now - p.heard_at <= LEASE_MS}
