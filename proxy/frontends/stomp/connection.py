"""A STOMP connection, on any transport: its frames, the login and the ERROR that ends it."""

from __future__ import annotations

from collections.abc import Awaitable, Iterator, Mapping
from contextlib import suppress

from proxy import __version__
from proxy.core.entrance import Entrance
from proxy.core.errors import Invalid, ProxyError
from proxy.frontends.connection import ClientConnection, Line
from proxy.frontends.stomp.conversation import Conversation
from proxy.frontends.stomp.dialects import DIALECTS
from proxy.wire.stomp import VERSIONS, Frame, FrameError, Parser, encode, unescape

_LEAST_BEAT_MS = 250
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


class Connection(ClientConnection):
    __slots__ = ("_conversation", "_frames", "_parser")

    def __init__(self, entrance: Entrance, line: Line) -> None:
        limits = entrance.limits
        # Until the login, a frame has no reason to be larger than its headers.
        self._parser = Parser(2 * limits.header_bytes, limits.header_bytes, limits.header_count)
        self._frames: Iterator[Frame] | None = None
        self._conversation: Conversation | None = None
        super().__init__(entrance, line, self._parser)

    def _advance(self) -> Awaitable[None] | None:
        try:
            while not self.closing:
                if self._frames is None:
                    if not (frames := self._parser.read()):
                        break
                    self._frames = iter(self._tidied(frames))
                if self._conversation is None:
                    (command, headers, _), self._frames = next(self._frames), None
                    return self._log_in(command, headers)
                if (work := self._conversation.handle(self._frames)) is not None:
                    return work
                self._frames = None
        except FrameError as error:
            self.fail(Invalid(str(error)), _naming(error.receipt))
        return None

    def _tidied(self, frames: list[Frame]) -> list[Frame]:
        if self._parser.version == "1.0":
            for _, headers, _ in frames:
                for name in headers.keys() & _PADDED:
                    headers[name] = headers[name].lstrip(" ")
        if self._session is not None and self._session.tracer is not None:
            for command, headers, body in frames:
                self._session.trace("in", command, headers, len(body))
        return frames

    # Logging in

    async def _log_in(self, command: str, headers: dict[str, str]) -> None:
        if command not in ("CONNECT", "STOMP"):
            refusal = Invalid(f"expected CONNECT, got {command[:40]!r}")
            self.fail(refusal, _naming(headers.get("receipt")))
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
        self._stop_login_timer()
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
        self._start_beating(our_beat / 1000, its_beat / 1000, b"\n")

    # The end

    def dismiss(self, error: ProxyError, at_once: bool = False) -> None:
        self.fail(error, {}, at_once)

    def _refuse(self, error: ProxyError) -> None:
        self.fail(error, _naming(self._conversation.receipt if self._conversation else None))

    def fail(self, error: ProxyError, headers: Mapping[str, str], at_once: bool = False) -> None:
        """One ERROR, then the close. Unless `at_once`, earlier sends get their receipts first."""
        self._turn_away(str(error), lambda: self._error_frame(str(error), headers), at_once)

    def _error_frame(self, text: str, headers: Mapping[str, str]) -> bytes:
        body = text.encode(errors="replace") + b"\n"
        shown = {
            "message": text,
            **headers,
            "content-type": "text/plain",
            "content-length": str(len(body)),
        }
        if self._session is not None:
            self._session.trace("out", "ERROR", shown, len(body))
        return encode("ERROR", shown, body, self._parser.version)

    def _stop_delivering(self) -> None:
        if self._conversation is not None:
            self._conversation.stop_delivering()


def _naming(receipt: str | None) -> dict[str, str]:
    return {} if receipt is None else {"receipt-id": receipt}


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
