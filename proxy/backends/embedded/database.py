"""The SQLite file. Everything here blocks, and runs on the journal's thread.

Each call into SQLite gives up the interpreter lock, and a busy reactor is slow to hand it back.
So a transaction is a few statements of many rows each.
"""

import shutil
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from proxy.backends.embedded.runs import Run, count_attempt
from proxy.core.errors import Invalid, Locked, OverLimit, ProxyError
from proxy.core.packing import unpack_messages

FORMAT = 1
_PAGE_BYTES = 16 * 1024
_LOG_BYTES = 8 * 1024 * 1024
_READ_BYTES = 4 * 1024 * 1024
_ROWS_PER_STATEMENT = 128

_SETTINGS = f"""
PRAGMA page_size = {_PAGE_BYTES};
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA fullfsync = ON;
PRAGMA secure_delete = OFF;
PRAGMA wal_autocheckpoint = {_LOG_BYTES // _PAGE_BYTES};
PRAGMA journal_size_limit = {2 * _LOG_BYTES};
"""
_SCHEMA = f"""
BEGIN;
CREATE TABLE queues (id INTEGER PRIMARY KEY, name TEXT NOT NULL, offered INTEGER NOT NULL);
CREATE TABLE runs (
    queue INTEGER NOT NULL,
    start INTEGER NOT NULL,
    durable INTEGER NOT NULL,
    remaining INTEGER NOT NULL,
    marks BLOB NOT NULL,
    messages BLOB NOT NULL,
    UNIQUE (queue, start)
);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_INSERT_RUNS = "INSERT OR REPLACE INTO runs VALUES {}"
_SAVE_QUEUES = "INSERT OR REPLACE INTO queues VALUES {}"
_MARK_RUNS = """
UPDATE runs SET remaining = new.column3, marks = new.column4
FROM (VALUES {}) AS new WHERE queue = new.column1 AND start = new.column2
"""
_DELETE_RUNS = """
DELETE FROM runs WHERE rowid IN (
    SELECT runs.rowid FROM (VALUES {}) AS old
    CROSS JOIN runs ON queue = old.column1 AND start = old.column2
)
"""
_SUMMARY = """
SELECT id, name, coalesce(max(start + length(marks)), 0), coalesce(sum(remaining), 0),
    coalesce(sum(length(messages)), 0)
