"""Writing to a connection: once a turn, with few copies, and knowing when the socket took it."""

import socket
from collections.abc import Callable
from typing import Any

from twisted.internet.abstract import FileDescriptor

from proxy.core.clock import cancel, later, soon

READ_BYTES = 256 * 1024
_WRITE_BYTES = 1024 * 1024
_WAKE_UP_BYTES = 4096
_LINGER_SECONDS = 10


def socket_transport(transport: Any) -> Any:
    """The transport at the bottom of any wrappers."""
    while not isinstance(transport, FileDescriptor):
        transport = transport.transport
    return transport


class Outlet:
    """Takes over all writing to a transport, which may be wrapped in TLS or the like.

    Twisted's own buffer copies a backlog again and again and costs two more system calls a write.
    So a plain socket is written directly, and the transport gets one piece at a time, only when
    the socket is full or wrapped. As a pull producer we hear when that piece has gone.
    """

    __slots__ = (
        "_chunks",
        "_closing",
        "_direct",
        "_linger",
        "_sent",
        "_tcp",
        "_transport",
        "_waiting",
        "_watchers",
        "written",
    )

    def __init__(self, transport: Any) -> None:
        tcp = socket_transport(transport)
        self._transport = transport
        self._tcp = tcp
        handle = self._tcp.getHandle()
        self._direct: socket.socket | None = handle if transport is tcp else None
        self._chunks: list[bytes | memoryview] | None = []  # None once the peer is gone
        self._watchers: list[tuple[int, Callable[[], object]]] = []
        self.written = 0  # bytes ever given to `write`
        self._sent = 0
        self._waiting = 0  # size of the piece that the transport has
        self._closing = False
        self._linger: Any = None
        if handle.family != socket.AF_UNIX:
            self._tcp.setTcpNoDelay(True)
            self._tcp.setTcpKeepAlive(True)
        self._tcp.bufferSize = READ_BYTES
        self._tcp.registerProducer(self, False)

    @property
    def backlog(self) -> int:
        """Bytes that the socket has not taken yet."""
        return self.written - self._sent

    def write(self, data: bytes) -> None:
        if self._chunks is not None and not self._closing and data:
            self._chunks.append(data)
            self.written += len(data)
            soon(self.flush)

    def when_sent(self, callback: Callable[[], object]) -> None:
        """Call back once the socket has taken all that is written so far; never, if it fails."""
        if self._chunks is not None and not self._closing:
            self._watchers.append((self.written, callback))
            soon(self.flush)

    def close(self) -> None:
        """Send what is written, then hang up. A peer that does not read is not waited for long."""
        if not self._closing:
            self._closing = True
            if self._chunks is None:
                self._tcp.abortConnection()
            else:
                self._linger = later(_LINGER_SECONDS, self._tcp.abortConnection)
                soon(self.flush)

    def flush(self) -> None:
        while self._chunks and not self._waiting:
            piece = self._next_piece(self._chunks)
            if self._direct is not None:
                try:
                    sent = self._direct.send(piece)
                except BlockingIOError:
                    sent = 0
                except OSError:
                    # Reading goes on, and finds the end after whatever the peer still sent.
                    self._chunks = None
                    if self._closing:
                        self._tcp.abortConnection()
                    return
                self._sent += sent
                if sent == len(piece):
                    continue
                piece = memoryview(piece)[sent:]
            self._waiting = min(len(piece), _WAKE_UP_BYTES if self._direct else _WRITE_BYTES)
            if len(piece) > self._waiting:
                self._chunks.insert(0, memoryview(piece)[self._waiting :])
            self._transport.write(bytes(piece[: self._waiting]))
        while self._watchers and self._watchers[0][0] <= self._sent:
            self._watchers.pop(0)[1]()
        if self._closing and self._chunks == [] and not self._waiting:
            self._chunks = None
            self._tcp.unregisterProducer()
            self._transport.loseConnection()

    @staticmethod
    def _next_piece(chunks: list[bytes | memoryview]) -> bytes | memoryview:
        """Small chunks joined, or a large one as it is."""
        size = count = 0
        for chunk in chunks:
            size += len(chunk)
            if count and size > _WRITE_BYTES:
                break
            count += 1
        piece = chunks[0] if count == 1 else b"".join(chunks[:count])
        del chunks[:count]
        return piece

    def resumeProducing(self) -> None:
        self._sent += self._waiting
        self._waiting = 0
        soon(self.flush)
        if self._tcp.disconnecting:  # A wrapper is hanging up, which waits for us to leave.
            self._tcp.unregisterProducer()

    def stopProducing(self) -> None:
        """The connection is gone. Call this from `connectionLost` too."""
        self._chunks = None
        self._watchers.clear()
        cancel(self._linger)
