"""Messages as they lie on the broker.

The id is the `message_id` property and durability is the delivery mode, so that an ordinary
message needs no header of the proxy's. Marks say only where a message departs from that.
"""

from collections import defaultdict
from functools import lru_cache
from typing import Any
from uuid import uuid4

from proxy.backends import marks
from proxy.backends.rabbitmq.names import Names
from proxy.core.address import NATIVE, QUEUE, REPLY, TOPIC, Address
from proxy.core.clock import now_ms
from proxy.core.message import OWN_PREFIX, Headers, Message, as_text, plain
from proxy.core.packing import pack, unpack
from proxy.core.replies import NativeReplies
from proxy.core.topology import MAX_MILLISECONDS
from proxy.wire.amqp import AmqpError, Deliver, PropertyEncoder, decode_properties

STOWED = OWN_PREFIX + "headers"
"""The headers that RabbitMQ would act on, overwrite or refuse, as MessagePack."""

_TEXT, _MODE_IMPLIED, _REPLY_TO_QUEUE, _REPLY_TO_NATIVE = "t", "m", "q", "n"
_MESSAGE_ID = "amqp-message-id"
_MODES = {True: "true", False: "false"}
_DELIVERY_COUNTS = ("x-delivery-count", "x-acquired-count")
_DEATH_NAMES = [f"x-{nth}-death-{of}" for nth in ("first", "last") for of in ("queue", "exchange")]
_WITHHELD = frozenset({"CC", "BCC", "user-id", "expiration", "x-death", *_DELIVERY_COUNTS})
_WITHHELD_PREFIXES = (OWN_PREFIX, "x-first-death-", "x-last-death-")
_MARKS = (marks.DESTINATION, marks.REPLY_TO, marks.EXPIRES, STOWED)
_UNUSUAL = frozenset({*_MARKS, *_DELIVERY_COUNTS, "expiration", "x-death"})
_REMEMBERED = 4096

_encoder = PropertyEncoder(
    withholds=lambda name: name in _WITHHELD or name.startswith(_WITHHELD_PREFIXES),
    stow=lambda misfits: {STOWED: pack(misfits)},
)


