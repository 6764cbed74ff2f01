"""The tables and statements that SQLite and PostgreSQL have in common."""

import json
import secrets
import time
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from itertools import accumulate

from proxy.core.errors import Invalid, OverLimit
from proxy.core.store import Change, Delayed, Json, Store
from proxy.store import received, usage
from proxy.store.database import Database, Sql

FORMAT = 2
DUE_COUNT = 1000
DUE_BYTES = 8 * 1024 * 1024

# Names are bytes because PostgreSQL's text cannot hold a NUL.
_TABLES = (
    """CREATE TABLE IF NOT EXISTS mqproxy_records (
        scope BYTEA, kind BYTEA, name BYTEA, value TEXT NOT NULL, PRIMARY KEY (scope, kind, name)
    )""",
    """CREATE TABLE IF NOT EXISTS mqproxy_delayed (
        scope BYTEA, id BYTEA, due BIGINT NOT NULL, added BIGINT NOT NULL, data BYTEA NOT NULL,
        PRIMARY KEY (scope, id)
    )""",
    "CREATE INDEX IF NOT EXISTS mqproxy_due ON mqproxy_delayed (scope, due, added)",
    *received.SCHEMA,
    usage.SCHEMA,
)
_DELAYED = "mqproxy_delayed"
_IDS_A_STATEMENT = 1000
_IN_DUE_ORDER = "FROM mqproxy_delayed WHERE scope = ? ORDER BY due, added LIMIT ?"

Row = tuple[bytes, bytes, bytes, str | None]
"""Scope, kind, name and JSON, or None to remove the record."""


def to_bytes(name: str) -> bytes:
    return name.encode(errors="surrogatepass")


def to_text(name: bytes) -> str:
    return name.decode(errors="surrogatepass")


def to_change(kind: bytes, name: bytes, value: str | None) -> Change:
    return Change(to_text(kind), to_text(name), None if value is None else json.loads(value))


