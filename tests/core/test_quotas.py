"""A tenant's quotas, and the slowing of failed logins."""

import time

import pytest

from proxy.core.passwords import hash_password
from tests.support.admin import Admin
from tests.support.proxy import tenant, wait_until
from tests.support.stomp import Refused


def admitted(proxy):
    try:
        return proxy.stomp()
    except Refused:
        return None


def test_connections(start_proxy):
    proxy = start_proxy(quotas={"connections": 2})
    first, _ = proxy.stomp(), proxy.stomp()
    with pytest.raises(Refused, match="quota of 2 connections"):
        proxy.stomp()
    first.disconnect()
    wait_until(lambda: admitted(proxy))


def test_subscriptions_count_across_connections(start_proxy):
    proxy = start_proxy(quotas={"subscriptions": 2})
    client = proxy.stomp()
    first = client.subscribe("/queue/a")
    client.subscribe("/topic/b")
    with pytest.raises(Refused, match="quota of 2 subscriptions"):
        proxy.stomp().subscribe("/topic/c")
    client.unsubscribe(first)
    proxy.stomp().subscribe("/topic/c")


def test_destinations_hold_even_when_asked_for_together(start_proxy):
    proxy = start_proxy(quotas={"destinations": 2})
    greedy = proxy.stomp()
    greedy.write(*(greedy.encode("SEND", destination=f"/queue/{n}", receipt=n) for n in range(5)))
    *receipts, error = greedy.until_closed()
    assert [each["receipt-id"] for each in receipts] == ["0", "1"]
    assert "quota of 2 destinations" in error.reason
    proxy.stomp().send("/queue/1", "those that exist still work")


def test_bindings_have_a_limit_that_only_new_ones_meet(start_proxy):
    proxy = start_proxy({"limits": {"bindings": 2}})
    client, named = proxy.stomp(), {"x-queue-name": "q", "auto-delete": False}
    for key in ("a", "b", "a"):
        client.subscribe(f"/exchange/amq.direct/{key}", named)
    with pytest.raises(Refused, match="2 bindings"):
        proxy.stomp().subscribe("/exchange/amq.direct/c", named)
    client.send("/exchange/amq.direct/b", "still routed")
    assert client.texts(1) == ["still routed"]


def test_the_message_rate_slows_the_sender_and_drops_nothing(start_proxy):
    proxy = start_proxy(quotas={"messages_per_second": 200})
    client, bodies = proxy.stomp(), [str(number) for number in range(220)]
    started = time.monotonic()
    client.send_all("/queue/q", bodies)
    assert time.monotonic() - started >= 0.95  # 20 go at once
    client.subscribe("/queue/q")
    assert client.texts(len(bodies)) == bodies


def test_repeats_count_towards_the_message_rate(start_proxy):
    client = start_proxy(quotas={"messages_per_second": 50}).stomp()
    client.subscribe("/queue/q")
    started = time.monotonic()
    client.send("/queue/q", "again", {"AMQ_SCHEDULED_REPEAT": 54})
    client.messages(55)
    assert time.monotonic() - started >= 0.95


def test_a_full_disk_quota_refuses_sends_until_consumers_make_room(start_proxy):
    proxy = start_proxy(quotas={"disk_bytes": 2_000_000})
    client, stored = proxy.stomp(), 0

    def fill():
        nonlocal stored
        for stored in range(100):  # noqa: B007
            client.send("/queue/q", bytes(100_000))

    with pytest.raises(Refused, match="quota"):
        fill()
    reader = proxy.stomp()
    reader.subscribe("/queue/q")
    assert 10 <= len(reader.messages(stored)) <= 25

    def accepted():
        try:
            return proxy.stomp().send("/queue/q", bytes(100_000)) is None
        except Refused:
            return False

    wait_until(accepted)


def test_repeated_failed_logins_are_slowed(start_proxy):
    proxy = start_proxy()
    started = time.monotonic()
    for _ in range(6):
        with pytest.raises(Refused, match="login refused"):
            proxy.stomp(passcode="wrong")
    assert time.monotonic() - started >= 0.25 + 0.5 + 1
    proxy.stomp()


def test_a_login_to_another_tenant_does_not_end_the_slowing(start_proxy):
    proxy = start_proxy({"tenants": {"main": tenant(), "other": tenant()}})
    started = time.monotonic()
    for _ in range(5):
        with pytest.raises(Refused, match="login refused"):
            proxy.stomp(passcode="wrong")
        proxy.stomp("other")
    assert time.monotonic() - started >= 0.25 + 0.5


def test_guesses_made_side_by_side_are_slowed_too(start_proxy):
    proxy = start_proxy(users={"guest": {"password_hash": hash_password("right")}})
    clients, started = [proxy.dial() for _ in range(12)], time.monotonic()
    for client in clients:
        client.write(client.encode("CONNECT", login="guest", passcode="wrong"))
    assert all("login refused" in client.error().reason for client in clients)
    assert time.monotonic() - started > 2


def test_delayed_messages_count_towards_the_disk_quota_until_they_leave(start_proxy):
    proxy = start_proxy(listeners=["stomp", "admin"], quotas={"disk_bytes": 1_050_000})
    admin, path = Admin(proxy), "/api/projects/main/delayed"

    def delay(ms):
        proxy.stomp().send("/queue/q", bytes(100_000), x_delay=ms)

    for _ in range(10):
        delay(3_600_000)
    proxy.restart()
    with pytest.raises(Refused, match="quota of 1050000 bytes"):
        delay(3_600_000)
    admin("DELETE", f"{path}/{admin('GET', path)['first'][0]['id']}")
    reader = proxy.stomp()
    reader.subscribe("/queue/q")
    for _ in range(3):
        delay(1)
        reader.message()
        wait_until(lambda: admin("GET", path)["count"] == 9)
