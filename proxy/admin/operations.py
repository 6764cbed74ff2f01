"""The proxy as a whole: status, reload, probes and metrics."""

from collections import Counter

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import Field

from proxy import __version__
from proxy.admin.access import ADMIN, Call
from proxy.admin.metrics import render_metrics
from proxy.admin.observer import RELOAD, ask_all, group_of
from proxy.core.errors import Unavailable
from proxy.core.store import Json
from proxy.core.switch_state import Phase
from proxy.core.tenant import Tenant
from proxy.core.topology import Model
from proxy.web import Routes

routes = Routes[Call]()


class Health(Model):
    ok: bool = True


class ProxyStatus(Model):
    id: str
    host: str
    pid: int
    started: int = Field(description="Epoch milliseconds.")
    connections: int


class ProjectStatus(Model):
    id: str
    backend: str = Field(description="Where its sends go now.")
    phase: Phase
    source: str | None = Field(description="Of a switch under way, as is `target`.")
    target: str | None
    ready: bool
    backends: dict[str, str | None] = Field(description="Each in use, with its problem or null.")
    connections: int
    subscriptions: int
    totals: dict[str, int] = Field(description="Messages since each proxy started.")
    rates: dict[str, float] = Field(description="The same a second, over the last few seconds.")


class Overview(Model):
    version: str
    proxies: list[ProxyStatus]
    projects: list[ProjectStatus]


@routes.add("GET", "/healthz")
async def check_liveness(call: Call) -> Health:
    """Answers for as long as the process is serving."""
    return Health()


@routes.add("GET", "/readyz")
async def check_readiness(call: Call) -> Health:
    """503 while the control store, or a backend that a tenant needs, is away."""
    if not call.registry.store.in_good_standing():
        raise Unavailable("the control store is away")
    if not all(tenant.ready for tenant in call.registry.tenants.values()):
        raise Unavailable("a backend is away")
    return Health()


@routes.add("GET", "/metrics", access=ADMIN, media=CONTENT_TYPE_PLAIN_0_0_4)
async def read_metrics(call: Call) -> bytes:
    """This proxy's metrics, with those of its fellow workers, for Prometheus."""
    registry = call.registry
    everywhere = registry.workers > 1 and registry.store.in_good_standing()
    reports = await ask_all(registry.store, "report", everywhere)
    return await render_metrics(registry, [r for r in reports if r["group"] == group_of(registry)])


@routes.add("GET", "/api/status", access=ADMIN)
async def read_status(call: Call) -> Overview:
    """Every proxy and tenant. While the control store is away, only what this proxy knows."""
    registry = call.registry
    everywhere = registry.store.in_good_standing()
    reports = await ask_all(registry.store, "report", everywhere)
    proxies = [
        ProxyStatus(
            **{key: report[key] for key in ("id", "host", "pid", "started")},
            connections=sum(usage["connections"] for usage in report["tenants"].values()),
        )
        for report in sorted(reports, key=lambda report: report["started"])
    ]
    projects = [_project(registry.tenants[name], reports) for name in sorted(registry.tenants)]
    return Overview(version=__version__, proxies=proxies, projects=projects)


def _project(tenant: Tenant, reports: list[Json]) -> ProjectStatus:
    usages = [each["tenants"][tenant.name] for each in reports if tenant.name in each["tenants"]]
    totals: Counter[str] = Counter()
    rates: Counter[str] = Counter()
    backends: dict[str, str | None] = {}
    for usage in usages:
        totals.update(usage["totals"])
        rates.update(usage["rates"])
        backends |= {name: text or backends.get(name) for name, text in usage["backends"].items()}
    switch = tenant.switch.state
    return ProjectStatus(
        id=tenant.name,
        backend=tenant.backend_name,
        phase=switch.phase,
        source=switch.source,
        target=switch.source and switch.backend,
        ready=all(usage["ready"] for usage in usages),
        backends=backends,
        connections=sum(usage["connections"] for usage in usages),
        subscriptions=sum(usage["subscriptions"] for usage in usages),
        totals=totals,
        rates=dict(rates),
    )


@routes.add("POST", "/api/reload", status=204, access=ADMIN)
async def reload(call: Call) -> None:
    """Have this proxy and its fellow workers read their file and certificates again."""
    await call.registry.store.ask(RELOAD, group_of(call.registry))
