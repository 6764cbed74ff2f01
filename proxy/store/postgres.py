"""The control store that several proxies share."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from twisted.internet.defer import Deferred

from proxy.core.clock import deferred, gather, sleep, spawn
from proxy.core.errors import ProxyError, Unavailable
from proxy.core.store import Change, Json
from proxy.store import membership
from proxy.store.database import Sql, short_key
from proxy.store.membership import HEARTBEAT_SECONDS, LIVE_MEMBERS, Membership
from proxy.store.postgres_link import Serial, Unlocked, connection_options
from proxy.store.sql import Row, SqlStore, to_bytes, to_change, to_text

log = logging.getLogger(__name__)

Key: TypeAlias = tuple[bytes, bytes, bytes]

_CATCH_UP = "store.catch-up"
_TIDY_SECONDS = 60
_TABLES = (
    membership.TABLE,
    "CREATE TABLE IF NOT EXISTS mqproxy_leases (name BYTEA PRIMARY KEY, member TEXT NOT NULL)",
    # The latest change to each record, removals included, until every proxy has seen it.
    """CREATE TABLE IF NOT EXISTS mqproxy_changes (
        scope BYTEA, kind BYTEA, name BYTEA, writer TEXT NOT NULL, version BIGSERIAL UNIQUE,
        PRIMARY KEY (scope, kind, name)
    )""",
    "CREATE TABLE IF NOT EXISTS mqproxy_tidied (version BIGINT NOT NULL)",
    "INSERT INTO mqproxy_tidied SELECT 0 WHERE NOT EXISTS (SELECT FROM mqproxy_tidied)",
)
_TIDY = (
    "DELETE FROM mqproxy_proxies WHERE seen < now() - interval '7 days'",
    f"DELETE FROM mqproxy_leases WHERE member NOT IN ({LIVE_MEMBERS})",
    """UPDATE mqproxy_tidied
        SET version = greatest(version, (SELECT min(version) FROM mqproxy_proxies))""",
    "DELETE FROM mqproxy_changes WHERE version <= (SELECT version FROM mqproxy_tidied)",
)


class PostgresStore(SqlStore):
    shared = True

    def __init__(self, url: str) -> None:
        self._options = connection_options(url)
        super().__init__(Serial(self._options))
        self._signals = Unlocked(self._options)
        self._member = self._new_member()
        self._standing = False
        self._standing_watchers: list[Callable[[bool], None]] = []
        self._watchers: dict[str, list[Callable[[Change], None]]] = {}
        self._version = 0
        self._writing: Counter[Key] = Counter()
        # Records that our own write raced for, or failed on: the watchers must hear how it ended.
        self._doubtful: set[Key] = set()
        self._chores: list[Deferred[Any]] = []
        self._closing = False

    async def open(self) -> None:
        await super().open()
        self._version = await self._database.run(self._prepare)
        await self._join()
        self._chores = [spawn(self._stay_joined()), spawn(self._follow()), spawn(self._tidy())]

    def _prepare(self, sql: Sql) -> int:
        if not sql.execute("SELECT to_regclass('mqproxy_tidied')").fetchone()[0]:
            for statement in _TABLES:
                sql.execute(statement)
        query = """SELECT greatest(version, (SELECT max(version) FROM mqproxy_changes))
            FROM mqproxy_tidied"""
        version = int(sql.execute(query).fetchone()[0])
        # Not live yet, but from here on nothing that we have yet to see is tidied away.
        placeholder = "INSERT INTO mqproxy_proxies VALUES (?, '', now() - interval '1 h', ?)"
        sql.execute(placeholder, [self.proxy_id, version])
        return version

    async def close(self) -> None:
        self._closing = True
        self._standing_watchers.clear()
        for chore in self._chores:
            chore.cancel()
        await self._database.close()
        await self._member.leave()
        await self._signals.close()

    def _new_member(self) -> Membership:
        return Membership(
            self.proxy_id, self._signals, self._answer, lambda: self._set_standing(False)
        )

    async def _join(self) -> None:
        self._member.end()
        self._member = self._new_member()
        await self._member.join(self._options, self._version)
        await self._catch_up()
        self._member.require_valid()
        self._set_standing(True)

    async def _stay_joined(self) -> None:
        reported = ""
        while True:
            await sleep(HEARTBEAT_SECONDS)
            try:
                await (self._member.beat(self._version) if self._member.is_valid else self._join())
                reported = ""
            except ProxyError as error:
                self._member.end()
                if str(error) != reported:
                    reported = str(error)
                    log.warning("control store is away", extra={"reason": reported})

    async def _follow(self) -> None:
        """Picks up what a proxy wrote just before it died, too late to tell anybody."""
        while True:
            await sleep(HEARTBEAT_SECONDS)
            if self._standing:
                try:
                    await self._catch_up()
                except Unavailable as error:
                    log.debug("cannot catch up", extra={"reason": str(error)})

    async def _tidy(self) -> None:
        while True:
            await sleep(_TIDY_SECONDS)
            try:
                await self._database.run(lambda sql: sql.execute(";".join(_TIDY)).close())
            except Unavailable as error:
                log.debug("cannot tidy the control store", extra={"reason": str(error)})

    def _set_standing(self, good: bool) -> None:
        if good != self._standing:
            self._standing = good
            if self._chores and not self._closing:
                log.warning("control store is back" if good else "control store lost: sends wait")
            for changed in list(self._standing_watchers):
                changed(good)

    def in_good_standing(self) -> bool:
        return self._standing and self._member.is_valid

    def watch_standing(self, changed: Callable[[bool], None]) -> Callable[[], None]:
        return _subscribe(self._standing_watchers, changed)

    def watch(self, scope: str, changed: Callable[[Change], None]) -> Callable[[], None]:
        return _subscribe(self._watchers.setdefault(scope, []), changed)

    async def write(self, scope: str, changes: Sequence[Change]) -> None:
        keys = Counter({(to_bytes(scope), to_bytes(c.kind), to_bytes(c.name)) for c in changes})
        self._member.require_valid()
        self._writing += keys
        try:
            await super().write(scope, changes)
            await self._member.ask_others(_CATCH_UP, None)
        except BaseException:
            self._doubtful.update(keys)
            raise
        finally:
            self._writing -= keys

    def _put_rows(self, sql: Sql, rows: list[Row]) -> None:
        super()._put_rows(sql, rows)
        sql.executemany(
            """INSERT INTO mqproxy_changes VALUES (?, ?, ?, ?) ON CONFLICT (scope, kind, name)
            DO UPDATE SET writer = excluded.writer, version = excluded.version""",
            [(*row[:3], self.proxy_id) for row in rows],
        )

    async def _catch_up(self) -> None:
        since, doubtful = self._version, self._doubtful - self._writing.keys()

        def read(sql: Sql) -> tuple[list[Any], list[Any]]:
            if sql.execute("SELECT version FROM mqproxy_tidied").fetchone()[0] > self._version:
                raise Unavailable("this proxy was away too long to catch up; restart it")
            news = """SELECT scope, kind, name, value, writer, version FROM mqproxy_changes
                LEFT JOIN mqproxy_records USING (scope, kind, name)
                WHERE version > ? ORDER BY version"""
            one = "SELECT max(value) FROM mqproxy_records WHERE scope = ? AND kind = ? AND name = ?"
            settled = [(*key, *sql.execute(one, key).fetchone()) for key in doubtful]
            return sql.execute(news, [since]).fetchall(), settled

        news, settled = await self._database.run(read)
        self._doubtful -= doubtful
        for *row, writer, version in news:
            if version > self._version:
                self._version = version
                if writer != self.proxy_id:
                    self._tell(*row)
        for row in settled:
            self._tell(*row)

    def _tell(self, scope: bytes, kind: bytes, name: bytes, value: str | None) -> None:
        if (scope, kind, name) in self._writing:
            self._doubtful.add((scope, kind, name))
        for changed in list(self._watchers.get(to_text(scope), ())):
            try:
                changed(to_change(kind, name, value))
            except Exception:
                log.exception("unexpected error")

    async def _answer(self, subject: str, question: Json) -> list[Json]:
        if subject == _CATCH_UP:
            await self._catch_up()
        return await self.ask_self(subject, question)

    async def ask(self, subject: str, question: Json) -> list[Json]:
        self._member.require_valid()
        others = deferred(self._member.ask_others(subject, question))
        own, theirs = await gather([self._answer(subject, question), others])
        return own + theirs

    async def acquire(self, lease: str) -> bool:
        member = self._member
        member.require_valid()
        statement = f"""INSERT INTO mqproxy_leases AS held VALUES (?, ?)
            ON CONFLICT (name) DO UPDATE SET member = excluded.member
            WHERE held.member = excluded.member OR held.member NOT IN ({LIVE_MEMBERS})"""
        taken = await self._database.run(
            lambda sql: bool(sql.execute(statement, [short_key(lease), member.id]).rowcount)
        )
        member.require_valid()
        return taken

    async def release(self, lease: str) -> None:
        member = self._member
        statement = "DELETE FROM mqproxy_leases WHERE name = ? AND member = ?"
        try:
            await self._database.run(
                lambda sql: sql.execute(statement, [short_key(lease), member.id]).close()
            )
        except Unavailable:
            member.end()  # which gives up this lease with all the others

    async def live_proxies(self) -> set[str]:
        return set(map(membership.proxy_of, await self._signals.run(membership.live_members)))


def _subscribe(watchers: list[Any], watcher: Any) -> Callable[[], None]:
    watchers.append(watcher)
    return lambda: watchers.remove(watcher) if watcher in watchers else None
