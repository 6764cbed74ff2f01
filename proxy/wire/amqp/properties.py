"""Basic properties to and from a message's headers.

The well-known properties stand among the headers as text. `persistent` is the delivery mode:
`true` for 2 and `false` for 1. `reply_to` is kept apart, because each role has its own names.
"""

import re
import struct
from collections.abc import Callable
from typing import Any, TypeAlias

from proxy.core.message import PROPERTIES, SHADOWED_PREFIX, Headers, Typed
from proxy.wire.amqp.errors import AmqpError
from proxy.wire.amqp.tables import OCTETS, encode_value, read_entries, short_string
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
_TABLE_FLAG, _REPLY_TO_FLAG = _FLAGS[_TABLE], _FLAGS[_REPLY_TO]
_TABLE_PLACE, _REPLY_TO_PLACE = _IN_WIRE_ORDER.index(_TABLE), _IN_WIRE_ORDER.index(_REPLY_TO)
_NO_FIELDS = [b""] * len(_IN_WIRE_ORDER)
_NUMBER_BYTES = {"priority": 1, "timestamp": 8}
_TEXTS = PROPERTIES - {"persistent", *_NUMBER_BYTES}
_MODES = {"true": b"\2", "false": b"\1"}
_MODE_NAMES = {2: "true", 1: "false"}
_SHADOWED = re.compile(f"(?:{re.escape(SHADOWED_PREFIX)})*(?:{'|'.join(PROPERTIES)})")
_DIGITS = re.compile("0|[1-9][0-9]{0,19}")
_LENGTH = struct.Struct(">I")
_FLAG_BYTES = struct.Struct(">H")

_Place: TypeAlias = tuple[int, int, Callable[[Any], bytes], bytes]
"""A header's flag and place among the properties, what writes its value, and its name in the
table. The flag is 0 for an entry of the table."""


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
    return SHADOWED_PREFIX + name if _SHADOWED.fullmatch(name) else name


def _write_text(value: Any) -> bytes:
    try:
        raw: bytes = value.encode() if type(value) is str else _undecoded(value)
        return OCTETS[len(raw)] + raw
    except (IndexError, UnicodeEncodeError):
        raise AmqpError("not a short text") from None


def _undecoded(value: Any) -> Any:
    if type(value) is Typed and value.kind == "S":
        return value.value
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
        return _FLAGS[name], _IN_WIRE_ORDER.index(name), _WRITERS.get(name, _write_text), b""
    if name.startswith(SHADOWED_PREFIX) and _SHADOWED.fullmatch(name):
        name = name.removeprefix(SHADOWED_PREFIX)
    return 0, _TABLE_PLACE, encode_value, short_string(name)


_usual_places = Memo(_usual_place)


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
        self._places = Memo(self._find_place)

    def encode(
        self, headers: Headers, reply_to: str | None = None, own: Headers | None = None
    ) -> bytes:
        """`own` headers are the caller's and never withheld. What they displace is a misfit."""
        fields = _NO_FIELDS.copy()
        entries: list[bytes] = []
        misfits: Headers = {}
        flags, places = 0, self._places
        for name, value in headers.items():
            try:
                flag, place, write, entry_name = places[name]
                if flag:
                    fields[place] = write(value)
                    flags += flag
                else:
                    entries += (entry_name, write(value))
            except AmqpError:
                misfits[name] = value
        for name, value in own.items() if own else ():
            flag, place, write, entry_name = _usual_places[name]
            if not flag:
                entries += (entry_name, write(value))
                continue
            if fields[place]:
                misfits[name] = headers[name]
            else:
                flags += flag
            fields[place] = write(value)
        if misfits:
            for name, value in self._stow(misfits).items():
                entries += (_usual_places[name][3], encode_value(value))
        if reply_to is not None:
            fields[_REPLY_TO_PLACE] = _write_text(reply_to)
            flags += _REPLY_TO_FLAG
        if entries:
            table = b"".join(entries)
            fields[_TABLE_PLACE] = _LENGTH.pack(len(table)) + table
            flags += _TABLE_FLAG
        return _FLAG_BYTES.pack(flags) + b"".join(fields)

    def _find_place(self, name: str) -> _Place:
        return (0, _TABLE_PLACE, _refuse, b"") if self._withholds(name) else _usual_place(name)
