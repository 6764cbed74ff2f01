"""Connections to PostgreSQL: for statements, and for hearing notifications."""

import json
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import psycopg
from psycopg.conninfo import conninfo_to_dict
from twisted.internet.interfaces import IReadDescriptor
from twisted.internet.threads import deferToThread
from zope.interface import implementer

from proxy.core.clock import reactor
from proxy.core.errors import Invalid, Unavailable
from proxy.core.store import Json
from proxy.store.database import Database, Sql

T = TypeVar("T")

_LOCK = int.from_bytes(b"mqproxy")
_PAYLOAD_BYTES = 7900  # PostgreSQL takes fewer than 8000
_CONNECTION_DEFAULTS = {
    "application_name": "mqproxy",
    "connect_timeout": 3,
    "keepalives_idle": 3,
    "keepalives_interval": 1,
    "tcp_user_timeout": 5000,
}


def connection_options(url: str) -> dict[str, Any]:
    try:
        options = conninfo_to_dict(url)
        # Otherwise part of a password would pass for the host, and be quoted in errors.
        if url.count("@") > (1 if "@" in url.split("/")[2] else 0):
            raise ValueError
        return _CONNECTION_DEFAULTS | options
    except (psycopg.Error, ValueError):
        raise Invalid(
            "control_store: expected postgresql://user:password@host/database;"
            " write a password's @ / and % as %40 %2F and %25"
        ) from None


def _explain(error: Exception) -> str:
    return str(error).partition("\n")[0]


class _Connection:
    def __init__(self, options: dict[str, Any]) -> None:
        self._connection = psycopg.connect(autocommit=True, **options)

    def execute(self, statement: str, parameters: Sequence[Any] = (), /) -> Any:
        return self._connection.execute(statement.replace("?", "%s"), parameters or None)

    def executemany(self, statement: str, rows: Iterable[Sequence[Any]], /) -> Any:
        cursor = self._connection.cursor()
        if batch := list(rows):
            cursor.executemany(statement.replace("?", "%s"), batch)
        return cursor

    def close(self) -> None:
        self._connection.close()


class Unlocked(Database):
    """For heartbeats and notifications, which must not wait for a lock or a disk."""

    SETTINGS = "SET synchronous_commit = off"

    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__()
        self._options = options

    def connect(self) -> Sql:
        connection = _Connection(self._options)
        connection.execute(self.SETTINGS)
        return connection

    def transact(self, connection: Sql, work: Callable[[], T]) -> T:
        return work()

    def explain(self, error: Exception) -> str:
        return _explain(error)


class Serial(Unlocked):
    """One transaction at a time among all proxies, so that versions follow the commit order."""

    # A proxy that freezes while it has the lock loses it.
    SETTINGS = "SET idle_in_transaction_session_timeout = '3s'"

    def transact(self, connection: Sql, work: Callable[[], T]) -> T:
        connection.execute(f"BEGIN; SELECT pg_advisory_xact_lock({_LOCK})")
        result = work()
        connection.execute("COMMIT")
        return result


def notify(sql: Sql, channels: Iterable[str], message: Json) -> None:
    """A message of any size. Its pieces go in one transaction, so they arrive together."""
    text = json.dumps(message)
    starts = range(0, len(text), _PAYLOAD_BYTES)
    pieces = [f"{starts[-1] - start} {text[start : start + _PAYLOAD_BYTES]}" for start in starts]
    sql.execute(
        """SELECT pg_notify(channel, piece)
        FROM unnest(?::text[]) AS channel, unnest(?::text[]) WITH ORDINALITY AS pieces(piece, n)
        ORDER BY channel, n""",
        [list(channels), pieces],
    )


@implementer(IReadDescriptor)
class Inbox:
    """What `notify` sends to one channel, read by the reactor itself."""

    def __init__(self, received: Callable[[Json], None], lost: Callable[[], None]) -> None:
        self._received = received
        self._lost = lost
        self._pieces: list[str] = []
        self._connection: psycopg.Connection[Any] | None = None

    async def open(self, options: dict[str, Any], channel: str) -> None:
        def listen() -> psycopg.Connection[Any]:
            connection = psycopg.connect(autocommit=True, **options)
            connection.execute(f'LISTEN "{channel}"')
            return connection

        try:
            self._connection = await deferToThread(listen)
        except psycopg.Error as error:
            raise Unavailable(f"the control store failed: {_explain(error)}") from None
        # On an error libpq closes its descriptor, before the reactor could let go of it.
        self._fileno = os.dup(self._connection.fileno())
        reactor().addReader(self)

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            reactor().removeReader(self)
            os.close(self._fileno)
            connection.close()

    def fileno(self) -> int:
        return self._fileno

    def doRead(self) -> None:
        if self._connection is None:
            return
        link = self._connection.pgconn
        try:
            link.consume_input()
        except psycopg.Error:
            self._lost()
        while self._connection is not None and (notification := link.notifies()):
            remaining, _, piece = notification.extra.decode().partition(" ")
            self._pieces.append(piece)
            if remaining == "0":
                text, self._pieces = "".join(self._pieces), []
                self._received(json.loads(text))

    def connectionLost(self, reason: object) -> None:
        self._lost()

    def logPrefix(self) -> str:
        return "control-store"
