"""Messages as plain Kafka records, and back. This is a stored format.

Requests follow the convention that Spring for Apache Kafka made common: the worker writes its
answer to the topic named in one header, and copies the correlation header unchanged.
"""

import base64
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import quote, unquote

from proxy.backends import marks
from proxy.backends.kafka.names import Names
from proxy.core.address import QUEUE, REPLY, TOPIC, Address, is_temporary
from proxy.core.message import GROUP, OWN_PREFIX, Headers, Message, as_text
from proxy.core.replies import NativeReplies

Record: TypeAlias = Any
"""A `confluent_kafka.Message`, whose declared types allow for much that a fetch never returns."""

REPLY_TOPIC = "kafka_replyTopic"
REPLY_PARTITION = "kafka_replyPartition"
CORRELATION = "kafka_correlationId"
TOPIC_NAME = OWN_PREFIX + "topic"
QUEUE_NAME = OWN_PREFIX + "queue"
ANY_PARTITION = -1

_CONVENTION = frozenset({REPLY_TOPIC, REPLY_PARTITION, CORRELATION})
_ESCAPED = OWN_PREFIX + "header-"
_SPECIAL = (OWN_PREFIX, *_CONVENTION)
_CORRELATION_ID = "correlation-id"
_TOKEN = "mqproxy:"
_FLAGS = {(True, True): "text", (False, False): "transient", (True, False): "text,transient"}

# A caller's requests all bear the same addresses.
_write_address = lru_cache(1024)(marks.write_address)
_read_address = lru_cache(1024)(marks.read_address)
_quote = lru_cache(1024)(quote)


class Route(NamedTuple):
    """Where the records for an address go, and the headers that take them the rest of the way."""

    topic: str
    partition: int = ANY_PARTITION
    headers: tuple[tuple[str, str | bytes], ...] = ()


def native_route(raw: str) -> Route:
    """The way back to a native caller, from `TOPIC[:PARTITION][ CORRELATION]`."""
    place, *correlation = raw.split(" ")
    topic, _, partition = place.partition(":")
    headers = tuple((CORRELATION, base64.b64decode(each)) for each in correlation)
    return Route(topic, int(partition or ANY_PARTITION), headers)


