"""One SUBSCRIBE: its consumers in the core, and the frames that they turn into."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from proxy.core.address import QUEUE, Address
from proxy.core.backend import Delivery
from proxy.core.consumer import Consumer
from proxy.core.deadletters import ORIGINAL_DESTINATION
from proxy.core.errors import NotFound, ProxyError
from proxy.core.message import Message, next_id
from proxy.frontends.stomp.dialects import Place
from proxy.frontends.stomp.encoding import encoder_for
from proxy.wire.stomp import header_lines

if TYPE_CHECKING:
    from proxy.frontends.stomp.conversation import Conversation

_REMEMBERED = 256
_repeats = itertools.count(2)


class Subscription:
    """Has several consumers for a list of destinations, or a wildcard over queues."""

    __slots__ = ("consumers", "destination", "id", "in_order", "is_auto", "owner", "watchers")

    def __init__(self, owner: Conversation, id_: str, destination: str, ack: str) -> None:
        self.owner = owner
        self.id = id_
        self.destination = destination
        self.is_auto = ack == "auto"
        # Unacknowledged ids, where one acknowledgement covers the earlier ones.
        self.in_order: OrderedDict[str, None] | None = OrderedDict() if ack == "client" else None
        self.consumers: list[Consumer] = []
        self.watchers: list[Callable[[str], None]] = []

    def end(self, release: bool) -> None:
        """Deliveries already written under auto ack stay, to be settled when they have gone."""
        owner = self.owner
        for watcher in self.watchers:
            owner.session.tenant.catalog.watchers.pop(watcher, None)
        consumers, self.consumers = self.consumers, []
        for consumer in consumers:
            if release and not self.is_auto and consumer.held:
                for key in self._keys_held_by(consumer):
                    del owner.unacknowledged[key]
                owner.session.release(consumer)
            else:
                owner.session.stop(consumer)

    def _keys_held_by(self, consumer: Consumer) -> set[str]:
        """Searches the whole connection only for a message that it was given twice."""
        unacknowledged = self.owner.unacknowledged
        ids = {delivery.message.id for delivery in consumer.held}
        keys = {key for key in ids if key in unacknowledged and unacknowledged[key][1] is consumer}
        if len(keys) == len(consumer.held):
            return keys
        return {key for key, each in unacknowledged.items() if each[1] is consumer}


class Outflow:
    """The sink of one of a subscription's consumers."""

    __slots__ = ("_encoder", "_openings", "_place", "_subscription")

    def __init__(self, subscription: Subscription, place: Place) -> None:
        owner = subscription.owner
        self._subscription = subscription
        self._place = place
        self._encoder = encoder_for(owner.dialect, owner.version, not subscription.is_auto)
        self._openings: dict[Address, bytes] = {}

    def deliver(self, consumer: Consumer, deliveries: list[Delivery]) -> None:
        subscription, encoder, openings = self._subscription, self._encoder, self._openings
        owner, in_order = subscription.owner, subscription.in_order
        unacknowledged = None if subscription.is_auto else owner.unacknowledged
        destination, opening = None, b""
        pieces: list[bytes] = []
        for delivery in deliveries:
            message = delivery.message
            message_id = message.id
            if unacknowledged is not None:
                # A 1.0 client names a delivery by this alone, and may hold the message twice.
                if message_id in unacknowledged:
                    message_id = f"{message_id}-{next(_repeats)}"
                unacknowledged[message_id] = (subscription, consumer, delivery)
                if in_order is not None:
                    in_order[message_id] = None
            if message.destination is not destination:
                destination = message.destination
                opening = openings.get(destination) or self._opening(message)
            if delivery.attempts or message_id is not message.id:
                head = encoder.head(message, message_id, delivery.attempts)
            elif (encoded := message.encoded) is not None and encoded[0] is encoder:
                head = encoded[1]
            else:
                head = encoder.head(message, message_id, 0)
                message.encoded = (encoder, head)
            pieces += (opening, head, message.body, b"\0")
        owner.write_messages(pieces, deliveries)
        if unacknowledged is None:
            owner.line.when_sent(partial(owner.session.ack, consumer, deliveries))

    def _opening(self, message: Message) -> bytes:
        """The lines that are this subscription's own."""
        dialect, place = self._subscription.owner.dialect, self._place
        sent_to = message.destination
        headers = {"subscription": self._subscription.id, "destination": place.spelled}
        if sent_to != place.address:
            if dialect.shows_origin or place.address.exchange != QUEUE:
                headers["destination"] = dialect.spell_for(sent_to, place)
            elif ORIGINAL_DESTINATION not in message.headers:
                headers[ORIGINAL_DESTINATION] = dialect.spell(sent_to)
        if len(self._openings) >= _REMEMBERED:
            self._openings.clear()
        lines = header_lines(headers, self._subscription.owner.version)
        opening = self._openings[sent_to] = f"MESSAGE\n{lines}".encode()
        return opening

    def cancelled(self, consumer: Consumer, error: ProxyError | None) -> None:
        subscription = self._subscription
        if error is None:
            end = Message(next_id(), self._place.address, {"browser": "end"}, b"", text=True)
            self.deliver(consumer, [Delivery(end, None, None)])
        elif subscription.watchers and isinstance(error, NotFound):  # one of a wildcard's queues
            with suppress(ValueError):  # it may not have finished joining
                subscription.consumers.remove(consumer)
            subscription.owner.session.stop(consumer)
        else:
            subscription.owner.fail(error, subscription=subscription.id)
