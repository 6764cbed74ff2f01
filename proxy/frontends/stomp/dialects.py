"""Where the brokers that clients were written for disagree. All else is common to the dialects."""

import re
from collections.abc import Container, Mapping
from typing import NamedTuple

from proxy.core.address import (
    QUEUE,
    REPLY,
    RESERVED_PREFIX,
    TOPIC,
    Address,
    queue_address,
    topic_address,
)
from proxy.core.clock import now_ms
from proxy.core.errors import Invalid
from proxy.core.message import GROUP, Headers, Message
from proxy.core.settings import DialectName
from proxy.core.topology import Binding

TEMPORARY = ("/temp-queue/", "/temp-topic/")
_REPLY_PREFIXES = ("/reply-queue/", "/remote-temp-queue/", "/remote-temp-topic/")
_BARE_NAME = re.compile(r"[^/,?#\s]+")


class Place(NamedTuple):
    """What a destination names."""

    address: Address
    spelled: str
    """How a MESSAGE that comes from there names it."""
    declares: bool = False
    """Using it makes the queue."""
    binding: Binding | None = None
    """Feeds that queue."""


class Dialect:
    implicit_replies = False
    """Naming a temporary queue in `reply-to` subscribes to it."""
    holds_receipts = False
    """The receipt for a SEND in a transaction waits for the COMMIT."""
    nack_requeues = False
    nack_is_cumulative = False
    dead_letter_queue: str | None = None
    """Takes durable messages that are refused, if their queue has no place of its own for them."""
    keeps_transient_dead = False
    """It takes transient ones too."""
    keeps_unacknowledged = False
    """UNSUBSCRIBE leaves messages with the client, until it answers or goes."""
    default_prefetch = 0
    prefetch_in_bytes: tuple[str, ...] = ("consumer-window-size",)
    default_prefetch_bytes = 0
    queue_wildcards = False
    shows_origin = False
    """A queue's MESSAGE names where it was sent to, rather than the queue."""
    always_gives_length = True
    first_delivery = "redelivered:false\n"
    jms_headers = False
    guesses = False
    """What a name means depends on which queues there are."""
    reply_prefix = "/remote-temp-queue/"

    def places(self, text: str, kind: str | None, queues: Container[str]) -> list[Place]:
        """`kind` is the frame's ANYCAST or MULTICAST, if any."""
        for prefix in _REPLY_PREFIXES:
            if text.startswith(prefix):
                return [Place(Address(REPLY, self._read_name(text.removeprefix(prefix))), text)]
        return self._places(text, kind, queues)

    def reply_address(self, text: str, queues: Container[str]) -> Address:
        if _BARE_NAME.fullmatch(text):
            return Address(REPLY, text)
        return self.places(text, None, queues)[0].address

    def spell_reply(self, address: Address) -> str:
        """A `reply-to`. A bare name stays bare, as its meaning is for the answerer to find."""
        is_bare = address.exchange == REPLY and not address.key.startswith(RESERVED_PREFIX)
        return address.key if is_bare and _BARE_NAME.fullmatch(address.key) else self.spell(address)

    def spell(self, address: Address) -> str:
        exchange, key = address
        if exchange == REPLY:
            return self.reply_prefix + self._write_name(key)
        if exchange in (QUEUE, TOPIC):
            return ("/topic/" if exchange else "/queue/") + self._write_name(key)
        return f"/exchange/{self._write_name(exchange)}/{self._write_name(key)}"

    def spell_for(self, address: Address, subscribed: Place) -> str:
        """A message's destination, for a subscription to a pattern or to a bound queue."""
        return self.spell(address)

    def pattern(self, name: str) -> str:
        """A subscription's name with the core's wildcards."""
        return name

    def stamp(self, headers: Headers) -> None:
        """Add what the broker would add to a SEND. Called only with `jms_headers`."""
        if "timestamp" not in headers:
            headers["timestamp"] = str(now_ms())

    def fill_in(self, message: Message) -> Headers:
        """What every MESSAGE carries. Called only with `jms_headers`."""
        headers = {"priority": "4", **message.headers, "expires": str(message.expires)}
        self.stamp(headers)
        return headers

    def _places(self, text: str, kind: str | None, queues: Container[str]) -> list[Place]:
        return [self._place(text, kind == "MULTICAST")]

    def _place(self, text: str, bare_is_topic: bool) -> Place:
        is_topic = text.startswith("/topic/") or (bare_is_topic and not text.startswith("/queue/"))
        name = self._read_name(text.removeprefix("/topic/" if is_topic else "/queue/"))
        if not name:
            raise Invalid(f"the destination {text!r} has no name")
        return (
            Place(topic_address(name), text) if is_topic else Place(queue_address(name), text, True)
        )

    def _read_name(self, text: str) -> str:
        return text

    def _write_name(self, name: str) -> str:
        return name


