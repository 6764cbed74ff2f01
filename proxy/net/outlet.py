"""Writing to a connection: once a turn, with few copies, and knowing when the socket took it."""

import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

from twisted.internet.abstract import FileDescriptor

from proxy.core.clock import cancel, later, soon

Piece: TypeAlias = bytes | memoryview

READ_BYTES = 256 * 1024
_WRITE_BYTES = 1024 * 1024
_WAKE_UP_BYTES = 4096
_JOINED_BYTES = 2048
"""Pieces that are smaller on average are quicker to copy into one than to hand over singly."""
_CHUNKS_AT_ONCE = 1024  # IOV_MAX
_LINGER_SECONDS = 10


def socket_transport(transport: Any) -> Any:
    """The transport at the bottom of any wrappers."""
    while not isinstance(transport, FileDescriptor):
        transport = transport.transport
    return transport


def _spare_pacing(handle: socket.socket) -> None:
    """BBR, where it is the default, spaces packets out with timers even within one machine."""
    if sys.platform == "linux":
        with suppress(OSError):  # the peer has gone already
            if handle.getsockname()[0] == handle.getpeername()[0]:
                handle.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")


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
        self._chunks: list[Piece] | None = []  # None once the peer is gone
        self._watchers: list[tuple[int, Callable[[], object]]] = []
        self.written = 0  # bytes ever given to `write`
        self._sent = 0
        self._waiting = 0  # size of the piece that the transport has
        self._closing = False
        self._linger: Any = None
        if handle.family != socket.AF_UNIX:
            self._tcp.setTcpNoDelay(True)
            self._tcp.setTcpKeepAlive(True)
            _spare_pacing(handle)
        self._tcp.bufferSize = READ_BYTES
        self._tcp.registerProducer(self, False)

    @property
    def backlog(self) -> int:
        """Bytes that the socket has not taken yet."""
        return self.written - self._sent

    def write(self, *pieces: Piece) -> None:
        size = sum(map(len, pieces))
        if self._chunks is not None and not self._closing and size:
            self._chunks += (b"".join(pieces),) if size < _JOINED_BYTES * len(pieces) else pieces
            self.written += size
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
        if self._chunks and not self._waiting and self._direct is not None:
            self._send(self._direct, self._chunks)
        if self._chunks and not self._waiting:
            size = _WAKE_UP_BYTES if self._direct else _WRITE_BYTES
            piece = b"".join(_take(self._chunks, size))
            self._waiting = len(piece)
            self._transport.write(piece)
        while self._watchers and self._watchers[0][0] <= self._sent:
            self._watchers.pop(0)[1]()
        if self._closing and self._chunks == [] and not self._waiting:
            self._chunks = None
            self._tcp.unregisterProducer()
            self._transport.loseConnection()

    def _send(self, direct: socket.socket, chunks: list[Piece]) -> None:
        try:
            sent = direct.sendmsg(chunks[:_CHUNKS_AT_ONCE])
        except BlockingIOError:
            return
        except OSError:
            # Reading goes on, and finds the end after whatever the peer still sent.
            self._chunks = None
            if self._closing:
                self._tcp.abortConnection()
            return
        self._sent += sent
        if self._sent == self.written:
            chunks.clear()
        else:
            _take(chunks, sent)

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


def _take(chunks: list[Piece], size: int) -> list[Piece]:
    """Remove up to `size` bytes from the front, without copying them."""
    taken: list[Piece] = []
    for chunk in chunks:
        if len(chunk) > size:
            view = memoryview(chunk)
            chunks[: len(taken) + 1] = [view[size:]]
            return [*taken, view[:size]]
        taken.append(chunk)
        size -= len(chunk)
    chunks.clear()
    return taken
