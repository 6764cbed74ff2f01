"""One AMQP client connection and its channels."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from twisted.internet.defer import Deferred
from twisted.internet.protocol import Protocol, connectionDone
from twisted.python.failure import Failure

from proxy import __version__
from proxy.backends.rabbitmq.settings import Settings
from proxy.core import errors
from proxy.core.clock import within
from proxy.core.errors import Invalid, ProxyError, Unavailable
from proxy.net.dial import CONNECT_SECONDS, dial
from proxy.net.heartbeat import Heartbeat
from proxy.net.outlet import Outlet, Piece, socket_transport
from proxy.wire import amqp
from proxy.wire.amqp import Ack, AmqpError, Deliver, spec

log = logging.getLogger(__name__)

_FRAME_BYTES = 128 * 1024
# RabbitMQ does not keep a header frame within the agreed size once it has added to it.
_LARGEST_FRAME = 16 * 1024 * 1024
_LARGEST_BODY = 2**31
_CLOSE_SECONDS = 3
_CAPABILITIES = (
    "authentication_failure_close",
    "basic.nack",
    "connection.blocked",
    "consumer_cancel_notify",
    "publisher_confirms",
)
_UNASKED = frozenset({Deliver, Ack, spec.Basic.Nack, spec.Basic.Return, spec.Basic.Cancel})
_REFUSALS = {403: errors.Forbidden, 404: errors.NotFound, 405: errors.Locked, 406: Invalid}


def _ignore(*args: object) -> None:
    pass


class Channel:
    """Requests may be pipelined. The broker refuses one by closing the channel."""

    def __init__(self, connection: Connection, number: int) -> None:
        self.connection = connection
        self.number = number
        self.error: ProxyError | None = None
        self.on_event: Callable[[Any, bytes, bytes], None] = _ignore
        self.on_end: Callable[[ProxyError], None] = _ignore
        """Called when the broker closes the channel or the connection goes."""
        # By the name of the answer, as those to consume and cancel may be overtaken.
        self._waiting: dict[str, list[Deferred[Any] | None]] = {}
        self._closed: Deferred[None] | None = None

    def call(self, method: Any) -> Deferred[Any]:
        reply: Deferred[Any] = Deferred()
        if self.error:
            raise self.error.with_traceback(None)
        self.ask(method, reply)
        return reply

    def ask(self, method: Any, reply: Deferred[Any] | None = None) -> None:
        """Send a request whose answer only matters if it is a refusal."""
        if self.error is None:
            self.connection.send(self.number, method)
            self._waiting.setdefault(method.NAME + "Ok", []).append(reply)

    def round_trip(self) -> Deferred[Any]:
        """Fires once the broker's end of the channel has dealt with all that reached it before."""
        return self.call(spec.Channel.Flow(active=True))

    def close(self) -> Deferred[None]:
        """Fires when the broker has closed it too, or is gone."""
        closed: Deferred[None] = Deferred()
        if self.error is None:
            self._closed = closed
            self.on_event = self.on_end = _ignore
            self.connection.send(self.number, spec.Channel.Close(200, "", 0, 0))
            self._fail(Unavailable("the channel is closed"))
        else:
            closed.callback(None)
        return closed

    def answered(self, method: Any) -> None:
        if isinstance(method, spec.Channel.Close):
            self.connection.send(self.number, spec.Channel.CloseOk())
            if self._closed is None:  # Else the two crossed, and ours is yet to be answered.
                self.end(_refusal(method))
        elif isinstance(method, spec.Channel.CloseOk):
            self.end(Unavailable("the channel is closed"))
        elif waiting := self._waiting.get(method.NAME):
            reply = waiting.pop(0)
            if not waiting:
                del self._waiting[method.NAME]
            if reply:
                reply.callback(method)

    def end(self, error: ProxyError) -> None:
        self.connection.forget(self)
        if self._closed:
            self._closed.callback(None)
        else:
            self._fail(error)

    def _fail(self, error: ProxyError) -> None:
        self.error = error
        waiting = [reply for replies in self._waiting.values() for reply in replies if reply]
        self._waiting.clear()
        self.on_end(error)
        for reply in waiting:
            reply.errback(error)


def _refusal(close: Any) -> ProxyError:
    kind = _REFUSALS.get(close.reply_code, Unavailable)
    if kind is Invalid and "inequivalent" in close.reply_text:
        kind = errors.Conflict
    return kind(f"RabbitMQ: {close.reply_text}")


