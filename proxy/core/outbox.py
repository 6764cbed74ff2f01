"""One client channel's sends, from the socket until they are confirmed, in order."""

from __future__ import annotations

from collections import deque
from functools import partial
from typing import TYPE_CHECKING, Protocol

from twisted.internet.defer import Deferred

from proxy.core.address import TOPIC
from proxy.core.backend import Bounce
from proxy.core.clock import Signal, as_refusal, gather, later, soon, spawn
from proxy.core.errors import ProxyError
from proxy.core.message import Message, approximate_size
from proxy.core.publisher import bounce_runs
from proxy.core.target import Run, Target

if TYPE_CHECKING:
    from proxy.core.session import Session


class Sender(Protocol):
    """The front end's side of an outbox. A position counts its sends from 1."""

    def bounced(self, position: int, message: Message, error: ProxyError | None) -> None:
        """This one was refused, or with None had nowhere to go. All before it are confirmed."""

    def confirmed(self, position: int) -> None:
        """Everything up to here is safe, but for what has bounced."""


class _Job:
    __slots__ = ("atomic", "bounces", "count", "runs", "size")

    def __init__(self, runs: list[Run], atomic: bool = False) -> None:
        self.runs = runs
        self.atomic = atomic
        self.count = self.size = 0
        for _, messages in runs:
            self.count += len(messages)
            self.size += approximate_size(messages)
        self.bounces: list[Bounce] | None = None  # None until it is answered

    def split_off(self, count: int) -> _Job:
        """Remove the first `count` messages, as a job of their own."""
        first: list[Run] = []
        while count:
            target, messages = self.runs[0]
            first.append((target, messages[:count]))
            if len(messages) > count:
                self.runs[0] = (target, messages[count:])
            else:
                del self.runs[0]
            count -= len(first[-1][1])
        job = _Job(first)
        job.size = self.size * job.count // self.count
        self.count, self.size = self.count - job.count, self.size - job.size
        return job


