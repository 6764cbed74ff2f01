"""Every proxy's part in a switch: following the recorded phase, and running movers."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IDelayedCall

from proxy.core.clock import cancel, gather, later, spawn
from proxy.core.errors import Conflict, Unavailable
from proxy.core.link import Link
from proxy.core.mover import Mover
from proxy.core.rules import refuses_when_full
from proxy.core.store import Json
from proxy.core.supply import Supply
from proxy.core.switch_state import SwitchState

if TYPE_CHECKING:
    from proxy.core.tenant import Tenant

LONGEST_HOLD_SECONDS = 5
"""Sends go on by themselves after this, should the leader die before the source is drained."""
_PACE_SECONDS = 3


class Follower:
    def __init__(self, tenant: Tenant) -> None:
        self.probes: dict[str, Link] = {}  # links opened for a preflight
        self._closing: Deferred[None] | None = None  # the link that was left last
        self._tenant = tenant
        self._subject = f"{tenant.name}/switch"
        self._route: tuple[Link, Link] | None = None  # while queues are being carried
        self._movers: dict[str, Mover] = {}
        self._hold: IDelayedCall | None = None
        self._pace: IDelayedCall | None = None
        self._rates: dict[str, tuple[float, int, float]] = {}  # when, moved by then, per second

    def start(self) -> None:
        self._tenant.store.answer(self._subject, self._answer)

    async def stop(self) -> None:
        self._tenant.store.answer(self._subject, None)
        self._stop_movers()
        cancel(self._pace)
        await gather(link.stop() for link in list(self.probes.values()))

    def follow(self, state: SwitchState) -> None:
        """Point sends, subscribers and movers as the phase has it. Takes no time, so that no
        message can see half of the change."""
        tenant, placement = self._tenant, self._tenant.placement
        target = self._link(state.backend)
        source = self._link(state.source) if state.source is not None else target
        before_flip = state.phase in ("prepare", "move", "flip")
        placement.writing = source if before_flip else target
        placement.reading = source if state.phase == "prepare" else target
        placement.declaring = [source, target] if before_flip else [target]
        route = (source, target) if state.phase in ("move", "flip", "linger") else None
        if route != self._route:
            self._stop_movers()
            self._route = route
        if state.phase == "prepare":
            source.balance, target.balance = None, Counter()
        elif state.phase == "settled":
            target.balance = None
        for name in placement.links.keys() - {source.name, target.name}:
            left = placement.links[name]
            for queue in list(tenant.queues.values()):
                queue.give_back_from(left)
            self._closing = spawn(tenant.close_link(name))
        tenant.catalog.invalidate()
        # A feed that is open here is taken over as it is: what clients hold stays theirs.
        open_here = [name for name, supply in source.supplies.items() if not supply.is_closing]
        for queue in list(tenant.queues.values()):
            queue.review()
        for name in open_here:
            self.carry(name)
        if state.phase != "flip":
            self._release()
        if not before_flip:
            self._set_pace(None)

    def _link(self, name: str) -> Link:
        links = self._tenant.placement.links
        if name not in links:
            probe = self.probes.pop(name, None)
            links[name] = probe or self._tenant.new_link(name)
        return links[name]

    def carry(self, name: str) -> None:
        if self._route is None or name in self._movers:
            return
        tenant, (source, target) = self._tenant, self._route
        supply = Supply.of(source, name, tenant.store.shared)

        def singly() -> bool:
            """A broker that enforces a length refuses message by message."""
            spec = tenant.catalog.spec(name)
            return target.backend.enforces_arguments and refuses_when_full(spec)

        copy = partial(tenant.catalog.copy_queue, name, target)
        self._movers[name] = Mover(supply, target, partial(target.retry, copy), singly)

    def found_on_source(self, name: str) -> None:
        if name in self._movers:
            self._movers[name].try_source_again()

    def stop_carrying(self, name: str) -> None:
        self._rates.pop(name, None)
        if (mover := self._movers.pop(name, None)) is not None:
            mover.stop()

    def _stop_movers(self) -> None:
        for name in list(self._movers):
            self.stop_carrying(name)
        self._route = None

    def _release(self) -> None:
        cancel(self._hold)
        self._tenant.publisher.release(self)

    def _set_pace(self, rate: float | None) -> None:
        cancel(self._pace)
        self._tenant.rate.pace = rate
        if rate is not None:
            self._pace = later(_PACE_SECONDS, self._set_pace, None)

    # What the leader asks of every proxy

    async def ask_all(self, step: str, **arguments: Any) -> list[Json]:
        return await self._tenant.store.ask(self._subject, {"do": step, "with": arguments})

    async def _answer(self, question: Json) -> Json:
        steps: dict[str, Callable[..., Awaitable[Json]]] = {
            "prepare": self._do_prepare,
            "report": self._do_report,
            "pace": self._do_pace,
            "hold": self._do_hold,
            "release": self._do_release,
            "drain": self._do_drain,
            "finish": self._do_finish,
            "feeds": self._do_feeds,
            "balance": self._do_balance,
            "let go": self._do_let_go,
        }
        return await steps[question["do"]](**question["with"])

    async def _do_prepare(self, target: str) -> None:
        tenant = self._tenant
        link = tenant.placement.links.get(target)
        if link is None:
            raise Unavailable("a proxy has not heard of the switch yet")
        for name in list(tenant.catalog.temporary):
            if name in tenant.catalog.temporary:  # its connection may have ended meanwhile
                await link.retry(partial(tenant.catalog.copy_queue, name, link))
        await link.retry(partial(tenant.topics.restore, link))

    async def _do_report(self) -> Json:
        """Its movers. A feed that is still closing comes first, as what it gives back is older."""
        if self._route is not None:
            supplies = list(self._route[0].supplies.values())
            await gather(
                each.closed() for each in supplies if each.is_closing and self._route[0].connected
            )
        now, report = time.monotonic(), {}
        for name, mover in self._movers.items():
            then, moved, rate = self._rates.setdefault(name, (now, mover.moved, 0.0))
            if now - then >= 0.25:
                rate = (mover.moved - moved) / (now - then)
                self._rates[name] = (now, mover.moved, rate)
            report[name] = {
                "moved": mover.moved,
                "rate": rate,
                "carrying": mover.carrying,
                "problem": mover.problem and str(mover.problem),
            }
        return report

    async def _do_pace(self, rate: float | None) -> None:
        self._set_pace(rate)

    async def _do_hold(self) -> None:
        cancel(self._hold)
        self._hold = later(LONGEST_HOLD_SECONDS, self._release)
        self._tenant.publisher.hold(self)
        await self._tenant.publisher.idle()

    async def _do_release(self) -> None:
        self._release()

    async def _do_drain(self, flipping: bool) -> None:
        if self._route is not None:
            drains = [mover.drain() for mover in self._movers.values()]
            await gather([*drains, self._tenant.topics.catch_up(self._route[0])])
        if flipping:
            if self._hold is None or not self._hold.active():
                raise Unavailable("sends were held for too long")
            # The flip may now be recorded at any time, and would let sends overtake one that went
            # to the source meanwhile.
            self._hold.delay(self._tenant.limits.send_seconds)

    async def _do_finish(self, force: bool) -> None:
        if self._route is None:
            return
        for queue in list(self._tenant.queues.values()):
            queue.give_back_from(self._route[0])
        await self._do_drain(False)
        if not force and (lent := [name for name, mover in self._movers.items() if mover.lent]):
            raise Conflict(
                f"clients still hold unacknowledged messages from {self._route[0].name} "
                f"on {', '.join(sorted(lent)[:5])}; try again when they have answered"
            )

    async def _do_feeds(self) -> list[str]:
        return list(self._tenant.placement.writing.supplies)

    async def _do_let_go(self) -> None:
        if self._closing is not None:
            await self._closing

    async def _do_balance(self, backend: str) -> dict[str, int]:
        link = self._tenant.placement.links.get(backend)
        return dict(link.balance or {}) if link is not None else {}
