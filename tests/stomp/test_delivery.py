"""Messages, acknowledgements, receipts and transactions, the same on every backend."""

import os

import pytest

from tests.support.steps import (
    EACH,
    drain,
    name_of,
    new_queue,
    new_topic,
    numbered,
    refusal,
    rest,
    shares,
)
from tests.support.stomp import unique

HEADERS = {
    "content-type": "application/json;charset=utf-8",
    "content-encoding": "identity",
    "correlation-id": "c:1",
    "type": "order",
    "app-id": "shop",
    "priority": "7",
    "timestamp": "1700000000",
    "amqp-message-id": "mine",
    "simpOrigDestination": "/user/queue/x",
    "empty": "",
    "padded": " x ",
    "número": "ção 🙂",
    "a:b": "line\none\r\\",
}


@pytest.mark.parametrize("new", [new_queue, new_topic])
def test_headers_and_bodies_arrive_untouched(proxy, new):
    client, destination = proxy.stomp(), new()
    bodies = [b"", b"\0", bytes(range(256)), "é\n\n".encode(), os.urandom(4 << 20)]
    client.subscribe(destination)
    client.send_all(destination, bodies, HEADERS)
    for body, message in zip(bodies, client.messages(len(bodies)), strict=True):
        assert message.body == body
        assert HEADERS.items() <= message.headers.items()
        assert not [name for name in message.headers if name.startswith(("mqproxy", "receipt"))]


def test_text_stays_text_and_bytes_stay_bytes(proxy):
    client, queue = proxy.stomp("activemq"), new_queue()
    client.send_all(queue, ["text", b"bytes", "", b""])
    client.subscribe(queue)
    assert [m.get("content-length") for m in client.messages(4)] == [None, "5", None, "0"]


def test_any_name_works_and_similar_names_stay_apart(proxy):
    client, stem = proxy.stomp(), unique()
    names = ["/rooms/42", "@SITE é", "a,b?c=d", ".a_b", ".a.b", ".A.B", ".>", "::x", "y" * 180]
    destinations = [f"/{kind}/{stem}{name}" for name in names for kind in ("queue", "topic")]
    subscriptions = {client.subscribe(destination): destination for destination in destinations}
    for destination in destinations:
        client.send(destination, destination)
    messages = client.messages(len(destinations))
    assert {m["subscription"]: m.text for m in messages} == subscriptions
    assert [m["destination"] for m in messages] == [m.text for m in messages]


def test_a_backlog_and_what_follows_it_arrive_once_and_in_order(proxy):
    producer, consumer, queue = proxy.stomp(), proxy.stomp(), new_queue()
    for number in numbered(1500):
        producer.send(queue, number, persistent=int(number) % 3 != 0, wait=False)
        if number == "1000":
            consumer.subscribe(queue)
    producer.disconnect()
    assert rest(consumer, queue) == numbered(1500)


def test_consumers_of_a_queue_share_it(proxy):
    queue, consumers = new_queue(), [proxy.stomp() for _ in range(3)]
    for consumer in consumers:
        consumer.subscribe(queue)
    proxy.stomp().send_all(queue, numbered(30))
    got = shares(consumers, 30)
    assert all(got)
    assert sorted(int(body) for share in got for body in share) == list(range(30))


def test_a_topic_reaches_exactly_those_subscribed_at_the_time(proxy):
    early, late, topic = proxy.stomp(), proxy.stomp(), new_topic()
    late.send(topic, "unheard")
    subscription = early.subscribe(topic)
    late.send(topic, "first")
    late.subscribe(topic)
    late.send(topic, "second")
    assert early.texts(2) == ["first", "second"]
    early.unsubscribe(subscription)
    assert rest(late, topic) == ["second"]
    early.subscribe(topic)
    assert rest(early, topic) == []


@pytest.mark.parametrize(
    ("mode", "left"), [("auto", []), ("client", ["3"]), (EACH, ["0", "1", "3"])]
)
def test_what_is_not_acknowledged_comes_again_in_order(proxy, mode, left):
    first, second, queue = proxy.stomp(), proxy.stomp(), new_queue()
    first.send_all(queue, numbered(4))
    first.subscribe(queue, ack=mode)
    messages = first.messages(4)
    assert {m["redelivered"] for m in messages} == {"false"}
    if mode != "auto":
        first.ack(messages[2])
    second.subscribe(queue)
    first.close()
    again = second.messages(len(left))
    assert [(m.text, m["redelivered"]) for m in again] == [(body, "true") for body in left]
    assert rest(second, queue) == []


def test_a_cumulative_ack_covers_only_its_own_subscription(proxy):
    client, kept, done = proxy.stomp(), new_queue(), new_queue()
    for queue in (kept, done):
        client.subscribe(queue, ack="client")
        client.send(queue, "x")
        message = client.message()
    client.ack(message)
    client.disconnect()
    assert [drain(proxy.stomp(), queue) for queue in (kept, done)] == [["x"], []]


