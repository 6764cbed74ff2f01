"""Messages to and from the broker's frames."""

import base64
import itertools
import re
from collections.abc import Callable
from functools import lru_cache

from proxy.backends import marks
from proxy.backends.activemq.flavour import Flavour
from proxy.core.address import QUEUE, REPLY, TOPIC, Address
from proxy.core.message import GROUP, OWN_PREFIX, Headers, Message, as_text
from proxy.core.packing import pack
from proxy.core.replies import NativeReplies
from proxy.wire.stomp import header_lines, unescape

# The letters of the flags mark. A message has none if it lies on the broker just as it was sent.
_UNSTATED = "u"  # it has no `persistent` header that agrees with its durability
_TRANSIENT = "t"  # stored as persistent only to keep its place
_TEXT = "x"  # stored as bytes, being no UTF-8 text
_BYTES = "b"  # empty, so that Artemis does not show its type

# Classic drops the connection over a line of 10 KiB, or 1000 headers.
_MAX_VALUE_BYTES = 8800
_SHORT_VALUE = _MAX_VALUE_BYTES // 4
_MAX_HEADERS = 900
_CHECKED_FROM_BYTES = 40_000
_REMEMBERED = 4096
_PRIORITIES = frozenset("0123456789")
_BROKERS_OWN = re.compile(
    r"(ack|amq-msg-type|amqMessageId|browser|content-length|destination|destination-type|expires"
    r"|ingress-timestamp|message-id|original-destination|persistent|priority|receipt|redelivered"
    r"|reply-to|scheduledJobId|subscription|timestamp|transaction|transformation)\Z"
    rf"|_*AMQ|__HDR|JMS|{OWN_PREFIX}"
)
_WRITABLE = re.compile(r"[^\0\r\n:\\]{1,255}")
_RENAMED = OWN_PREFIX + "header-"
"""Goes before a name that the broker would act on, or overwrite."""


class _Renaming(dict[str, str]):
    """Remembers a function of header names, for less than a call costs."""

    def __init__(self, rename: Callable[[str], str]) -> None:
        self._rename = rename

    def __missing__(self, name: str) -> str:
        if len(self) >= _REMEMBERED:
            self.clear()
        self[name] = self._rename(name)
        return self[name]


@_Renaming
def _on_broker(name: str) -> str:
    """Empty for a header that cannot go as a line of its own."""
    if name == "persistent" or not _WRITABLE.fullmatch(name):
        return ""
    return _RENAMED + name if _BROKERS_OWN.match(name) else name


@_Renaming
def _as_given(name: str) -> str:
    """Empty for a header that is the broker's or the proxy's."""
    if name.startswith(_RENAMED):
        return name.removeprefix(_RENAMED)
    return "" if _BROKERS_OWN.match(name) else name


def _fits(value: str) -> bool:
    return "\0" not in value and len(header_lines({"": value}, "1.2").encode()) < _MAX_VALUE_BYTES


def _is_text(body: bytes) -> bool:
    try:
        return 0 not in body and (body.isascii() or bool(body.decode()))
    except UnicodeDecodeError:
        return False


def _types_mark(piece: int) -> str:
    return f"{marks.TYPES}-{piece}" if piece else marks.TYPES


def _with_the_rest(plain: dict[str, str], given: Headers, stated: bool) -> dict[str, str]:
    """Pack what cannot go as it is, and show native readers as much of that as can be."""
    headers = dict(itertools.islice(plain.items(), _MAX_HEADERS))
    rest = {name: value for name, value in given.items() if _on_broker[name] not in headers}
    if stated:
        del rest["persistent"]
    for name, value in rest.items():
        if _on_broker[name] and len(headers) < _MAX_HEADERS and _fits(text := as_text(value)):
            headers[_on_broker[name]] = text
    packed = base64.b64encode(pack(rest)).decode()
    for piece, start in enumerate(range(0, len(packed), _MAX_VALUE_BYTES)):
        headers[_types_mark(piece)] = packed[start : start + _MAX_VALUE_BYTES]
    return headers


_write_address = lru_cache(_REMEMBERED)(marks.write_address)


@lru_cache(_REMEMBERED)
def _read_address(escaped: str) -> Address | None:
    return marks.read_address(unescape(escaped))


