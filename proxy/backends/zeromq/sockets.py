"""ZeroMQ sockets on the reactor."""

import itertools
import logging
from collections.abc import Callable, Sequence

import zmq
from twisted.internet.interfaces import IReadDescriptor
from twisted.python.failure import Failure
from zmq.utils.monitor import parse_monitor_message
from zope.interface import implementer

from proxy.core.clock import reactor, soon

log = logging.getLogger(__name__)

_monitors = itertools.count()
_TURN_MESSAGES = 256
_TURN_BYTES = 1024 * 1024
_ZERO_COPY_BYTES = 1024 * 1024  # below this, tracking a lent buffer costs more than a copy
# Plain ints, because arithmetic on pyzmq's flags is slow.
_LAST, _MORE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)
_READABLE, _WRITABLE = int(zmq.POLLIN), int(zmq.POLLOUT)


@implementer(IReadDescriptor)
class Watched:
    """Owns a socket, and hands over what it receives, a list of messages at a time.

    A socket's descriptor only signals that something changed, and any use of the socket may
    swallow the signal. So after each use the socket is asked again.
    """

    def __init__(
        self, socket: zmq.Socket[bytes], received: Callable[[list[list[bytes]]], object]
    ) -> None:
        self.socket = socket
        self.on_writable: Callable[[], object] | None = None
        """Called once, when a message can be sent."""
        self._received = received
        self._descriptor = int(socket.get(zmq.FD))
        self._paused = False
        self._closed = False
        self._monitor: Watched | None = None
        socket.linger = 0
        socket.copy_threshold = _ZERO_COPY_BYTES
        reactor().addReader(self)
        soon(self.doRead)

    def monitor(self, events: int, happened: Callable[[int], object]) -> None:
        def received(reports: list[list[bytes]]) -> None:
            for report in reports:
                if not self._closed:
                    happened(parse_monitor_message(report)["event"])

        address = f"inproc://monitor-{next(_monitors)}"
        self._monitor = Watched(self.socket.get_monitor_socket(events, address), received)

    def send(self, frames: Sequence[bytes]) -> bool:
        """False if the peer is missing or its buffer is full; then nothing was sent."""
        if self._closed:
            return False
        soon(self.doRead)
        try:
            for frame in frames[:-1]:
                self.socket.send(frame, _MORE, copy=False)
            self.socket.send(frames[-1], _LAST, copy=False)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EAGAIN, zmq.EHOSTUNREACH):
                raise
            return False
        return True

    def pause(self) -> None:
        self._paused = True

    def resume(self) -> None:
        self._paused = False
        soon(self.doRead)

    def close(self, linger_ms: int = 0) -> None:
        if not self._closed:
            self._closed = True
            reactor().removeReader(self)
            if self._monitor:
                self.socket.disable_monitor()
                self._monitor.close()
            self.socket.close(linger_ms)

    def doRead(self) -> None:
        if self._closed:
            return
        messages: list[list[bytes]] = []
        size = 0
        while (events := int(self.socket.get(zmq.EVENTS))) & _READABLE and not self._paused:
            if len(messages) >= _TURN_MESSAGES or size >= _TURN_BYTES:
                soon(self.doRead)
                break
            messages.append(self._receive())
            size += sum(map(len, messages[-1]))
        try:
            if messages:
                self._received(messages)
            if self.on_writable and events & _WRITABLE:
                writable, self.on_writable = self.on_writable, None
                writable()
        except Exception:  # The reactor would stop watching the socket.
            log.exception("unexpected error")

    def _receive(self) -> list[bytes]:
        frames = []
        while True:
            frame = self.socket.recv(_LAST, copy=False)
            frames.append(frame.bytes)
            if not frame.more:
                return frames

    def fileno(self) -> int:
        return self._descriptor

    def logPrefix(self) -> str:
        return "zeromq"

    def connectionLost(self, reason: Failure) -> None:
        """The reactor is stopping."""
