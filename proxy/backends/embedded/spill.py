"""Keeps waiting messages within the memory budget, by moving the longest backlogs to disk."""

from collections.abc import Mapping
from operator import attrgetter

from twisted.internet.defer import Deferred

from proxy.backends.embedded.journal import Journal
from proxy.backends.embedded.queues import Memory, Queue
from proxy.backends.embedded.runs import Run
from proxy.core.address import queue_address
from proxy.core.clock import sleep, spawn
from proxy.core.message import Message
from proxy.core.packing import pack_messages

_LOW_WATER = 0.75
_ROUND_BYTES = 8 * 1024 * 1024  # packed in one turn of the reactor
_RETRY_SECONDS = 0.2
_GONE = Message("", queue_address(""), {}, b"")  # keeps a settled message's place in its run


class Spiller:
    def __init__(self, budget: int, queues: Mapping[str, Queue], journal: Journal) -> None:
        self.memory = Memory(budget, self._start)
        self._queues = queues
        self._journal = journal
        self._work: Deferred[None] | None = None

    def stop(self) -> None:
        if self._work:
            self._work.cancel()

    def _start(self) -> None:
        if self._work is None or self._work.called:
            self._work = spawn(self._spill())

    async def _spill(self) -> None:
        memory = self.memory
        while (excess := memory.used - memory.budget * _LOW_WATER) > 0:
            chosen = self._store_tails(excess)
            await self._journal.flush()
            before = memory.used
            for queue, runs in chosen.items():
                queue.evict(runs)
            if memory.used == before:
                await sleep(_RETRY_SECONDS)

    def _store_tails(self, excess: float) -> dict[Queue, set[Run]]:
        """Choose the runs that will be wanted last, and store those that the file lacks."""
        chosen: dict[Queue, set[Run]] = {}
        packed = 0
        for queue in sorted(self._queues.values(), key=attrgetter("weight"), reverse=True):
            for run in reversed(queue.line):
                if excess <= 0 or not queue.weight:
                    return chosen
                if not isinstance(run, Run) or len(run.waiting) < run.remaining:
                    continue
                if not run.size:
                    if run.held or packed >= _ROUND_BYTES or not self._journal.fits(run.weight):
                        continue
                    data = pack_messages([message or _GONE for message in run.messages])
                    self._journal.add(queue.account, run, data)
                    packed += run.weight
                chosen.setdefault(queue, set()).add(run)
                excess -= run.weight
        return chosen
