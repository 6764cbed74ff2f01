"""A transaction that is refused leaves nothing behind."""

import pytest

from tests.support.admin import Admin
from tests.support.proxy import tenant
from tests.support.steps import drain, new_queue, numbered, refusal, rest

AN_HOUR = {"x-delay": 3_600_000}
ROOM_FOR_TWO = {"x-max-length": 2, "x-overflow": "reject-publish"}


def begin(client, *sends):
    client.request("BEGIN", transaction="t")
    for send in sends:
        client.send(*send, transaction="t", wait=False)
    return client


def refused_commit(proxy, *sends):
    return refusal(begin(proxy.stomp("activemq"), *sends), "request", "COMMIT", transaction="t")


@pytest.fixture
def start_with_quota(start_proxy):
    def start(url="embedded:"):
        activemq = tenant(dialect="activemq", quotas={"disk_bytes": 1_000_000})
        return start_proxy({"tenants": {"activemq": activemq}}, url, ["stomp", "admin"])

    return start


def count_delayed(proxy):
    return Admin(proxy)("GET", "/api/projects/activemq/delayed")["count"]


def test_no_room_for_a_delayed_message_refuses_the_rest(start_with_quota, backend_url, backend):
    proxy = start_with_quota(backend_url(backend))
    client, delayed = proxy.stomp("activemq"), ("/queue/q", bytes(600_000), AN_HOUR)
    client.send(*delayed)
    assert "delayed messages" in refused_commit(proxy, ("/queue/q", "ordinary"), delayed)
    assert drain(client, "/queue/q") == []


def test_a_refused_commit_sends_no_reply(start_with_quota):
    proxy = start_with_quota()
    caller, worker = proxy.stomp("activemq"), proxy.stomp("activemq")
    caller.subscribe("/temp-queue/r")
    worker.subscribe("/queue/calls")
    caller.send("/queue/calls", "ping", reply_to="/temp-queue/r")
    reply_to = worker.message()["reply-to"]
    too_large = ("/queue/q", bytes(1_000_000), AN_HOUR)
    assert "delayed messages" in refused_commit(proxy, (reply_to, "refused"), too_large)
    worker.send(reply_to, "pong")
    assert caller.message().text == "pong"


def test_the_backends_refusal_takes_back_the_delayed_messages(start_with_quota):
    proxy = start_with_quota()
    proxy.stomp("activemq").send("/queue/q", "another's", AN_HOUR)
    delayed = ("/queue/q", "later", AN_HOUR)
    assert "quota" in refused_commit(proxy, delayed, ("/queue/q", bytes(2_000_000)), delayed)
    assert count_delayed(proxy) == 1


def test_a_queue_with_room_for_only_some_refuses_all(proxy, backend):
    client, plain, bounded = proxy.stomp(), new_queue(), new_queue()
    client.subscribe(bounded, ROOM_FOR_TWO | {"ack": "client", "prefetch-count": 1})
    client.send(bounded, "held", ROOM_FOR_TWO)
    client.message()
    sends = [send for n in numbered(3) for send in ((plain, n), (bounded, n, ROOM_FOR_TWO))]
    assert "full" in refusal(begin(proxy.stomp(), *sends), "request", "COMMIT", transaction="t")
    if backend != "rabbitmq":  # which enforces the limit itself, message by message
        assert drain(proxy.stomp(), plain) == []
        proxy.stomp().send_all(bounded, numbered(2), ROOM_FOR_TWO)


def test_commits_side_by_side_do_not_overfill_a_queue(embedded_proxy):
    queue = new_queue()
    clients = [begin(embedded_proxy.stomp(), (queue, n, ROOM_FOR_TWO)) for n in numbered(5)]
    for client in clients:
        client.write(client.encode("COMMIT", transaction="t", receipt="commit"))
    assert sorted(each.read().command for each in clients) == ["ERROR"] * 3 + ["RECEIPT"] * 2


@pytest.mark.parametrize("headers", [AN_HOUR, ROOM_FOR_TWO], ids=["delayed", "bounded"])
def test_later_sends_do_not_overtake_a_commit_that_waits_for_room(proxy, headers):
    client, queue = proxy.stomp(), new_queue()
    others = [new_queue() for _ in range(3)]
    client.subscribe(queue)
    frames = []
    for n, other in enumerate(others):
        frames += [
            client.encode("BEGIN", transaction="t"),
            client.encode("SEND", body=b"%d" % (2 * n), destination=queue, transaction="t"),
            client.encode("SEND", headers, destination=other, transaction="t"),
            client.encode("COMMIT", transaction="t"),
            client.encode("SEND", body=b"%d" % (2 * n + 1), destination=queue),
        ]
    client.write(*frames)
    assert rest(client, queue) == numbered(6)
