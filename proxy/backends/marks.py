"""The proxy's own headers on a broker, for what that broker has no place of its own for.

These are a stored format: messages written by one release are read by later ones.
"""

import base64
import json
from collections.abc import Mapping

from proxy.core.address import Address
from proxy.core.message import OWN_PREFIX, Headers, as_text
from proxy.core.packing import pack, unpack

ID = OWN_PREFIX + "id"
DESTINATION = OWN_PREFIX + "destination"
"""Only where the message was sent to somewhere other than where it lies."""
REPLY_TO = OWN_PREFIX + "reply-to"
EXPIRES = OWN_PREFIX + "expires"
FLAGS = OWN_PREFIX + "flags"
TYPES = OWN_PREFIX + "types"


def write_address(address: Address) -> str:
    return json.dumps(address, ensure_ascii=False, separators=(",", ":"))


def read_address(text: str) -> Address | None:
    """None for what a native producer made up."""
    try:
        exchange, key = json.loads(text)
    except (ValueError, TypeError, RecursionError):
        return None
    return Address(exchange, key) if isinstance(exchange, str) and isinstance(key, str) else None


def flatten(headers: Headers) -> dict[str, str]:
    """A copy for a broker that holds only text, with one more header to restore the types."""
    typed = {name: value for name, value in headers.items() if type(value) is not str}
    if not typed:
        return headers.copy()
    texts = {name: as_text(value) for name, value in typed.items()}
    return {**headers, **texts, TYPES: base64.b64encode(pack(typed)).decode()}


def read_types(text: str) -> Mapping[str, object]:
    """The typed values in a `TYPES` header, to update the text ones with. Empty if damaged."""
    try:
        typed = unpack(base64.b64decode(text))
        as_text(typed)
    except Exception:  # Whatever a native producer wrote must not stop the queue.
        return {}
    return typed if isinstance(typed, dict) else {}
