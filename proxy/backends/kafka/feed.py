"""What the feeds of ordinary and of temporary queues have in common."""

from abc import abstractmethod
from collections.abc import Callable

from proxy.backends.kafka.link import Link
from proxy.core import clock
from proxy.core.backend import Delivery, Feed, QueueReader
from proxy.core.errors import Unavailable


class WindowedFeed(Feed):
    def __init__(self, link: Link, window: int, reader: QueueReader) -> None:
        self._link = link
        self._window = window
        self._reader = reader
        self._out = 0
        self._over = False
        self._moved = clock.Signal()

    @property
    def is_live(self) -> bool:
        return not self._over and self._link.error is None

    def set_window(self, count: int) -> None:
        self._window = count
        clock.soon(self.deal)

    def settle(self, deliveries: list[Delivery]) -> None:
        if self.is_live:
            self._out -= len(deliveries)
            self._remove(deliveries)
            clock.soon(self.deal)

    def deal(self) -> None:
        if self.is_live:
            if deliveries := self._take(max(self._window - self._out, 0)):
                self._out += len(deliveries)
                self._reader.received(deliveries)
            self._moved.fire()

    def _end(self) -> None:
        self._over = True
        self._moved.fire()

    def _check(self) -> None:
        self._link.check()
        if self._over:
            raise Unavailable("the feed is over")

    async def _deal_until(self, caught_up: Callable[[], bool]) -> None:
        self.deal()
        self._check()
        while self._out < self._window and not caught_up():
            await self._link.wait(self._moved)
            self._check()

    @abstractmethod
    def _take(self, room: int) -> list[Delivery]:
        """The next deliveries, at most this many."""

    @abstractmethod
    def _remove(self, deliveries: list[Delivery]) -> None: ...