class Outbox:
    __slots__ = (
        "_emptied",
        "_jobs",
        "_messages",
        "_runs",
        "_sender",
        "_session",
        "_stalled",
        "_target",
        "_unsent",
        "confirmed",
        "last_durable",
        "sent",
    )

    def __init__(self, session: Session, sender: Sender) -> None:
        self.sent = self.confirmed = self.last_durable = 0  # positions
        self._session = session
        self._sender = sender
        self._runs: list[Run] = []  # gathered in this turn
        self._target: Target | None = None
        self._messages: list[Message] = []
        self._jobs: list[_Job] = []  # published, and not yet reported
        self._unsent: deque[_Job] | None = None
        self._stalled = False
        self._emptied = Signal()

    def send(self, target: Target, message: Message) -> None:
        if target is self._target:
            self._messages.append(message)
        else:
            if not self._runs:
                soon(self.flush)
            self._target, self._messages = target, [message]
            self._runs.append((target, self._messages))
        self.sent += 1
        if message.durable:
            self.last_durable = self.sent

    def send_together(self, runs: list[Run]) -> None:
        """All or nothing, where the backend can promise that."""
        self._close_runs()
        job = _Job(runs, atomic=True)
        self.sent = self.last_durable = self.sent + job.count
        self._submit(job)
        soon(self.flush)

    def flush(self) -> None:
        self._close_runs()
        if not self._stalled:
            self._pump()

    def _close_runs(self) -> None:
        if self._runs:
            runs, self._runs, self._target, self._messages = self._runs, [], None, []
            self._submit(_Job(runs))

    async def drained(self) -> None:
        """Wait until everything sent so far is confirmed or has bounced."""
        self.flush()
        position = self.sent
        while self.confirmed < position:
            await self._emptied.wait()

    def _submit(self, job: _Job) -> None:
        self._session.weigh(job.size)
        if self._unsent is None:
            self._unsent = deque()
        self._unsent.append(job)

    def _pump(self) -> None:
        self._stalled = False
        tenant = self._session.tenant
        while self._unsent and not self._stalled:
            job, state = self._unsent[0], tenant.catalog.state
            allowed, pause = tenant.rate.take(job.count, job.atomic)
            if allowed < job.count:
                self._session.hold_reading(pause)
                if not allowed:
                    self._stalled = True
                    later(pause, self._pump)
                    return
                job = job.split_off(allowed)
            else:
                self._unsent.popleft()
            self._jobs.append(job)
            if unchecked := [target for target, _ in job.runs if target.checked is not state]:
                self._stalled = True
                spawn(self._prepare(job, unchecked))
            else:
                tenant.publisher.publish(job.runs, job.atomic, partial(self._answered, job))

    async def _prepare(self, job: _Job, targets: list[Target]) -> None:
        tenant = self._session.tenant
        errors: dict[Target, ProxyError] = {}

        async def prepare(target: Target) -> None:
            try:
                await tenant.catalog.prepare(target)
            except Exception as error:
                errors[target] = as_refusal(error)

        await gather(map(prepare, dict.fromkeys(targets)))
        if errors:
            await self._refuse(job, errors)
        else:
            tenant.publisher.publish(job.runs, job.atomic, partial(self._answered, job))
        soon(self._pump)

    async def _refuse(self, job: _Job, errors: dict[Target, ProxyError]) -> None:
        """Whatever follows a refused send, until its sender hears of that, is refused with it.
        A retry then keeps the order."""
        runs = job.runs
        first = next(index for index, (target, _) in enumerate(runs) if target in errors)
        error, good = errors[runs[first][0]], 0 if job.atomic else first
        stored: Deferred[list[Bounce]] = Deferred()
        self._session.tenant.publisher.publish(runs[:good], job.atomic, stored.callback)
        bounces = await stored
        while self._jobs[0] is not job:
            await self._emptied.wait()
        self._close_runs()
        while self._unsent:
            self._jobs.append(behind := self._unsent.popleft())
            behind.bounces = bounce_runs(behind.runs, error)
        self._answered(job, bounces + bounce_runs(runs[good:], error))

    def _answered(self, job: _Job, bounces: list[Bounce]) -> None:
        if bounces and (unrouted := [each.message for each in bounces if each.error is None]):
            tenant = self._session.tenant
            tenant.counters.unrouted += len(unrouted)
            # A topic with no subscriber is no failure.
            lost = [message for message in unrouted if message.destination.exchange != TOPIC]
            if lost and tenant.settings.dead_letter_queue is not None:
                spawn(self._catch(job, bounces, lost))
                return
        self._conclude(job, bounces)

    async def _catch(self, job: _Job, bounces: list[Bounce], lost: list[Message]) -> None:
        try:
            await self._session.tenant.dead_letters.send(lost, "", "unroutable")
        except Exception as error:
            refusal = as_refusal(error)
            bounces = bounces + [Bounce(each.destination, each, refusal) for each in lost]
        self._conclude(job, bounces)

    def _conclude(self, job: _Job, bounces: list[Bounce]) -> None:
        job.bounces = bounces
        session = self._session
        while self._jobs and (done := self._jobs[0]).bounces is not None:
            del self._jobs[0]
            start, self.confirmed = self.confirmed, self.confirmed + done.count
            session.tenant.counters.published += done.count
            if done.bounces:
                self._report(done, done.bounces, start)
            session.sends_answered(done.size)
            self._sender.confirmed(self.confirmed)
        self._emptied.fire()

    def _report(self, job: _Job, bounces: list[Bounce], start: int) -> None:
        errors: dict[str, ProxyError | None] = {}
        for bounce in bounces:
            errors[bounce.message.id] = errors.get(bounce.message.id) or bounce.error
        if refused := sum(error is not None for error in errors.values()):
            self._session.tenant.counters.refused += refused
            self._session.tenant.counters.published -= refused
            self._session.send_failed()
        messages = (message for _, run in job.runs for message in run)
        for position, message in enumerate(messages, start + 1):
            if message.id in errors:
                self._sender.bounced(position, message, errors[message.id])
