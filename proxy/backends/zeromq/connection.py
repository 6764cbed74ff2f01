"""A proxy's connection to the hub. It is used once: a lost one is replaced, never resumed."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import zmq
from twisted.internet.defer import Deferred

from proxy.backends.zeromq.curve import SocketOptions
from proxy.backends.zeromq.link import Link
from proxy.backends.zeromq.protocol import MAX_FRAME_BYTES, Command, decode, encode, read_error
from proxy.backends.zeromq.sockets import Watched
from proxy.core.errors import Invalid, ProxyError, Unauthorized, Unavailable

_HANDSHAKE_HINT = "check that it is a hub, and that hub_key_file is set to its key if it has one"
_FAILURES: dict[int, tuple[type[ProxyError], str]] = {
    zmq.EVENT_CLOSED: (Unavailable, "cannot connect"),
    zmq.EVENT_DISCONNECTED: (Unavailable, "the connection was closed"),
    zmq.EVENT_HANDSHAKE_FAILED_AUTH: (Unauthorized, "the key in key_file was refused"),
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL: (Unavailable, f"no handshake; {_HANDSHAKE_HINT}"),
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL: (Unavailable, f"no handshake; {_HANDSHAKE_HINT}"),
}


class Connection:
    def __init__(self, host: str, port: int, keys: SocketOptions) -> None:
        self.lost: Callable[[ProxyError], None] | None = None
        self.feeds: dict[int, Callable[[Command], None]] = {}
        self.new_id = itertools.count(1).__next__
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        self.name = f"the ZeroMQ hub at {address}"
        self._calls: dict[int, Deferred[Any]] = {}
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        options: SocketOptions = {
            zmq.RECONNECT_IVL: -1,
            zmq.SNDHWM: 0,  # the core bounds what is unconfirmed
            zmq.MAXMSGSIZE: MAX_FRAME_BYTES,
            zmq.IPV6: ":" in host,
        }
        for option, value in (options | keys).items():
            socket.set(option, value)
        self._socket = Watched(socket, self._received)
        self._socket.monitor(sum(_FAILURES), self._failed)
        self.link = Link(self._socket, [], self._broke)
        try:
            socket.connect(f"tcp://{address}")
        except zmq.ZMQError as problem:
            self.close()
            raise Invalid(f"{self.name}: {problem}") from None

    def call(
        self, name: str, *arguments: Any, id_: int = 0, attachments: Sequence[bytes] = ()
    ) -> Deferred[Any]:
        id_ = id_ or self.new_id()
        answer: Deferred[Any] = Deferred()
        try:
            if not self.link.open:
                raise Unavailable(f"{self.name} is not connected")
            self.link.send(encode(name, id_, arguments, attachments))
            self._calls[id_] = answer
        except ProxyError as error:
            answer.errback(error)
        return answer

    def tell(self, name: str, *arguments: Any) -> None:
        self.link.send(encode(name, 0, arguments))

    def close(self, error: ProxyError | None = None) -> None:
        if not self.link.open:
            return
        self.link.close()
        self._socket.close()
        self.feeds.clear()
        calls, self._calls = self._calls, {}
        if error and self.lost:
            self.lost(error)
        for answer in calls.values():
            if not answer.called:
                answer.errback(error or Unavailable(f"{self.name} is not connected"))

    def _failed(self, event: int) -> None:
        self._socket.doRead()  # The hub may have said why.
        kind, reason = _FAILURES[event]
        self.close(kind(f"{self.name}: {reason}"))

    def _broke(self, reason: str) -> None:
        self.close(Unavailable(f"{self.name}: {reason}"))

    def _received(self, messages: list[list[bytes]]) -> None:
        self.link.silent_beats = 0
        try:
            for frames in messages:
                for command in decode(frames):
                    self._obey(command)
        except Invalid as error:
            self._broke(str(error))
        except Exception:
            # Going on would skip what came with it; a new connection gets that again.
            self._broke("its answer could not be handled")
            raise

    def _obey(self, command: Command) -> None:
        if command.name == "bye":
            self._broke(command.arguments[0])
        elif command.name == "mark":
            self.tell("credit", *command.arguments)
        elif command.name not in ("ok", "error"):
            if feed := self.feeds.get(command.id):
                feed(command)
        elif (answer := self._calls.pop(command.id, None)) and not answer.called:
            if command.name == "ok":
                answer.callback(command.arguments[0])
            else:
                answer.errback(read_error(command.arguments))
