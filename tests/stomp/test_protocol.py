"""Frames, logins and heart-beats, in which no backend has a part."""

import socket
import time

import psutil
import pytest

from tests.support.proxy import DIALECTS, wait_until
from tests.support.steps import EACH, drain, new_queue, new_topic, numbered, refusal, rest

LOGIN = {"login": "guest", "passcode": "guest"}


@pytest.fixture
def backend():
    return "embedded"


@pytest.mark.parametrize(
    ("verb", "offered", "agreed"),
    [
        ("CONNECT", None, "1.0"),
        ("STOMP", "1.1", "1.1"),
        ("CONNECT", "1.0,1.1,1.2", "1.2"),
        ("CONNECT", "1.2,1.1,1.0", "1.2"),
        ("CONNECT", "1.1,9.9", "1.1"),
    ],
)
def test_the_highest_common_version_is_agreed(proxy, verb, offered, agreed):
    client = proxy.dial()
    client.write(client.encode(verb, LOGIN, accept_version=offered))
    connected = client.expect("CONNECTED")
    assert (connected["version"], connected["heart-beat"]) == (agreed, "0,0")
    assert b"\r" not in connected.raw


def test_without_a_common_version_the_error_lists_ours(proxy):
    client = proxy.dial()
    client.write(client.encode("CONNECT", LOGIN, accept_version="9.9"))
    assert client.error()["version"] == "1.0,1.1,1.2"


@pytest.mark.parametrize("host", [None, "", "/", "localhost", "127.0.0.1"])
def test_a_host_that_names_no_tenant_leads_to_the_listeners(proxy, host):
    queue = new_queue()
    proxy.stomp(host).send(queue, "hello")
    assert drain(proxy.stomp("rabbitmq"), queue) == ["hello"]


def test_frames_may_be_split_padded_and_ended_with_crlf(proxy):
    client, queue = proxy.dial(), new_queue()
    wire = b"\n".join(
        [
            b"CONNECT\r\naccept-version:1.2\r\nlogin:guest\r\npasscode:guest\r\n\r\n\0\r\n",
            client.encode("SUBSCRIBE", destination=queue, id=1, content_length=0, extra="x"),
            f"SEND\r\ndestination:{queue}\r\nn:first\r\nn:second\r\n\r\na\r\n\r\nb\0".encode(),
        ]
    )
    for byte in wire:
        client.write(bytes([byte]))
    client.expect("CONNECTED")
    message = client.message()
    assert (message["n"], message.body) == ("first", b"a\r\n\r\nb")


def test_frames_sent_during_login_are_kept_in_order(proxy):
    client, queue = proxy.dial("1.1"), new_queue()
    client.write(
        client.encode("CONNECT", LOGIN, accept_version="1.1"),
        client.encode("SUBSCRIBE", destination=queue, id=1),
        *[client.encode("SEND", {"destination": queue, "k": "a:b"}, n) for n in numbered(20)],
    )
    client.expect("CONNECTED")
    assert [(m.text, m["k"]) for m in client.messages(20)] == [(n, "a:b") for n in numbered(20)]


def test_a_client_that_sends_and_hangs_up_is_heard_and_forgotten(proxy):
    client, queue = proxy.dial(), new_queue()
    address = client.socket.getsockname()
    client.write(
        client.encode("CONNECT", LOGIN), client.encode("SEND", {"destination": queue}, "x")
    )
    client.close()
    reader = proxy.stomp()
    reader.subscribe(queue)
    assert reader.message().text == "x"
    process = psutil.Process(proxy.pid)
    wait_until(lambda: all(c.raddr != address for c in process.net_connections()))


