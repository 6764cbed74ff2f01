"""Time and turns: the one place where the core touches the reactor."""

import logging
import os
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from functools import cache
from typing import Any, TypeVar

from twisted.internet import defer, task
from twisted.internet.defer import CancelledError, Deferred
from twisted.internet.interfaces import IDelayedCall
from twisted.python.failure import Failure

from proxy.core.errors import ProxyError, Unavailable

T = TypeVar("T")
log = logging.getLogger(__name__)

_MAX_ROUNDS = 8
_AWAKE_SECONDS = 0.00015
"""Waking from a sleep costs more than a message does. So while work comes at least this often, the
reactor keeps polling for this long after each turn, giving way to any other process."""


@cache
def reactor() -> Any:
    """Imported late, because importing installs one and twistd wants to choose."""
    from twisted.internet import reactor

    return reactor


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def later(seconds: float, callback: Callable[..., object], *args: object) -> IDelayedCall:
    call: IDelayedCall = reactor().callLater(seconds, callback, *args)
    return call


def cancel(call: IDelayedCall | None) -> None:
    if call is not None and call.active():
        call.cancel()


def sleep(seconds: float) -> Deferred[None]:
    return task.deferLater(reactor(), seconds)


class _Turns:
    """Work that waits until the sockets that are ready have been read.

    It follows the reactor's own look at the sockets. A timer for each turn would cost as much as
    carrying two messages.
    """

    def __init__(self) -> None:
        self._due: dict[Callable[[], object], None] = {}
        self._poll: Callable[[float | None], None] | None = None
        self._worked_at = self._awake_until = 0.0

    def soon(self, callback: Callable[[], object]) -> None:
        """Call once, however often asked. This is what turns many small events into one batch."""
        self._due[callback] = None
        if self._poll is None:
            self._poll, reactor().doIteration = reactor().doIteration, self._turn

    def _turn(self, timeout: float | None) -> None:
        assert self._poll is not None
        awake = time.monotonic() < self._awake_until
        self._poll(0 if self._due or awake else timeout)
        if self._due:
            brisk = time.monotonic() - self._worked_at < _AWAKE_SECONDS
            self._work()
            self._worked_at = time.monotonic()
            self._awake_until = self._worked_at + _AWAKE_SECONDS if brisk else 0
        elif awake:
            os.sched_yield()

    def _work(self) -> None:
        due = self._due
        # Work that keeps making work must still let the sockets have their turn.
        for _ in range(_MAX_ROUNDS):
            for callback in list(due):
                del due[callback]
                try:
                    callback()
                except Exception:
                    log.exception("unexpected error")
            if not due:
                break


soon = _Turns().soon


def spawn(work: Coroutine[Any, Any, object]) -> Deferred[Any]:
    """Run in the background, logging a failure. Cancel the result to stop it."""
    # Most work never has to wait, and takes less time than Twisted does to set up for that.
    try:
        work.send(None)
    except StopIteration:
        return defer.succeed(None)
    except Exception:
        return defer.fail().addErrback(_log_failure)
    # A Deferred that is resumed before it has a result just yields itself again.
    return Deferred.fromCoroutine(work).addErrback(_log_failure)


def _log_failure(failure: Failure) -> None:
    if not failure.check(CancelledError):
        log.error("unexpected error\n%s", failure.getTraceback())


def as_refusal(error: Exception) -> ProxyError:
    """For an `except Exception` that must answer or go on, even after a fault of our own."""
    if isinstance(error, CancelledError):
        raise error
    if isinstance(error, ProxyError):
        return error
    log.error("unexpected error", exc_info=error)
    return ProxyError("internal error")


async def persevere(work: Callable[[], Awaitable[None]]) -> None:
    """Start the work again after any failure, until it ends well or is cancelled."""
    while True:
        try:
            return await work()
        except Exception as error:
            refusal = as_refusal(error)
            if refusal is error and not isinstance(error, Unavailable):
                log.warning("background work failed", extra={"reason": str(error)})
        await sleep(1)


def deferred(work: Awaitable[T]) -> Deferred[T]:
    return defer.ensureDeferred(work)  # type: ignore[arg-type]


async def gather(work: Iterable[Awaitable[T]]) -> list[T]:
    """Run side by side. The first error is raised as itself."""
    work = list(work)
    if len(work) < 2:
        return [await each for each in work]
    try:
        return await defer.gatherResults([deferred(each) for each in work], consumeErrors=True)
    except defer.FirstError as error:
        error.subFailure.raiseException()


async def within(seconds: float, work: Awaitable[T], what: str) -> T:
    """Cancel the work and raise `Unavailable` if it takes too long."""
    try:
        return await deferred(work).addTimeout(seconds, reactor())
    except defer.TimeoutError:
        raise Unavailable(f"{what}: no answer within {seconds:g} s") from None


def shielded(work: Awaitable[T]) -> Deferred[T]:
    """Cancelling the result leaves the work to run on."""
    result: Deferred[T] = Deferred()
    deferred(work).addBoth(lambda outcome: None if result.called else result.callback(outcome))
    return result


class Signal:
    """Lets any number of coroutines wait for the next time that something happens."""

    __slots__ = ("_waiting",)

    def __init__(self) -> None:
        self._waiting: dict[Deferred[None], None] = {}

    def wait(self) -> Deferred[None]:
        waiter: Deferred[None] = Deferred(lambda waiter: self._waiting.pop(waiter, None))
        self._waiting[waiter] = None
        return waiter

    def fire(self) -> None:
        if self._waiting:
            waiting, self._waiting = self._waiting, {}
            for waiter in waiting:
                if not waiter.called:
                    waiter.callback(None)
