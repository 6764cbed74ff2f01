"""Taking turns: within one process by name, and among proxies by lease."""

from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from twisted.internet.defer import Deferred

from proxy.core.clock import sleep, soon, spawn, within
from proxy.core.errors import Unavailable
from proxy.core.store import Store

_RETRY_SECONDS = 0.5
_TURN_RETRY_SECONDS = 0.02


class Locks:
    """A first-come, first-served lock for every name."""

    def __init__(self) -> None:
        self._lines: dict[str, deque[Deferred[None]]] = {}

    @asynccontextmanager
    async def hold(self, name: str) -> AsyncIterator[None]:
        await self.acquire(name)
        try:
            yield
        finally:
            self.release(name)

    async def acquire(self, name: str) -> None:
        if name in self._lines:
            turn: Deferred[None] = Deferred()
            self._lines[name].append(turn)
            await turn
        else:
            self._lines[name] = deque()

    def release(self, name: str) -> None:
        if self._lines[name]:
            # Not at once: a long line would be served on one ever deeper stack.
            soon(lambda: self._pass_on(name))
        else:
            del self._lines[name]

    def _pass_on(self, name: str) -> None:
        line = self._lines[name]
        while line:
            if not (turn := line.popleft()).called:
                turn.callback(None)
                return
        del self._lines[name]


@asynccontextmanager
async def leased(store: Store, name: str, seconds: float, rival: str) -> AsyncIterator[None]:
    """Hold a lease for a while. It keeps other proxies out, but not other tasks of this one."""

    async def acquire() -> None:
        while not await store.acquire(name):
            await sleep(_TURN_RETRY_SECONDS)

    try:
        await within(seconds, acquire(), rival)
        yield
    finally:
        await store.release(name)  # even after a time-out, which may have crossed the grant


class Lock:
    """Use it instead of Twisted's `DeferredLock`, which hangs with some hundreds waiting."""

    def __init__(self) -> None:
        self._locks = Locks()

    async def __aenter__(self) -> None:
        await self._locks.acquire("")

    async def __aexit__(self, *_: object) -> None:
        self._locks.release("")


class Lease:
    """Keeps trying for a lease that one proxy at a time may hold, until dropped."""

    def __init__(self, store: Store, name: str, changed: Callable[[], None]) -> None:
        self.held = False
        self._store = store
        self._name = name
        self._changed = changed
        self._stop_watching = store.watch_standing(self._standing_changed)
        self._trying = spawn(self._acquire())

    async def drop(self) -> None:
        self.held = False
        self._stop_watching()
        self._trying.cancel()
        with suppress(Unavailable):
            await self._store.release(self._name)

    async def _acquire(self) -> None:
        while not self.held:
            with suppress(Unavailable):
                self.held = await self._store.acquire(self._name)
            if not self.held:
                await sleep(_RETRY_SECONDS)
        soon(self._changed)

    def _standing_changed(self, good: bool) -> None:
        if not good and self.held:
            self.held = False
            soon(self._changed)
            self._trying = spawn(self._acquire())
