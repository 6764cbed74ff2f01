"""Prometheus metrics, made at each scrape from counts that the core keeps anyway."""

from collections.abc import Iterator, Mapping
from typing import get_args

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from proxy import __version__
from proxy.admin.observer import TOTALS
from proxy.admin.queues import broker_depths
from proxy.core.clock import gather
from proxy.core.store import Json
from proxy.core.switch_state import Phase
from proxy.registry import Registry


async def render_metrics(registry: Registry, reports: list[Json]) -> bytes:
    """`reports` are those of this proxy's workers."""
    tenants = dict(registry.tenants)
    depths = await gather(map(broker_depths, tenants.values()))
    return generate_latest(_Scrape(registry, reports, dict(zip(tenants, depths, strict=True))))


class _Scrape(Collector):
    def __init__(
        self, registry: Registry, reports: list[Json], depths: Mapping[str, dict[str, int | None]]
    ) -> None:
        self._registry = registry
        self._depths = depths
        self._families: dict[str, Metric] = {}
        # Each worker counts apart, so that the restart of one reads as a reset of its own series.
        self._workers = [
            ({"worker": str(report["pid"])} if registry.workers > 1 else {}, report)
            for report in reports
        ]

    def _add(self, name: str, help: str, value: float, /, **labels: str) -> None:
        if name not in self._families:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            self._families[name] = kind(name, help)
        self._families[name].add_sample(name, labels, value)

    def collect(self) -> Iterator[Metric]:
        self._add("mqproxy_info", "The running version.", 1, version=__version__)
        standing = self._registry.store.in_good_standing()
        self._add("mqproxy_control_store_up", "Whether the control store is in touch.", standing)
        for worker, report in self._workers:
            for name, value in report["process"].items():
                self._add(name, "Of the proxy's process.", value, **worker)
            self._add("mqproxy_timers", "Timers that are set.", report["timers"], **worker)
            for tenant in report["tenants"].keys() & self._registry.tenants.keys():
                self._add_usage(report["tenants"][tenant], tenant=tenant, **worker)
        for name, tenant in self._registry.tenants.items():
            for phase in get_args(Phase):
                now = phase == tenant.switch.state.phase
                self._add(
                    "mqproxy_switch_phase", "1 for the present.", now, tenant=name, phase=phase
                )
            for queue, depth in self._depths.get(name, {}).items():
                if depth is not None:
                    help = "Messages that wait on the backend."
                    self._add("mqproxy_queue_depth", help, depth, tenant=name, queue=queue)
        return iter(self._families.values())

    def _add_usage(self, usage: Json, **labels: str) -> None:
        for name in ("connections", "subscriptions", "temporary_queues"):
            self._add(f"mqproxy_{name}", f"Open {name.replace('_', ' ')}.", usage[name], **labels)
        for name in TOTALS:
            help = f"Messages {name.replace('_', '-')}."
            self._add(f"mqproxy_messages_{name}_total", help, usage["totals"][name], **labels)
        for backend, problem in usage["backends"].items():
            help = "Whether the tenant is connected to a backend that it uses."
            self._add("mqproxy_backend_up", help, problem is None, backend=backend, **labels)
