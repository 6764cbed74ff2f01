"""A small blocking STOMP client, for the commands that send and receive."""

import socket
import ssl
from collections import deque
from collections.abc import Mapping
from pathlib import Path

from proxy.backends.urls import parse_url
from proxy.config import Config, ListenerConfig
from proxy.config.endpoint import is_loopback
from proxy.config.model import STANDARD_PORTS
from proxy.core.errors import Invalid, NotFound, ProxyError, Unavailable
from proxy.wire.stomp import Frame, FrameError, Parser, encode

_CONNECT_SECONDS = 10
_NO_LIMIT = 2**31


def tls_for(listener: ListenerConfig, ca_file: Path | None) -> ssl.SSLContext | None:
    """Over loopback the certificate is not checked: it is for another name, and may be stale."""
    if not (listener.tls or listener.place.kind == "ssl"):
        return None
    context = ssl.create_default_context(cafile=ca_file)
    if is_loopback(listener.place.host or ""):
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context


class StompClient:
    def __init__(
        self, host: str, port: int, tls: ssl.SSLContext | None, login: Mapping[str, str]
    ) -> None:
        self._parser = Parser(_NO_LIMIT, _NO_LIMIT, _NO_LIMIT)
        self._frames: deque[Frame] = deque()
        self._last_words = b""
        try:
            self._socket = socket.create_connection((host, port), _CONNECT_SECONDS)
            if tls:
                self._socket = tls.wrap_socket(self._socket, server_hostname=host)
        except OSError as error:
            raise Unavailable(f"cannot reach a proxy at {host}:{port}: {error}") from None
        self.send("CONNECT", {"accept-version": "1.2", "host": "", **login})
        self.expect("CONNECTED", _CONNECT_SECONDS)
        self._parser.version = "1.2"

    def send(self, command: str, headers: Mapping[str, str], body: bytes = b"") -> None:
        self._write(encode(command, headers, body))

    def send_on_closing(self, command: str, headers: Mapping[str, str]) -> None:
        self._last_words += encode(command, headers)

    def _write(self, data: bytes) -> None:
        self._socket.settimeout(None)
        try:
            self._socket.sendall(data)
        except OSError:
            self.expect("ERROR", _CONNECT_SECONDS)

    def expect(self, wanted: str, seconds: float | None = None) -> Frame:
        """The next frame of this kind. An ERROR frame is raised."""
        self._socket.settimeout(seconds)
        while True:
            while not self._frames:
                self._read(seconds)
            command, headers, body = frame = self._frames.popleft()
            if command == "ERROR":
                summary, detail = headers.get("message", ""), body.decode(errors="replace").strip()
                raise ProxyError(detail if summary in detail else f"{summary} {detail}".strip())
            if command == wanted:
                return frame

    def _read(self, seconds: float | None) -> None:
        try:
            if frames := self._parser.read():
                self._frames += frames
            elif data := self._socket.recv(256 * 1024):
                self._parser.feed(data)
            else:
                raise Unavailable("the proxy closed the connection")
        except TimeoutError:
            raise Unavailable(f"no answer within {seconds:g} s") from None
        except (OSError, FrameError) as error:
            raise Unavailable(f"the connection failed: {error}") from None

    def close(self) -> None:
        """Returns once everything sent so far is safe."""
        self._write(self._last_words + encode("DISCONNECT", {"receipt": "bye"}))
        self.expect("RECEIPT")
        self._socket.close()


def connect_to_url(url: str, ca_file: Path | None, login: dict[str, str]) -> StompClient:
    if not url.startswith(("stomp://", "stomps://")):
        raise Invalid("--url: expected stomp://host:port, or stomps:// for TLS")
    parts = parse_url(url, STANDARD_PORTS["stomp"])
    given = {"login": parts.username, "passcode": parts.password, "host": parts.path}
    tls = ssl.create_default_context(cafile=ca_file) if parts.scheme == "stomps" else None
    return StompClient(*parts.hosts[0], tls, {k: v for k, v in given.items() if v} | login)


def connect_to_configured(
    config: Config, ca_file: Path | None, login: dict[str, str]
) -> StompClient:
    """Use the file's STOMP listener. With no password given, log in as a user whose it shows."""
    listeners = [each for each in config.listeners if each.protocol == "stomp" and each.place.port]
    if not listeners:
        raise NotFound("the configuration has no STOMP listener on a TCP port; give --url")
    listener = min(listeners, key=lambda each: each.tls is not None)
    tenant = config.tenants.get(login.get("host") or config.default_tenant(listener) or "")
    for name, user in tenant.users.items() if tenant else ():
        if user.password and "passcode" not in login and login.get("login", name) == name:
            login = login | {"login": name, "passcode": user.password}
    tls = tls_for(listener, ca_file)
    return StompClient(listener.place.host or "", listener.place.port or 0, tls, login)
