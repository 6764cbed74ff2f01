"""Bad requests and bad bytes: each gets RabbitMQ's code, and ends only what it ends there."""

import random
import struct
from contextlib import suppress
from types import SimpleNamespace

import pytest
from pika import frame, spec

from tests.amqp.marks import any_backend, only
from tests.support.amqp import Channel, Refused, raw_frame
from tests.support.stomp import unique

DIRECT = "amq.rabbitmq.reply-to"
Basic, Exchange, Queue = spec.Basic, spec.Exchange, spec.Queue


def in_use(channel, queue, **fields):
    channel.consume(queue, **fields)
    return queue


def bound(channel, given):
    channel.bind(given.queue, given.exchange)
    return given.exchange


# Each case either returns a method to be sent, or misbehaves by itself.
OF_A_CHANNEL = {
    "publish to no exchange": (404, lambda c, _: c.publish("k", exchange=unique())),
    "look for no queue": (404, lambda c, _: Queue.Declare(0, unique(), passive=True)),
    "look for no exchange": (404, lambda c, _: Exchange.Declare(0, unique(), passive=True)),
    "consume no queue": (404, lambda c, _: Basic.Consume(0, unique())),
    "get from no queue": (404, lambda c, _: Basic.Get(0, unique())),
    "purge no queue": (404, lambda c, _: Queue.Purge(0, unique())),
    "name no queue": (404, lambda c, _: Basic.Get(0, "")),
    "bind no queue": (404, lambda c, g: Queue.Bind(0, unique(), g.exchange, "")),
    "bind to no exchange": (404, lambda c, g: Queue.Bind(0, g.queue, unique(), "")),
    "reserved queue": (403, lambda c, _: Queue.Declare(0, "amq.mine", durable=True)),
    "reserved exchange": (403, lambda c, _: Exchange.Declare(0, "amq.mine")),
    "declare the default": (403, lambda c, _: Exchange.Declare(0, "")),
    "look for the default": (403, lambda c, _: Exchange.Declare(0, "", passive=True)),
    "bind to the default": (403, lambda c, g: Queue.Bind(0, g.queue, "", "k")),
    "delete a built-in": (403, lambda c, _: Exchange.Delete(0, "amq.direct")),
    "internal exchange": (403, lambda c, _: c.publish("", exchange=c.exchange(internal=True))),
    "exclusive, but second": (
        403,
        lambda c, g: Basic.Consume(0, in_use(c, g.queue), exclusive=True),
    ),
    "second to an exclusive": (
        403,
        lambda c, g: Basic.Consume(0, in_use(c, g.queue, exclusive=True)),
    ),
    "make exclusive": (405, lambda c, g: Queue.Declare(0, g.queue, durable=True, exclusive=True)),
    "other durability": (406, lambda c, g: Queue.Declare(0, g.queue, durable=False)),
    "other arguments": (406, lambda c, g: c.queue(g.queue, arguments={"x-max-length": 1})),
    "bad argument": (406, lambda c, _: c.queue(arguments={"x-message-ttl": -1})),
    "other type": (406, lambda c, g: Exchange.Declare(0, g.exchange, "fanout")),
    "unknown type": (406, lambda c, _: Exchange.Declare(0, unique(), "sideways")),
    "bad alternate": (406, lambda c, _: c.exchange(arguments={"alternate-exchange": 1})),
    "bad x-match": (406, lambda c, g: c.bind(g.queue, "amq.match", "", {"x-match": "most"})),
    "bad x-priority": (406, lambda c, g: c.consume(g.queue, arguments={"x-priority": "high"})),
    "exchange in use": (406, lambda c, g: Exchange.Delete(0, bound(c, g), if_unused=True)),
    "unknown ack": (406, lambda c, _: Basic.Ack(7)),
    "unknown multiple ack": (406, lambda c, _: Basic.Ack(7, multiple=True)),
    "unknown reject": (406, lambda c, _: Basic.Reject(7)),
    "another's user_id": (406, lambda c, g: c.publish(g.queue, user_id="admin")),
    "wordy expiration": (406, lambda c, g: c.publish(g.queue, expiration="soon")),
    "negative expiration": (406, lambda c, g: c.publish(g.queue, expiration="-1")),
    "CC as text": (406, lambda c, g: c.publish(g.queue, headers={"CC": "k"})),
    "body over 16 MiB": (406, lambda c, g: c.publish(g.queue, bytes(2**24 + 1))),
    "commit unselected": (406, lambda c, _: spec.Tx.Commit()),
    "rollback unselected": (406, lambda c, _: spec.Tx.Rollback()),
    "tx with confirms": (406, lambda c, _: c.confirming().call(spec.Tx.Select())),
    "confirms with tx": (406, lambda c, _: c.call(spec.Tx.Select()) and spec.Confirm.Select()),
    "direct reply unheard": (406, lambda c, g: c.publish(g.queue, reply_to=DIRECT)),
    "direct reply with acks": (406, lambda c, _: Basic.Consume(0, DIRECT)),
    "direct reply twice": (406, lambda c, _: Basic.Consume(0, in_use(c, DIRECT), no_ack=True)),
}

