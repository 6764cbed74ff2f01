"""An AMQP connection: its commands, the handshake and the close."""

from __future__ import annotations

from collections.abc import Awaitable, Iterator
from typing import Any

from twisted.internet.interfaces import IDelayedCall

from proxy.core.clock import cancel, later
from proxy.core.entrance import Entrance
from proxy.core.errors import ProxyError, Unauthorized, Unavailable
from proxy.frontends.amqp import handshake
from proxy.frontends.amqp.codes import Closure, closure, name_of
from proxy.frontends.amqp.conversation import Conversation
from proxy.frontends.connection import ClientConnection, Line
from proxy.wire.amqp import (
    HEARTBEAT,
    PROTOCOL_HEADER,
    AmqpError,
    Command,
    Greeting,
    Parser,
    WrongProtocol,
    method_frame,
    spec,
)

_EARLY_CHANNELS = 8
"""For a client that does not wait for `open-ok`. Each may hold a frame of a stranger's."""
_CLOSE_OK = method_frame(0, spec.Connection.CloseOk())
_CLOSE_OK_SECONDS = 3


class Connection(ClientConnection):
    __slots__ = (
        "_commands",
        "_conversation",
        "_expected",
        "_farewell",
        "_introduction",
        "_parser",
        "_tuning",
    )

    _introduction: handshake.Introduction
    _tuning: handshake.Tuning

    def __init__(self, entrance: Entrance, line: Line) -> None:
        # Until the login, a body has no reason to be large.
        self._parser = Parser(handshake.FRAME_MAX, entrance.limits.header_bytes, server=True)
        self._parser.channel_max = _EARLY_CHANNELS
        self._commands: Iterator[Command] | None = None
        self._expected: Any = Greeting  # the next step of the handshake
        self._conversation: Conversation | None = None
        self._farewell: IDelayedCall | None = None
        super().__init__(entrance, line, self._parser)

    def _advance(self) -> Awaitable[None] | None:
        try:
            while not self.closing:
                if self._commands is None:
                    if not (commands := self._parser.read()):
                        break
                    self._commands = iter(commands)
                handle = self._conversation.handle if self._conversation else self._shake_hands
                if (work := handle(self._commands)) is not None:
                    return work
                self._commands = None
        except WrongProtocol as error:
            self._turn_away(str(error), lambda: PROTOCOL_HEADER, at_once=True)
        except AmqpError as error:
            self.fail(closure(error))
        return None

    def set_reading(self, reading: bool) -> None:
        super().set_reading(reading)
        if self._conversation is not None:
            self._conversation.blocking.set_reading(reading)

    # The handshake

    def _shake_hands(self, commands: Iterator[Command]) -> Awaitable[None] | None:
        for number, method, _, _ in commands:
            if isinstance(method, spec.Connection.Close):
                self.write([_CLOSE_OK])
                self.hang_up()
                break
            if number or type(method) is not self._expected:
                reason = f"expected {name_of(self._expected)}, got {name_of(method)}"
                raise AmqpError(reason, spec.CHANNEL_ERROR if number else spec.COMMAND_INVALID)
            self.peer, certified = self.line.identify()
            if isinstance(method, Greeting):
                self.write([method_frame(0, handshake.start(bool(certified)))])
                self._expected = spec.Connection.StartOk
            elif isinstance(method, spec.Connection.StartOk):
                self._introduction = handshake.read_introduction(method, bool(certified))
                self.write([method_frame(0, handshake.TUNE)])
                self._expected = spec.Connection.TuneOk
            elif isinstance(method, spec.Connection.TuneOk):
                self._tuning = handshake.read_tuning(method)
                self._expected = spec.Connection.Open
            else:
                return self._log_in(method, certified)
        return None

    async def _log_in(self, method: Any, certified: str | None) -> None:
        """Only now is the tenant known, and with it the users."""
        (username, passwords, capabilities), tuning = self._introduction, self._tuning
        del self._introduction
        try:
            self._session = await self._entrance.login(
                self, method.virtual_host, username, passwords, certified
            )
        except (Unauthorized, Unavailable) as error:
            self.fail(closure(error, method))
            return
        except ProxyError as error:
            self.fail(closure(AmqpError(str(error), spec.NOT_ALLOWED), method))
            return
        if self.closing:
            self._end()
            return
        self._stop_login_timer()
        self._parser.channel_max, self._parser.frame_max = tuning.channel_max, tuning.frame_max
        self._parser.body_bytes = self._entrance.limits.frame_bytes
        self._conversation = Conversation(self, self._session, tuning.frame_max, capabilities)
        self.write([method_frame(0, spec.Connection.OpenOk())])
        self._start_beating(tuning.heartbeat / 2, tuning.heartbeat, HEARTBEAT)

    # The end

    def dismiss(self, error: ProxyError, at_once: bool = False) -> None:
        self.fail(closure(AmqpError(str(error), spec.CONNECTION_FORCED)), at_once)

    def _refuse(self, error: ProxyError) -> None:
        self.fail(closure(error))

    def fail(self, why: Closure, at_once: bool = False) -> None:
        """Unless `at_once`, earlier sends get their confirms first."""
        self._turn_away(why.reply_text, lambda: self._close_frame(why), at_once)

    def _close_frame(self, why: Closure) -> bytes:
        if self._session is not None:
            self._session.trace("out", "connection.close", why._asdict(), 0)
        return method_frame(0, spec.Connection.Close(*why))

    def _leave(self) -> None:
        """Wait for `close-ok`: hanging up on a client in mid-write could cost it the reason."""
        if self._expected is Greeting:
            self.hang_up()
        else:
            self._fall_silent()
            self._farewell = later(_CLOSE_OK_SECONDS, self.line.close)

    def received(self, data: bytes) -> None:
        if self._farewell is None:
            super().received(data)
        elif data.endswith(_CLOSE_OK):  # unparsed, as a bad frame may be what we closed over
            self.line.close()

    def lost(self) -> None:
        super().lost()
        cancel(self._farewell)

    def _stop_delivering(self) -> None:
        if self._conversation is not None:
            self._conversation.stop_delivering()
