"""Messages to and from the broker's frames."""

import base64
import itertools
import re
from functools import lru_cache

from proxy.backends import marks
from proxy.backends.activemq.flavour import Flavour
from proxy.core.address import QUEUE, REPLY, TOPIC, Address
from proxy.core.message import GROUP, OWN_PREFIX, Headers, Message, as_text
from proxy.core.packing import pack
from proxy.core.replies import NativeReplies
from proxy.wire.stomp import escape, escape_all, header_lines, unescape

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
_REMEMBERED_SHAPES = 256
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


@lru_cache(_REMEMBERED)
def _on_broker(name: str) -> str:
    """Empty for a header that cannot go as a line of its own."""
    if name == "persistent" or not _WRITABLE.fullmatch(name):
        return ""
    return _RENAMED + name if _BROKERS_OWN.match(name) else name


def _as_given(name: str) -> str:
    """Empty for a header that is the broker's or the proxy's."""
    if name.startswith(_RENAMED):
        return name.removeprefix(_RENAMED)
    return "" if _BROKERS_OWN.match(name) else name


def _fits(value: str) -> bool:
    if "\0" in value:
        return False
    return len(value) < _SHORT_VALUE or len(escape(value, "1.2").encode()) < _MAX_VALUE_BYTES


def _is_text(body: bytes) -> bool:
    try:
        return 0 not in body and (body.isascii() or bool(body.decode()))
    except UnicodeDecodeError:
        return False


def _types_mark(piece: int) -> str:
    return f"{marks.TYPES}-{piece}" if piece else marks.TYPES


@lru_cache(_REMEMBERED_SHAPES)
def _template(names: tuple[str, ...]) -> str | None:
    """Lines to fill with the values. None if there is a name that cannot have one."""
    lines = []
    for name in names:
        if written := _on_broker(name):
            lines.append(written.replace("%", "%%") + ":%s\n")
        elif name == "persistent":
            lines.append("%.0s")
        else:
            return None
    return "".join(lines) if len(lines) <= _MAX_HEADERS else None


def _given_lines(given: Headers, stated: bool) -> str:
    """`stated` if its `persistent` header goes without saying."""
    template, values = _template(tuple(given)), tuple(given.values())
    try:
        text = "".join(values)
    except TypeError:
        return _packed_lines(given, stated)
    misstated = not stated and "persistent" in given
    if template is None or misstated or len(text) >= _SHORT_VALUE or "\0" in text:
        return _packed_lines(given, stated)
    return template % escape_all(values, "1.2")


def _packed_lines(given: Headers, stated: bool) -> str:
    """Pack what cannot go as it is, and show native readers as much of that as can be."""
    headers: dict[str, str] = {}
    rest: Headers = {}
    for name, value in given.items():
        written, text = _on_broker(name), as_text(value)
        shown = written and len(headers) < _MAX_HEADERS and _fits(text)
        if shown:
            headers[written] = text
        if not (shown and type(value) is str):
            rest[name] = value
    if stated:
        del rest["persistent"]
    packed = base64.b64encode(pack(rest)).decode() if rest else ""
    for piece, start in enumerate(range(0, len(packed), _MAX_VALUE_BYTES)):
        headers[_types_mark(piece)] = packed[start : start + _MAX_VALUE_BYTES]
    return header_lines(headers, "1.2")


@lru_cache(_REMEMBERED)
def _destination_line(destination: Address) -> str:
    return header_lines({marks.DESTINATION: marks.write_address(destination)}, "1.2")


@lru_cache(_REMEMBERED)
def _read_address(escaped: str) -> Address | None:
    return marks.read_address(unescape(escaped))


class Codec:
    def __init__(self, flavour: Flavour, replies: NativeReplies, native_groups: bool) -> None:
        self._flavour = flavour
        self._replies = replies
        self._native_groups = native_groups
        self._reply_lines = lru_cache(_REMEMBERED)(self._find_reply_lines)
        self._layout = lru_cache(_REMEMBERED_SHAPES)(self._find_layout)

    def head(self, message: Message, to: Address, persistent: bool, may_expire: bool) -> bytes:
        """What lies between a SEND's route and its body. Raises `Invalid` if it is too large."""
        given, body = message.headers, message.body
        stated = given.get("persistent") == ("true" if message.durable else "false")
        lines = f"{_given_lines(given, stated)}{marks.ID}:{escape(message.id, '1.2')}\n"
        if "priority" in given or GROUP in given:
            lines += self._native_lines(given)
        flags = "" if stated else _UNSTATED
        if persistent or message.durable:
            lines += "persistent:true\n"
            if not message.durable:
                flags += _TRANSIENT
        if not (message.text and _is_text(body)):
            lines += f"content-length:{len(body)}\n"
            flags += _TEXT if message.text else "" if body else _BYTES
        if flags:
            lines += f"{marks.FLAGS}:{flags}\n"
        if message.destination != to:
            lines += _destination_line(message.destination)
        if message.expires:
            native = may_expire and 0 < message.expires < 2**63
            lines += f"{'expires' if native else marks.EXPIRES}:{message.expires}\n"
        if message.reply_to:
            lines += self._reply_lines(message.reply_to)
        head = (lines + "\n").encode()
        if len(head) + len(body) > _CHECKED_FROM_BYTES:
            self._flavour.check_size(len(head), len(body))
        return head

    def _native_lines(self, given: Headers) -> str:
        priority, group = as_text(given.get("priority", "")), as_text(given.get(GROUP, ""))
        lines = ""
        if self._flavour.carries_priority and priority in _PRIORITIES:
            lines += f"priority:{priority}\n"
        if self._native_groups and group and _fits(group):
            lines += f"{GROUP}:{escape(group, '1.2')}\n"
        return lines

    def _find_reply_lines(self, reply_to: Address) -> str:
        headers = {marks.REPLY_TO: marks.write_address(reply_to)}
        if reply_to.exchange in (QUEUE, REPLY, TOPIC):
            headers["reply-to"] = self._replies.verify(reply_to.key) or self._flavour.reply_to(
                self._flavour.names.on_broker(reply_to.key), topic=reply_to.exchange == TOPIC
            )
        return header_lines(headers, "1.2")

    def _find_layout(self, *names: str) -> tuple[list[tuple[str, str]], bool]:
        """The sender's headers, as written and as given, and whether the body is text."""
        given = [(name, _as_given(name)) for name in names if _as_given(name)]
        return given, self._flavour.is_text(names)

    def decode(self, frame: dict[str, str], body: bytes, lies_at: Address) -> Message:
        """`frame` has a MESSAGE's headers, still escaped."""
        given, is_text = self._layout(*frame)
        if not (id_ := frame.get(marks.ID)):
            return self._decode_native(frame, body, is_text, lies_at)
        headers: Headers = {}
        for written, name in given:
            value = frame[written]
            headers[name] = unescape(value) if "\\" in value else value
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
            _TEXT in flags or (is_text and _BYTES not in flags),
            durable,
            0 if expires == "0" else _read_number(expires),
            _read_address(frame[marks.REPLY_TO]) if marks.REPLY_TO in frame else None,
        )

    def _decode_native(
        self, frame: dict[str, str], body: bytes, is_text: bool, lies_at: Address
    ) -> Message:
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
            is_text,
            durable,
            _read_number(frame["expires"]),
            self._replies.sign(unescape(reply_to)) if reply_to else None,
        )


def _read_number(text: str) -> int:
    """0 for what a native producer made up."""
    return int(text) if text.isdecimal() and len(text) < 30 else 0
