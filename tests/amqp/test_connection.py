"""Logins, permissions, heart-beats, outages, tracing and the end of a connection."""

import ssl
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme
from pika import spec

from tests.amqp.marks import only
from tests.support.admin import Admin
from tests.support.amqp import Refused
from tests.support.proxy import Proxy, tenant, wait_until

CLERK = {
    "password": "clerk",
    "read": ["/queue/in.*"],
    "write": ["/queue/out.*", "/exchange/amq.direct/open"],
}


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture(scope="module")
def guarded(tmp_path_factory, authority):
    folder = tmp_path_factory.mktemp("guarded")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(folder / "s.pem")
    users = {"guest": {"password": "guest"}, "clerk": CLERK, "robot": {}}
    config = {
        "backends": {"main": {"url": "embedded:"}},
        "tenants": {
            "main": tenant(users=users),
            "other": tenant(aliases=["/other"]),
            "traced": tenant(),
        },
    }
    tls = {"cert_file": "s.pem", "client_ca_file": "ca.pem"}
    listeners = [
        "amqp",
        "admin",
        {"protocol": "amqp", "name": "tls", "tls": tls},
        {"protocol": "amqp", "name": "no default", "tenant": None},
    ]
    with Proxy(config, folder, listeners) as proxy:
        yield proxy


def test_the_virtual_host_picks_the_tenant(guarded, dial):
    def channel(host):
        return dial(guarded.ports["amqp"]).connect(host).channel()

    queue = channel("other").queue()
    channel("/other").look(queue)
    with pytest.raises(Refused, match="channel 404"):
        channel("/").look(queue)
    for user in ("guest", "clerk"):  # whether or not only one tenant has such a user
        with pytest.raises(Refused, match="connection 530"):
            dial(guarded.ports["no default"]).connect("/", user, user)


def test_tls_takes_a_password_or_a_certificate(guarded, dial, authority):
    context = ssl.create_default_context()
    authority.configure_trust(context)
    client = dial(guarded.ports["tls"], context).connect()
    assert b"EXTERNAL" not in client.start.mechanisms
    authority.issue_cert("robot.test", common_name="robot").configure_cert(context)
    channel = dial(guarded.ports["tls"], context).connect(mechanism="EXTERNAL").channel()
    queue = channel.queue()
    channel.publish(queue, bytes(500_000), user_id="robot")
    assert channel.get(queue).body == bytes(500_000)


FORBIDDEN = {
    "write": lambda c: c.publish("in.a"),
    "write by a reply address": lambda c: c.publish("/queue/in.a"),
    "write to a topic by a reply address": lambda c: c.publish("/topic/t"),
    "read": lambda c: c.consume(c.queue("out.a")),
    "get": lambda c: c.get(c.queue("out.a")),
    "purge": lambda c: c.call(spec.Queue.Purge(0, c.queue("out.a"))),
    "delete": lambda c: c.call(spec.Queue.Delete(0, c.queue("out.a"))),
    "declare": lambda c: c.queue("secret"),
    "bind": lambda c: c.bind(c.queue("in.a"), "amq.topic", "#"),
    "reply_to": lambda c: c.publish("out.a", reply_to="secret"),
    "CC": lambda c: c.publish("out.a", headers={"CC": ["secret"]}),
    "BCC": lambda c: c.publish("open", exchange="amq.direct", headers={"BCC": ["shut"]}),
    "dead letters": lambda c: c.queue("in.b", arguments={"x-dead-letter-exchange": "amq.topic"}),
}


@pytest.mark.parametrize("name", FORBIDDEN)
def test_every_name_that_a_request_holds_is_authorised(guarded, dial, name):
    channel = dial(guarded.ports["amqp"]).connect(user="clerk", password="clerk").channel()
    channel.publish(channel.queue("out.a"), reply_to=channel.private_queue())
    channel.sync()
    with pytest.raises(Refused, match=r"channel 403.*'clerk' may not"):  # noqa: PT012
        FORBIDDEN[name](channel)
        channel.sync()


def test_a_client_that_does_not_log_in_is_sent_away(start_proxy, dial):
    port = start_proxy({"limits": {"login_seconds": 2}}, listeners=["amqp"]).ports["amqp"]
    silent, slow = dial(port), dial(port)
    slow.greet()
    with pytest.raises(Refused, match="no login within 2 s"):
        slow.control.reply()
    assert slow.rest() == b""
    assert b"no login within 2 s" in silent.rest()


@only("embedded")
def test_heartbeats_go_both_ways_and_silence_ends_a_connection(connect):
    beating, silent = connect(heartbeat=1), connect(heartbeat=1)
    start = time.monotonic()
    while time.monotonic() - start < 4:
        beating.read()
        beating.write(b"\x08" + bytes(6) + b"\xce")
    assert beating.beats >= 4
    beating.channel()
    with pytest.raises(Refused, match=r"connection 320.*heart-beat"):
        silent.control.reply()


def test_what_a_client_wrote_before_it_dropped_is_delivered(connect):
    reader, hasty = connect().channel(), connect().channel()
    queue = reader.queue()
    hasty.publish(queue, "last words")
    hasty.client.close()
    reader.consume(queue)
    assert reader.texts(1) == ["last words"]