class Records:
    def __init__(
        self, names: Names, replies: NativeReplies, queue_topic: Callable[[str], str]
    ) -> None:
        self._names = names
        self._replies = replies
        self._queue_topic = queue_topic

    def route(self, address: Address) -> Route:
        """For a queue or a topic."""
        exchange, name = address
        if exchange == TOPIC:
            if name in self._names.mapped:
                return Route(self._names.mapped[name])
            return Route(self._names.topics, headers=((TOPIC_NAME, name),))
        if is_temporary(name):
            return Route(self._names.replies, headers=((QUEUE_NAME, name),))
        return Route(self._queue_topic(name))

    def headers(self, message: Message, address: Address, route: Route) -> list[tuple[str, Any]]:
        texts = marks.flatten(message.headers)
        headers: list[tuple[str, Any]] = list(texts.items())
        # A client must not be able to point a native worker at a topic of its choice.
        # And librdkafka would cut a name short at a NUL.
        if not _CONVENTION.isdisjoint(texts) or "\0" in "".join(texts):
            headers = [
                (_ESCAPED + quote(name) if name in _CONVENTION or "\0" in name else name, value)
                for name, value in headers
            ]
        headers.append((marks.ID, message.id))
        if message.text or not message.durable:
            headers.append((marks.FLAGS, _FLAGS[message.text, message.durable]))
        if message.destination != address:
            headers.append((marks.DESTINATION, _write_address(message.destination)))
        if message.expires:
            headers.append((marks.EXPIRES, str(message.expires)))
        if message.reply_to is not None:
            headers.append((marks.REPLY_TO, _write_address(message.reply_to)))
            headers += self._ask_for_reply(message.reply_to, texts.get(_CORRELATION_ID))
        headers += route.headers  # Last, because among repeated headers the last one counts.
        return headers

    def _ask_for_reply(self, reply_to: Address, correlation: str | None) -> list[tuple[str, Any]]:
        if reply_to.exchange not in (QUEUE, REPLY, TOPIC):
            return []
        if raw := self._replies.verify(reply_to.key):
            route = native_route(raw)
            headers = [(REPLY_TOPIC, route.topic), *route.headers]
            if route.partition != ANY_PARTITION:
                headers.append((REPLY_PARTITION, route.partition.to_bytes(4)))
            return headers
        route = self.route(reply_to)
        if route.headers:  # The topic is a shared one, and a worker echoes nothing but this.
            token = _TOKEN + _quote(reply_to.key)
            correlation = token if correlation is None else f"{token}:{correlation}"
        if correlation is None:
            return [(REPLY_TOPIC, route.topic)]
        return [(REPLY_TOPIC, route.topic), (CORRELATION, correlation)]

    def message(self, record: Record, address: Address, topic_id: str) -> Message:
        """Never fails, whatever a native producer wrote."""
        headers: Headers = {}
        special: Headers = {}
        for name, value in _headers_of(record):
            try:
                text = value.decode()
            except (AttributeError, UnicodeDecodeError):
                text = value
            if not name.startswith(_SPECIAL):
                headers[name] = text
            elif name.startswith(_ESCAPED):
                headers[unquote(name.removeprefix(_ESCAPED))] = text
            elif name in _CONVENTION:
                special[name] = value
            elif not name.startswith(OWN_PREFIX):
                headers[name] = text
            elif type(text) is str:
                special[name] = text
        message = Message(special.pop(marks.ID, ""), address, headers, record.value() or b"")
        if not message.id:
            message.id = f"kafka-{topic_id}-{record.partition()}-{record.offset()}"
            self._read_native(message, record.key(), special)
        elif special:
            _read_marks(message, special)
        return message

    def _read_native(self, message: Message, key: bytes | None, special: Headers) -> None:
        if key:
            message.headers.setdefault(GROUP, _text_or_bytes(key))
        correlation = special.get(CORRELATION)
        if topic := special.get(REPLY_TOPIC):
            chosen = special.get(REPLY_PARTITION) or b""
            partition = int.from_bytes(chosen, signed=True) if len(chosen) == 4 else ANY_PARTITION
            raw = quote(topic) if partition < 0 else f"{quote(topic)}:{partition}"
            if correlation is not None:
                raw += " " + base64.b64encode(correlation).decode()
            message.reply_to = self._replies.sign(raw)
        if correlation is not None:
            token = _read_token(correlation)
            own = _text_or_bytes(correlation) if token is None else token[1]
            if isinstance(own, str):
                message.headers.setdefault(_CORRELATION_ID, own)


def key_of(message: Message) -> str | None:
    group = message.headers.get(GROUP)
    return None if group is None else as_text(group)


def addressee(record: Record, header: str) -> str | None:
    """Which topic or temporary queue a record on a shared Kafka topic is for."""
    headers = dict(_headers_of(record))
    name: bytes | None = headers.get(header)
    if name is not None:
        return name.decode(errors="replace")
    token = _read_token(headers.get(CORRELATION) or b"")
    return None if token is None else token[0]


def _headers_of(record: Record) -> list[tuple[str, Any]]:
    try:
        return record.headers() or []
    except (UnicodeDecodeError, SystemError):  # One name is not UTF-8, and the library gives up.
        return []


def _read_marks(message: Message, special: Headers) -> None:
    if flags := special.get(marks.FLAGS):
        message.text = "text" in flags
        message.durable = "transient" not in flags
    if destination := special.get(marks.DESTINATION):
        message.destination = _read_address(destination) or message.destination
    if (expires := special.get(marks.EXPIRES)) and expires.isdecimal() and len(expires) <= 20:
        message.expires = int(expires)
    if reply_to := special.get(marks.REPLY_TO):
        message.reply_to = _read_address(reply_to)
    if types := special.get(marks.TYPES):
        message.headers.update(marks.read_types(types))


def _read_token(correlation: bytes) -> tuple[str, str | None] | None:
    """The name that a reply is for, and the caller's own correlation id."""
    text = correlation.decode(errors="replace")
    if not text.startswith(_TOKEN):
        return None
    name, colon, own = text.removeprefix(_TOKEN).partition(":")
    return unquote(name), own if colon else None


def _text_or_bytes(value: bytes) -> str | bytes:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value
