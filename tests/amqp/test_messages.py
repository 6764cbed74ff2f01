"""Publishing, consuming and acknowledging."""

import random
import struct
import time

import pytest
from pika import spec

from tests.amqp.marks import any_backend, only, proxy_only
from tests.support.amqp import Refused
from tests.support.proxy import wait_until
from tests.support.stomp import unique

DIRECT = "amq.rabbitmq.reply-to"


def sized(raw):
    return struct.pack(">I", len(raw)) + raw


FIELDS = {
    "bool": b"t\1",
    "i8": b"b\xff",
    "u8": b"B\xff",
    "i16": b"s\xff\xfe",
    "u16": b"u\xff\xfe",
    "i32": b"I\xff\xff\xff\xfd",
    "u32": b"i\xff\xff\xff\xfd",
    "i64": b"l" + bytes(7) + b"\1",
    "float": b"f" + struct.pack(">f", 1.5),
    "double": b"d" + struct.pack(">d", 0.1),
    "decimal": b"D\2" + struct.pack(">i", 314),
    "text": b"S" + sized("é:\n\\".encode()),
    "latin": b"S" + sized(b"\xe9\0"),
    "bytes": b"x" + sized(b"\0\xff"),
    "time": b"T" + struct.pack(">Q", 1_700_000_000),
    "null": b"V",
    "array": b"A" + sized(b"b\1V"),
    "table": b"F" + sized(b"\1ks\0\7"),
    "priority": b"S" + sized(b"not the property"),
}


def test_properties_arrive_as_sent(channel):
    queue = channel.queue()
    sent = {
        "content_type": "application/json",
        "content_encoding": "gzip",
        "headers": {"n": 1},
        "delivery_mode": 2,
        "priority": 3,
        "correlation_id": "c-1",
        "reply_to": "answers",
        "expiration": "600000",
        "message_id": "m-1",
        "timestamp": 1_700_000_000,
        "type": "order",
        "user_id": "guest",
        "app_id": "shop",
    }
    channel.publish(queue, b"\0\xff", **sent)
    channel.publish(queue, b"")
    channel.publish(queue, b"x", delivery_mode=1)
    tag = channel.consume(queue)
    full, bare, transient = channel.messages(3)
    assert (full.properties, full.body) == (spec.BasicProperties(**sent), b"\0\xff")
    assert (bare.properties, bare.body) == (spec.BasicProperties(), b"")
    assert transient.properties == spec.BasicProperties(delivery_mode=1)
    assert full.method == spec.Basic.Deliver(tag, 1, False, "", queue)


def test_headers_keep_their_wire_types(channel):
    entries = [bytes([len(name)]) + name.encode() + value for name, value in FIELDS.items()]
    queue = channel.queue()
    channel.publish(queue, raw=b"\x20\0" + sized(b"".join(entries)))
    channel.consume(queue)
    raw = channel.event().raw_properties
    assert [entry for entry in entries if entry not in raw] == []
    assert len(raw) == 6 + sum(map(len, entries))


def test_confirmed_messages_arrive_in_order(connect):
    producer, consumer = connect().channel().confirming(), connect().channel()
    queue, bodies = producer.queue(), [str(n) for n in range(300)]
    consumer.consume(queue)
    producer.publish_all(queue, bodies)
    assert producer.confirms(300) == [True] * 300
    assert consumer.texts(300) == bodies


def test_every_frame_fits_the_connection_that_it_is_written_to(connect, request):
    least = 8192 if "reference" in request.node.name else 4096  # RabbitMQ's own floor
    small, large = connect(frame_max=least).channel(), connect().channel()
    body, queue = random.Random(13).randbytes(100_000), small.queue()
    for sender, receiver in ((small, large), (large, small)):
        tag = receiver.consume(queue)
        sender.publish(queue, body)
        assert receiver.event().body == body
        receiver.cancel(tag)
    assert small.client.largest_frame == least
    assert large.client.largest_frame == 100_008


