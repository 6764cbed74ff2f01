"""Looks after queues that no client is attending to: sweeps, expires and deletes them."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Awaitable
from typing import TYPE_CHECKING

from proxy.core.backend import QueueInfo
from proxy.core.bridge import Bridge
from proxy.core.clock import Signal, now_ms, sleep, soon, spawn
from proxy.core.errors import ProxyError, Unavailable
from proxy.core.rules import refuses_when_full
from proxy.core.store import Json
from proxy.core.topology import PLAIN_QUEUE

if TYPE_CHECKING:
    from proxy.core.tenant import Tenant

log = logging.getLogger(__name__)

_ROUND_SECONDS = 0.5


class Housekeeper:
    def __init__(self, tenant: Tenant) -> None:
        self.bridge = Bridge(tenant)
        self._tenant = tenant
        self._subject = f"{tenant.name}/in-use"
        self._used: dict[str, int] = {}  # when each expiring queue was last used here
        self._doomed: Counter[str] = Counter()
        self._spared: set[str] = set()  # auto-delete queues that could not go at the first try
        self._judged = Signal()

    def queue_used(self, name: str) -> None:
        tenant = self._tenant
        spec = tenant.catalog.spec(name)
        if spec.expires is not None and name in tenant.catalog.queues:
            self._used[name] = now_ms()
        if tenant.leads and not tenant.store.shared and name not in tenant.queues:
            self._sweep(name, self._needs_sweeping(name))

    def queue_unused(self, name: str) -> None:
        """Its last consumer in this proxy has left."""
        self.queue_used(name)
        if self._tenant.catalog.spec(name).auto_delete:
            self._doomed[name] += 1
            soon(lambda: spawn(self._auto_delete(name)))

    async def settled(self, name: str) -> None:
        """Wait for an auto-delete under way, so that the next user gets a new queue."""
        while name in self._doomed:
            await self._judged.wait()

    async def _auto_delete(self, name: str) -> None:
        try:
            await self._quietly(self._delete_if_unused(name))
        finally:
            if name in self._tenant.catalog.queues or name in self._tenant.catalog.temporary:
                self._spared.add(name)
            self._doomed[name] -= 1
            if not self._doomed[name]:
                del self._doomed[name]
            self._judged.fire()

    async def run(self) -> None:
        self._tenant.store.answer(self._subject, self._report)
        try:
            while True:
                await self._quietly(self._round())
                await sleep(_ROUND_SECONDS)
        finally:
            self._tenant.store.answer(self._subject, None)

    async def _quietly(self, work: Awaitable[None]) -> None:
        try:
            await work
        except Unavailable:
            pass
        except ProxyError as error:
            log.warning(
                "housekeeping failed", extra={"tenant": self._tenant.name, "reason": str(error)}
            )

    async def _report(self, question: Json) -> Json:
        """Of the queues asked about: those with consumers here, and when the others were used."""
        return {
            "proxy": self._tenant.store.proxy_id,
            "busy": list(filter(self._has_consumers, question)),
            "used": {name: self._used[name] for name in question if name in self._used},
        }

    def _has_consumers(self, name: str) -> bool:
        queue = self._tenant.queues.get(name)
        return queue is not None and bool(queue.dispatcher.consumers)

    async def _round(self) -> None:
        tenant, catalog = self._tenant, self._tenant.catalog
        await self.bridge.update()
        spared, self._spared = self._spared, set()
        for name in spared:
            if catalog.spec(name).auto_delete and not self._has_consumers(name):
                self.queue_unused(name)
        self._used = {name: used for name, used in self._used.items() if name in catalog.queues}
        if not tenant.leads:
            for name in [name for name, queue in tenant.queues.items() if queue.swept]:
                self._sweep(name, False)
            return
        if not tenant.ready:
            return
        await self._delete_orphans()
        watched = [
            name
            for name, known in catalog.queues.items()
            if (spec := known.spec) and (spec.needs_sweeping or spec.expires)
        ]
        if not watched:
            return
        reports = await tenant.store.ask(self._subject, watched)
        busy = {name for report in reports for name in report["busy"]}
        for report in reports:
            for name, used in report["used"].items():
                self._used[name] = max(used, self._used.get(name, 0))
        elsewhere = {n for r in reports if r["proxy"] != tenant.store.proxy_id for n in r["busy"]}
        for name in watched:
            if (expires := catalog.spec(name).expires) is not None:
                if name in busy:
                    self._used[name] = now_ms()
                elif now_ms() - self._used.setdefault(name, now_ms()) >= expires:
                    await self._delete_if_unused(name)
            if self._needs_sweeping(name):
                await self._keep_in_bounds(name, name in elsewhere)
            else:
                self._sweep(name, False)

    def _needs_sweeping(self, name: str) -> bool:
        tenant = self._tenant
        enforced = tenant.placement.reading.backend.enforces_arguments
        return not enforced and tenant.catalog.spec(name).needs_sweeping

    def _sweep(self, name: str, wanted: bool) -> None:
        if wanted or name in self._tenant.queues:
            queue = self._tenant.queue(name)
            if queue.swept != wanted:
                queue.swept = wanted
                queue.review()

    async def _keep_in_bounds(self, name: str, read_elsewhere: bool) -> None:
        # A sweeper holds the queue's messages, so it makes way for any real reader.
        self._sweep(name, not read_elsewhere and not await self._has_native_readers(name))
        queue, spec = self._tenant.queues.get(name), self._tenant.catalog.spec(name)
        if queue is not None and spec.max_length is not None and not refuses_when_full(spec):
            # The limit may lie beyond what the window can see.
            excess = await queue.depth() - spec.max_length
            queue.discard(queue.dispatcher.take_first(max(excess, 0)), "maxlen")

    async def is_read(self, name: str) -> bool:
        """Whether the queue has a consumer in any proxy, or on the broker itself."""
        reports = await self._tenant.store.ask(self._subject, [name])
        return any(report["busy"] for report in reports) or await self._has_native_readers(name)

    async def _has_native_readers(self, name: str) -> bool:
        link = self._tenant.placement.reading
        if not link.backend.has_native_clients:
            return False
        ours = name in link.supplies
        info = await link.find_queue(name) or QueueInfo(0)
        return (info.consumers or 0) > (ours or name in link.supplies)

    async def _delete_if_unused(self, name: str) -> None:
        tenant = self._tenant
        if (spec := tenant.catalog.spec(name)) is PLAIN_QUEUE:  # it has gone already
            return

        def unused() -> bool:
            return tenant.catalog.spec(name) is spec and not self._has_consumers(name)

        if name not in tenant.catalog.temporary and await self.is_read(name):
            self._used[name] = now_ms()
            return
        await tenant.catalog.delete_queue(name, unused)

    async def _delete_orphans(self) -> None:
        """Remove what belonged to the connections of a proxy that has died."""
        catalog, store = self._tenant.catalog, self._tenant.store
        owners = {name: known.owner for name, known in catalog.queues.items() if known.owner}
        for binding_id, owner in catalog.wiring.binding_owners.items():
            owners[catalog.wiring.bindings[binding_id].destination] = owner
        if set(owners.values()) - {store.proxy_id}:
            live = await store.live_proxies()
            for name, owner in owners.items():
                if owner not in live:
                    await catalog.delete_queue(name)
