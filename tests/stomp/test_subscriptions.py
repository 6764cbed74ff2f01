"""Durable, shared and exclusive subscriptions, groups, browsing and selectors."""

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

DURABLE = {
    "rabbitmq": {"durable": True, "auto-delete": False},
    "activemq": {"activemq.subscriptionName": "mine"},
}


@pytest.mark.parametrize("dialect", DURABLE)
def test_a_durable_subscription_collects_until_it_is_removed(proxy, dialect):
    topic, headers, client_id = new_topic(), DURABLE[dialect], unique()
    client = proxy.stomp(dialect, client_id=client_id)
    client.subscribe(topic, headers, id="d", ack=EACH)
    client.send(topic, "unacknowledged")
    client.message()
    client.disconnect()
    proxy.stomp(dialect).send(topic, "while away")

    client = proxy.stomp(dialect, client_id=client_id)
    client.subscribe(topic, headers, id="d")
    kept = [(m.text, m["destination"]) for m in client.messages(2)]
    assert kept == [("unacknowledged", topic), ("while away", topic)]
    if dialect == "activemq":
        client.unsubscribe("d")
    client.unsubscribe("d", headers)
    client.send(topic, "after removal")
    client.subscribe(topic, headers, id="d")
    assert rest(client, topic) == []


def test_a_durable_subscription_keeps_only_what_its_selector_wants(proxy):
    client, topic = proxy.stomp("activemq", client_id=unique()), new_topic()
    headers = DURABLE["activemq"] | {"selector": "n > 1"}
    client.unsubscribe(client.subscribe(topic, headers))
    for number in numbered(4):
        client.send(topic, number, n=number)
    client.subscribe(topic, headers)
    assert rest(client, topic, n=9) == ["2", "3"]


def test_a_client_id_is_held_by_one_connection_at_a_time(embedded_proxy):
    client_id = unique()
    holder, rival = embedded_proxy.stomp("activemq", client_id=client_id), embedded_proxy.dial()
    login = {"host": "activemq", "login": "guest", "passcode": "guest", "client-id": client_id}
    assert client_id in refusal(rival, "connect", login)
    holder.disconnect()
    embedded_proxy.stomp("activemq", client_id=client_id)


def test_subscribers_that_name_one_queue_share_a_topic(proxy):
    topic, name, workers = new_topic(), unique(), [proxy.stomp(), proxy.stomp()]
    for worker in workers:
        worker.subscribe(topic, x_queue_name=name)
    workers[0].send_all(topic, numbered(6))
    first, second = shares(workers, 6)
    assert first and second and sorted(first + second) == numbered(6)


def test_an_exclusive_queue_locks_others_out_and_goes_with_its_connection(proxy):
    owner, queue = proxy.stomp(), new_queue()
    owner.subscribe(queue, exclusive=True, ack=EACH)
    assert "another connection" in refusal(proxy.stomp(), "subscribe", queue, exclusive=True)
    proxy.stomp().send(f"/amq/queue/{name_of(queue)}", "private")
    assert owner.message().text == "private"
    owner.disconnect()
    assert drain(proxy.stomp(), queue) == []


@pytest.mark.parametrize(
    "favoured",
    [{"activemq.exclusive": True}, {"activemq.priority": 5}],
    ids=["exclusive", "priority"],
)
def test_others_stand_by_while_a_favoured_consumer_is_there(proxy, favoured):
    standby, active, queue = proxy.stomp("activemq"), proxy.stomp("activemq"), new_queue()
    standby.subscribe(queue)
    active.subscribe(queue, favoured, ack=EACH)
    active.send_all(queue, numbered(4))
    active.ack(active.messages(4)[0])
    active.close()
    assert standby.texts(3) == ["1", "2", "3"]


def test_a_closed_group_is_dealt_afresh(embedded_proxy):
    queue, (first, second) = new_queue(), [embedded_proxy.stomp("activemq") for _ in range(2)]
    group = {"JMSXGroupID": "g"}
    first.subscribe(queue)
    first.send(queue, "opens", group)
    assert first.message().text == "opens"
    second.subscribe(queue, {"activemq.priority": 9})
    first.send(queue, "closes", group | {"JMSXGroupSeq": -1})
    first.send(queue, "reopens", group)
    assert (first.message().text, second.message().text) == ("closes", "reopens")


def test_a_group_stays_with_one_consumer_until_that_one_leaves(proxy):
    queue, consumers = new_queue(), [proxy.stomp("activemq") for _ in range(2)]
    for consumer in consumers:
        consumer.subscribe(queue)
    for group in "aabbabba":
        consumers[0].send(queue, group, JMSXGroupID=group)
    assert sorted(shares(consumers, 8)) == [["a"] * 4, ["b"] * 4]
    consumers[0].disconnect()
    for group in "ab":
        consumers[1].send(queue, group, JMSXGroupID=group)
    assert consumers[1].texts(2) == ["a", "b"]


def test_browsing_shows_a_queue_and_takes_nothing(proxy):
    client, queue = proxy.stomp("activemq"), new_queue()

    def browse(**headers):
        subscription = client.subscribe(queue, browser=True, **headers)
        bodies = []
        while (message := client.message()).get("browser") != "end":
            bodies.append(message.text)
        client.unsubscribe(subscription)
        return bodies

    assert browse() == []
    client.send_all(queue, numbered(1200))
    client.send(queue, "marked", mark=1)
    assert browse() == [*numbered(1200), "marked"]
    assert browse(selector="mark = 1") == ["marked"]
    client.subscribe(queue)
    assert not any("redelivered" in message for message in client.messages(1201))


def test_a_selector_reaches_past_what_it_leaves_for_others(proxy):
    client, queue = proxy.stomp("activemq"), new_queue()
    client.send_all(queue, numbered(1200), size=9)
    client.send(queue, "large", size=10, priority=6)
    client.subscribe(queue, selector="size > 9 AND JMSPriority > 4", ack=EACH)
    assert client.message().text == "large"
    assert drain(proxy.stomp("activemq"), queue) == numbered(1200)


def test_a_selector_filters_a_topic_and_no_local_skips_ones_own(proxy):
    picky, other, topic = proxy.stomp("activemq"), proxy.stomp("activemq"), new_topic()
    picky.subscribe(topic, {"activemq.noLocal": True}, selector="colour IN ('red', 'green')")
    picky.send(topic, "own", colour="red")
    other.send(topic, "colourless")
    other.send(topic, "blue", colour="blue")
    other.send(topic, "green", colour="green")
    assert picky.message().text == "green"
