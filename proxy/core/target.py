"""An address that a sender has been cleared for, with what is to happen on the way."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple, TypeAlias

from cronsim import CronSim, CronSimError

from proxy.core.address import Address
from proxy.core.errors import Invalid
from proxy.core.message import Message
from proxy.core.topology import Binding, QueueSpec


class Schedule(NamedTuple):
    """After `delay`, one copy; then `repeat` more, `period` apart. With `cron`, all that at each
    of its times (UTC), for ever. In milliseconds."""

    delay: int = 0
    period: int = 0
    repeat: int = 0
    cron: str = ""

    def next_start(self, now: int) -> int:
        if not self.cron:
            return now + self.delay
        try:
            tick = next(CronSim(self.cron, datetime.fromtimestamp(now / 1000, UTC)))
        except (CronSimError, StopIteration) as error:
            raise Invalid(f"{self.cron!r} is no cron entry that ever comes due. {error}") from None
        return int(tick.timestamp() * 1000) + self.delay


@dataclass(slots=True, eq=False)
class Target:
    address: Address
    declare: QueueSpec | None = None
    """Make the queue like this if it is missing. Without it, a missing queue takes nothing."""
    binding: Binding | None = None
    """Goes with the queue that `declare` makes."""
    schedule: Schedule | None = None
    checked: object = None
    """The state of the catalog in which it was last found to be there."""
    missing: bool = False

    def delayed(self, schedule: Schedule) -> Target:
        return Target(self.address, self.declare, self.binding, schedule, self.checked)


Run: TypeAlias = tuple[Target, list[Message]]
