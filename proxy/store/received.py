"""What HTTP receivers have been given: a log to resume from, and messages kept for re-reading.

A receiver's events are numbered from 1. The log holds them a batch to a row, one to a line.
"""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import NamedTuple

from proxy.core.errors import OverLimit
from proxy.store import usage
from proxy.store.database import Database, Sql, short_key

PAGE_BYTES = 4 * 1024 * 1024
_PAGE_ROWS = 1000
_ROWS_A_STATEMENT = 1000
_OLDEST_ROWS = 100
_EVENTS, _KEPT = "mqproxy_events", "mqproxy_kept"
_WAS_SENT = "newest <= (SELECT sent FROM mqproxy_streams WHERE receiver = mqproxy_events.receiver)"

TABLES = {
    # `written` counts the bytes ever logged; `sent` is the last event that a socket has taken.
    "mqproxy_streams": """receiver TEXT PRIMARY KEY, scope BYTEA NOT NULL, holder TEXT NOT NULL,
        newest BIGINT NOT NULL, sent BIGINT NOT NULL, written BIGINT NOT NULL""",
    _EVENTS: """receiver TEXT, newest BIGINT, scope BYTEA NOT NULL,
        written BIGINT NOT NULL, received BIGINT NOT NULL, expires BIGINT NOT NULL,
        data BYTEA NOT NULL, PRIMARY KEY (receiver, newest)""",
    _KEPT: """receiver TEXT, number BIGINT, scope BYTEA NOT NULL, id BYTEA NOT NULL,
        received BIGINT NOT NULL, expires BIGINT NOT NULL, data BYTEA NOT NULL,
        PRIMARY KEY (receiver, number)""",
}
SCHEMA = (
    *(f"CREATE TABLE IF NOT EXISTS {name} ({columns})" for name, columns in TABLES.items()),
    "CREATE INDEX IF NOT EXISTS mqproxy_events_written ON mqproxy_events (receiver, written)",
    "CREATE INDEX IF NOT EXISTS mqproxy_events_expiry ON mqproxy_events (expires)",
    "CREATE INDEX IF NOT EXISTS mqproxy_events_age ON mqproxy_events (scope, received, newest)",
    "CREATE INDEX IF NOT EXISTS mqproxy_kept_id ON mqproxy_kept (receiver, id)",
    "CREATE INDEX IF NOT EXISTS mqproxy_kept_expiry ON mqproxy_kept (expires)",
    "CREATE INDEX IF NOT EXISTS mqproxy_kept_age ON mqproxy_kept (scope, received, number)",
)


class Retention(NamedTuple):
    log_bytes: int
    log_ms: int
    kept_count: int
    kept_ms: int
    quota: int | None
    """Bytes for all of the tenant's receivers together."""


class Events(NamedTuple):
    """Consecutive ones. One that has been deleted is empty."""

    first: int
    lines: Sequence[bytes]


