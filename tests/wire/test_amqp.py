"""The AMQP codec, against pika as the independent implementation."""

import struct
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal

import pika.data
import pika.frame
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proxy.core.message import PROPERTIES, SHADOWED_PREFIX, Typed
from proxy.wire import amqp
from proxy.wire.amqp import Ack, AmqpError, Deliver, Oversized, Parser, Publish, spec

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=120)
FRAME_MAX = 4096
DELIVERY_TAG = 0xF1E2D3C4B5A69788
NO_PROPERTIES = b"\0\0"

names = st.text(max_size=20)
tags = st.integers(0, 2**64 - 1)
plain_scalars = (
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63 - 1)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=20)
    | st.binary(max_size=20)
)
RANGES = {"b": (-128, 127), "B": (0, 255), "s": (-(2**15), 2**15 - 1), "u": (0, 2**16 - 1)}
RANGES |= {"i": (0, 2**32 - 1), "l": (-(2**31), 2**31 - 1), "T": (0, 2**64 - 1)}
typed_scalars = st.one_of(
    *(st.builds(Typed, st.just(kind), st.integers(*span)) for kind, span in RANGES.items()),
    st.builds(Typed, st.just("f"), st.floats(width=32, allow_nan=False, allow_infinity=False)),
    st.builds(lambda *both: Typed("D", list(both)), st.integers(0, 255), st.integers(-999, 999)),
    st.builds(lambda raw: Typed("S", b"\xff" + raw), st.binary(max_size=5)),
)


def tables(scalars, keys=names):
    values = st.recursive(
        scalars,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3),
        max_leaves=5,
    )
    return st.dictionaries(keys, values, max_size=5)


def frame(kind, channel, payload):
    return struct.pack(">BHI", kind, channel, len(payload)) + payload + b"\xce"


def header(channel, size):
    return frame(2, channel, struct.pack(">HHQ", 60, 0, size) + NO_PROPERTIES)


def content(channel, body, properties=NO_PROPERTIES):
    pieces = []
    amqp.add_content(pieces, channel, properties, body, FRAME_MAX)
    return b"".join(pieces)


def parse(*chunks, parser=None):
    parser = parser or Parser(FRAME_MAX, 20_000)
    commands = []
    for chunk in chunks:
        parser.feed(chunk)
        while some := parser.read():
            commands += some
    return commands


def pika_frames(data):
    frames = []
    while data:
        used, decoded = pika.frame.decode_frame(data)
        assert 0 < used <= FRAME_MAX
        frames.append(decoded)
        data = data[used:]
    return frames


def nested(depth):
    table = {}
    for _ in range(depth):
        table = {"a": table}
    return table


PUBLISH = amqp.publish_frame(1, "e", "k", False)
hot_methods = st.one_of(
    st.builds(Publish, names, names, st.booleans(), st.just(False)),
    st.builds(Deliver, names, st.booleans(), names, names),
    st.builds(Ack, tags, st.booleans()),
)
bodies = st.builds(bytes.__mul__, st.binary(max_size=3), st.sampled_from([1, 1363, 4088, 4089]))


def as_pika(method):
    tag = {"delivery_tag": DELIVERY_TAG} if isinstance(method, Deliver) else {}
    return getattr(spec.Basic, type(method).__name__)(**method._asdict(), **tag)


def written(channel, method, body):
    if isinstance(method, Ack):
        return amqp.ack_frame(channel, *method)
    if isinstance(method, Publish):
        return amqp.publish_frame(channel, *method[:3]) + content(channel, body)
    consumer, *rest = method
    return amqp.deliver_frame(channel, consumer, DELIVERY_TAG, *rest) + content(channel, body)


