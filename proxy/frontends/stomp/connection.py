"""A STOMP connection's life, on any transport: login, pausing, heart-beats and the end."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import suppress
from typing import Protocol

from proxy import __version__
from proxy.core.clock import cancel, later, soon, spawn
from proxy.core.entrance import Entrance
from proxy.core.errors import Invalid, ProxyError, Unavailable
from proxy.core.session import Session
from proxy.core.settings import MIB
from proxy.frontends.stomp.conversation import Conversation
from proxy.frontends.stomp.dialects import DIALECTS
from proxy.net.heartbeat import Heartbeat
from proxy.wire.stomp import VERSIONS, Frame, FrameError, Parser, encode, unescape

log = logging.getLogger(__name__)

_LEAST_BEAT_MS = 250
_MISSED_BEATS = 3
_UNREAD_BYTES = 1024 * MIB
"""Of output. It is far beyond any prefetch, so only a client that never reads receipts meets it."""
_WAITING_BYTES = 64 * 1024
"""Of input, read ahead while a frame is being worked on."""
# 1.0's own examples put a space after the colon.
_PADDED = (
    "ack",
    "client-id",
    "destination",
    "id",
    "login",
    "message-id",
    "receipt",
    "reply-to",
    "transaction",
)


class Line(Protocol):
    """What carries the frames."""

    protocol: str

    @property
    def backlog(self) -> int:
        """Bytes written that the socket has not taken."""

    def identify(self) -> tuple[str, str | None]:
        """The peer's address, and the name in its verified certificate."""

    def write(self, frames: list[bytes]) -> None: ...

    def when_sent(self, callback: Callable[[], object]) -> None:
        """Call back once the socket has taken all that is written; never, if it fails."""

    def set_reading(self, reading: bool) -> None: ...

    def close(self) -> None:
        """Send what is written, then hang up."""


