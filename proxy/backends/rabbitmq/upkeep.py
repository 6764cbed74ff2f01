"""What a feed must find out, and do, so that its coming and going costs a queue nothing."""

from dataclasses import dataclass

from proxy.backends.rabbitmq.publisher import Publisher
from proxy.backends.rabbitmq.topology import Queues
from proxy.core.address import queue_address
from proxy.core.backend import Delivery
from proxy.core.clock import within

_RENEW_SECONDS = 3


@dataclass(frozen=True)
class Upkeep:
    queue: str
    queues: Queues
    publisher: Publisher
    usual_limit: int

    async def outlives_its_consumers(self) -> bool:
        return await self.queues.is_permanent(self.queue)

    async def renew_if_worn(self, deliveries: list[Delivery]) -> list[Delivery]:
        """Of deliveries about to be given back, those that fresh copies have replaced.

        A quorum queue counts each return and drops a message after too many, so before that the
        window goes to the end of the queue as new. No other kind of queue counts past 1.
        """
        declared = self.queues.delivery_limit(self.queue)
        worn = max(2, self.usual_limit * 3 // 4)
        if declared is not None:
            worn = min(worn, declared * 3 // 4)
        if all(delivery.attempts < worn for delivery in deliveries):
            return []
        parcel = (queue_address(self.queue), [delivery.message for delivery in deliveries])
        bounces = await within(_RENEW_SECONDS, self.publisher.publish([parcel], False), "renewing")
        refused = {bounce.message for bounce in bounces}
        return [delivery for delivery in deliveries if delivery.message not in refused]