PUBLISH = b"\0\x3c\0\x28\0\0\0\1q%c"
HEADER = struct.pack(">HHQ", 60, 0, 1) + b"\0\0"


def frames(*each):
    return lambda c, _: c.client.write(*(raw_frame(kind, c.number, data) for kind, data in each))


OF_A_CONNECTION = {
    "prefetch by size": (540, lambda c, _: Basic.Qos(prefetch_size=1)),
    "recover in place": (540, lambda c, _: Basic.Recover(requeue=False)),
    "flow off": (540, lambda c, _: spec.Channel.Flow(active=False)),
    "immediate": (540, frames((1, PUBLISH % 2), (2, HEADER), (3, b"x"))),
    "tag used twice": (530, lambda c, g: Basic.Consume(0, g.queue, c.consume(g.queue))),
    "open twice": (504, lambda c, _: spec.Channel.Open()),
    "unopened channel": (504, lambda c, _: Channel(c.client, 99).call(Basic.Qos())),
    "channel 0": (504, lambda c, _: c.client.control.send(Basic.Qos())),
    "stray body": (505, frames((3, b"x"))),
    "stray header": (505, frames((2, HEADER))),
    "method in mid-message": (505, frames((1, PUBLISH % 0), (1, PUBLISH % 0))),
    "unknown frame type": (501, frames((9, b""))),
    "oversized frame": (501, frames((1, PUBLISH % 0), (2, HEADER), (3, bytes(140_000)))),
    "wrong frame end": (
        501,
        lambda c, _: c.client.write(raw_frame(1, c.number, b"abcd")[:-1], b"!"),
    ),
}


def refusal_of(client, case):
    setup = client.channel()
    given = SimpleNamespace(queue=setup.queue(auto_delete=True), exchange=setup.exchange())
    channel = client.channel()
    try:
        if hasattr(method := case(channel, given), "INDEX"):
            channel.send(method)
        channel.sync()
    except Refused as refusal:
        return refusal.outcome
    return None


@any_backend
@pytest.mark.parametrize("name", OF_A_CHANNEL)
def test_a_bad_request_closes_only_its_channel(connect, name):
    client, (code, case) = connect(), OF_A_CHANNEL[name]
    assert refusal_of(client, case) == ("channel", code)
    client.channel(2).sync()  # its number is free again


@any_backend
@pytest.mark.parametrize("name", OF_A_CONNECTION)
def test_a_breach_of_the_protocol_closes_the_connection(connect, name):
    code, case = OF_A_CONNECTION[name]
    assert refusal_of(connect(), case) == ("connection", code)


def test_a_refusal_names_its_cause_and_spares_earlier_messages(connect):
    client, missing = connect(), unique("x")
    channel = client.channel()
    queue = channel.queue()
    channel.publish(queue, "before")
    channel.publish("k", exchange=missing)
    channel.publish(queue, "after")
    with pytest.raises(Refused, match=f"channel 404: NOT_FOUND - .*{missing}") as refusal:
        channel.sync()
    assert (refusal.value.close.class_id, refusal.value.close.method_id) == (60, 40)
    reader = client.channel()
    reader.consume(queue)
    reader.publish(queue, "end")
    assert reader.texts(2) == ["before", "end"]


