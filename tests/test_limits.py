"""The limits as shipped, just past their values, on a proxy with little memory and time to spare.

Limits that a front end's own tests try are not repeated here.
"""

import struct
from contextlib import closing, suppress

import psutil
import pytest
from pika import spec

from tests.support import amqp
from tests.support.proxy import wait_until
from tests.support.steps import EACH, new_queue, new_topic
from tests.support.stomp import Refused

MIB = 1024 * 1024
SPARE_BYTES = 384 * MIB
CPU_SECONDS = 20
"""The deadline for a whole test. It is the proxy's own time, which a busy machine leaves alone."""

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="caps another process's memory")


def cap(proxy, spare_bytes):
    process = psutil.Process(proxy.pid)
    process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + spare_bytes, -1))
    process.rlimit(psutil.RLIMIT_CPU, (CPU_SECONDS, -1))


@pytest.fixture
def capped(start_proxy):
    proxy = start_proxy(listeners=["stomp", "amqp"])
    cap(proxy, SPARE_BYTES)
    yield proxy
    proxy.stomp().send(new_queue(), "it still serves")


@pytest.fixture
def channel(capped):
    with closing(amqp.Client(capped.ports["amqp"])) as client:
        yield client.connect().channel()


def fill(proxy, queue, count):
    producer = proxy.stomp()
    frame = producer.encode("SEND", {"destination": queue, "persistent": False}, "%d")
    producer.write(*(frame % number for number in range(count - 1)))
    producer.send(queue, str(count - 1), persistent=False, last=True)


@pytest.mark.parametrize("kind", ["/queue/", "/topic/"])
def test_a_name_is_measured_in_bytes(capped, kind):
    client = capped.stomp()
    client.subscribe(kind + "é" * 127 + "x")
    client.send(kind + "é" * 127 + "x", "fits")
    assert client.texts(1) == ["fits"]
    with pytest.raises(Refused, match="255 bytes"):
        client.send(kind + "é" * 128)


def test_repeats_cost_nothing_until_they_are_due(capped):
    client, later = capped.stomp(), {"AMQ_SCHEDULED_DELAY": 3_600_000}
    client.send(new_queue(), "", later | {"AMQ_SCHEDULED_REPEAT": 1_000_000})
    with pytest.raises(Refused, match=r"AMQ_SCHEDULED_REPEAT.*1000000"):
        client.send(new_queue(), "", later | {"AMQ_SCHEDULED_REPEAT": 1_000_001})


def test_the_largest_frame_gets_through_and_one_more_byte_does_not(capped):
    client, queue = capped.stomp(), new_queue()
    client.subscribe(queue)
    head = f"SEND\ndestination:{queue}\n\n".encode()
    client.write(head, body := b"x" * (16 * MIB - len(head)), b"\0")
    assert client.message().body == body
    client.write(head, body, b"x")
    assert f"{16 * MIB} bytes" in client.error().reason


