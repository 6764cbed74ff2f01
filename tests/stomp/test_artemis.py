"""Artemis's dialect. Each case also runs straight against Artemis, which vouches for it."""

from contextlib import ExitStack

import pytest

from tests.support.proxy import BACKENDS
from tests.support.steps import EACH, now_ms, numbered, refusal, rest, shares
from tests.support.stomp import Client, unique

ANYCAST = {"destination-type": "ANYCAST"}
MULTICAST = {"destination-type": "MULTICAST"}
QUEUE = {"subscription-type": "ANYCAST"}


@pytest.fixture(params=[*BACKENDS, "no proxy"])
def connect(request, brokers, borrow_proxy):
    with ExitStack() as stack:
        if request.param in BACKENDS:
            proxy = stack.enter_context(borrow_proxy(request.param))
            yield lambda **headers: proxy.stomp("artemis", **headers)
        else:
            port = brokers.get("artemis").ports["stomp_prefixed"]
            yield lambda **headers: stack.enter_context(Client(port)).connect(**headers)


@pytest.fixture
def address():
    return unique("a")


def test_a_new_address_is_multicast(connect, address):
    first, second = connect(), connect()
    first.send(address, "unheard")
    first.subscribe(address)
    second.subscribe(address, {"subscription-type": "MULTICAST"})
    first.send(address, "bare")
    first.send(address, "typed", MULTICAST)
    for client in (first, second):
        got = [(m.text, m["destination"]) for m in client.messages(2)]
        assert got == [("bare", address), ("typed", address)]


def test_an_anycast_address_is_a_queue_and_stays_one(connect, address):
    client = connect()
    client.send(address, "typed", ANYCAST)
    client.send(address, "bare")
    client.send(f"/queue/{address}", "prefixed")
    client.subscribe(address)
    assert client.message()["destination"] == address
    assert rest(client, address) == ["bare", "prefixed"]


def test_prefixes_choose_the_routing_type(connect, address):
    client, queue, topic = connect(), f"/queue/{address}", f"/topic/t{address}"
    for destination, kept in [(queue, ["early"]), (topic, [])]:
        client.send(destination, "early")
        client.subscribe(destination)
        assert rest(client, destination) == kept
        client.send(destination)
        assert client.message()["destination"] == destination


def test_a_named_queue_of_an_address_is_shared_and_durable(connect, address):
    shared, other = f"{address}::{unique()}", f"{address}::{unique()}"
    sender, workers = connect(), [connect(), connect()]
    sender.unsubscribe(sender.subscribe(other))
    for worker in workers:
        worker.subscribe(shared)
    sender.send(address, "0")
    sender.send_all(address, numbered(6)[1:])
    first, second = shares(workers, 6)
    assert first and second and sorted(first + second) == numbered(6)
    sender.subscribe(other)
    assert [(m.text, m["destination"]) for m in sender.messages(6)] == [
        (n, address) for n in numbered(6)
    ]
    assert rest(sender, other) == []


def test_a_durable_subscription_lasts_until_unsubscribed_by_name(connect, address):
    durable = {"durable-subscription-name": "mine"}
    assert refusal(connect(), "subscribe", address, durable)
    client = connect(client_id=address)
    client.subscribe(address, durable)
    client.disconnect()
    client = connect(client_id=address)
    client.send(address, "while away")
    subscription = client.subscribe(address, durable)
    assert client.message().text == "while away"
    client.unsubscribe(subscription, durable)
    client.send(address, "after removal")
    client.subscribe(address, durable)
    assert rest(client, address) == []


@pytest.mark.parametrize(("window", "least", "most"), [(0, 1, 1), (40_000, 2, 4), (-1, 8, 8)])
def test_the_window_is_counted_in_bytes(connect, address, window, least, most):
    slow, other = connect(), connect()
    slow.send_all(address, [number * 10_000 for number in numbered(8)], ANYCAST)
    slow.subscribe(address, QUEUE, ack=EACH, consumer_window_size=window)
    slow.messages(least)
    other.subscribe(address, QUEUE)
    assert len(shares([slow, other], 8 - least)[0]) <= most - least


def test_scheduling_headers_delay(connect, address):
    client = connect()
    client.subscribe(address, QUEUE)
    due = now_ms() + 400
    client.send(address, "", ANYCAST | {"AMQ_SCHEDULED_TIME": due})
    client.send(address, "", ANYCAST | {"AMQ_SCHEDULED_DELAY": 400})
    for _ in range(2):
        client.message()
        assert now_ms() >= due


def test_either_group_header_keeps_messages_together(connect, address):
    consumers = [connect(), connect()]
    for consumer in consumers:
        consumer.subscribe(address, QUEUE)
    for header in ("JMSXGroupID", "_AMQ_GROUP_ID") * 2:
        consumers[0].send(address, "x", ANYCAST | {header: "g"})
    assert sorted(shares(consumers, 4)) == [[], ["x"] * 4]


def test_nack_ends_a_messages_stay_and_unsubscribe_releases_the_rest(connect, address):
    client = connect()
    client.send_all(address, numbered(2), ANYCAST)
    subscription = client.subscribe(address, QUEUE, ack=EACH)
    client.nack(client.messages(2)[0])
    client.unsubscribe(subscription)
    client.subscribe(address, QUEUE)
    assert rest(client, address) == ["1"]


def test_messages_carry_artemiss_headers(connect, address):
    client, started = connect(), now_ms()
    client.subscribe(address, QUEUE, ack=EACH)
    client.request("BEGIN", transaction="t")
    client.send(address, "text", ANYCAST, transaction="t", persistent=True, reply_to="back")
    client.request("COMMIT", transaction="t")
    message = client.message()
    expected = {"expires": "0", "priority": "4", "redelivered": "false", "persistent": "true"}
    expected |= {"content-length": "4", "reply-to": "back", "ack": message["message-id"]}
    assert expected.items() <= message.headers.items()
    assert started <= int(message["timestamp"]) <= now_ms()


def test_wildcards_selectors_and_expiry(connect, address):
    client, sender = connect(), connect()
    selector = "convert_string_expressions:n > 9 AND AMQPriority = 4"
    client.subscribe(f"{address}.#", selector=selector)
    sender.send(f"{address}.a", "small", n=9)
    sender.send(f"{address}.a", "expired", n=10, expires=1)
    sender.send(f"{address}.a.b", "wanted", n=10)
    message = client.message()
    assert (message.text, message["destination"]) == ("wanted", f"{address}.a.b")


def test_no_local_skips_ones_own_messages(connect, address):
    client = connect()
    client.subscribe(address, {"no-local": True})
    client.send(address, "own")
    connect().send(address, "another's")
    assert client.message().text == "another's"
