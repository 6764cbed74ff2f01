"""What the core needs of the control store, which may be shared by several proxies."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

Json: TypeAlias = Any


class Change(NamedTuple):
    kind: str
    name: str
    value: Json
    """None removes the record."""


class Delayed(NamedTuple):
    id: str
    due: int
    """Epoch milliseconds."""
    data: bytes


class Store(Protocol):
    """Calls take effect in the order made, and are on disk when they return.

    A scope is a tenant's name, or "" for what belongs to no tenant. Any call may raise
    `Unavailable`. Names may hold any character.
    """

    proxy_id: str
    """New with each start of a process."""
    shared: bool
    """Whether other proxies may be using it too."""
    secret: bytes
    """Random, made with the store, and the same for every proxy that shares it."""

    async def load(self, scope: str) -> list[Change]:
        """Every record of the scope."""

    async def write(self, scope: str, changes: Sequence[Change]) -> None:
        """All or nothing. Returns once the watchers of every other live proxy have run."""

    def watch(self, scope: str, changed: Callable[[Change], None]) -> Callable[[], None]:
        """Hear of what other proxies write, missing nothing. Returns the call that stops it."""

    async def forget(self, scope: str) -> None:
        """Remove the scope's records and delayed messages."""

    async def ask(self, subject: str, question: Json) -> list[Json]:
        """The answers of every live proxy that answers on the subject, this one included.

        If an answerer raises a `ProxyError`, so does this.
        """

    def answer(self, subject: str, answerer: Callable[[Json], Awaitable[Json]] | None) -> None:
        """Set, or with None remove, this proxy's answerer on a subject."""

    async def acquire(self, lease: str) -> bool:
        """Take a lease unless another live proxy has it. It lasts until released, or we die."""

    async def release(self, lease: str) -> None: ...

    async def live_proxies(self) -> set[str]: ...

    def in_good_standing(self) -> bool:
        """False from just before the others may take this proxy for dead, until it has caught up.

        Cheap enough to call for every batch.
        """

    def watch_standing(self, changed: Callable[[bool], None]) -> Callable[[], None]:
        """Hear when that changes. Leases are lost with it. Returns the call that stops it."""

    async def put_delayed(
        self, scope: str, items: Sequence[Delayed], quota: int | None = None
    ) -> None:
        """Add, or replace by id. Raises `OverLimit`, and stores none, if adding them would bring
        the scope's delayed messages past `quota` bytes."""

    async def due_delayed(self, scope: str, now: int) -> tuple[list[Delayed], int | None]:
        """A bounded batch of what is due, by time and then by order of adding; and when the
        earliest item that is not in the batch is due."""

    async def remove_delayed(self, scope: str, ids: Sequence[str]) -> None: ...

    async def count_delayed(self, scope: str) -> int: ...


async def load_and_watch(
    store: Store, scope: str, changed: Callable[[Change], None]
) -> tuple[list[Change], Callable[[], None]]:
    """The scope's records up to now, which the caller applies at once, and the call that stops
    the watch. `changed` hears only of what comes after them."""
    early: list[Change] = []
    stop_collecting = store.watch(scope, early.append)
    try:
        records = await store.load(scope)
    finally:
        stop_collecting()
    return records + early, store.watch(scope, changed)