class SqlStore(Store):
    """Records and delayed messages. A subclass adds what concerns other proxies."""

    def __init__(self, database: Database) -> None:
        self.proxy_id = secrets.token_hex(8)
        self.received = received.Received(database)
        self._database = database
        self._answerers: dict[str, Callable[[Json], Awaitable[Json]]] = {}
        self._added = 0

    async def open(self) -> None:
        self.secret = await self._database.run(_prepare)

    async def ping(self) -> None:
        """Raise unless the database answers. Changes nothing, and needs no `open`."""
        await self._database.run(lambda sql: None)

    @abstractmethod
    async def close(self) -> None: ...

    async def load(self, scope: str) -> list[Change]:
        def read(sql: Sql) -> list[Change]:
            query = (
                "SELECT kind, name, value FROM mqproxy_records WHERE scope = ? ORDER BY kind, name"
            )
            return [to_change(*row) for row in sql.execute(query, [to_bytes(scope)])]

        return await self._database.run(read)

    async def write(self, scope: str, changes: Sequence[Change]) -> None:
        latest = {(kind, name): value for kind, name, value in changes}
        rows = [
            (to_bytes(scope), to_bytes(kind), to_bytes(name), _to_json(value))
            for (kind, name), value in latest.items()
        ]
        await self._database.run(lambda sql: self._put_rows(sql, rows))

    def _put_rows(self, sql: Sql, rows: list[Row]) -> None:
        sql.executemany(
            "DELETE FROM mqproxy_records WHERE scope = ? AND kind = ? AND name = ?",
            [row[:3] for row in rows if row[3] is None],
        )
        sql.executemany(
            """INSERT INTO mqproxy_records VALUES (?, ?, ?, ?)
            ON CONFLICT (scope, kind, name) DO UPDATE SET value = excluded.value""",
            [row for row in rows if row[3] is not None],
        )

    async def forget(self, scope: str) -> None:
        def remove(sql: Sql) -> None:
            for table in ("mqproxy_records", _DELAYED, usage.TABLE, *received.TABLES):
                sql.execute(f"DELETE FROM {table} WHERE scope = ?", [to_bytes(scope)])

        await self._database.run(remove)

    def answer(self, subject: str, answerer: Callable[[Json], Awaitable[Json]] | None) -> None:
        if answerer is None:
            self._answerers.pop(subject, None)
        else:
            self._answerers[subject] = answerer

    async def ask_self(self, subject: str, question: Json) -> list[Json]:
        """This proxy's part of `ask`, which needs no database."""
        answerer = self._answerers.get(subject)
        return [await answerer(question)] if answerer else []

    async def put_delayed(
        self, scope: str, items: Sequence[Delayed], quota: int | None = None
    ) -> None:
        # Counting on from the clock keeps the order across restarts, and roughly across proxies.
        first = max(self._added, time.time_ns())
        self._added = first + len(items)
        key = to_bytes(scope)
        rows = {
            id: (key, to_bytes(id), due, n, data) for n, (id, due, data) in enumerate(items, first)
        }
        size = usage.size_of([row[-1] for row in rows.values()])

        def put(sql: Sql) -> bool:
            if quota is not None and usage.used(sql, key, _DELAYED) + size > quota:
                return False
            _remove_delayed(sql, key, list(rows))
            sql.executemany("INSERT INTO mqproxy_delayed VALUES (?, ?, ?, ?, ?)", rows.values())
            usage.charge(sql, key, _DELAYED, size)
            return True

        if rows and not await self._database.run(put):
            raise OverLimit(
                f"the disk quota of {quota} bytes has no room for more delayed messages"
            )

    async def due_delayed(self, scope: str, now: int) -> tuple[list[Delayed], int | None]:
        def read(sql: Sql) -> tuple[list[Delayed], int | None]:
            key = to_bytes(scope)
            query = f"SELECT due, length(data) {_IN_DUE_ORDER}"
            heads = sql.execute(query, [key, DUE_COUNT + 1]).fetchall()
            sizes = [size for due, size in heads[:DUE_COUNT] if due <= now]
            count = sum(before < DUE_BYTES for before in accumulate([0, *sizes][:-1]))
            rows = sql.execute(f"SELECT id, due, data {_IN_DUE_ORDER}", [key, count])
            batch = [Delayed(to_text(id), due, data) for id, due, data in rows]
            return batch, heads[count][0] if count < len(heads) else None

        return await self._database.run(read)

    async def remove_delayed(self, scope: str, ids: Sequence[str]) -> None:
        await self._database.run(lambda sql: _remove_delayed(sql, to_bytes(scope), ids))

    async def count_delayed(self, scope: str) -> int:
        query = "SELECT count(*) FROM mqproxy_delayed WHERE scope = ?"
        return await self._database.run(
            lambda sql: int(sql.execute(query, [to_bytes(scope)]).fetchone()[0])
        )


def _remove_delayed(sql: Sql, scope: bytes, ids: Sequence[str]) -> None:
    for start in range(0, len(ids), _IDS_A_STATEMENT):
        some = list(map(to_bytes, ids[start : start + _IDS_A_STATEMENT]))
        condition = f"scope = ? AND id IN ({', '.join('?' * len(some))})"
        usage.delete(sql, _DELAYED, condition, [scope, *some])


def _to_json(value: Json) -> str | None:
    return None if value is None else json.dumps(value)


def _prepare(sql: Sql) -> bytes:
    """Make what is missing, and return the store's secret."""
    sql.execute("CREATE TABLE IF NOT EXISTS mqproxy_store (format INTEGER, secret BYTEA)")
    if row := sql.execute("SELECT format, secret FROM mqproxy_store").fetchone():
        if row[0] != FORMAT:
            raise Invalid(
                f"the control store has format {row[0]}, and this mqproxy reads format {FORMAT};"
                " run the version that wrote it"
            )
        return bytes(row[1])
    secret = secrets.token_bytes(32)
    sql.execute("INSERT INTO mqproxy_store VALUES (?, ?)", [FORMAT, secret])
    for statement in _TABLES:
        sql.execute(statement)
    return secret