class Translator:
    def __init__(self, names: Names, replies: NativeReplies) -> None:
        self._names = names
        self._replies = replies
        self._address = lru_cache(_REMEMBERED)(names.address)
        self._write_reply = lru_cache(_REMEMBERED)(self._reply_on_broker)
        self._read_reply = lru_cache(_REMEMBERED)(self._reply_for_tenant)

    def implied_destination(self, address: Address, exchange: str, key: str) -> Address | None:
        """What a reader will make of the route. None if nobody will ask."""
        return None if address.exchange == NATIVE else self._address(exchange, key)

    def properties(self, messages: list[Message], implied: list[Address | None]) -> list[bytes]:
        """Each message's, given what its route implies. Those of a kind are written together."""
        kinds: dict[tuple[Any, ...], list[int]] = defaultdict(list)
        for index, each in enumerate(messages):
            headers, durable, to = each.headers, each.durable, implied[index]
            kind = (
                None if to == each.destination or to is None else each.destination,
                each.reply_to and self._write_reply(each.reply_to)[1:],
                durable,
                headers.get("persistent") == _MODES[durable],
                each.text,
                each.is_native,
                not each.expires,
                tuple(headers),
            )
            kinds[kind].append(index)
        properties = [b""] * len(messages)
        for kind, indexes in kinds.items():
            written = self._properties_of_alike([messages[index] for index in indexes], kind[0])
            for index, each_written in zip(indexes, written, strict=True):
                properties[index] = each_written
        return properties

    def _properties_of_alike(
        self, alike: list[Message], destination: Address | None
    ) -> list[bytes]:
        first, count = alike[0], len(alike)
        in_property = not (_MESSAGE_ID in first.headers or first.is_native)
        own = {_MESSAGE_ID if in_property else marks.ID: [each.id for each in alike]}
        flags = _TEXT if first.text else ""
        mode = _MODES[first.durable]
        if first.headers.get("persistent") != mode:
            own["persistent"] = [mode] * count
            flags += _MODE_IMPLIED
        if destination is not None:
            own[marks.DESTINATION] = [marks.write_address(destination)] * count
        if first.expires:
            now = now_ms()
            left = [min(max(0, each.expires - now), MAX_MILLISECONDS) for each in alike]
            own["expiration"] = list(map(str, left))
            own[marks.EXPIRES] = [str(each.expires) for each in alike]
        reply_to = []
        if first.reply_to is not None:
            reply_to = [self._write_reply(each.reply_to)[0] for each in alike]
            _, flag, mark = self._write_reply(first.reply_to)
            flags += flag
            if mark:
                own[marks.REPLY_TO] = [mark] * count
        if flags:
            own[marks.FLAGS] = [flags] * count
        return _encoder.encode([each.headers for each in alike], reply_to, own)

    def message(self, deliver: Deliver, properties: bytes, body: bytes) -> tuple[Message, int]:
        """The message and its earlier deliveries. Nothing that a producer wrote makes it fail."""
        _, redelivered, exchange, key = deliver
        try:
            headers, reply_to = decode_properties(properties, True)
        except AmqpError:
            headers, reply_to = {}, None
        flags = headers.pop(marks.FLAGS, "")
        if type(flags) is not str:
            flags = ""
        message = Message(
            _id_among(headers),
            self._address(exchange, key),
            headers,
            body,
            _TEXT in flags,
            headers.get("persistent") != "false",
        )
        ours = marks.ID in headers
        if ours:
            del headers[marks.ID]
        elif ours := not message.is_native:
            del headers[_MESSAGE_ID]
        if _MODE_IMPLIED in flags:
            headers.pop("persistent", None)
        if reply_to:
            message.reply_to = self._read_reply(reply_to, flags if ours else _REPLY_TO_NATIVE)
        if _UNUSUAL.isdisjoint(headers):
            return message, int(redelivered)
        counts = [plain(headers.pop(name, 0)) for name in _DELIVERY_COUNTS]
        self._apply_marks(message, key)
        if not redelivered:
            return message, 0
        return message, max([1, *(count for count in counts if type(count) is int)])

    def _apply_marks(self, message: Message, key: str) -> None:
        headers = message.headers
        destination, reply_to, expires, stowed = [headers.pop(name, None) for name in _MARKS]
        if isinstance(reply_to, str) and message.reply_to:
            message.reply_to = marks.read_address(reply_to) or message.reply_to
        restored = _unstow(stowed)
        if "expiration" in headers:
            if expires is not None:
                del headers["expiration"]
                message.expires = _number(expires)
            elif time_to_live := _number(headers["expiration"]):
                # The broker does not say how much of a native message's time is left.
                message.expires = now_ms() + time_to_live
        if "x-death" in headers:
            # The broker has sent it elsewhere, and taken its expiry away.
            restored.pop("expiration", None)
            restored = {name: value for name, value in restored.items() if name not in headers}
            self._show_deaths(message, key)
        elif isinstance(destination, str):
            message.destination = marks.read_address(destination) or message.destination
        headers.update(restored)

    def _show_deaths(self, message: Message, key: str) -> None:
        headers, shown = message.headers, self._names.shown
        for name in _DEATH_NAMES:
            if isinstance(headers.get(name), str):
                headers[name] = shown(headers[name])
        deaths = headers["x-death"]
        for death in deaths if isinstance(deaths, list) else ():
            if not isinstance(death, dict):
                continue
            keys = death.get("routing-keys")
            if death.get("exchange") == "" and isinstance(keys, list):
                # The key was a queue's name, and may have stayed with the message.
                death["routing-keys"] = [shown(as_text(each)) for each in keys]
                if key in keys:
                    message.destination = message.destination._replace(key=shown(key))
            for field in ("queue", "exchange"):
                if isinstance(death.get(field), str):
                    death[field] = shown(death[field])

    def _reply_on_broker(self, address: Address) -> tuple[str, str, str | None]:
        """The `reply_to` property, and the flag or else the mark that restores the address."""
        exchange, key = address
        flag = _REPLY_TO_QUEUE if exchange == QUEUE else ""
        if exchange not in (QUEUE, REPLY):
            # As RabbitMQ's STOMP plugin spells them.
            on_broker = self._names.exchange(exchange)
            native = f"/topic/{key}" if on_broker == TOPIC else f"/exchange/{on_broker}/{key}"
            native = native.encode()[:255].decode(errors="ignore")
        elif (caller := self._replies.verify(key)) is not None:
            native, flag = caller, _REPLY_TO_NATIVE
        else:
            native = self._names.queue(key)
        if self._reply_for_tenant(native, flag) == address:
            return native, flag, None
        return native, "", marks.write_address(address)

    def _reply_for_tenant(self, native: str, flags: str) -> Address:
        name = self._names.own(native)
        if _REPLY_TO_NATIVE in flags or name is None or self._names.queue(name) != native:
            return self._replies.sign(native)
        return Address(QUEUE if _REPLY_TO_QUEUE in flags else REPLY, name)


def id_in(properties: bytes) -> str:
    return _id_among(decode_properties(properties, True)[0])


def _id_among(headers: Headers) -> str:
    """RabbitMQ has no ids of its own, so a message without one gets a new one each time."""
    found = headers.get(marks.ID) or headers.get(_MESSAGE_ID)
    return found if found and type(found) is str else f"rabbitmq-{uuid4().hex}"


def _number(value: Any) -> int:
    usable = isinstance(value, str) and value.isdecimal() and len(value) < 19
    return int(value) if usable else 0


def _unstow(stowed: Any) -> Headers:
    if not stowed:
        return {}
    try:
        headers = unpack(stowed)
        as_text(headers)
    except Exception:  # Whatever a native producer wrote must not stop the queue.
        return {}
    return headers if isinstance(headers, dict) else {}
