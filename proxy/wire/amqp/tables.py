"""Field tables that keep their wire types, with the type letters as RabbitMQ reads them."""

import math
import struct
from collections.abc import Mapping
from typing import Any

from pika import spec

from proxy.core.message import Headers, Typed
from proxy.wire.amqp.errors import AmqpError
from proxy.wire.memo import Memo

MAX_NESTING = 32

_LENGTH = struct.Struct(">I")
_SIZED = struct.Struct(">cI")
_DECIMAL = struct.Struct(">Bi")
_NUMBERS = {
    kind: struct.Struct(">" + layout)
    for kind, layout in zip("tbBsUuIilLfdT", "?bBhhHiIqqfdQ", strict=True)
}
# RabbitMQ drops a connection that sends it these spellings of the same types.
_SPELLINGS = {"U": "s", "L": "l"}
_INT32 = range(-(2**31), 2**31)
_OCTETS = [bytes((number,)) for number in range(256)]
_STRING = ord("S")
_NAMES: Memo[bytes, str] = Memo(lambda raw: raw.decode(errors="replace"))


def short_string(text: str | bytes) -> bytes:
    try:
        raw = text.encode() if isinstance(text, str) else text
        return _OCTETS[len(raw)] + raw
    except (IndexError, ValueError):
        raise AmqpError("a name must be at most 255 bytes of UTF-8", spec.SYNTAX_ERROR) from None


def encode_table(table: Mapping[str, Any]) -> bytes:
    """The table with its length before it."""
    return encode_value(dict(table), 0)[1:]


def encode_value(value: Any, depth: int = 1) -> bytes:
    """The type letter and the value, for a value that lies within `depth` tables and arrays."""
    try:
        if isinstance(value, str):
            raw = value.encode()
            return _SIZED.pack(b"S", len(raw)) + raw
        kind, value = (value.kind, value.value) if type(value) is Typed else (_kind(value), value)
        if kind in _NUMBERS:
            if not math.isfinite(value):
                raise ValueError("RabbitMQ takes only finite numbers")
            return _SPELLINGS.get(kind, kind).encode() + _NUMBERS[kind].pack(value)
        if kind in ("S", "x"):
            return _sized(kind.encode(), value)
        if kind == "D":
            return b"D" + _DECIMAL.pack(*value)
        if kind == "V":
            return b"V"
        _check_depth(depth)
        if kind == "A":
            return _sized(b"A", b"".join([encode_value(item, depth + 1) for item in value]))
        if kind == "F":
            entries = [short_string(k) + encode_value(v, depth + 1) for k, v in value.items()]
            return _sized(b"F", b"".join(entries))
        raise ValueError("unknown type")
    except (ValueError, TypeError, OverflowError, struct.error) as problem:
        raise AmqpError(f"a field table cannot hold this: {problem}", spec.SYNTAX_ERROR) from None


def _sized(kind: bytes, raw: bytes) -> bytes:
    return _SIZED.pack(kind, len(raw)) + raw


def _kind(value: Any) -> str:
    if type(value) is int:
        return "I" if value in _INT32 else "l"
    return _IMPLIED.get(type(value), "")


_IMPLIED = {bool: "t", float: "d", bytes: "x", type(None): "V", list: "A", dict: "F"}


def _check_depth(depth: int) -> None:
    if depth > MAX_NESTING:
        raise AmqpError(f"field tables nest more than {MAX_NESTING} deep", spec.SYNTAX_ERROR)


def decode_table(data: bytes, at: int = 0) -> tuple[Headers, int]:
    """The table whose length stands at `at`, and where it ends."""
    table: Headers = {}
    return table, read_entries(data, at, table, _NAMES)


def read_entries(
    data: bytes, at: int, into: Headers, names: Mapping[bytes, str], depth: int = 1
) -> int:
    """Add a table's entries under the `names` for their own, and say where it ends."""
    try:
        end: int = at + 4 + _LENGTH.unpack_from(data, at)[0]
        at += 4
        while at < end:
            value_at = at + 1 + data[at]
            name = names[data[at + 1 : value_at]]
            into[name], at = _read_value(data, value_at, depth)
    except (IndexError, struct.error):
        at, end = 0, -1
    if at != end or end > len(data):
        raise AmqpError("a field table is cut short")
    return end


def _read_value(data: bytes, at: int, depth: int) -> tuple[Any, int]:
    """A value that runs past its table is noticed by the table."""
    if data[at] == _STRING:
        end = at + 5 + _LENGTH.unpack_from(data, at + 1)[0]
        try:
            return data[at + 5 : end].decode(), end
        except UnicodeDecodeError:
            return Typed("S", data[at + 5 : end]), end
    kind = chr(data[at])
    at += 1
    if layout := _NUMBERS.get(kind):
        (number,) = layout.unpack_from(data, at)
        kind = _SPELLINGS.get(kind, kind)
        return number if kind == _kind(number) else Typed(kind, number), at + layout.size
    if kind == "V":
        return None, at
    if kind == "D":
        return Typed("D", list(_DECIMAL.unpack_from(data, at))), at + _DECIMAL.size
    if kind not in "xAF":
        raise AmqpError(f"a field table holds the unknown type {kind!r}", spec.SYNTAX_ERROR)
    end = at + 4 + _LENGTH.unpack_from(data, at)[0]
    if kind == "x":
        return data[at + 4 : end], end
    _check_depth(depth)
    if kind == "F":
        table: Headers = {}
        return table, read_entries(data, at, table, _NAMES, depth + 1)
    items = []
    at += 4
    while at < end:
        item, at = _read_value(data, at, depth + 1)
        items.append(item)
    if at != end:
        raise IndexError
    return items, end
