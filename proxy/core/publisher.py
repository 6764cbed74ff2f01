"""Takes a tenant's sends to where they belong: through the router and on to a backend."""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from twisted.internet.defer import Deferred, succeed
from twisted.internet.interfaces import IDelayedCall

from proxy.core.address import NATIVE, QUEUE, RESERVED_PREFIX, TOPIC, Address, is_temporary
from proxy.core.backend import Bounce, Parcel, bounce_all
from proxy.core.clock import (
    Signal,
    as_refusal,
    cancel,
    deferred,
    gather,
    later,
    now_ms,
    soon,
    spawn,
)
from proxy.core.errors import NotFound, ProxyError, Unavailable
from proxy.core.link import Answer, Link
from proxy.core.locks import Locks
from proxy.core.message import Message
from proxy.core.room import bounded_arrivals, count_fitting, turn_away
from proxy.core.rules import refuses_when_full, with_deadline
from proxy.core.target import Run
from proxy.core.topology import PLAIN_QUEUE

if TYPE_CHECKING:
    from proxy.core.tenant import Tenant


def bounce_runs(runs: Sequence[Run], error: ProxyError) -> list[Bounce]:
    return bounce_all([(target.address, messages) for target, messages in runs], error)


class _Batch:
    """What routing has made of some runs."""

    __slots__ = ("admitted", "answer", "atomic", "bounces", "errands", "link", "parcels", "runs")

    def __init__(self, runs: Sequence[Run], atomic: bool, answer: Answer, link: Link) -> None:
        self.runs, self.atomic, self.answer, self.link = runs, atomic, answer, link
        self.parcels: list[Parcel] = []
        self.bounces: list[Bounce] = []
        self.errands: list[Awaitable[list[Bounce]]] = []  # what does not go straight to the link
        self.admitted: tuple[str, ...] = ()  # bounded queues, locked until it is stored


