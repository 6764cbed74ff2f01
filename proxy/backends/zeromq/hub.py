"""The hub: the embedded engine behind a ROUTER socket."""

import ipaddress
import logging
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit
from weakref import WeakValueDictionary

import zmq
from zmq.auth.thread import ThreadAuthenticator

from proxy.backends.embedded.engine import Engine
from proxy.backends.zeromq.curve import DOMAIN, SocketOptions, server_options
from proxy.backends.zeromq.link import Link
from proxy.backends.zeromq.protocol import MAX_FRAME_BYTES, VERSION, Command, decode, encode
from proxy.backends.zeromq.session import Session
from proxy.backends.zeromq.sockets import Watched
from proxy.backends.zeromq.space import Space
from proxy.core.clock import spawn
from proxy.core.errors import Invalid, OverLimit, ProxyError

log = logging.getLogger(__name__)

MAX_SESSIONS = 4096
PREFIX = re.compile(r"[A-Za-z0-9._-]{0,64}")
_UNREAD_MESSAGES = 100_000
_LINGER_MS = 500


class Listeners:
    """Binds the hub's sockets: on loopback, or else encrypted and for known keys only."""

    def __init__(self, key_file: Path | None, client_keys: Path | None) -> None:
        self._security = server_options(key_file) if key_file else {}
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._sockets: list[Watched] = []
        self._authenticator = None
        if client_keys:
            self._authenticator = ThreadAuthenticator(self._context)
            self._authenticator.start()
            self._authenticator.configure_curve(DOMAIN, client_keys)

    def bind(
        self,
        kind: int,
        endpoint: str,
        options: SocketOptions,
        received: Callable[[list[list[bytes]]], object],
        peers_changed: Callable[[int], object] | None = None,
    ) -> Watched:
        if not self._security and not _is_loopback(endpoint):
            raise Invalid(
                f"{endpoint} is not tcp:// with a loopback IP address; "
                "to listen there, give --key-file and --client-keys"
            )
        socket = self._context.socket(kind)
        for option, value in (options | self._security).items():
            socket.set(option, value)
        socket.ipv6 = "[" in endpoint
        watched = Watched(socket, received)
        self._sockets.append(watched)
        if peers_changed:
            events = zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED
            watched.monitor(events, lambda it: peers_changed(1 if it == zmq.EVENT_ACCEPTED else -1))
        try:
            socket.bind(endpoint)
        except zmq.ZMQError as problem:
            raise Invalid(
                f"cannot listen on {endpoint}: {zmq.strerror(problem.errno or 0)}"
            ) from None
        return watched

    def close(self) -> None:
        for socket in self._sockets:
            socket.close(_LINGER_MS)
        if self._authenticator:
            self._authenticator.stop()
        self._context.term()


def _is_loopback(endpoint: str) -> bool:
    try:
        parts = urlsplit(endpoint)
        address = ipaddress.ip_address(parts.hostname or "")
    except ValueError:
        return False
    return parts.scheme == "tcp" and address.is_loopback and parts.username is None


class Hub:
    def __init__(self, engine: Engine, listeners: Listeners, endpoint: str, timeout: float) -> None:
        self._engine = engine
        self._timeout = timeout
        self._sessions: dict[bytes, Session] = {}
        self._spaces: WeakValueDictionary[str, Space] = WeakValueDictionary()
        options: SocketOptions = {
            zmq.ROUTER_MANDATORY: 1,
            zmq.MAXMSGSIZE: MAX_FRAME_BYTES,
            zmq.SNDHWM: _UNREAD_MESSAGES,
        }
        self._socket = listeners.bind(zmq.ROUTER, endpoint, options, self._received)

    def space(self, prefix: str) -> Space:
        return self._spaces.setdefault(prefix, Space(self._engine, prefix))

    def close(self) -> None:
        self._socket.pause()
        for peer, session in list(self._sessions.items()):
            self._end(peer, session.link, "it is shutting down")

    def _received(self, messages: list[list[bytes]]) -> None:
        for peer, *frames in messages:
            session = self._sessions.get(peer)
            link = session.link if session else self._new_link(peer)
            link.silent_beats = 0
            try:
                for command in decode(frames):
                    if session is None:
                        session = self._greet(peer, link, command)
                    elif link.open:
                        session.obey(command)
            except ProxyError as error:
                self._end(peer, link, str(error))

    def _new_link(self, peer: bytes) -> Link:
        link: Link = Link(self._socket, [peer], lambda reason: self._end(peer, link, reason))
        return link

    def _greet(self, peer: bytes, link: Link, command: Command) -> Session:
        if command.name != "hello":
            raise Invalid("there is no session; the first command must be hello")
        if command.arguments[:1] != [VERSION]:
            raise Invalid(f"this hub speaks version {VERSION} of the protocol only")
        prefix = command.arguments[-1]
        if not isinstance(prefix, str) or not PREFIX.fullmatch(prefix):
            raise Invalid(f"hello: a prefix must match {PREFIX.pattern}")
        if len(self._sessions) >= MAX_SESSIONS:
            raise OverLimit(f"the hub serves at most {MAX_SESSIONS} connections")
        session = Session(link, self.space(prefix), partial(self._end, peer, link))
        self._sessions[peer] = session
        link.send(encode("ok", command.id, (self._timeout,)))
        link.keep_alive(self._timeout)
        return session

    def _end(self, peer: bytes, link: Link, reason: str | None) -> None:
        if not link.open:
            return
        if reason:
            link.send(encode("bye", 0, (reason,)))
        link.close()
        if session := self._sessions.pop(peer, None):
            if reason:
                log.warning("dropped a proxy: %s", reason)
            spawn(session.release())
