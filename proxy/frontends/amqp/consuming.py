"""A channel's consumers, their deliveries, and the client's verdicts on them."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Iterable
from functools import partial
from itertools import groupby, takewhile
from operator import itemgetter
from typing import TYPE_CHECKING, Any, TypeAlias

from proxy.core.address import REPLY, Address
from proxy.core.backend import Delivery
from proxy.core.consumer import Consumer, ConsumerOptions, SharedCredit
from proxy.core.errors import Conflict, Invalid, ProxyError
from proxy.core.message import Message, Typed, plain
from proxy.core.topology import QueueSpec
from proxy.frontends.amqp.addresses import DIRECT_REPLY_TO
from proxy.frontends.amqp.codes import closure
from proxy.frontends.amqp.encoding import encode_properties
from proxy.frontends.amqp.topology import depth_of, queue_named
from proxy.wire.amqp import (
    Ack,
    AmqpError,
    Pieces,
    add_content,
    deliver_frame,
    method_frame,
    spec,
)

if TYPE_CHECKING:
    from proxy.frontends.amqp.channel import Channel

_Held: TypeAlias = tuple[Consumer, Delivery]
_Verdict: TypeAlias = Callable[[Consumer, list[Delivery]], None]
_Opening: TypeAlias = Callable[[int, bool, str, str], bytes]
"""Writes a delivery's method frame, from its tag, redelivered flag, exchange and key."""

_DIRECT_REPLIES = QueueSpec(auto_delete=True)


class _Subscription:
    """The sink behind a consumer tag."""

    __slots__ = ("consumer", "consuming", "opening", "prefetch", "queue", "tag")

    consumer: Consumer

    def __init__(self, channel: Channel, tag: str, queue: str, prefetch: int) -> None:
        self.consuming = channel.consuming
        self.tag = tag
        self.queue = queue
        self.prefetch = prefetch
        self.opening: _Opening = partial(deliver_frame, channel.number, tag)

    def deliver(self, consumer: Consumer, deliveries: list[Delivery]) -> None:
        self.consuming.write(self, consumer, deliveries, consumer.options.auto_ack)

    def cancelled(self, consumer: Consumer, error: ProxyError | None) -> None:
        self.consuming.lose(self.tag)


