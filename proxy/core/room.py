"""Room in queues that refuse sends when full, for brokers that do not see to that themselves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from proxy.core.address import QUEUE
from proxy.core.errors import QueueFull
from proxy.core.message import Message
from proxy.core.rules import refuses_when_full
from proxy.core.target import Run

if TYPE_CHECKING:
    from proxy.core.tenant import Tenant


def bounded_arrivals(tenant: Tenant, runs: Sequence[Run]) -> dict[str, list[Message]]:
    """What the runs bring to each such queue."""
    catalog = tenant.catalog
    bounded: dict[str, list[Message]] = {}
    for target, messages in runs:
        parcels = [] if target.missing else [(target.address, messages)]
        if parcels and target.address.exchange != QUEUE:
            parcels, _ = catalog.router.route(target.address, messages)
        for (exchange, name), arriving in parcels:
            if exchange == QUEUE and refuses_when_full(catalog.spec(name)):
                bounded.setdefault(name, []).extend(arriving)
    return bounded


async def count_fitting(tenant: Tenant, name: str, messages: list[Message]) -> int:
    queue, spec = tenant.queue(name), tenant.catalog.spec(name)
    async with queue.reading(1) as dispatcher:
        length, size = await queue.depth(), dispatcher.waiting_bytes
        room = sum(max(consumer.room, 0) for consumer in dispatcher.consumers)
    fitting = min(room, len(messages))
    for message in messages[fitting:]:
        length, size = length + 1, size + len(message.body)
        if any(
            limit is not None and used > limit
            for used, limit in ((length, spec.max_length), (size, spec.max_length_bytes))
        ):
            break
        fitting += 1
    return fitting


def turn_away(tenant: Tenant, name: str, excess: list[Message]) -> QueueFull:
    if tenant.catalog.spec(name).overflow == "reject-publish-dlx":
        tenant.dead_letters.offer(excess, name, "maxlen")
    return QueueFull(f"queue {name} is full")
