"""What is particular to Kafka. The contract that it shares is in test_contract.py."""

import random
import secrets
import threading
import time
from contextlib import closing
from itertools import islice

import psutil
import pytest
import trustme
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import (
    AdminClient,
    ConfigResource,
    NewPartitions,
    NewTopic,
    OffsetSpec,
    ScramCredentialInfo,
    ScramMechanism,
    UserScramCredentialUpsertion,
)
from cryptography.hazmat.primitives import serialization
from hypothesis import given, settings
from hypothesis import strategies as st

from proxy.backends.kafka import fetcher, ledger
from proxy.backends.kafka.names import Names
from proxy.backends.kafka.progress import Progress
from proxy.core import clock
from proxy.core.address import REPLY, Address, queue_address, temporary_name, topic_address
from proxy.core.clock import gather
from proxy.core.errors import Invalid, NotFound, ProxyError, Unauthorized, Unavailable
from proxy.core.message import GROUP
from proxy.core.topology import PLAIN_QUEUE
from tests.backends.driver import PATIENCE_SECONDS, Reader, message, numbered, numbers
from tests.brokers import Kafka
from tests.brokers.base import free_port
from tests.support.proxy import wait_until
from tests.support.reactor import in_reactor

MIB = 1 << 20


class Native:
    """Stock confluent-kafka clients. Topic names are given without the prefix."""

    def __init__(self, url, prefix):
        self.prefix = prefix
        self.group = prefix + "mqproxy"
        self.settings = {"bootstrap.servers": url.removeprefix("kafka://"), "log_level": 0}
        self.admin = AdminClient(self.settings)
        self.producer = Producer({**self.settings, "retry.backoff.ms": 10})

    def create(self, name, partitions=1, **config):
        config = {key.replace("_", "."): value for key, value in config.items()}
        answer(self.admin.create_topics([NewTopic(self.prefix + name, partitions, config=config)]))
        wait_until(lambda: name in self.topics())

    def topics(self):
        names = self.admin.list_topics().topics
        return {name.removeprefix(self.prefix) for name in names if name.startswith(self.prefix)}

    def config(self, name):
        found = answer(self.admin.describe_configs([ConfigResource("topic", self.prefix + name)]))
        return {key: entry.value for key, entry in found.items()}

    def produce(self, name, value, **fields):
        errors = []
        report = lambda error, _: errors.append(error)  # noqa: E731
        self.producer.produce(self.prefix + name, value, on_delivery=report, **fields)
        self.producer.flush(PATIENCE_SECONDS)
        assert errors == [None]

    def read(self, name, count=1, partition=0):
        with closing(Consumer({**self.settings, "group.id": "g", "fetch.wait.max.ms": 10})) as one:
            one.list_topics(self.prefix + name)
            one.assign([TopicPartition(self.prefix + name, partition, self.start(name, partition))])
            records = one.consume(count, PATIENCE_SECONDS)
        assert [record.error() for record in records] == [None] * count
        return records

    def answer(self, request, value):
        """As a Spring worker does."""
        headers = dict(request.headers())
        topic = headers["kafka_replyTopic"].decode().removeprefix(self.prefix)
        self.produce(topic, value, headers={"kafka_correlationId": headers["kafka_correlationId"]})

    def start(self, name, partition=0):
        where = TopicPartition(self.prefix + name, partition)
        return answer(self.admin.list_offsets({where: OffsetSpec.earliest()})).offset

    def committed(self, name):
        where = [TopicPartition(self.prefix + name, 0)]
        with closing(Consumer({**self.settings, "group.id": self.group})) as one:
            return one.committed(where, PATIENCE_SECONDS)[0].offset


def answer(futures):
    [future] = futures.values()
    return future.result(PATIENCE_SECONDS)


@pytest.fixture
def url(brokers):
    return brokers.get("kafka").url


@pytest.fixture
def native(url):
    native = Native(url, f"k{secrets.token_hex(4)}.")
    yield native
    if topics := [native.prefix + name for name in native.topics()]:
        for future in native.admin.delete_topics(topics).values():
            future.result()


@pytest.fixture
def join(native, make_driver, url):
    """Connects one more proxy's backend for the same tenant."""
    return lambda **options: make_driver(url, prefix=native.prefix, options=options).connect()


@pytest.fixture
def driver(join):
    return join()