@only("embedded")
@pytest.mark.parametrize(
    "greeting", [b"AMQP\0\1\0\0", b"GET / HTTP/1.1\r\n\r\n"], ids=["1.0", "http"]
)
def test_a_wrong_protocol_header_gets_the_right_one_and_a_close(port, dial, greeting):
    client = dial(port)
    client.write(greeting)
    assert client.rest() == b"AMQP\0\0\x09\x01"


@any_backend
@pytest.mark.parametrize("login", [{"password": "wrong"}, {"user": "nobody"}], ids=str)
def test_a_wrong_login_is_refused(connect, login):
    with pytest.raises(Refused, match="connection 403"):
        connect(**login)


@only("embedded")  # RabbitMQ hangs up without a word.
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"frame_max": 4095}, "530.*frame_max"),
        ({"frame_max": 2**20}, "530.*frame_max"),
        ({"channel_max": 4000}, "530.*channel_max"),
        ({"mechanism": "EXTERNAL"}, "503.*not offered"),
        ({"password": "a\0b"}, "403.*malformed"),
    ],
    ids=str,
)
def test_a_bad_handshake_is_refused(connect, options, expected):
    with pytest.raises(Refused, match=f"connection {expected}"):
        connect(**options)


@only("embedded")
def test_channels_end_at_the_agreed_number(connect):
    client = connect(channel_max=10)
    client.channel(10)
    with pytest.raises(Refused, match="connection 530"):
        client.channel(11)


@only("embedded")
def test_nothing_is_served_before_the_login(port, dial):
    client = dial(port)
    client.greet()
    with pytest.raises(Refused, match="connection 504"):
        client.channel()


@only("embedded")
def test_mangled_requests_hurt_only_their_sender(connect):
    """The proxy's log must also stay free of faults, which the fixture checks."""
    bystander, chance = connect().channel(), random.Random(6)
    queue, name = bystander.queue(), unique()
    table = {"x-max-length": 1, "alternate-exchange": "a", "x-match": "any", "x-priority": 1}
    requests = [
        Queue.Declare(0, name, arguments=table),
        Exchange.Declare(0, name, arguments=table),
        Queue.Bind(0, name, name, "k", arguments=table),
        Basic.Consume(0, name, "tag", arguments=table),
        Basic.Nack(1),
        Basic.Cancel("tag"),
        Basic.Get(0, name),
        Queue.Delete(0, name),
    ]
    properties = spec.BasicProperties("a", headers={"CC": ["k"], "x-delay": 1}, expiration="9")
    for _ in range(300):
        channel = connect().channel()
        payload = bytearray(frame.Method(1, chance.choice(requests)).marshal()[7:-1])
        raw = bytearray(b"".join(properties.encode()))
        for data in (payload, raw):
            data[chance.randrange(len(data))] = chance.choice([0, 1, 10, 60, 70, 255])
        with suppress(Refused):
            channel.client.write(raw_frame(1, 1, bytes(payload)))
            channel.publish(name, raw=bytes(raw))
            channel.client.disconnect()
        channel.client.close()
    bystander.publish(queue, "unharmed")
    assert bystander.drain(queue) == ["unharmed"]


def nested(depth):
    table = b""
    for _ in range(depth):
        table = b"\1kF" + struct.pack(">I", len(table)) + table
    return b"\x20\0" + table[3:]


@only("embedded")
@pytest.mark.parametrize(
    ("properties", "expected"),
    [
        ({"raw": nested(40)}, "connection 502.*nest more than 32"),
        ({"raw": b"\x80\0\x09short"}, "connection 501.*malformed"),
        ({"headers": {"k": "x" * 70_000}}, "channel 406.*65536 bytes"),
        ({"headers": dict.fromkeys(map(str, range(1001)), 1)}, "channel 406.*1000 headers"),
        ({"headers": {"CC": ["k"] * 101}}, "channel 406.*100 routing keys"),
        ({"headers": {"x-delay": "later"}}, "channel 406.*x-delay"),
        ({"headers": {"x-delay": 2**50}}, "channel 406.*over the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_input_past_a_limit_is_refused(channel, properties, expected):
    channel.publish("q", **properties)
    with pytest.raises(Refused, match=expected):
        channel.sync()