class RabbitMq(Dialect):
    implicit_replies = holds_receipts = nack_requeues = nack_is_cumulative = True
    keeps_unacknowledged = shows_origin = True
    reply_prefix = "/reply-queue/"

    def _places(self, text: str, kind: str | None, queues: Container[str]) -> list[Place]:
        if text.startswith("/amq/queue/"):
            return [Place(queue_address(self._read_name(text.removeprefix("/amq/queue/"))), text)]
        if text.startswith("/exchange/"):
            exchange, _, key = text.removeprefix("/exchange/").partition("/")
            return [Place(Address(self._read_name(exchange), self._read_name(key)), text)]
        if text.startswith("/") and not text.startswith(("/queue/", "/topic/")):
            known = "/queue/, /topic/, /amq/queue/, /exchange/, /temp-queue/ or /reply-queue/"
            raise Invalid(f"the destination {text[:300]!r} does not start with {known}")
        return super()._places(text, kind, queues)

    def reply_address(self, text: str, queues: Container[str]) -> Address:
        if not text.startswith("/"):
            return Address(REPLY, text)
        address, _, declares, _ = self.places(text, None, queues)[0]
        return (
            Address(REPLY, address.key) if address.exchange == QUEUE and not declares else address
        )

    def spell_reply(self, address: Address) -> str:
        return self.spell(address)

    def _read_name(self, text: str) -> str:
        return text.replace("%2F", "/")

    def _write_name(self, name: str) -> str:
        return name.replace("/", "%2F")


class ActiveMq(Dialect):
    dead_letter_queue = "ActiveMQ.DLQ"
    default_prefetch = 1000
    queue_wildcards = jms_headers = True
    always_gives_length = False
    first_delivery = ""

    _VIRTUAL_CONSUMER = re.compile(r"Consumer\.[^.]+\.(VirtualTopic\..+)", re.DOTALL)

    def _places(self, text: str, kind: str | None, queues: Container[str]) -> list[Place]:
        places = []
        bare_is_topic = kind == "MULTICAST" or text.startswith("/topic/")
        for part in dict.fromkeys(each.strip() for each in text.partition("?")[0].split(",")):
            part = part.replace("queue://", "/queue/", 1).replace("topic://", "/topic/", 1)
            place = self._place(part, bare_is_topic)
            name = place.address.key
            if place.declares and (virtual := self._VIRTUAL_CONSUMER.fullmatch(name)):
                binding = Binding(exchange=TOPIC, destination=name, key=self.pattern(virtual[1]))
                place = place._replace(binding=binding)
            places.append(place._replace(spelled=self.spell(place.address)))
        return places

    def pattern(self, name: str) -> str:
        return name.removesuffix(">") + "#" if name.rpartition(".")[2] == ">" else name

    # `#` is plain text here, and must not be taken for the core's wildcard.

    def _read_name(self, text: str) -> str:
        return ".".join("%23" if word == "#" else word for word in text.split("."))

    def _write_name(self, name: str) -> str:
        return ".".join("#" if word == "%23" else word for word in name.split("."))


class Artemis(Dialect):
    dead_letter_queue = "DLQ"
    nack_is_cumulative = keeps_transient_dead = jms_headers = guesses = shows_origin = True
    prefetch_in_bytes = ("consumer-window-size", "activemq.prefetchSize")
    default_prefetch_bytes = 10 * 1024

    def _places(self, text: str, kind: str | None, queues: Container[str]) -> list[Place]:
        address, qualified, _ = text.partition("::")
        bare = address.removeprefix("/queue/").removeprefix("/topic/")
        name = bare + text.removeprefix(address)
        # An address remembers being a queue. One that nobody has typed is multicast.
        remembered = bare in queues and not (qualified and name in queues)
        is_queue = kind == "ANYCAST" if kind else remembered
        place = self._place(address, not is_queue)._replace(spelled=text)
        if not qualified or place.declares:
            return [place]
        binding = Binding(exchange=TOPIC, destination=name, key=bare)
        return [Place(queue_address(name), text, True, binding)]

    def spell_for(self, address: Address, subscribed: Place) -> str:
        return self.spell(address) if subscribed.spelled.startswith("/") else address.key

    def fill_in(self, message: Message) -> Headers:
        headers = super().fill_in(message)
        headers.setdefault("persistent", "true" if message.durable else "false")
        if GROUP in headers:
            headers["_AMQ_GROUP_ID"] = headers[GROUP]
        return headers


DIALECTS: Mapping[DialectName, Dialect] = {
    "rabbitmq": RabbitMq(),
    "activemq": ActiveMq(),
    "artemis": Artemis(),
}