FROM queues LEFT JOIN runs ON queue = id GROUP BY id
"""


class SavedQueue(NamedTuple):
    id: int
    name: str
    end: int
    messages: int
    size: int


@dataclass
class Changes:
    """One transaction, as rows."""

    sync: bool = False
    queues: list[tuple[int, str, int]] = field(default_factory=list)
    added: list[tuple[int, int, bool, int, bytes, bytes]] = field(default_factory=list)
    marked: list[tuple[int, int, int, bytes]] = field(default_factory=list)
    finished: list[tuple[int, int]] = field(default_factory=list)
    deleted_queues: list[tuple[int]] = field(default_factory=list)


class Outcome(NamedTuple):
    error: ProxyError | None
    """Why the added runs were not stored."""
    rest_saved: bool


class Database:
    _connection: sqlite3.Connection

    def __init__(self, path: Path, min_free_bytes: int) -> None:
        self._path = path
        self._min_free_bytes = min_free_bytes
        self._syncing = True
        self._open = False

    def open(self) -> list[SavedQueue]:
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._connection = sqlite3.connect(self._path, timeout=0, isolation_level=None)
            self._open = True
            self._prepare()
            self._recover()
            return [SavedQueue(*row) for row in self._connection.execute(_SUMMARY)]
        except (OSError, sqlite3.Error) as problem:
            if getattr(problem, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                raise Locked(f"{self._path} is in use by another process") from None
            raise Invalid(f"cannot open {self._path}: {problem}") from None

    def close(self) -> None:
        if self._open:
            self._connection.close()

    def write(self, changes: Changes) -> Outcome:
        """When new messages find no room the rest is still saved, for that is what frees some."""
        error = self._commit(changes)
        if error is None or not changes.added:
            return Outcome(error, rest_saved=error is None)
        changes.added = []
        return Outcome(error, rest_saved=self._commit(changes) is None)

    def read(self, queue: int, start: int, end: int, count: int) -> list[Run]:
        """The first runs in a range: at least one, and enough for `count` small messages."""
        query = """
            SELECT start, durable, marks, messages FROM runs
            WHERE queue = ? AND start >= ? AND start < ? ORDER BY start
        """
        runs, size = [], 0
        try:
            with closing(self._connection.execute(query, (queue, start, end))) as rows:
                for first, durable, marks, data in rows:
                    run = Run.restored(
                        first, unpack_messages(data), bool(durable), marks, len(data)
                    )
                    runs.append(run)
                    count -= run.remaining
                    size += run.size
                    if count <= 0 or size >= _READ_BYTES:
                        break
        except (sqlite3.Error, ValueError, TypeError) as problem:
            raise ProxyError(f"cannot read stored messages: {problem}") from None
        if not runs:
            raise ProxyError("cannot read stored messages: they are missing from the file")
        return runs

    def _prepare(self) -> None:
        # The lock is kept until the file is closed, which shuts out any other process.
        self._connection.execute("PRAGMA locking_mode = EXCLUSIVE")
        (found,) = self._connection.execute("PRAGMA user_version").fetchone()
        if found > FORMAT:
            raise Invalid(
                f"{self._path} has format {found}, and this release reads up to {FORMAT}; "
                "upgrade mqproxy"
            )
        self._connection.executescript(_SETTINGS if found else _SETTINGS + _SCHEMA)

    def _recover(self) -> None:
        """Drop transient messages, and count an attempt for those that a crash left on offer."""
        execute = self._connection.execute
        self._connection.create_function("count_attempt", 2, count_attempt)
        with self._connection:
            execute("BEGIN EXCLUSIVE")
            execute("DELETE FROM runs WHERE NOT durable")
            execute("""
                UPDATE runs SET marks = count_attempt(marks, offered - start)
                FROM queues WHERE offered AND queue = id AND start < offered
            """)
            execute("UPDATE queues SET offered = 0 WHERE offered")

    def _commit(self, changes: Changes) -> ProxyError | None:
        full = OverLimit("the disk is full; the message was not stored")
        try:
            if changes.added and not self._has_room(sum(len(row[-1]) for row in changes.added)):
                return full
            if changes.sync != self._syncing:
                level = "FULL" if changes.sync else "NORMAL"
                self._connection.execute(f"PRAGMA synchronous = {level}")
                self._syncing = changes.sync
            with self._connection:
                self._connection.execute("BEGIN")
                self._apply(_SAVE_QUEUES, changes.queues)
                self._apply(_INSERT_RUNS, changes.added)
                self._apply(_MARK_RUNS, changes.marked)
                self._apply(_DELETE_RUNS, changes.finished)
                self._apply("DELETE FROM runs WHERE queue IN (VALUES {})", changes.deleted_queues)
                self._apply("DELETE FROM queues WHERE id IN (VALUES {})", changes.deleted_queues)
        except (OSError, sqlite3.Error) as problem:
            if getattr(problem, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
                return full
            cause = problem.strerror if isinstance(problem, OSError) else problem
            return OverLimit(f"cannot write to the disk, which may be full: {cause}")
        return None

    def _has_room(self, size: int) -> bool:
        # New data lies in the log first and then in the file, which may have free pages for it.
        spare = shutil.disk_usage(self._path).free - self._min_free_bytes
        if spare >= 2 * size:
            return True
        (free_pages,) = self._connection.execute("PRAGMA freelist_count").fetchone()
        return bool(free_pages * _PAGE_BYTES >= 2 * size)

    def _apply(self, statement: str, rows: Sequence[tuple[Any, ...]]) -> None:
        for first in range(0, len(rows), _ROWS_PER_STATEMENT):
            some = rows[first : first + _ROWS_PER_STATEMENT]
            slots = ",".join([f"({','.join('?' * len(some[0]))})"] * len(some))
            self._connection.execute(statement.format(slots), list(chain.from_iterable(some)))
