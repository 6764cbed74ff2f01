"""Kafka as it is run in earnest: on several brokers, which lag behind each other and fail."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from confluent_kafka.admin import AdminClient, NewTopic

from proxy.core.errors import Unavailable
from tests.backends.driver import PATIENCE_SECONDS, numbered, numbers
from tests.brokers.kafka import KafkaCluster
from tests.support.proxy import wait_until
from tests.support.reactor import in_reactor
from tests.support.steps import EACH

pytestmark = pytest.mark.timeout(400)


@pytest.fixture
def cluster():
    with KafkaCluster() as cluster:
        yield cluster


def test_a_queue_works_from_the_moment_it_is_made_or_made_again(cluster, make_driver):
    driver = make_driver(cluster.url).connect()

    def use_again_and_again(name):
        for number in range(12):
            queue = driver.declare(name)
            driver.send(numbered(queue, [number, -1]))
            reader = driver.consume(name)
            assert numbers(reader.drain(1)) == [number]
            reader.close()
            assert driver.call("find_queue", name).depth == 1
            driver.call("delete_queue", name)
            assert driver.call("find_queue", name) is None

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(use_again_and_again, "abcdefgh"))
    assert driver.losses.items == []


def test_each_broker_dies_in_turn_under_load_and_nothing_is_lost(cluster, start_proxy):
    proxy = start_proxy(url=cluster.url, dialect="activemq")
    producer, consumer = proxy.stomp(), proxy.stomp()
    consumer.subscribe("/queue/jobs", ack=EACH)
    arrived, finished = {}, threading.Event()

    def produce():
        bodies, sent = map(str, itertools.count()), []
        ways = itertools.cycle([{}, {"transaction": "t"}])
        while not finished.is_set():
            if transaction := next(ways):
                producer.request("BEGIN", transaction)
            sent += (batch := list(itertools.islice(bodies, 20)))
            producer.send_all("/queue/jobs", batch, transaction)
            if transaction:
                producer.request("COMMIT", transaction)
        producer.send("/queue/jobs", "end")
        return [*sent, "end"]

    def consume():
        while "end" not in arrived:
            message = consumer.message()
            arrived[message.text] = None
            consumer.ack(message, wait=False)

    def flows():
        goal = len(arrived) + 200
        wait_until(lambda: len(arrived) > goal or sending.done() or receiving.done())

    with ThreadPoolExecutor() as threads:
        sending, receiving = threads.submit(produce), threads.submit(consume)
        try:
            for number, node in cluster.nodes.items():
                flows()
                node.kill()
                flows()
                proxy.stomp().send(f"/queue/made-without-{number}", "stored")
                node.start()
                wait_until(lambda: fewest_copies(cluster) == 3)
        finally:
            finished.set()
    receiving.result()
    assert list(arrived) == sending.result()


def test_a_log_whose_only_broker_is_dead_has_no_made_up_end(cluster, make_driver):
    driver = make_driver(cluster.url, prefix="").connect()
    with admin_of(cluster) as admin:
        admin.create_topics([NewTopic("lone", 1, replica_assignment=[[3]])])["lone"].result()
    requests = driver.backend._cluster
    wait_until(lambda: in_reactor(requests.find, "lone"))
    assert in_reactor(requests.ends, [("lone", 0)]) == [0]
    cluster.nodes[3].kill()
    with pytest.raises(Unavailable):
        in_reactor(requests.ends, [("lone", 0)])


def admin_of(cluster):
    return AdminClient({"bootstrap.servers": cluster.url.removeprefix("kafka://"), "log_level": 0})


def fewest_copies(cluster):
    """That are in step, of any partition."""
    with admin_of(cluster) as admin:
        topics = admin.list_topics(timeout=PATIENCE_SECONDS).topics.values()
    return min(len(each.isrs) for topic in topics for each in topic.partitions.values())
