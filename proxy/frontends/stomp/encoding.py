"""Messages become MESSAGE frames."""

from functools import cache, lru_cache

from proxy.core.address import Address
from proxy.core.message import PROPERTIES, SHADOWED_PREFIX, Headers, Message, as_text
from proxy.frontends.stomp.dialects import Dialect
from proxy.wire.stomp import escape, header_lines

# Headers from other protocols may bear the names of the frame's own.
_FRAME_HEADERS = {
    "ack",
    "content-length",
    "delivery-count",
    "destination",
    "message-id",
    "receipt",
    "redelivered",
    "reply-to",
    "subscription",
}
_TROUBLESOME = _FRAME_HEADERS | {SHADOWED_PREFIX + name for name in PROPERTIES}


class Encoder:
    """Writes the part of a frame's head that is the same for every subscription of one style."""

    def __init__(self, dialect: Dialect, version: str, acknowledged: bool) -> None:
        self._dialect = dialect
        self._version = version
        self._acknowledged = acknowledged

    def head(self, message: Message, message_id: str, attempts: int) -> bytes:
        dialect, version = self._dialect, self._version
        headers = dialect.fill_in(message) if dialect.jms_headers else message.headers
        if not _TROUBLESOME.isdisjoint(headers):
            headers = _untangled(headers)
        try:
            lines = header_lines(headers, version)
        except TypeError:
            lines = header_lines({name: as_text(value) for name, value in headers.items()}, version)
        if message.reply_to is not None:
            lines += _reply_line(dialect, version, message.reply_to)
        again = dialect.first_delivery
        if attempts:
            again = f"redelivered:true\ndelivery-count:{attempts + 1}\n"
        if not message_id.replace("-", "").isalnum():
            message_id = escape(message_id, version)
        body = message.body
        has_length = dialect.always_gives_length or not message.text or 0 in body
        length = _length_line(len(body)) if has_length else ""
        ack = f"ack:{message_id}\n" if self._acknowledged else ""
        return f"message-id:{message_id}\n{ack}{again}{lines}{length}\n".encode("utf-8", "replace")


encoder_for = cache(Encoder)
_length_line = lru_cache(4096)("content-length:{}\n".format)


@lru_cache(4096)
def _reply_line(dialect: Dialect, version: str, address: Address) -> str:
    return f"reply-to:{escape(dialect.spell_reply(address), version)}\n"


def _untangled(headers: Headers) -> Headers:
    shadowed = {
        name.removeprefix(SHADOWED_PREFIX): headers[name]
        for name in _TROUBLESOME - _FRAME_HEADERS
        if name in headers
    }
    return shadowed | {name: value for name, value in headers.items() if name not in _TROUBLESOME}