def test_what_is_unacknowledged_comes_again_when_its_channel_closes(connect):
    client = connect()
    first, second = client.channel(), client.channel()
    queue = first.queue()
    first.publish_all(queue, "abcd")
    first.consume(queue, no_ack=False)
    _, b, _, d = first.messages(4)
    first.ack(b, multiple=True)
    first.ack(d)
    first.close()
    second.publish(queue, "e")
    second.consume(queue)
    redelivered = {each.text: each.method.redelivered for each in second.messages(2)}
    assert redelivered.keys() == {"c", "e"} and redelivered["c"]


def test_what_is_unacknowledged_comes_again_when_its_connection_drops(connect):
    first, second = connect().channel(), connect().channel()
    queue = first.queue()
    first.publish(queue, "a")
    first.consume(queue, no_ack=False)
    first.event()
    second.consume(queue)
    first.client.close()
    assert second.event().method.redelivered


def test_nack_and_recover_deliver_again_and_reject_can_discard(channel):
    queue = channel.queue()
    channel.publish_all(queue, "abc")
    channel.consume(queue, no_ack=False)
    _, b, c = channel.messages(3)
    channel.send(spec.Basic.Reject(c.tag, requeue=False))
    channel.nack(b, multiple=True)
    again = channel.messages(2)
    assert [(m.text, m.tag, m.method.redelivered) for m in again] == [("a", 4, 1), ("b", 5, 1)]
    channel.ack(again[0])
    channel.call(spec.Basic.Recover(requeue=True))
    assert channel.texts(1) == ["b"]
    channel.publish(queue, "end")
    assert channel.texts(1) == ["end"]


def test_get_takes_one_message_and_counts_the_rest(channel):
    queue = channel.queue()
    assert channel.get(queue) is None
    channel.confirming().publish_all(queue, "abc")
    channel.confirms(3)
    first = channel.get(queue, no_ack=False)
    assert (first.text, first.method) == ("a", spec.Basic.GetOk(1, False, "", queue, 2))
    channel.nack(first)
    assert channel.drain(queue) == ["a", "b", "c"]


def test_prefetch_holds_messages_back_for_other_consumers(connect):
    slow, other = connect().channel(), connect().channel()
    queue = slow.queue()
    slow.qos(2)
    slow.consume(queue, no_ack=False)
    slow.publish_all(queue, "abcd")
    first, _ = slow.messages(2)
    slow.ack(first)
    assert slow.texts(1) == ["c"]
    other.consume(queue)
    assert other.texts(1) == ["d"]


@any_backend
@pytest.mark.parametrize("late", [False, True])
def test_global_prefetch_is_shared_by_a_channels_consumers(channel, late):
    queues = [channel.queue(), channel.queue()]
    if not late:
        channel.qos(3, shared=True)
    for queue in queues:
        channel.consume(queue, no_ack=False)
    if late:
        channel.qos(3, shared=True)
    for queue in queues:
        channel.publish_all(queue, "abc")

    def waiting():
        return sum(channel.look(queue).message_count for queue in queues)

    first, *_ = channel.messages(3)
    wait_until(lambda: waiting() == 3)
    channel.ack(first)
    channel.event()
    assert (waiting(), len(channel.unasked)) == (2, 0)
    channel.qos(0, shared=True)
    channel.messages(2)


def test_a_cancelled_consumers_messages_can_still_be_acknowledged(connect):
    client = connect()
    channel = client.channel()
    queue = channel.queue()
    tag = channel.consume(queue, no_ack=False)
    channel.publish(queue, "a")
    held = channel.event()
    channel.cancel(tag)
    channel.confirming().publish(queue, "b")
    channel.confirms(1)
    channel.ack(held)
    channel.close()
    assert client.channel().drain(queue) == ["b"]