class TestTables:
    @seeded
    @given(tables(plain_scalars | typed_scalars))
    def test_a_table_comes_back_with_its_types_and_order(self, table):
        data = amqp.encode_table(table)
        decoded, end = amqp.decode_table(data)
        assert (repr(decoded), end) == (repr(table), len(data))

    @seeded
    @given(tables(plain_scalars))
    def test_pika_writes_the_same_bytes(self, table):
        pieces = []
        pika.data.encode_table(pieces, table)
        assert amqp.encode_table(table) == b"".join(pieces)

    def test_pika_reads_the_typed_values(self):
        table = {kind: Typed(kind, high) for kind, (_, high) in RANGES.items() if kind != "T"}
        table |= {"D": Typed("D", [2, -314]), "T": Typed("T", 86400), "f": Typed("f", 1.5)}
        assert pika.data.decode_table(amqp.encode_table(table), 0)[0] == {
            **{kind: high for kind, (_, high) in RANGES.items()},
            "D": Decimal("-3.14"),
            "T": datetime(1970, 1, 2, tzinfo=UTC),
            "f": 1.5,
        }

    def test_nesting_is_limited_both_ways(self):
        deepest = amqp.encode_table(nested(amqp.MAX_NESTING))
        assert amqp.decode_table(deepest)[0] == nested(amqp.MAX_NESTING)
        with pytest.raises(AmqpError, match="nest"):
            amqp.encode_table(nested(amqp.MAX_NESTING + 1))
        with pytest.raises(AmqpError, match="nest"):
            amqp.decode_table(struct.pack(">I", len(deepest) + 3) + b"\1aF" + deepest)

    @pytest.mark.parametrize(
        "table",
        [
            {"n" * 256: 1},
            {"a": 2**63},
            {"a": float("nan")},
            {"a": Typed("b", 128)},
            {"a": Typed("?", 1)},
            {"a": "\ud800"},
            {"a": object()},
        ],
    )
    def test_what_a_table_cannot_hold_is_refused(self, table):
        with pytest.raises(AmqpError):
            amqp.encode_table(table)


class TestProperties:
    encoder = amqp.PropertyEncoder()
    native = spec.BasicProperties(
        "text/plain", "gzip", {"a": 1, "type": "t"}, 2, 9, "c", "r", "60", "m", 17, "o", "u", "app"
    )
    headers = {
        "content-type": "text/plain",
        "content-encoding": "gzip",
        "persistent": "true",
        "priority": "9",
        "correlation-id": "c",
        "expiration": "60",
        "amqp-message-id": "m",
        "timestamp": "17",
        "type": "o",
        "user-id": "u",
        "app-id": "app",
        "a": 1,
        "amqp-header.type": "t",
    }

    def test_every_property_maps_to_its_header_and_back(self):
        assert self.headers.keys() >= PROPERTIES
        data = b"".join(self.native.encode())
        assert amqp.decode_properties(data) == (self.headers, "r")
        assert self.encoder.encode([self.headers], ["r"]) == [data]

    @seeded
    @given(
        tables(
            plain_scalars,
            st.builds(
                lambda count, name: SHADOWED_PREFIX * count + name,
                st.integers(0, 2),
                st.sampled_from(["type", "persistent", "other"]),
            ),
        ).filter(bool),
        st.binary(max_size=9),
    )
    def test_what_a_client_sent_is_sent_on_byte_for_byte(self, table, correlation_id):
        data = b"".join(spec.BasicProperties(headers=table, correlation_id=correlation_id).encode())
        headers, _ = amqp.decode_properties(data)
        assert self.encoder.encode([headers]) == [data]

    @seeded
    @given(
        st.lists(st.sampled_from(["a", "b", "CC", "type", "priority", "persistent"]), unique=True),
        st.integers(2, 4),
        st.data(),
    )
    def test_messages_written_together_are_as_if_written_alone(self, names, count, data):
        values = st.sampled_from(["1", "true", "é", "t" * 256, 1, True, 1.0, Typed("S", b"\xff")])
        alike = [{name: data.draw(values) for name in names} for _ in range(count)]
        types = [str(number) for number in range(count)]
        encoder = amqp.PropertyEncoder("CC".__eq__, lambda misfits: {"stowed": misfits})
        assert encoder.encode(alike, types, {"type": types}) == [
            encoder.encode([headers], [own], {"type": [own]})[0]
            for headers, own in zip(alike, types, strict=True)
        ]

    def test_a_property_that_does_not_fit_its_field_goes_into_the_table(self):
        misfits = {"priority": "256", "timestamp": "007", "type": "t" * 256, "persistent": "yes"}
        [data] = self.encoder.encode([{**misfits, "n" * 256: "left out", "app-id": "\ud800"}])
        assert spec.BasicProperties().decode(data) == spec.BasicProperties(headers=misfits)

    def test_withheld_and_displaced_headers_are_stowed(self):
        encoder = amqp.PropertyEncoder("CC".__eq__, lambda misfits: {"stowed": misfits})
        [data] = encoder.encode([{"CC": "a", "type": "theirs"}], own={"type": ["ours"]})
        stowed = {"CC": "a", "type": "theirs"}
        assert amqp.decode_properties(data) == ({"type": "ours", "stowed": stowed}, None)

    def test_a_lenient_reader_keeps_the_properties_around_a_bad_table(self):
        data = b"".join(self.native.encode()).replace(b"\1aI", b"\1a?")
        with pytest.raises(AmqpError, match="unknown type"):
            amqp.decode_properties(data)
        headers, reply_to = amqp.decode_properties(data, lenient=True)
        assert (headers.keys(), reply_to) == (PROPERTIES, "r")

    def test_properties_cut_short_anywhere_are_refused(self):
        data = b"".join(self.native.encode())
        for size in range(len(data)):
            with pytest.raises(AmqpError):
                amqp.decode_properties(data[:size])