@pytest.mark.parametrize(
    ("dialect", "header"), [("rabbitmq", "prefetch-count"), ("activemq", "activemq.prefetchSize")]
)
def test_prefetch_bounds_what_a_consumer_holds(proxy, dialect, header):
    slow, other, queue = proxy.stomp(dialect), proxy.stomp(dialect), new_queue()
    slow.send_all(queue, numbered(6))
    slow.subscribe(queue, {header: 2}, ack=EACH)
    slow.ack(slow.messages(2)[1])
    assert slow.message().text == "2"
    assert drain(other, queue) == ["3", "4", "5"]


def test_unsubscribing_releases_what_was_held_and_the_id_stays_the_same(proxy):
    client, queue = proxy.stomp("activemq"), new_queue()
    subscription = client.subscribe(queue, ack=EACH)
    client.send(queue)
    first = client.message()
    client.unsubscribe(subscription)
    client.subscribe(queue, ack=EACH)
    second = client.message()
    assert (first.get("redelivered"), second["redelivered"]) == (None, "true")
    assert first["message-id"] == second["message-id"]


def test_in_rabbitmqs_dialect_unsubscribing_leaves_held_messages_with_the_client(proxy):
    client, other, queue = proxy.stomp(), proxy.stomp(), new_queue()
    subscription = client.subscribe(queue, ack=EACH)
    client.send_all(queue, numbered(2))
    first, _ = client.messages(2)
    client.unsubscribe(subscription)
    other.subscribe(queue)
    assert rest(other, queue) == []
    client.ack(first)
    client.disconnect()
    assert other.message().text == "1"


def test_receipts_keep_the_order_of_their_frames(proxy):
    client, queue, topic = proxy.stomp(), new_queue(), new_topic()
    frames = [
        ("SEND", {"destination": queue}),
        ("BEGIN", {"transaction": "t"}),
        ("SEND", {"destination": topic}),
        ("SUBSCRIBE", {"destination": new_queue(), "id": "s"}),
        ("SEND", {"destination": queue, "persistent": "false"}),
        ("UNSUBSCRIBE", {"id": "s"}),
        ("ABORT", {"transaction": "t"}),
        ("SEND", {"destination": queue}),
        ("DISCONNECT", {}),
    ]
    client.write(*[client.encode(*frame, receipt=n) for n, frame in enumerate(frames)])
    assert [frame["receipt-id"] for frame in client.until_closed()] == numbered(len(frames))


def test_only_a_commit_makes_a_transactions_sends_happen(proxy):
    client, reader, queue, topic = proxy.stomp(), proxy.stomp(), new_queue(), new_topic()
    reader.subscribe(queue)
    reader.subscribe(topic)
    for name in ("committed", "aborted", "abandoned"):
        client.request("BEGIN", transaction=name)
        for destination in (queue, topic, queue):
            client.send(destination, name, transaction=name, wait=False)
    client.request("ABORT", transaction="aborted")
    assert rest(reader, queue) == []
    client.request("COMMIT", transaction="committed")
    client.disconnect()
    assert reader.texts(3) == ["committed"] * 3
    assert rest(reader, queue) == rest(reader, topic) == []


def test_only_a_commit_makes_a_transactions_acks_count(proxy):
    client, queue = proxy.stomp(), new_queue()
    client.send_all(queue, ["committed", "aborted", "acknowledged later", "abandoned"])
    client.subscribe(queue, ack=EACH)
    messages = client.messages(4)
    for message, end in zip(messages, ["COMMIT", "ABORT", "ABORT", None], strict=True):
        client.request("BEGIN", transaction="t")
        client.ack(message, transaction="t", wait=False)
        if end:
            client.request(end, transaction="t")
    client.ack(messages[2])
    client.disconnect()
    assert drain(proxy.stomp(), queue) == ["aborted", "abandoned"]


@pytest.mark.parametrize(
    ("dialect", "receipts"),
    [
        ("rabbitmq", ["outside", "COMMIT", "sent COMMIT", "outside", "ABORT"]),
        ("activemq", ["sent COMMIT", "outside", "COMMIT", "sent ABORT", "outside", "ABORT"]),
    ],
)
def test_the_dialect_says_when_a_transactions_sends_are_receipted(
    embedded_proxy, dialect, receipts
):
    client, queue = embedded_proxy.stomp(dialect), new_queue()
    for end in ("COMMIT", "ABORT"):
        client.write(
            client.encode("BEGIN", transaction="t"),
            client.encode("SEND", destination=queue, transaction="t", receipt=f"sent {end}"),
            client.encode("SEND", destination=queue, receipt="outside"),
            client.encode(end, transaction="t", receipt=end),
        )
    client.write(client.encode("DISCONNECT", receipt="bye"))
    assert [frame["receipt-id"] for frame in client.until_closed()] == [*receipts, "bye"]


def test_amq_queue_reaches_a_queue_but_never_makes_one(proxy):
    client, queue = proxy.stomp(), new_queue()
    existing = f"/amq/queue/{name_of(queue)}"
    client.send(existing, "dropped")
    assert name_of(queue) in refusal(proxy.stomp(), "subscribe", existing)
    client.send(queue, "made", x_max_length=10)
    assert drain(client, existing) == ["made"]
