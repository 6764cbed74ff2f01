"""`basic.publish` becomes messages."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from proxy.core.address import QUEUE, Address
from proxy.core.clock import now_ms
from proxy.core.errors import Conflict, Invalid, OverLimit
from proxy.core.message import OWN_PREFIX, Headers, Message, as_text, next_id
from proxy.core.rules import deadline_after
from proxy.core.target import Schedule, Target
from proxy.core.topology import MAX_MILLISECONDS
from proxy.frontends.amqp.addresses import DIRECT_REPLY_TO
from proxy.frontends.amqp.encoding import ENCODER
from proxy.frontends.amqp.outcomes import Outcomes
from proxy.wire.amqp import Publish, decode_properties

if TYPE_CHECKING:
    from proxy.frontends.amqp.channel import Channel

_WISHES = frozenset({"BCC", "CC", "expiration", "user-id", "x-delay"})
_NOT_CARRIED = ("BCC", "x-delay")
_OWN = OWN_PREFIX.encode()
_DURABLE = {"true": True, "false": False}
_MOST_COPIES = 100


class _Wishes(NamedTuple):
    expires: int
    delay: int
    more_keys: list[str]


class Publishing:
    __slots__ = ("_channel", "_reply_addresses", "_session", "_targets", "outbox", "outcomes")

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._session = channel.session
        self._targets = channel.conversation.targets
        self._reply_addresses = channel.conversation.reply_addresses
        self.outcomes = Outcomes(channel)
        self.outbox = channel.session.outbox(self.outcomes)

    def publish(self, method: Publish, properties: bytes, body: bytes) -> None:
        tenant, outcomes = self._session.tenant, self.outcomes
        target = self._targets[method]
        headers, reply_name = decode_properties(properties)
        limits = tenant.limits
        if len(properties) > limits.header_bytes or len(headers) > limits.header_count:
            raise OverLimit(
                f"a message may have {limits.header_count} headers, of {limits.header_bytes} bytes"
            )
        durable = _DURABLE.get(headers.get("persistent", ""), tenant.settings.persistent)
        message = Message(next_id(), target.address, headers, body, False, durable)
        if reply_name == DIRECT_REPLY_TO:
            message.reply_to = self._direct_replies()
        else:
            message.reply_to = self._reply_addresses[reply_name] if reply_name else None
            message.encoded = (ENCODER, properties)
        to = self._channel.transaction or self.outbox
        copies, needed = 0, 1
        if _WISHES.isdisjoint(headers) and properties.find(_OWN) < 0:  # twice as fast as `in`
            to.send(target, message)
        else:
            sends, needed = self._apply_wishes(method, target, message)
            copies = len(sends) - 1
            for target, message in sends:
                to.send(target, message)
        outcomes.position += 1 + copies
        if method.mandatory or copies:
            outcomes.follow(method, properties, copies, needed)

    def _direct_replies(self) -> Address:
        if (address := self._channel.consuming.direct_replies) is None:
            raise Conflict(f"this channel does not consume from {DIRECT_REPLY_TO}")
        return address

    # Properties and headers that ask for something

    def _apply_wishes(
        self, method: Publish, target: Target, message: Message
    ) -> tuple[list[tuple[Target, Message]], int]:
        """The sends, and how many of them must bounce for the message to have reached nobody."""
        headers = message.headers
        message.expires, delay, more_keys = self._read_wishes(headers)
        for name in [n for n in headers if n in _NOT_CARRIED or n.startswith(OWN_PREFIX)]:
            del headers[name]
            message.encoded = None
        known, unknown = self._copies(method, target, more_keys, headers) if more_keys else ([], [])
        sends = [(target, message)]
        sends += [(each, message.changed(id=next_id())) for each in known + unknown]
        if delay:  # When it is due, a message goes where its destination says.
            schedule = Schedule(delay)
            sends = [(t.delayed(schedule), m.changed(destination=t.address)) for t, m in sends]
        return sends, 1 + len(known)

    def _read_wishes(self, headers: Headers) -> _Wishes:
        session, expires = self._session, 0
        if headers.get("user-id", session.username) != session.username:
            raise Invalid(f"user_id: only {session.username!r}, the login, is allowed")
        if "expiration" in headers:
            time_to_live = _milliseconds(headers, "expiration", MAX_MILLISECONDS)
            if time_to_live < 0:
                raise Invalid(f"expiration: {time_to_live} is negative")
            expires = deadline_after(time_to_live, now_ms())
        # RabbitMQ's plugin negates the delay of a message that has served it.
        delay = max(_milliseconds(headers, "x-delay", session.tenant.limits.delay_ms), 0)
        return _Wishes(expires, delay, _keys(headers, "CC") + _keys(headers, "BCC"))

    def _copies(
        self, method: Publish, first: Target, keys: list[str], headers: Headers
    ) -> tuple[list[Target], list[Target]]:
        """Where `CC` and `BCC` lead, with no queue reached twice: the targets that are known to
        lead somewhere, and those of which only a broker that routes can tell."""
        tenant = self._session.tenant
        targets = [self._targets[method._replace(routing_key=key)] for key in keys]
        by_address = {each.address: each for each in targets if each.address != first.address}
        if method.exchange == QUEUE:
            return list(by_address.values()), []
        known, unknown = [], []
        served = tenant.catalog.router.reach(first.address, headers)
        for address, target in by_address.items():
            reached = tenant.catalog.router.reach(address, headers)
            if not served.keys().isdisjoint(reached):
                fresh = [each for each in reached if each not in served]
                known += [Target(each) for each in fresh if each.exchange == QUEUE]
            elif reached:
                known.append(target)
            elif tenant.placement.writing.backend.exchanges is not None:
                unknown.append(target)
            served |= reached
        return known, unknown


def _milliseconds(headers: Headers, name: str, most: int) -> int:
    text = as_text(headers.get(name, 0)).removesuffix(".0")
    if not (text.isascii() and text.removeprefix("-").isdecimal() and len(text) < 21):
        raise Invalid(f"{name}: {text[:40]!r} is not a whole number of milliseconds")
    if int(text) > most:
        raise Invalid(f"{name}: {text} is over the limit of {most}")
    return int(text)


def _keys(headers: Headers, name: str) -> list[str]:
    keys = headers.get(name, [])
    if not isinstance(keys, list):
        raise Invalid(f"{name}: expected an array of routing keys")
    if len(keys) > _MOST_COPIES:
        raise OverLimit(f"{name}: at most {_MOST_COPIES} routing keys are allowed")
    return [key for key in keys if isinstance(key, str)]
