"""Carries one queue from one backend to another, in order."""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from proxy.core.address import is_temporary, queue_address
from proxy.core.backend import Bounce, Delivery
from proxy.core.clock import Signal, sleep, soon, spawn
from proxy.core.errors import NotFound, ProxyError
from proxy.core.link import Link
from proxy.core.message import approximate_size
from proxy.core.settings import MIB
from proxy.core.supply import Supply, by_rank, give_back, is_current, settle

_FIRST_WINDOW = 32
_WINDOW = 4096
_WINDOW_BYTES = 32 * MIB
_BATCH_BYTES = MIB
"""A broker holds a transaction in memory, and could wait for ever for room for a large one."""
_FEW = 8
"""So few go one by one. That needs no transaction, for which many queues would wait in line."""
_RETRY_SECONDS = 0.5


class Mover:
    """Settles a message at the source only once the target has confirmed it.

    The target is given one batch at a time, to store whole or not at all, so that nothing can
    overtake a message that it refuses.
    """

    def __init__(
        self,
        supply: Supply,
        target: Link,
        declare: Callable[[], Awaitable[None]],
        singly: Callable[[], bool],
    ) -> None:
        """`singly` tells whether the target may take part of a batch even so."""
        self.moved = 0
        self.problem: ProxyError | None = None
        self._failure: ProxyError | None = None  # why the source gives no feed
        self._supply = supply
        self._target = target
        self._declare = declare
        self._singly = singly
        self._address = queue_address(supply.queue)
        self._waiting: deque[Delivery] = deque()
        self._under_way = 0
        self._taken = self._lost_feeds = 0
        self._budget = _FIRST_WINDOW
        self._stride = _WINDOW  # the most that the next batch may hold
        self._paused = self._stopped = False
        self._progress = Signal()
        supply.attach(self)
        self._set_window()

    @property
    def carrying(self) -> int:
        return len(self._waiting) + self._under_way

    @property
    def lent(self) -> int:
        """Deliveries from the source that clients still hold."""
        return max(self._supply.unsettled - self.carrying, 0)

    def stop(self) -> None:
        self._stopped = True
        if self._supply.receiver is self:
            self._supply.detach()
        waiting, self._waiting = list(self._waiting), deque()
        give_back(waiting)
        self._progress.fire()

    def try_source_again(self) -> None:
        """A queue that was missing or forbidden there may be so no longer."""
        if self._failure is not None and not self._stopped:
            self._failure = self.problem = None
            self._supply = self._supply.successor()
            self._supply.attach(self)
            self._set_window()

    async def drain(self) -> None:
        """Return once all that the source had confirmed before the call is safe on the target."""
        self.try_source_again()
        await self._idle()
        while not (isinstance(self._failure, NotFound) or self._stopped):
            self._set_window()
            # What is still being carried fills the window just as new arrivals do.
            done, budget, lost_feeds = self._taken - self.carrying, self._budget, self._lost_feeds
            with suppress(NotFound):
                await self._supply.catch_up()
            window_had_room = self._taken - done < min(budget, self._budget)
            await self._idle()
            if window_had_room and lost_feeds == self._lost_feeds:
                break

    async def _idle(self) -> None:
        """Wait for what has been taken so far."""
        goal = self._taken
        while self._taken - self.carrying < goal:
            await self._progress.wait()

    def _set_window(self) -> None:
        if not self._stopped:
            self._supply.set_window(self.lent + self._budget)

    async def prepare(self, link: Link) -> None:
        pass

    def received(self, deliveries: list[Delivery]) -> None:
        self._taken += len(deliveries)
        self._waiting += deliveries
        average = approximate_size([each.message for each in deliveries]) // len(deliveries)
        budget = min(max(_WINDOW_BYTES >> average.bit_length(), 4), _WINDOW)
        if not self._budget // 4 < budget <= self._budget:
            self._budget = budget
            soon(self._set_window)
        soon(self._carry)

    def voided(self) -> None:
        self._lost_feeds += 1
        self._waiting.clear()
        self._progress.fire()

    def failed(self, error: ProxyError) -> None:
        self._failure = error
        if not isinstance(error, NotFound):
            self.problem = error

    def _carry(self) -> None:
        waiting = self._waiting
        if waiting and not (self._under_way or self._paused):
            # Half the window at most, so that the source fills one half while the other is stored.
            count = min(len(waiting), self._stride, self._budget // 2)
            if count <= _FEW or self._singly():
                count = 1
            batch, size = [], 0
            for _ in range(count):
                batch.append(delivery := waiting.popleft())
                size += len(delivery.message.body)
                if size >= _BATCH_BYTES:
                    break
            self._under_way = len(batch)
            parcel = (self._address, [each.message for each in batch])
            # One that timed out in an outage might yet be stored, and would then come twice.
            self._target.publish([parcel], True, partial(self._stored, batch), patient=True)

    def _stored(self, batch: list[Delivery], bounces: list[Bounce]) -> None:
        self._under_way = 0
        # A temporary queue that has gone is not coming back.
        refused = {
            bounce.message.id: bounce.error
            for bounce in bounces
            if bounce.error is not None or not is_temporary(self._address.key)
        }
        if refused:
            # Smaller batches bring over all that comes before the message at fault, or that fits.
            self._stride = 1
            if len(batch) == 1:
                self.problem = next(iter(refused.values())) or NotFound("the target lost the queue")
                spawn(self._pause())
            again = [each for each in batch if each.message.id in refused and is_current(each)]
            batch = [each for each in batch if each.message.id not in refused]
            if self._stopped:
                give_back(again)
            else:
                self._waiting = deque(sorted([*again, *self._waiting], key=by_rank))
        else:
            self.problem = None
            self._stride = min(2 * self._stride, _WINDOW)
        settle(batch)
        self.moved += len(batch)
        soon(self._carry)
        self._progress.fire()

    async def _pause(self) -> None:
        self._paused = True
        await sleep(_RETRY_SECONDS)
        if not self._stopped:
            self._target.present.discard(self._address.key)
            with suppress(ProxyError):
                await self._declare()
        self._paused = False
        self._carry()