@pytest.mark.parametrize("dialect", DIALECTS)
def test_colons_are_raw_for_1_0_and_escaped_for_later_versions(proxy, dialect):
    topic, sender = new_topic(), proxy.stomp(dialect)
    lines = {"1.0": rb"k='a:1'", "1.1": rb"k='a\c1'", "1.2": rb"k='a\c1'"}
    readers = {version: proxy.stomp(dialect, version) for version in lines}
    for reader in readers.values():
        reader.subscribe(topic, ack="client", id="sub:1")
    sender.write(f"SEND\ndestination:{topic}\nnote:k='a:1'\n\n\0".encode())
    for version, reader in readers.items():
        message = reader.message()
        assert b"\nnote:" + lines[version] + b"\n" in message.raw
        assert message["subscription"] == "sub:1"
        reader.ack(message)


def test_a_backslash_from_a_1_0_client_is_just_a_backslash(proxy):
    queue, reader = new_queue(), proxy.stomp()
    reader.subscribe(queue)
    proxy.stomp(version="1.0").send(queue, path=r"C:\new\tmp")
    assert reader.message()["path"] == r"C:\new\tmp"


@pytest.mark.parametrize("dialect", DIALECTS)
def test_1_0_needs_no_ids(proxy, dialect):
    client, first, second = proxy.stomp(dialect, "1.0"), new_queue(), new_queue()
    for queue in (first, second):
        client.subscribe(queue, id=None, ack="client")
        client.send(queue, "done")
        message = client.message()
        assert message["destination"] == queue
        client.ack(message)
    client.request("UNSUBSCRIBE", destination=first)
    client.send(first, "unread")
    assert rest(client, second) == []
    assert drain(proxy.stomp(dialect), first) == ["unread"]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_1_0_can_acknowledge_each_copy_of_a_message_that_came_twice(proxy, dialect):
    client, topic = proxy.stomp(dialect, "1.0"), new_topic()
    client.subscribe(topic, ack=EACH)
    client.subscribe(topic, ack=EACH)
    client.send(topic)
    for copy in client.messages(2):
        client.ack(copy)
    assert copy["message-id"] in refusal(client, "ack", copy)


def test_an_ack_may_repeat_all_of_the_messages_headers(proxy):
    client, queue = proxy.stomp(version="1.0"), new_queue()
    client.send_all(queue, [b"1", b"2"], colour="red")
    client.subscribe(queue, id=None, ack="client")
    first, second = client.messages(2)
    assert "receipt" not in second
    client.request("ACK", first.headers | {"content-length": None})
    client.request("NACK", second.headers | {"content-length": None})
    assert client.message().text == "2"


def test_a_1_2_ack_may_also_name_message_and_subscription(proxy):
    client, queue = proxy.stomp("activemq"), new_queue()
    client.subscribe(queue, ack=EACH)
    client.send(queue)
    message = client.message()
    client.ack(message, message_id=message["message-id"], subscription=message["subscription"])
    client.disconnect()
    assert drain(proxy.stomp("activemq"), queue) == []


def test_disconnect_is_receipted_and_then_the_connection_closes(proxy):
    client = proxy.stomp()
    client.request("DISCONNECT")
    assert client.until_closed() == []


def test_a_half_closed_client_still_loses_nothing(proxy):
    client, queue = proxy.stomp(), new_queue()
    client.write(*[client.encode("SEND", {"destination": queue}, n) for n in numbered(500)])
    client.socket.shutdown(socket.SHUT_WR)
    reader = proxy.stomp()
    reader.subscribe(queue)
    assert reader.texts(500) == numbered(500)


def test_the_proxy_beats_for_a_client_that_asks(proxy):
    client = proxy.stomp(heart_beat="0,1000")
    assert client.connected["heart-beat"] == "1000,0"
    wait_until(lambda: client.is_quiet(0.1) and client.beats >= 2, timeout=10)


def test_late_beats_are_forgiven_but_silence_is_not(proxy):
    client = proxy.stomp(heart_beat="1000,0")
    assert client.connected["heart-beat"] == "0,1000"
    for _ in range(4):
        assert client.is_quiet(1.1)
        client.write(b"\n")
    silent_since = time.monotonic()
    assert {frame.command for frame in client.until_closed()} <= {"ERROR"}
    assert 1.5 < time.monotonic() - silent_since < 10
