"""One STOMP 1.2 connection to the broker."""

from __future__ import annotations

import itertools
import re
import socket
import sys
from collections.abc import Callable, Mapping

from OpenSSL import SSL
from twisted.internet.defer import Deferred
from twisted.internet.protocol import Protocol, connectionDone
from twisted.python.failure import Failure

from proxy.backends.activemq.reader import FrameReader
from proxy.core.clock import cancel, later
from proxy.core.errors import Forbidden, Invalid, OverLimit, ProxyError, Unauthorized, Unavailable
from proxy.net.outlet import Outlet, socket_transport
from proxy.wire.stomp import Frame, FrameError, encode, unescape

_TICKS_PER_BEAT = 2
_SILENT_TICKS = 5
_DENIED = re.compile(r"not authorized|does not have permission|Security", re.IGNORECASE)
_BAD_LOGIN = re.compile(r"password|validate user|Security|authenticat", re.IGNORECASE)
_FULL = re.compile(r"is full|Limit.*reached", re.IGNORECASE)


class Refused(Unavailable):
    """The broker sent an ERROR frame. Whether that is final is for the caller to find out."""

    def final(self) -> ProxyError:
        text = str(self)
        kind = Forbidden if _DENIED.search(text) else OverLimit if _FULL.search(text) else Invalid
        return kind(text)


class Inbox:
    """Collects the frames of one or more subscriptions, and calls `arrived` once a read."""

    __slots__ = ("arrived", "frames")

    def __init__(self, arrived: Callable[[], object]) -> None:
        self.arrived = arrived
        self.frames: list[Frame] = []

    def take(self) -> list[Frame]:
        frames, self.frames = self.frames, []
        return frames


class Connection(Protocol):
    def __init__(self, peer: str, heartbeat_seconds: float) -> None:
        self.error: ProxyError | None = None
        self.lost: Callable[[ProxyError], None] = lambda error: None
        self.session = ""  # the broker's name for this connection
        self._peer = peer
        self._beat_seconds = heartbeat_seconds
        self._reader = FrameReader()
        self._ids = map(str, itertools.count(1))
        self._inboxes: dict[str, Inbox] = {}
        self._waiting: dict[str, Deferred[Frame]] = {}
        self._silent_ticks = 0

    def connectionMade(self) -> None:
        self._outlet = Outlet(self.transport)
        self._socket = socket_transport(self.transport).getHandle()
        self._timer = later(self._beat_seconds / _TICKS_PER_BEAT, self._tick)

    async def log_in(self, headers: Mapping[str, str]) -> str:
        """Returns what the server calls itself."""
        beat = round(self._beat_seconds * 1000)
        # Promise far fewer beats than are sent: Classic allows no lateness at all.
        offer = {"accept-version": "1.2", "heart-beat": f"{6 * beat},{beat}"}
        self.write(encode("CONNECT", {**offer, **headers}))
        try:
            _, answer, _ = await self.expect("connected")
        except Refused as refusal:
            if _BAD_LOGIN.search(str(refusal)):
                raise Unauthorized(f"{self._peer} refused the user name or password") from None
            raise
        self.session = answer.get("session", "")
        return answer.get("server", "")

    def new_id(self) -> str:
        return next(self._ids)

    def write(self, *pieces: bytes) -> None:
        self._outlet.write(*pieces)

    def expect(self, key: str) -> Deferred[Frame]:
        """Fires with the receipt or the `answer` of this key, or fails with the connection."""
        if self.error:
            raise Unavailable(str(self.error))

        def forget(_: object) -> None:
            self._waiting.pop(key, None)

        waiter = self._waiting[key] = Deferred(forget)
        return waiter

    def answer(self, key: str, frame: Frame) -> None:
        if waiter := self._waiting.pop(key, None):
            waiter.callback(frame)

    def request(self, command: str, headers: Mapping[str, str]) -> Deferred[Frame]:
        receipt = self.new_id()
        self.write(encode(command, {**headers, "receipt": receipt}))
        return self.expect(receipt)

    async def subscribe(self, id_: str, headers: Mapping[str, str], inbox: Inbox) -> None:
        self._inboxes[id_] = inbox
        try:
            await self.request("SUBSCRIBE", {**headers, "id": id_})
        except Refused:
            self._inboxes.pop(id_, None)
            raise

    def unsubscribe(self, id_: str) -> None:
        if self._inboxes.pop(id_, None):
            self.write(encode("UNSUBSCRIBE", {"id": id_}))

    async def round_trip(self) -> None:
        """Return once the broker has acted on all that was written."""
        receipt = self.new_id()
        self.write(encode("BEGIN", {"transaction": "sync"}))
        self.write(encode("ABORT", {"transaction": "sync", "receipt": receipt}))
        await self.expect(receipt)

    def disconnect(self) -> Deferred[Frame]:
        """Fires when the broker has taken back what was out."""
        # Artemis counts a failed delivery if a connection ends with a subscription open.
        for id_ in list(self._inboxes):
            self.unsubscribe(id_)
        return self.request("DISCONNECT", {})

    def drop(self, error: ProxyError) -> None:
        if self.error:
            return
        self.error = error
        cancel(self._timer)
        self._outlet.stopProducing()
        socket_transport(self.transport).abortConnection()
        self._inboxes.clear()
        self.lost(error)
        while self._waiting:
            self._waiting.pop(next(iter(self._waiting))).errback(self.error)

    def dataReceived(self, data: bytes) -> None:
        self._silent_ticks = 0
        if sys.platform == "linux":
            # Classic sends nothing more until this is acknowledged, which could take 40 ms.
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        try:
            for frames in self._reader.read(data):
                self._sort(frames)
        except FrameError as error:
            self.drop(Unavailable(f"{self._peer} sent something that is not STOMP: {error}"))

    def _sort(self, frames: list[Frame]) -> None:
        inboxes = self._inboxes
        filled: dict[Inbox, None] = {}
        others = []
        for frame in frames:
            if frame[0] != "MESSAGE":
                others.append(frame)
            elif inbox := inboxes.get(frame[1].get("subscription", "")):
                inbox.frames.append(frame)
                filled[inbox] = None
        for inbox in filled:
            inbox.arrived()
        for frame in others:
            command, headers, body = frame
            key = "connected" if command == "CONNECTED" else headers.get("receipt-id", "")
            if command != "ERROR":
                self.answer(key, frame)
            elif waiter := self._waiting.pop(key, None):
                waiter.errback(_refusal(headers, body))
            else:
                self.drop(_refusal(headers, body))

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        if reason.check(SSL.Error) or "Verification" in type(reason.value).__name__:
            self.drop(Unavailable(f"TLS with {self._peer} failed: certificate? {reason.value}"))
        else:
            self.drop(Unavailable(f"{self._peer} closed the connection"))

    def _tick(self) -> None:
        self._silent_ticks += 1
        if self._silent_ticks > _SILENT_TICKS:
            self.drop(Unavailable(f"{self._peer} has fallen silent"))
        else:
            self.write(b"\n")
            self._timer = later(self._beat_seconds / _TICKS_PER_BEAT, self._tick)


def _refusal(headers: Mapping[str, str], body: bytes) -> Refused:
    try:
        summary = unescape(headers.get("message", ""))
    except KeyError:  # Before the login, headers are not escaped.
        summary = headers["message"]
    # Artemis quotes the whole message in its summary, and may give the cause only in the body.
    summary = summary.partition("CoreMessage[")[0]
    detail = body.decode(errors="replace").partition("\n")[0]
    text = detail if summary in detail else f"{summary} {detail}".strip()
    return Refused(f"the broker said: {text[:400]}")
