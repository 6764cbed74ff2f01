"""A tenant's connections to one node, which stand and fall together."""

from collections.abc import Callable
from itertools import cycle
from typing import Any

from proxy.backends.rabbitmq.connection import Channel, Connection
from proxy.backends.rabbitmq.settings import Settings
from proxy.core.clock import gather
from proxy.core.errors import ProxyError, Unavailable
from proxy.core.locks import Locks

_REQUESTS_AT_ONCE = 8


class Link:
    """Publishing has a connection to itself, as an alarm stops the broker from reading it."""

    def __init__(self, settings: Settings, host: str, port: int) -> None:
        self.error: ProxyError | None = None
        self.on_lost: Callable[[ProxyError], None] = lambda error: None
        self._settings = settings
        self._connections: list[Connection] = []
        self.publishing = self._add(host, port, "publish")
        self.main = self._add(host, port, "consume")
        self._overflow: list[Connection] = []
        self._locks = Locks()
        self._next_desk = cycle(map(str, range(_REQUESTS_AT_ONCE))).__next__
        self._desks: dict[str, Channel] = {}

    async def open(self) -> None:
        for connection in self._connections:
            await connection.open()
            connection.on_lost = self.abort

    async def close(self) -> None:
        self.error = self.error or Unavailable("the backend is closed")
        await gather(connection.close() for connection in self._connections)

    def abort(self, error: ProxyError) -> None:
        if self.error is None:
            self.error = error
            self.on_lost(error)
            for connection in self._connections:
                connection.abort(error)

    async def request(self, method: Any) -> Any:
        """Ask on a channel that nothing else is using, so that a refusal hurts nobody."""
        desk = self._next_desk()
        async with self._locks.hold(desk):
            if desk not in self._desks or self._desks[desk].error:
                self._desks[desk] = self.main.channel()
            return await self._desks[desk].call(method)

    async def feed_channel(self) -> Channel:
        async with self._locks.hold("dialling"):
            if self.error:
                raise Unavailable(str(self.error))
            # The main connection keeps channels for requests, and one for topics.
            if self.main.free_channels > _REQUESTS_AT_ONCE + 1:
                return self.main.channel()
            for connection in self._overflow:
                if connection.free_channels:
                    return connection.channel()
            connection = self._add(*self.main.address, "consume")
            try:
                await connection.open()
            except BaseException:
                self._connections.remove(connection)
                raise
            connection.on_lost = self.abort
            self._overflow.append(connection)
            return connection.channel()

    def _add(self, host: str, port: int, role: str) -> Connection:
        self._connections.append(Connection(self._settings, host, port, role))
        return self._connections[-1]
