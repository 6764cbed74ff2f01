"""One queue: a line of runs in memory and gaps on disk, dealt to its feeds in order."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from itertools import repeat
from operator import attrgetter

from twisted.internet.interfaces import IDelayedCall

from proxy.backends.embedded.journal import Account, Journal
from proxy.backends.embedded.runs import ONE_MORE_ATTEMPT, SETTLED, Gap, Run
from proxy.core.address import is_temporary
from proxy.core.backend import Delivery, Feed, QueueReader
from proxy.core.clock import Signal, cancel, later, soon, spawn
from proxy.core.errors import ProxyError, Unavailable

_LOOK_AHEAD = 32
"""The fewest messages read from disk, or put on offer, at a time."""

_start = attrgetter("start")
_tag = attrgetter("tag")


@dataclass(slots=True)
class Memory:
    """What the waiting messages of all queues weigh."""

    budget: int
    overflowed: Callable[[], None]
    used: int = 0


class Queue:
    def __init__(self, account: Account, journal: Journal, memory: Memory) -> None:
        self.account = account
        self.temporary = is_temporary(account.name)
        self.line: list[Run | Gap] = []
        self.feeds: list[QueueFeed] = []
        self.end = 0  # the next message's position
        self.depth = 0
        self.weight = 0
        self.dealt = Signal()
        self.journal = journal
        self._memory = memory
        self._reading: Gap | None = None
        self._expiry: tuple[float, Callable[[], object]] | None = None
        self._timer: IDelayedCall | None = None

    def restore(self, end: int, count: int) -> None:
        self.end, self.depth = end, count
        if count:
            self.line.append(Gap(0, end, count))

    def expire_when_unused(self, seconds: float, expire: Callable[[], object]) -> None:
        self._expiry = seconds, expire
        self._restart_expiry()

    def has_takers_for(self, count: int) -> bool:
        return self.depth + count <= sum([feed.room for feed in self.feeds])

    def append(self, run: Run) -> None:
        run.start = self.end
        self.end += run.remaining
        self.depth += run.remaining
        self.line.append(run)
        self._add_weight(run.weight)

    def withdraw(self, runs: Collection[Run]) -> None:
        """Take back held runs that could not be stored."""
        if self.line:
            self.line = [part for part in self.line if part not in runs]
            self.depth -= sum(run.remaining for run in runs)
            self._add_weight(-sum(run.weight for run in runs))
            soon(self._deal)

    def evict(self, runs: Collection[Run]) -> None:
        """Forget those of the runs that the file can give back just as they are."""
        line: list[Run | Gap] = []
        for part in self.line:
            if isinstance(part, Run) and part in runs and self._is_on_disk(part):
                self._add_weight(-part.weight)
                part = Gap(part.start, part.end, part.remaining)
            last = line[-1] if line else None
            joins = isinstance(part, Gap) and part is not self._reading
            if joins and isinstance(last, Gap) and last.end == part.start:
                last.end = part.end
                last.remaining += part.remaining
            else:
                line.append(part)
        self.line = line

    def attach(self, window: int, reader: QueueReader) -> QueueFeed:
        feed = QueueFeed(self, window, reader)
        self.feeds.append(feed)
        self._restart_expiry()
        self.wake()
        return feed

    def detach(self, feed: QueueFeed) -> None:
        """End a feed, and put what it had back in line."""
        self.feeds.remove(feed)
        feed.open = False
        returned: dict[Run, list[int]] = {}
        for position, run in feed.out.items():
            index = position - run.start
            run.marks[index] = ONE_MORE_ATTEMPT[run.marks[index]]
            returned.setdefault(run, []).append(index)
        self.depth += len(feed.out)
        feed.out = {}
        for run, indexes in returned.items():
            if not run.waiting:
                self.line.append(run)
                self._add_weight(run.weight)
            run.waiting = sorted([*indexes, *run.waiting])
            if run.size:
                self.journal.update(self.account, run)
        self.line.sort(key=_start)
        for part in self.line:
            if isinstance(part, Run) and not part.weight:
                part.weigh()
                self._add_weight(part.weight)
        if self.account.wanted and not self.feeds:
            self.account.wanted = self.account.offered = 0
            self.journal.save(self.account)
        self._restart_expiry()
        soon(self._deal)

    def shut(self, error: ProxyError | None = None) -> None:
        """Let go of everything in memory, telling the readers if there is an error to tell."""
        self._expiry = None
        cancel(self._timer)
        feeds = self.feeds.copy()
        for feed in feeds:
            self.detach(feed)
        self.line.clear()
        self.depth = 0
        self._reading = None
        self._add_weight(-self.weight)
        if error:
            for feed in feeds:
                feed.reader.ended(error)

    def wake(self) -> None:
        if self.line and self.feeds:
            soon(self._deal)

    def has_dealt(self, end: int) -> bool:
        return not self.line or self.line[0].start >= end

    def _deal(self) -> None:
        share = -(-self.depth // (len(self.feeds) or 1))
        for feed in self.feeds.copy():
            if feed.open and (deliveries := self._take(feed, min(feed.room, share))):
                self.feeds.remove(feed)
                self.feeds.append(feed)
                feed.reader.received(deliveries)
                self.wake()
        if self.feeds and self.line and isinstance(self.line[0], Gap) and not self._reading:
            self._reading = self.line[0]
            spawn(self._read(self._reading))
        self.dealt.fire()

    def _take(self, feed: QueueFeed, count: int) -> list[Delivery]:
        taken: list[Delivery] = []
        line, emptied = self.line, 0
        while emptied < len(line) and len(taken) < count and isinstance(run := line[emptied], Run):
            indexes = run.waiting[: count - len(taken)]
            if (run.durable and not self._offer(run.start + indexes[-1], feed)) or run.held:
                break
            start, messages, marks = run.start, run.messages, run.marks
            dealt = [Delivery(messages[i], feed, start + i, marks[i]) for i in indexes]
            feed.out.update(zip(map(_tag, dealt), repeat(run)))
            taken += dealt
            run.waiting = run.waiting[len(indexes) :]
            if not run.waiting:
                emptied += 1
                self._add_weight(-run.weight)
        del line[:emptied]
        self.depth -= len(taken)
        return taken

    def _offer(self, position: int, feed: QueueFeed) -> bool:
        """Whether the file knows that this may be delivered, so that a crash hides no repeat.

        The mark is moved on well before it is reached, so a steady consumer does not wait for it.
        """
        account, ahead = self.account, max(feed.window, _LOOK_AHEAD)
        if position + ahead > account.wanted:
            account.wanted = position + 2 * ahead
            self.journal.save(account)
            self.journal.flush().addCallback(lambda _: self.wake())
        return position < account.offered

    async def _read(self, gap: Gap) -> None:
        count = max(_LOOK_AHEAD, sum(feed.window for feed in self.feeds))
        try:
            runs = await self.journal.read(self.account, gap, count)
        except ProxyError as error:
            self._reading = None
            for feed in self.feeds.copy():
                self.detach(feed)
                feed.reader.ended(error)
            return
        if gap is not self._reading:
            return
        self._reading = None
        place = self.line.index(gap)
        gap.start = runs[-1].end
        gap.remaining -= sum(run.remaining for run in runs)
        if not gap.remaining:
            del self.line[place]
        self.line[place:place] = runs
        self._add_weight(sum(run.weight for run in runs))
        self._deal()

    def _is_on_disk(self, run: Run) -> bool:
        all_here = len(run.waiting) == run.remaining
        return all_here and bool(run.size) and not run.held and self.journal.is_saved(run)

    def _add_weight(self, weight: int) -> None:
        memory = self._memory
        self.weight += weight
        memory.used += weight
        if weight > 0 and memory.used > memory.budget:
            soon(memory.overflowed)

    def _restart_expiry(self) -> None:
        cancel(self._timer)
        self._timer = later(*self._expiry) if self._expiry and not self.feeds else None


class QueueFeed(Feed):
    """Several may compete on one queue. A delivery's tag is its position."""

    def __init__(self, queue: Queue, window: int, reader: QueueReader) -> None:
        self.window = window
        self.reader = reader
        self.out: dict[int, Run] = {}
        self.open = True
        self._queue = queue

    @property
    def room(self) -> int:
        return max(0, self.window - len(self.out))

    def set_window(self, count: int) -> None:
        self.window = count
        soon(self._queue.dealt.fire)
        self._queue.wake()

    def settle(self, deliveries: list[Delivery]) -> None:
        self.settle_tags(map(_tag, deliveries))

    def settle_tags(self, tags: Iterable[int]) -> None:
        """Tags that are not out on this feed are ignored."""
        queue, take = self._queue, self.out.pop
        touched: dict[Run, None] = {}
        for tag in tags:
            if run := take(tag, None):
                index = tag - run.start
                run.marks[index] = SETTLED
                run.messages[index] = None
                run.remaining -= 1
                touched[run] = None
        for run in touched:
            if run.size:
                queue.journal.update(queue.account, run)
        queue.wake()

    async def catch_up(self) -> None:
        queue, end = self._queue, self._queue.end
        while self.open:
            if not self.room or queue.has_dealt(end):
                return
            await queue.dealt.wait()
        raise Unavailable("the feed is over")

    async def close(self) -> None:
        if self.open:
            self._queue.detach(self)
            if not self._queue.temporary:
                await self._queue.journal.flush()