class TestFrames:
    @seeded
    @given(st.integers(1, 65535), hot_methods, bodies)
    def test_pika_reads_what_is_written(self, channel, method, body):
        first, *rest = pika_frames(written(channel, method, body))
        assert (first.channel_number, first.method) == (channel, as_pika(method))
        if not isinstance(method, Ack):
            assert rest[0].body_size == len(body)
            assert b"".join(each.fragment for each in rest[1:]) == body

    @seeded
    @given(st.lists(st.tuples(st.integers(1, 3), hot_methods, bodies), max_size=5), st.data())
    def test_any_split_gives_the_same_commands(self, sent, data):
        stream = amqp.HEARTBEAT.join(written(*each) for each in sent)
        cuts = sorted(data.draw(st.lists(st.integers(0, len(stream)), max_size=8)))
        chunks = [stream[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        assert parse(*chunks) == [
            (channel, method, *((b"", b"") if type(method) is Ack else (NO_PROPERTIES, body)))
            for channel, method, body in sent
        ]

    def test_a_client_is_read_byte_by_byte(self):
        declare = spec.Queue.Declare(queue="q", arguments={"x-message-ttl": Typed("s", 5)})
        stream = amqp.PROTOCOL_HEADER + amqp.method_frame(1, declare) + PUBLISH + content(1, b"hi")
        commands = parse(*(bytes([b]) for b in stream), parser=Parser(FRAME_MAX, 9, server=True))
        assert [(type(method), body) for _, method, _, body in commands] == [
            (amqp.Greeting, b""),
            (spec.Queue.Declare, b""),
            (Publish, b"hi"),
        ]
        assert commands[1][1] == declare

    @pytest.mark.parametrize(
        "method",
        [
            spec.Connection.Start(0, 9, {"capabilities": {"a": True}}, b"PLAIN", b"en_US"),
            spec.Connection.StartOk({}, "PLAIN", b"\0user\0\xff", "en_US"),
            spec.Channel.OpenOk(b""),
            spec.Channel.Close(404, "no queue", 50, 10),
            spec.Exchange.Declare(0, "e", "topic", durable=True, arguments={"a": "b"}),
            spec.Queue.Unbind(0, "q", "e", "k", {}),
            spec.Basic.Nack(7, True, False),
        ],
        ids=lambda method: method.NAME,
    )
    def test_other_methods_match_pika(self, method):
        data = pika.frame.Method(3, method).marshal()
        assert amqp.method_frame(3, method) == data
        assert parse(data) == [(3, method, b"", b"")]

    def test_an_unfinished_body_counts_as_buffered(self):
        parser, stream = Parser(FRAME_MAX, 20_000), PUBLISH + content(1, bytes(10_000))
        assert (parse(stream[:-1], parser=parser), parser.buffered) == ([], 10_000)
        assert (len(parse(stream[-1:], parser=parser)), parser.buffered) == (1, 0)

    def test_channels_may_interleave_their_content(self):
        other = amqp.publish_frame(2, "", "q", True)
        frames = [PUBLISH, other, header(2, 1), header(1, 2), frame(3, 1, b"a"), frame(3, 2, b"x")]
        commands = parse(b"".join(frames), frame(3, 1, b"b"))
        assert [(channel, body) for channel, _, _, body in commands] == [(2, b"x"), (1, b"ab")]


class TestBadInput:
    @pytest.mark.parametrize(
        ("data", "code"),
        [
            (struct.pack(">BHI", 1, 1, FRAME_MAX - 7), 501),
            (PUBLISH[:-1] + b"\0", 501),
            (frame(9, 0, b""), 501),
            (frame(8, 1, b""), 501),
            (frame(1, 1, b""), 501),
            (frame(1, 1, PUBLISH[7:-2]), 501),
            (frame(1, 1, b"\0\x3c\0\x1f\5ab"), 501),
            (frame(1, 1, b"\0\x3c\0\x1f\1\xff"), 502),
            (frame(1, 1, b"\0\x63\0\1"), 503),
            (header(1, 0), 505),
            (frame(3, 1, b"x"), 505),
            (PUBLISH + PUBLISH, 505),
            (PUBLISH + header(1, 2) + PUBLISH, 505),
            (PUBLISH + header(1, 1) + frame(3, 1, b"xy"), 501),
            (PUBLISH + header(1, 1) + frame(3, 1, b"x")[:-1] + b"\0", 501),
            (PUBLISH + header(1, 1)[:-1] + b"\0" + frame(3, 1, b"x"), 501),
            (PUBLISH + header(2, 1) + frame(3, 1, b"x"), 505),
            (PUBLISH + header(1, 1) + frame(3, 2, b"x"), 505),
            (amqp.ack_frame(9, 1, False), 530),
        ],
    )
    def test_a_bad_frame_is_refused_after_the_good_ones_before_it(self, data, code):
        parser = Parser(FRAME_MAX, 100)
        parser.channel_max = 8
        parser.feed(amqp.ack_frame(1, 1, False) + data)
        assert [method for _, method, _, _ in parser.read()] == [Ack(1, False)]
        with pytest.raises(AmqpError) as caught:
            parser.read()
        assert caught.value.code == code

    @pytest.mark.parametrize("data", [b"G", b"AMQP\0\1\0\0"])
    def test_another_protocol_is_told_apart(self, data):
        with pytest.raises(amqp.WrongProtocol):
            parse(data, parser=Parser(FRAME_MAX, 100, server=True))

    def test_an_oversized_body_is_reported_at_once_and_skipped(self):
        parser = Parser(FRAME_MAX, 100)
        assert parse(PUBLISH, header(1, 101), parser=parser) == [(1, Oversized(101), b"", b"")]
        after = parse(frame(3, 1, b"x" * 101), PUBLISH, content(1, b"x" * 100), parser=parser)
        assert [len(body) for _, _, _, body in after] == [100]

    def test_unfinished_bodies_cannot_pile_up_over_many_channels(self):
        def unfinished(n):
            return amqp.publish_frame(n, "", "q", False) + header(n, 100) + frame(3, n, b"x" * 99)

        parser = Parser(FRAME_MAX, 100)
        assert parse(*map(unfinished, range(1, 5)), parser=parser) == []
        with pytest.raises(AmqpError, match="unfinished"):
            parse(unfinished(5), parser=parser)

    def test_headers_that_do_not_fit_a_frame_are_not_written(self):
        room = amqp.properties_room(FRAME_MAX)
        assert len(content(1, b"", bytes(room))) == FRAME_MAX
        with pytest.raises(AmqpError):
            content(1, b"", bytes(room + 1))

    @settings(seeded, max_examples=500)
    @given(st.lists(st.tuples(st.integers(0, 999), st.integers(0, 255)), min_size=1, max_size=3))
    def test_damage_raises_nothing_but_the_codec_error(self, damage):
        table = {"a": [1, {"b": Typed("D", [1, 2])}], "c": "d", "e": b"f"}
        stream = bytearray(
            amqp.method_frame(1, spec.Queue.Bind(0, "q", "e", "k", False, table))
            + amqp.deliver_frame(1, "c", 1, False, "e", "k")
            + content(
                1, b"x", amqp.PropertyEncoder().encode([{**table, "priority": "1"}], ["r"])[0]
            )
            + PUBLISH
            + content(1, b"")
        )
        for at, byte in damage:
            stream[at % len(stream)] = byte
        with suppress(AmqpError):
            commands = parse(bytes(stream))
            assert len(commands) <= 3
            for _, _, properties, _ in commands:
                amqp.decode_properties(properties or NO_PROPERTIES)

    @settings(seeded, max_examples=400)
    @given(st.sampled_from(sorted(spec.methods)), st.binary(max_size=24))
    def test_any_method_with_any_fields_is_read_or_refused(self, index, fields):
        with suppress(AmqpError):
            assert len(parse(frame(1, 1, struct.pack(">I", index) + fields))) <= 1