class Received:
    """Only the stream that claimed a receiver's log last may write to it."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def claim(self, scope: str, receiver: str, holder: str) -> tuple[int, int]:
        """The numbers of the newest event, and of the last that was sent."""
        statement = """INSERT INTO mqproxy_streams VALUES (?, ?, ?, 0, 0, 0)
            ON CONFLICT (receiver) DO UPDATE SET holder = excluded.holder RETURNING newest, sent"""
        [(newest, sent)] = await self._database.run(
            lambda sql: sql.execute(statement, [receiver, scope.encode(), holder]).fetchall()
        )
        return newest, sent

    async def newest(self, receiver: str) -> int:
        query = "SELECT coalesce(max(newest), 0) FROM mqproxy_streams WHERE receiver = ?"
        return await self._database.run(
            lambda sql: int(sql.execute(query, [receiver]).fetchone()[0])
        )

    async def mark_sent(self, receiver: str, holder: str, sent: int) -> None:
        statement = "UPDATE mqproxy_streams SET sent = ? WHERE receiver = ? AND holder = ?"
        await self._database.run(
            lambda sql: sql.execute(statement, [sent, receiver, holder]).close()
        )

    async def append(
        self,
        receiver: str,
        holder: str,
        ids: Sequence[str],
        lines: Sequence[bytes],
        now: int,
        retention: Retention,
    ) -> bool:
        """All earlier events count as sent. False if another stream has the log now."""
        data = b"\n".join(lines)
        log_size = usage.size_of([data])
        kept_size = usage.size_of(lines) if retention.kept_ms else 0

        def write(sql: Sql) -> bool | None:
            catch_up = """UPDATE mqproxy_streams SET sent = newest
                WHERE receiver = ? AND holder = ? RETURNING scope, newest, written"""
            if not (rows := sql.execute(catch_up, [receiver, holder]).fetchall()):
                return False
            [(scope, sent, written)] = rows
            if (cut := written - retention.log_bytes) > 0:
                usage.delete(sql, _EVENTS, "receiver = ? AND written <= ?", [receiver, cut])
            quota = retention.quota
            if quota is not None and _make_room(sql, scope, quota - log_size - kept_size) > quota:
                return None
            newest, written = sent + len(lines), written + len(data)
            advance = "UPDATE mqproxy_streams SET newest = ?, written = ? WHERE receiver = ?"
            sql.execute(advance, [newest, written, receiver])
            row = [receiver, newest, scope, written, now, now + retention.log_ms, data]
            sql.execute("INSERT INTO mqproxy_events VALUES (?, ?, ?, ?, ?, ?, ?)", row)
            usage.charge(sql, scope, _EVENTS, log_size)
            if retention.kept_ms:
                expires = now + retention.kept_ms
                numbered = enumerate(zip(map(short_key, ids), lines, strict=True), sent + 1)
                _keep(
                    sql,
                    [(receiver, n, scope, i, now, expires, d) for n, (i, d) in numbered],
                )
                usage.charge(sql, scope, _KEPT, kept_size)
                cut = newest - retention.kept_count
                usage.delete(sql, _KEPT, "receiver = ? AND number <= ?", [receiver, cut])
            return True

        if (appended := await self._database.run(write)) is None:
            raise OverLimit(
                f"the disk quota of {retention.quota} bytes is used up by events that other"
                " receivers have yet to read"
            )
        return appended

    async def events_after(self, receiver: str, number: int) -> Events | None:
        """Some of the next events. They start later than asked if the log has lost some."""

        def read(sql: Sql) -> Events | None:
            rest = "FROM mqproxy_events WHERE receiver = ? AND newest > ? ORDER BY newest LIMIT ?"
            rows = _page(sql, "newest", rest, [receiver, number], _PAGE_ROWS)
            if not rows:
                return None
            first = rows[0][0] - rows[0][1].count(b"\n")
            lines: list[bytes] = []
            for newest, data in rows:
                batch = data.split(b"\n")
                if newest - len(batch) + 1 != first + len(lines):
                    break  # it expired before an earlier one
                lines += batch
            seen = max(number + 1 - first, 0)
            return Events(first + seen, lines[seen:])

        return await self._database.run(read)

    async def kept(
        self, receiver: str, after: int, limit: int, now: int
    ) -> list[tuple[int, bytes]]:
        rest = """FROM mqproxy_kept WHERE receiver = ? AND number > ? AND expires > ?
            ORDER BY number LIMIT ?"""
        return await self._database.run(
            lambda sql: _page(sql, "number", rest, [receiver, after, now], limit)
        )

    async def find(self, receiver: str, id: str, now: int) -> bytes | None:
        query = "SELECT data FROM mqproxy_kept WHERE receiver = ? AND id = ? AND expires > ?"
        rows = await self._database.run(
            lambda sql: sql.execute(query, [receiver, short_key(id), now]).fetchall()
        )
        return bytes(rows[0][0]) if rows else None

    async def delete(self, receiver: str, id: str, now: int) -> bool:
        """From the log too."""

        def remove(sql: Sql) -> bool:
            condition = "receiver = ? AND id = ? AND expires > ?"
            values = [receiver, short_key(id), now]
            query = f"SELECT number FROM mqproxy_kept WHERE {condition}"
            numbers = sql.execute(query, values).fetchall()
            usage.delete(sql, _KEPT, condition, values)
            for (number,) in numbers:
                _blank(sql, receiver, number)
            return bool(numbers)

        return await self._database.run(remove)

    async def keep_for(self, receiver: str, kept_ms: int, now: int) -> None:
        """Change how long the messages that are still kept will be."""
        statement = """UPDATE mqproxy_kept SET expires = received + ?
            WHERE receiver = ? AND expires > ?"""
        await self._database.run(
            lambda sql: sql.execute(statement, [kept_ms, receiver, now]).close()
        )

    async def forget(self, receiver: str) -> None:
        def remove(sql: Sql) -> None:
            for table in (_EVENTS, _KEPT):
                usage.delete(sql, table, "receiver = ?", [receiver])
            sql.execute("DELETE FROM mqproxy_streams WHERE receiver = ?", [receiver])

        await self._database.run(remove)

    async def sweep(self, now: int) -> None:
        """Delete what has expired. An event that was never sent waits for its receiver."""

        def remove(sql: Sql) -> None:
            usage.delete(sql, _KEPT, "expires <= ?", [now])
            usage.delete(sql, _EVENTS, f"expires <= ? AND {_WAS_SENT}", [now])

        await self._database.run(remove)


def _make_room(sql: Sql, scope: bytes, goal: int) -> int:
    """Delete the oldest until the tenant uses no more than `goal`. Returns what it then uses."""
    used = usage.used(sql, scope, _EVENTS, _KEPT)
    keys = {_EVENTS: ("newest", _WAS_SENT), _KEPT: ("number", "TRUE")}
    while used > goal:
        oldest = []
        for table, (key, may_go) in keys.items():
            query = f"""SELECT received, {key}, receiver, {usage.SIZE} FROM {table}
                WHERE scope = ? AND {may_go} ORDER BY received, {key} LIMIT {_OLDEST_ROWS}"""
            oldest += [(*row, table) for row in sql.execute(query, [scope])]
        if not oldest:
            break
        doomed: dict[tuple[str, str], list[int]] = {}
        for _, number, receiver, size, table in sorted(oldest)[:_OLDEST_ROWS]:
            if used > goal:
                used -= size
                doomed.setdefault((table, receiver), []).append(number)
        for (table, receiver), numbers in doomed.items():
            condition = f"receiver = ? AND {keys[table][0]} IN ({', '.join('?' * len(numbers))})"
            usage.delete(sql, table, condition, [receiver, *numbers])
    return used


def _keep(sql: Sql, rows: Sequence[tuple[object, ...]]) -> None:
    # Not `executemany`: each statement has to win the interpreter back from the reactor.
    for start in range(0, len(rows), _ROWS_A_STATEMENT):
        some = rows[start : start + _ROWS_A_STATEMENT]
        values = ", ".join(["(?, ?, ?, ?, ?, ?, ?)"] * len(some))
        sql.execute(f"INSERT INTO mqproxy_kept VALUES {values}", list(chain.from_iterable(some)))


def _page(
    sql: Sql, key: str, rest: str, parameters: list[object], limit: int
) -> list[tuple[int, bytes]]:
    """Rows up to the limit, and no more once they have reached the size of a page."""
    sizes = [size for (size,) in sql.execute(f"SELECT length(data) {rest}", [*parameters, limit])]
    count = sum(before < PAGE_BYTES for before in accumulate([0, *sizes][:-1]))
    return list(sql.execute(f"SELECT {key}, data {rest}", [*parameters, count]))


def _blank(sql: Sql, receiver: str, number: int) -> None:
    query = """SELECT scope, newest, data FROM mqproxy_events WHERE receiver = ? AND newest >= ?
        ORDER BY newest LIMIT 1"""
    for scope, newest, data in sql.execute(query, [receiver, number]).fetchall():
        lines = data.split(b"\n")
        if newest - number < len(lines):
            usage.charge(sql, scope, _EVENTS, -len(lines[number - newest - 1]))
            lines[number - newest - 1] = b""
            statement = "UPDATE mqproxy_events SET data = ? WHERE receiver = ? AND newest = ?"
            sql.execute(statement, [b"\n".join(lines), receiver, newest])
