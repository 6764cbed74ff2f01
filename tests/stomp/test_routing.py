"""Exchanges, wildcards, composite destinations and virtual topics."""

import pytest

from tests.support.proxy import shared_tenant
from tests.support.steps import (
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


def bind(exchange, destination, **more):
    return {"exchange": exchange, "destination": destination} | more


ROUTED = shared_tenant(
    "routed",
    queues={"left": {}, "right": {}},
    exchanges={
        "direct": {"type": "direct", "alternate_exchange": "spare"},
        "spare": {"type": "fanout", "internal": True},
        "topic": {"type": "topic"},
        "fanout": {"type": "fanout"},
        "headers": {"type": "headers"},
    },
    bindings=[
        bind("direct", "left", key="l"),
        bind("spare", "right"),
        bind("topic", "left", key="eu.*"),
        bind("topic", "left", key="*.paid"),
        bind("topic", "right", key="#.paid"),
        bind("topic", "fanout", key="all", to_exchange=True),
        bind("fanout", "topic", to_exchange=True),
        bind("fanout", "left"),
        bind("fanout", "right"),
        bind("headers", "left", arguments={"x-match": "all", "a": "1", "b": "2"}),
        bind("headers", "right", arguments={"x-match": "any", "a": "1", "b": "2"}),
    ],
)
ROUTES = [
    ("direct/l", {}, "left"),
    ("direct/unbound", {}, "right"),
    ("topic/eu.new", {}, "left"),
    ("topic/eu.paid", {}, "left right"),
    ("topic/us.ca.paid", {}, "right"),
    ("topic/us.new", {}, ""),
    ("topic/all", {}, "left right"),
    ("fanout", {}, "left right"),
    ("headers/both", {"a": 1, "b": 2}, "left right"),
    ("headers/one", {"a": 1, "b": 3}, "right"),
    ("headers/neither", {"c": 1}, ""),
]


def test_configured_exchanges_route_one_copy_to_each_matching_queue(proxy):
    client = proxy.stomp(ROUTED)
    for route, headers, _ in ROUTES:
        client.send(f"/exchange/{route}", route, headers)
    for queue in ("left", "right"):
        expected = [route for route, _, queues in ROUTES if queue in queues]
        assert drain(client, f"/amq/queue/{queue}") == expected
    assert "spare" in refusal(client, "send", "/exchange/spare/internal")


def test_a_subscription_to_an_exchange_binds_a_queue_of_its_own(proxy):
    first, second = proxy.stomp(), proxy.stomp()
    destination = f"/exchange/amq.direct/{unique()}"
    first.send(destination, "too early")
    first.subscribe(destination)
    second.subscribe(destination)
    first.send(destination + "x", "another key")
    first.send(destination, "hello")
    for message in (first.message(), second.message()):
        assert (message.text, message["destination"]) == ("hello", destination)
    for request in ("send", "subscribe"):
        assert "absent" in refusal(proxy.stomp(), request, "/exchange/absent/key")


def test_topics_are_the_amq_topic_exchange(proxy):
    client, topic = proxy.stomp(), new_topic()
    client.subscribe(topic)
    client.send(f"/exchange/amq.topic/{name_of(topic)}")
    assert client.message()["destination"] == topic


KEYS = ["", ".a", ".a.b", ".b.z", ".z"]


@pytest.mark.parametrize(
    ("dialect", "patterns"),
    [
        ("rabbitmq", {".*": ".a .z", ".#": " .a .a.b .b.z .z", ".#.z": ".b.z .z", ".>": None}),
        ("activemq", {".*.b": ".a.b", ".>": " .a .a.b .b.z .z", ".a.>": ".a .a.b", ".#": None}),
    ],
)
def test_each_dialect_has_its_own_wildcards(proxy, dialect, patterns):
    client, topic = proxy.stomp(dialect), new_topic()
    expected = {pattern: keys.split(" ") for pattern, keys in patterns.items() if keys}
    for pattern in patterns:
        client.subscribe(topic + pattern, id=pattern)
    for key in KEYS:
        client.send(topic + key, key)
    got = {}
    for message in client.messages(sum(map(len, expected.values()))):
        assert message["destination"] == topic + message.text
        got.setdefault(message["subscription"], []).append(message.text)
    assert got == expected
    client.subscribe(end := new_topic())
    assert rest(client, end) == []


def test_a_composite_destination_sends_to_each_part_and_reads_from_each(proxy):
    client, first, second, topic = proxy.stomp("activemq"), new_queue(), new_queue(), new_topic()
    client.subscribe(f"{first},{topic}", id="both", ack="client-individual")
    composite = f"{first},{second},{topic}"
    client.send(composite, "copy")
    copies = client.messages(2)
    assert {(m["subscription"], m["destination"]) for m in copies} == {
        ("both", first),
        ("both", topic),
    }
    assert {m["original-destination"] for m in copies} == {composite}
    for copy in copies:
        client.ack(copy)
    assert drain(client, f"{second}?consumer.prefetchSize=5") == ["copy"]


def test_a_queue_wildcard_reads_queues_old_and_new(proxy):
    client, stem = proxy.stomp("activemq"), new_queue()
    client.send(f"{stem}.old")
    client.send(f"{stem}.too.deep", "kept")
    client.subscribe(f"{stem}.*")
    client.send(f"{stem}.new")
    assert {m["destination"] for m in client.messages(2)} == {f"{stem}.old", f"{stem}.new"}
    assert drain(client, f"{stem}.too.deep") == ["kept"]


def test_a_virtual_topic_gives_each_group_a_queue(proxy):
    name = f"VirtualTopic.{unique()}"
    topic, billing, audit = f"/topic/{name}", *(f"/queue/Consumer.{g}.{name}" for g in "BA")
    listener, *workers = [proxy.stomp("activemq") for _ in range(3)]
    listener.unsubscribe(listener.subscribe(audit))
    listener.subscribe(topic)
    for worker in workers:
        worker.subscribe(billing)
    listener.send_all(topic, numbered(6))
    assert listener.texts(6) == numbered(6)
    first, second = shares(workers, 6)
    assert first and second and sorted(first + second) == numbered(6)
    listener.subscribe(audit)
    kept = [(m.text, m["destination"], m["original-destination"]) for m in listener.messages(6)]
    assert kept == [(number, audit, topic) for number in numbered(6)]


def test_clients_of_different_dialects_meet_on_the_same_names(start_proxy):
    dialects = ["rabbitmq", "activemq", "artemis"]
    proxy = start_proxy(users={name: {"password": "guest", "dialect": name} for name in dialects})
    for caller, worker in zip(dialects, dialects[1:] + dialects[:1], strict=True):
        caller, worker = proxy.stomp(login=caller), proxy.stomp(login=worker)
        worker.subscribe(queue := new_queue())
        caller.subscribe("/temp-queue/r")
        caller.send(queue, reply_to="/temp-queue/r")
        worker.send(worker.message()["reply-to"], "answer")
        assert caller.message().text == "answer"
