"""A tenant's exchanges and bindings: in the control store, and on its backends that route."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING

from proxy.core.backend import Backend, Exchanges
from proxy.core.clock import gather
from proxy.core.errors import Conflict, Forbidden, Invalid, NotFound, OverLimit
from proxy.core.locks import Locks
from proxy.core.routing import Router
from proxy.core.store import Change
from proxy.core.topology import BUILT_IN_EXCHANGES, Binding, ExchangeSpec

if TYPE_CHECKING:
    from proxy.core.catalog import Catalog
    from proxy.core.tenant import Tenant

_MATCH_MODES = ("all", "any", "all-with-x", "any-with-x")


class Wiring:
    def __init__(self, tenant: Tenant, catalog: Catalog) -> None:
        self.exchanges: dict[str, ExchangeSpec] = dict(BUILT_IN_EXCHANGES)
        self.foreign_exchanges: set[str] = set()  # used on a broker that routes, but not ours
        self.bindings: dict[str, Binding] = {}
        self.binding_owners: dict[str, str] = {}  # the proxy of a temporary queue's binding
        self.router = Router(self.exchanges)
        self._bound_to: dict[tuple[str, bool], dict[str, None]] = {}
        self._tenant = tenant
        self._catalog = catalog
        self._locks = Locks()

    def bindings_to(self, name: str, exchange: bool = False) -> list[Binding]:
        return [self.bindings[each] for each in self._bound_to.get((name, exchange), ())]

    def apply(self, change: Change) -> None:
        kind, name, value = change
        if kind == "exchange":
            self.exchanges.pop(name, None)
            self.foreign_exchanges.discard(name)
            if value is None:
                self._catalog.invalidate()
            elif value["spec"] is None:
                self.foreign_exchanges.add(name)
            else:
                self.exchanges[name] = ExchangeSpec.model_validate(value["spec"])
        elif kind == "binding":
            self._apply_binding(name, value and Binding.model_validate(value["binding"]))
            if value and value["owner"]:
                self.binding_owners[name] = value["owner"]

    def _apply_binding(self, binding_id: str, binding: Binding | None) -> None:
        if (old := self.bindings.pop(binding_id, None)) is not None:
            self.router.remove(binding_id, old)
            self.binding_owners.pop(binding_id, None)
            end = (old.destination, old.to_exchange)
            del self._bound_to[end][binding_id]
            if not self._bound_to[end]:
                del self._bound_to[end]
        if binding is not None:
            self.bindings[binding_id] = binding
            self.router.add(binding_id, binding)
            end = (binding.destination, binding.to_exchange)
            self._bound_to.setdefault(end, {})[binding_id] = None

    async def require_exchange(self, name: str, for_sending: bool = False) -> None:
        if name in self.exchanges:
            if for_sending and self.exchanges[name].internal:
                raise Forbidden(f"exchange {name} is internal, and takes no sends")
            return
        link = self._tenant.placement.writing
        exchanges = link.backend.exchanges
        if exchanges is None or not await link.retry(partial(exchanges.exists, name)):
            raise NotFound(f"there is no exchange {name}")
        if name not in self.foreign_exchanges:
            await self._catalog.record(Change("exchange", name, {"spec": None}))

    async def declare_exchange(self, name: str, spec: ExchangeSpec) -> None:
        async with self._locks.hold(name):
            if (known := self.exchanges.get(name)) is None:
                with self._catalog.room_for_one():
                    await self._on_declaring(lambda exchanges: exchanges.declare(name, spec))
                    await self._catalog.record(
                        Change("exchange", name, {"spec": spec.model_dump()})
                    )
                return
            for field, value in spec:
                if value != (has := getattr(known, field)):
                    raise Conflict(
                        f"exchange {name} has {field.replace('_', '-')} {has}, not {value}"
                    )

    async def delete_exchange(self, name: str) -> None:
        bindings = {*self.router.bindings_of(name), *self._bound_to.get((name, True), ())}
        await self._catalog.record(
            Change("exchange", name, None), *(Change("binding", each, None) for each in bindings)
        )
        await self._on_all(lambda exchanges: exchanges.delete(name))

    async def bind(self, binding: Binding) -> None:
        await self.require_exchange(binding.exchange)
        if binding.to_exchange:
            await self.require_exchange(binding.destination)
        elif not await self._catalog.has_queue(binding.destination):
            raise NotFound(f"there is no queue {binding.destination}")
        if binding.arguments.get("x-match", "all") not in _MATCH_MODES:
            raise Invalid("x-match must be all, any, all-with-x or any-with-x")
        limit = self._tenant.limits.bindings
        if len(self.bindings) >= limit and binding.id not in self.bindings:
            raise OverLimit(f"a tenant may have {limit} bindings")
        await self._on_declaring(lambda exchanges: exchanges.bind(binding))
        if binding.id not in self.bindings:
            is_temporary = binding.destination in self._catalog.temporary
            owner = self._tenant.store.proxy_id if is_temporary else None
            record = {"binding": binding.model_dump(), "owner": owner}
            await self._catalog.record(Change("binding", binding.id, record))
            await self._tenant.housekeeper.bridge.update()

    async def unbind(self, binding: Binding) -> None:
        await self._on_all(lambda exchanges: exchanges.unbind(binding))
        if binding.id in self.bindings:
            await self._catalog.record(Change("binding", binding.id, None))
            spec = self.exchanges.get(binding.exchange)
            if spec and spec.auto_delete and not self.router.bindings_of(binding.exchange):
                await self.delete_exchange(binding.exchange)

    async def _on_declaring(self, request: Callable[[Exchanges], Awaitable[None]]) -> None:
        links = [link for link in self._tenant.placement.declaring if link.backend.exchanges]
        await gather(link.call(lambda backend: _on_exchanges(backend, request)) for link in links)

    async def _on_all(self, request: Callable[[Exchanges], Awaitable[None]]) -> None:
        if any(link.backend.exchanges for link in self._tenant.placement.links.values()):
            await self._tenant.placement.everywhere(lambda backend: _on_exchanges(backend, request))


async def _on_exchanges(backend: Backend, request: Callable[[Exchanges], Awaitable[None]]) -> None:
    if backend.exchanges is not None:
        await request(backend.exchanges)
