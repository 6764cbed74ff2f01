"""Methods to and from their bytes, and the frames that carry them and their content."""

import copy
import struct
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from pika import spec

from proxy.wire.amqp.errors import AmqpError
from proxy.wire.amqp.tables import decode_table, encode_table, short_string
from proxy.wire.memo import Memo

PROTOCOL_HEADER = b"AMQP\x00\x00\x09\x01"
HEARTBEAT = b"\x08\x00\x00\x00\x00\x00\x00\xce"
FRAME_OVERHEAD = 8

Pieces: TypeAlias = list[bytes | memoryview]
"""Bytes that are yet to be joined, so that a body is copied once."""

_HEADER, _BODY, _END = spec.FRAME_HEADER, spec.FRAME_BODY, b"\xce"
_METHOD_FRAME = struct.Struct(">BHII")
_ACK_FRAME = struct.Struct(">BHIIQ?c")
_HEADER_FRAME = struct.Struct(">BHIHxxQ")
_NEXT_FRAME = struct.Struct(">cBHI")
_INDEX = struct.Struct(">I")
_TAG_AND_BIT = struct.Struct(">QB")
_CONTENT_HEADER_BYTES = 12
_PUBLISH, _DELIVER, _ACK = (
    m.INDEX for m in (spec.Basic.Publish, spec.Basic.Deliver, spec.Basic.Ack)
)
_BINARY_FIELDS = ("response", "challenge", "mechanisms", "locales", "channel_id")
_REMEMBERED_ROUTES = 4096
_new = tuple.__new__  # a third of the time that calling a NamedTuple takes


class Publish(NamedTuple):
    exchange: str
    routing_key: str
    mandatory: bool
    immediate: bool


class Deliver(NamedTuple):
    """Without its tag, which only counts a channel's deliveries from 1."""

    consumer_tag: str
    redelivered: bool
    exchange: str
    routing_key: str


class Ack(NamedTuple):
    delivery_tag: int
    multiple: bool


def publish_frame(channel: int, exchange: str, routing_key: str, mandatory: bool) -> bytes:
    route = _write_names(exchange, routing_key)
    head = _METHOD_FRAME.pack(spec.FRAME_METHOD, channel, len(route) + 7, _PUBLISH)
    return b"%b\0\0%b%c\xce" % (head, route, mandatory)


def deliver_frame(
    channel: int, consumer_tag: str, tag: int, redelivered: bool, exchange: str, routing_key: str
) -> bytes:
    before, after = _around_tag(channel, consumer_tag, exchange, routing_key)
    return before + _TAG_AND_BIT.pack(tag, redelivered) + after


@lru_cache(_REMEMBERED_ROUTES)
def _around_tag(channel: int, consumer_tag: str, exchange: str, key: str) -> tuple[bytes, bytes]:
    consumer, route = _write_names(consumer_tag), _write_names(exchange, key)
    head = _METHOD_FRAME.pack(spec.FRAME_METHOD, channel, len(consumer) + len(route) + 13, _DELIVER)
    return head + consumer, route + _END


def ack_frame(channel: int, tag: int, multiple: bool) -> bytes:
    return _ACK_FRAME.pack(spec.FRAME_METHOD, channel, 13, _ACK, tag, multiple, _END)


def method_frame(channel: int, method: Any) -> bytes:
    """The frame for a method of `spec`. Its `arguments` may hold `Typed` values."""
    payload = _fields(method)
    if hasattr(method, "arguments"):
        payload += encode_table(method.arguments or {})
    head = _METHOD_FRAME.pack(spec.FRAME_METHOD, channel, len(payload) + 4, method.INDEX)
    return head + payload + _END


def properties_room(frame_max: int) -> int:
    """How long encoded properties may be: they cannot be split over frames."""
    return frame_max - FRAME_OVERHEAD - _CONTENT_HEADER_BYTES


