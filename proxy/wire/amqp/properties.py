"""Basic properties to and from a message's headers.

The well-known properties stand among the headers as text. `persistent` is the delivery mode:
`true` for 2 and `false` for 1. `reply_to` is kept apart, because each role has its own names.
"""

import re
import struct
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import repeat
from operator import itemgetter
from typing import Any, TypeAlias

from proxy.core.message import PROPERTIES, SHADOWED_PREFIX, Headers, Typed
from proxy.wire.amqp.errors import AmqpError
from proxy.wire.amqp.tables import encode_value, read_entries, short_string
from proxy.wire.memo import Memo

_TABLE, _REPLY_TO, _CLUSTER_ID = "(table)", "(reply-to)", "(cluster-id)"
_IN_WIRE_ORDER = (
    "content-type",
    "content-encoding",
    _TABLE,
    "persistent",
    "priority",
    "correlation-id",
    _REPLY_TO,
    "expiration",
    "amqp-message-id",
    "timestamp",
    "type",
    "user-id",
    "app-id",
    _CLUSTER_ID,
)
_FLAGS = {name: 0x8000 >> place for place, name in enumerate(_IN_WIRE_ORDER)}
_BEFORE_ALL = 0x10000
_NUMBER_BYTES = {"priority": 1, "timestamp": 8}
_TEXTS = PROPERTIES - {"persistent", *_NUMBER_BYTES}
_MODES = {"true": b"\2", "false": b"\1"}
_MODE_NAMES = {2: "true", 1: "false"}
_SHADOWED = re.compile(f"(?:{re.escape(SHADOWED_PREFIX)})*(?:{'|'.join(PROPERTIES)})")
_DIGITS = re.compile("0|[1-9][0-9]{0,19}")
_LENGTH = struct.Struct(">I")

Columns: TypeAlias = Mapping[str, Sequence[Any]]
"""For each header name, its value in each of several messages."""

_Written: TypeAlias = bytes | list[bytes]
"""What all of several messages have in some place, or what each has."""

_Place: TypeAlias = tuple[int, Callable[[Any], bytes], bytes]
"""A header's property flag (0 in the table), what writes its value, and its name in the table."""


def decode_properties(data: bytes, lenient: bool = False) -> tuple[Headers, str | None]:
    """The headers and `reply_to`. `lenient` leaves out a table that cannot be read."""
    headers: Headers = {}
    reply_to = None
    at = 2
    try:
        for name in _present[data[0] << 8 | data[1]]:
            if name in _TEXTS:
                start = at + 1
                at = start + data[at]
                try:
                    headers[name] = data[start:at].decode()
                except UnicodeDecodeError:
                    headers[name] = Typed("S", data[start:at])
            elif name == "persistent":
                if mode := _MODE_NAMES.get(data[at]):
                    headers[name] = mode
                at += 1
            elif name is _TABLE:
                try:
                    at = read_entries(data, at, headers, _header_names)
                except AmqpError:
                    if not lenient:
                        raise
                    headers = {name: headers[name] for name in headers if name in PROPERTIES}
                    at += 4 + _LENGTH.unpack_from(data, at)[0]
            elif name in _NUMBER_BYTES:
                start, at = at, at + _NUMBER_BYTES[name]
                headers[name] = str(int.from_bytes(data[start:at]))
            else:
                start, at = at + 1, at + 1 + data[at]
                if name is _REPLY_TO:
                    reply_to = data[start:at].decode("utf-8", "replace")
    except (IndexError, struct.error):
        at = -1
    if at != len(data):
        raise AmqpError("the message properties are malformed")
    return headers, reply_to


@Memo
def _present(flags: int) -> list[str]:
    """The properties that follow these flags."""
    if flags & 3:
        raise AmqpError("the message has unknown properties")
    return [name for name, flag in _FLAGS.items() if flags & flag]


@Memo
def _header_names(entry_name: bytes) -> str:
    name = entry_name.decode("utf-8", "replace")
    return SHADOWED_PREFIX + name if name in PROPERTIES or _is_shadowed(name) else name


def _is_shadowed(name: str) -> bool:
    return SHADOWED_PREFIX in name and _SHADOWED.fullmatch(name) is not None


def _write_text(value: Any) -> bytes:
    if type(value) is str:
        return short_string(value)
    if type(value) is Typed and value.kind == "S":
        return short_string(value.value)
    raise AmqpError("not text")


def _write_mode(value: Any) -> bytes:
    if type(value) is not str or value not in _MODES:
        raise AmqpError("not a delivery mode")
    return _MODES[value]


def _number_writer(width: int) -> Callable[[Any], bytes]:
    def write(value: Any) -> bytes:
        if type(value) is not str or not _DIGITS.fullmatch(value) or int(value) >> 8 * width:
            raise AmqpError("not a number that would read the same again")
        return int(value).to_bytes(width)

    return write


