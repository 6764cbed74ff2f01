"""One consumer that reads every partition in use, however many there are.

The library has nothing that a reactor could watch, so a thread does the waiting.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import groupby
from queue import SimpleQueue
from typing import Any, NamedTuple

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from proxy.backends.kafka.cluster import Partition
from proxy.backends.kafka.link import Link, translate
from proxy.backends.kafka.records import Record
from proxy.core import clock
from proxy.core.errors import ProxyError, Unavailable
from proxy.core.settings import MIB

READ_AHEAD_BYTES = 16 * MIB
TOTAL_READ_AHEAD_BYTES = 128 * MIB
_RECORD_OVERHEAD = 512
_POLL_SECONDS = 0.01  # Nothing can interrupt a poll, so this is how long a command may wait.
_BATCH = 256  # Few enough to stay in the processor's cache all the way to the clients' sockets.


def weight(records: list[Record]) -> int:
    return sum(map(len, records)) + _RECORD_OVERHEAD * len(records)


class Stream:
    """A partition's records from an offset on. Fetching pauses while too many are not `taken`."""

    def __init__(
        self,
        partition: Partition,
        offset: int,
        arrived: Callable[[list[Record]], None],
        failed: Callable[[ProxyError], None],
    ) -> None:
        self.partition = partition
        self.position = offset
        """Every record before this offset has arrived. It may move on with no record at all."""
        self.arrived = arrived
        self.failed = failed
        self.open = True
        self.fetched = 0
        self.taken = 0
        """The weight of the records that the owner is done with."""
        self.next_offset = offset


class Haul(NamedTuple):
    arrivals: list[tuple[Stream, list[Record], int]]
    """With each stream's new position."""
    full: bool


class Fetcher:
    def __init__(self, link: Link, consumer: Consumer) -> None:
        self._link = link
        self._consumer: Any = consumer
        self._reactor = clock.reactor()
        self._commands: deque[Callable[[], None]] = deque()
        # The thread and the reactor take turns with the consumer and with these.
        self._streams: dict[Partition, Stream] = {}
        self._paused: set[Stream] = set()
        self._threads_turn: SimpleQueue[None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="kafka-fetch", daemon=True)
        self._thread.start()

    def start(self, stream: Stream) -> None:
        """A partition has one stream at a time."""
        self._commands.append(partial(self._add, stream))

    def stop(self, stream: Stream) -> None:
        if stream.open:
            stream.open = False
            self._commands.append(partial(self._remove, stream))

    def join(self) -> None:
        """Block until the thread has seen that the link is over."""
        self._threads_turn.put(None)
        self._thread.join()

    def _hand_over(self, haul: Haul) -> None:
        try:
            for stream, records, position in haul.arrivals:
                if stream.open and self._link.error is None:
                    stream.position = position
                    stream.arrived(records)
        except Exception as error:  # To go on would be to skip records.
            self._break(error)
            raise
        if haul.full:
            clock.later(0, self._go_on)

    def _go_on(self) -> None:
        """While records keep coming, spare the thread its fight for the interpreter lock."""
        if self._link.error is None and not self._commands and not self._resumable():
            try:
                haul = self._collect([])
            except Exception as error:
                self._break(error)
                return
            self._hand_over(haul)
            if haul.full:
                return
        self._threads_turn.put(None)

    def _report(self, stream: Stream, error: ProxyError) -> None:
        if stream.open and self._link.error is None:
            stream.failed(error)

    def _break(self, error: Exception) -> None:
        self._link.fail(Unavailable(f"Kafka, fetching: {error}"))

    # These run on whichever has the turn.

    def _collect(self, events: list[Record]) -> Haul:
        events += self._consumer.consume(_BATCH, 0)
        arrivals: dict[Stream, list[Record]] = {}
        places = [None if each.error() else (each.topic(), each.partition()) for each in events]
        end = 0
        for place, run in groupby(places):
            start, end = end, end + len(list(run))
            if place is None:
                for event in events[start:end]:
                    self._heed(event, arrivals)
            elif stream := self._streams.get(place):
                records = events[start:end]
                arrivals.setdefault(stream, []).extend(records)
                stream.fetched += weight(records)
                stream.next_offset = records[-1].offset() + 1
        self._commands += [partial(self._pause, s) for s in arrivals if self._fullness(s) >= 1]
        return Haul([(s, r, s.next_offset) for s, r in arrivals.items()], len(events) >= _BATCH)

    def _heed(self, event: Record, arrivals: dict[Stream, list[Record]]) -> None:
        """An event that is no record."""
        if (stream := self._streams.get((event.topic(), event.partition()))) is None:
            return
        if event.error().code() != KafkaError._PARTITION_EOF:
            problem = translate(event.error(), f"reading {event.topic()}")
            self._reactor.callFromThread(self._report, stream, problem)
        elif event.offset() > stream.next_offset:  # Past a transaction's marker.
            arrivals.setdefault(stream, [])
            stream.next_offset = event.offset()

    def _resumable(self) -> list[Stream]:
        return [stream for stream in self._paused if self._fullness(stream) < 0.5]

    def _fullness(self, stream: Stream) -> float:
        share = min(READ_AHEAD_BYTES, TOTAL_READ_AHEAD_BYTES / len(self._streams))
        return (stream.fetched - stream.taken) / share

    # The rest runs on the thread.

    def _run(self) -> None:
        try:
            while self._link.error is None:
                while self._commands:
                    self._commands.popleft()()
                for stream in self._resumable():
                    self._paused.remove(stream)
                    self._assign(stream)
                if (first := self._consumer.poll(_POLL_SECONDS)) is not None:
                    haul = self._collect([first])
                    self._reactor.callFromThread(self._hand_over, haul)
                    if haul.full:
                        self._threads_turn.get()
        except Exception as error:
            self._reactor.callFromThread(self._break, error)

    def _pause(self, stream: Stream) -> None:
        if stream.open and stream not in self._paused:
            # Not the consumer's `pause`: it can take a second to resume from that.
            self._consumer.incremental_unassign([TopicPartition(*stream.partition)])
            self._paused.add(stream)

    def _add(self, stream: Stream) -> None:
        self._streams[stream.partition] = stream
        self._assign(stream)

    def _remove(self, stream: Stream) -> None:
        del self._streams[stream.partition]
        if stream in self._paused:
            self._paused.remove(stream)
        else:
            self._consumer.incremental_unassign([TopicPartition(*stream.partition)])

    def _assign(self, stream: Stream) -> None:
        position = TopicPartition(*stream.partition, stream.next_offset)
        self._consumer.incremental_assign([position])
        if not stream.fetched:
            # This makes librdkafka look for the leader now, not at its next scan a second away.
            with suppress(KafkaException):
                self._consumer.get_watermark_offsets(position, timeout=0)
