"""A queue in use: a window of its messages, fetched for the dispatcher."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from itertools import groupby
from typing import TYPE_CHECKING

from twisted.internet.interfaces import IDelayedCall

from proxy.core.address import is_temporary
from proxy.core.backend import Delivery
from proxy.core.clock import cancel, later, now_ms, soon, spawn
from proxy.core.consumer import Consumer
from proxy.core.deadletters import Reason
from proxy.core.dispatcher import Dispatcher, body_bytes
from proxy.core.errors import Forbidden, NotFound, ProxyError, Unavailable
from proxy.core.link import Link
from proxy.core.locks import Lease
from proxy.core.message import GROUP, Message, overhead
from proxy.core.rules import Rules
from proxy.core.settings import MIB
from proxy.core.supply import MAX_WINDOW, Supply, by_rank, give_back, is_current, settle

if TYPE_CHECKING:
    from proxy.core.tenant import Tenant

WIDE = MAX_WINDOW
"""How far a selector, a browser or a priority queue can see, if memory allows."""
_WIDE_BYTES = 256 * MIB
_WINDOW_BYTES = 1024 * MIB
_SHORTCUT_BYTES = 8 * MIB
_LINGER_SECONDS = 1


class Queue:
    __slots__ = (
        "_grouped",
        "_lease",
        "_linger",
        "_lookahead",
        "_retired",
        "_rules",
        "_shortcut",
        "_supply",
        "_temporary",
        "_tenant",
        "_was_blocked",
        "dispatcher",
        "name",
        "swept",
    )

    def __init__(self, name: str, tenant: Tenant) -> None:
        self.name = name
        self.dispatcher = Dispatcher(tenant.counters, self._dealt)
        self.swept = False  # kept running without consumers, to enforce its arguments
        self._tenant = tenant
        self._temporary = is_temporary(name)
        self._supply: Supply | None = None
        self._rules: Rules | None = None
        self._lookahead: list[int] = []  # what each reader that is no consumer wants to see
        self._linger: IDelayedCall | None = None
        self._lease: Lease | None = None
        self._grouped = False
        self._was_blocked = False
        self._shortcut = self._temporary
        self._retired = False

    # Consumers and readers

    async def join(self, consumer: Consumer) -> None:
        others = self.dispatcher.consumers
        if others and (consumer.options.sole or next(iter(others)).options.sole):
            raise Forbidden(f"queue {self.name} is in exclusive use")
        self.dispatcher.join(consumer)
        if self._supply is None:
            self.review()
        soon(self.review)
        try:
            if self._rules is not None:
                await self.catch_up()
            else:
                await self._on_supply(Supply.opened)
        except BaseException:
            consumer.stop()
            raise

    def consumer_left(self) -> None:
        if not self.dispatcher.consumers and not self._retired:
            self._tenant.housekeeper.queue_unused(self.name)
        soon(self.review)

    @asynccontextmanager
    async def reading(self, count: int) -> AsyncIterator[Dispatcher]:
        """Have up to `count` of the queue's first messages waiting in the dispatcher."""
        self._lookahead.append(count)
        try:
            await self.catch_up()
            yield self.dispatcher
        finally:
            self._lookahead.remove(count)
            # Such readers poll, and each reopening would count as a delivery on the broker.
            cancel(self._linger)
            self._linger = later(_LINGER_SECONDS, self.review)

    async def catch_up(self) -> None:
        """Fill the window, which widens as it learns how small the messages are."""
        self.review()
        window = 0
        while self._supply is not None and self._supply.window > window:
            window = self._supply.window
            await self._on_supply(Supply.catch_up)
            self.review()
        self.dispatcher.deal()
        if self._rules is not None:
            self._rules.expire()

    async def _on_supply(self, wait: Callable[[Supply], Awaitable[object]]) -> None:
        """Wait on the supply, and on the next one if a switch replaces it meanwhile."""
        waited = None
        while self._supply is not None and self._supply is not waited:
            waited = self._supply
            try:
                await wait(waited)
            except Unavailable:
                if waited is self._supply:
                    raise
        if self._retired:
            raise NotFound(f"queue {self.name} was deleted")

    async def depth(self) -> int:
        """Messages that no consumer has, here or on the broker."""
        supply = self._supply
        if supply is None or supply.unsettled < supply.window:
            return self.dispatcher.waiting
        info = await supply.link.find_queue(self.name)
        return self.dispatcher.waiting + ((info and info.depth) or 0)

    # The window

    def review(self) -> None:
        """Bring the feed and its window in line with what is wanted of the queue now."""
        if self._retired:
            return
        tenant, dispatcher = self._tenant, self.dispatcher
        link, spec = tenant.placement.reading, tenant.catalog.spec(self.name)
        if self._supply is not None and self._supply.link is not link:
            self.let_go_of_feed()
        if link.backend.enforces_arguments:  # since a switch; it cannot drop what we would hold
            self.swept = False
        lingering = self._linger is not None and self._linger.active()
        if not (dispatcher.consumers or self._lookahead or self.swept or self._temporary):
            if not lingering:
                self.retire()
            return
        dispatcher.one_at_a_time = bool(spec.single_active_consumer)
        if not self._may_read():
            self.let_go_of_feed()
            return
        if self._supply is None:
            needs_rules = Rules.needed(spec) and not link.backend.enforces_arguments
            self._rules = Rules(self, spec) if needs_rules else None
            self._shortcut = self._shortcut and not Rules.needed(spec)
            self._supply = Supply.of(link, self.name, tenant.store.shared)
            self._supply.attach(self)
        self._supply.set_window(self._window(self._supply))

    def _may_read(self) -> bool:
        """An exclusive or grouped queue is read by one proxy at a time."""
        dispatcher, store = self.dispatcher, self._tenant.store
        if store.shared and self._lease is None and dispatcher.consumers:
            exclusive = any(c.options.exclusive or c.options.sole for c in dispatcher.consumers)
            if exclusive or dispatcher.one_at_a_time or self._grouped:
                self._lease = Lease(store, f"{self._tenant.name}/read/{self.name}", self.review)
        return self._lease is None or self._lease.held

    def _window(self, supply: Supply) -> int:
        dispatcher = self.dispatcher
        consumers, size = dispatcher.consumers, dispatcher.message_size
        credit = min(dispatcher.credit, max(_WINDOW_BYTES // size, 4))
        self._was_blocked |= dispatcher.is_blocked
        ahead = WIDE if self._rules or self._was_blocked else max(self._lookahead, default=0)
        if self._temporary and not consumers:
            ahead = max(ahead, 1)
        # Resting before a redelivery, or held by a consumer that has stopped.
        aside = supply.unsettled - dispatcher.waiting - dispatcher.held
        aside = 1 << (aside - 1).bit_length() if aside > 0 else 0
        return credit + min(ahead, _WIDE_BYTES // size) + aside

    def let_go_of_feed(self) -> None:
        """Give back whatever waits. Consumers keep what they hold, and settle it where it lies."""
        if self._supply is not None:
            self._supply.detach()
            self._supply = None
        if self._rules is not None:
            self._rules.stop()
            self._rules = None
        give_back(self.dispatcher.take_where(lambda delivery: delivery.feed is not None))

    def give_back_from(self, link: Link) -> None:
        """Return what waits here from a backend that the tenant is leaving."""

        def lies_there(delivery: Delivery) -> bool:
            supply = delivery.feed and delivery.feed.supply
            return bool(supply and supply.link is link)

        give_back(self.dispatcher.take_where(lies_there))

    def retire(self, error: ProxyError | None = None) -> None:
        if not self._retired:
            self._retired = True
            cancel(self._linger)
            self._tenant.queues.pop(self.name, None)
            self.let_go_of_feed()
            for consumer in list(self.dispatcher.consumers):
                consumer.cancel(error)
            if self._lease is not None:
                spawn(self._lease.drop())

    # From the supply

    async def prepare(self, link: Link) -> None:
        await self._tenant.catalog.restore_queue(self.name, link)

    def received(self, deliveries: list[Delivery]) -> None:
        size = body_bytes(deliveries)
        if self.dispatcher.note_size(size // len(deliveries) + overhead(deliveries[-1].message)):
            soon(self.review)
        if self._rules is not None:
            self._rules.admit(deliveries)
        self.dispatcher.add(deliveries, size)
        unleased = self._tenant.store.shared and not self._grouped
        if unleased and any(GROUP in each.message.headers for each in deliveries):
            self._grouped = True
            self.review()

    def hand_over(self, messages: list[Message]) -> bool:
        """Take messages for our own temporary queue without a trip to the broker, if there is room.

        They are as safe here, for the queue dies with this proxy. Once any has gone by the broker
        all must, or they would overtake it.
        """
        dispatcher = self.dispatcher
        held = dispatcher.waiting_bytes + dispatcher.waiting * 1024
        self._shortcut = self._shortcut and held < _SHORTCUT_BYTES
        if self._shortcut:
            self.received([Delivery(message, None, None) for message in messages])
        return self._shortcut

    def voided(self) -> None:
        self.dispatcher.take_where(lambda delivery: not is_current(delivery))

    def failed(self, error: ProxyError) -> None:
        self._supply = None
        self.retire(error)

    def _dealt(self, expired: list[Delivery]) -> None:
        if expired:
            self.discard(expired, "expired")
        if self._rules is not None:
            self._rules.trim()
        if self.dispatcher.is_blocked:
            if all(each.options.filters and each.started for each in self.dispatcher.consumers):
                self.settle(self.dispatcher.take_unwanted())
            if not self._was_blocked:
                soon(self.review)

    # From consumers

    def settle(self, deliveries: list[Delivery]) -> None:
        if not self._temporary:
            self._tenant.counters.queue_out[self.name] += len(deliveries)
        settle(deliveries)

    def requeue(self, deliveries: list[Delivery], refused: bool) -> None:
        policy = self._tenant.settings.redelivery
        limit = self._tenant.catalog.spec(self.name).delivery_limit
        limit = policy.limit if limit is None else limit
        again: list[Delivery] = []
        spent: list[Delivery] = []
        for delivery in sorted(filter(is_current, deliveries), key=by_rank):
            delivery.attempts += 1
            (again if limit is None or delivery.attempts <= limit else spent).append(delivery)
        self._tenant.counters.requeued += len(again)
        if spent:
            self.discard(spent, "delivery_limit")
        if not (refused and policy.delay_ms):
            self.put_back(again)
            return
        for attempts, run in groupby(again, lambda delivery: delivery.attempts):
            delay = min(
                policy.delay_ms * policy.multiplier ** min(attempts - 1, 64), policy.max_delay_ms
            )
            later(delay / 1000, self.put_back, list(run))
        soon(self.review)

    def put_back(self, deliveries: list[Delivery]) -> None:
        if self._supply is None:
            give_back(deliveries)
        elif current := list(filter(is_current, deliveries)):
            if self._rules is not None:
                self._rules.admit(current)
            self.dispatcher.add(current, body_bytes(current))

    def reject(self, deliveries: list[Delivery], fallback: str | None) -> None:
        self.discard(list(filter(is_current, deliveries)), "rejected", fallback)

    def discard(
        self, deliveries: list[Delivery], reason: Reason, fallback: str | None = None
    ) -> None:
        if deliveries:
            spawn(self._tenant.dead_letters.bury(self, deliveries, reason, fallback))

    async def take_one(self) -> Delivery | None:
        """The first message that has not expired. Call it while `reading`."""
        while found := self.dispatcher.take_first(1):
            if not 0 < found[0].message.expires <= now_ms():
                return found[0]
            await self._tenant.dead_letters.bury(self, found, "expired", None)
            await self.catch_up()
        return None
