"""A tenant's queues: in the control store, and on its backends. `Wiring` has what leads to them."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from typing import TYPE_CHECKING, NamedTuple

from proxy.core.address import QUEUE, is_temporary
from proxy.core.backend import Backend
from proxy.core.clock import gather
from proxy.core.errors import (
    Conflict,
    OverLimit,
    ProxyError,
    Unavailable,
)
from proxy.core.link import Link
from proxy.core.locks import Locks
from proxy.core.replies import SIGNED_PREFIX
from proxy.core.store import Change
from proxy.core.target import Target
from proxy.core.topology import (
    BUILT_IN_EXCHANGES,
    PLAIN_QUEUE,
    QUEUE_FLAGS,
    QueueSpec,
    argument_name,
)
from proxy.core.wiring import Wiring

if TYPE_CHECKING:
    from proxy.core.tenant import Tenant

log = logging.getLogger(__name__)

_TEMPORARY_EXPIRES_MS = 30 * 60 * 1000
_AT_ONCE = 32
_shared_spec = lru_cache(256)(QueueSpec)
"""Most queues are alike, and a spec takes 760 bytes."""


class KnownQueue(NamedTuple):
    spec: QueueSpec | None
    """None for one that was found on the broker, made by somebody else."""
    owner: str | None = None
    """The proxy that an exclusive queue dies with."""


class Catalog:
    def __init__(self, tenant: Tenant) -> None:
        self.queues: dict[str, KnownQueue] = {}
        self.temporary: dict[str, QueueSpec] = {}  # this proxy's own, which are not recorded
        self.wiring = Wiring(tenant, self)
        self.router = self.wiring.router
        self.bindings_to = self.wiring.bindings_to
        self.state = object()  # replaced whenever something that a target relies on may be gone
        self.watchers: dict[Callable[[str], None], None] = {}  # told of each new queue
        self._tenant = tenant
        self._locks = Locks()
        self._being_made = 0

    def spec(self, queue: str) -> QueueSpec:
        known = self.queues.get(queue)
        return (known.spec if known else self.temporary.get(queue)) or PLAIN_QUEUE

    def invalidate(self) -> None:
        self.state = object()

    # Records

    def apply(self, change: Change) -> None:
        """Take in a record: one of ours, another proxy's, or one loaded at the start."""
        kind, name, value = change
        if kind == "queue" and value is None:
            self._forget_queue(name)
        elif kind == "queue":
            spec = value["spec"] and _shared_spec(**value["spec"])
            is_new = name not in self.queues
            self.queues[name] = KnownQueue(spec, value["owner"])
            for watcher in list(self.watchers) if is_new else ():
                watcher(name)
        else:
            self.wiring.apply(change)

    def _forget_queue(self, name: str) -> None:
        if self.temporary.pop(name, None) is None:
            self.queues.pop(name, None)
            self.invalidate()
        for link in self._tenant.placement.links.values():
            link.present.discard(name)
            link.attempts.pop(name, None)
        self._tenant.queue_gone(name)

    async def record(self, *changes: Change) -> None:
        if changes:
            await self._tenant.store.write(self._tenant.name, changes)
            for change in changes:
                self.apply(change)

    @contextmanager
    def room_for_one(self) -> Iterator[None]:
        """Hold a place in the quota while a destination is being made."""
        quota = self._tenant.settings.quotas.destinations
        exchanges = len(self.wiring.exchanges) - len(BUILT_IN_EXCHANGES)
        used = len(self.queues) + len(self.temporary) + exchanges + self._being_made
        if quota is not None and used >= quota:
            raise OverLimit(f"the tenant's quota of {quota} destinations is used up")
        self._being_made += 1
        try:
            yield
        finally:
            self._being_made -= 1

    # Targets

    async def prepare(self, target: Target) -> None:
        """Make sure of what a send needs, so that later sends can go straight out."""
        state, (exchange, key) = self.state, target.address
        if exchange != QUEUE:
            await self.wiring.require_exchange(exchange, for_sending=True)
        elif is_temporary(key) or key.startswith(SIGNED_PREFIX):
            pass
        elif target.declare is not None:
            await self.declare_queue(key, target.declare)
            if target.binding is not None:
                await self.wiring.bind(target.binding)
        else:
            target.missing = not await self.has_queue(key)
        target.checked = None if target.missing else state

    # Queues

    async def declare_queue(self, name: str, spec: QueueSpec, strict: bool = False) -> None:
        """Unless `strict`, only the arguments that `spec` gives must agree with the queue's."""
        await self._tenant.housekeeper.settled(name)
        placement = self._tenant.placement
        if any(name not in link.present for link in placement.declaring):
            await placement.wait_out_outage()
        async with self._locks.hold(name):
            links = placement.declaring
            known = self.queues.get(name)
            if known and known.spec and (conflict := _conflict(name, known.spec, spec, strict)):
                if await self._is_on_broker(name) or not links[0].backend.enforces_arguments:
                    raise conflict
                known = None  # deleted on the broker, behind our back
            if known is None:
                with self.room_for_one():
                    await self._add_queue(name, spec)
            elif known.spec is None and (strict or spec.arguments()):
                await self._add_queue(name, spec)
            else:
                missing = [link for link in links if name not in link.present]
                await self._make_on(missing, name, self.spec(name))
        self._tenant.housekeeper.queue_used(name)

    async def _add_queue(self, name: str, spec: QueueSpec) -> None:
        await self._make_on(self._tenant.placement.declaring, name, spec)
        owner = self._tenant.store.proxy_id if spec.exclusive else None
        record = {"spec": spec.model_dump(exclude_none=True), "owner": owner}
        await self.record(Change("queue", name, record))

    async def _make_on(self, links: list[Link], name: str, spec: QueueSpec) -> None:
        await gather(link.call(partial(self._make_queue, name, spec, link)) for link in links)

    async def declare_temporary(self, name: str, spec: QueueSpec) -> None:
        # The broker's expiry clears up after a proxy that dies.
        spec = spec.model_copy(update={"expires": _TEMPORARY_EXPIRES_MS, "exclusive": True})
        with self.room_for_one():
            await self._make_on(self._tenant.placement.declaring, name, spec)
        self.temporary[name] = spec
        self._tenant.queue(name).review()
        self._tenant.switch.carry(name)

    async def _make_queue(self, name: str, spec: QueueSpec, link: Link, backend: Backend) -> None:
        catch_all = self._tenant.settings.dead_letter_queue
        if catch_all not in (None, name) and not is_temporary(name):
            # What the broker expires or drops by itself must reach the catch-all too.
            caught = {"dead_letter_exchange": "", "dead_letter_routing_key": catch_all}
            if spec.dead_letter_exchange is None:
                with suppress(Conflict):  # it was there before; leave it as it is
                    await backend.declare_queue(name, spec.model_copy(update=caught))
                    link.present.add(name)
                    return
        await backend.declare_queue(name, spec)
        link.present.add(name)

    def is_ours(self, name: str) -> bool:
        """Whether the queue was declared through a proxy, and is to be made again if it is lost."""
        known = self.queues.get(name)
        return name in self.temporary or (known is not None and known.spec is not None)

    async def restore_queue(self, name: str, link: Link) -> None:
        """Make a queue of ours again, if this connection has not seen it yet."""
        if name not in link.present and self.is_ours(name):
            await self.copy_queue(name, link)

    async def copy_queue(self, name: str, link: Link) -> None:
        """Have any queue on a backend with all its bindings, which may be newer than it is."""
        if name not in link.present:
            await self._make_queue(name, self.spec(name), link, link.backend)
        if (exchanges := link.backend.exchanges) is not None:
            for binding in self.bindings_to(name):
                await exchanges.bind(binding)

    async def has_queue(self, name: str) -> bool:
        if name in self.temporary or name in self._tenant.placement.writing.present:
            return True
        known = self.queues.get(name)
        if known is not None and known.spec is not None:
            await self.declare_queue(name, known.spec)
            return True
        if is_temporary(name):
            return False
        await self._tenant.placement.writing.wait_out_outage()
        async with self._locks.hold(name):  # or we might adopt one that is being deleted
            if not await self._is_on_broker(name):
                return False
            await self.adopt(name)
            self._tenant.placement.writing.present.add(name)
        return True

    async def adopt(self, name: str) -> None:
        """Note a queue that was found on the broker, so that a switch takes it along."""
        if name not in self.queues:
            await self.record(Change("queue", name, {"spec": None, "owner": None}))
        for link in self._tenant.placement.declaring[1:]:
            await link.retry(partial(self.copy_queue, name, link))

    async def _is_on_broker(self, name: str) -> bool:
        return await self._tenant.placement.writing.find_queue(name) is not None

    async def delete_queue(self, name: str, only_if: Callable[[], bool] = lambda: True) -> None:
        placement = self._tenant.placement
        await placement.wait_out_outage()  # rather than forget a queue that is still there
        async with self._locks.hold(name):
            if not only_if():
                return
            bindings = self.bindings_to(name)
            for binding in bindings:
                await self.wiring.unbind(binding)
            if is_temporary(name):
                self._forget_queue(name)
            else:
                await self.record(Change("queue", name, None))
            supplies = [link.supplies.get(name) for link in placement.links.values()]
            await gather(supply.close() for supply in supplies if supply is not None)
            await placement.everywhere(lambda backend: backend.delete_queue(name))

    # Whole backends

    async def restore(self, link: Link, everything: bool = False) -> Mapping[str, ProxyError]:
        """Make on a backend what sends rely on without naming it; for a switch, every queue.

        Returns what the backend refused, by name.
        """
        refused: dict[str, ProxyError] = {}

        async def attempt(name: str, work: Awaitable[None]) -> None:
            try:
                await work
            except Unavailable:
                raise
            except ProxyError as error:
                log.warning("cannot declare", extra={"destination": name, "reason": str(error)})
                refused[name] = error

        if (exchanges := link.backend.exchanges) is not None:
            for name, spec in list(self.wiring.exchanges.items()):
                if name not in BUILT_IN_EXCHANGES:
                    await attempt(name, exchanges.declare(name, spec))
            for binding in [each for each in self.wiring.bindings.values() if each.to_exchange]:
                await attempt(binding.destination, exchanges.bind(binding))
        named = self._tenant.settings.queues.keys() | {self._tenant.settings.dead_letter_queue}
        queues = [
            name
            for name in (*self.queues, *self.temporary)
            if everything or name in named or self.spec(name).arguments() or self.bindings_to(name)
        ]
        make = self.copy_queue if everything else self.restore_queue
        for start in range(0, len(queues), _AT_ONCE):
            names = queues[start : start + _AT_ONCE]
            await gather(attempt(each, make(each, link)) for each in names)
        return refused


def _conflict(name: str, known: QueueSpec, wanted: QueueSpec, strict: bool) -> Conflict | None:
    for field, value in wanted:
        has = getattr(known, field)
        if field == "queue_type":
            has, value = has or "classic", value or ("classic" if strict else None)
        if has != value and (strict or (value is not None and field not in QUEUE_FLAGS)):
            return Conflict(f"queue {name} has {argument_name(field)} {has}, not {value}")
    return None
