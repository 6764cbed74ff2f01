"""One database connection on a thread of its own, where waiting jobs share a commit."""

import hashlib
import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

from twisted.internet.defer import Deferred

from proxy.core.clock import reactor
from proxy.core.errors import ProxyError, Unavailable

T = TypeVar("T")


def short_key(name: str) -> bytes:
    """For a name of any length. PostgreSQL would fail a whole commit over one it cannot index."""
    return hashlib.sha256(name.encode(errors="surrogatepass")).digest()


class Sql(Protocol):
    """A connection that takes `?` for a parameter."""

    def execute(self, statement: str, parameters: Sequence[Any] = ..., /) -> Any: ...

    def executemany(self, statement: str, rows: Iterable[Sequence[Any]], /) -> Any: ...

    def close(self) -> None: ...


_Job: TypeAlias = tuple[Callable[[Sql], Any], Deferred[Any]]


class Database(ABC):
    """Runs jobs in the order given. After a failure it connects afresh."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="control-store", daemon=True)
        self._connection: Sql | None = None
        self._closed: Deferred[None] | None = None

    @abstractmethod
    def connect(self) -> Sql: ...

    @abstractmethod
    def transact(self, connection: Sql, work: Callable[[], T]) -> T: ...

    @abstractmethod
    def explain(self, error: Exception) -> str:
        """The error for an operator, without secrets."""

    def run(self, job: Callable[[Sql], T]) -> Deferred[T]:
        if self._closed is not None:
            raise Unavailable("the control store is closed")
        if not self._thread.is_alive():
            self._thread.start()
        done: Deferred[T] = Deferred()
        self._jobs.put((job, done))
        return done

    async def close(self) -> None:
        """Finish the waiting jobs first."""
        if self._closed is None:
            self._closed = Deferred()
            if self._thread.is_alive():
                self._jobs.put(None)
                await self._closed

    def _serve(self) -> None:
        while self._serve_batch():
            pass
        self._disconnect()
        assert self._closed is not None
        reactor().callFromThread(self._closed.callback, None)

    def _serve_batch(self) -> bool:
        taken = [self._jobs.get()]
        taken += [self._jobs.get() for _ in range(self._jobs.qsize())]
        if jobs := [job for job in taken if job is not None]:
            reactor().callFromThread(_report, jobs, self._commit(jobs))
        return taken[-1] is not None

    def _commit(self, jobs: list[_Job]) -> list[Any]:
        try:
            sql = self._connection = self._connection or self.connect()
            return self.transact(sql, lambda: [work(sql) for work, _ in jobs])
        except ProxyError as error:
            failure = error
        except Exception as error:
            failure = Unavailable(f"the control store failed: {self.explain(error)}")
        self._disconnect()
        return [failure] * len(jobs)

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None


def _report(jobs: list[_Job], outcomes: list[Any]) -> None:
    for (_, done), outcome in zip(jobs, outcomes, strict=True):
        if isinstance(outcome, ProxyError):
            done.errback(outcome)
        else:
            done.callback(outcome)
