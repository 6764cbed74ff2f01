"""Logins, permissions, tenants and TLS."""

import ssl

import pytest
import trustme

from proxy.core.access import subscription_queue
from proxy.core.passwords import hash_password
from tests.support.proxy import Proxy, tenant
from tests.support.steps import drain, name_of, new_queue, new_topic, refusal, rest
from tests.support.stomp import Refused

AWKWARD = r"a:b\c"
USERS = {
    "guest": {"password": "guest"},
    "awkward": {"password": AWKWARD},
    "legacy": {"password": "guest", "dialect": "activemq"},
    "machine": {"write": ["/queue/out.*"]},
    "clerk": {
        "password": "guest",
        "read": ["/queue/in.*", "/topic/news.*"],
        "write": ["/queue/out.*", "/topic/news.*"],
    },
    "worker": {"password": "guest", "read": ["/queue/jobs"]},
}


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture(scope="module")
def guarded(tmp_path_factory, authority):
    folder = tmp_path_factory.mktemp("guarded")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    server = authority.issue_cert("localhost")
    server.private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    tls = {"cert_file": "server.pem", "client_ca_file": "ca.pem"}
    users = USERS | {"hashed": {"password_hash": hash_password("s3cret-word")}}
    config = {
        "backends": {"main": {"url": "embedded:"}},
        "tenants": {
            "main": tenant(users=users, aliases=["main.example"]),
            "open": tenant(users={"owner": {"password": "owner"}}, anonymous=True),
        },
    }
    listeners = [
        "stomp",
        {"protocol": "stomp", "name": "other", "tenant": "open", "dialect": "activemq"},
        {"protocol": "stomp", "name": "tls", "tls": tls},
        {"protocol": "stomp", "name": "mutual", "tls": tls | {"require_client_cert": True}},
    ]
    with Proxy(config, folder, listeners) as proxy:
        yield proxy


@pytest.mark.parametrize(
    ("host", "login", "passcode"),
    [
        (None, "hashed", "s3cret-word"),
        (None, "awkward", AWKWARD),
        (None, "awkward", r"a\cb\\c"),
        ("open", None, None),
        ("open", "anybody", "anything"),
    ],
)
def test_a_good_login_is_accepted(guarded, host, login, passcode):
    guarded.stomp(host, login=login, passcode=passcode).send(new_queue())


def test_every_bad_login_gets_the_same_answer_and_no_secret_is_logged(guarded):
    reasons = set()
    for host, login, passcode in [
        (None, "guest", "wrong-word"),
        (None, "hashed", "wrong-word"),
        (None, "stranger", "wrong-word"),
        (None, "guest", None),
        (None, "machine", ""),
        (None, "owner", "owner"),
        ("open", "owner", "wrong-word"),
    ]:
        client = guarded.dial()
        client.write(
            client.encode("CONNECT", host=host, login=login, passcode=passcode),
            client.encode("SEND", destination="/queue/smuggled"),
        )
        reasons.add(client.error().reason.replace(login, ""))
    assert len(reasons) == 1
    assert drain(guarded.stomp(), "/queue/smuggled") == []
    assert "-word" not in guarded.log


def test_a_password_in_a_malformed_header_is_not_logged(guarded):
    client = guarded.dial()
    client.write(b"CONNECT\nlogin:guest\npasscode=mistyped-secret\n\n\0")
    assert "no colon" in client.error().reason
    assert "mistyped-secret" not in guarded.log


def test_host_chooses_the_tenant_by_name_or_alias_before_the_listener_does(guarded):
    queue = new_queue()
    for host in ("main", "main.example", "unknown"):
        guarded.stomp(host, listener="other").send(queue, host)
    assert drain(guarded.stomp(), queue) == ["main", "main.example"]
    assert drain(guarded.stomp("open"), queue) == ["unknown"]


@pytest.mark.parametrize("who", [{"login": "legacy"}, {"listener": "other", "tenant": "main"}])
def test_a_user_or_a_listener_may_have_a_dialect_of_its_own(guarded, who):
    first, second = new_queue(), new_queue()
    guarded.stomp(**who).send(f"{first},{second}", "both")
    assert drain(guarded.stomp(), second) == ["both"]


def test_permissions_allow_what_they_list(guarded):
    clerk = guarded.stomp(login="clerk")
    clerk.subscribe("/queue/in.1")
    clerk.subscribe("/topic/news.*")
    clerk.send("/queue/out.1")
    clerk.send("/topic/news.today", "read all about it")
    assert clerk.message().text == "read all about it"


