"""A client connection's life, in any framed protocol: pausing, heart-beats and the end."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

from twisted.internet.interfaces import IDelayedCall

from proxy.core.clock import as_refusal, cancel, later, soon, spawn
from proxy.core.entrance import Entrance
from proxy.core.errors import Invalid, ProxyError, Unavailable
from proxy.core.session import Session
from proxy.core.settings import MIB
from proxy.frontends.fairness import Fairness
from proxy.net.heartbeat import Heartbeat
from proxy.net.outlet import READ_BYTES, Piece

log = logging.getLogger(__name__)

_MISSED_BEATS = 3
_UNREAD_BYTES = 1024 * MIB
"""Of output. It is far beyond any prefetch, so only a client that never reads answers meets it."""
_WAITING_BYTES = 64 * 1024
"""Of input, read ahead while a frame is being worked on."""
_fairness = Fairness()


class Line(Protocol):
    """What carries the frames."""

    protocol: str

    @property
    def backlog(self) -> int:
        """Bytes written that the socket has not taken."""

    def identify(self) -> tuple[str, str | None]:
        """The peer's address, and the name in its verified certificate."""

    def write(self, pieces: Sequence[Piece], per_frame: int = 1) -> None:
        """Whole frames, each in `per_frame` pieces, so that a large body need not be copied."""

    def when_sent(self, callback: Callable[[], object]) -> None:
        """Call back once the socket has taken all that is written; never, if it fails."""

    def set_read_size(self, size: int) -> None: ...

    def set_reading(self, reading: bool) -> None: ...

    def close(self) -> None:
        """Send what is written, then hang up."""


class Intake(Protocol):
    """A protocol's parser."""

    @property
    def buffered(self) -> int: ...

    def feed(self, data: bytes) -> None: ...


class ClientConnection(ABC):
    """Frames are acted on in order: while one needs time, those behind it wait."""

    __slots__ = (
        "_beat",
        "_busy",
        "_entrance",
        "_heartbeat",
        "_intake",
        "_is_lost",
        "_is_over",
        "_login_timer",
        "_read_size",
        "_reading",
        "_said_goodbye",
        "_session",
        "_session_reads",
        "closing",
        "line",
        "peer",
        "protocol",
    )

    def __init__(self, entrance: Entrance, line: Line, intake: Intake) -> None:
        self.line = line
        self.protocol = line.protocol
        self.peer = ""
        self.closing = False
        self._entrance = entrance
        self._intake = intake
        self._session: Session | None = None
        self._heartbeat: Heartbeat | None = None
        self._busy = self._is_lost = self._is_over = self._said_goodbye = False
        self._reading = self._session_reads = True
        self._read_size = READ_BYTES
        self._login_timer: IDelayedCall | None = later(
            entrance.limits.login_seconds, self._login_overdue
        )

    # The protocol's part

    @abstractmethod
    def _advance(self) -> Awaitable[None] | None:
        """Act on the frames that have arrived until one needs time, and return its work."""

    @abstractmethod
    def _refuse(self, error: ProxyError) -> None:
        """End the connection over the frame in hand."""

    @abstractmethod
    def dismiss(self, error: ProxyError, at_once: bool = False) -> None:
        """End the connection for a reason that is no frame's."""

    @abstractmethod
    def _stop_delivering(self) -> None: ...

    # From the line

    def received(self, data: bytes) -> None:
        if self._heartbeat is not None:
            self._heartbeat.heard = True
        if not self.closing:
            self._intake.feed(data)
            self._work()
            if self._session is not None:
                tenant, unfinished = self._session.tenant.name, self._intake.buffered
                size = _fairness.next_read(tenant, len(data), unfinished, self._read_size)
                if size != self._read_size:
                    self._read_size = size
                    self.line.set_read_size(size)

    def lost(self) -> None:
        """Frames that arrived before the end are still acted on."""
        self._is_lost = True
        self._work()

    def _work(self) -> None:
        try:
            while not (self._busy or self.closing) and (work := self._advance()) is not None:
                self._busy = True
                spawn(self._finish(work))
        except Exception as error:  # going on past the frame would let a receipt cover it
            self._refuse(as_refusal(error))
        if (self._is_lost or self._is_over) and not self._busy:
            self._end()
        elif self._busy or not self._reading:
            self._update_reading()

    async def _finish(self, work: Awaitable[None]) -> None:
        try:
            await work
        except Exception as error:
            self._refuse(as_refusal(error))
        finally:
            self._busy = False
            soon(self._work)

    def write(self, pieces: Sequence[Piece], per_frame: int = 1) -> None:
        if not self._said_goodbye:
            self.line.write(pieces, per_frame)
            if self._heartbeat is not None:
                self._heartbeat.spoke = True
            if self.line.backlog > _UNREAD_BYTES:
                self.dismiss(Invalid("the client does not read what it is sent"), at_once=True)

    def set_reading(self, reading: bool) -> None:
        self._session_reads = reading
        self._update_reading()

    def _update_reading(self) -> None:
        reading = self._session_reads and not (
            self._busy and self._intake.buffered > _WAITING_BYTES
        )
        if reading != self._reading and not self._is_lost:
            self._reading = reading
            self.line.set_reading(reading)
            if self._heartbeat is not None:
                self._heartbeat.deaf = not reading

    # Timers

    def _login_overdue(self) -> None:
        self.dismiss(Invalid(f"no login within {self._entrance.limits.login_seconds:g} s"))

    def _stop_login_timer(self) -> None:
        cancel(self._login_timer)
        self._login_timer = None

    def _start_beating(self, ours: float, its: float, beat: bytes) -> None:
        """Seconds between our beats, and between the client's. 0 for none."""
        if ours or its:
            self._beat = beat
            self._heartbeat = Heartbeat(ours, _MISSED_BEATS * its, self._send_beat, self._silent)

    def _send_beat(self) -> None:
        self.write([self._beat])

    def _silent(self) -> None:
        self.dismiss(Unavailable(f"no heart-beat for {_MISSED_BEATS} intervals"), at_once=True)
        self._end()

    # The end

    def _turn_away(self, reason: str, last_frame: Callable[[], bytes], at_once: bool) -> None:
        """One last frame, then the close. Unless `at_once`, earlier sends are answered first."""

        def say() -> None:
            if not self._said_goodbye:
                peer = self.peer or self.line.identify()[0]
                log.info("client refused", extra={"peer": peer, "reason": reason})
                self.line.write([last_frame()])
                self._leave()

        async def say_when_drained(session: Session) -> None:
            await session.drained()
            say()

        if self._said_goodbye or (self.closing and not at_once):
            return
        self.closing = True
        self._stop_delivering()
        if at_once or self._session is None:
            say()
        else:
            spawn(say_when_drained(self._session))

    def hang_up(self) -> None:
        if not self._said_goodbye:
            self._fall_silent()
            self.line.close()

    def _leave(self) -> None:
        """What follows the frame that turns a client away."""
        self.hang_up()

    def _fall_silent(self) -> None:
        self.closing = self._said_goodbye = True
        # After the acknowledgements of what went out under auto ack.
        self.line.when_sent(self._end)

    def _end(self) -> None:
        self.closing = self._said_goodbye = self._is_over = True
        self._stop_login_timer()
        if self._heartbeat is not None:
            self._heartbeat.stop()
        self._stop_delivering()
        if self._session is not None:
            # If a frame is still being worked on, `_work` comes back here afterwards.
            (self._session.leave if self._busy else self._session.close)()
