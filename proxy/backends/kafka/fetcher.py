"""One consumer and one thread that read every partition in use, however many there are."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import Any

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
_BATCH = 4096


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
        self.taken = 0
        """The weight of the records that the owner is done with."""
        # These two belong to the thread.
        self.fetched = 0
        self.next_offset = offset


class Fetcher:
    def __init__(self, link: Link, consumer: Consumer) -> None:
        self._link = link
        self._consumer: Any = consumer
        self._reactor = clock.reactor()
        self._commands: deque[Callable[[], None]] = deque()
        # The consumer and these belong to the thread.
        self._streams: dict[Partition, Stream] = {}
        self._paused: set[Stream] = set()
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
        self._thread.join()

    def _hand_over(self, stream: Stream, records: list[Record], position: int) -> None:
        if stream.open and self._link.error is None:
            stream.position = position
            stream.arrived(records)

    def _report(self, stream: Stream, error: ProxyError) -> None:
        if stream.open and self._link.error is None:
            stream.failed(error)

    # The rest runs on the thread.

    def _run(self) -> None:
        try:
            while self._link.error is None:
                while self._commands:
                    self._commands.popleft()()
                for stream in [each for each in self._paused if self._fullness(each) < 0.5]:
                    self._paused.remove(stream)
                    self._assign(stream)
                # `consume` alone would wait for a whole batch.
                if (first := self._consumer.poll(_POLL_SECONDS)) is not None:
                    self._sort([first, *self._consumer.consume(_BATCH, 0)])
        except Exception as error:
            self._reactor.callFromThread(self._link.fail, Unavailable(f"Kafka, fetching: {error}"))

    def _sort(self, events: list[Record]) -> None:
        arrivals: dict[Stream, list[Record]] = {}
        for (topic, number, code), run in groupby(events, _kind):
            if (stream := self._streams.get((topic, number))) is None:
                continue
            records = list(run)
            if code is None:
                arrivals.setdefault(stream, []).extend(records)
                stream.fetched += weight(records)
                stream.next_offset = records[-1].offset() + 1
            elif code != KafkaError._PARTITION_EOF:
                problem = translate(records[0].error(), f"reading {topic}")
                self._reactor.callFromThread(self._report, stream, problem)
            elif records[-1].offset() > stream.next_offset:  # Past a transaction's marker.
                arrivals.setdefault(stream, [])
                stream.next_offset = records[-1].offset()
        for stream, records in arrivals.items():
            self._reactor.callFromThread(self._hand_over, stream, records, stream.next_offset)
            if stream not in self._paused and self._fullness(stream) >= 1:
                # Not `pause`: it can take a second to resume from that.
                self._consumer.incremental_unassign([TopicPartition(*stream.partition)])
                self._paused.add(stream)

    def _fullness(self, stream: Stream) -> float:
        share = min(READ_AHEAD_BYTES, TOTAL_READ_AHEAD_BYTES / len(self._streams))
        return (stream.fetched - stream.taken) / share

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


def _kind(event: Record) -> tuple[str, int, int | None]:
    error = event.error()
    return event.topic(), event.partition(), None if error is None else error.code()
