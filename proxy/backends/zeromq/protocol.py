"""The hub protocol's encoding, as docs/backends/zeromq.md describes it. No sockets here."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from proxy.core import errors
from proxy.core.address import Address
from proxy.core.errors import Invalid, OverLimit, ProxyError
from proxy.core.message import Message, Typed
from proxy.core.packing import pack, unpack

VERSION = 1
DEFAULT_PORT = 5570
MAX_FRAME_BYTES = 256 * 1024 * 1024
TOPIC_CREDIT = 16 * 1024 * 1024
"""Bytes of topic messages that a proxy may be behind before their publishers are slowed."""
BEATS = 10
"""Heartbeats that may be missed in a row."""

_ATTACH_BYTES = 16 * 1024
_MAX_DEPTH = 200
_SCALARS = {str, int, float, bool, bytes, type(None)}
_ERRORS = {
    name: kind
    for name, kind in vars(errors).items()
    if isinstance(kind, type) and issubclass(kind, ProxyError)
}


class Command(NamedTuple):
    name: str
    id: int
    arguments: list[Any]
    attachments: list[bytes]


def encode(
    name: str, id_: int, arguments: Sequence[Any], attachments: Sequence[bytes] = ()
) -> list[bytes]:
    try:
        head = pack((name, id_, arguments, len(attachments)))
    except (ValueError, OverflowError) as problem:
        raise Invalid(f"cannot be sent to the hub: {problem}") from None
    frames = [head, *attachments]
    if max(map(len, frames)) > MAX_FRAME_BYTES:
        raise OverLimit(f"the hub takes at most {MAX_FRAME_BYTES} bytes at a time")
    return frames


def decode(frames: Sequence[bytes]) -> Iterator[Command]:
    rest = iter(frames)
    for head in rest:
        try:
            fields = unpack(head)
        except Exception:  # What msgpack raises depends on the damage.
            raise Invalid("a command is not MessagePack") from None
        if type(fields) is not list or list(map(type, fields)) != [str, int, list, int]:
            raise Invalid("a command is not [name, id, arguments, attachment count]")
        name, id_, arguments, count = fields
        attachments = list(islice(rest, min(max(count, 0), len(frames))))
        if len(attachments) != count:
            raise Invalid("a command lacks its attachments")
        yield Command(name, id_, arguments, attachments)


def write_error(error: ProxyError | None) -> tuple[str, str] | None:
    return (type(error).__name__, str(error)) if error else None


def read_error(fields: Sequence[str]) -> ProxyError:
    return _ERRORS.get(fields[0], ProxyError)(fields[1])


def _unchanged(address: Address) -> Address:
    return address


def write_batch(
    messages: Sequence[Message],
    attachments: list[bytes],
    respell_reply: Callable[[Address], Address] = _unchanged,
) -> list[Any]:
    """Columns, which are quick to check and to build from. Large bodies join `attachments`."""
    bodies: list[Any] = [message.body for message in messages]
    if max(map(len, bodies), default=0) >= _ATTACH_BYTES:
        attachments += [body for body in bodies if len(body) >= _ATTACH_BYTES]
        bodies = [body if len(body) < _ATTACH_BYTES else None for body in bodies]
    return [
        [message.id for message in messages],
        _write_addresses([message.destination for message in messages], _unchanged),
        [message.headers for message in messages],
        bodies,
        [message.text for message in messages],
        [message.durable for message in messages],
        [message.expires for message in messages],
        _write_addresses([message.reply_to for message in messages], respell_reply),
    ]


def read_batch(
    batch: list[Any],
    attachments: Iterator[bytes],
    respell_reply: Callable[[Address], Address] = _unchanged,
) -> list[Message]:
    """Trusts its input: the hub calls `check_batch` first."""
    ids, destinations, headers, bodies, text, durable, expires, replies = batch
    if None in bodies:
        bodies = [next(attachments) if body is None else body for body in bodies]
    destinations = _read_addresses(destinations, _unchanged)
    replies = _read_addresses(replies, respell_reply)
    return list(map(Message, ids, destinations, headers, bodies, text, durable, expires, replies))


def _write_addresses(
    addresses: Sequence[Address | None], respell: Callable[[Address], Address]
) -> list[Any]:
    """The distinct addresses, and which of them each message has."""
    if addresses and addresses.count(addresses[0]) == len(addresses):
        return [[addresses[0] and respell(addresses[0])], [0] * len(addresses)]
    places = {address: place for place, address in enumerate(dict.fromkeys(addresses))}
    return [[each and respell(each) for each in places], [places[each] for each in addresses]]


def _read_addresses(column: list[Any], respell: Callable[[Address], Address]) -> Iterator[Any]:
    distinct = [each and respell(Address(*each)) for each in column[0]]
    return map(distinct.__getitem__, column[1])


def check_batch(batch: Any) -> int:
    """Raise `Invalid` unless its messages are sound. Returns how many attachments it needs."""
    if not _is_list(batch, list) or len(batch) != 8:
        raise Invalid("a batch is not eight columns")
    ids, destinations, headers, bodies, text, durable, expires, replies = batch
    count = len(ids)
    sound = {
        "id": _is_list(ids, str),
        "destination": _are_addresses(destinations, count) and None not in destinations[0],
        "headers": len(headers) == count and _is_list(headers, dict) and _are_tables(headers, 0),
        "body": len(bodies) == count and _is_list(bodies, bytes, type(None)),
        "text": len(text) == count and _is_list(text, bool),
        "durable": len(durable) == count and _is_list(durable, bool),
        "expires": len(expires) == count and _is_list(expires, int),
        "reply-to": _are_addresses(replies, count),
    }
    if not all(sound.values()):
        raise Invalid(f"a batch has a bad {min(sound, key=sound.__getitem__)} column")
    return int(bodies.count(None))


def _is_list(values: Any, *kinds: type) -> bool:
    return type(values) is list and set(map(type, values)).issubset(kinds)


def _are_addresses(column: list[Any], count: int) -> bool:
    if len(column) != 2 or not _is_list(column, list):
        return False
    distinct, places = column
    return (
        len(places) == count
        and _is_list(places, int)
        and all(0 <= place < len(distinct) for place in set(places))
        and all(each is None or (_is_list(each, str) and len(each) == 2) for each in distinct)
    )


def _are_tables(tables: list[dict[Any, Any]], depth: int) -> bool:
    values = list(chain.from_iterable(map(dict.values, tables)))
    return _is_list(list(set().union(*tables)), str) and _are_values(values, depth)


def _are_values(values: list[Any], depth: int) -> bool:
    if _SCALARS.issuperset(map(type, values)):
        return True
    return depth < _MAX_DEPTH and all(_is_value(value, depth + 1) for value in values)


def _is_value(value: Any, depth: int) -> bool:
    match value:
        case list():
            return _are_values(value, depth)
        case dict():
            return _are_tables([value], depth)
        case Typed("D", number):
            return _is_list(number, int) and len(number) == 2 and 0 <= number[0] <= 255
        case Typed(kind, inner):
            return type(kind) is str and len(kind) == 1 and type(inner) in _SCALARS
    return type(value) in _SCALARS
