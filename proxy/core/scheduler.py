"""Delayed messages. They wait in the control store, and the leading proxy sends them when due."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from proxy.core.address import TOPIC, Address
from proxy.core.backend import Bounce
from proxy.core.clock import Signal, cancel, later, now_ms, sleep
from proxy.core.errors import ProxyError, Unavailable
from proxy.core.message import Message
from proxy.core.packing import pack, pack_messages, unpack, unpack_messages
from proxy.core.publisher import bounce_runs
from proxy.core.store import Delayed
from proxy.core.target import Run, Schedule, Target
from proxy.core.topology import PLAIN_QUEUE

if TYPE_CHECKING:
    from proxy.core.tenant import Tenant

_POLL_MS = 200
"""How soon the leader notices what another proxy has stored."""
_LONGEST_NAP_MS = 10_000


class Scheduler:
    def __init__(self, tenant: Tenant) -> None:
        self._tenant = tenant
        self._wake = Signal()
        self._wake_at = 0  # 0 while awake
        self._added = False

    def wake(self) -> None:
        self._added = True
        self._wake.fire()

    async def add(self, runs: Sequence[Run]) -> list[Bounce]:
        now = now_ms()
        try:
            items = [
                _item(
                    message, target.declare is not None, schedule, schedule.next_start(now), 0, now
                )
                for target, messages in runs
                if (schedule := target.schedule) is not None
                for message in messages
            ]
            await self._tenant.store.put_delayed(self._tenant.name, items)
        except ProxyError as error:
            return bounce_runs(runs, error)
        if not self._wake_at or min(item.due for item in items) < self._wake_at:
            self.wake()
        return []

    async def run(self) -> None:
        tenant = self._tenant
        while True:
            self._added, next_due = False, None
            try:
                if tenant.leads:
                    items, next_due = await tenant.store.due_delayed(tenant.name, now_ms())
                    if items:
                        await self._release(items)
                        continue
            except Unavailable:
                await sleep(1)
            if not self._added:
                now = now_ms()
                nap = _POLL_MS if tenant.store.shared else _LONGEST_NAP_MS
                self._wake_at = min(next_due or now + nap, now + nap)
                alarm = later(max(self._wake_at - now, 1) / 1000, self.wake)
                try:
                    await self._wake.wait()
                finally:
                    self._wake_at = 0
                    cancel(alarm)

    async def _release(self, items: list[Delayed]) -> None:
        tenant, now = self._tenant, now_ms()
        runs: dict[tuple[Address, bool], list[Message]] = {}
        again, finished = [], []
        for item in items:
            packed, declares, fields, copies, sent = unpack(item.data)
            (message,), schedule = unpack_messages(packed), Schedule(*fields)
            runs.setdefault((message.destination, declares), []).append(
                message.changed(
                    id=f"{message.id}-{copies}" if copies else message.id,
                    # Its time to live starts now.
                    expires=message.expires and message.expires + now - sent,
                )
            )
            copies += 1
            if copies % (schedule.repeat + 1):
                due = item.due + schedule.period
            elif schedule.cron:
                due = schedule.next_start(now)
            else:
                finished.append(item.id)
                continue
            again.append(_item(message, declares, schedule, due, copies, sent))
        bounces = await tenant.publisher.deliver(
            [
                (Target(address, PLAIN_QUEUE if declares else None), messages)
                for (address, declares), messages in runs.items()
            ]
        )
        for bounce in bounces:
            if isinstance(bounce.error, Unavailable):
                raise bounce.error
        # A topic with no subscriber is no failure.
        if lost := [b.message for b in bounces if b.error or b.address.exchange != TOPIC]:
            await tenant.dead_letters.send(lost, "", "unroutable")
        await tenant.store.put_delayed(tenant.name, again)
        await tenant.store.remove_delayed(tenant.name, finished)


def _item(
    message: Message, declares: bool, schedule: Schedule, due: int, copies: int, sent: int
) -> Delayed:
    return Delayed(
        message.id, due, pack([pack_messages([message]), declares, schedule, copies, sent])
    )
