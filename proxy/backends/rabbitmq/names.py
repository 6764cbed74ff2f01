"""A tenant's names as they lie on the broker."""

import hashlib
from urllib.parse import quote, unquote

from proxy.core.address import MAX_NAME_BYTES, RESERVED_PREFIX, Address

_ESCAPED = RESERVED_PREFIX + "escaped."
_HASHED = RESERVED_PREFIX + "hashed."


class Names:
    def __init__(self, prefix: str) -> None:
        self.prefix = prefix

    def queue(self, name: str) -> str:
        native = self.prefix + name
        # The broker keeps `amq.` for itself, but its own `amq.gen-` queues must stay in reach.
        reserved = native.startswith("amq.") and not native.startswith("amq.gen-")
        return self._native(name, escape=reserved or not name)

    def exchange(self, name: str) -> str:
        return self._native(name, escape=False) if name else ""

    def route(self, address: Address) -> tuple[str, str]:
        """The exchange and the routing key."""
        exchange, key = address
        return (self.exchange(exchange), key) if exchange else ("", self.queue(key))

    def own(self, native: str) -> str | None:
        """The tenant's name for a queue or exchange. None if it is foreign or was hashed."""
        name = native.removeprefix(self.prefix)
        if not native.startswith(self.prefix) or name.startswith(_HASHED):
            return None
        return unquote(name.removeprefix(_ESCAPED)) if name.startswith(_ESCAPED) else name

    def shown(self, native: str) -> str:
        """The tenant's name if there is one, and else the broker's."""
        name = self.own(native)
        return native if name is None else name

    def address(self, exchange: str, key: str) -> Address:
        return Address(self.shown(exchange), key) if exchange else Address("", self.shown(key))

    def _native(self, name: str, escape: bool) -> str:
        # RabbitMQ silently drops line ends from the names that it is given.
        escape = escape or "\n" in name or "\r" in name or name.startswith((_ESCAPED, _HASHED))
        native = self.prefix + (_ESCAPED + quote(name) if escape else name)
        if len(native.encode()) <= MAX_NAME_BYTES:
            return native
        return self.prefix + _HASHED + hashlib.sha256(name.encode()).hexdigest()
