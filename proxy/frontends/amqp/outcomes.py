"""What becomes of a channel's publishes: confirms, refusals and returns."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING

from proxy.core.errors import ProxyError, QueueFull
from proxy.core.message import Message
from proxy.frontends.amqp.codes import closure
from proxy.wire.amqp import Ack, Pieces, Publish, ack_frame, add_content, method_frame, spec

if TYPE_CHECKING:
    from proxy.frontends.amqp.channel import Channel


@dataclass(slots=True)
class _Followed:
    """A publish that may have to be returned, or that takes several positions for its copies."""

    first: int
    last: int
    method: Publish
    properties: bytes
    bounces_needed: int


class Outcomes:
    """The outbox counts sends, by position. The client counts publishes, by number."""

    __slots__ = ("_answered", "_channel", "_followed", "_offset", "confirming", "position")

    def __init__(self, channel: Channel) -> None:
        self.position = 0  # of the latest send, be it in an open transaction
        self.confirming = False
        self._channel = channel
        self._followed: deque[_Followed] = deque()
        self._offset = 0  # from a number to its position
        self._answered = 0  # a number

    def start_confirming(self) -> None:
        """Call it when no send is under way."""
        if not self.confirming:
            self.confirming, self._offset = True, self.position

    def follow(self, method: Publish, properties: bytes, copies: int, bounces_needed: int) -> None:
        """Note the publish that has just been sent."""
        last = self.position
        self._followed.append(_Followed(last - copies, last, method, properties, bounces_needed))

    def roll_back(self, position: int) -> None:
        self.position = position
        self._followed.clear()

    def confirmed(self, position: int) -> None:
        followed, channel = self._followed, self._channel
        while followed and followed[0].last <= position:
            done = followed.popleft()
            self._offset += done.last - done.first
        if followed and followed[0].first <= position:
            position = followed[0].first - 1
        number = position - self._offset
        if self.confirming and number > self._answered:
            multiple, self._answered = number > self._answered + 1, number
            channel.write(ack_frame(channel.number, number, multiple))
            if channel.session.tracer is not None:
                channel.conversation.trace("out", channel.number, Ack(number, multiple))

    def bounced(self, position: int, message: Message, error: ProxyError | None) -> None:
        followed, channel = self._followed, self._channel
        if error is None and not followed:
            return
        self.confirmed(position - 1)
        own = followed[0] if followed and followed[0].first <= position else None
        if error is None:
            if own is not None:
                own.bounces_needed -= 1
                if own.method.mandatory and not own.bounces_needed:
                    self._return(own.method, own.properties, message.body)
        elif not isinstance(error, QueueFull) or channel.transaction is not None:
            channel.fail(closure(error, spec.Basic.Publish))
        elif self.confirming:
            number = (own.first if own else position) - self._offset
            if number > self._answered:
                self._answered = number
                channel.say(spec.Basic.Nack(number, False, False))

    def _return(self, publish: Publish, properties: bytes, body: bytes) -> None:
        channel = self._channel
        method = spec.Basic.Return(spec.NO_ROUTE, "NO_ROUTE", publish.exchange, publish.routing_key)
        pieces: Pieces = [method_frame(channel.number, method)]
        add_content(pieces, channel.number, properties, body, channel.conversation.frame_max)
        channel.write(b"".join(pieces))
        if channel.session.tracer is not None:
            channel.conversation.trace("out", channel.number, method, None, len(body))