class Connection:
    __slots__ = (
        "_busy",
        "_conversation",
        "_entrance",
        "_frames",
        "_heartbeat",
        "_is_lost",
        "_login_timer",
        "_parser",
        "_reading",
        "_said_goodbye",
        "_session",
        "_session_reads",
        "closing",
        "line",
        "peer",
        "protocol",
    )

    def __init__(self, entrance: Entrance, line: Line) -> None:
        limits = entrance.limits
        self.line = line
        self.protocol = line.protocol
        self.peer = ""
        self.closing = False
        self._entrance = entrance
        # Until the login, a frame has no reason to be larger than its headers.
        self._parser = Parser(2 * limits.header_bytes, limits.header_bytes, limits.header_count)
        self._frames: Iterator[Frame] | None = None
        self._session: Session | None = None
        self._conversation: Conversation | None = None
        self._heartbeat: Heartbeat | None = None
        self._busy = self._is_lost = self._said_goodbye = False
        self._reading = self._session_reads = True
        self._login_timer = later(limits.login_seconds, self._login_overdue)

    # From the line

    def received(self, data: bytes) -> None:
        if self._heartbeat is not None:
            self._heartbeat.heard = True
        if not self.closing:
            self._parser.feed(data)
            self._work()

    def lost(self) -> None:
        """Frames that arrived before the end are still acted on."""
        self._is_lost = True
        self._work()

    def _work(self) -> None:
        try:
            while not (self._busy or self.closing):
                if self._frames is None:
                    if not (frames := self._parser.read()):
                        break
                    self._frames = iter(self._tidied(frames))
                if self._conversation is None:
                    command, headers, _ = next(self._frames)
                    work: Awaitable[None] | None = self._log_in(command, headers)
                    self._frames = None
                elif (work := self._conversation.handle(self._frames)) is None:
                    self._frames = None
                if work is not None:
                    self._busy = True
                    spawn(self._finish(work))
        except FrameError as error:
            self._refuse(Invalid(str(error)), error.receipt)
        except ProxyError as error:
            self._refuse(error, self._conversation.receipt if self._conversation else None)
        if self._is_lost and not self._busy:
            self._end()
        elif self._busy or not self._reading:
            self._update_reading()

    async def _finish(self, work: Awaitable[None]) -> None:
        try:
            await work
        except ProxyError as error:
            self._refuse(error, self._conversation.receipt if self._conversation else None)
        except Exception:
            self._refuse(ProxyError("internal error"), None)
            raise
        finally:
            self._busy = False
            soon(self._work)

    def _tidied(self, frames: list[Frame]) -> list[Frame]:
        if self._parser.version == "1.0":
            for _, headers, _ in frames:
                for name in headers.keys() & _PADDED:
                    headers[name] = headers[name].lstrip(" ")
        if self._session is not None and self._session.tracer is not None:
            for command, headers, body in frames:
                self._session.trace("in", command, headers, len(body))
        return frames

    def write(self, frames: list[bytes]) -> None:
        if not self._said_goodbye:
            self.line.write(frames)
            if self._heartbeat is not None:
                self._heartbeat.spoke = True
            if self.line.backlog > _UNREAD_BYTES:
                self.fail(Invalid("the client does not read what it is sent"), {}, at_once=True)

    def set_reading(self, reading: bool) -> None:
        self._session_reads = reading
        self._update_reading()

    def _update_reading(self) -> None:
        reading = self._session_reads and not (
            self._busy and self._parser.buffered > _WAITING_BYTES
        )
        if reading != self._reading and not self._is_lost:
            self._reading = reading
            self.line.set_reading(reading)
            if self._heartbeat is not None:
                self._heartbeat.deaf = not reading

    # Logging in

    async def _log_in(self, command: str, headers: dict[str, str]) -> None:
        if command not in ("CONNECT", "STOMP"):
            self._refuse(Invalid(f"expected CONNECT, got {command[:40]!r}"), headers.get("receipt"))
            return
        offered = {each.strip() for each in headers.get("accept-version", "1.0").split(",")}
        if not (common := offered.intersection(VERSIONS)):
            supported = ",".join(VERSIONS)
            self.fail(Invalid(f"accept-version: supported are {supported}"), {"version": supported})
            return
        version, (its_beat, our_beat) = max(common), _heart_beats(headers)
        self.peer, certified = self.line.identify()
        session = self._session = await self._entrance.login(
            self,
            headers.get("host", "").strip(),
            headers.get("login", ""),
            _readings(headers.get("passcode", "")),
            certified,
        )
        if self.closing:
            self._end()
            return
        cancel(self._login_timer)
        if client_id := headers.get("client-id"):
            await session.claim_client_id(client_id)
        self._parser.version = version
        self._parser.allow(self._entrance.limits.frame_bytes)
        dialect = DIALECTS[self._entrance.dialect_of(session)]
        self._conversation = Conversation(self, session, dialect, version)
        answer = {
            "version": version,
            "session": session.id,
            "server": f"mqproxy/{__version__}",
            "heart-beat": f"{our_beat},{its_beat}",
        }
        self.write([encode("CONNECTED", answer)])
        if our_beat or its_beat:
            self._heartbeat = Heartbeat(
                our_beat / 1000, _MISSED_BEATS * its_beat / 1000, self._beat, self._silent
            )

    def _login_overdue(self) -> None:
        self.dismiss(Invalid(f"no login within {self._entrance.limits.login_seconds:g} s"))

    def _beat(self) -> None:
        self.write([b"\n"])

    def _silent(self) -> None:
        self.fail(Unavailable(f"no heart-beat for {_MISSED_BEATS} intervals"), {}, at_once=True)
        self._end()

    # The end

    def dismiss(self, error: ProxyError) -> None:
        self.fail(error, {})

    def _refuse(self, error: ProxyError, receipt: str | None) -> None:
        self.fail(error, {} if receipt is None else {"receipt-id": receipt})

    def fail(self, error: ProxyError, headers: Mapping[str, str], at_once: bool = False) -> None:
        """One ERROR, then the close. Unless `at_once`, earlier sends get their receipts first."""
        if self._said_goodbye or (self.closing and not at_once):
            return
        self.closing = True
        if self._conversation is not None:
            self._conversation.stop_delivering()
        if at_once or self._session is None:
            self._say_error(error, headers)
        else:
            spawn(self._say_error_when_drained(self._session, error, headers))

    async def _say_error_when_drained(
        self, session: Session, error: ProxyError, headers: Mapping[str, str]
    ) -> None:
        await session.drained()
        self._say_error(error, headers)

    def _say_error(self, error: ProxyError, headers: Mapping[str, str]) -> None:
        if not self._said_goodbye:
            text = str(error)
            log.info(
                "client refused",
                extra={"peer": self.peer or self.line.identify()[0], "reason": text},
            )
            body = text.encode(errors="replace") + b"\n"
            shown = {
                "message": text,
                **headers,
                "content-type": "text/plain",
                "content-length": str(len(body)),
            }
            if self._session is not None:
                self._session.trace("out", "ERROR", shown, len(body))
            self.line.write([encode("ERROR", shown, body, self._parser.version)])
            self.hang_up()

    def hang_up(self) -> None:
        if not self._said_goodbye:
            self.closing = self._said_goodbye = True
            # After the acknowledgements of what went out under auto ack.
            self.line.when_sent(self._end)
            self.line.close()

    def _end(self) -> None:
        self.closing = self._said_goodbye = True
        cancel(self._login_timer)
        if self._heartbeat is not None:
            self._heartbeat.stop()
        if self._conversation is not None:
            self._conversation.stop_delivering()
        if self._session is not None:
            self._session.close()


def _heart_beats(headers: Mapping[str, str]) -> tuple[int, int]:
    """Milliseconds between the client's beats, and between ours: what it wished, within reason."""
    figures = [each.strip() for each in (headers.get("heart-beat") or "0,0").split(",")]
    if len(figures) != 2 or not all(each.isdecimal() and len(each) < 13 for each in figures):
        raise Invalid("heart-beat: expected two numbers, as in 10000,10000")
    its, ours = (int(each) and max(int(each), _LEAST_BEAT_MS) for each in figures)
    return its, ours


def _readings(passcode: str) -> list[str]:
    """Some clients escape CONNECT's headers and some pad them, though neither is meant."""
    readings = [passcode, passcode.lstrip(" ")]
    with suppress(KeyError):
        readings.append(unescape(passcode))
    return list(dict.fromkeys(readings))