def test_a_confirmed_message_and_its_topology_outlive_a_crash(start_proxy, dial):
    proxy = start_proxy(listeners=["amqp"])
    channel = dial(proxy.ports["amqp"]).connect().channel().confirming()
    exchange, queue = channel.exchange(durable=True), channel.queue()
    channel.bind(queue, exchange, "k")
    channel.publish("k", "before", exchange, headers={"n": 1}, reply_to="r")
    channel.confirms(1)
    proxy.restart()
    channel = dial(proxy.ports["amqp"]).connect().channel()
    channel.publish("k", "after", exchange)
    assert channel.get(queue).properties == spec.BasicProperties(headers={"n": 1}, reply_to="r")
    assert channel.drain(queue) == ["after"]


def test_a_shutdown_confirms_what_it_took_and_tells_the_client(start_proxy, dial):
    proxy = start_proxy(listeners=["amqp"])
    channel = dial(proxy.ports["amqp"]).connect().channel().confirming()
    queue = channel.queue()
    channel.publish(queue, "held")
    assert channel.get(queue, no_ack=False).text == "held"
    channel.publish_all(queue, map(str, range(2000)))
    proxy.process.terminate()
    with pytest.raises(Refused, match=r"connection 320.*shutting down"):
        channel.reply()
    confirmed = channel.unasked[-1].tag
    assert proxy.process.wait() == 0
    channel = dial(proxy.start().ports["amqp"]).connect().channel()
    assert channel.look(queue).message_count == confirmed
    assert channel.get(queue).text == "held"


def test_an_outage_blocks_a_publisher_and_then_lets_it_go_on(start_proxy, private_broker, dial):
    hub = private_broker("zeromq", arguments=["--timeout", "1"])
    proxy = start_proxy(url=hub.url, listeners=["amqp"])
    told = dial(proxy.ports["amqp"]).connect().channel().confirming()
    untold = dial(proxy.ports["amqp"]).connect(capabilities={}).channel().confirming()
    queue = told.queue()
    told.consume(queue)
    hub.shut_down()
    wait_until(lambda: "backend lost" in proxy.log)
    told.publish(queue, "waits")
    untold.publish("nowhere")
    assert "away" in told.client.control.event(spec.Connection.Blocked).method.reason
    hub.start()
    told.client.control.event(spec.Connection.Unblocked)
    events = [told.event((spec.Basic.Ack, spec.Basic.Deliver)) for _ in range(2)]
    assert {each.text for each in events} == {"", "waits"}
    assert untold.confirms(1) == [True] and not untold.client.inboxes[0]


def test_a_send_that_outlasts_the_deadline_ends_the_connection(start_proxy, private_broker, dial):
    hub = private_broker("zeromq")
    proxy = start_proxy({"limits": {"send_seconds": 2}}, url=hub.url, listeners=["amqp"])
    channel = dial(proxy.ports["amqp"]).connect().channel().confirming()
    queue = channel.queue()
    channel.publish(queue)
    channel.confirms(1)
    hub.freeze()
    channel.publish(queue)
    with pytest.raises(Refused, match=r"connection 320.*unknown"):
        channel.event(spec.Basic.Ack)
    hub.thaw()


def test_a_publisher_that_is_no_longer_read_is_told(start_proxy, dial):
    proxy = start_proxy(listeners=["amqp"], quotas={"messages_per_second": 0.5})
    channel = dial(proxy.ports["amqp"]).connect().channel().confirming()
    channel.publish_all(channel.queue(), "ab")
    channel.client.control.event(spec.Connection.Blocked)
    assert channel.confirms(2) == [True, True]
    channel.client.control.event(spec.Connection.Unblocked)


def test_a_trace_shows_methods_without_bodies_or_secrets(guarded, dial):
    channel = dial(guarded.ports["amqp"]).connect("traced").channel().confirming()
    queue, admin = channel.queue(), Admin(guarded)
    channel.consume(queue, no_ack=False)
    [connection] = admin("GET", "/api/projects/traced/connections")
    assert connection["protocol"] == "amqp"

    def traffic():
        channel.publish(queue, "private", headers={"api_key": "hunter2", "n": 1})
        channel.sync()
        channel.send(spec.Basic.Ack(0, multiple=True))

    with ThreadPoolExecutor() as pool:
        path = f"/api/projects/traced/connections/{connection['id']}/trace?count=30&seconds=30"
        traced = pool.submit(admin, "GET", path)
        wait_until(lambda: traffic() or traced.done())
    frames = {(each["direction"], each["command"]): each for each in traced.result()}
    for seen in (frames["in", "basic.publish"], frames["out", "basic.deliver"]):
        shown = seen["headers"]
        assert (shown["routing_key"], shown["n"], seen["body_bytes"]) == (queue, "1", 7)
    assert {("in", "basic.ack"), ("out", "basic.ack"), ("in", "exchange.declare")} < frames.keys()
    assert "hunter2" not in str(frames) and "private" not in str(frames)
