"""Queue arguments, NACK, redelivery and dead letters."""

import itertools
import time

import pytest

from tests.support.proxy import shared_tenant, wait_until
from tests.support.steps import EACH, drain, name_of, new_queue, now_ms, numbered, refusal, rest
from tests.support.stomp import Refused, unique

CAREFUL = shared_tenant(
    "careful", dead_letter_queue="caught", redelivery={"limit": 2, "delay_ms": 300, "multiplier": 3}
)


def dead_letters_to(queue):
    return {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": name_of(queue)}


def death(message):
    return message.text, message["x-first-death-reason"], message["x-first-death-queue"]


def exists(proxy, queue):
    """Asks without using the queue, which would keep it alive."""
    try:
        proxy.stomp().send(queue, x_max_priority=1, persistent=False)
    except Refused:
        return True
    return False


def test_nack_requeues_and_counts_the_deliveries(proxy):
    client, queue = proxy.stomp(), new_queue()
    client.send_all(queue, ["stubborn", "next"])
    client.subscribe(queue, ack=EACH, prefetch_count=1)
    seen = []
    for _ in range(25):  # past the 20 deliveries after which a quorum queue gives up
        message = client.message()
        seen.append((message.text, message["redelivered"], message.get("delivery-count")))
        client.nack(message)
    assert seen[:2] == [("stubborn", "false", None), ("stubborn", "true", "2")]
    assert seen[-1] == ("stubborn", "true", "25")
    client.nack(client.message(), requeue=False)
    assert client.message().text == "next"


def test_nack_in_client_mode_is_cumulative_in_rabbitmqs_dialect(proxy):
    client, queue = proxy.stomp(version="1.1"), new_queue()
    client.send_all(queue, numbered(3))
    client.subscribe(queue, ack="client")
    client.nack(client.messages(3)[1])
    assert rest(client, queue) == ["0", "1"]


def test_nack_in_activemqs_dialect_sends_one_message_to_its_dlq(proxy):
    client, queue = proxy.stomp("activemq"), new_queue()
    client.send_all(queue, ["in hand", "refused"], persistent=True, origin=queue)
    client.subscribe(queue, ack="client")
    client.nack(client.messages(2)[1])
    client.disconnect()
    reader = proxy.stomp("activemq")
    reader.subscribe("/queue/ActiveMQ.DLQ", selector=f"origin = '{queue}'")
    dead = reader.message()
    assert (dead.text, dead["original-destination"]) == ("refused", queue)
    assert drain(reader, queue) == ["in hand"]


def test_dead_letters_say_where_and_why_they_died(proxy):
    client, queue, graveyard = proxy.stomp(), new_queue(), new_queue()
    arguments = dead_letters_to(graveyard) | {"x-max-length": 2}
    client.subscribe(graveyard)
    client.send(queue, "stale", arguments, expiration=100, kept="yes")
    stale = client.message()
    assert death(stale) == ("stale", "expired", name_of(queue))
    assert stale["kept"] == "yes"
    client.send_all(queue, numbered(3), arguments)
    assert death(client.message()) == ("0", "maxlen", name_of(queue))
    client.subscribe(queue, arguments, ack=EACH)
    client.nack(client.messages(2)[1], requeue=False)
    assert death(client.message()) == ("2", "rejected", name_of(queue))


def test_a_queues_ttl_and_dead_lettering_make_a_delay(proxy):
    client, waiting, work = proxy.stomp(), new_queue(), new_queue()
    client.subscribe(work)
    client.send(waiting, "warm-up", arguments := dead_letters_to(work) | {"x-message-ttl": 400})
    assert client.message().text == "warm-up"
    started = time.monotonic()
    client.send_all(waiting, numbered(3), arguments)
    assert client.texts(3) == numbered(3)
    assert time.monotonic() - started >= 0.39


def test_a_length_in_bytes_drops_the_oldest(proxy):
    client, queue, graveyard = proxy.stomp(), new_queue(), new_queue()
    arguments = dead_letters_to(graveyard) | {"x-max-length-bytes": 25}
    client.subscribe(graveyard)
    client.send_all(queue, [letter * 10 for letter in "abc"], arguments)
    assert client.message().text == "a" * 10
    client.subscribe(queue, arguments)
    assert client.texts(2) == ["b" * 10, "c" * 10]


def test_a_full_queue_that_rejects_gives_no_receipt(proxy):
    client, queue = proxy.stomp(), new_queue()
    arguments = {"x-max-length": 2, "x-overflow": "reject-publish"}
    client.send_all(queue, numbered(2), arguments)
    assert refusal(client, "send", queue, "one too many", arguments)
    reader = proxy.stomp()
    reader.subscribe(queue, arguments)
    assert reader.texts(2) == numbered(2)
    assert rest(reader, queue, arguments) == []


@pytest.mark.parametrize(("arguments", "order"), [({"x-max-priority": 5}, "59310"), ({}, "15093")])
def test_priority_reorders_only_a_priority_queue(proxy, arguments, order):
    client, queue = proxy.stomp(), new_queue()
    for priority in "15093":
        client.send(queue, priority, arguments, priority=priority)
    client.subscribe(queue, arguments)
    assert "".join(client.texts(5)) == order


def test_a_conflicting_argument_is_refused_by_name(proxy):
    client, queue = proxy.stomp(), new_queue()
    client.send(queue, "kept", x_max_length=5)
    for request in ("send", "subscribe"):
        assert "x-max-length" in refusal(proxy.stomp(), request, queue, x_max_length=6)
    assert drain(client, queue, {"x-max-length": 5}) == ["kept"]


def test_an_auto_delete_queue_goes_with_its_last_subscriber(proxy):
    first, last, queue, flags = proxy.stomp(), proxy.stomp(), new_queue(), {"auto-delete": True}
    first.send(queue, "held", flags)
    first.subscribe(queue, flags, ack=EACH)
    first.message()
    last.subscribe(queue, flags, ack=EACH)
    first.disconnect()
    assert last.message().text == "held"
    last.disconnect()
    assert drain(proxy.stomp(), queue, flags) == []


def test_an_unused_queue_expires_and_a_used_one_does_not(proxy):
    client, unused, used, arguments = proxy.stomp(), new_queue(), new_queue(), {"x-expires": 1000}
    client.subscribe(used, arguments)
    client.send(unused, "forgotten", arguments)
    # Other arguments are refused for as long as the old queue is there.
    wait_until(lambda: not exists(proxy, unused))
    assert drain(proxy.stomp(), f"/amq/queue/{name_of(unused)}") == [""]
    assert rest(client, f"/amq/queue/{name_of(used)}") == []


@pytest.mark.parametrize(
    ("dialect", "header", "base"),
    [("rabbitmq", "expiration", int), ("activemq", "expires", now_ms)],
)
def test_an_expired_message_is_not_delivered(proxy, dialect, header, base):
    client, queue = proxy.stomp(dialect), new_queue()
    client.send(queue, "fresh", {header: (lasting := str(base() + 600_000))})
    client.send(queue, "stale", {header: base() + 50})
    time.sleep(0.1)
    client.subscribe(queue)
    assert client.message()[header] == lasting
    assert rest(client, queue) == []


def test_no_time_to_live_still_allows_for_the_trip_to_a_waiting_consumer(embedded_proxy):
    client, queue = embedded_proxy.stomp("activemq"), new_queue()
    client.subscribe(queue)
    before = now_ms()
    client.send(queue, "now or never", expiration=0)
    assert before + 250 <= int(client.message()["expires"]) <= now_ms() + 250


def test_redelivery_backs_off_without_holding_others_up_and_then_gives_up(proxy):
    client, queue = proxy.stomp(CAREFUL), new_queue()
    client.subscribe("/queue/caught")
    client.send_all(queue, ["poison", "healthy"])
    client.subscribe(queue, ack=EACH, prefetch_count=1)
    order, times = [], []
    for _ in range(4):
        message = client.message()
        order.append(message.text)
        if message.text == "poison":
            times.append(time.monotonic())
            client.nack(message)
        else:
            client.ack(message)
    assert order[0] == order[-1] == "poison"
    first, second = (later - earlier for earlier, later in itertools.pairwise(times))
    assert first >= 0.29 and second >= 0.89
    assert death(client.message()) == ("poison", "delivery_limit", name_of(queue))


def test_a_tenants_catch_all_gets_whatever_has_nowhere_else_to_go(proxy):
    client, short, plain = proxy.stomp(CAREFUL), new_queue(), new_queue()
    client.subscribe("/queue/caught")
    for delay in (0, 1):
        client.send(f"/topic/{unique()}", "unheard, which is no failure", x_delay=delay)
    client.send(f"/exchange/amq.direct/{unique()}", "unroutable")
    client.send(f"/amq/queue/{unique()}", "unroutable")
    client.send_all(short, ["maxlen", "stays"], x_max_length=1)
    client.send(plain, "expired", expiration=1)
    client.send(plain, "rejected")
    time.sleep(0.01)
    worker = proxy.stomp(CAREFUL)
    worker.subscribe(plain, ack=EACH)
    worker.nack(worker.message(), requeue=False)
    reasons = ["expired", "maxlen", "rejected", "unroutable", "unroutable"]
    caught = sorted((m.text, m["x-first-death-reason"]) for m in client.messages(5))
    assert caught == [(reason, reason) for reason in reasons]
    assert rest(client, "/queue/caught") == []
