"""Messages as MessagePack, for the proxy's own files and sockets. This is a stored format."""

from collections.abc import Sequence
from typing import Any

import msgpack

from proxy.core.address import Address
from proxy.core.message import Message, Typed

_TYPED = 1


def pack(value: Any) -> bytes:
    """Serialise plain data, which may hold `Typed` values."""
    packed: bytes = msgpack.packb(value, default=_pack_typed)
    return packed


def unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, ext_hook=_unpack_typed)


def pack_messages(messages: Sequence[Message]) -> bytes:
    return pack(
        [
            (m.id, m.destination, m.headers, m.body, m.text, m.durable, m.expires, m.reply_to)
            for m in messages
        ]
    )


def unpack_messages(data: bytes) -> list[Message]:
    return [
        Message(id_, Address(*to), headers, body, text, durable, expires, reply and Address(*reply))
        for id_, to, headers, body, text, durable, expires, reply in unpack(data)
    ]


def _pack_typed(value: Typed) -> Any:
    return msgpack.ExtType(_TYPED, pack([value.kind, value.value]))


def _unpack_typed(code: int, data: bytes) -> Typed:
    # No hook here: a typed value never holds another, so hostile input cannot nest them.
    return Typed(*msgpack.unpackb(data))
