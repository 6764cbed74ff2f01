"""Delayed messages. They wait in the control store, and the leading proxy sends them when due."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from proxy.core.address import TOPIC, Address
from proxy.core.backend import Bounce
from proxy.core.clock import Signal, cancel, later, now_ms, sleep
from proxy.core.errors import ProxyError, Unavailable, may_pass
from proxy.core.locks import Lock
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
_RETRY_MS = 1000
_END_OF_TIME = 2**62


class Entry(NamedTuple):
    """A waiting message. All but `due` is a stored format."""

    message: Message
    declares: bool
    schedule: Schedule
    copies: int
    """How many have been sent."""
    accepted: int
    due: int

    @classmethod
    def read(cls, item: Delayed) -> Entry:
        packed, declares, schedule, copies, accepted = unpack(item.data)
        return cls(
            unpack_messages(packed)[0], declares, Schedule(*schedule), copies, accepted, item.due
        )

    def stored(self) -> Delayed:
        return Delayed(self.message.id, self.due, pack([pack_messages([self.message]), *self[1:5]]))

    def copy(self, now: int) -> Message:
        """The message to send now, which is when its time to live starts."""
        message = self.message
        return message.changed(
            id=f"{message.id}-{self.copies}" if self.copies else message.id,
            expires=message.expires and message.expires + now - self.accepted,
        )

    def next_due(self, now: int) -> int | None:
        if (self.copies + 1) % (self.schedule.repeat + 1):
            return self.due + self.schedule.period
        return self.schedule.next_start(now) if self.schedule.cron else None


class Scheduler:
    def __init__(self, tenant: Tenant) -> None:
        self._tenant = tenant
        self._subject = f"{tenant.name}/cancel"
        self._releasing = Lock()
        self._wake = Signal()
        self._wake_at = 0  # 0 while awake
        self._added = False

    def wake(self) -> None:
        self._added = True
        self._wake.fire()

    async def add(self, runs: Sequence[Run]) -> list[Bounce]:
        tenant, now = self._tenant, now_ms()
        try:
            items = [
                Entry(
                    message, target.declare is not None, schedule, 0, now, schedule.next_start(now)
                ).stored()
                for target, messages in runs
                if (schedule := target.schedule) is not None
                for message in messages
            ]
            await tenant.store.put_delayed(tenant.name, items, tenant.settings.quotas.disk_bytes)
        except ProxyError as error:
            return bounce_runs(runs, error)
        if not self._wake_at or min(item.due for item in items) < self._wake_at:
            self.wake()
        return []

    async def upcoming(self) -> list[Entry]:
        items, _ = await self._tenant.store.due_delayed(self._tenant.name, _END_OF_TIME)
        return list(map(Entry.read, items))

    async def cancel(self, *message_ids: str) -> None:
        """Every proxy takes part, or the leader might put back a repeat that it is releasing."""
        await self._tenant.store.ask(self._subject, list(message_ids))

    async def _remove(self, message_ids: list[str]) -> None:
        async with self._releasing:
            await self._tenant.store.remove_delayed(self._tenant.name, message_ids)

    async def run(self) -> None:
        self._tenant.store.answer(self._subject, self._remove)
        try:
            await self._release_when_due()
        finally:
            self._tenant.store.answer(self._subject, None)

    async def _release_when_due(self) -> None:
        tenant = self._tenant
        while True:
            self._added, next_due = False, None
            try:
                if tenant.leads:
                    async with self._releasing:
                        items, next_due = await tenant.store.due_delayed(tenant.name, now_ms())
                        if items:
                            await self._release(list(map(Entry.read, items)))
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

    async def _release(self, entries: list[Entry]) -> None:
        tenant, allowed = self._tenant, 0
        while not allowed:  # Or one send with a million repeats would get round the quota.
            allowed, pause = tenant.rate.take(len(entries), whole=False)
            if not allowed:
                await sleep(pause)
        entries, now = entries[:allowed], now_ms()
        runs: dict[tuple[Address, bool], list[Message]] = {}
        copies = [entry.copy(now) for entry in entries]
        for entry, copy in zip(entries, copies, strict=True):
            runs.setdefault((copy.destination, entry.declares), []).append(copy)
        bounces = await tenant.publisher.deliver(
            [
                (Target(address, PLAIN_QUEUE if declares else None), messages)
                for (address, declares), messages in runs.items()
            ]
        )
        for bounce in bounces:
            if isinstance(bounce.error, Unavailable):
                raise bounce.error
        held_up = {bounce.message.id for bounce in bounces if may_pass(bounce.error)}
        # A topic with no subscriber is no failure.
        failed = [b.message for b in bounces if b.error or b.address.exchange != TOPIC]
        if lost := [message for message in failed if message.id not in held_up]:
            try:
                await tenant.dead_letters.send(lost, "", "unroutable")
            except ProxyError:
                held_up.update(message.id for message in lost)
        again, finished = [], []
        for entry, copy in zip(entries, copies, strict=True):
            if copy.id in held_up:
                again.append(entry._replace(due=now + _RETRY_MS).stored())
            elif (due := entry.next_due(now)) is None:
                finished.append(entry.message.id)
            else:
                again.append(entry._replace(copies=entry.copies + 1, due=due).stored())
        await tenant.store.put_delayed(tenant.name, again)
        await tenant.store.remove_delayed(tenant.name, finished)