class Consuming:
    __slots__ = (
        "_acked",
        "_channel",
        "_last_tag",
        "_prefetch",
        "_session",
        "_shared",
        "_subscriptions",
        "_unacknowledged",
        "_uncommitted",
        "direct_replies",
        "stopped",
    )

    def __init__(self, channel: Channel) -> None:
        self.stopped = False
        self.direct_replies: Address | None = None
        self._channel = channel
        self._session = channel.session
        self._subscriptions: dict[str, _Subscription] = {}
        self._prefetch = 0  # for each consumer still to come
        self._shared: SharedCredit | None = None
        self._last_tag = 0
        self._unacknowledged: dict[int, _Held] = {}  # in the order of their tags
        self._uncommitted: dict[int, _Held] = {}  # answered in the open transaction
        self._acked: list[_Held] = []

    # Consumers

    def set_prefetch(self, count: int, shared: bool) -> None:
        if not shared:
            self._prefetch = count
        elif count or self._shared is not None:
            self._shared = self._shared or SharedCredit()
            self._shared.set_limit(count)
            for each in self._subscriptions.values():
                if not each.consumer.options.auto_ack:
                    each.consumer.change_credit(self._most(each.prefetch), self._shared)
                    self._session.tenant.queue(each.queue).review()

    def _most(self, prefetch: int) -> int:
        """What one consumer can ever hold, so that no more is fetched for it."""
        return min(filter(None, (prefetch, self._shared.limit if self._shared else 0)), default=0)

    async def consume(self, method: Any) -> None:
        channel, session = self._channel, self._session
        tag = method.consumer_tag or f"amq.ctag-{secrets.token_urlsafe(16)}"
        if tag in self._subscriptions:
            raise AmqpError(f"the consumer tag {tag!r} is in use", spec.NOT_ALLOWED)
        if type(priority := plain(method.arguments.get("x-priority", 0))) is not int:
            raise Invalid("x-priority: expected a whole number")
        direct = method.queue == DIRECT_REPLY_TO
        queue = await self._direct_queue(method) if direct else queue_named(channel, method.queue)
        options = ConsumerOptions(
            auto_ack=method.no_ack,
            prefetch=self._most(self._prefetch),
            shared_credit=None if method.no_ack else self._shared,
            priority=priority,
            sole=method.exclusive,
        )
        subscription = _Subscription(channel, tag, queue, self._prefetch)
        consumer = subscription.consumer = await session.consume(queue, subscription, options)
        if self.stopped:
            session.release(consumer)
            return
        self._subscriptions[tag] = subscription
        if direct:
            self.direct_replies = Address(REPLY, queue)
        channel.answer(method, spec.Basic.ConsumeOk(tag))
        if consumer.stopped:  # its queue was deleted meanwhile
            self.lose(tag)
        consumer.start()

    async def _direct_queue(self, method: Any) -> str:
        if not method.no_ack:
            raise Conflict(f"a consumer of {DIRECT_REPLY_TO} must set no_ack")
        if self.direct_replies is not None:
            raise Conflict(f"this channel consumes from {DIRECT_REPLY_TO} already")
        return await self._session.access.temporary_queue(_DIRECT_REPLIES)

    def cancel(self, tag: str) -> None:
        """What it was given can still be acknowledged."""
        if (subscription := self._subscriptions.pop(tag, None)) is not None:
            self._session.stop(subscription.consumer)
            if self.direct_replies == (REPLY, subscription.queue):
                self.direct_replies = None

    def lose(self, tag: str) -> None:
        """End a consumer whose queue has gone."""
        channel = self._channel
        if tag in self._subscriptions:
            self.cancel(tag)
            if "consumer_cancel_notify" in channel.conversation.capabilities:
                channel.say(spec.Basic.Cancel(tag, nowait=True))

    def stop(self) -> None:
        self.stopped = True
        for tag in list(self._subscriptions):
            self.cancel(tag)

    def close(self) -> None:
        self.stop()
        self.pass_on_acks()
        self.roll_back()
        self.recover()

    # Deliveries

    async def get(self, method: Any) -> None:
        channel, session = self._channel, self._session
        queue = queue_named(channel, method.queue)
        subscription = _Subscription(channel, "", queue, 0)
        if (found := await session.get(queue, subscription)) is None:
            channel.say(spec.Basic.GetEmpty())
            return
        consumer, delivery = found
        try:
            left = await depth_of(channel, queue)
        except BaseException:
            session.release(consumer)
            raise
        if self.stopped:
            session.release(consumer)
            return
        subscription.opening = lambda tag, again, exchange, key: method_frame(
            channel.number, spec.Basic.GetOk(tag, again, exchange, key, left)
        )
        self.write(subscription, consumer, [delivery], method.no_ack)

    def write(
        self, subscription: _Subscription, consumer: Consumer, given: list[Delivery], auto: bool
    ) -> None:
        channel, session, opening = self._channel, self._session, subscription.opening
        number, frame_max = channel.number, channel.conversation.frame_max
        if self.stopped:  # by another consumer's share of the same round
            session.nack(consumer, given, refused=False)
            return
        first, messages = self._last_tag + 1, [each.message for each in given]
        if session.tenant.catalog.spec(subscription.queue).queue_type == "quorum":
            messages = list(map(_with_delivery_count, given))
        encode_properties(messages)
        pieces: Pieces = []
        try:
            for tag, (delivery, message) in enumerate(zip(given, messages, strict=True), first):
                exchange, key = message.destination
                pieces.append(opening(tag, delivery.attempts > 0, exchange, key))
                add_content(pieces, number, message.encoded[1], message.body, frame_max)
        except AmqpError as error:
            reason = f"message {message.id} does not fit this connection's frames: {error}"
            channel.fail(closure(AmqpError(reason, spec.CONTENT_TOO_LARGE)))
            session.nack(consumer, given, refused=False)
            return
        self._last_tag += len(given)
        if not auto:
            self._unacknowledged.update(enumerate([(consumer, each) for each in given], first))
        if session.tracer is not None:
            self._trace(subscription.tag, first, given)
        channel.write(*pieces)
        if auto:
            channel.conversation.connection.line.when_sent(partial(session.ack, consumer, given))

    def _trace(self, consumer_tag: str, first: int, given: list[Delivery]) -> None:
        channel = self._channel
        for tag, delivery in enumerate(given, first):
            message = delivery.message
            redelivered = delivery.attempts > 0
            method = spec.Basic.Deliver(consumer_tag, tag, redelivered, *message.destination)
            channel.conversation.trace(
                "out", channel.number, method, message.headers, len(message.body)
            )

    # Verdicts

    def ack(self, method: Ack) -> None:
        """It takes effect with `pass_on_acks`, so that the core gets one batch."""
        if self._channel.transaction is None:
            self._acked += map(self._unacknowledged.pop, self._covered(*method))
        else:
            self._decide(self._covered(*method), self._session.ack)

    def pass_on_acks(self) -> None:
        if self._acked:
            acked, self._acked = self._acked, []
            _pass_on(acked, self._session.ack)

    def refuse(self, tag: int, multiple: bool, requeue: bool) -> None:
        verdict: _Verdict = self._session.nack
        self._decide(self._covered(tag, multiple), verdict if requeue else self._session.reject)

    def recover(self) -> None:
        held, self._unacknowledged = self._unacknowledged, {}
        _pass_on(held.values(), partial(self._session.nack, refused=False))

    def roll_back(self) -> None:
        if self._uncommitted:
            self._unacknowledged = dict(sorted((self._unacknowledged | self._uncommitted).items()))
            self._uncommitted = {}

    def _covered(self, tag: int, multiple: bool) -> list[int]:
        if tag in self._unacknowledged:
            return list(takewhile(tag.__ge__, self._unacknowledged)) if multiple else [tag]
        if multiple and not tag:
            return list(self._unacknowledged)
        raise Invalid(f"unknown delivery tag {tag}")

    def _decide(self, tags: list[int], verdict: _Verdict) -> None:
        if (transaction := self._channel.transaction) is None:
            _pass_on([self._unacknowledged.pop(tag) for tag in tags], verdict)
        else:
            transaction.on_commit(lambda: _pass_on(map(self._uncommitted.pop, tags), verdict))
            self._uncommitted.update({tag: self._unacknowledged.pop(tag) for tag in tags})


def _with_delivery_count(delivery: Delivery) -> Message:
    message, earlier = delivery.message, delivery.attempts
    if not earlier:
        return message
    return message.changed(headers=message.headers | {"x-delivery-count": Typed("l", earlier)})


def _pass_on(held: Iterable[_Held], verdict: _Verdict) -> None:
    for consumer, run in groupby(held, itemgetter(0)):
        verdict(consumer, [each[1] for each in run])
