"""Basic properties to and from a message's headers.

The well-known properties stand among the headers as text. `persistent` is the delivery mode:
`true` for 2 and `false` for 1. `reply_to` is kept apart, because each role has its own names.
"""

import re
import struct
from collections.abc import Callable
from functools import lru_cache
from operator import itemgetter
from typing import Any, TypeAlias

from proxy.core.message import PROPERTIES, SHADOWED_PREFIX, Headers, Typed
from proxy.wire.amqp.errors import AmqpError
from proxy.wire.amqp.tables import decode_table, encode_value, short_string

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
_TABLE_FLAG = _FLAGS[_TABLE]
_BEFORE_ALL = 0x10000
_NUMBER_BYTES = {"persistent": 1, "priority": 1, "timestamp": 8}
_MODES = {"true": b"\2", "false": b"\1"}
_MODE_NAMES = {2: "true", 1: "false"}
_SHADOWED = re.compile(f"(?:{re.escape(SHADOWED_PREFIX)})*(?:{'|'.join(PROPERTIES)})")
_DIGITS = re.compile("0|[1-9][0-9]{0,19}")
_LENGTH = struct.Struct(">I")
_REMEMBERED_NAMES = 1024

_Place: TypeAlias = tuple[int, Callable[[Any], bytes], bytes]
"""A header's property flag (0 in the table), what writes its value, and its name in the table."""


def decode_properties(data: bytes, lenient: bool = False) -> tuple[Headers, str | None]:
    """The headers and `reply_to`. `lenient` leaves out a table that cannot be read."""
    headers: Headers = {}
    table: Headers = {}
    reply_to = None
    at = 2
    try:
        for name, width in _present(data[:2]):
            if name == "persistent":
                if data[at] in _MODE_NAMES:
                    headers[name] = _MODE_NAMES[data[at]]
                at += 1
            elif width:
                headers[name] = str(int.from_bytes(data[at : at + width]))
                at += width
            elif name is _TABLE:
                try:
                    table, at = decode_table(data, at)
                except AmqpError:
                    if not lenient:
                        raise
                    at += 4 + _LENGTH.unpack_from(data, at)[0]
            else:
                start, at = at + 1, at + 1 + data[at]
                if name is _REPLY_TO:
                    reply_to = data[start:at].decode(errors="replace")
                elif name is not _CLUSTER_ID:
                    try:
                        headers[name] = data[start:at].decode()
                    except UnicodeDecodeError:
                        headers[name] = Typed("S", data[start:at])
    except (IndexError, struct.error):
        at = -1
    if at != len(data):
        raise AmqpError("the message properties are malformed")
    if not PROPERTIES.isdisjoint(table) or SHADOWED_PREFIX in "".join(table):
        table = {SHADOWED_PREFIX + k if _SHADOWED.fullmatch(k) else k: v for k, v in table.items()}
    headers.update(table)
    return headers, reply_to


@lru_cache(256)
def _present(flag_bytes: bytes) -> tuple[tuple[str, int], ...]:
    """The properties that follow these flags, each with its width if it is a number."""
    flags = int.from_bytes(flag_bytes)
    if flags & 3:
        raise AmqpError("the message has unknown properties")
    return tuple((name, _NUMBER_BYTES.get(name, 0)) for name in _FLAGS if flags & _FLAGS[name])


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


@lru_cache(_REMEMBERED_NAMES)
def _usual_place(name: str) -> _Place:
    if name in PROPERTIES:
        return _FLAGS[name], _WRITERS.get(name, _write_text), b""
    if _SHADOWED.fullmatch(name):
        name = name.removeprefix(SHADOWED_PREFIX)
    return 0, encode_value, short_string(name)


@lru_cache(256)
def _in_wire_order(*flags: int) -> Callable[[dict[int, bytes]], tuple[bytes, ...]]:
    return itemgetter(*sorted(flags, reverse=True))


def _in_the_table(misfits: Headers) -> Headers:
    """A property that does not fit its field is still shown; what no table can hold is not."""
    return {SHADOWED_PREFIX + name: value for name, value in misfits.items() if name in PROPERTIES}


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
        self._places: dict[str, _Place] = {}

    def encode(
        self, headers: Headers, reply_to: str | None = None, own: Headers | None = None
    ) -> bytes:
        """`own` headers are the caller's and never withheld. What they displace is a misfit."""
        fields = {0: b""}  # by flag, with a spare so that `itemgetter` always gives a tuple
        entries: list[bytes] = []
        misfits: Headers = {}
        places = self._places
        for name, value in headers.items():
            try:
                flag, write, entry_name = places.get(name) or self._find_place(name)
                if flag:
                    fields[flag] = write(value)
                else:
                    entries += (entry_name, write(value))
            except AmqpError:
                misfits[name] = value
        for name, value in own.items() if own else ():
            flag, write, entry_name = _usual_place(name)
            if not flag:
                entries += (entry_name, write(value))
                continue
            if flag in fields:
                misfits[name] = headers[name]
            fields[flag] = write(value)
        if misfits:
            for name, value in self._stow(misfits).items():
                entries += (_usual_place(name)[2], encode_value(value))
        if reply_to is not None:
            fields[_FLAGS[_REPLY_TO]] = short_string(reply_to)
        if entries:
            table = b"".join(entries)
            fields[_TABLE_FLAG] = _LENGTH.pack(len(table)) + table
        fields[_BEFORE_ALL] = sum(fields).to_bytes(2)
        return b"".join(_in_wire_order(*fields)(fields))

    def _find_place(self, name: str) -> _Place:
        place = _usual_place(name)
        if len(self._places) >= _REMEMBERED_NAMES:
            self._places.clear()
        self._places[name] = place = (0, _refuse, b"") if self._withholds(name) else place
        return place
