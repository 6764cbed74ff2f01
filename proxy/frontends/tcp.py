"""Client connections over TCP and TLS."""

from collections.abc import Callable, Sequence
from typing import Any

from twisted.internet.protocol import Factory, Protocol, connectionDone
from twisted.python.failure import Failure

from proxy.frontends.connection import ClientConnection, Line
from proxy.net.outlet import Outlet, Piece, socket_transport
from proxy.net.peers import certified_name, peer_name


class SocketLine:
    """The part of a `Line` that is the socket's, however the frames are wrapped."""

    transport: Any
    _outlet: Outlet

    def identify(self) -> tuple[str, str | None]:
        return peer_name(self.transport), certified_name(self.transport)

    @property
    def backlog(self) -> int:
        return self._outlet.backlog

    def set_read_size(self, size: int) -> None:
        socket_transport(self.transport).bufferSize = size

    def set_reading(self, reading: bool) -> None:
        tcp = socket_transport(self.transport)
        (tcp.resumeProducing if reading else tcp.pauseProducing)()


class TcpLine(SocketLine, Protocol):
    """A `Line` on a plain byte stream."""

    def __init__(self, protocol: str, connect: Callable[[Line], ClientConnection]) -> None:
        self.protocol = protocol
        self._connect = connect

    def connectionMade(self) -> None:
        self._outlet = Outlet(self.transport)
        self._connection = self._connect(self)

    def dataReceived(self, data: bytes) -> None:
        self._connection.received(data)

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        self._outlet.stopProducing()
        self._connection.lost()

    def write(self, pieces: Sequence[Piece], per_frame: int = 1) -> None:
        self._outlet.write(*pieces)

    def when_sent(self, callback: Callable[[], object]) -> None:
        self._outlet.when_sent(callback)

    def close(self) -> None:
        self._outlet.close()


class TcpFactory(Factory):
    noisy = False

    def __init__(self, name: str, connect: Callable[[Line], ClientConnection]) -> None:
        self._name = name
        self._connect = connect

    def buildProtocol(self, addr: Any) -> TcpLine:
        return TcpLine(self._name, self._connect)
