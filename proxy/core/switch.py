"""Moving a live tenant to another backend.

    settled -> prepare -> move -> flip -> linger -> settled

The phase is a record in the control store. Any proxy may begin or end a switch, the leading one
takes it from phase to phase, and each of them follows the record.
"""

from __future__ import annotations

import logging
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from proxy.core.clock import Signal, gather, now_ms, sleep, spawn, within
from proxy.core.errors import Conflict, ProxyError, Unavailable
from proxy.core.link import Link
from proxy.core.locks import Locks
from proxy.core.preflight import make_plan
from proxy.core.store import Change, Json
from proxy.core.switch_follower import LONGEST_HOLD_SECONDS, Follower
from proxy.core.switch_state import Plan, QueueProgress, Status, Stranded, SwitchState

if TYPE_CHECKING:
    from proxy.core.tenant import Tenant

log = logging.getLogger(__name__)

_ROUND_SECONDS = 0.25
_LINGER_ROUND_SECONDS = 1
_REACH_SECONDS = 15
_SHORT_DRAIN_SECONDS = 0.04
"""The flip waits until carrying the rest takes no longer than this, or gets no quicker."""
_PATIENT_ROUNDS = 8
_SLOWEST_PACE = 200


class Switch:
    def __init__(self, tenant: Tenant) -> None:
        self._tenant = tenant
        self._follower = Follower(tenant)
        self._subject = f"{tenant.name}/switch"
        self._recorded: SwitchState | None = None
        self._following = False
        self._problem: str | None = None
        self._changed = Signal()
        self._locks = Locks()
        self.carry = self._follower.carry
        self.stop_carrying = self._follower.stop_carrying
        self.wake = self._changed.fire

    @property
    def state(self) -> SwitchState:
        backend = self._tenant.settings.backend
        return self._recorded or SwitchState(backend=backend, configured=backend)

    def apply(self, change: Change) -> None:
        if change.kind == "placement" and change.value is not None:
            self._recorded = SwitchState.model_validate(change.value)
            if self._following:
                self._follower.follow(self._recorded)
                self.wake()

    async def resume(self) -> None:
        if self._recorded is None:
            await self._record(self.state)
        self._following = True
        self._follower.follow(self.state)
        self._tenant.store.answer(self._subject, self._follower.answer)

    async def stop(self) -> None:
        self._following = False
        self._tenant.store.answer(self._subject, None)
        self._follower.stop()
        await gather(link.stop() for link in self._follower.probes.values())

    async def _record(self, state: SwitchState) -> None:
        change = Change("placement", "", state.model_dump())
        await self._tenant.store.write(self._tenant.name, [change])
        if state.phase != self.state.phase:
            log.info("switch", extra={"tenant": self._tenant.name, **state.model_dump()})
        self.apply(change)

    async def _ask(self, step: str, **arguments: Any) -> list[Json]:
        return await self._tenant.store.ask(self._subject, {"do": step, "with": arguments})

    # What operators ask for

    async def plan(self, target: str) -> Plan:
        """What would move and what stands in the way. Changes nothing."""
        async with self._locks.hold("operator"):
            self._check_may_start(target)
            try:
                await self._reach(target)
                return await self._plan(target)
            finally:
                await self._drop_probe(target)

    async def start(self, target: str, force: bool = False) -> None:
        """Returns once the switch is under way. Naming the source of a switch turns it back."""
        async with self._locks.hold("operator"):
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
                await self._adopt_listed(tenant.placement.writing)
                refused = await link.retry(partial(tenant.catalog.restore, link, everything=True))
                for name, error in refused.items():
                    if not force or name in tenant.catalog.queues:
                        raise Conflict(f"{target} cannot hold {name}: {error}")
                await self._change(
                    state, phase="prepare", source=state.backend, backend=target, started=now_ms()
                )
            finally:
                await self._drop_probe(target)

    async def finish(self, force: bool = False) -> None:
        """Carry the last of the source over, and let go of it."""
        async with self._locks.hold("operator"):
            state = self.state
            if state.phase != "linger" or state.source is None:
                raise Conflict(f"there is no flipped switch to finish; the phase is {state.phase}")
            if state.turn_back and not force:
                raise Conflict(f"the switch is turning back to {state.source}")
            source = self._tenant.placement.links[state.source]
            try:
                if not source.connected:
                    raise Unavailable(f"{source.name} is away, and may still hold messages")
                await within(_REACH_SECONDS, self._empty(source, force), source.name)
            except Unavailable:
                if not force:
                    raise
            await self._change(state, phase="settled", source=None, started=None, turn_back=False)

    async def abort(self, force: bool = False) -> Stranded:
        """Go on from the source at once, leaving on the target whatever is there."""
        async with self._locks.hold("operator"):
            state = self.state
            if state.source is None:
                raise Conflict("there is no switch to abort")
            target = self._tenant.placement.links[state.backend]
            if state.phase != "prepare" and target.connected and not force:
                raise Conflict(
                    f"{target.name} answers, so switch back to {state.source} and strand nothing"
                )
            balance: Counter[str] = Counter()
            for each in await self._ask("balance", backend=target.name):
                balance.update(each)
            await self._change(
                state, phase="settled", backend=state.source, source=None, turn_back=False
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
            reports = await self._ask("report")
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
            problem="; ".join(away) or self._problem,
            queues=queues,
        )

    async def follow_settings(self) -> None:
        """A changed `backend` setting starts a switch, as soon as one can start."""
        while (wanted := self._tenant.settings.backend) != self.state.configured:
            try:
                if self._tenant.leads:
                    if wanted != self.state.backend:
                        await self.start(wanted)
                    await self._change(self.state, configured=wanted)
                    self._problem = None
                    return
            except ProxyError as error:
                self._note(f"cannot switch to {wanted}: {error}")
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
        await self._change(state, turn_back=True)

    async def _reach(self, name: str) -> Link:
        link = self._tenant.placement.links.get(name)
        if link is None:
            link = self._follower.probes[name] = self._tenant.new_link(name)
        await within(_REACH_SECONDS, link.first_attempt(), f"backend {name}")
        if link.problem is not None:
            raise Unavailable(f"backend {name} is unreachable: {link.problem}")
        return link

    async def _drop_probe(self, name: str) -> None:
        if (link := self._follower.probes.pop(name, None)) is not None:
            await link.stop()

    async def _plan(self, target: str) -> Plan:
        source = self._tenant.placement.writing
        if not source.connected:
            raise Unavailable(f"the source, {source.name}, is unreachable: {source.problem}")
        return await make_plan(self._tenant, target, lambda: self._ask("feeds"))

    async def _change(self, seen: SwitchState, **changes: Any) -> None:
        """Record a step, unless an operator or another proxy has taken one since `seen`."""
        store, lease = self._tenant.store, f"{self._tenant.name}/placement"
        async with self._locks.hold("record"):
            while not await store.acquire(lease):
                await sleep(0.01)
            try:
                now = self.state
                if (seen.source, seen.backend) != (now.source, now.backend):
                    raise Conflict("another switch has begun or ended meanwhile")
                await self._record(now.model_copy(update=changes))
            finally:
                await store.release(lease)

    def _note(self, problem: str) -> None:
        if problem != self._problem:
            log.warning("switch held up", extra={"tenant": self._tenant.name, "reason": problem})
        self._problem = problem

    # The leader's work

    async def run(self) -> None:
        while True:
            state = self.state
            if state.source is None or not self._tenant.leads:
                await self._changed.wait()
                continue
            links = self._tenant.placement.links
            step = {"prepare": self._prepare, "linger": self._linger}.get(state.phase, self._move)
            try:
                await step(state, links[state.source], links[state.backend])
                self._problem = None
            except ProxyError as error:
                if self.state.source is not None:
                    self._note(str(error))
                await sleep(_ROUND_SECONDS)

    async def _prepare(self, state: SwitchState, source: Link, target: Link) -> None:
        await target.retry(partial(self._tenant.catalog.restore, target, everything=True))
        await self._ask("prepare", target=target.name)
        await self._change(state, phase="move")

    async def _move(self, state: SwitchState, source: Link, target: Link) -> None:
        """Run the movers until the source is all but empty, then flip."""
        for _ in range(_PATIENT_ROUNDS):
            await self._adopt_listed(source)
            await self._cover()
            started, pacing = time.monotonic(), spawn(self._keep_pace(target))
            try:
                await self._ask("drain", flipping=False)
            finally:
                pacing.cancel()
            if not self._tenant.leads or self.state.source != state.source:
                return
            if time.monotonic() - started < _SHORT_DRAIN_SECONDS:
                break
        await self._change(state, phase="flip")
        try:
            await within(LONGEST_HOLD_SECONDS, self._empty_while_held(), "the flip")
            await self._change(state, phase="linger")
        except ProxyError:
            await self._ask("release")
            raise

    async def _keep_pace(self, target: Link) -> None:
        """Producers get half the movers' speed for as long as those are behind."""
        while True:
            await sleep(_ROUND_SECONDS)
            with suppress(Unavailable):
                reports = await self._cover()
                speed = sum(mover["rate"] for report in reports for mover in report.values())
                pace = max(speed / 2 / len(reports), _SLOWEST_PACE)
                await self._ask("pace", rate=pace if speed and target.connected else None)

    async def _empty_while_held(self) -> None:
        await self._ask("hold")
        await self._cover()
        await self._ask("drain", flipping=True)

    async def _linger(self, state: SwitchState, source: Link, target: Link) -> None:
        if state.turn_back:
            await self._cover()
            await self._ask("drain", flipping=False)
            await self._change(
                state, phase="prepare", source=target.name, backend=source.name, turn_back=False
            )
            return
        if source.connected:
            await self._adopt_listed(source)
            await self._cover()
        if self.state is state:
            with suppress(Unavailable):
                await within(_LINGER_ROUND_SECONDS, self._changed.wait(), "linger")

    async def _check_unshared(self, source: Link) -> None:
        """What another reader holds would come back to a queue that nobody carries any more."""
        await self._cover()
        await self._ask("drain", flipping=False)  # the movers' own feeds are now open
        ours = Counter(name for report in await self._ask("report") for name in report)
        shared = sorted(ours.keys() & self._tenant.catalog.queues.keys())
        for _ in range(3):  # a feed that is widening may count twice for a moment
            found = await gather(source.backend.find_queue(name) for name in shared)
            shared = [
                name
                for name, info in zip(shared, found, strict=True)
                if info and (info.consumers or 0) > ours[name]
            ]
            if not shared:
                return
            await sleep(_ROUND_SECONDS)
        raise Conflict(
            f"another reader on {source.name} may hold messages of {', '.join(shared[:5])}: "
            "a native consumer, or a dead connection that the broker has yet to notice"
        )

    async def _empty(self, source: Link, force: bool) -> None:
        if not force:
            await self._check_unshared(source)
        await self._adopt_listed(source)
        await self._cover()
        await self._ask("finish", force=force)
        # Only now that it cannot be refused, as native producers rely on the bindings till the end.
        if (exchanges := source.backend.exchanges) is not None:
            # Left there, they would fill queues that nobody reads, and be stale on a way back.
            for binding in list(self._tenant.catalog.bindings.values()):
                await exchanges.unbind(binding)
            await self._ask("drain", flipping=False)

    async def _cover(self) -> list[Json]:
        """Start a mover here for each queue that no proxy is carrying."""
        reports = await self._ask("report")
        carried = {name for report in reports for name in report}
        for name in self._tenant.catalog.queues.keys() - carried:
            self.carry(name)
        return reports

    async def _adopt_listed(self, source: Link) -> None:
        catalog = self._tenant.catalog
        for name in await source.call(lambda backend: backend.list_queues()) or ():
            if name not in catalog.queues:
                await catalog.adopt(name)
            self._follower.found_on_source(name)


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
