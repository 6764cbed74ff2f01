"""A request and its reply between two confluent-kafka clients, with no proxy between them."""

from contextlib import closing
from time import perf_counter

from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from .clients.base import PATIENCE_SECONDS
from .messages import RUN, Destination, Failure, InOrder, Shape, Stencil


class Party:
    """Reads one topic and writes another, set for low latency and for no loss."""

    def __init__(self, cluster, reads, writes):
        self._writes = writes
        self._producer = Producer(cluster | {"linger.ms": 0, "enable.idempotence": True})
        self._consumer = Consumer(cluster | {"group.id": RUN, "enable.auto.commit": False})
        self._consumer.assign([TopicPartition(reads, 0, 0)])

    def send(self, body, headers):
        self._producer.produce(self._writes, body, headers=headers)
        self._producer.poll(0)

    def receive(self):
        record = self._consumer.poll(PATIENCE_SECONDS)
        if record is None or record.error():
            raise Failure(record.error() if record else "nothing arrived")
        return record.value(), record.headers()

    def close(self):
        self._producer.flush(PATIENCE_SECONDS)
        self._consumer.close()


def round_trips(address, seconds):
    cluster = {"bootstrap.servers": address, "log_level": 3}
    requests, replies = Destination().name, Destination().name
    admin = AdminClient(cluster)
    for created in admin.create_topics([NewTopic(requests, 1), NewTopic(replies, 1)]).values():
        created.result()
    shape = Shape()
    stencil, check = Stencil(shape.body), InOrder(shape)
    with (
        closing(Party(cluster, reads=replies, writes=requests)) as caller,
        closing(Party(cluster, reads=requests, writes=replies)) as worker,
    ):

        def call():
            (body,) = stencil.copies([check.count])
            caller.send(body, {"reply-to": replies, "correlation-id": str(check.count)})
            worker.send(*worker.receive())
            check.take([caller.receive()[0]])

        call()  # Connects, which is not part of a round trip.
        start = perf_counter()
        while perf_counter() < start + seconds:
            call()
        return {"/s": (check.count - 1) / (perf_counter() - start)}
