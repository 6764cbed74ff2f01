"""A tenant's librdkafka clients. Making and closing them blocks, so that is done on a thread."""

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient

from proxy.backends.kafka.link import REQUEST_SECONDS, STEP_SECONDS, Link, cause, translate
from proxy.backends.kafka.options import KafkaOptions
from proxy.core.errors import Invalid, ProxyError, Unavailable
from proxy.core.settings import MIB

CONNECT_SECONDS = 10

_PRODUCER = {
    "enable.idempotence": True,
    "linger.ms": 0,
    # As Java's producer does with keys. Records without one share a partition, and so keep order.
    "partitioner": "murmur2",
    # The core bounds what is unconfirmed, and the publisher how long it may stay so. A timeout in
    # here would let later records overtake the one that it gave up on.
    "queue.buffering.max.messages": 0,
    "queue.buffering.max.kbytes": 2**31 - 1,
    "message.timeout.ms": 0,
}
_CONSUMER = {
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "enable.partition.eof": True,
    "auto.offset.reset": "error",
    "isolation.level": "read_committed",
    "fetch.error.backoff.ms": 20,
    "fetch.queue.backoff.ms": 5,
    "fetch.max.bytes": 16 * MIB,
    "queued.max.messages.kbytes": 8 * 1024,
}
_DECISIVE = {KafkaError._ALL_BROKERS_DOWN, KafkaError._AUTHENTICATION}


class Clients:
    producer: Producer
    consumer: Consumer
    admin: AdminClient

    def __init__(self, link: Link, settings: Mapping[str, Any], options: KafkaOptions) -> None:
        self._link = link
        self._settings = settings
        self._options = options
        self._producing = {**settings, **_PRODUCER, "message.max.bytes": options.max_message_bytes}
        self._errors: list[KafkaError] = []
        self._reading_offsets = threading.Lock()
        self._closers: list[Callable[[], object]] = []

    def open(self, group: str) -> None:
        try:
            self.producer = self._producer({"error_cb": self._errors.append})
            self._await_broker()
            self.admin = AdminClient(
                {**self._settings, "socket.timeout.ms": REQUEST_SECONDS * 1000}
            )
            self._closers.append(lambda: self.admin.__exit__(None, None, None))
            self.consumer = self._consumer(group)
            self._offset_reader = self._consumer(group)
        except KafkaException as exception:
            raise Invalid(f"Kafka: {cause(exception).str()}") from None

    def transactional_producer(self, identity: str) -> Producer:
        return self._producer(
            {"transactional.id": identity, "transaction.timeout.ms": REQUEST_SECONDS * 1000}
        )

    def discard(self, producer: Producer) -> None:
        """Close one that has sent nothing."""
        self._closers.remove(producer.purge)
        self._closers.remove(producer.close)
        with suppress(KafkaException):
            producer.close()

    def committed(self, partitions: list[TopicPartition]) -> list[TopicPartition]:
        # Not the admin client's call: librdkafka 2.16 crashes in it if the coordinator has moved.
        with self._reading_offsets:
            self._link.check()
            while self._offset_reader.poll(0) is not None:  # Errors would pile up.
                pass
            return self._offset_reader.committed(partitions, timeout=STEP_SECONDS)

    def outage(self) -> ProxyError | None:
        """Whether the producer's polls have shown the cluster to be out of reach."""
        errors = self._errors
        if not any(each.fatal() or each.code() in _DECISIVE for each in errors):
            del errors[:-1]
            return None
        telling = [each for each in errors if each.code() != KafkaError._ALL_BROKERS_DOWN]
        error = (telling or errors)[-1]
        if error.code() == KafkaError._SSL:
            return Unavailable(f"Kafka: the TLS handshake or certificate failed: {error.str()}")
        if error.code() == KafkaError._AUTHENTICATION:
            return translate(error, "checking the user and password")
        return Unavailable(f"cannot reach Kafka at {self._address}: {error.str()}")

    def close(self) -> None:
        while self._closers:
            with suppress(KafkaException):
                self._closers.pop()()

    @property
    def _address(self) -> str:
        return str(self._settings["bootstrap.servers"])

    def _producer(self, settings: Mapping[str, Any]) -> Producer:
        producer = Producer({**self._producing, **settings})
        self._closers += [producer.close, producer.purge]
        return producer

    def _consumer(self, group: str) -> Consumer:
        """It never joins the group."""
        own = {"group.id": group, "fetch.wait.max.ms": self._options.fetch_wait_ms}
        consumer = Consumer({**self._settings, **_CONSUMER, **own})
        self._closers.append(consumer.close)
        return consumer

    def _await_broker(self) -> None:
        deadline = time.monotonic() + CONNECT_SECONDS
        while time.monotonic() < deadline:
            self._link.check()
            with suppress(KafkaException):
                self.producer.cluster_id(timeout=0.1)
                self.producer.poll(0)
                self._errors.clear()
                return
            self.producer.poll(0)
            if error := self.outage():
                raise error
        raise Unavailable(f"no answer from Kafka at {self._address} within {CONNECT_SECONDS} s")
