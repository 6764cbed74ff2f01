"""STOMP over TCP and TLS."""

from collections.abc import Callable
from typing import Any

from twisted.internet.protocol import Factory, Protocol, connectionDone
from twisted.python.failure import Failure

from proxy.core.entrance import Entrance
from proxy.frontends.stomp.connection import Connection
from proxy.net.outlet import Outlet, socket_transport
from proxy.net.peers import certified_name, peer_name

_JOINED_BYTES = 32 * 1024


class StompProtocol(Protocol):
    """A `Line` on a plain byte stream."""

    protocol = "stomp"
    transport: Any

    def __init__(self, entrance: Entrance) -> None:
        self._entrance = entrance

    def connectionMade(self) -> None:
        self._outlet = Outlet(self.transport)
        self._connection = Connection(self._entrance, self)

    def dataReceived(self, data: bytes) -> None:
        self._connection.received(data)

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        self._outlet.stopProducing()
        self._connection.lost()

    def identify(self) -> tuple[str, str | None]:
        return peer_name(self.transport), certified_name(self.transport)

    def write(self, frames: list[bytes]) -> None:
        if len(frames[0]) < _JOINED_BYTES:
            frames = [b"".join(frames)]
        for frame in frames:
            self._outlet.write(frame)

    def when_sent(self, callback: Callable[[], object]) -> None:
        self._outlet.when_sent(callback)

    @property
    def backlog(self) -> int:
        return self._outlet.backlog

    def set_reading(self, reading: bool) -> None:
        tcp = socket_transport(self.transport)
        (tcp.resumeProducing if reading else tcp.pauseProducing)()

    def close(self) -> None:
        self._outlet.close()


class StompFactory(Factory):
    noisy = False

    def __init__(self, entrance: Entrance) -> None:
        self._entrance = entrance

    def buildProtocol(self, addr: Any) -> StompProtocol:
        return StompProtocol(self._entrance)