def test_an_amqp_body_larger_than_the_memory_is_refused_and_not_kept(channel):
    piece = amqp.raw_frame(3, channel.number, bytes(65536))
    channel.send(spec.Basic.Publish(0, "", channel.queue()))
    size = SPARE_BYTES + 64 * MIB
    channel.client.write(amqp.raw_frame(2, channel.number, struct.pack(">HHQH", 60, 0, size, 0)))
    for _ in range(size // 65536):
        channel.client.write(piece)
    with pytest.raises(amqp.Refused, match=f"{16 * MIB}"):
        channel.sync()


def test_amqp_transactions_share_their_limit_across_channels(channel):
    queue, other = channel.queue(), channel.client.channel()
    for each in (channel, other):
        each.call(spec.Tx.Select())
        each.publish_all(queue, [bytes(9 * MIB)] * 7)
        each.sync()
    other.publish(queue, bytes(2 * MIB + 1))
    with pytest.raises(amqp.Refused, match=f"{128 * MIB} bytes"):
        other.sync()


def test_amqp_consumers_on_one_connection(channel):
    queue = channel.queue()
    for number in range(10_000):
        channel.send(spec.Basic.Consume(queue=queue, consumer_tag=str(number), nowait=True))
    channel.sync()
    with pytest.raises(amqp.Refused, match="10000 subscriptions"):
        channel.consume(queue)


def test_an_amqp_prefetch_of_0(capped, channel):
    queue = channel.queue()
    fill(capped, f"/queue/{queue}", 10_001)
    channel.consume(queue, no_ack=False)
    first, *_ = channel.messages(10_000)
    assert channel.look(queue).message_count == 1
    channel.ack(first)
    assert channel.texts(1) == ["10000"]


@pytest.mark.parametrize(("asked", "given"), [(None, 10_000), (65_536, 65_535)])
def test_unacknowledged_messages_of_one_subscription(capped, asked, given):
    client, queue = capped.stomp(), new_queue()
    fill(capped, queue, given + 1)
    client.subscribe(queue, ack=EACH, prefetch_count=asked)
    first, *_ = client.messages(given)
    assert client.is_quiet()
    client.ack(first)
    assert client.texts(1) == [str(given)]


def test_how_far_a_selector_sees(capped):
    client, near, far = capped.stomp(), new_queue(), new_queue()
    fill(capped, near, 65_535)
    fill(capped, far, 65_536)
    for queue in (far, near):
        client.subscribe(queue, selector="last = 'true'")
    assert client.texts(1) == ["65534"]
    assert client.is_quiet()
    other = capped.stomp()
    other.subscribe(far, ack=EACH, prefetch_count=1)
    other.ack(other.message())
    assert client.texts(1) == ["65535"]


def test_auto_ack_leaves_in_the_queue_what_the_socket_will_not_take(capped, channel):
    queue, deaf = channel.queue(), capped.stomp()
    deaf.subscribe(f"/queue/{queue}")
    capped.stomp().send_all(f"/queue/{queue}", [bytes(MIB - 1024)] * 60, persistent=False)
    assert channel.look(queue).message_count >= 60 - 16 - 16  # the limit, and socket buffers
    assert len(deaf.messages(60)) == 60


def test_replies_past_what_the_proxy_keeps_wait_and_stay_in_order(capped):
    caller, worker, queue = capped.stomp(), capped.stomp(), new_queue()
    worker.subscribe(queue)
    caller.send(queue, reply_to="/temp-queue/answers")
    address, count = worker.message()["reply-to"], SPARE_BYTES // MIB + 16
    for number in range(count):
        worker.send(address, bytes(MIB), n=number)
    for number in range(count):
        assert caller.message()["n"] == str(number)


def test_a_topic_subscriber_at_four_times_its_buffer_gets_no_grace(start_proxy):
    proxy = start_proxy({"limits": {"slow_subscriber_seconds": 3600}})
    cap(proxy, SPARE_BYTES)
    stuck, producer, topic = proxy.stomp(), proxy.stomp(), new_topic()
    stuck.subscribe(topic, ack=EACH, prefetch_count=1)
    producer.send_all(topic, [bytes(MIB)] * 128)
    stuck.request("BEGIN", transaction="still here")
    producer.send(topic, bytes(MIB))
    assert f"{32 * MIB} bytes" in stuck.error().reason


def test_a_client_that_never_reads_its_answers_is_closed(capped):
    cap(capped, 1024 * MIB + SPARE_BYTES)
    client, receipt = capped.stomp(), "r" * 60_000
    pair = [client.encode(each, transaction="t", receipt=receipt) for each in ("BEGIN", "ABORT")]
    with suppress(ConnectionError):
        for _ in range((1024 + 32) * MIB // len(receipt) // 2):
            client.write(*pair)
    wait_until(lambda: "does not read what it is sent" in capped.log)
