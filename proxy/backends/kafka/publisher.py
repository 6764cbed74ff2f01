"""Stores batches of messages, keeping each topic's order."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from types import MethodType

from confluent_kafka import KafkaError, KafkaException, Producer
from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IDelayedCall

from proxy.backends.kafka.catalog import Catalog
from proxy.backends.kafka.clients import Clients
from proxy.backends.kafka.link import REQUEST_SECONDS, STEP_SECONDS, Link, cause, translate
from proxy.backends.kafka.records import Record, Records, Route, native_route
from proxy.core import clock
from proxy.core.address import NATIVE, QUEUE, Address, is_temporary
from proxy.core.backend import Bounce, Parcel, bounce_all
from proxy.core.errors import Forbidden, Invalid, NotFound, ProxyError, Unavailable
from proxy.core.locks import Lock
from proxy.core.message import GROUP, Message

CONFIRM_SECONDS = 30

# The reactor collects the producer's reports itself: a thread would have to win the interpreter
# lock from it once for every record.
_BUSY_POLL_SECONDS = 0.001
_IDLE_POLL_SECONDS = 0.2


class Batch:
    def __init__(self, parcels: Sequence[Parcel]) -> None:
        self.parcels = parcels
        self.deadline = time.monotonic() + CONFIRM_SECONDS
        self.unreported = 0
        self.failures: list[tuple[Address, Message, KafkaError]] = []
        self.done: Deferred[list[Bounce]] = Deferred()

    def reporter(self, address: Address) -> Callable[..., None]:
        def report(message: Message, error: KafkaError | None, _: Record = None) -> None:
            self.unreported -= 1
            if error is not None:
                self.failures.append((address, message, error))

        return report


class Publisher:
    def __init__(
        self,
        link: Link,
        clients: Clients,
        catalog: Catalog,
        records: Records,
        transactional_id: str,
        max_message_bytes: int,
    ) -> None:
        self._link = link
        self._clients = clients
        self._catalog = catalog
        self._records = records
        self._transactional_id = transactional_id
        self._max_message_bytes = max_message_bytes
        self._transactor: Producer | None = None
        self._opening = Lock()
        self._sent: list[Batch] = []
        self._own_unreported = 0
        self._progress = clock.Signal()
        self._held: dict[Address | None, clock.Signal] = {}
        """For each address, what fires when the last batch that waits to go there has gone."""
        self._timer: IDelayedCall = clock.later(_IDLE_POLL_SECONDS, self._poll)

    def write(self, topic: str, value: bytes | None, key: bytes | None = None) -> None:
        """Store a record of the backend's own, which it cannot go on without."""

        def report(error: KafkaError | None, _: Record = None) -> None:
            self._own_unreported -= 1
            if error is not None:
                self._link.fail(translate(error, f"writing to {topic}"))

        self._own_unreported += 1
        try:
            self._clients.producer.produce(topic, value, key, partition=0, on_delivery=report)
        except KafkaException as exception:
            report(cause(exception))

    async def written(self) -> None:
        """Wait until the backend's own records are safe."""
        while self._own_unreported:
            await self._link.wait(self._progress)

    async def transactor(self) -> Producer:
        """Nothing has been sent if this fails, so that need not end the link."""
        async with self._opening:
            try:
                if self._transactor is None:
                    self._transactor = await self._link.in_thread(self._open_transactor)
            except KafkaException as exception:
                raise Forbidden(
                    f"Kafka takes no transactions: {cause(exception).str()}; they need the right "
                    f"to write to the transactional id {self._transactional_id}, and as many "
                    "brokers as transaction.state.log.replication.factor"
                ) from None
            return self._transactor

    def publish(self, parcels: Sequence[Parcel], atomic: bool) -> Deferred[list[Bounce]]:
        return self._publish(parcels, atomic).addCallback(self._remake_queues, atomic)

    def _remake_queues(
        self, bounces: list[Bounce], atomic: bool
    ) -> list[Bounce] | Deferred[list[Bounce]]:
        """Try once more with what was meant for queues that somebody else has deleted."""
        gone = {b.address for b in bounces if isinstance(b.error, NotFound)}
        if not (gone := set(filter(self._is_unknown, gone))):
            return bounces
        again = [(b.address, [b.message]) for b in bounces if atomic or b.address in gone]
        final = [b for b in bounces if not atomic and b.address not in gone]
        return self._publish(again, atomic).addCallback(final.__add__)

    def _publish(self, parcels: Sequence[Parcel], atomic: bool) -> Deferred[list[Bounce]]:
        atomic = atomic and sum(len(messages) for _, messages in parcels) > 1
        if atomic or any(to in self._held or self._is_unknown(to) for to, _ in parcels):
            copies = [(address, messages.copy()) for address, messages in parcels]
            return clock.deferred(self._publish_in_turn(copies, atomic))
        return self._send(parcels)

    def _is_unknown(self, address: Address) -> bool:
        exchange, name = address
        return exchange == QUEUE and name not in self._catalog.known and not is_temporary(name)

    async def _publish_in_turn(self, parcels: list[Parcel], atomic: bool) -> list[Bounce]:
        """Hold back later batches for the same addresses while this one cannot go yet."""
        places: set[Address | None] = {address for address, _ in parcels}
        if atomic:
            places.add(None)  # There is one transaction at a time.
        gone = clock.Signal()
        earlier = [each.wait() for each in {self._held[at] for at in places if at in self._held}]
        self._held |= dict.fromkeys(places, gone)
        try:
            for turn in earlier:
                await turn
            parcels, bounces = await self._make_queues(parcels)
            if atomic:
                return _refuse_all(parcels, bounces) if bounces else await self._transact(parcels)
            sent = self._send(parcels)
        finally:
            for place in places:
                if self._held[place] is gone:
                    del self._held[place]
            clock.soon(gone.fire)  # A long line must not unwind as one deep recursion.
        return bounces + await sent

    async def _make_queues(self, parcels: list[Parcel]) -> tuple[list[Parcel], list[Bounce]]:
        ready, bounces = [], []
        for address, messages in parcels:
            try:
                if self._is_unknown(address):
                    await self._catalog.ensure(address.key)
                ready.append((address, messages))
            except Unavailable as error:
                self._link.fail(error)  # Or the batches behind this one would overtake it.
                raise
            except ProxyError as error:
                bounces += [Bounce(address, message, error) for message in messages]
        return ready, bounces

    def _send(self, parcels: Sequence[Parcel]) -> Deferred[list[Bounce]]:
        batch = Batch(parcels)
        if self._link.error is None:
            self._produce(self._clients.producer.produce, batch)
            if not self._sent and self._timer.active():
                self._timer.cancel()  # `reset` would search all of the reactor's timers.
                self._timer = clock.later(_BUSY_POLL_SECONDS, self._poll)
            self._sent.append(batch)
        return self._link.watch(batch.done)

    def _produce(self, produce: Callable[..., None], batch: Batch) -> None:
        # Encode first: librdkafka sends whatever it has, so a slow loop would make many requests.
        encoded = []
        for address, messages in batch.parcels:
            route = self._route(address)
            tables = self._records.headers(messages, address, route)
            encoded.append((route, batch.reporter(address), messages, tables))
            batch.unreported += len(messages)
        for (topic, partition, _), report, messages, tables in encoded:
            for message, headers in zip(messages, tables, strict=True):
                told, key = MethodType(report, message), headers.get(GROUP)
                try:
                    # By position, since keywords are slow. The timestamp 0 stands for now.
                    produce(topic, message.body, key, partition, told, None, 0, headers)
                except KafkaException as exception:
                    told(cause(exception))
                except (UnicodeError, TypeError) as error:
                    told(KafkaError(KafkaError._INVALID_ARG, str(error)))

    def _route(self, address: Address) -> Route:
        if address.exchange == NATIVE:
            return native_route(address.key)
        return self._records.route(address)

    def _poll(self) -> None:
        if self._link.error is not None:
            return
        try:
            self._clients.producer.poll(0)
        except KafkaException as exception:
            self._link.fail(Unavailable(f"Kafka, writing: {cause(exception).str()}"))
        if outage := self._clients.outage():
            self._link.fail(Unavailable(str(outage)))
        elif self._sent and self._sent[0].unreported and self._sent[0].deadline < time.monotonic():
            self._link.fail(Unavailable(f"Kafka confirmed no write within {CONFIRM_SECONDS} s"))
        finished = [batch for batch in self._sent if not batch.unreported]
        self._sent = [batch for batch in self._sent if batch.unreported]
        if self._link.error is None:
            pause = _BUSY_POLL_SECONDS if self._sent else _IDLE_POLL_SECONDS
            self._timer = clock.later(pause, self._poll)
        for batch in finished:
            bounces = self._bounces(batch)
            if not batch.done.called:
                batch.done.callback(bounces)
        self._progress.fire()

    def _bounces(self, batch: Batch) -> list[Bounce]:
        bounces = []
        for address, message, failure in batch.failures:
            error = translate(failure, f"writing to {self._route(address).topic}")
            if failure.code() == KafkaError.MSG_SIZE_TOO_LARGE:
                error = Invalid(
                    f"{error}; the limits are the topic's max.message.bytes and "
                    f"the backend's max_message_bytes ({self._max_message_bytes})"
                )
            elif failure.code() == KafkaError._DESTROY:  # Its partition has gone from under it.
                error = NotFound(f"the Kafka topic {self._route(address).topic} has been deleted")
            elif isinstance(error, Unavailable):
                self._link.fail(error)
            if isinstance(error, NotFound) and address.exchange == QUEUE:
                self._catalog.known.pop(address.key, None)
            caller_has_gone = address.exchange == NATIVE and isinstance(error, NotFound)
            bounces.append(Bounce(address, message, None if caller_has_gone else error))
        return bounces

    async def _transact(self, parcels: list[Parcel]) -> list[Bounce]:
        # Transactions have a producer of their own, which must not overtake the other.
        for earlier in self._sent.copy():
            while earlier.unreported:
                await self._link.wait(self._progress)
        try:
            producer = await self.transactor()
        except Forbidden as refusal:
            return bounce_all(parcels, refusal)
        batch = Batch(parcels)
        try:
            topics = {self._route(address).topic for address, _ in parcels}
            await self._link.in_thread(partial(self._begin, producer, topics))
            self._produce(producer.produce, batch)
            await self._link.in_thread(partial(self._end, producer, batch))
        except KafkaException as exception:
            error = translate(cause(exception), "in a transaction")
            self._link.fail(error)
            raise Unavailable(str(error)) from None
        # Once one record has failed, the others are purged with errors that tell nothing.
        batch.failures = [f for f in batch.failures if _is_refusal(f[2])] or batch.failures
        bounces = self._bounces(batch)
        self._link.check()
        return _refuse_all(parcels, bounces) if bounces else []

    # These three run on a thread.

    def _open_transactor(self) -> Producer:
        producer = self._clients.transactional_producer(self._transactional_id)
        try:
            self._insist(producer.init_transactions)
        except KafkaException:
            self._clients.discard(producer)
            raise
        return producer

    def _begin(self, producer: Producer, topics: set[str]) -> None:
        with suppress(KafkaException):  # Without a fresh look it finds them too, but later.
            for topic in topics:
                producer.list_topics(topic, timeout=STEP_SECONDS)
        producer.begin_transaction()

    def _end(self, producer: Producer, batch: Batch) -> None:
        while producer.flush(0.1):
            self._link.check()
        self._insist(producer.abort_transaction if batch.failures else producer.commit_transaction)

    def _insist(self, call: Callable[[float], None]) -> None:
        """Wait in short steps, so that the thread does not outstay the link."""
        deadline = time.monotonic() + REQUEST_SECONDS
        while True:
            try:
                return call(0.5)
            except KafkaException as exception:
                if not cause(exception).retriable() or time.monotonic() > deadline:
                    raise
            self._link.check()


def _is_refusal(error: KafkaError) -> bool:
    return not isinstance(translate(error, ""), Unavailable)


def _refuse_all(parcels: list[Parcel], bounces: list[Bounce]) -> list[Bounce]:
    """Bounce the rest of an atomic batch for the same reason."""
    error = bounces[0].error or NotFound("a native caller's reply topic does not exist")
    bounced = {address for address, _ in parcels}
    others = [bounce for bounce in bounces if bounce.address not in bounced]
    return others + bounce_all(parcels, error)
