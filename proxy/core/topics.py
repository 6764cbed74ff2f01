"""Plain topic subscriptions: one feed for each pattern, fanned out here."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from twisted.internet.interfaces import IDelayedCall

from proxy.core.backend import Delivery, TopicFeed
from proxy.core.clock import cancel, gather, later, spawn
from proxy.core.dispatcher import Dispatcher, body_bytes
from proxy.core.errors import OverLimit, Unavailable
from proxy.core.link import Link
from proxy.core.locks import Locks
from proxy.core.message import Message, approximate_size
from proxy.core.patterns import PatternTree
from proxy.core.supply import by_rank

if TYPE_CHECKING:
    from proxy.core.tenant import Tenant

Listener = Callable[[list[Delivery], int, int], None]
"""Given deliveries, the bytes of their bodies, and the memory that one takes on average.

A delivery's tag is the link that it came over.
"""


def _ignore(*_: object) -> None:
    pass


class _Pattern:
    def __init__(self) -> None:
        self.listeners: dict[Listener, None] = {}
        self.feeds: dict[Link, tuple[TopicFeed, int]] = {}  # each with its link's epoch

    def feed_on(self, link: Link) -> TopicFeed | None:
        feed, epoch = self.feeds.get(link, (None, 0))
        return feed if link.connected and epoch == link.epoch else None

    def received(self, link: Link, messages: list[Message]) -> None:
        deliveries = [Delivery(message, None, link) for message in messages]
        size, average = body_bytes(deliveries), approximate_size(messages) // len(messages)
        for listener in list(self.listeners):
            listener(deliveries, size, average)


class Topics:
    def __init__(self, tenant: Tenant) -> None:
        self._tenant = tenant
        self._patterns: dict[str, _Pattern] = {}
        self._tree: PatternTree[str] = PatternTree()
        self._locks = Locks()

    def wanted(self, topic: str) -> bool:
        return bool(self._tree.match(topic))

    async def add(self, text: str, listener: Listener) -> None:
        """The listener gets what is published from the return onwards."""
        placement = self._tenant.placement
        if text not in self._patterns:
            self._patterns[text] = _Pattern()
            self._tree.add(text, text)
        pattern = self._patterns[text]
        # The feed stays open for it, but what is still on its way is for the earlier listeners.
        waiting = partial(_ignore)  # a listener that equals no other
        pattern.listeners[waiting] = None
        try:
            if feed := pattern.feed_on(placement.writing):
                with suppress(Unavailable):
                    await feed.catch_up()
            pattern.listeners[listener] = None
            links = [each for each in placement.links.values() if each.connected]
            await gather(
                link.retry(partial(self._listen, text, link))
                for link in {*links, *placement.declaring}
                if not pattern.feed_on(link)
            )
        except BaseException:
            pattern.listeners.pop(listener, None)
            raise
        finally:
            self.remove(text, waiting)

    def remove(self, text: str, listener: Listener) -> None:
        if (pattern := self._patterns.get(text)) is not None:
            pattern.listeners.pop(listener, None)
            if not pattern.listeners:
                del self._patterns[text]
                self._tree.remove(text, text)
                spawn(self._close(text, pattern))

    async def restore(self, link: Link) -> None:
        await gather(self._listen(text, link) for text in list(self._patterns))

    async def catch_up(self, link: Link) -> None:
        feeds = [pattern.feed_on(link) for pattern in self._patterns.values()]
        await gather(feed.catch_up() for feed in feeds if feed is not None)

    async def _listen(self, text: str, link: Link) -> None:
        async with self._locks.hold(text):
            pattern = self._patterns.get(text)
            if pattern is not None and pattern.feed_on(link) is None:
                epoch = link.epoch
                pattern.feeds = {
                    each: feed for each, feed in pattern.feeds.items() if not each.retired
                }
                feed = await link.backend.listen(text, partial(pattern.received, link))
                pattern.feeds[link] = (feed, epoch)

    async def _close(self, text: str, pattern: _Pattern) -> None:
        async with self._locks.hold(text):
            await gather(feed.close() for link in pattern.feeds if (feed := pattern.feed_on(link)))


class Copies:
    """The source of one consumer whose messages are its own copies, with nothing to settle."""

    __slots__ = ("_tenant", "dispatcher")

    def __init__(self, tenant: Tenant) -> None:
        self._tenant = tenant
        self.dispatcher = Dispatcher(tenant.counters, self._dealt)

    def settle(self, deliveries: list[Delivery]) -> None:
        pass

    def requeue(self, deliveries: list[Delivery], refused: bool) -> None:
        if self.dispatcher.consumers:
            again = sorted(map(copy.copy, deliveries), key=by_rank)  # others share the originals
            for delivery in again:
                delivery.attempts += 1
            self.dispatcher.add(again, body_bytes(again))

    def reject(self, deliveries: list[Delivery], fallback: str | None) -> None:
        self._tenant.dead_letters.offer([each.message for each in deliveries], "", "rejected")

    def consumer_left(self) -> None:
        self.dispatcher.take_first(self.dispatcher.waiting)

    def _dealt(self, expired: list[Delivery]) -> None:
        self._tenant.counters.expired += len(expired)


class Browse(Copies):
    """A queue's messages as they were when the browser came."""

    __slots__ = ()

    def requeue(self, deliveries: list[Delivery], refused: bool) -> None:
        pass

    def reject(self, deliveries: list[Delivery], fallback: str | None) -> None:
        pass

    def _dealt(self, expired: list[Delivery]) -> None:
        for consumer in list(self.dispatcher.consumers):
            if consumer.started and not self.dispatcher.waiting:
                consumer.cancel(None)


class TopicShare(Copies):
    """One subscriber's share of a topic. It buffers up to a limit, and never stalls the others."""

    __slots__ = ("_over_since", "_pattern", "_selector", "_timer")

    def __init__(
        self, tenant: Tenant, pattern: str, selector: Callable[[Message], bool] | None
    ) -> None:
        super().__init__(tenant)
        self._pattern = pattern
        self._selector = selector
        self._over_since = 0.0
        self._timer: IDelayedCall | None = None

    def received(self, deliveries: list[Delivery], size: int, average: int) -> None:
        if self._selector is not None:
            deliveries = [each for each in deliveries if self._selector(each.message)]
            size = body_bytes(deliveries)
        if deliveries:
            self.dispatcher.note_size(average)
            self.dispatcher.add(deliveries, size)

    def consumer_left(self) -> None:
        super().consumer_left()
        cancel(self._timer)
        self._tenant.topics.remove(self._pattern, self.received)

    def _dealt(self, expired: list[Delivery]) -> None:
        super()._dealt(expired)
        dispatcher, limits = self.dispatcher, self._tenant.limits
        overhead = min(dispatcher.message_size, 1024)
        buffered = dispatcher.waiting_bytes + dispatcher.waiting * overhead
        if buffered <= limits.topic_buffer_bytes:
            self._over_since = 0
            return
        now = time.monotonic()
        if not self._over_since:
            self._over_since = now
            cancel(self._timer)
            self._timer = later(limits.slow_subscriber_seconds + 0.01, dispatcher.deal)
        if (
            now - self._over_since >= limits.slow_subscriber_seconds
            or buffered > 4 * limits.topic_buffer_bytes
        ):
            self._tenant.counters.dropped += dispatcher.waiting
            reason = (
                f"too slow for topic {self._pattern}: "
                f"more than {limits.topic_buffer_bytes} bytes were waiting"
            )
            for consumer in list(dispatcher.consumers):
                consumer.cancel(OverLimit(reason))
