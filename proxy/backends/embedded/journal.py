"""Group commit: what changes while one transaction is being written goes into the next."""

from __future__ import annotations

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from twisted.internet.defer import Deferred, succeed
from twisted.internet.interfaces import IDelayedCall
from twisted.python.failure import Failure

from proxy.backends.embedded.database import Changes, Database, Outcome, SavedQueue
from proxy.backends.embedded.runs import Gap, Run
from proxy.core.clock import cancel, later, reactor, soon
from proxy.core.errors import ProxyError

T = TypeVar("T")
log = logging.getLogger(__name__)

_LINGER_SECONDS = 0.01
_RETRY_SECONDS = 1


@dataclass(slots=True, eq=False)
class Account:
    """A queue as the file knows it."""

    id: int
    name: str
    size: int = 0
    deleted: bool = False
    wanted: int = 0
    offered: int = 0
    """The file says that positions below this may have been delivered. It follows `wanted`."""


@dataclass
class _Batch:
    sync: bool = False
    accounts: dict[Account, int] = field(default_factory=dict)
    added: list[tuple[Account, Run, bytes]] = field(default_factory=list)
    changed: dict[Run, Account] = field(default_factory=dict)
    waiters: list[Deferred[ProxyError | None]] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.accounts or self.added or self.changed or self.waiters)

    def rows(self) -> Changes:
        changes = Changes(self.sync)
        for account, offered in self.accounts.items():
            if account.deleted:
                changes.deleted_queues.append((account.id,))
            else:
                changes.queues.append((account.id, account.name, offered))
        changes.added = [
            (account.id, run.start, run.durable, run.remaining, bytes(run.marks), data)
            for account, run, data in self.added
        ]
        for run, account in self.changed.items():
            if run.remaining:
                changes.marked.append((account.id, run.start, run.remaining, bytes(run.marks)))
            else:
                changes.finished.append((account.id, run.start))
        return changes


class Journal:
    def __init__(self, database: Database, limit: Callable[[], int | None]) -> None:
        self.limit = limit
        self._size = 0
        self._database = database
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="embedded")
        self._next = _Batch()
        self._writing: _Batch | None = None
        self._timer: IDelayedCall | None = None
        self._failing = False
        self._closed = False

    async def open(self) -> list[SavedQueue]:
        queues = await self._in_thread(self._database.open)
        self._size = sum(queue.size for queue in queues)
        return queues

    async def close(self) -> None:
        await self.flush()
        self._closed = True
        cancel(self._timer)
        await self._in_thread(self._database.close)
        self._thread.shutdown()

    def fits(self, size: int) -> bool:
        limit = self.limit()
        return limit is None or self._size + size <= limit

    def is_saved(self, run: Run) -> bool:
        """Whether the file has the run's latest marks."""
        return run not in self._next.changed and not (
            self._writing is not None and run in self._writing.changed
        )

    def add(self, account: Account, run: Run, data: bytes) -> None:
        """Follow this with `flush`, which tells whether it worked."""
        run.size = len(data)
        self._charge(account, run.size)
        self._next.added.append((account, run, data))
        self._next.sync |= run.durable

    def update(self, account: Account, run: Run) -> None:
        """Save a stored run's marks before long, or remove it if nothing of it remains."""
        self._next.changed[run] = account
        if not run.remaining:
            self._refund(account, run)
        self._write_within(_LINGER_SECONDS)

    def save(self, account: Account, sync: bool = False) -> None:
        self._next.accounts[account] = account.wanted
        self._next.sync |= sync
        self._write_within(_LINGER_SECONDS)

    def delete(self, account: Account, sync: bool) -> None:
        self._charge(account, -account.size)
        account.deleted = True
        self.save(account, sync)

    def flush(self) -> Deferred[ProxyError | None]:
        """Fires when all changes so far are written; with the reason, if they could not be."""
        batch = self._next or self._writing
        if batch is None or self._closed:
            return succeed(None)
        waiter: Deferred[ProxyError | None] = Deferred()
        batch.waiters.append(waiter)
        soon(self._write)
        return waiter

    def read(self, account: Account, gap: Gap, count: int) -> Deferred[list[Run]]:
        return self._in_thread(self._database.read, account.id, gap.start, gap.end, count)

    def _charge(self, account: Account, size: int) -> None:
        if not account.deleted:
            account.size += size
            self._size += size

    def _refund(self, account: Account, run: Run) -> None:
        self._charge(account, -run.size)
        run.size = 0

    def _write_within(self, seconds: float) -> None:
        if self._timer is None and not self._closed:
            self._timer = later(seconds, self._write)

    def _write(self) -> None:
        cancel(self._timer)
        self._timer = None
        if self._writing is None and self._next and not self._closed:
            batch = self._writing = self._next
            self._next = _Batch()
            writing = self._in_thread(self._database.write, batch.rows())
            writing.addErrback(_unexpected).addCallback(self._written, batch)

    def _written(self, outcome: Outcome, batch: _Batch) -> None:
        self._writing = None
        if outcome.error:
            if not self._failing:
                log.error("embedded backend: %s", outcome.error)
            for account, run, _ in batch.added:
                self._refund(account, run)
        if outcome.error or batch.added:
            self._failing = outcome.error is not None
        if not outcome.rest_saved:
            self._next.accounts = batch.accounts | self._next.accounts
            self._next.changed |= batch.changed
        # Even if it was not written: a full disk must not keep consumers from draining.
        for account, offered in batch.accounts.items():
            account.offered = min(offered, account.wanted)
        if self._next.waiters:
            self._write()
        elif self._next:
            self._write_within(_LINGER_SECONDS if outcome.rest_saved else _RETRY_SECONDS)
        for waiter in batch.waiters:
            waiter.callback(outcome.error)

    def _in_thread(self, function: Callable[..., T], *arguments: Any) -> Deferred[T]:
        result: Deferred[T] = Deferred()
        call_in_reactor = reactor().callFromThread

        def report(done: Future[T]) -> None:
            if error := done.exception():
                call_in_reactor(result.errback, error)
            else:
                call_in_reactor(result.callback, done.result())

        self._thread.submit(function, *arguments).add_done_callback(report)
        return result


def _unexpected(failure: Failure) -> Outcome:
    log.error("unexpected error\n%s", failure.getTraceback())
    return Outcome(ProxyError("cannot write to the disk; see the log"), rest_saved=False)