@any_backend
def test_the_consumer_of_the_highest_priority_is_served_until_it_is_full(channel):
    queue = channel.queue()
    low = channel.consume(queue)
    channel.qos(2)
    high = channel.consume(queue, no_ack=False, arguments={"x-priority": 5})
    channel.publish_all(queue, "abc")
    served = {each.text: each.method.consumer_tag for each in channel.messages(3)}
    assert served == {"a": high, "b": high, "c": low}


def test_a_mandatory_message_that_reaches_no_queue_is_returned_before_its_confirm(channel):
    exchange, queue = channel.exchange(), channel.queue()
    channel.confirming()
    for number, (to, key) in enumerate([("", unique()), (exchange, "nobody")], 1):
        channel.publish(key, "lost", to, mandatory=True, message_id="m")
        returned = channel.event(spec.Basic.Return)
        assert returned.method == spec.Basic.Return(312, "NO_ROUTE", to, key)
        assert (returned.text, returned.properties.message_id) == ("lost", "m")
        assert channel.event(spec.Basic.Ack).tag == number
    channel.publish("nobody", exchange=exchange)
    assert channel.event(spec.Basic.Ack).tag == 3
    channel.publish(queue, mandatory=True)
    assert channel.event(spec.Basic.Ack).tag == 4


@any_backend
def test_confirms_are_numbered_from_the_select(channel):
    queue = channel.queue()
    channel.publish_all(queue, "ab")
    channel.confirming().publish(queue)
    assert channel.event(spec.Basic.Ack).tag == 1


def test_a_full_queue_that_refuses_is_a_nack(channel):
    queue = channel.queue(arguments={"x-max-length": 2, "x-overflow": "reject-publish"})
    other = channel.queue()
    channel.confirming().publish_all(queue, "abc")
    channel.publish(other)
    assert channel.confirms(4) == [True, True, False, True]
    assert channel.drain(queue) == ["a", "b"]


def test_a_transaction_holds_sends_and_acks_until_its_commit(connect):
    client, observer = connect(), connect().channel()
    channel = client.channel()
    jobs, results = channel.queue(), channel.queue()
    channel.publish_all(jobs, ["done", "undone"])
    channel.consume(jobs, no_ack=False)
    done, undone = channel.messages(2)
    channel.call(spec.Tx.Select())
    channel.publish(results, "dropped")
    channel.publish(unique(), "dropped too", mandatory=True)
    channel.ack(undone, multiple=True)
    channel.call(spec.Tx.Rollback())
    channel.publish(results, "kept")
    channel.publish(unique(), "unroutable", mandatory=True)
    channel.ack(done)
    channel.sync()
    assert observer.get(results) is None
    channel.call(spec.Tx.Commit())
    assert channel.event(spec.Basic.Return).text == "unroutable"
    channel.ack(undone)
    channel.close()
    assert observer.drain(results) == ["kept"]
    observer.consume(jobs)
    observer.publish(jobs, "end")
    assert sorted(observer.texts(2)) == ["end", "undone"]


def test_an_expired_or_rejected_message_is_dead_lettered(channel):
    exchange, dead = channel.exchange("fanout"), channel.queue()
    channel.bind(dead, exchange)
    queue = channel.queue(arguments={"x-dead-letter-exchange": exchange})
    channel.consume(dead)
    channel.publish(queue, "late", expiration="50")
    expired = channel.event()
    channel.publish(queue, "bad")
    channel.consume(queue, no_ack=False)
    channel.nack(channel.event(), requeue=False)
    rejected = channel.event()
    for message, text, reason in ((expired, "late", "expired"), (rejected, "bad", "rejected")):
        (death,) = message.properties.headers["x-death"]
        assert (message.text, death["reason"], death["queue"]) == (text, reason, queue)
        assert (message.method.exchange, message.properties.expiration) == (exchange, None)


def test_a_priority_queue_gives_the_highest_first(channel):
    queue = channel.queue(arguments={"x-max-priority": 9})
    channel.confirming()
    for priority in (1, 9, 5):
        channel.publish(queue, str(priority), priority=priority)
    channel.confirms(3)
    channel.consume(queue)
    assert channel.texts(3) == ["9", "5", "1"]


