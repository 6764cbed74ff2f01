"""Deals waiting messages to consumers by credit, selector, group, exclusivity and priority."""

from __future__ import annotations

import bisect
import itertools
from collections import deque
from collections.abc import Callable, Iterable
from operator import attrgetter

from proxy.core.backend import Delivery
from proxy.core.clock import as_refusal, now_ms, soon
from proxy.core.consumer import Consumer, ConsumerOptions
from proxy.core.counters import Counters
from proxy.core.message import GROUP, GROUP_SEQUENCE, Message, as_text
from proxy.core.supply import by_rank

_GROUP_BUCKETS = 4096
_UNKNOWN_SIZE = 16 * 1024 * 1024
_body = attrgetter("message.body")
_turns = itertools.count(1)


def body_bytes(deliveries: Iterable[Delivery]) -> int:
    return sum(map(len, map(_body, deliveries)))


class Dispatcher:
    __slots__ = (
        "_active",
        "_choosy",
        "_counters",
        "_dealt",
        "_groups",
        "_line",
        "_line_is_exclusive",
        "_parked",
        "_ready",
        "_turn",
        "consumers",
        "credit",
        "held",
        "message_size",
        "one_at_a_time",
        "waiting",
        "waiting_bytes",
    )

    def __init__(self, counters: Counters, dealt: Callable[[list[Delivery]], None]) -> None:
        """`dealt` is called after each round, with the messages found expired in it."""
        self.consumers: dict[Consumer, None] = {}
        self.credit = self.held = 0  # of those consumers, together
        self.waiting = self.waiting_bytes = 0
        self.one_at_a_time = False  # only the first consumer is active
        self.message_size = _UNKNOWN_SIZE  # so the first window is small, whatever comes
        self._counters = counters
        self._dealt = dealt
        self._ready: list[Delivery] = []  # no deque, which takes 760 bytes even when empty
        # Messages that only busy consumers, or none, may have; by those consumers. Each message is
        # thus tried against a selector once, not in every round.
        self._parked: dict[tuple[Consumer, ...], deque[Delivery]] = {}
        self._groups: dict[int, Consumer] = {}
        self._active: dict[Consumer, None] | None = {}  # None while it needs working out
        self._line: list[Consumer] = []  # a ring of the active consumers with room
        self._turn = 0  # the place of the next one in it
        self._choosy = self._line_is_exclusive = False

    @property
    def is_blocked(self) -> bool:
        """Whether messages that nobody can take stand before those that somebody might."""
        return bool(self._parked)

    def join(self, consumer: Consumer) -> None:
        self.consumers[consumer] = None
        consumer.fit(self.message_size)

    def start(self, consumer: Consumer) -> None:
        if self._active and self._is_one_of_many(consumer):
            self._active[consumer] = None
            consumer.last_served = 0
            self.has_room(consumer)
        else:
            self.regroup()

    def remove(self, consumer: Consumer) -> None:
        if consumer in self.consumers:
            del self.consumers[consumer]
            self.credit -= consumer.limit
            self.held -= len(consumer.held)
        consumer.limit = consumer.room = 0  # so it drops out of the line when its turn comes
        active = self._active
        if active and self._is_one_of_many(consumer) and len(self._line) < 2 * (len(active) - 1):
            active.pop(consumer, None)
        else:
            self.regroup()

    def _is_one_of_many(self, consumer: Consumer) -> bool:
        """Whether it can come or go without bearing on what the other consumers get."""
        options = consumer.options
        special = options.exclusive or _is_choosy(options) or self._parked or self._groups
        return not (special or self.one_at_a_time or self._line_is_exclusive)

    def regroup(self) -> None:
        self._active = None
        soon(self.deal)

    def has_room(self, consumer: Consumer) -> None:
        if not consumer.in_line and self._active and consumer.last_served >= 0:
            consumer.in_line = True
            self._line.insert(self._turn, consumer)
            self._turn += 1
        if self.waiting:
            soon(self.deal)

    def note_size(self, average: int) -> bool:
        """Follow the size of messages, in powers of two and down only by a long way, so that
        credit seldom changes. Says whether it did."""
        if self.message_size // 8 < average <= self.message_size:
            return False
        self.message_size = 1 << average.bit_length()
        self.regroup()
        for consumer in self.consumers:
            consumer.fit(self.message_size)
        return True

    def add(self, deliveries: list[Delivery], size: int) -> None:
        """Take in deliveries that are in order of rank among themselves."""
        self.waiting += len(deliveries)
        self.waiting_bytes += size
        first, ready = deliveries[0].rank, self._ready
        if self._parked and any(lane[-1].rank > first for lane in self._parked.values()):
            self._unpark()
        if not ready or ready[-1].rank < first:
            ready.extend(deliveries)
        elif len(deliveries) > len(ready) // 128:
            ready.extend(deliveries)
            ready.sort(key=by_rank)
        else:
            for delivery in deliveries:
                bisect.insort(ready, delivery, key=by_rank)
        soon(self.deal)

    def peek(self) -> list[Delivery]:
        return sorted(itertools.chain(self._ready, *self._parked.values()), key=by_rank)

    def take_first(self, count: int) -> list[Delivery]:
        self._unpark()
        first = self._ready[:count]
        del self._ready[:count]
        return self._took(first)

    def take_unwanted(self) -> list[Delivery]:
        """What no consumer's selector matches."""
        return self._took(list(self._parked.pop((), ())))

    def take_where(self, wanted: Callable[[Delivery], bool]) -> list[Delivery]:
        taken: list[Delivery] = []
        for lane in (self._ready, *self._parked.values()):
            if found := list(filter(wanted, lane)):
                taken += found
                kept = list(itertools.filterfalse(set(found).__contains__, lane))
                lane.clear()
                lane.extend(kept)
        self._parked = {takers: lane for takers, lane in self._parked.items() if lane}
        return self._took(sorted(taken, key=by_rank))

    def deal(self) -> None:
        if self._active is None:
            self._line_up()
        served: list[Consumer] = []
        expired: list[Delivery] = []
        now = now_ms()
        if self._parked:
            self._deal_parked(served, expired, now)
        ready, line, choosy = self._ready, self._line, self._choosy
        taken, count, turn, places = 0, len(ready), self._turn, len(line)
        while taken < count and places:
            turn %= places
            consumer = line[turn]
            if consumer.room <= 0:
                line.pop(turn).in_line = False
                places -= 1
                continue
            delivery = ready[taken]
            taken += 1
            message = delivery.message
            if message.expires and message.expires <= now:
                expired.append(delivery)
            elif choosy or GROUP in message.headers:
                takers = self._takers(delivery)
                if takers in self._parked or not self._offer(delivery, takers, served):
                    self._parked.setdefault(takers, deque()).append(delivery)
            else:
                if not consumer.hand:
                    served.append(consumer)
                consumer.hand.append(delivery)
                consumer.room -= 1
                turn += 1
        del ready[:taken]
        self._turn = turn
        hands = []
        for consumer in served:
            hand, consumer.hand = consumer.hand, []
            hands.append((consumer, hand))
            consumer.held.update(self._took(hand))
            self.held += len(hand)
            self._counters.delivered += len(hand)
        if expired:
            self._took(expired)
        for consumer, hand in hands:
            try:
                consumer.sink.deliver(consumer, hand)
            except Exception as error:  # the others must still get what they now hold
                consumer.cancel(as_refusal(error))
        self._dealt(expired)

    def _deal_parked(self, served: list[Consumer], expired: list[Delivery], now: int) -> None:
        while lanes := [t for t in self._parked if any(each.has_room() for each in t)]:
            takers = min(lanes, key=lambda takers: self._parked[takers][0].rank)
            delivery = self._parked[takers].popleft()
            if not self._parked[takers]:
                del self._parked[takers]
            if 0 < delivery.message.expires <= now:
                expired.append(delivery)
            else:
                self._offer(delivery, takers, served)

    def _takers(self, delivery: Delivery) -> tuple[Consumer, ...]:
        message, active = delivery.message, self._active or ()
        if GROUP not in message.headers:
            return _selecting(active, message)
        group = hash(as_text(message.headers[GROUP])) % _GROUP_BUCKETS
        if group not in self._groups or not _selecting([self._groups[group]], message):
            if not (takers := _selecting(active, message)):
                return ()
            self._groups[group] = owner = min(takers, key=_precedence)
            owner.last_served = next(_turns)
        if as_text(message.headers.get(GROUP_SEQUENCE, "")) == "-1":
            return (self._groups.pop(group),)
        return (self._groups[group],)

    def _offer(
        self, delivery: Delivery, takers: tuple[Consumer, ...], served: list[Consumer]
    ) -> bool:
        consumer = min(filter(Consumer.has_room, takers), key=_precedence, default=None)
        if consumer is None:
            return False
        if not consumer.hand:
            served.append(consumer)
        consumer.hand.append(delivery)
        consumer.room -= 1
        if len(takers) > 1:
            consumer.last_served = next(_turns)
        if consumer.options.shared_credit is not None:
            consumer.options.shared_credit.used += 1
        return True

    def _line_up(self) -> None:
        started = [consumer for consumer in self.consumers if consumer.started]
        exclusive = [consumer for consumer in started if consumer.options.exclusive]
        active = (exclusive or started)[:1] if exclusive or self.one_at_a_time else started
        for consumer in self.consumers:
            consumer.in_line, consumer.last_served = False, -1  # -1: stands by
        for consumer in active:
            consumer.in_line, consumer.last_served = True, 0
        self._active, self._line, self._turn = dict.fromkeys(active), active, 0
        self._line_is_exclusive = bool(exclusive)
        self._groups = {
            group: owner
            for group, owner in self._groups.items()
            if owner.in_line and not owner.stopped
        }
        self._choosy = any(_is_choosy(each.options) for each in active)
        self._unpark()

    def _unpark(self) -> None:
        if self._parked:
            self._ready = self.peek()
            self._parked.clear()

    def _took(self, deliveries: list[Delivery]) -> list[Delivery]:
        self.waiting -= len(deliveries)
        self.waiting_bytes = self.waiting_bytes - body_bytes(deliveries) if self.waiting else 0
        return deliveries


def _is_choosy(options: ConsumerOptions) -> bool:
    return bool(options.selector or options.shared_credit or options.priority)


def _selecting(consumers: Iterable[Consumer], message: Message) -> tuple[Consumer, ...]:
    return tuple(
        each for each in consumers if not each.options.selector or each.options.selector(message)
    )


def _precedence(consumer: Consumer) -> tuple[int, int]:
    return -consumer.options.priority, consumer.last_served