def _refuse(value: Any) -> bytes:
    raise AmqpError("withheld")


_WRITERS = {
    "persistent": _write_mode,
    "priority": _number_writer(1),
    "timestamp": _number_writer(8),
}


def _usual_place(name: str) -> _Place:
    if name in PROPERTIES:
        return _FLAGS[name], _WRITERS.get(name, _write_text), b""
    if _is_shadowed(name):
        name = name.removeprefix(SHADOWED_PREFIX)
    return 0, encode_value, short_string(name)


_usual_places = Memo(_usual_place)


def _in_the_table(misfits: Headers) -> Headers:
    """A property that does not fit its field is still shown; what no table can hold is not."""
    shown: Headers = {}
    for name in filter(PROPERTIES.__contains__, misfits):
        with suppress(AmqpError):
            encode_value(misfits[name])
            shown[SHADOWED_PREFIX + name] = misfits[name]
    return shown


def _write_all(write: Callable[[Any], bytes], values: Sequence[Any]) -> _Written:
    first = values[0]
    # Only texts that are equal are sure to be written alike: 1 equals True.
    if type(first) is str and values.count(first) == len(values):
        return write(first)
    return list(map(write, values))


def _joined(parts: Sequence[Any]) -> _Written:
    if list not in map(type, parts):
        return b"".join(parts)
    columns = [part if type(part) is list else repeat(part) for part in parts]
    return list(map(b"".join, zip(*columns, strict=False)))


def _with_length(tables: _Written) -> _Written:
    if isinstance(tables, bytes):
        return _LENGTH.pack(len(tables)) + tables
    return [_LENGTH.pack(len(table)) + table for table in tables]


@Memo
def _in_wire_order(flags: tuple[int, ...]) -> Callable[[dict[int, _Written]], Sequence[_Written]]:
    return itemgetter(*sorted(flags, reverse=True))


class PropertyEncoder:
    """Writes headers as properties and a table. One serves any number of connections.

    A header is a misfit if AMQP has no room for it (a `priority` of `high`, a 300-byte name) or
    if `withholds` says so of its name. `stow` turns a message's misfits into headers that fit.
    """

    def __init__(
        self,
        withholds: Callable[[str], bool] = lambda name: False,
        stow: Callable[[Headers], Headers] = _in_the_table,
    ) -> None:
        self._withholds = withholds
        self._stow = stow
        self._places = Memo(self._find_place)

    def encode(
        self, alike: Sequence[Headers], reply_to: Sequence[str] = (), own: Columns | None = None
    ) -> list[bytes]:
        """The properties of messages that have the same header names, in the same order.

        They are written a header at a time, so a value that all share is written once.
        `reply_to` has a name for each message, or for none.
        `own` headers are the caller's and never withheld. What they displace is a misfit.
        """
        fields: dict[int, _Written] = {0: b""}  # by flag; the spare makes `itemgetter` give a tuple
        entries: list[_Written] = []
        misfits: list[str] = []
        columns = zip(*map(dict.values, alike), strict=True)
        for name, values in zip(alike[0], columns, strict=True):
            try:
                flag, write, entry_name = self._places[name]
                written = _write_all(write, values)
            except AmqpError:
                if len(alike) > 1 and not self._withholds(name):  # It may fit in some of them.
                    return self._encode_singly(alike, reply_to, own or {})
                misfits.append(name)
                continue
            if flag:
                fields[flag] = written
            else:
                entries += (entry_name, written)
        for name, own_values in own.items() if own else ():
            flag, write, entry_name = _usual_places[name]
            if not flag:
                entries += (entry_name, _write_all(write, own_values))
                continue
            if flag in fields:
                misfits.append(name)
            fields[flag] = _write_all(write, own_values)
        if misfits and any(stowed := [self._stowed(each, misfits) for each in alike]):
            entries.append(stowed)
        if reply_to:
            fields[_FLAGS[_REPLY_TO]] = _write_all(short_string, reply_to)
        if entries:
            fields[_FLAGS[_TABLE]] = _with_length(_joined(entries))
        fields[_BEFORE_ALL] = sum(fields).to_bytes(2)
        written = _joined(_in_wire_order[tuple(fields)](fields))
        return written if isinstance(written, list) else [written] * len(alike)

    def _encode_singly(
        self, alike: Sequence[Headers], reply_to: Sequence[str], own: Columns
    ) -> list[bytes]:
        return [
            self.encode([headers], reply_to[at : at + 1], {name: [own[name][at]] for name in own})[
                0
            ]
            for at, headers in enumerate(alike)
        ]

    def _stowed(self, headers: Headers, misfits: list[str]) -> bytes:
        stowed = self._stow({name: headers[name] for name in misfits})
        return b"".join([_usual_places[name][2] + encode_value(stowed[name]) for name in stowed])

    def _find_place(self, name: str) -> _Place:
        return (0, _refuse, b"") if self._withholds(name) else _usual_place(name)
