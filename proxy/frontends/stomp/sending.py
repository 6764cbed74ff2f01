"""SEND frames become messages."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from proxy.core.address import REPLY, Address
from proxy.core.clock import now_ms
from proxy.core.deadletters import ORIGINAL_DESTINATION
from proxy.core.errors import Forbidden, Invalid
from proxy.core.message import GROUP, OWN_PREFIX, SHADOWED_PREFIX, Message, next_id
from proxy.core.outbox import Outbox
from proxy.core.rules import deadline_after
from proxy.core.session import Session
from proxy.core.target import Schedule, Target
from proxy.core.topology import MAX_MILLISECONDS, QUEUE_ARGUMENTS
from proxy.core.transaction import Transaction
from proxy.frontends.stomp.dialects import TEMPORARY, Dialect
from proxy.frontends.stomp.headers import (
    UNSUPPORTED,
    flag,
    number,
    queue_spec,
    refuse_unsupported,
    required,
    routing_type,
)

_DELAYS = ("x-delay", "AMQ_SCHEDULED_DELAY")
_DUE_TIMES = ("AMQ_SCHEDULED_TIME", "_AMQ_SCHED_DELIVERY")
_SCHEDULING = {
    *_DELAYS,
    *_DUE_TIMES,
    *(f"AMQ_SCHEDULED_{each}" for each in ("PERIOD", "REPEAT", "CRON")),
}
# A client that forwards a message sends its headers back. These were about that delivery.
_NOT_CARRIED = {"ack", "delivery-count", "message-id", "redelivered", "subscription", "transaction"}
_PLACING = {"destination-type", *QUEUE_ARGUMENTS}
_WISHES = {
    *("_AMQ_GROUP_ID", "amq-msg-type", "expiration", "expires", "priority", "timestamp", "user-id"),
    *(_SCHEDULING | _NOT_CARRIED | _PLACING),
    *UNSUPPORTED,
}
_DURABLE = {"true": True, "false": False}
_MOST_REPEATS = 1_000_000
_EPOCH_DIGITS = 13
_REMEMBERED = 1024

_ordinary_names: set[str] = set()
"""Names seen before that ask for nothing, so that most frames are cleared by one look."""


class NeedsTemporaryQueue(Exception):
    """The frame is untouched, and can be tried again once the connection has this queue."""

    def __init__(self, label: str) -> None:
        self.label = label


class _Wishes(NamedTuple):
    expires: int = 0
    schedule: Schedule | None = None
    as_text: bool = False


class Sending:
    __slots__ = (
        "_dialect",
        "_queue_count",
        "_reply_addresses",
        "_session",
        "_targets",
        "id_suffix",
        "temporary",
    )

    def __init__(self, session: Session, dialect: Dialect) -> None:
        self.temporary: dict[str, str] = {}  # the queue behind each `/temp-queue/x`
        self.id_suffix = ""  # marks our own messages, once a subscription wants none of them
        self._session = session
        self._dialect = dialect
        self._targets: dict[object, list[Target]] = {}
        self._reply_addresses: dict[str, Address] = {}
        self._queue_count = 0

    def forget_reply_address(self, label: str) -> None:
        self._reply_addresses.pop(label, None)

    def remember_reply_address(self, label: str) -> None:
        self._reply_addresses[label] = Address(REPLY, self.temporary[label])

    def send(self, headers: dict[str, str], body: bytes, to: Outbox | Transaction) -> None:
        """Takes the headers for its own."""
        dialect = self._dialect
        if dialect.guesses and self._queue_count != (
            count := len(self._session.tenant.catalog.queues)
        ):
            self._queue_count = count
            self._targets.clear()
        ordinary = _ordinary_names.issuperset(headers) or _are_ordinary(headers)
        key = headers.get("destination") if ordinary else _placing(headers)
        targets = self._targets.get(key) or self._resolve(key, headers)
        reply_to = None
        if "reply-to" in headers:
            spelled = headers["reply-to"]
            reply_to = self._reply_addresses.get(spelled) or self._resolve_reply(spelled)
            del headers["reply-to"]
        destination = headers.pop("destination")
        if len(targets) > 1:
            headers.setdefault(ORIGINAL_DESTINATION, destination)
        text = headers.pop("content-length", None) is None
        durable = _DURABLE.get(headers.get("persistent", ""))
        if durable is None:
            durable = self._read_persistence(headers)
        expires = 0
        if not ordinary:
            expires, schedule, as_text = self._take_wishes(headers)
            text = text or (as_text and 0 not in body)
            if schedule is not None:
                targets = [target.delayed(schedule) for target in targets]
        if dialect.jms_headers:
            dialect.stamp(headers)
        for target in targets:
            message_id = next_id() + self.id_suffix
            to.send(
                target,
                Message(
                    message_id, target.address, headers, body, text, durable, expires, reply_to
                ),
            )

    def _resolve(self, key: object, headers: Mapping[str, str]) -> list[Target]:
        session, spelled = self._session, required(headers, "destination")
        if spelled.startswith(TEMPORARY):
            if spelled not in self.temporary:
                raise NeedsTemporaryQueue(spelled)
            targets = [session.access.target(Address(REPLY, self.temporary[spelled]))]
        else:
            kind = routing_type(headers, "destination-type")
            targets = [
                session.access.target(address, queue_spec(headers) if declares else None, binding)
                for address, _, declares, binding in self._dialect.places(
                    spelled, kind, session.tenant.catalog.queues
                )
            ]
        if len(self._targets) >= _REMEMBERED:
            self._targets.clear()
        self._targets[key] = targets
        return targets

    def _resolve_reply(self, spelled: str) -> Address | None:
        if not spelled:
            return None
        if spelled.startswith(TEMPORARY):
            raise NeedsTemporaryQueue(spelled)
        address = self._dialect.reply_address(spelled, self._session.tenant.catalog.queues)
        self._session.access.check("use", address)
        if len(self._reply_addresses) >= _REMEMBERED + len(self.temporary):
            self._reply_addresses.clear()
        if not self._dialect.guesses:
            self._reply_addresses[spelled] = address
        return address

    def _read_persistence(self, headers: dict[str, str]) -> bool:
        if "persistent" not in headers:
            return self._session.tenant.settings.persistent
        durable = flag(headers, "persistent")
        headers["persistent"] = "true" if durable else "false"
        return durable

    def _take_wishes(self, headers: dict[str, str]) -> _Wishes:
        """Check what the headers ask for, and remove those that are not to travel."""
        if self._dialect.jms_headers:
            refuse_unsupported(headers)
        number(headers, "priority", most=255)
        number(headers, "timestamp")
        if "_AMQ_GROUP_ID" in headers:
            headers.setdefault(GROUP, headers["_AMQ_GROUP_ID"])
        if headers.get("user-id", self._session.username) != self._session.username:
            if not self._dialect.jms_headers:
                raise Forbidden(f"user-id: only {self._session.username!r}, the login, is allowed")
            headers[SHADOWED_PREFIX + "user-id"] = headers.pop("user-id")  # readers trust the other
        wishes = _Wishes(
            self._take_deadline(headers),
            self._read_schedule(headers) if not _SCHEDULING.isdisjoint(headers) else None,
            headers.pop("amq-msg-type", "") == "text",
        )
        for name in [
            each
            for each in headers
            if each in _SCHEDULING or each in _NOT_CARRIED or each.startswith(OWN_PREFIX)
        ]:
            del headers[name]
        return wishes

    def _take_deadline(self, headers: dict[str, str]) -> int:
        deadlines = []
        if (time_to_live := number(headers, "expiration", most=MAX_MILLISECONDS)) is not None:
            deadlines.append(deadline_after(time_to_live, now_ms()))
        # On RabbitMQ `expires` is free for any use, so there it counts only if it reads as a time.
        given = headers.get("expires", "")
        if self._dialect.jms_headers:
            deadlines.append(number(headers, "expires") or 0)
            headers.pop("expires", None)
        elif len(given) == _EPOCH_DIGITS and given.isdecimal():
            deadlines.append(int(given))
        return min(filter(None, deadlines), default=0)

    def _read_schedule(self, headers: Mapping[str, str]) -> Schedule | None:
        now, limit = now_ms(), self._session.tenant.limits.delay_ms
        due = number(headers, *_DUE_TIMES, most=now + limit)
        schedule = Schedule(
            (number(headers, *_DELAYS, most=limit) or 0) if due is None else max(due - now, 0),
            number(headers, "AMQ_SCHEDULED_PERIOD", most=limit) or 0,
            number(headers, "AMQ_SCHEDULED_REPEAT", most=_MOST_REPEATS) or 0,
            headers.get("AMQ_SCHEDULED_CRON", ""),
        )
        try:
            schedule.next_start(now)
        except Invalid as error:
            raise Invalid(f"AMQ_SCHEDULED_CRON: {error}") from None
        return schedule if schedule.delay or schedule.repeat or schedule.cron else None


def _are_ordinary(headers: Mapping[str, str]) -> bool:
    if not _WISHES.isdisjoint(headers) or any(name.startswith(OWN_PREFIX) for name in headers):
        return False
    if len(_ordinary_names) >= 4 * _REMEMBERED:
        _ordinary_names.clear()
    _ordinary_names.update(name for name in headers if len(name) < 256)
    return True


def _placing(headers: Mapping[str, str]) -> object:
    """Everything in a frame that bears on where it goes."""
    if _PLACING.isdisjoint(headers):
        return headers.get("destination")
    return headers.get("destination"), *(item for item in headers.items() if item[0] in _PLACING)