class Publisher:
    def __init__(self, tenant: Tenant) -> None:
        self._tenant = tenant
        self._holds: set[object] = set()
        self._held: deque[tuple[Sequence[Run], bool, Answer]] = deque()
        self._deadline: IDelayedCall | None = None
        self._under_way = 0
        self._idle = Signal()
        self._locks = Locks()

    def hold(self, reason: object) -> None:
        """Keep new sends waiting until every reason is released."""
        self._holds.add(reason)

    def release(self, reason: object) -> None:
        self._holds.discard(reason)
        if not self._holds:
            while self._held and not self._holds:
                self.publish(*self._held.popleft())
            self._restart_deadline()

    def _restart_deadline(self) -> None:
        cancel(self._deadline)
        if self._held:
            self._deadline = later(self._tenant.limits.send_seconds, self._give_up)

    def _give_up(self) -> None:
        held, self._held = self._held, deque()
        error = Unavailable("the control store or the backend is not answering; nothing was sent")
        for runs, _, answer in held:
            answer(bounce_runs(runs, error))

    async def idle(self) -> None:
        """Wait until the backend has answered all that it was given."""
        while self._under_way:
            await self._idle.wait()

    async def deliver(self, runs: Sequence[Run]) -> list[Bounce]:
        """Prepare and publish, for sends that the proxy makes itself."""
        bounces: list[Bounce] = []
        ready = []
        async with self._locks.hold(""):  # keeps their order while targets are prepared
            for target, messages in runs:
                try:
                    await self._tenant.catalog.prepare(target)
                    ready.append((target, messages))
                except ProxyError as error:
                    bounces += bounce_all([(target.address, messages)], error)
            published: Deferred[list[Bounce]] = Deferred()
            self.publish(ready, False, published.callback)
        return bounces + await published

    def publish(self, runs: Sequence[Run], atomic: bool, answer: Answer) -> None:
        """The runs' targets are prepared. Answers with the messages that were not stored."""
        if self._holds:
            self._held.append((runs, atomic, answer))
            if len(self._held) == 1:
                self._restart_deadline()
            return
        self._under_way += 1
        batch = _Batch(runs, atomic, answer, self._tenant.placement.writing)
        if atomic:
            spawn(self._commit(batch))
        else:
            self._send(batch, runs)

    async def _commit(self, batch: _Batch) -> None:
        """Send none of an atomic batch until there is room for all of it."""
        delayed = [run for run in batch.runs if run[0].schedule is not None]
        prompt = [run for run in batch.runs if run[0].schedule is None]
        try:
            enforced = batch.link.backend.enforces_arguments
            bounded = {} if enforced else bounded_arrivals(self._tenant, prompt)
            if prompt and (bounded or delayed):
                self.hold(batch)  # later sends must not overtake it
                await self._admit(batch, bounded, delayed)
            else:
                prompt += delayed
        except Exception as error:
            batch.bounces, prompt = bounce_runs(batch.runs, as_refusal(error)), []
        self._send(batch, prompt)
        if batch in self._holds:
            soon(partial(self.release, batch))  # not at once: the next may do the same, deeper

    async def _admit(
        self, batch: _Batch, bounded: dict[str, list[Message]], delayed: list[Run]
    ) -> None:
        """Reserve room in the bounded queues and store the delayed messages, or raise."""
        for name, messages in bounded.items():
            await self._locks.acquire(name)
            batch.admitted += (name,)
            if excess := messages[await count_fitting(self._tenant, name, messages) :]:
                raise turn_away(self._tenant, name, excess)
        if delayed:
            for bounce in await self._tenant.scheduler.add(delayed):
                if bounce.error is not None:
                    raise bounce.error
            batch.answer = partial(self._take_back_if_refused, delayed, batch.answer)

    def _take_back_if_refused(
        self, delayed: list[Run], answer: Answer, bounces: list[Bounce]
    ) -> None:
        async def take_back(refusal: ProxyError) -> None:
            try:
                await self._tenant.scheduler.cancel(*(m.id for _, run in delayed for m in run))
            except Exception as error:
                refusal = as_refusal(error)
            answer(bounces + bounce_runs(delayed, refusal))

        # After `Unavailable` the rest may well be stored.
        refusals = [b.error for b in bounces if b.error and not isinstance(b.error, Unavailable)]
        if refusals:
            spawn(take_back(refusals[0]))
        else:
            answer(bounces)

    def _send(self, batch: _Batch, runs: Sequence[Run]) -> None:
        try:
            self._route(batch, runs)
        except Exception as error:
            batch.parcels, batch.bounces = [], bounce_runs(batch.runs, as_refusal(error))
        if batch.parcels:
            batch.link.publish(batch.parcels, batch.atomic, partial(self._stored, batch))
        else:
            self._stored(batch, [])

    def _route(self, batch: _Batch, runs: Sequence[Run]) -> None:
        delayed = []
        for run in runs:
            target, messages = run
            if target.schedule is not None:
                delayed.append(run)
            elif target.missing:
                batch.bounces += bounce_all([(target.address, messages)], None)
            elif target.address.exchange == QUEUE:
                self._to_queue(batch, target.address, messages)
            else:
                self._to_exchange(batch, target.address, messages)
        if delayed:
            batch.errands.append(self._tenant.scheduler.add(delayed))

    def _to_exchange(self, batch: _Batch, address: Address, messages: list[Message]) -> None:
        backend = batch.link.backend
        if backend.exchanges is not None:
            batch.parcels.append((address, messages))
            return
        parcels, unrouted = self._tenant.catalog.router.route(address, messages)
        for reached, run in parcels:
            if reached.exchange == QUEUE:
                self._to_queue(batch, reached, run)
            else:
                batch.parcels.append((reached, run))
        sees_all_subscribers = address.exchange == TOPIC and not backend.has_native_clients
        if (
            sees_all_subscribers
            and len(parcels) == 1
            and not self._tenant.topics.wanted(address.key)
        ):
            unrouted = messages
        batch.bounces += bounce_all([(address, unrouted)], None)

    def _to_queue(self, batch: _Batch, address: Address, messages: list[Message]) -> None:
        tenant, name = self._tenant, address.key
        if name.startswith(RESERVED_PREFIX) and self._to_reply_address(batch, address, messages):
            return
        spec = tenant.catalog.spec(name)
        enforced = batch.link.backend.enforces_arguments
        if spec.message_ttl or (spec.message_ttl == 0 and not enforced):
            now = now_ms()
            messages = [with_deadline(message, spec, now) for message in messages]
        if not is_temporary(name):
            tenant.counters.queue_in[name] += len(messages)
        if (
            spec.overflow
            and refuses_when_full(spec)
            and not enforced
            and name not in batch.admitted
        ):
            batch.errands.append(deferred(self._to_bounded(batch.link, address, messages)))
        else:
            batch.parcels.append((address, messages))

    def _to_reply_address(self, batch: _Batch, address: Address, messages: list[Message]) -> bool:
        """Says whether the messages are seen to."""
        if is_temporary(address.key):
            queue = self._tenant.queues.get(address.key)
            return queue is not None and queue.hand_over(messages)
        if address.key in self._tenant.catalog.queues:
            return False
        for link in self._tenant.placement.links.values():
            if (native := link.replies.verify(address.key)) is not None:
                batch.errands.append(link.store([(Address(NATIVE, native), messages)]))
                return True
        batch.bounces += bounce_all([(address, messages)], None)
        return True

    async def _to_bounded(
        self, link: Link, address: Address, messages: list[Message]
    ) -> list[Bounce]:
        """Admit what fits into a queue that refuses sends when full."""
        name = address.key
        async with self._locks.hold(name):
            try:
                fitting = await count_fitting(self._tenant, name, messages)
            except ProxyError as error:
                return bounce_all([(address, messages)], error)
            bounces = await link.store([(address, messages[:fitting])]) if fitting else []
        if excess := messages[fitting:]:
            return bounces + bounce_all([(address, excess)], turn_away(self._tenant, name, excess))
        return bounces

    def _stored(self, batch: _Batch, bounces: list[Bounce]) -> None:
        for name in batch.admitted:
            self._locks.release(name)
        if batch.errands or bounces:
            spawn(self._follow_up(batch, bounces))
        else:
            self._finish(batch)

    async def _follow_up(self, batch: _Batch, bounces: list[Bounce]) -> None:
        try:
            if batch.link.retired and bounces:  # the tenant has left a dead backend
                batch.answer = partial(self._publish_again, batch, bounces, batch.answer)
            elif bounces:
                batch.bounces += await self._remake_queues(batch, bounces)
            for more in await gather(batch.errands):
                batch.bounces += more
        except Exception as error:
            batch.bounces = bounce_runs(batch.runs, as_refusal(error))
        self._finish(batch)

    def _publish_again(
        self, batch: _Batch, failed: list[Bounce], answer: Answer, others: list[Bounce]
    ) -> None:
        if batch.link is self._tenant.placement.writing:
            answer(others + failed)
            return
        ids = {bounce.message.id for bounce in failed}
        runs = [(target, [m for m in messages if m.id in ids]) for target, messages in batch.runs]
        self.publish(
            [run for run in runs if run[1]], batch.atomic, lambda more: answer(others + more)
        )

    async def _remake_queues(self, batch: _Batch, bounces: list[Bounce]) -> list[Bounce]:
        """A send reaches a queue that we declare, even if that was deleted on the broker."""
        catalog = self._tenant.catalog
        declared = {target.address for target, _ in batch.runs if target.declare is not None}
        missing = {b.address for b in bounces if b.error is None and b.address.exchange == QUEUE}
        for address in missing:
            batch.link.present.discard(address.key)
            if catalog.is_ours(address.key) and not is_temporary(address.key):
                declared.add(address)
        again: dict[Address, list[Message]] = {}
        final = []
        for bounce in bounces:
            if bounce.error is None and bounce.address in declared:
                again.setdefault(bounce.address, []).append(bounce.message)
            elif bounce.error is not None or bounce.address == bounce.message.destination:
                final.append(bounce)
        if not again:
            return final
        self.hold(batch)  # later sends must not overtake these
        try:
            async with self._locks.hold(RESERVED_PREFIX):
                parcels = []
                for address, messages in again.items():
                    try:
                        await catalog.declare_queue(address.key, PLAIN_QUEUE)
                        parcels.append((address, messages))
                    except ProxyError as error:
                        final += bounce_all([(address, messages)], error)
                stored = batch.link.store(parcels) if parcels else succeed([])
        finally:
            self.release(batch)
        gone = NotFound("the queue keeps being deleted on the broker")
        return final + [bounce._replace(error=bounce.error or gone) for bounce in await stored]

    def _finish(self, batch: _Batch) -> None:
        self._under_way -= 1
        batch.answer(batch.bounces)
        if not self._under_way:
            self._idle.fire()