@pytest.mark.parametrize(
    ("request_", "destination", "headers"),
    [
        ("send", "/queue/in.1", {}),
        ("send", "/amq/queue/secret", {}),
        ("send", "/reply-queue/secret", {}),
        ("send", "/exchange//secret", {}),
        ("send", "/exchange/amq.topic/secret", {}),
        ("send", "/queue/secret", {"x-delay": 1}),
        ("send", "/queue/out.2", {"reply-to": "/queue/secret"}),
        ("send", "/queue/out.2", {"reply-to": "secret"}),
        (
            "send",
            "/queue/out.2",
            {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "secret"},
        ),
        ("subscribe", "/queue/out.1", {}),
        ("subscribe", "/topic/#", {}),
        ("subscribe", "/exchange/amq.topic/secret", {}),
        ("subscribe", "/topic/news.a", {"x-queue-name": "secret"}),
        ("subscribe", "/queue/secret", {"browser": True}),
    ],
)
def test_permissions_hold_however_a_destination_is_spelled(guarded, request_, destination, headers):
    clerk = guarded.stomp(login="clerk")
    assert "may not" in refusal(clerk, request_, destination, headers=headers)


@pytest.mark.parametrize(
    ("request_", "destination"),
    [("send", "/queue/out.3,/queue/secret"), ("subscribe", "/queue/>"), ("subscribe", "/topic/>")],
)
def test_permissions_cover_every_part_of_a_composite_or_wildcard(guarded, request_, destination):
    clerk = guarded.stomp("main", listener="other", login="clerk")
    assert "may not" in refusal(clerk, request_, destination)
    assert drain(guarded.stomp(), "/queue/out.3") == []


def test_a_durable_subscriptions_name_does_not_open_it_to_another_user(guarded):
    durable = {"activemq.subscriptionName": "mine"}
    owner = guarded.stomp(login="legacy", client_id="owner")
    owner.subscribe("/topic/secret", durable)
    owner.disconnect()
    guarded.stomp().send("/topic/secret", "not for the clerk")
    for destination in ("/topic/news.a", "/topic/news.a,/topic/news.b"):
        clerk = guarded.stomp("main", listener="other", login="clerk", client_id="owner")
        assert "may not read /topic/secret" in refusal(clerk, "subscribe", destination, durable)


@pytest.mark.parametrize("more", [{}, {"x-queue-name": "in.mine"}])
def test_unsubscribing_gives_no_right_to_a_subscriptions_queue(guarded, more):
    clerk = guarded.stomp(login="clerk")
    clerk.unsubscribe("d", more, destination="/topic/secret", durable=True)
    queue = subscription_queue("id", "/topic/secret", "d")
    assert "may not" in refusal(clerk, "subscribe", f"/queue/{queue}")


def test_a_worker_that_may_write_nowhere_can_still_answer(guarded):
    caller, worker = guarded.stomp(), guarded.stomp(login="worker")
    worker.subscribe("/queue/jobs")
    caller.send("/queue/jobs", reply_to="/temp-queue/r")
    worker.send(worker.message()["reply-to"], "done")
    assert caller.message().text == "done"
    assert "may not" in refusal(worker, "send", "/queue/jobs")


def test_tenants_on_one_backend_share_nothing(proxy):
    ours, theirs = proxy.stomp("rabbitmq"), proxy.stomp("artemis")
    queue, topic = new_queue(), new_topic()
    ours.subscribe(queue)
    ours.subscribe(f"/topic/#.{name_of(topic)}")
    for destination in (queue, topic):
        theirs.send(destination, "theirs")
    assert rest(ours, queue) == rest(ours, topic) == []
    ours.subscribe(f"/queue/{proxy.prefix('artemis')}{name_of(queue)}")
    assert drain(theirs, queue) == ["theirs"]


def context(trusted, issuer=None, name=None):
    tls = ssl.create_default_context()
    trusted.configure_trust(tls)
    if issuer:
        issuer.issue_cert("client.example", common_name=name).configure_cert(tls)
    return tls


def test_tls_carries_messages(guarded, authority):
    client, queue = guarded.stomp(listener="tls", tls=context(authority)), new_queue()
    client.send(queue, "x" * 1_000_000)
    assert drain(client, queue) == ["x" * 1_000_000]
    client.disconnect()


@pytest.mark.parametrize("listener", ["tls", "mutual"])
def test_a_client_certificate_logs_its_user_in(guarded, authority, listener):
    tls = context(authority, authority, "machine")
    machine = guarded.stomp(listener=listener, tls=tls, login=None, passcode=None)
    machine.send("/queue/out.4")
    assert "may not" in refusal(machine, "send", "/queue/secret")


def test_a_certificate_is_no_password_for_another_user(guarded, authority):
    tls = context(authority, authority, "stranger")
    for login in (None, "machine"):
        with pytest.raises(Refused):
            guarded.stomp(listener="mutual", tls=tls, login=login, passcode=None)


@pytest.mark.parametrize(
    ("listener", "forged"), [("mutual", False), ("mutual", True), ("tls", True)]
)
def test_a_missing_or_foreign_certificate_fails_the_handshake(guarded, authority, listener, forged):
    tls = context(authority, trustme.CA() if forged else None, "machine")
    with pytest.raises((ssl.SSLError, ConnectionError)):
        guarded.stomp(listener=listener, tls=tls)
