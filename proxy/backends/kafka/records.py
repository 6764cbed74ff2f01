"""Messages as plain Kafka records, and back. This is a stored format.

Requests follow the convention that Spring for Apache Kafka made common: the worker writes its
answer to the topic named in one header, and copies the correlation header unchanged.
"""

import base64
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import chain, groupby
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import quote, unquote

from proxy.backends import marks
from proxy.backends.kafka.names import Names
from proxy.core.address import QUEUE, REPLY, TOPIC, Address, is_temporary
from proxy.core.message import GROUP, OWN_PREFIX, Headers, Message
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
_MEANINGFUL = _CONVENTION | {marks.DESTINATION, marks.EXPIRES, marks.REPLY_TO, marks.TYPES}
_ALWAYS_TAKEN = frozenset({marks.ID, marks.FLAGS})
_SPENT = _CONVENTION | {TOPIC_NAME, QUEUE_NAME}
_CORRELATION_ID = "correlation-id"
_TOKEN = "mqproxy:"
_FLAGS = {(True, True): "text", (False, False): "transient", (True, False): "text,transient"}
_READ_FLAGS: dict[object, tuple[bool, bool]] = {text: flags for flags, text in _FLAGS.items()}
_marked_fields = attrgetter("text", "durable", "destination", "expires", "reply_to")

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

    def headers(self, messages: list[Message], address: Address, route: Route) -> list[Headers]:
        """Each message's, as text. Marks that neighbours have in common are made once."""
        tables: list[Headers] = []
        for _, group in groupby(messages, _marked_fields):
            alike = list(group)
            common, token = self._marks(alike[0], address)
            common.update(route.headers)
            run = [
                {**headers, marks.ID: message.id, **common}
                for message, headers in zip(alike, _storable(alike), strict=True)
            ]
            if token is not None and CORRELATION not in common:
                _correlate(run, token)
            tables += run
        return tables

    def _marks(self, message: Message, address: Address) -> tuple[Headers, str | None]:
        """And for a request, what must start the correlation that a worker echoes."""
        found: Headers = {}
        if message.text or not message.durable:
            found[marks.FLAGS] = _FLAGS[message.text, message.durable]
        if message.destination != address:
            found[marks.DESTINATION] = _write_address(message.destination)
        if message.expires:
            found[marks.EXPIRES] = str(message.expires)
        if (reply_to := message.reply_to) is None:
            return found, None
        found[marks.REPLY_TO] = _write_address(reply_to)
        if reply_to.exchange not in (QUEUE, REPLY, TOPIC):
            return found, None
        if raw := self._replies.verify(reply_to.key):
            route = native_route(raw)
            found.update([(REPLY_TOPIC, route.topic), *route.headers])
            if route.partition != ANY_PARTITION:
                found[REPLY_PARTITION] = route.partition.to_bytes(4)
            return found, None
        route = self.route(reply_to)
        found[REPLY_TOPIC] = route.topic
        # On a shared topic, nothing but the correlation can tell whom the answer is for.
        return found, _TOKEN + _quote(reply_to.key) if route.headers else ""

    def messages(
        self, records: Iterable[Record], addresses: Iterable[Address], topic_id: str
    ) -> list[Message]:
        """Never fails, whatever a native producer wrote."""
        messages = []
        names: dict[str, str] = {}
        shared = names.setdefault  # One string for each name keeps a batch small.
        for record, address in zip(records, addresses, strict=False):
            headers: Headers = {}
            for name, value in _headers_of(record):
                try:
                    headers[shared(name, name)] = value.decode()
                except (AttributeError, UnicodeDecodeError):
                    headers[shared(name, name)] = value
            identity = headers.pop(marks.ID, None)
            text, durable = _READ_FLAGS.get(headers.pop(marks.FLAGS, None), (False, True))
            if identity and type(identity) is str:
                message = Message(identity, address, headers, record.value() or b"", text, durable)
            else:
                identity = f"kafka-{topic_id}-{record.partition()}-{record.offset()}"
                message = Message(identity, address, headers, record.value() or b"")
                self._read_native(message, record)
            messages.append(message)
        special = {name for name in names if name.startswith(OWN_PREFIX) or name in _CONVENTION}
        if special := special - _ALWAYS_TAKEN:
            _read_marks(messages, special)
        return messages

    def _read_native(self, message: Message, record: Record) -> None:
        headers = message.headers
        if key := record.key():
            headers.setdefault(GROUP, _text_or_bytes(key))
        if _MEANINGFUL.isdisjoint(headers):
            return
        for name in _MEANINGFUL:
            headers.pop(name, None)
        given = dict(_headers_of(record))
        correlation = given.get(CORRELATION)
        if topic := given.get(REPLY_TOPIC):
            chosen = given.get(REPLY_PARTITION) or b""
            partition = int.from_bytes(chosen, signed=True) if len(chosen) == 4 else ANY_PARTITION
            raw = quote(topic) if partition < 0 else f"{quote(topic)}:{partition}"
            if correlation is not None:
                raw += " " + base64.b64encode(correlation).decode()
            message.reply_to = self._replies.sign(raw)
        if correlation is not None:
            token = _read_token(correlation)
            own = _text_or_bytes(correlation) if token is None else token[1]
            if isinstance(own, str):
                headers.setdefault(_CORRELATION_ID, own)


def _storable(messages: list[Message]) -> list[Headers]:
    tables = [message.headers for message in messages]
    try:
        "".join(chain.from_iterable(map(dict.values, tables)))
    except TypeError:
        tables = list(map(marks.flatten, tables))
    # A client must not be able to point a native worker at a topic of its choice.
    # And librdkafka would cut a name short at a NUL.
    names = set[str]().union(*tables)
    if escapes := {n: _ESCAPED + quote(n) for n in names if n in _CONVENTION or "\0" in n}:
        tables = [{escapes.get(n, n): value for n, value in each.items()} for each in tables]
    return tables


def _correlate(tables: list[Headers], token: str) -> None:
    start = token and token + ":"
    for headers in tables:
        if (own := headers.get(_CORRELATION_ID)) is not None:
            headers[CORRELATION] = start + own
        elif token:
            headers[CORRELATION] = token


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


def _read_marks(messages: list[Message], names: set[str]) -> None:
    """Take the headers of these names, which are not the sender's, out of all the messages."""

    def take(name: str) -> list[tuple[Message, str]]:
        if name not in names:
            return []
        return [(m, text) for m in messages if type(text := m.headers.pop(name, None)) is str]

    for name in names & _SPENT:
        for message in messages:
            message.headers.pop(name, None)
    for message, text in take(marks.DESTINATION):
        message.destination = _read_address(text) or message.destination
    for message, text in take(marks.EXPIRES):
        if text.isdecimal() and len(text) <= 20:
            message.expires = int(text)
    for message, text in take(marks.REPLY_TO):
        message.reply_to = _read_address(text)
    typed = take(marks.TYPES)
    if names - _SPENT - _MEANINGFUL:
        for message in messages:
            message.headers = {
                unquote(name.removeprefix(_ESCAPED)) if name in names else name: value
                for name, value in message.headers.items()
                if name not in names or name.startswith(_ESCAPED)
            }
    for message, text in typed:
        message.headers.update(marks.read_types(text))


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
