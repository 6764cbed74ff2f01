"""The control store of a single proxy: one private SQLite file."""

import sqlite3
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from proxy.core.errors import Locked
from proxy.core.store import Change, Json
from proxy.store.database import Database, Sql
from proxy.store.sql import SqlStore

T = TypeVar("T")


class _File(Database):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path

    def connect(self) -> Sql:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not self._path.exists():
            self._path.touch(mode=0o600)
        connection = sqlite3.connect(self._path, timeout=1, isolation_level=None)
        try:
            connection.executescript(
                """PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL;
                PRAGMA synchronous = FULL; PRAGMA secure_delete = ON;
                PRAGMA journal_size_limit = 16777216;"""
            )
        except sqlite3.Error as error:
            connection.close()
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise Locked(
                    f"another mqproxy is using {self._path.parent}; give each its own data_dir"
                ) from None
            raise
        return connection

    def transact(self, connection: Sql, work: Callable[[], T]) -> T:
        connection.execute("BEGIN IMMEDIATE")
        result = work()
        connection.execute("COMMIT")
        return result

    def explain(self, error: Exception) -> str:
        return f"{self._path}: {error}"


class SqliteStore(SqlStore):
    """With no other proxy, there is nobody to hear from and every lease is free."""

    shared = False

    def __init__(self, path: Path) -> None:
        super().__init__(_File(path))

    async def close(self) -> None:
        await self._database.close()

    def watch(self, scope: str, changed: Callable[[Change], None]) -> Callable[[], None]:
        return lambda: None

    async def ask(self, subject: str, question: Json) -> list[Json]:
        return await self.ask_self(subject, question)

    async def acquire(self, lease: str) -> bool:
        return True

    async def release(self, lease: str) -> None:
        return

    async def live_proxies(self) -> set[str]:
        return {self.proxy_id}

    def in_good_standing(self) -> bool:
        return True

    def watch_standing(self, changed: Callable[[bool], None]) -> Callable[[], None]:
        return lambda: None