def add_content(out: Pieces, channel: int, properties: bytes, body: bytes, frame_max: int) -> None:
    """Append the frames that follow a publish, deliver, return or get-ok."""
    size, room = len(body), frame_max - FRAME_OVERHEAD
    length = len(properties) + _CONTENT_HEADER_BYTES
    if length > room:
        raise AmqpError(f"the headers take {length} bytes, and a frame holds {room}")
    head = _HEADER_FRAME.pack(_HEADER, channel, length, 60, size)
    if 0 < size <= room:
        out += (head, properties, _NEXT_FRAME.pack(_END, _BODY, channel, size), body, _END)
        return
    out += (head, properties)
    view = memoryview(body)
    for start in range(0, size, room):
        part = view[start : start + room]
        out += (_NEXT_FRAME.pack(_END, _BODY, channel, len(part)), part)
    out.append(_END)


def decode_method(payload: bytes) -> Any:
    try:
        (index,) = _INDEX.unpack_from(payload)
        if index == _DELIVER:
            tag_at = 5 + payload[4]
            return _delivers[payload[4:tag_at] + payload[tag_at + 8 :]]
        if index == _ACK:
            tag, bits = _TAG_AND_BIT.unpack(payload[4:])
            return _new(Ack, (tag, bits & 1 == 1))
        if index == _PUBLISH:
            return _publishes[payload]
    except (IndexError, ValueError, struct.error):
        raise AmqpError("a method frame is malformed") from None
    return _decode_with_pika(index, payload[4:])


@lru_cache(_REMEMBERED_ROUTES)
def _write_names(*names: str) -> bytes:
    return b"".join(map(short_string, names))


def _read_deliver(fields: bytes) -> Deliver:
    """A broker passes on any bytes as a key, so none are refused."""
    bits_at = 1 + fields[0]
    names = _split_names(fields[:bits_at] + fields[bits_at + 1 :], 3)
    consumer, exchange, key = (raw.decode(errors="replace") for raw in names)
    return Deliver(consumer, bool(fields[bits_at] & 1), exchange, key)


def _read_publish(payload: bytes) -> Publish:
    exchange, key = _split_names(payload[6:-1], 2)
    return Publish(exchange.decode(), key.decode(), bool(payload[-1] & 1), bool(payload[-1] & 2))


_delivers = Memo(_read_deliver, _REMEMBERED_ROUTES)
_publishes = Memo(_read_publish, _REMEMBERED_ROUTES)


def _split_names(data: bytes, count: int) -> list[bytes]:
    names, at = [], 0
    for _ in range(count):
        start, at = at + 1, at + 1 + data[at]
        names.append(data[start:at])
    if at != len(data):
        raise ValueError
    return names


def _decode_with_pika(index: int, fields: bytes) -> Any:
    if index not in spec.methods:
        raise AmqpError(f"unknown method {index >> 16}.{index & 0xFFFF}", spec.COMMAND_INVALID)
    method: Any = spec.methods[index]()
    try:
        # pika takes a last string that is cut short; with the spare byte its length gives it away.
        method.decode(fields + b"\0")
    except Exception:  # pika lets whatever it stumbles over escape
        raise AmqpError(f"{method.NAME} is malformed") from None
    for name, value in vars(method).items():
        if isinstance(value, bytes) and name not in _BINARY_FIELDS:
            if name != "reply_text":
                raise AmqpError(f"{method.NAME}: {name} is not UTF-8", spec.SYNTAX_ERROR)
            # RabbitMQ shortens its explanations in mid-character.
            method.reply_text = value.decode(errors="ignore")
            return method
    if isinstance(method, spec.Connection.Start | spec.Connection.StartOk):
        return method
    end = len(_fields(method))
    if hasattr(method, "arguments"):  # Read again, as pika does not keep the types.
        method.arguments, end = decode_table(fields, end)
    if end != len(fields):
        raise AmqpError(f"{method.NAME} is malformed")
    return method


def _fields(method: Any) -> bytes:
    """All but the `arguments` table, which always comes last."""
    has_table = hasattr(method, "arguments")
    if has_table:
        method = copy.copy(method)
        method.arguments = None
    try:
        fields = b"".join(method.encode())
    except Exception as problem:
        reason = f"{method.NAME} cannot be written: {type(problem).__name__}"
        raise AmqpError(reason, spec.SYNTAX_ERROR) from None
    return fields[:-4] if has_table else fields
