"""Keeps the proxy's own giving back of messages from costing a quorum queue any of them."""

from collections.abc import Iterable
from dataclasses import dataclass

from proxy.backends.rabbitmq.publisher import Publisher
from proxy.backends.rabbitmq.topology import Queues
from proxy.core.address import queue_address
from proxy.core.backend import Delivery
from proxy.core.clock import within

_RENEW_SECONDS = 3


class CountedDelivery(Delivery):
    """`returns` stays the broker's own count, while the core may correct `attempts`."""

    __slots__ = ("returns",)
    returns: int


@dataclass(frozen=True)
class Upkeep:
    queue: str
    queues: Queues
    publisher: Publisher
    usual_limit: int

    def is_worn(self, deliveries: Iterable[CountedDelivery]) -> bool:
        """A quorum queue counts each return and drops a message after too many.

        No other kind of queue counts past 1.
        """
        worn = max(2, self.usual_limit * 3 // 4)
        if (declared := self.queues.delivery_limits.get(self.queue)) is not None:
            worn = min(worn, declared * 3 // 4)
        return any(delivery.returns >= worn for delivery in deliveries)

    async def renew_if_worn(self, deliveries: list[CountedDelivery]) -> list[Delivery]:
        """Put a worn window at the end of the queue as new, and say which may now be settled."""
        if not self.is_worn(deliveries):
            return []
        parcel = (queue_address(self.queue), [delivery.message for delivery in deliveries])
        bounces = await within(_RENEW_SECONDS, self.publisher.publish([parcel], False), "renewing")
        refused = {bounce.message for bounce in bounces}
        return [delivery for delivery in deliveries if delivery.message not in refused]
