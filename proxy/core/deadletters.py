"""What becomes of a message that expires, overflows, is refused or cannot be routed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from proxy.core.address import Address, queue_address
from proxy.core.backend import Delivery
from proxy.core.clock import as_refusal, now_ms, sleep, spawn
from proxy.core.errors import ProxyError, may_pass
from proxy.core.message import Message, Typed, plain
from proxy.core.supply import is_current, settle
from proxy.core.target import Target
from proxy.core.topology import PLAIN_QUEUE

if TYPE_CHECKING:
    from proxy.core.queue import Queue
    from proxy.core.tenant import Tenant

Reason = Literal["expired", "maxlen", "rejected", "delivery_limit", "unroutable"]
ORIGINAL_DESTINATION = "original-destination"


class DeadLetters:
    def __init__(self, tenant: Tenant) -> None:
        self._tenant = tenant

    async def bury(
        self, queue: Queue, deliveries: list[Delivery], reason: Reason, fallback: str | None
    ) -> None:
        """Take deliveries off their queue, once their dead letters are safe."""
        tenant = self._tenant
        feed = deliveries[0].feed
        native = feed is not None and is_current(deliveries[0])
        native = native and feed is not None and feed.supply.link.backend.enforces_arguments
        own_route = tenant.catalog.spec(queue.name).dead_letter_exchange is not None
        elsewhere = fallback or tenant.settings.dead_letter_queue
        if native and (reason == "rejected" if own_route else not elsewhere):
            # The broker knows the queue's arguments, and policies that we cannot see.
            if own_route:
                tenant.counters.dead_lettered += len(deliveries)
            else:
                tenant.counters.dropped += len(deliveries)
            tenant.counters.expired += len(deliveries) * (reason == "expired")
            settle(deliveries, rejected=True)
            return
        try:
            await self.send([each.message for each in deliveries], queue.name, reason, fallback)
        except Exception as error:
            as_refusal(error)
            await sleep(1)
            queue.put_back(deliveries)
        else:
            queue.settle(deliveries)

    def offer(self, messages: Sequence[Message], queue: str, reason: Reason) -> None:
        """Send in the background what no queue holds, and so cannot wait for a second try."""

        async def send() -> None:
            try:
                await self.send(messages, queue, reason)
            except ProxyError:
                self._tenant.counters.dropped += len(messages)

        spawn(send())

    async def send(
        self, messages: Sequence[Message], queue: str, reason: Reason, fallback: str | None = None
    ) -> None:
        """Try the queue's dead-letter exchange, else `fallback`; then the tenant's catch-all.

        Raises if the backend is away or out of room.
        """
        tenant, counters = self._tenant, self._tenant.counters
        spec = tenant.catalog.spec(queue)
        left = [_with_death(message, queue, reason) for message in messages]
        if spec.dead_letter_exchange is not None:
            looping = [message for message in left if _goes_in_circles(message)]
            exchange, key = spec.dead_letter_exchange, spec.dead_letter_routing_key
            addressed = [
                (Address(exchange, message.destination.key if key is None else key), message)
                for message in left
                if not _goes_in_circles(message)
            ]
            left = await self._try(addressed, declare=False) + looping
        elif fallback is not None and fallback != queue:
            left = await self._try([(queue_address(fallback), each) for each in left], declare=True)
        catch_all = tenant.settings.dead_letter_queue
        if catch_all is not None and catch_all != queue:
            left = await self._try(
                [(queue_address(catch_all), each) for each in left], declare=True
            )
        counters.expired += len(messages) * (reason == "expired")
        counters.dead_lettered += len(messages) - len(left)
        counters.dropped += len(left)

    async def _try(self, addressed: list[tuple[Address, Message]], declare: bool) -> list[Message]:
        """Returns those that found no place."""
        runs: dict[Address, list[Message]] = {}
        for address, message in addressed:
            runs.setdefault(address, []).append(message.changed(destination=address))
        spec = PLAIN_QUEUE if declare else None
        bounces = await self._tenant.publisher.deliver(
            [(Target(address, spec), messages) for address, messages in runs.items()]
        )
        for bounce in bounces:
            if bounce.error is not None and may_pass(bounce.error):
                raise bounce.error
        return list({bounce.message.id: bounce.message for bounce in bounces}.values())


def _deaths(message: Message) -> list[dict[str, Any]]:
    deaths = message.headers.get("x-death")
    return [each for each in deaths if isinstance(each, dict)] if isinstance(deaths, list) else []


def _with_death(message: Message, queue: str, reason: Reason) -> Message:
    """Record origin and reason, in the headers that RabbitMQ's and ActiveMQ's clients read."""
    exchange, key = message.destination
    headers, deaths, count = message.headers.copy(), [], 1
    for death in _deaths(message):
        if (death.get("queue"), death.get("reason")) != (queue, reason):
            deaths.append(death)
        elif isinstance(earlier := plain(death.get("count")), int):
            count += min(earlier, 2**62)
    death = {
        "count": Typed("l", count),
        "reason": reason,
        "queue": queue,
        "time": Typed("T", now_ms() // 1000),
        "exchange": exchange,
        "routing-keys": [key],
    }
    if "expiration" in headers:
        death["original-expiration"] = headers.pop("expiration")
    headers["x-death"] = [death, *deaths]
    for name in ("reason", "queue", "exchange"):
        headers.setdefault(f"x-first-death-{name}", death[name])
        headers[f"x-last-death-{name}"] = death[name]
    headers.setdefault(ORIGINAL_DESTINATION, str(message.destination))
    return message.changed(headers=headers, expires=0)


def _goes_in_circles(message: Message) -> bool:
    """Whether it died here before, with no consumer having had a hand in it."""
    deaths = _deaths(message)
    refused = any(death.get("reason") in ("rejected", "delivery_limit") for death in deaths)
    return not refused and bool(plain(deaths[0]["count"]) > 1)
