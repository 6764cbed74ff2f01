"""A queue's feed that is kept open, and that can change hands without giving anything back."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter
from typing import Protocol

from proxy.core.backend import Delivery, Feed
from proxy.core.clock import Signal, as_refusal, sleep, soon, spawn, within
from proxy.core.errors import NotFound, ProxyError, Unavailable
from proxy.core.link import Link

log = logging.getLogger(__name__)

MAX_WINDOW = 65_535
_RETRY_SECONDS = 0.2
_REMEMBERED_QUEUES = 100
_feed_of = attrgetter("feed")
by_rank = attrgetter("rank")


class Receiver(Protocol):
    """A queue's dispatcher, or the mover that carries it to another backend."""

    async def prepare(self, link: Link) -> None:
        """Runs before each opening of the feed."""

    def received(self, deliveries: list[Delivery]) -> None: ...

    def voided(self) -> None:
        """The feed is lost. What it had delivered will come again."""

    def failed(self, error: ProxyError) -> None:
        """The feed cannot be had, as when the queue is gone. The supply has closed."""


class Supply:
    """Closes once it has no receiver and all that it delivered is settled or given back."""

    __slots__ = (
        "_changed",
        "_closed",
        "_closing",
        "_earlier",
        "_error",
        "_exact_attempts",
        "_feed",
        "_running",
        "_spare",
        "link",
        "queue",
        "receiver",
        "unsettled",
        "window",
    )

    def __init__(self, link: Link, queue: str, exact_attempts: bool) -> None:
        self.link = link
        self.queue = queue
        self.unsettled = 0
        self.window = 1
        self.receiver: Receiver | None = None
        self._exact_attempts = exact_attempts
        self._feed: Feed | None = None
        self._spare: list[Delivery] = []
        self._closing = self._closed = False
        self._error: ProxyError | None = None
        self._changed = Signal()
        self._earlier = link.supplies.get(queue)
        link.supplies[queue] = self
        self._running = True
        soon(lambda: spawn(self._run()))

    @classmethod
    def of(cls, link: Link, queue: str, shared: bool) -> Supply:
        """A backend allows one feed a queue, so whoever wants it takes over the one there is."""
        supply = link.supplies.get(queue)
        if supply is None or supply._closing:
            supply = cls(link, queue, not shared and not link.backend.has_native_clients)
        return supply

    def successor(self) -> Supply:
        """For one that has closed."""
        return Supply(self.link, self.queue, self._exact_attempts)

    @property
    def is_closing(self) -> bool:
        return self._closing

    def attach(self, receiver: Receiver) -> None:
        self.receiver = receiver
        spare, self._spare = self._spare, []
        if spare:
            receiver.received(sorted(spare, key=by_rank))

    def detach(self) -> None:
        self.receiver = None
        soon(self._close_if_unused)

    def set_window(self, count: int) -> None:
        count = min(max(count, 1), MAX_WINDOW)
        if count != self.window:
            self.window = count
            if self._feed is not None:
                self._feed.set_window(count)

    async def opened(self) -> Feed:
        if self._feed is not None:
            return self._feed
        return await within(self.link.patience, self._opening(), f"backend {self.link.name}")

    async def _opening(self) -> Feed:
        while self._feed is None:
            if self._closing:
                raise self._error or Unavailable(f"queue {self.queue} was closed")
            await self._changed.wait()
        return self._feed

    async def catch_up(self) -> None:
        while True:
            feed = await self.opened()
            try:
                return await within(self.link.patience, feed.catch_up(), f"queue {self.queue}")
            except Unavailable:
                if feed is self._feed:
                    raise

    async def close(self) -> None:
        """Give everything back to the broker, whoever holds it."""
        self._closing = True
        self._wake()
        await self.closed()

    async def closed(self) -> None:
        while not self._closed:
            await self._changed.wait()

    def received(self, deliveries: list[Delivery]) -> None:
        if self._feed is None:
            return
        self.unsettled += len(deliveries)
        if known := self.link.attempts.get(self.queue):
            self._recall_attempts(deliveries, known)
        self._pass_on(deliveries)

    def ended(self, error: ProxyError) -> None:
        self.link.present.discard(self.queue)
        if not isinstance(error, Unavailable):
            log.info("feed ended", extra={"queue": self.queue, "reason": str(error)})
        self.void()

    def void(self) -> None:
        if self._feed is not None:
            self._feed.supply = None
            self._feed = None
            self.unsettled = 0
            self._spare.clear()
            if self.receiver is not None:
                self.receiver.voided()
        self._wake()

    def _wake(self) -> None:
        if not self._running:
            self._running = True
            spawn(self._run())
        self._changed.fire()

    def _pass_on(self, deliveries: list[Delivery]) -> None:
        if self.receiver is not None:
            self.receiver.received(deliveries)
        else:
            self._spare += deliveries
            soon(self._close_if_unused)

    def _settled(self, count: int) -> None:
        self.unsettled -= count
        self.link.count(self.queue, -count)
        if self.receiver is None:
            soon(self._close_if_unused)

    def _close_if_unused(self) -> None:
        if self.receiver is None:
            lent = self.unsettled - len(self._spare)
            if lent:
                self.set_window(min(lent, self.window))
            else:
                self._closing = True
                self._wake()

    async def _run(self) -> None:
        """Open the feed, or close it. No coroutine waits in between: each would take 2 KB."""
        try:
            if self._earlier is not None:
                await self._earlier.closed()
                self._earlier = None
            while self._feed is None and not self._closing:
                await self._open()
            if not self._closing:
                self._running = False
                return
            if (feed := self._feed) is not None:
                self._remember_attempts()
                self.void()
                await feed.close()
        finally:
            if self._running:
                self._closing = self._closed = True
                if self.link.supplies.get(self.queue) is self:
                    del self.link.supplies[self.queue]
                self._changed.fire()
        if self._error is not None and self.receiver is not None:
            self.receiver.failed(self._error)

    async def _open(self) -> None:
        if self.link.retired:
            self._closing = True
        elif self.receiver is None or not self.link.connected:
            await sleep(_RETRY_SECONDS / 4)
        else:
            taken_for_granted = self.queue in self.link.present
            try:
                await self.receiver.prepare(self.link)
                window, epoch = self.window, self.link.epoch
                feed = await self.link.backend.consume(self.queue, window, self)
            except Unavailable:
                await sleep(_RETRY_SECONDS)
            except NotFound as error:
                # It was deleted on the broker. If it is ours, the next `prepare` makes it again.
                self.link.present.discard(self.queue)
                if not taken_for_granted:
                    self._closing, self._error = True, error
            except Exception as error:
                self._closing, self._error = True, as_refusal(error)
            else:
                if self.link.connected and epoch == self.link.epoch:
                    self._feed, feed.supply = feed, self
                    if window != self.window:
                        feed.set_window(self.window)
                    self._changed.fire()

    # Brokers count a returned window as a delivery, or keep no count at all. Ours is the true one.

    def _remember_attempts(self) -> None:
        counts = {
            d.message.id: d.attempts for d in self._spare if d.attempts or self._exact_attempts
        }
        remembered = self.link.attempts
        if counts:
            earlier = remembered.pop(self.queue, {})
            remembered[self.queue] = earlier | counts if len(earlier) < MAX_WINDOW else counts
            if len(remembered) > _REMEMBERED_QUEUES:
                del remembered[next(iter(remembered))]

    def _recall_attempts(self, deliveries: list[Delivery], known: dict[str, int]) -> None:
        for delivery in deliveries:
            attempts = known.pop(delivery.message.id, None)
            if attempts is not None and (self._exact_attempts or attempts > delivery.attempts):
                delivery.attempts = attempts


def _by_feed(deliveries: list[Delivery]) -> Iterator[tuple[Feed, list[Delivery]]]:
    """Leaves out deliveries of lost feeds, so that an old ACK never reaches a new connection."""
    for feed, run in groupby(deliveries, _feed_of):
        if feed is not None and feed.supply is not None:
            yield feed, list(run)


def is_current(delivery: Delivery) -> bool:
    return delivery.feed is None or delivery.feed.supply is not None


def settle(deliveries: list[Delivery], rejected: bool = False) -> None:
    """Settle each where it came from."""
    for feed, run in _by_feed(deliveries):
        feed.supply._settled(len(run))
        (feed.reject if rejected else feed.settle)(run)


def give_back(deliveries: list[Delivery]) -> None:
    """Return each to its supply, for whoever receives from it now, or else for the broker."""
    for feed, run in _by_feed(deliveries):
        feed.supply._pass_on(run)
