"""The running tenants, kept in step with the configuration file and the admin API."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from twisted.internet.defer import DeferredLock, succeed

from proxy.backends.plugins import create_backend
from proxy.config import BackendConfig, Config
from proxy.config.catalog import GUARDED, KINDS, Catalog
from proxy.config.explain import key_path
from proxy.config.rules import brokers_of
from proxy.core.backend import Backend, BackendContext
from proxy.core.clock import deferred, gather, sleep, soon, spawn
from proxy.core.errors import Conflict, Invalid, NotFound, ProxyError
from proxy.core.locks import leased
from proxy.core.replies import NativeReplies
from proxy.core.settings import TenantSettings
from proxy.core.store import Change, load_and_watch
from proxy.core.tenant import Tenant
from proxy.store.sql import SqlStore

log = logging.getLogger(__name__)

_LEASE = "catalog"
_ROLL_CALL = "roll-call"
_RETRY_SECONDS = 2


def trial_backend(name: str, backend: BackendConfig, config: Config, data_dir: Path) -> Backend:
    """A backend that belongs to no tenant, to learn whether its settings work."""
    replies = NativeReplies(b"", "", name)
    context = BackendContext(
        name, backend.url, backend.options, "check", "", data_dir, replies, config.folder
    )
    try:
        return create_backend(context)
    except Invalid as error:
        raise Invalid(f"{key_path('backends', name)}.{error}") from None


class Registry:
    def __init__(self, config: Config, store: SqlStore, workers: int = 1) -> None:
        self.workers = workers
        self.store = store
        self.catalog = Catalog(config)
        self.tenants: dict[str, Tenant] = {}
        self._applied = self.catalog
        self._guarded: set[str] = set()  # as far as the store is known to have them
        self._lock = DeferredLock()
        self._stopped = False

    async def start(self) -> None:
        self.store.answer(_ROLL_CALL, succeed)
        stored, _ = await load_and_watch(self.store, "", self._heard)
        self._guarded = {change.name for change in stored if change.kind == GUARDED}
        self.catalog = self._applied = self.catalog.changed(stored)
        await self._check(self.catalog, every_backend=True)
        self.store.answer(_LEASE, self._answer)
        await self._lock.run(self._apply)
        in_use = self.backends_in_use()
        self.catalog.check(in_use)
        for name in {name for names in in_use.values() for name in names}:
            await self._check_alone(name, self.catalog.backends[name])

    async def stop(self) -> None:
        self._stopped = True
        async with self._lock:
            await gather(tenant.stop() for tenant in self.tenants.values())

    def tenant(self, name: str) -> Tenant:
        if name not in self.tenants:
            raise NotFound(f"there is no tenant {name!r}")
        return self.tenants[name]

    def backends_in_use(self) -> dict[str, set[str]]:
        return {name: set(tenant.placement.links) for name, tenant in self.tenants.items()}

    async def check_target(self, tenant: str, backend: str) -> None:
        """Raise unless the tenant could switch to the backend."""
        if backend not in self.catalog.backends:
            raise NotFound(f"there is no backend {backend!r}")
        in_use = self.backends_in_use()
        await self._check_move(self.catalog, in_use[tenant], backend)
        self.catalog.check(in_use | {tenant: in_use[tenant] | {backend}})

    async def check_config(self, config: Config) -> None:
        """Raise if `reconfigure` could not take this."""
        await self._check(Catalog(config, self.catalog.records), every_backend=True)

    async def reconfigure(self, config: Config) -> None:
        self.catalog = Catalog(config, self.catalog.records)
        soon(self._catch_up)  # should this first try fail
        await self._lock.run(self._apply)

    async def change(self, propose: Callable[[Catalog], Sequence[Change]]) -> None:
        """Check, store and apply on every proxy. No other change comes between the steps."""
        async with self._lock, leased(self.store, _LEASE, 10, "another change to the tenants"):
            changes = propose(self.catalog)
            await self._check(self.catalog.changed(changes))
            await self.store.write("", changes)
            self.catalog = self.catalog.changed(changes)
            soon(self._catch_up)  # should the question below fail
        await self.store.ask(_LEASE, None)

    def create_tenant(self, name: str, settings: TenantSettings) -> Tenant:
        """Not started, and not among `tenants`."""
        open_backend = partial(self._open_backend, name, settings)
        return Tenant(name, settings, self.catalog.config.limits, self.store, open_backend)

    def _open_backend(
        self, tenant: str, settings: TenantSettings, name: str, replies: NativeReplies
    ) -> Backend:
        backend, config = self.catalog.backends.get(name), self.catalog.config
        if backend is None:
            raise NotFound(
                f"the tenant {tenant} has messages on the backend {name}, which is not configured;"
                f" put [{key_path('backends', name)}] back until its switch is finished"
            )
        context = BackendContext(
            name=name,
            url=backend.url,
            options=backend.options,
            tenant=tenant,
            prefix=settings.prefix,
            data_dir=config.data_dir,
            replies=replies,
            config_dir=config.folder,
            disk_limit=lambda: self.catalog.tenants.get(tenant, settings).quotas.disk_bytes,
        )
        return create_backend(context)

    async def _check_alone(self, name: str, backend: BackendConfig) -> None:
        """Each proxy would have embedded queues of its own, and clients would miss messages."""
        if backend.scheme != "embedded" or not self.store.shared:
            return
        if self.workers > 1 or len(await self.store.ask(_ROLL_CALL, None)) > 1:
            raise Invalid(
                f"{key_path('backends', name)}: embedded is for one process, and there are several"
                " on this control_store; put the tenant on an external broker first"
            )

    async def _check(self, new: Catalog, every_backend: bool = False) -> None:
        old, in_use = self.catalog, self.backends_in_use()
        for name, backend in new.backends.items():
            if every_backend or backend != old.backends.get(name):
                trial_backend(name, backend, new.config, new.config.data_dir)
        for name in in_use.keys() & new.tenants.keys() & old.tenants.keys():
            if new.tenants[name].prefix != old.tenants[name].prefix:
                raise Conflict(
                    f"{key_path('tenants', name, 'prefix')}: changing it would strand the"
                    " tenant's messages under their old names; make a new tenant instead"
                )
            for used in in_use[name]:
                if not _same_broker(old.backends[used], new.backends.get(used)):
                    raise Conflict(
                        f"{key_path('backends', used)}: the tenant {name} has messages there;"
                        " add the other broker under a new name, switch to it, and finish that"
                    )
        new.check(in_use)
        for name, settings in new.tenants.items():
            running = self.tenants.get(name)
            if running is None or settings.backend != running.settings.backend:
                await self._check_move(new, in_use.get(name, set()), settings.backend)

    async def _check_move(self, catalog: Catalog, sources: set[str], target: str) -> None:
        await self._check_alone(target, catalog.backends[target])
        for source in sources - {target}:
            if brokers_of(catalog.backends[source]) & brokers_of(catalog.backends[target]):
                raise Conflict(
                    f"{source} and {target} are the same broker: there is nothing to move"
                )

    def _heard(self, change: Change) -> None:
        if change.kind in KINDS:
            self.catalog = self.catalog.changed([change])
            soon(self._catch_up)

    def _catch_up(self) -> None:
        spawn(self._apply_until_done())

    async def _apply_until_done(self) -> None:
        while True:
            try:
                return await self._lock.run(self._apply)
            except ProxyError as error:
                log.warning("cannot apply a change yet", extra={"reason": str(error)})
                await sleep(_RETRY_SECONDS)

    async def _answer(self, question: None) -> None:
        await self._lock.run(self._apply)

    async def _apply(self) -> None:
        if self._stopped:
            return
        old, new = self._applied, self.catalog
        gone = [self.tenants.pop(name) for name in self.tenants.keys() - new.tenants.keys()]
        for name, used in self.backends_in_use().items():
            for backend in used & new.backends.keys():
                if old.backends.get(backend) != new.backends[backend]:
                    self.tenants[name].redial(backend)
        self._applied = new
        # Side by side: a tenant can be slow to drain, and a user who was removed must go at once.
        stopping = deferred(gather(tenant.stop() for tenant in gone))
        try:
            await gather(self._bring_up(name, settings) for name, settings in new.tenants.items())
        finally:
            await stopping
        if unrecorded := new.guarded - self._guarded:
            await self.store.write("", [Change(GUARDED, name, True) for name in unrecorded])
            self._guarded |= unrecorded

    async def _bring_up(self, name: str, settings: TenantSettings) -> None:
        running = self.tenants.get(name)
        if running is not None and settings == running.settings:
            return
        if name in self.catalog.config.tenants and not (settings.users or settings.anonymous):
            advice = "give the tenant a user, or set anonymous = true"
            log.warning("nobody can log in", extra={"tenant": name, "advice": advice})
        if running is not None:
            await running.reconfigure(settings)
            return
        tenant = self.create_tenant(name, settings)
        try:
            await tenant.start()
        except ProxyError:
            await tenant.stop()
            raise
        self.tenants[name] = tenant


def _same_broker(old: BackendConfig, new: BackendConfig | None) -> bool:
    return new is not None and (old.url == new.url or bool(brokers_of(old) & brokers_of(new)))