class TestNames:
    def test_look_alikes_work_side_by_side_and_ordinary_ones_stay_plain(self, join, native):
        names = ["a.b", "a_b", "a-b", "a b", "A.B", "á.b", "a--20b", "x_y", "x.y", "mqproxy_topics"]
        first, second = join(), join()
        for n, name in enumerate(names):
            first.send(numbered(first.declare(name), [n]))
        assert {"a.b", "a--5Fb", "a-b", "a--20b", "A.B", "x_y", "x--2Ey"} <= native.topics()
        assert sorted(second.call("list_queues")) == sorted(names)
        first.call("delete_queue", "a.b")
        for n, name in list(enumerate(names))[1:]:
            second.declare(name)
            assert numbers(second.consume(name).rest()) == [n]

    @settings(derandomize=True, deadline=None)
    @given(st.lists(st.sampled_from([*"-._ aé/", "--", "2D", "FF", "20"]), min_size=1, max_size=9))
    def test_every_spelling_is_legal_and_reads_back(self, pieces):
        names, queue = Names("", {}), "".join(pieces)
        for topic in names.spellings(queue):
            assert topic not in (".", "..") and not set(topic) & set(" é/")
            assert names.queue_in(topic) == queue


class TestProgress:
    @pytest.mark.parametrize("stride", [1, 7, 1000, 5_000_000])
    def test_whatever_is_settled_the_commit_fits_and_restores_exactly(self, stride):
        chance = random.Random(stride)
        progress, out = Progress("t" * 22, 2**40), []
        offsets = (2**40 + n * stride for n in range(10**6) if n % 100 != 50)
        while True:
            batch = list(islice(offsets, chance.randint(1, 80)))
            out += batch[: progress.deliver(batch)]
            if out[-1] != batch[-1]:
                break
        assert len(out) > 100
        while out:
            metadata = progress.metadata()
            assert len(metadata) <= 4096
            restored = Progress.restore("t" * 22, progress.floor, metadata, 0, 2**50)
            assert (restored.floor, restored.frontier) == (out[0], progress.frontier)
            assert restored.waiting(progress.frontier) == len(out)
            assert all(restored.deliver_again(each) for each in out)
            settled = set(chance.sample(out, (len(out) + 1) // 2))
            progress.settle(list(settled))
            out = [each for each in out if each not in settled]

    def test_a_commit_for_an_earlier_topic_of_the_same_name_is_ignored(self):
        assert Progress.restore("new", 50, Progress("old", 50).metadata(), 0, 80).floor == 0


class TestQueuesOverALog:
    def test_the_commit_never_passes_an_unsettled_message(self, join, native):
        first = join()
        first.send(numbered(first.declare("jobs"), [1, 2, 3]))
        reader = first.consume("jobs")
        reader.settle(reader.take(3)[1:])
        first.close()
        assert native.committed("jobs") == 0
        reader = join().consume("jobs")
        again = reader.rest()
        assert numbers(again) == [1]
        reader.settle(again)
        wait_until(lambda: native.committed("jobs") == 3)

    def test_fetching_stops_before_the_acknowledgements_outgrow_the_commit(self, driver):
        driver.send(numbered(driver.declare("jobs"), range(20_000)))
        reader = driver.consume("jobs", 65_535)
        got = reader.rest()
        assert 15_000 < len(got) < 20_000
        reader.settle(got[1::2])
        reader.close()
        expected = [*range(0, len(got), 2), *range(len(got), 20_000)]
        reader = driver.consume("jobs", 65_535)
        assert numbers(reader.drain(len(expected))) == expected
        assert reader.rest() == driver.losses.items == []

    def test_read_messages_are_trimmed_so_that_expired_offsets_replay_none(self, driver, native):
        driver.send(numbered(driver.declare("jobs"), range(5)))
        config = native.config("jobs")
        assert (config["retention.ms"], config["retention.bytes"]) == ("-1", "-1")
        reader = driver.consume("jobs")
        reader.drain(3)
        driver.close()
        assert native.start("jobs") == 3
        answer(native.admin.delete_consumer_groups([native.group]))
        assert numbers(driver.connect().consume("jobs").rest()) == [3, 4]

    @pytest.mark.parametrize("creator", ["the proxy", "somebody else"])
    def test_expired_offsets_replay_nothing_that_could_not_be_trimmed(self, join, native, creator):
        if creator == "somebody else":
            native.create("jobs")
        first = join()
        first.declare("mqproxy_archive")
        first.send(numbered(first.declare("jobs"), range(6)))
        reader = first.consume("jobs", 5)
        got = reader.take(5)
        reader.settle([got[0], got[2], got[3]])
        first.close()
        answer(native.admin.delete_consumer_groups([native.group]))
        second = join()
        assert second.call("find_queue", "jobs").depth == 3
        assert numbers(second.consume("jobs").rest()) == [1, 4, 5]
        assert "mqproxy.archive" not in second.call("list_queues")

    def test_what_was_read_of_a_topic_does_not_count_for_its_successor(self, driver, native):
        native.create("jobs")
        driver.send(numbered(driver.declare("jobs"), range(3)))
        driver.call("delete_queue", "jobs")
        driver.close()
        answer(native.admin.delete_topics([native.prefix + "jobs"]))
        wait_until(lambda: "jobs" not in native.topics())
        driver.connect().send(numbered(driver.declare("jobs"), range(3, 7)))
        assert numbers(driver.consume("jobs").rest()) == [3, 4, 5, 6]

    def test_idle_offsets_are_committed_again_as_they_were(self, join, monkeypatch):
        first = join()
        first.send(numbered(first.declare("jobs"), range(3)))
        reader = first.consume("jobs")
        reader.settle(reader.take(3)[1:2])
        reader.close()
        renewed, commit = Reader(), ledger.Cluster.commit

        async def commit_and_tell(cluster, commits):
            await commit(cluster, commits)
            renewed.received(list(commits))

        monkeypatch.setattr(ledger, "FIRST_RENEWAL_SECONDS", 0.01)
        monkeypatch.setattr(ledger.Cluster, "commit", commit_and_tell)
        second = join()
        assert renewed.take(1) == [(first.context.prefix + "jobs", 0)]
        assert numbers(second.consume("jobs").rest()) == [0, 2]

    def test_somebody_elses_topic_is_never_altered_trimmed_or_deleted(self, driver, native):
        native.create("theirs", retention_ms="-1")
        native.create("unrelated")
        config = native.config("theirs")
        driver.send(numbered(driver.declare("theirs"), range(4)))
        reader = driver.consume("theirs")
        reader.drain(2)
        driver.close()
        assert driver.connect().call("list_queues") == ["theirs"]
        driver.call("delete_queue", "theirs")
        assert driver.consume(driver.declare("theirs").key).rest() == []
        assert [int(record.value()) for record in native.read("theirs", 4)] == [0, 1, 2, 3]
        assert native.config("theirs") == config

    def test_a_backlog_larger_than_the_read_ahead_comes_whole(self, driver, monkeypatch):
        monkeypatch.setattr(fetcher, "READ_AHEAD_BYTES", MIB)
        jobs, other = driver.declare("jobs"), driver.declare("other")
        driver.send(numbered(jobs, range(300), size=50_000))
        reader = driver.consume("jobs", 5)
        driver.send(numbered(other, [1]))
        assert numbers(driver.consume("other").rest()) == [1]
        assert numbers(reader.drain(300)) == list(range(300))

    def test_with_several_partitions_each_group_and_the_ungrouped_keep_order(self, join, native):
        driver = join(partitions=3)
        jobs = driver.declare("jobs")
        groups = [{GROUP: name} for name in "abcdefg"] + [{}]
        driver.send([message(jobs, b"%d" % n, groups[n % 8]) for n in range(160)])
        assert all(native.read("jobs", partition=number) for number in range(3))
        got = numbers(driver.consume("jobs", 7).drain(160))
        for group in range(8):
            assert [n for n in got if n % 8 == group] == list(range(group, 160, 8))

    def test_a_feed_ends_when_its_topic_is_deleted(self, join):
        first, second = join(), join()
        reader = first.consume(first.declare("jobs").key)
        assert reader.rest() == []
        second.call("delete_queue", "jobs")
        assert isinstance(reader.endings.take(1)[0], NotFound)

    def test_a_send_makes_a_queue_again_that_another_proxy_deleted(self, join):
        first, second = join(), join()
        jobs = first.declare("jobs")
        first.send(numbered(jobs, [0]))
        second.call("delete_queue", "jobs")
        first.send(numbered(jobs, [1, 2]))
        assert numbers(second.consume("jobs").rest()) == [1, 2]
        assert first.losses.items == []

    def test_threads_and_sockets_do_not_grow_with_500_queues(self, driver):
        process = psutil.Process()
        before = (process.num_threads(), process.num_fds())
        queues = [queue_address(f"q{n}") for n in range(500)]
        readers = [Reader() for _ in queues]

        async def use(queue, reader):
            await driver.backend.declare_queue(queue.key, PLAIN_QUEUE)
            await driver.backend.consume(queue.key, 10, reader)
            await driver.backend.publish([(queue, [message(queue, queue.key.encode())])])

        in_reactor(lambda: gather(map(use, queues, readers)))
        assert [r.take(1)[0].message.body.decode() for r in readers] == [q.key for q in queues]
        assert process.num_threads() <= before[0] + 8
        assert process.num_fds() <= before[1] + 16
        assert driver.losses.items == []


class TestSeveralProxies:
    def test_a_queue_feeds_one_at_a_time_and_passes_on_when_closed(self, join):
        first, second = join(), join()
        first.send(numbered(first.declare("jobs"), range(4)))
        active = first.consume("jobs")
        got = active.take(4)
        standby = second.consume("jobs")
        assert standby.rest() == []
        active.settle([got[0], got[2]])
        began = time.monotonic()
        active.close()
        assert numbers(standby.take(2)) == [1, 3]
        assert time.monotonic() - began < 4
        assert standby.rest() == first.consume("jobs").rest() == []

    def test_a_queue_passes_on_when_its_proxy_dies(self, join):
        first, second = join(), join()
        first.send(numbered(first.declare("jobs"), range(2)))
        first.consume("jobs").take(2)
        first.call("_disconnect")  # Without a word to anybody.
        assert numbers(second.consume("jobs").rest()) == [0, 1]

    def test_a_temporary_queue_costs_no_topic_and_is_reached_from_any_proxy(self, join, native):
        first, second = join(), join()
        topics = native.topics()
        inbox = first.declare(temporary_name())
        assert second.call("find_queue", inbox.key) is not None
        second.send(numbered(inbox, [1]))
        assert numbers(first.consume(inbox.key).rest()) == [1]
        assert native.topics() == topics


class TestSharedTopics:
    def test_a_temporary_queue_outlasts_a_reconnect(self, join):
        first, second = join(), join()
        inbox = first.declare(temporary_name())
        second.send(numbered(inbox, [1, 2]))
        reader = first.consume(inbox.key)
        reader.settle(reader.take(2)[:1])
        first.close()
        second.send(numbered(inbox, [3]))
        assert numbers(first.connect().consume(inbox.key).rest()) == [2, 3]

    def test_an_unread_temporary_queue_waits_in_kafka_and_holds_up_no_other(self, driver):
        slow, quick = (driver.declare(temporary_name()) for _ in range(2))
        reader = driver.consume(quick.key)
        driver.send(numbered(slow, range(24), size=MIB))
        driver.send(numbered(quick, [1]))
        assert numbers(reader.rest()) == [1]
        assert numbers(driver.consume(slow.key).rest()) == list(range(24))
        assert reader.rest() == []

    def test_ad_hoc_topics_cost_no_kafka_topic(self, driver, native):
        topics, listener = native.topics(), driver.listen("room.*")
        rooms = [topic_address(f"room.{n}") for n in range(1000)]
        assert driver.publish(*((room, [message(room)]) for room in rooms)) == []
        native.produce("mqproxy.topics", b"for nobody")
        native.produce("mqproxy.topics", b"hello", headers={"mqproxy-topic": "room.0"})
        assert [each.destination for each in listener.rest()] == [*rooms, rooms[0]]
        assert native.topics() == topics

    def test_a_mapped_topic_is_an_existing_kafka_topic(self, join, native):
        native.create("events", partitions=2)
        native.produce("events", b"0", partition=1)
        driver = join(topics={"shop": {"shop.events": native.prefix + "events"}})
        listeners = [driver.listen("shop.events"), driver.listen("shop.#")]
        native.produce("events", b"1", partition=1)
        driver.post("shop.events", [2])
        driver.post("shop.other", [3])
        assert [sorted(numbers(each.rest())) for each in listeners] == [[1, 2], [1, 2, 3]]
        answer(native.admin.create_partitions([NewPartitions(native.prefix + "events", 3)]))
        wait_until(
            lambda: (
                len(native.producer.list_topics().topics[native.prefix + "events"].partitions) == 3
            )
        )
        native.produce("events", b"4", partition=2)
        assert numbers(listeners[0].take(1)) == [4]
        with pytest.raises(Invalid, match="mapped"):
            driver.declare("events")

    def test_a_mapping_is_for_its_own_tenant_only(self, join, native):
        native.create("events")
        listener = join(topics={"other": {"events": native.prefix + "events"}}).listen("#")
        native.produce("events", b"1")
        assert listener.rest() == []

    def test_a_mapping_to_a_missing_topic_is_named_and_creates_nothing(self, join, native):
        driver = join(topics={"shop": {"events": native.prefix + "typo"}})
        with pytest.raises(NotFound, match="typo"):
            driver.listen("events")
        to = topic_address("events")
        [bounce] = driver.publish((to, [message(to)]))
        assert "typo" in str(bounce.error)
        assert "typo" not in native.topics()


class TestNativeClients:
    def test_records_are_plain(self, driver, native):
        headers = {"colour": "red", GROUP: "customer-7"}
        [sent] = driver.send([message(driver.declare("jobs"), b"\x00body", headers)])
        [record] = native.read("jobs")
        assert (record.key(), record.value()) == (b"customer-7", b"\x00body")
        marks = {"mqproxy-id": sent.id}
        assert record.headers() == [(k, v.encode()) for k, v in (headers | marks).items()]

    def test_odd_records_are_delivered_under_a_stable_id(self, driver, native):
        driver.declare("jobs")
        odd = [("null", None), ("twice", "1"), ("twice", "2"), ("latin", b"caf\xe9")]
        native.produce("jobs", None, key=b"k", headers=odd)
        marks = ["id", "types", "expires", "destination", "reply-to", "flags"]
        for junk in ("²", None, b"\xff"):
            native.produce("jobs", b"junk", headers={f"mqproxy-{mark}": junk for mark in marks})
        native.produce(
            "jobs", b"", headers={"kafka_replyTopic": b"\xff :", "kafka_correlationId": None}
        )
        reader = driver.consume("jobs")
        got = [each.message for each in reader.take(5)]
        assert got[0].headers == {"null": None, "twice": "2", "latin": b"caf\xe9", GROUP: "k"}
        assert got[0].body == b"" and got[0].is_native
        assert [each.headers for each in got[1:]] == [{}] * 4
        reader.close()
        assert [each.message.id for each in driver.consume("jobs").rest()] == [m.id for m in got]

    @pytest.mark.parametrize("kind", ["temporary", "queue", "topic"])
    def test_a_native_worker_answers(self, driver, native, kind):
        if kind == "topic":
            reply_to, reader = topic_address("a:b"), driver.listen("a:b")
        else:
            name = driver.declare(temporary_name() if kind == "temporary" else "answers").key
            reply_to, reader = Address(REPLY, name), driver.consume(name)
        jobs = driver.declare("jobs")
        driver.send([message(jobs, b"ping", {"correlation-id": "c:1"}, reply_to=reply_to)])
        native.answer(*native.read("jobs"), b"pong")
        [got] = reader.take(1)
        reply = getattr(got, "message", got)
        assert (reply.body, reply.headers) == (b"pong", {"correlation-id": "c:1"})

    def test_a_client_cannot_choose_a_native_reply_topic(self, driver, native):
        headers = {"kafka_replyTopic": "payroll", "a\0b": "1"}
        driver.send([message(driver.declare("jobs"), b"", headers)])
        assert "kafka_replyTopic" not in dict(native.read("jobs")[0].headers())
        [got] = driver.consume("jobs").take(1)
        assert (got.message.headers, got.message.reply_to) == (headers, None)

    def test_an_aborted_transaction_is_neither_delivered_nor_waited_for(self, driver, native):
        driver.declare("jobs")
        producer = Producer(
            {**native.settings, "transactional.id": native.prefix, "retry.backoff.ms": 10}
        )
        producer.init_transactions()
        producer.list_topics(native.prefix + "jobs")
        for value, end in [(b"1", producer.commit_transaction), (b"2", producer.abort_transaction)]:
            producer.begin_transaction()
            producer.produce(native.prefix + "jobs", value)
            producer.flush()
            end()
        reader = driver.consume("jobs")
        got = reader.rest()
        assert numbers(got) == [1]
        reader.settle(got)
        reader.close()
        assert driver.call("find_queue", "jobs").depth == 0


class TestThroughTheProxy:
    @pytest.fixture
    def client(self, start_proxy, url, native):
        return start_proxy(url=url, prefix=native.prefix).stomp()

    def test_a_native_worker_answers_a_stomp_caller(self, client, native):
        client.send("/queue/jobs", "ping", reply_to="/temp-queue/r", correlation_id="7")
        [request] = native.read("jobs")
        native.answer(request, request.value() + b"-pong")
        reply = client.message()
        assert (reply.text, reply["correlation-id"]) == ("ping-pong", "7")
        assert reply["subscription"] == "/temp-queue/r"

    def test_a_stomp_worker_answers_a_native_caller(self, client, native):
        native.create("answers", partitions=2)
        client.subscribe("/queue/jobs")
        correlation = bytes(range(240, 256))
        asking = {
            "kafka_replyTopic": native.prefix + "answers",
            "kafka_replyPartition": (1).to_bytes(4),
            "kafka_correlationId": correlation,
        }
        native.produce("jobs", b"ping", headers=asking)
        request = client.message()
        client.send(request["reply-to"], request.text + "-pong")
        [reply] = native.read("answers", partition=1)
        assert reply.value() == b"ping-pong"
        assert dict(reply.headers())["kafka_correlationId"] == correlation


class TestLimits:
    def test_the_largest_body_works_and_a_larger_one_is_refused_alone(self, driver):
        jobs = driver.declare("jobs")
        sent = [message(jobs, bytes(size)) for size in (16 * MIB, 18 * MIB, 1)]
        [bounce] = driver.publish((jobs, sent))
        assert bounce.message is sent[1] and "max_message_bytes" in str(bounce.error)
        assert [len(each.message.body) for each in driver.consume("jobs").rest()] == [16 * MIB, 1]

    def test_an_atomic_batch_that_the_broker_refuses_in_part_leaves_nothing(self, driver, native):
        native.create("small", max_message_bytes="1000")
        jobs, small = driver.declare("jobs"), driver.declare("small")
        parcels = (jobs, numbered(jobs, [1, 2])), (small, numbered(small, [3], size=2000))
        bounces = driver.publish(*parcels, atomic=True)
        assert sorted(numbers(bounces)) == [1, 2, 3]
        assert all("max.message.bytes" in str(bounce.error) for bounce in bounces)
        assert driver.publish((jobs, numbered(jobs, [4, 5])), atomic=True) == []
        assert numbers(driver.consume("jobs").rest()) == [4, 5]

    def test_more_replicas_than_brokers_is_named(self, join):
        with pytest.raises(Invalid, match="replication factor"):
            join(replication=3)


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    ca = trustme.CA()
    issued = ca.issue_cert("localhost")
    key = serialization.load_pem_private_key(issued.private_key_pem.bytes(), None).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (folder / "broker.pem").write_bytes(key + issued.cert_chain_pems[0].bytes())
    ca.cert_pem.write_to_path(folder / "ca.pem")
    trustme.CA().cert_pem.write_to_path(folder / "other.pem")
    return folder


@pytest.fixture(scope="module")
def own_broker(authority):
    plain = "PLAINTEXT://127.0.0.1:$kafka"
    login = 'org.apache.kafka.common.security.plain.PlainLoginModule required user_shop="s3cret";'
    scram = "org.apache.kafka.common.security.scram.ScramLoginModule required;"
    settings = {
        "listeners": f"{plain},CONTROLLER://127.0.0.1:$controller,SASL_SSL://127.0.0.1:$tls",
        "advertised.listeners": f"{plain},SASL_SSL://localhost:$tls",
        "broker.heartbeat.interval.ms": 500,
        "broker.session.timeout.ms": 3000,  # A killed broker cannot come back any sooner.
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",
        "listener.name.sasl_ssl.scram-sha-256.sasl.jaas.config": scram,
        "listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config": scram,
        "listener.name.sasl_ssl.plain.sasl.jaas.config": login,
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": authority / "broker.pem",
    }
    with Kafka(extra_ports=["tls"], settings=settings) as broker:
        yield broker


class TestConnection:
    def test_tls_and_sasl(self, own_broker, authority, make_driver):
        url = f"kafka://shop:s3cret@localhost:{own_broker.ports['tls']}?ca_file=ca.pem"
        driver = make_driver(url, config_dir=authority).connect()
        driver.send(numbered(driver.declare("jobs"), [1]))
        assert numbers(driver.consume("jobs").rest()) == [1]

    @pytest.mark.parametrize("mechanism", ["SCRAM-SHA-256", "SCRAM-SHA-512"])
    def test_scram(self, own_broker, authority, make_driver, mechanism):
        admin, user = Native(own_broker.url, "").admin, mechanism.lower()
        hashing = ScramCredentialInfo(ScramMechanism[mechanism.replace("-", "_")], 4096)
        new_user = UserScramCredentialUpsertion(user, hashing, b"s3cret")
        answer(admin.alter_user_scram_credentials([new_user]))
        wait_until(lambda: user in admin.describe_user_scram_credentials().result())

        def connect(password):
            url = f"kafka://{user}:{password}@localhost:{own_broker.ports['tls']}"
            options = {"ca_file": "ca.pem", "sasl_mechanism": mechanism}
            return make_driver(url, options=options, config_dir=authority).connect()

        with pytest.raises(Unauthorized, match="password"):
            connect("wr0ng")
        driver = connect("s3cret")
        driver.send(numbered(driver.declare("jobs"), [1]))
        assert numbers(driver.consume("jobs").rest()) == [1]

    @pytest.mark.parametrize(
        ("url", "kind", "named"),
        [
            ("shop:wr0ng@localhost:{tls}?ca_file=ca.pem", Unauthorized, "password"),
            ("shop:s3cret@localhost:{tls}?ca_file=other.pem", Unavailable, "certificate"),
            ("shop:s3cret@localhost:{tls}?tls=true", Unavailable, "certificate"),
            ("shop:s3cret@127.0.0.1:{tls}?ca_file=ca.pem", Unavailable, "certificate"),
            ("shop:s3cret@localhost:{tls}?ca_file=missing.pem", Invalid, "ssl.ca.location"),
            ("127.0.0.1:{closed}", Unavailable, "127.0.0.1:{closed}.*refused"),
        ],
    )
    def test_what_is_wrong_is_named(self, own_broker, authority, make_driver, url, kind, named):
        ports = {"tls": own_broker.ports["tls"], "closed": free_port()}
        with pytest.raises(ProxyError, match=named.format(**ports)) as refusal:
            make_driver("kafka://" + url.format(**ports), config_dir=authority).connect()
        assert refusal.type is kind
        assert "s3cret" not in str(refusal.value) and "wr0ng" not in str(refusal.value)

    def test_an_outage_is_reported_once_and_nothing_confirmed_is_lost(
        self, own_broker, make_driver
    ):
        threads = threading.active_count()
        driver = make_driver(own_broker.url).connect()
        jobs = driver.declare("jobs")
        driver.send(numbered(jobs, range(3)))
        reader = driver.consume("jobs")
        reader.take(3)
        own_broker.kill()
        with pytest.raises(Unavailable):
            driver.send(numbered(jobs, [3]))
        assert len(driver.losses.items) == 1
        with pytest.raises(Unavailable):
            reader.rest()
        own_broker.start()
        driver.connect().send(numbered(jobs, [3]))
        assert numbers(driver.consume("jobs").rest()) == [0, 1, 2, 3]
        driver.close()
        wait_until(lambda: threading.active_count() <= threads + 1)  # The reactor's may be new.
        assert len(driver.losses.items) == 1

    def test_no_timer_outlives_its_connection(self, join):
        def timers():
            return len(in_reactor(clock.reactor().getDelayedCalls))

        before = timers()
        driver = join()
        for number in range(3):
            driver.send(numbered(driver.declare("jobs"), [number]))
            driver.consume("jobs").drain(1)
            driver.connect()  # While a commit is due.
        driver.call("_disconnect")
        wait_until(lambda: timers() <= before)

    def test_a_broker_that_falls_silent_is_reported(self, own_broker, make_driver, monkeypatch):
        driver = make_driver(own_broker.url).connect()
        monkeypatch.setattr("proxy.backends.kafka.claims.SILENT_BEATS", 1)
        own_broker.freeze()
        try:
            assert "silent" in str(driver.losses.take(1)[0])
            driver.close()
        finally:
            own_broker.thaw()