class Codec:
    def __init__(self, flavour: Flavour, replies: NativeReplies, native_groups: bool) -> None:
        self._flavour = flavour
        self._replies = replies
        self._native_groups = native_groups
        self._reply_headers = lru_cache(_REMEMBERED)(self._find_reply_headers)

    def encode(self, message: Message, to: Address, persistent: bool, may_expire: bool) -> bytes:
        """A SEND frame but for its command and route. Raises `Invalid` if it is too large."""
        given, body = message.headers, message.body
        headers = {
            written: value
            for name, value in given.items()
            if (written := _on_broker[name])
            and type(value) is str
            and ((len(value) < _SHORT_VALUE and "\0" not in value) or _fits(value))
        }
        stated = given.get("persistent") == ("true" if message.durable else "false")
        if len(headers) + stated < len(given) or len(headers) > _MAX_HEADERS:
            headers = _with_the_rest(headers, given, stated)
        headers[marks.ID] = message.id
        if "priority" in given or GROUP in given:
            self._add_native_properties(headers)
        flags = "" if stated else _UNSTATED
        if persistent or message.durable:
            headers["persistent"] = "true"
            if not message.durable:
                flags += _TRANSIENT
        if not (message.text and _is_text(body)):
            headers["content-length"] = str(len(body))
            flags += _TEXT if message.text else "" if body else _BYTES
        if flags:
            headers[marks.FLAGS] = flags
        if message.destination != to:
            headers[marks.DESTINATION] = _write_address(message.destination)
        if message.expires:
            native = may_expire and 0 < message.expires < 2**63
            headers["expires" if native else marks.EXPIRES] = str(message.expires)
        if message.reply_to:
            headers.update(self._reply_headers(message.reply_to))
        head = header_lines(headers, "1.2").encode()
        if len(head) + len(body) > _CHECKED_FROM_BYTES:
            self._flavour.check_size(len(head), len(body))
        return b"%b\n%b\0" % (head, body)

    def _add_native_properties(self, headers: dict[str, str]) -> None:
        priority = headers.get(_on_broker["priority"], "")
        if self._flavour.carries_priority and priority in _PRIORITIES:
            headers["priority"] = priority
        if self._native_groups and (group := headers.get(_on_broker[GROUP])):
            headers[GROUP] = group

    def _find_reply_headers(self, reply_to: Address) -> dict[str, str]:
        headers = {marks.REPLY_TO: marks.write_address(reply_to)}
        if reply_to.exchange in (QUEUE, REPLY, TOPIC):
            headers["reply-to"] = self._replies.verify(reply_to.key) or self._flavour.reply_to(
                self._flavour.names.on_broker(reply_to.key), topic=reply_to.exchange == TOPIC
            )
        return headers

    def decode(self, frame: dict[str, str], body: bytes, lies_at: Address) -> Message:
        """`frame` has a MESSAGE's headers, still escaped."""
        id_ = frame.get(marks.ID)
        if id_ is None:
            return self._decode_native(frame, body, lies_at)
        headers: Headers = {
            given: unescape(value) if "\\" in value else value
            for name, value in frame.items()
            if (given := _as_given[name])
        }
        flags = frame.get(marks.FLAGS, "")
        durable = frame.get("persistent") == "true" and _TRANSIENT not in flags
        if _UNSTATED not in flags:
            headers["persistent"] = "true" if durable else "false"
        if marks.TYPES in frame:
            pieces = (frame.get(_types_mark(piece), "") for piece in itertools.count())
            headers.update(marks.read_types("".join(itertools.takewhile(bool, pieces))))
        expires = frame.get(marks.EXPIRES) or frame["expires"]
        return Message(
            unescape(id_) if "\\" in id_ else id_,
            (marks.DESTINATION in frame and _read_address(frame[marks.DESTINATION])) or lies_at,
            headers,
            body,
            _TEXT in flags or (_BYTES not in flags and self._flavour.is_text(frame)),
            durable,
            0 if expires == "0" else _read_number(expires),
            _read_address(frame[marks.REPLY_TO]) if marks.REPLY_TO in frame else None,
        )

    def _decode_native(self, frame: dict[str, str], body: bytes, lies_at: Address) -> Message:
        headers: Headers = {
            self._flavour.header_name(name): unescape(value)
            for name, value in frame.items()
            if name == "timestamp" or not _BROKERS_OWN.match(name)
        }
        durable = frame.get("persistent") == "true"
        headers["persistent"] = "true" if durable else "false"
        if frame.get("priority", "4") != "4":
            headers["priority"] = unescape(frame["priority"])
        if group := frame.get("_AMQ_GROUP_ID"):
            headers[GROUP] = unescape(group)
        reply_to = frame.get("reply-to")
        return Message(
            self._flavour.native_id(frame),
            lies_at,
            headers,
            body,
            self._flavour.is_text(frame),
            durable,
            _read_number(frame["expires"]),
            self._replies.sign(unescape(reply_to)) if reply_to else None,
        )


def _read_number(text: str) -> int:
    """0 for what a native producer made up."""
    return int(text) if text.isdecimal() and len(text) < 30 else 0