@pytest.mark.parametrize("replies", ["own queue", "direct"])
def test_a_worker_answers_through_the_default_exchange(connect, replies):
    caller, worker = connect().channel(), connect().channel()
    queue = worker.queue()
    worker.consume(queue)
    reply_to = DIRECT if replies == "direct" else caller.private_queue()
    caller.consume(reply_to)
    caller.publish(queue, "ping", reply_to=reply_to, correlation_id="7")
    request = worker.event().properties
    assert request.reply_to != DIRECT
    worker.publish(request.reply_to, "pong", correlation_id=request.correlation_id)
    answer = caller.event()
    assert (answer.text, answer.properties.correlation_id) == ("pong", "7")


def test_cc_and_bcc_give_each_queue_one_copy(channel):
    exchange, (both, copied, blind) = channel.exchange(), [channel.queue() for _ in range(3)]
    for queue, key in ((both, "to"), (both, "cc"), (copied, "cc"), (blind, "bcc")):
        channel.bind(queue, exchange, key)
    channel.confirming()
    channel.publish("to", "1", exchange, headers={"CC": ["cc", "nobody"], "BCC": ["bcc"]})
    channel.publish("nobody", "2", exchange, mandatory=True, headers={"CC": ["bcc"]})
    channel.publish(both, "3", headers={"CC": [copied, both]})
    assert channel.confirms(3) == [True] * 3
    first = channel.get(blind)
    assert (first.method.routing_key, first.properties.headers) == ("to", {"CC": ["cc", "nobody"]})
    assert [channel.drain(each) for each in (both, copied, blind)] == [["1", "3"]] * 2 + [["2"]]
    channel.publish("nobody", "4", exchange, mandatory=True, headers={"CC": ["nobody else"]})
    assert channel.event(spec.Basic.Return).text == "4"
    assert channel.event(spec.Basic.Ack).tag == 4


@proxy_only
def test_a_delayed_message_comes_after_its_delay(channel):
    exchange = channel.exchange("x-delayed-message", arguments={"x-delayed-type": "topic"})
    queue = channel.queue()
    channel.bind(queue, exchange, "a.*")
    channel.consume(queue)
    start = time.monotonic()
    channel.publish("a.b", "later", exchange, headers={"x-delay": 400})
    channel.publish("a.b", "now", exchange, headers={"x-delay": -400})
    assert channel.texts(2) == ["now", "later"]
    assert time.monotonic() - start >= 0.39


@proxy_only
def test_the_proxys_own_headers_cannot_be_set(channel):
    queue = channel.queue()
    channel.publish(queue, headers={"mqproxy-id": "forged", "mqproxy-expires": "1", "kept": 1})
    channel.consume(queue)
    assert channel.event().properties.headers == {"kept": 1}


@only("embedded")
def test_headers_too_large_for_a_consumers_frames_stay_in_the_queue(connect):
    small, large = connect(frame_max=4096).channel(), connect().channel()
    queue = large.queue()
    large.publish(queue, "wide", headers={"a": "x" * 5000})
    small.consume(queue)
    with pytest.raises(Refused, match=r"channel 311.*a frame holds 4088"):
        small.event()
    assert large.drain(queue) == ["wide"]


def test_a_quorum_queue_counts_deliveries_up_to_its_limit(channel):
    dead = channel.queue()
    limits = {"x-queue-type": "quorum", "x-delivery-limit": 2}
    dying = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": dead}
    queue = channel.queue(arguments=limits | dying)
    channel.publish(queue, "poison")
    channel.consume(queue, no_ack=False)
    for count in range(3):
        message = channel.event()
        assert (message.properties.headers or {}).get("x-delivery-count", 0) == count
        channel.send(spec.Basic.Reject(message.tag, requeue=True))
    channel.consume(dead)
    assert channel.event().properties.headers["x-death"][0]["reason"] == "delivery_limit"
