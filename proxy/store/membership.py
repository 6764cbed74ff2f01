"""One unbroken stretch of a proxy being counted as live, and talking to the others meanwhile.

A proxy that misses its heartbeats or loses a connection never resumes its membership, since it
may have missed questions and lost leases. It joins again as a new member.
"""

import itertools
import logging
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from proxy.core import errors
from proxy.core.clock import Signal, cancel, later, spawn
from proxy.core.errors import ProxyError, Unavailable
from proxy.core.store import Json
from proxy.store.database import Database, Sql
from proxy.store.postgres_link import Inbox, notify

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 0.5
STANDING_SECONDS = 3
DEAD_SECONDS = 4

TABLE = """CREATE TABLE IF NOT EXISTS mqproxy_proxies (
    proxy TEXT PRIMARY KEY, member TEXT NOT NULL, seen TIMESTAMPTZ NOT NULL, version BIGINT NOT NULL
)"""
_IS_LIVE = f"seen > clock_timestamp() - interval '{DEAD_SECONDS} s'"
LIVE_MEMBERS = f"SELECT member FROM mqproxy_proxies WHERE {_IS_LIVE}"


def proxy_of(member: str) -> str:
    return member.partition("-")[0]


def live_members(sql: Sql) -> set[str]:
    return {member for (member,) in sql.execute(LIVE_MEMBERS)}


class Membership:
    def __init__(
        self,
        proxy_id: str,
        database: Database,
        answer: Callable[[str, Json], Awaitable[list[Json]]],
        ended: Callable[[], None],
    ) -> None:
        self.id = f"{proxy_id}-{secrets.token_hex(4)}"
        """Also the name of the channel that this member listens on."""
        self._database = database
        self._answer = answer
        self._ended = ended
        self._inbox = Inbox(self._received, self.end)
        self._valid_until = 0.0
        self._deadline: Any = None
        self._over = False
        self._live: set[str] = set()
        self._numbers = itertools.count()
        self._asked: dict[int, tuple[dict[str, Json], Signal]] = {}

    @property
    def is_valid(self) -> bool:
        return time.monotonic() < self._valid_until

    async def join(self, options: dict[str, Any], version: int) -> None:
        await self._inbox.open(options, self.id)
        started = time.monotonic()
        statement = """INSERT INTO mqproxy_proxies VALUES (?, ?, clock_timestamp(), ?)
            ON CONFLICT (proxy) DO UPDATE SET member = excluded.member, seen = excluded.seen"""
        # The others may ask as soon as the row is there, before we hear that it is.
        self._extend(started)
        await self._database.run(
            lambda sql: sql.execute(statement, [proxy_of(self.id), self.id, version]).close()
        )

    async def beat(self, version: int) -> None:
        """The beat counts only once it has come back through the inbox, which proves that too."""
        started = time.monotonic()

        def renew(sql: Sql) -> set[str]:
            statement = f"""UPDATE mqproxy_proxies SET seen = clock_timestamp(), version = ?
                WHERE member = ? AND {_IS_LIVE}"""
            if sql.execute(statement, [version, self.id]).rowcount:
                notify(sql, [self.id], ["beat", started])
            return live_members(sql)

        self._live = await self._database.run(renew)
        self._wake_askers()

    def end(self) -> None:
        self._inbox.close()
        if not self._over:
            self._over, self._valid_until = True, 0
            cancel(self._deadline)
            self._ended()
            self._wake_askers()

    async def ask_others(self, subject: str, question: Json) -> list[Json]:
        """Waits for each member that is live now, until it answers or is live no more."""
        number = next(self._numbers)

        def send(sql: Sql) -> set[str]:
            live = live_members(sql)
            if others := live - {self.id}:
                notify(sql, others, ["question", self.id, number, subject, question])
            return live

        replies, progress = self._asked[number] = {}, Signal()
        try:
            self.require_valid()
            self._live = await self._database.run(send)
            asked = self._live - {self.id}
            while (asked & self._live) - replies.keys():
                self.require_valid()
                await progress.wait()
        finally:
            del self._asked[number]
        for reply in replies.values():
            if "error" in reply:
                raise getattr(errors, reply["error"], ProxyError)(reply["text"])
        return [answer for reply in replies.values() for answer in reply["answers"]]

    def require_valid(self) -> None:
        if not self.is_valid:
            raise Unavailable("this proxy is out of touch with the control store")

    def _extend(self, since: float) -> None:
        if not self._over:
            self._valid_until = since + STANDING_SECONDS
            cancel(self._deadline)
            self._deadline = later(max(0, self._valid_until - time.monotonic()), self.end)

    def _wake_askers(self) -> None:
        for _, progress in list(self._asked.values()):
            progress.fire()

    def _received(self, message: Json) -> None:
        if not self.is_valid:
            self.end()  # what waited while we were frozen has been settled without us
            return
        match message:
            case ["beat", started]:
                self._extend(started)
            case ["question", asker, number, subject, question]:
                spawn(self._reply(asker, number, subject, question))
            case ["reply", member, number, reply] if number in self._asked:
                replies, progress = self._asked[number]
                replies[member] = reply
                progress.fire()

    async def _reply(self, asker: str, number: int, subject: str, question: Json) -> None:
        reply: Json
        try:
            reply = {"answers": await self._answer(subject, question)}
        except ProxyError as error:
            reply = {"error": type(error).__name__, "text": str(error)}
        except Exception:
            log.exception("unexpected error")
            reply = {"error": "ProxyError", "text": "another proxy failed; see its log"}
        message = ["reply", self.id, number, reply]
        try:
            await self._database.run(lambda sql: notify(sql, [asker], message))
        except Unavailable:
            self.end()  # or the asker would wait for as long as we live

    async def leave(self) -> None:
        """Tell the others at once, so that none waits for our time to run out."""
        self.end()
        statement = "DELETE FROM mqproxy_proxies WHERE proxy = ?"
        with suppress(Unavailable):
            await self._database.run(
                lambda sql: sql.execute(statement, [proxy_of(self.id)]).close()
            )
