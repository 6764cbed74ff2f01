"""STOMP over WebSocket."""

from codecs import utf_8_decode
from collections.abc import Callable, Sequence
from struct import pack
from typing import Any

from autobahn.twisted.resource import WebSocketResource
from autobahn.twisted.websocket import WebSocketServerFactory, WebSocketServerProtocol
from autobahn.websocket.types import ConnectionDeny, ConnectionRequest
from twisted.internet.protocol import connectionDone
from twisted.python.failure import Failure

from proxy.core.entrance import Entrance
from proxy.frontends.stomp.connection import Connection
from proxy.frontends.tcp import SocketLine
from proxy.net.outlet import Outlet, Piece, socket_transport

SUBPROTOCOLS = ("v12.stomp", "v11.stomp", "v10.stomp", "stomp")
_TEXT, _BINARY = 0x81, 0x82  # final frames (RFC 6455, section 5.2)
_SLICE_BYTES = 16 * 1024
_NOT_TEXT = "a text message is not UTF-8; send such bytes as binary"
_CLOSE_SECONDS = 10
_PONG_BACKLOG_BYTES = 32 * 1024 * 1024


class StompWebSocket(SocketLine, WebSocketServerProtocol):  # type: ignore[misc]
    """A `Line` that writes one frame to a message, and reads its messages as one stream.

    Nothing is gathered here, so the STOMP parser's limits hold whatever a message's size.
    """

    protocol = "websocket"
    factory: Any

    def connectionMade(self) -> None:
        self.transport.unregisterProducer()  # the HTTP channel that we take over from
        self._outlet = Outlet(self.transport)
        self._connection: Connection | None = None
        self._payloads: list[bytes] = []
        self._cut_character = b""
        super().connectionMade()

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        self._outlet.stopProducing()
        super().connectionLost(reason)
        if self._connection is not None:
            self._connection.lost()

    def onConnect(self, request: ConnectionRequest) -> str | None:
        common = [each for each in SUBPROTOCOLS if each in request.protocols]
        if request.protocols and not common:
            raise ConnectionDeny(400, f"the subprotocols here are {', '.join(SUBPROTOCOLS)}")
        # stomp.py, which offers none, sends any bytes as text unless it is told otherwise.
        self._checks_text = bool(common)
        return common[0] if common else None

    def onOpen(self) -> None:
        self._connection = Connection(self.factory.entrance, self)

    # Reading

    def dataReceived(self, data: bytes) -> None:
        # Autobahn copies the rest of its buffer for every frame in it.
        for start in range(0, len(data), _SLICE_BYTES):
            self._dataReceived(data[start : start + _SLICE_BYTES])
        if self._connection is not None:
            payloads, self._payloads = self._payloads, []
            self._connection.received(b"".join(payloads))

    def onMessageBegin(self, isBinary: bool) -> None:
        self._is_text = self._checks_text and not isBinary

    def onMessageFrameData(self, payload: bytes) -> None:
        if self._is_text:
            text = self._cut_character + payload
            try:
                self._cut_character = text[utf_8_decode(text)[1] :]
            except UnicodeDecodeError:
                self._invalid_payload(_NOT_TEXT)
        if not self.failedByMe:
            self._payloads.append(payload)

    def onMessageEnd(self) -> None:
        if self._cut_character:
            self._invalid_payload(_NOT_TEXT)

    def _ignore(self, *_: object, **__: object) -> None:
        return

    onMessageFrameBegin = onMessageFrameEnd = _ignore

    def onPing(self, payload: bytes) -> None:
        if self.backlog < _PONG_BACKLOG_BYTES:
            super().onPing(payload)

    # Autobahn's use of the transport goes through the outlet.

    def sendData(self, data: bytes, sync: bool = False, chopsize: int | None = None) -> None:
        self._outlet.write(data)

    unregisterProducer = _ignore

    def _closeConnection(self, abort: bool = False) -> None:
        if abort and not self.wasClean:  # a browser takes a reset for a fault
            socket_transport(self.transport).abortConnection()
        else:
            self._outlet.close()

    # The line

    def write(self, pieces: Sequence[Piece], per_frame: int = 1) -> None:
        if self.state == self.STATE_OPEN:
            frames = map(b"".join, zip(*[iter(pieces)] * per_frame, strict=True))
            self._outlet.write(*[part for each in frames for part in (_lead(each), each)])

    def when_sent(self, callback: Callable[[], object]) -> None:
        if self.state == self.STATE_OPEN:  # or else the frames before it were never written
            self._outlet.when_sent(callback)

    def close(self) -> None:
        self.sendClose(self.CLOSE_STATUS_CODE_NORMAL)


def _lead(frame: bytes) -> bytes:
    """What makes it a WebSocket message. Autobahn's way costs more than the frame itself."""
    first, size = _TEXT if frame.isascii() or _is_utf8(frame) else _BINARY, len(frame)
    if size < 126:
        return bytes((first, size))
    return pack(">BBH", first, 126, size) if size < 65536 else pack(">BBQ", first, 127, size)


def _is_utf8(frame: bytes) -> bool:
    try:
        frame.decode()
    except UnicodeDecodeError:
        return False
    return True


def websocket_resource(entrance: Entrance) -> Any:
    """Renders an upgrade request. Its origin is for the caller to check."""
    factory: Any = WebSocketServerFactory(server="mqproxy")
    factory.protocol, factory.entrance, factory.noisy = StompWebSocket, entrance, False
    factory.setProtocolOptions(
        webStatus=False,
        failByDrop=False,
        utf8validateIncoming=False,  # Python's own decoder is many times faster.
        closeHandshakeTimeout=_CLOSE_SECONDS,
    )
    return WebSocketResource(factory)
