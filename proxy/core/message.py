"""The one message model that every protocol and broker is translated to and from."""

from __future__ import annotations

import itertools
import json
import secrets
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, TypeAlias

from proxy.core.address import Address


@dataclass(frozen=True, slots=True)
class Typed:
    """A header value whose AMQP field type is not the one that its Python type implies.

    Implied are: str `S`, bool `t`, int `I` (`l` beyond 32 bits), float `d`, bytes `x`, None `V`,
    list `A` and dict `F`. A decimal (`D`) is `[scale, digits]`, a timestamp (`T`) is seconds,
    and a string that is not UTF-8 (`S`) is bytes.
    """

    kind: str
    value: Any


Value: TypeAlias = (
    "str | int | float | bool | bytes | Typed | list[Value] | dict[str, Value] | None"
)
Headers: TypeAlias = dict[str, Any]
"""Names to `Value`s, in the sender's order."""

PROPERTIES = frozenset(
    {
        "amqp-message-id",
        "app-id",
        "content-encoding",
        "content-type",
        "correlation-id",
        "expiration",
        "persistent",
        "priority",
        "timestamp",
        "type",
        "user-id",
    }
)
"""Well-known properties. They stand among the headers, as text, just as the sender gave them."""

SHADOWED_PREFIX = "amqp-header."
"""Goes before the name of an AMQP table entry that would be mistaken for a property."""

GROUP = "JMSXGroupID"
"""Messages with the same value in this header go to the same consumer."""

GROUP_SEQUENCE = "JMSXGroupSeq"
"""-1 closes the group: its next message may go to another consumer."""

OWN_PREFIX = "mqproxy-"
"""Starts the headers that the proxy keeps on a broker. Clients neither see nor set them."""

_OBJECT_BYTES = 450
_body = attrgetter("body")
_ID_PREFIX = "mqp-"
next_id = map(f"{_ID_PREFIX}{secrets.token_hex(6)}-".__add__, map(str, itertools.count(1))).__next__


@dataclass(slots=True, eq=False)
class Message:
    """Never changed once sent: queues and subscribers share one object. Use `changed`."""

    id: str
    """The same across redelivery and backends. From `next_id`, or else the native broker's."""
    destination: Address
    """Where its sender sent it, which routing does not alter."""
    headers: Headers
    body: bytes
    text: bool = False
    """Whether the body was sent as text: in STOMP, without `content-length`."""
    durable: bool = True
    expires: int = 0
    """Epoch milliseconds, or 0 for never."""
    reply_to: Address | None = None
    encoded: Any = None
    """A front end's latest encoding, so that a fan-out encodes once."""

    def changed(self, **changes: Any) -> Message:
        return replace(self, encoded=None, **changes)

    @property
    def is_native(self) -> bool:
        """Whether it was published straight to the broker and not through a proxy."""
        return not self.id.startswith(_ID_PREFIX)


def overhead(message: Message) -> int:
    """Roughly the bytes of memory that it takes beside its body."""
    try:
        return _OBJECT_BYTES + len("".join([*message.headers, *message.headers.values()]))
    except TypeError:
        return _OBJECT_BYTES + len(str(message.headers))


def approximate_size(messages: list[Message]) -> int:
    """Bytes of memory, taking the last message's headers as typical."""
    return sum(map(len, map(_body, messages))) + overhead(messages[-1]) * len(messages)


def plain(value: Value) -> Any:
    """The value without its wire type, fit for comparing and for JSON."""
    if isinstance(value, Typed):
        return value.value[1] / 10 ** value.value[0] if value.kind == "D" else plain(value.value)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    return value


def as_text(value: Value) -> str:
    """How a header value reads where there is only text."""
    value = plain(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
