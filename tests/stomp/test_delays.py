"""Delayed and repeated delivery."""

import time

import pytest

from tests.support.steps import new_queue, new_topic, now_ms, rest

SPELLINGS = {
    "x-delay": lambda delay: delay,
    "AMQ_SCHEDULED_DELAY": lambda delay: delay,
    "AMQ_SCHEDULED_TIME": lambda delay: now_ms() + delay,
    "_AMQ_SCHED_DELIVERY": lambda delay: now_ms() + delay,
}


@pytest.mark.parametrize("new", [new_queue, new_topic])
def test_a_delayed_message_comes_when_due_and_holds_up_no_other(proxy, new):
    client, destination = proxy.stomp(), new()
    client.subscribe(destination)
    client.send(destination, "in an hour", x_delay=3_600_000)
    for header, value in SPELLINGS.items():
        client.send(destination, header, {"due": now_ms() + 500, header: value(500)})
    arrived = set()
    while arrived != set(SPELLINGS):
        message = client.message()
        assert now_ms() >= int(message["due"])
        arrived.add(message.text)
    assert rest(client, destination) == []


def test_a_repeated_message_comes_once_more_for_each_repeat(proxy):
    client, queue = proxy.stomp("activemq"), new_queue()
    client.subscribe(queue)
    started = now_ms()
    client.send(queue, "tick", scheduled(DELAY=100, PERIOD=200, REPEAT=2))
    ticks = client.messages(3)
    assert now_ms() - started >= 500
    assert len({tick["message-id"] for tick in ticks}) == 3
    assert rest(client, queue, scheduled(DELAY=300)) == []


def test_a_delay_in_a_transaction_needs_the_commit(embedded_proxy):
    client, queue = embedded_proxy.stomp("activemq"), new_queue()
    client.subscribe(queue)
    for end in ("ABORT", "COMMIT"):
        client.request("BEGIN", transaction="t")
        client.send(queue, end, x_delay=50, transaction="t")
        client.request(end, transaction="t")
    assert client.message().text == "COMMIT"


def test_cron_delivers_at_each_of_its_times(embedded_proxy):
    client, topic = embedded_proxy.stomp("activemq"), new_topic()
    client.subscribe(topic)
    first = (time.time() // 2 + 1) * 2
    client.send(topic, "tick", scheduled(CRON="*/2 * * * * *"))  # with a field for seconds
    for due in (first, first + 2):
        assert client.message().text == "tick"
        assert time.time() >= due


def scheduled(**parts):
    return {f"AMQ_SCHEDULED_{name}": value for name, value in parts.items()}
