"""Moving a live tenant to another backend.

    settled -> prepare -> move -> flip -> linger -> settled

The phase is a `Record` in the control store. Any proxy may begin or end a switch. The `Leader`
takes it from phase to phase, and the `Follower` in each proxy acts on the record.
"""

from __future__ import annotations

import logging
from collections import Counter
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from proxy.core.clock import gather, now_ms, sleep, within
from proxy.core.errors import Conflict, ProxyError, Unavailable
from proxy.core.link import Link
from proxy.core.locks import Lock
from proxy.core.preflight import make_plan
from proxy.core.store import Json
from proxy.core.switch_follower import Follower
from proxy.core.switch_leader import Leader
from proxy.core.switch_record import Record
from proxy.core.switch_state import Plan, QueueProgress, Status, Stranded, SwitchState

if TYPE_CHECKING:
    from proxy.core.tenant import Tenant

log = logging.getLogger(__name__)

_REACH_SECONDS = 15


class Switch:
    def __init__(self, tenant: Tenant) -> None:
        self._tenant = tenant
        self._record = Record(tenant)
        self._follower = Follower(tenant)
        self._operating = Lock()
        self.leader = Leader(tenant, self._record, self._follower)
        self.apply = self._record.apply
        self.wake = self._record.changed.fire
        self.carry = self._follower.carry
        self.stop_carrying = self._follower.stop_carrying

    @property
    def state(self) -> SwitchState:
        return self._record.state

    async def resume(self) -> None:
        await self._record.open(self._follower.follow)
        self._follower.start()

    async def stop(self) -> None:
        self._record.close()
        await self._follower.stop()

    # What operators ask for

    async def plan(self, target: str) -> Plan:
        """What would move and what stands in the way. Changes nothing."""
        async with self._operating:
            self._check_may_start(target)
            try:
                await self._reach(target)
                return await self._plan(target)
            finally:
                await self._drop_probe(target)

    async def start(self, target: str, force: bool = False) -> None:
        """Returns once the switch is under way. Naming the source of a switch turns it back."""
        async with self._operating:
            self._check_may_start(target)
            if self.state.phase != "settled":
                await self._turn_back(target)
                return
            tenant, state = self._tenant, self.state
            try:
                link = await self._reach(target)
                obstacles = (await self._plan(target)).obstacles
                if obstacles and not force:
                    raise Conflict(
                        "; ".join(obstacles) + ". Force the switch to go on without them"
                    )
                await self.leader.adopt_listed(tenant.placement.writing)
                refused = await link.retry(partial(tenant.catalog.restore, link, everything=True))
                for name, error in refused.items():
                    if not force or name in tenant.catalog.queues:
                        raise Conflict(f"{target} cannot hold {name}: {error}")
                await self._record.change(
                    state, phase="prepare", source=state.backend, backend=target, started=now_ms()
                )
            finally:
                await self._drop_probe(target)

    async def finish(self, force: bool = False) -> None:
        """Carry the last of the source over, and let go of it."""
        async with self._operating:
            state = self.state
            if state.phase != "linger" or state.source is None:
                raise Conflict(f"there is no flipped switch to finish; the phase is {state.phase}")
            if state.turn_back and not force:
                raise Conflict(f"the switch is turning back to {state.source}")
            source = self._tenant.placement.links[state.source]
            try:
                if not source.connected:
                    raise Unavailable(f"{source.name} is away, and may still hold messages")
                await within(_REACH_SECONDS, self.leader.empty(source, force), source.name)
            except Unavailable:
                if not force:
                    raise
            await self._record.change(
                state, phase="settled", source=None, started=None, turn_back=False
            )
            await self._follower.ask_all("let go")

    async def abort(self, force: bool = False) -> Stranded:
        """Go on from the source at once, leaving on the target whatever is there."""
        async with self._operating:
            state = self.state
            if state.source is None:
                raise Conflict("there is no switch to abort")
            target = self._tenant.placement.links[state.backend]
            if state.phase != "prepare" and target.connected and not force:
                raise Conflict(
                    f"{target.name} answers, so switch back to {state.source} and strand nothing"
                )
            balance: Counter[str] = Counter()
            for each in await self._follower.ask_all("balance", backend=target.name):
                balance.update(each)
            await self._record.change(
                state,
                phase="settled",
                backend=state.source,
                source=None,
                turn_back=False,
                started=None,
            )
            known = self._tenant.catalog.queues
            queues = {name: count for name, count in (+balance).items() if name in known}
            log.warning("switch aborted", extra={"tenant": self._tenant.name, "stranded": queues})
            return Stranded(backend=target.name, queues=queues)

    async def status(self) -> Status:
        state, placement = self.state, self._tenant.placement
        queues = []
        if state.source is not None:
            source = placement.links[state.source]
            reports = await self._follower.ask_all("report")
            names = sorted(
                {name for report in reports for name in report} & self._tenant.catalog.queues.keys()
            )
            queues = await gather(_progress(name, source, reports) for name in names)
        away = [f"{link.name}: {link.problem}" for link in placement.links.values() if link.problem]
        return Status(
            phase=state.phase,
            backend=placement.writing.name,
            source=state.source,
            target=state.source and state.backend,
            turn_back=state.turn_back,
            started=state.started,
            problem="; ".join(away) or self._record.problem,
            queues=queues,
        )

    async def follow_settings(self) -> None:
        """A changed `backend` setting starts a switch, as soon as one can start."""
        while (wanted := self._tenant.settings.backend) != self.state.configured:
            try:
                if self._tenant.leads:
                    if wanted != self.state.backend:
                        await self.start(wanted)
                    await self._record.change(self.state, configured=wanted)
                    self._record.problem = None
                    return
            except ProxyError as error:
                self._record.note(f"cannot switch to {wanted}: {error}")
            await sleep(1)

    def _check_may_start(self, target: str) -> None:
        state = self.state
        if state.source is None and target == state.backend:
            raise Conflict(f"the tenant is on {target} already")
        if state.source is not None and (target != state.source or state.turn_back):
            advice = "finish it first" if state.phase == "linger" else "wait for it"
            raise Conflict(
                f"a switch from {state.source} to {state.backend} is under way; {advice}"
            )

    async def _turn_back(self, source: str) -> None:
        """The target may hold the older messages, so the flip is completed first."""
        state = self.state
        await self._reach(source)
        await self._record.change(state, turn_back=True)

    async def _reach(self, name: str) -> Link:
        link = self._tenant.placement.links.get(name)
        if link is None:
            link = self._follower.probes[name] = self._tenant.new_link(name)
        await within(_REACH_SECONDS, link.first_attempt(), f"backend {name}")
        if link.problem is not None:
            raise Unavailable(f"backend {name} is unreachable: {link.problem}")
        await link.backend.check_atomic()  # Queues move in atomic batches.
        return link

    async def _drop_probe(self, name: str) -> None:
        if (link := self._follower.probes.pop(name, None)) is not None:
            await link.stop()

    async def _plan(self, target: str) -> Plan:
        source = self._tenant.placement.writing
        if not source.connected:
            raise Unavailable(f"the source, {source.name}, is unreachable: {source.problem}")
        return await make_plan(self._tenant, target, lambda: self._follower.ask_all("feeds"))


async def _progress(name: str, source: Link, reports: list[Json]) -> QueueProgress:
    movers = [report[name] for report in reports if name in report]
    left: int | None = None
    if source.connected:
        with suppress(ProxyError):
            info = await source.backend.find_queue(name)
            depth = info.depth if info else 0
            left = None if depth is None else depth + sum(each["carrying"] for each in movers)
    rate = sum(each["rate"] for each in movers)
    return QueueProgress(
        name=name,
        moved=sum(each["moved"] for each in movers),
        left=left,
        rate=rate,
        seconds_left=0 if left == 0 else left / rate if left and rate else None,
        problem=next((each["problem"] for each in movers if each["problem"]), None),
    )
