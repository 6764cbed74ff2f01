"""A backend that is kept connected: outages become pauses."""

from __future__ import annotations

import logging
import math
import random
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IDelayedCall
from twisted.python.failure import Failure

from proxy.core.address import QUEUE, is_temporary
from proxy.core.backend import Backend, Bounce, Parcel, QueueInfo, bounce_all
from proxy.core.clock import Signal, as_refusal, cancel, later, shielded, sleep, spawn, within
from proxy.core.errors import ProxyError, Unavailable
from proxy.core.replies import NativeReplies

if TYPE_CHECKING:
    from proxy.core.supply import Supply

T = TypeVar("T")
Answer = Callable[[list[Bounce]], None]
log = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS = 0.1
_LONGEST_RETRY_SECONDS = 3.0


@dataclass(slots=True, eq=False)
class _Batch:
    parcels: Sequence[Parcel]
    atomic: bool
    answer: Answer
    deadline: float
    with_backend: bool = False


class Link:
    def __init__(
        self,
        name: str,
        tenant: str,
        backend: Backend,
        replies: NativeReplies,
        patience: float,
        restore: Callable[[Link], Awaitable[None]],
    ) -> None:
        """`restore` runs after each connect, before any held send goes out."""
        self.name = name
        self.backend = backend
        self.replies = replies
        self.patience = patience
        self.connected = False
        self.problem: ProxyError | None = None
        self.retired = False
        self.epoch = 0  # counts connections
        self.present: set[str] = set()  # queues known to exist, on this connection
        self.supplies: dict[str, Supply] = {}
        self.attempts: dict[str, dict[str, int]] = {}  # by queue and id, of returned windows
        self.balance: Counter[str] | None = None  # in less out by queue, while a switch wants it
        self._fields = {"tenant": tenant, "backend": name}
        self._restore = restore
        self._restored = False
        self._changed = Signal()
        self._batches: dict[_Batch, None] = {}
        self._overdue: set[_Batch] = set()
        self._timer: IDelayedCall | None = None
        self._running: Deferred[None] | None = None

    def start(self) -> None:
        self._running = spawn(self._keep_connected())

    async def stop(self) -> None:
        self.retired = True
        if self._running is not None:
            self._running.cancel()
        self._lost(Unavailable(f"backend {self.name} is no longer in use"))
        cancel(self._timer)
        for batch in list(self._batches):
            self._give_up(batch)
        self._changed.fire()
        await self.backend.close()

    def replace_backend(self, backend: Backend) -> None:
        """Go on with other settings, as after an outage."""
        if self._running is not None:
            self._running.cancel()
        self._lost(Unavailable(f"backend {self.name} has new settings"))
        old, self.backend = self.backend, backend

        async def redial() -> None:
            await shielded(old.close())
            await self._keep_connected()

        self._running = spawn(redial())

    async def first_attempt(self) -> None:
        """Wait until it has either connected or failed to."""
        while not self._restored and self.problem is None:
            await self._changed.wait()

    async def until_connected(self) -> None:
        while not self.connected:
            if self.retired:
                raise Unavailable(f"backend {self.name} is no longer in use")
            await self._changed.wait()

    async def call(self, request: Callable[[Backend], Awaitable[T]]) -> T:
        """Ask the backend, waiting out an outage for as long as our patience lasts."""
        return await self.retry(lambda: request(self.backend))

    async def retry(self, work: Callable[[], Awaitable[T]]) -> T:
        """The same for work that needs the backend, and is safe to do again."""
        return await within(self.patience, self._insist(work), f"backend {self.name}")

    async def find_queue(self, name: str) -> QueueInfo | None:
        return await self.call(lambda backend: backend.find_queue(name))

    async def wait_out_outage(self) -> None:
        if not self.connected:
            await within(self.patience, self.until_connected(), f"backend {self.name}")

    async def _insist(self, work: Callable[[], Awaitable[T]]) -> T:
        while True:
            await self.until_connected()
            try:
                return await shielded(work())
            except Unavailable:
                await sleep(_FIRST_RETRY_SECONDS)

    async def _keep_connected(self) -> None:
        pause = _FIRST_RETRY_SECONDS
        while True:
            try:
                await self.backend.connect(self._lost)
            except Exception as error:
                self._note("backend unreachable", as_refusal(error))
                pause = min(pause * 2, _LONGEST_RETRY_SECONDS)
            else:
                pause = _FIRST_RETRY_SECONDS
                await self._serve()
            await sleep(pause * random.uniform(0.5, 1))

    def _note(self, event: str, problem: ProxyError) -> None:
        if str(problem) != str(self.problem):
            log.warning(event, extra={**self._fields, "reason": str(problem)})
        self.problem = problem
        self._changed.fire()

    async def _serve(self) -> None:
        log.info("backend connected", extra=self._fields)
        self.connected, self.problem = True, None
        self.epoch += 1
        self.present.clear()
        self._changed.fire()
        while self.connected and not self._restored:
            try:
                await self._restore(self)
                self._restored = self.connected
            except Unavailable:
                await sleep(_FIRST_RETRY_SECONDS)
            except Exception as error:
                self._note("cannot restore subscriptions", as_refusal(error))
                await sleep(_LONGEST_RETRY_SECONDS)
        if self._restored:
            self.problem = None
        self._send_held()
        self._changed.fire()
        while self.connected:
            await self._changed.wait()

    def _lost(self, error: ProxyError) -> None:
        if self.connected and not self.retired:
            log.warning("backend lost", extra={**self._fields, "reason": str(error)})
        self.connected = self._restored = False
        self.problem = error
        for supply in list(self.supplies.values()):
            supply.void()
        self._changed.fire()

    def publish(
        self, parcels: Sequence[Parcel], atomic: bool, answer: Answer, patient: bool = False
    ) -> None:
        """Answer with the bounces. An outage holds the batch, or repeats one under way.

        A `patient` batch has no deadline.
        """
        deadline = math.inf if patient else time.monotonic() + self.patience
        batch = _Batch(parcels, atomic, answer, deadline)
        self._batches[batch] = None
        if self.retired:
            self._give_up(batch)
        elif self._restored and not self._overdue:
            self._send(batch)
        if self._batches and self._timer is None:
            self._timer = later(min(1, self.patience), self._check_deadlines)

    def store(self, parcels: Sequence[Parcel]) -> Deferred[list[Bounce]]:
        result: Deferred[list[Bounce]] = Deferred()
        self.publish(parcels, False, result.callback)
        return result

    def _send(self, batch: _Batch) -> None:
        batch.with_backend = True
        try:
            stored = self.backend.publish(batch.parcels, batch.atomic)
        except Exception:
            self._finished(Failure(), batch, self.epoch)
        else:
            stored.addBoth(self._finished, batch, self.epoch)

    def _send_held(self) -> None:
        for batch in list(self._batches):
            if self._restored and not self._overdue and not batch.with_backend:
                self._send(batch)

    def _finished(self, outcome: list[Bounce] | Failure, batch: _Batch, epoch: int) -> None:
        batch.with_backend = False
        if batch not in self._batches:
            self._overdue.discard(batch)
            self._send_held()
            return
        if isinstance(outcome, Failure):
            if epoch != self.epoch or not self.connected:
                self._send_held()
                return
            error = outcome.value
            if not isinstance(error, ProxyError):
                log.error("unexpected error\n%s", outcome.getTraceback())
                error = Unavailable("the backend failed; the outcome is unknown")
            outcome = bounce_all(batch.parcels, error)
        if self.balance is not None and not outcome:
            for address, messages in batch.parcels:
                if address.exchange == QUEUE:
                    self.count(address.key, len(messages))
        self._answer(batch, outcome)

    def count(self, queue: str, change: int) -> None:
        if self.balance is not None and not is_temporary(queue):
            self.balance[queue] += change

    def _answer(self, batch: _Batch, bounces: list[Bounce]) -> None:
        del self._batches[batch]
        try:
            batch.answer(bounces)
        except Exception:
            log.exception("unexpected error")

    def _check_deadlines(self) -> None:
        now = time.monotonic()
        for batch in [batch for batch in self._batches if batch.deadline <= now]:
            self._give_up(batch)
        self._timer = later(min(1, self.patience), self._check_deadlines) if self._batches else None

    def _give_up(self, batch: _Batch) -> None:
        if batch.with_backend:
            # A backend that has stopped answering gets no more, or its buffers would grow for ever.
            self._overdue.add(batch)
        reason = f"backend {self.name} did not confirm in time; the outcome of the send is unknown"
        self._answer(batch, bounce_all(batch.parcels, Unavailable(reason)))
