"""What a switch would move, and what it would leave behind."""

from __future__ import annotations

from collections import Counter
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from proxy.core.clock import gather
from proxy.core.switch_state import Plan, PlannedQueue
from proxy.core.topology import BUILT_IN_EXCHANGES

if TYPE_CHECKING:
    from proxy.core.tenant import Tenant


async def make_plan(
    tenant: Tenant, target: str, ask_feeds: Callable[[], Awaitable[list[list[str]]]]
) -> Plan:
    """`ask_feeds` gives the queues that each proxy is reading."""
    source, catalog = tenant.placement.writing, tenant.catalog
    listed = await source.call(lambda backend: backend.list_queues())
    names = sorted({*catalog.queues, *(listed or ())})
    # Asked before and after, so that a feed that opens or closes meanwhile is not taken for native.
    ours = Counter(name for feeds in await ask_feeds() for name in feeds)
    found = await gather(map(source.find_queue, names))
    ours |= Counter(name for feeds in await ask_feeds() for name in feeds)
    queues = []
    for name, info in zip(names, found, strict=True):
        depth, readers = info or (0, 0)
        if depth is not None and name in tenant.queues:
            depth += tenant.queues[name].dispatcher.waiting
        native = None if readers is None else max(readers - ours[name], 0)
        queues.append(PlannedQueue(name=name, depth=depth, native_consumers=native))
    obstacles = [
        f"queue {queue.name} has {queue.native_consumers} native consumer(s) on {source.name}"
        for queue in queues
        if queue.native_consumers and source.backend.has_native_clients
    ]
    obstacles += [
        f"exchange {name} was made on the broker, so its type and bindings are unknown"
        for name in sorted(catalog.wiring.foreign_exchanges)
    ]
    warnings = []
    if listed is None:
        warnings.append(
            f"{source.name} cannot list its queues: any that no client has used through the proxy "
            "will stay behind, unless they are named in the tenant's settings"
        )
    if source.backend.has_native_clients and any(q.native_consumers is None for q in queues):
        warnings.append(f"{source.name} cannot tell whether native programs read its queues")
    return Plan(
        source=source.name,
        target=target,
        queues=queues,
        exchanges=len(catalog.wiring.exchanges) - len(BUILT_IN_EXCHANGES),
        bindings=len(catalog.wiring.bindings),
        delayed=await tenant.store.count_delayed(tenant.name),
        obstacles=obstacles,
        warnings=warnings,
    )