class Connection(Protocol):
    def __init__(self, settings: Settings, host: str, port: int, role: str) -> None:
        self.address = (host, port)
        self.error: ProxyError | None = None
        self.on_lost: Callable[[ProxyError], None] = _ignore
        self.frame_max = _FRAME_BYTES
        self.blocked = False
        self._settings = settings
        self._role = role
        self._name = f"RabbitMQ at {host}:{port}"
        self._parser = amqp.Parser(_LARGEST_FRAME, _LARGEST_BODY)
        self._channels: dict[int, Channel] = {}
        self._free_numbers: deque[int] = deque()
        self._greeted: Deferred[None] = Deferred()  # the handshake is over, one way or the other
        self._gone: Deferred[None] = Deferred()
        self._outlet: Outlet | None = None
        self._heartbeat: Heartbeat | None = None

    async def open(self) -> None:
        host, port = self.address
        try:
            await dial(host, port, self, self._settings.tls.get(host))
            await within(CONNECT_SECONDS, self._greeted, self._name)
            if self.error:
                raise self.error
        except BaseException:
            self.abort(Unavailable(f"gave up on {self._name}"))
            raise

    async def close(self) -> None:
        self.on_lost = _ignore
        if self.error is None and not self.blocked:
            self.send(0, spec.Connection.Close(200, "", 0, 0))
            with suppress(Unavailable):
                await within(_CLOSE_SECONDS, self._gone, self._name)
        self.abort(Unavailable("the backend is closed"))

    def abort(self, error: ProxyError) -> None:
        if self.error is not None:
            return
        self.error = error
        if self._heartbeat:
            self._heartbeat.stop()
        if self._outlet:
            self._outlet.flush()
            self._outlet.stopProducing()
            socket_transport(self.transport).abortConnection()
        self.on_lost(error)
        for channel in list(self._channels.values()):
            channel.end(error)
        if not self._greeted.called:
            self._greeted.callback(None)
        self._gone.callback(None)

    @property
    def free_channels(self) -> int:
        return len(self._free_numbers)

    def channel(self) -> Channel:
        """A new channel, which can be used at once."""
        if self.error:
            raise Unavailable(str(self.error))
        if not self._free_numbers:
            raise errors.OverLimit(f"{self._name} allows no more channels: raise its channel_max")
        number = self._free_numbers.popleft()
        channel = self._channels[number] = Channel(self, number)
        channel.ask(spec.Channel.Open())
        return channel

    def forget(self, channel: Channel) -> None:
        del self._channels[channel.number]
        self._free_numbers.append(channel.number)

    def send(self, channel: int, method: Any) -> None:
        try:
            frame = amqp.method_frame(channel, method)
        except AmqpError as problem:
            raise Invalid(str(problem)) from None
        if len(frame) > self.frame_max:
            raise Invalid(f"RabbitMQ takes no more than {self.frame_max} bytes of arguments")
        self.write(frame)

    def write(self, *pieces: Piece) -> None:
        if self._outlet:
            self._outlet.write(*pieces)

    def connectionMade(self) -> None:
        self._outlet = Outlet(self.transport)
        self.write(amqp.PROTOCOL_HEADER)
        if self.error:  # It was given up while dialling.
            socket_transport(self.transport).abortConnection()

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        self.abort(Unavailable(f"lost {self._name}: {reason.getErrorMessage()}"))

    def dataReceived(self, data: bytes) -> None:
        if self._heartbeat:
            self._heartbeat.heard = True
        self._parser.feed(data)
        channels = self._channels
        try:
            while commands := self._parser.read():
                for number, method, properties, body in commands:
                    if (channel := channels.get(number)) is None:
                        if not number and self.error is None:
                            self._handle(method)
                    elif type(method) in _UNASKED:
                        channel.on_event(method, properties, body)
                    else:
                        channel.answered(method)
        except AmqpError as problem:
            self.abort(Unavailable(f"{self._name} does not answer in AMQP 0-9-1: {problem}"))

    def _handle(self, method: Any) -> None:
        match method:
            case spec.Connection.Start():
                self._log_in()
            case spec.Connection.Tune():
                self._tune(method)
            case spec.Connection.OpenOk():
                self._greeted.callback(None)
            case spec.Connection.Blocked():
                self.blocked = True
                log.warning("%s holds back all sends: %s", self._name, method.reason)
            case spec.Connection.Unblocked():
                self.blocked = False
                log.info("%s takes sends again", self._name)
            case spec.Connection.Close():
                self.send(0, spec.Connection.CloseOk())
                refused = not self._greeted.called and method.reply_code in (403, 530)
                kind = errors.Unauthorized if refused else Unavailable
                self.abort(kind(f"{self._name}: {method.reply_text!s}"))
            case spec.Connection.CloseOk():
                self.abort(Unavailable("the backend is closed"))

    def _log_in(self) -> None:
        settings = self._settings
        properties = {
            "product": "mqproxy",
            "version": __version__,
            "connection_name": f"mqproxy {settings.tenant} {self._role}",
            "capabilities": dict.fromkeys(_CAPABILITIES, True),
        }
        response = f"\0{settings.username}\0{settings.password}"
        self.send(0, spec.Connection.StartOk(properties, "PLAIN", response, "en_US"))

    def _tune(self, offer: Any) -> None:
        channel_max = offer.channel_max or 65535
        self._free_numbers.extend(range(1, channel_max + 1))
        self.frame_max = min(offer.frame_max or _FRAME_BYTES, _FRAME_BYTES)
        heartbeat = self._settings.options.heartbeat
        self.send(0, spec.Connection.TuneOk(channel_max, self.frame_max, heartbeat))
        self.send(0, spec.Connection.Open(self._settings.virtual_host))
        self._heartbeat = Heartbeat(
            heartbeat / 2,
            heartbeat * 2,
            beat=lambda: self.write(amqp.HEARTBEAT),
            dead=lambda: self.abort(Unavailable(f"{self._name} has stopped sending heartbeats")),
        )
