"""What each proxy tells about itself, whichever of them an operator happens to ask."""

import os
import socket
import time
from collections import deque
from contextlib import suppress
from dataclasses import fields
from typing import Any, NamedTuple

from prometheus_client import ProcessCollector
from twisted.internet.task import LoopingCall

from proxy.core.clock import Signal, now_ms, reactor, soon, within
from proxy.core.counters import Counters
from proxy.core.errors import Conflict, Unavailable
from proxy.core.session import Session
from proxy.core.store import Json
from proxy.core.tenant import Tenant
from proxy.registry import Registry
from proxy.store.sql import SqlStore

TOTALS = [field.name for field in fields(Counters) if field.type is int]
RELOAD = "reload"

_SUBJECT = "observe"
_SAMPLE_SECONDS = 2


class _Sample(NamedTuple):
    time: float
    totals: dict[str, int]
    queue_in: dict[str, int]
    queue_out: dict[str, int]


def _sample(counters: Counters) -> _Sample:
    totals = {name: getattr(counters, name) for name in TOTALS}
    return _Sample(time.monotonic(), totals, dict(counters.queue_in), dict(counters.queue_out))


def _rates(now: dict[str, int], then: dict[str, int], seconds: float) -> dict[str, float]:
    return {name: max(count - then.get(name, 0), 0) / seconds for name, count in now.items()}


def group_of(registry: Registry) -> str:
    """The same for the workers of one `mqproxy run`, and for no other proxy."""
    if registry.workers == 1:
        return registry.store.proxy_id
    return f"{socket.gethostname()}/{os.getppid()}"


async def ask_all(
    store: SqlStore, topic: str, everywhere: bool = True, **arguments: Any
) -> list[Json]:
    """The joined lists that each proxy's `Observer` gives on a topic."""
    ask = store.ask if everywhere else store.ask_self
    answers = await ask(_SUBJECT, {"topic": topic, "arguments": arguments})
    return [item for answer in answers for item in answer]


class Observer:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._started = now_ms()
        self._samples: deque[dict[Tenant, _Sample]] = deque([{}], maxlen=2)
        self._sampler = LoopingCall(self._take_sample)

    def start(self) -> None:
        self._sampler.start(_SAMPLE_SECONDS)
        self._registry.store.answer(_SUBJECT, self._answer)

    def _take_sample(self) -> None:
        tenants = self._registry.tenants.values()
        self._samples.append({tenant: _sample(tenant.counters) for tenant in tenants})

    def _compare(self, tenant: Tenant) -> tuple[_Sample, _Sample, float]:
        now = _sample(tenant.counters)
        then = self._samples[0].get(tenant) or _Sample(now.time, {}, {}, {})
        return now, then, max(now.time - then.time, _SAMPLE_SECONDS)

    async def _answer(self, question: Json) -> Json:
        return await getattr(self, f"_on_{question['topic']}")(**question["arguments"])

    async def _on_report(self) -> list[Json]:
        process = ProcessCollector(registry=None).collect()
        report = {
            "id": self._registry.store.proxy_id,
            "group": group_of(self._registry),
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "started": self._started,
            "process": {s.name: s.value for family in process for s in family.samples},
            "timers": len(reactor().getDelayedCalls()),
            "tenants": {name: self._usage(each) for name, each in self._registry.tenants.items()},
        }
        return [report]

    def _usage(self, tenant: Tenant) -> Json:
        now, then, seconds = self._compare(tenant)
        return {
            "connections": len(tenant.sessions),
            "subscriptions": tenant.subscriptions,
            "temporary_queues": len(tenant.catalog.temporary),
            "totals": now.totals,
            "rates": _rates(now.totals, then.totals, seconds),
            "ready": tenant.ready,
            "backends": {
                name: None if link.connected else str(link.problem or "connecting")
                for name, link in tenant.placement.links.items()
            },
        }

    async def _on_queues(self, id: str) -> list[Json]:
        if (tenant := self._registry.tenants.get(id)) is None:
            return []
        now, then, seconds = self._compare(tenant)
        rates_in = _rates(now.queue_in, then.queue_in, seconds)
        rates_out = _rates(now.queue_out, then.queue_out, seconds)
        rows = []
        for name in {*tenant.queues, *rates_in, *rates_out} & tenant.catalog.queues.keys():
            row = {"rate_in": rates_in.get(name, 0), "rate_out": rates_out.get(name, 0)}
            if queue := tenant.queues.get(name):
                consumers = queue.dispatcher.consumers
                row["consumers"] = len(consumers)
                row["unacknowledged"] = sum(len(each.held) for each in consumers)
                row["fetched"] = queue.dispatcher.waiting
            rows.append([name, row])
        return rows

    def _sessions(self, id: str) -> dict[str, Session]:
        tenant = self._registry.tenants.get(id)
        return tenant.sessions if tenant else {}

    async def _on_connections(self, id: str) -> list[Json]:
        return [
            {
                "id": session.id,
                "proxy": self._registry.store.proxy_id,
                "protocol": session.client.protocol,
                "peer": session.client.peer,
                "user": session.username,
                "client_id": session.client_id,
                "connected_at": session.connected_at,
                "subscriptions": len(session.consumers),
            }
            for session in self._sessions(id).values()
        ]

    async def _on_subscriptions(self, id: str) -> list[Json]:
        return [
            {
                "connection": session.id,
                "destination": destination,
                "prefetch": consumer.options.prefetch,
                "unacknowledged": len(consumer.held),
            }
            for session in self._sessions(id).values()
            for consumer, destination in session.consumers.items()
        ]

    async def _on_close(self, id: str, connection: str) -> list[Json]:
        if (session := self._sessions(id).get(connection)) is None:
            return []
        session.client.dismiss(Unavailable("an operator closed this connection"))
        return [connection]

    async def _on_trace(self, id: str, connection: str, seconds: float, count: int) -> list[Json]:
        if (session := self._sessions(id).get(connection)) is None:
            return []
        if session.tracer is not None:
            raise Conflict("this connection is being traced already")
        frames: list[Json] = []
        full = Signal()

        def note(frame: Json) -> None:
            frames.append(frame)
            if len(frames) == count:
                session.tracer = None
                soon(full.fire)

        session.tracer = note
        with suppress(Unavailable):
            await within(seconds, full.wait(), "trace")
        session.tracer = None
        return [frames]
