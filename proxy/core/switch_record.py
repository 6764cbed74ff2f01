"""Where a tenant is, as the control store has it."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from proxy.core.clock import Signal
from proxy.core.errors import Conflict
from proxy.core.locks import Lock, leased
from proxy.core.store import Change
from proxy.core.switch_state import SwitchState

if TYPE_CHECKING:
    from proxy.core.tenant import Tenant

log = logging.getLogger(__name__)


class Record:
    def __init__(self, tenant: Tenant) -> None:
        self.changed = Signal()
        self.problem: str | None = None  # what holds the switch up, as far as this proxy knows
        self._tenant = tenant
        self._recorded: SwitchState | None = None
        self._follow: Callable[[SwitchState], None] | None = None
        self._writing = Lock()

    @property
    def state(self) -> SwitchState:
        backend = self._tenant.settings.backend
        return self._recorded or SwitchState(backend=backend, configured=backend)

    async def open(self, follow: Callable[[SwitchState], None]) -> None:
        """`follow` is given the present state, and each later one until `close`."""
        if self._recorded is None:
            await self._write(self.state)
        self._follow = follow
        follow(self.state)

    def close(self) -> None:
        self._follow = None

    def apply(self, change: Change) -> None:
        if change.kind == "placement" and change.value is not None:
            self._recorded = SwitchState.model_validate(change.value)
            if self._follow is not None:
                self._follow(self._recorded)
                self.changed.fire()

    async def change(self, seen: SwitchState, **changes: Any) -> None:
        """Record a step, unless an operator or another proxy has taken one since `seen`."""
        tenant = self._tenant
        lease, patience = f"{tenant.name}/placement", tenant.limits.send_seconds
        async with self._writing, leased(tenant.store, lease, patience, "another proxy's switch"):
            now = self.state
            if (seen.source, seen.backend) != (now.source, now.backend):
                raise Conflict("another switch has begun or ended meanwhile")
            await self._write(now.model_copy(update=changes))

    def note(self, problem: str) -> None:
        if problem != self.problem:
            log.warning("switch held up", extra={"tenant": self._tenant.name, "reason": problem})
        self.problem = problem

    async def _write(self, state: SwitchState) -> None:
        change = Change("placement", "", state.model_dump())
        await self._tenant.store.write(self._tenant.name, [change])
        if state.phase != self.state.phase:
            log.info("switch", extra={"tenant": self._tenant.name, **state.model_dump()})
        self.apply(change)
