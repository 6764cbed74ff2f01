"""One end of a conversation between a proxy and the hub: batched sending, and heartbeats."""

from collections.abc import Callable

from twisted.internet.interfaces import IDelayedCall

from proxy.backends.zeromq.protocol import BEATS, encode
from proxy.backends.zeromq.sockets import Watched
from proxy.core.clock import cancel, later, soon

_LINGER_SECONDS = 0.005
_PING = encode("ping", 0, ())


class Link:
    def __init__(self, socket: Watched, envelope: list[bytes], broke: Callable[[str], None]):
        self.open = True
        self.silent_beats = 0
        """Counted, not timed, so that a stall on this side is not blamed on the other."""
        self._socket = socket
        self._envelope = envelope
        self._broke = broke
        self._frames: list[bytes] = []
        self._timer: IDelayedCall | None = None
        self._linger: IDelayedCall | None = None

    def send(self, frames: list[bytes]) -> None:
        if self.open:
            self._frames += frames
            soon(self.flush)

    def send_before_long(self, frames: list[bytes]) -> None:
        """Ride with the next message if one comes, as each wakes two threads on either side."""
        if self.open:
            self._frames += frames
            if self._linger is None or not self._linger.active():
                self._linger = later(_LINGER_SECONDS, self.flush)

    def flush(self) -> None:
        frames, self._frames = self._frames, []
        if frames and not self._socket.send(self._envelope + frames) and self.open:
            self._broke("the connection is gone")

    def keep_alive(self, timeout: float) -> None:
        self._timer = later(timeout / BEATS, self._beat, timeout)

    def close(self) -> None:
        self.open = False
        cancel(self._timer)
        cancel(self._linger)
        self.flush()

    def _beat(self, timeout: float) -> None:
        self.silent_beats += 1
        if self.silent_beats > BEATS:
            self._broke(f"nothing was heard for {timeout:g} s")
        else:
            self.send(_PING)
            self.keep_alive(timeout)
