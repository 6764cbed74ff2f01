"""The leading proxy's part in a switch: taking it from phase to phase."""

from __future__ import annotations

import time
from collections import Counter
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from proxy.core.clock import gather, sleep, spawn, within
from proxy.core.errors import Conflict, ProxyError, Unavailable
from proxy.core.link import Link
from proxy.core.store import Json
from proxy.core.switch_follower import LONGEST_HOLD_SECONDS, Follower
from proxy.core.switch_record import Record
from proxy.core.switch_state import SwitchState

if TYPE_CHECKING:
    from proxy.core.tenant import Tenant

_ROUND_SECONDS = 0.25
_LINGER_ROUND_SECONDS = 1
_SHORT_DRAIN_SECONDS = 0.04
"""The flip waits until carrying the rest takes no longer than this, or gets no quicker."""
_PATIENT_ROUNDS = 8
_SLOWEST_PACE = 200


class Leader:
    def __init__(self, tenant: Tenant, record: Record, follower: Follower) -> None:
        self._tenant = tenant
        self._record = record
        self._follower = follower

    async def run(self) -> None:
        while True:
            state = self._record.state
            if state.source is None or not self._tenant.leads:
                await self._record.changed.wait()
                continue
            links = self._tenant.placement.links
            step = {"prepare": self._prepare, "linger": self._linger}.get(state.phase, self._move)
            try:
                await step(state, links[state.source], links[state.backend])
                self._record.problem = None
            except ProxyError as error:
                if self._record.state.source is not None:
                    self._record.note(str(error))
                await sleep(_ROUND_SECONDS)

    async def _prepare(self, state: SwitchState, source: Link, target: Link) -> None:
        await target.retry(partial(self._tenant.catalog.restore, target, everything=True))
        await self._follower.ask_all("prepare", target=target.name)
        await self._record.change(state, phase="move")

    async def _move(self, state: SwitchState, source: Link, target: Link) -> None:
        """Run the movers until the source is all but empty, then flip."""
        for _ in range(_PATIENT_ROUNDS):
            await self.adopt_listed(source)
            await self._cover()
            started, pacing = time.monotonic(), spawn(self._keep_pace(target))
            try:
                await self._follower.ask_all("drain", flipping=False)
            finally:
                pacing.cancel()
            if not self._tenant.leads or self._record.state.source != state.source:
                return
            if time.monotonic() - started < _SHORT_DRAIN_SECONDS:
                break
        await self._record.change(state, phase="flip")
        try:
            await within(LONGEST_HOLD_SECONDS, self._empty_while_held(), "the flip")
            await self._record.change(state, phase="linger")
        except ProxyError:
            await self._follower.ask_all("release")
            raise

    async def _keep_pace(self, target: Link) -> None:
        """Producers get half the movers' speed for as long as those are behind."""
        while True:
            await sleep(_ROUND_SECONDS)
            with suppress(Unavailable):
                reports = await self._cover()
                speed = sum(mover["rate"] for report in reports for mover in report.values())
                pace = max(speed / 2 / len(reports), _SLOWEST_PACE)
                await self._follower.ask_all(
                    "pace", rate=pace if speed and target.connected else None
                )

    async def _empty_while_held(self) -> None:
        await self._follower.ask_all("hold")
        await self._cover()
        await self._follower.ask_all("drain", flipping=True)

    async def _linger(self, state: SwitchState, source: Link, target: Link) -> None:
        if state.turn_back:
            await self._cover()
            await self._follower.ask_all("drain", flipping=False)
            await self._record.change(
                state, phase="prepare", source=target.name, backend=source.name, turn_back=False
            )
            return
        if source.connected:
            await self.adopt_listed(source)
            await self._cover()
        if self._record.state is state:
            with suppress(Unavailable):
                await within(_LINGER_ROUND_SECONDS, self._record.changed.wait(), "linger")

    async def _check_unshared(self, source: Link) -> None:
        """What another reader holds would come back to a queue that nobody carries any more."""
        await self._cover()
        await self._follower.ask_all("drain", flipping=False)  # the movers' own feeds are now open
        ours = Counter(name for report in await self._follower.ask_all("report") for name in report)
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

    async def empty(self, source: Link, force: bool) -> None:
        """Carry the last of the source over, for the finish."""
        if not force:
            await self._check_unshared(source)
        await self.adopt_listed(source)
        await self._cover()
        await self._follower.ask_all("finish", force=force)
        # Only now that it cannot be refused, as native producers rely on the bindings till the end.
        if (exchanges := source.backend.exchanges) is not None:
            # Left there, they would fill queues that nobody reads, and be stale on a way back.
            for binding in list(self._tenant.catalog.wiring.bindings.values()):
                await exchanges.unbind(binding)
            await self._follower.ask_all("drain", flipping=False)

    async def _cover(self) -> list[Json]:
        """Start a mover here for each queue that no proxy is carrying."""
        reports = await self._follower.ask_all("report")
        carried = {name for report in reports for name in report}
        for name in self._tenant.catalog.queues.keys() - carried:
            self._follower.carry(name)
        return reports

    async def adopt_listed(self, source: Link) -> None:
        catalog = self._tenant.catalog
        for name in await source.call(lambda backend: backend.list_queues()) or ():
            if name not in catalog.queues:
                await catalog.adopt(name)
            self._follower.found_on_source(name)
