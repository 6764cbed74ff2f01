"""What a broker's own clients find in a tenant's queue."""

from urllib.parse import urlsplit

import pika
from confluent_kafka import Consumer, TopicPartition

from tests.backends.driver import Driver
from tests.support.stomp import PATIENCE, Client


def left_on(backend, url, proxy, queues):
    """How many messages those queues hold there, once the proxy has let go of the backend."""
    prefix = proxy.prefix()
    names = [prefix + queue for queue in queues]
    if backend == "rabbitmq":
        with pika.BlockingConnection(pika.URLParameters(url)) as connection:
            channel = connection.channel()
            return sum(
                channel.queue_declare(name, passive=True).method.message_count for name in names
            )
    if backend == "kafka":
        return _lag(urlsplit(url).netloc, prefix + "mqproxy", names)
    if backend in ("activemq", "artemis"):
        return sum(_read_out(urlsplit(url).port, backend, name) for name in names)
    # The embedded engine and its hub have no client but the backend itself.
    driver = Driver(url, proxy.folder / "data", prefix, tenant="main", name=backend).connect()
    try:
        return sum(driver.call("find_queue", queue).depth for queue in queues)
    finally:
        driver.close()


def _lag(servers, group, topics):
    consumer = Consumer({"bootstrap.servers": servers, "group.id": group})
    try:
        positions = consumer.committed([TopicPartition(topic, 0) for topic in topics], PATIENCE)
        return sum(
            consumer.get_watermark_offsets(position, PATIENCE)[1] - max(position.offset, 0)
            for position in positions
        )
    finally:
        consumer.close()


def _read_out(port, backend, name):
    destination = f"/queue/{name}" if backend == "activemq" else name
    with Client(port).connect() as client:
        client.subscribe(destination, subscription_type="ANYCAST")
        client.send(destination, "end", destination_type="ANYCAST", persistent=True, priority=0)
        return len(client.texts_until("end"))
