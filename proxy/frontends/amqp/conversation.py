"""A logged-in connection's commands, each passed to its channel, and whom a refusal ends."""

from __future__ import annotations

from collections.abc import Awaitable, Iterator
from typing import TYPE_CHECKING, Any

from proxy.core.message import Headers
from proxy.core.session import Session
from proxy.frontends.amqp.addresses import ReplyAddresses, Targets
from proxy.frontends.amqp.blocking import Blocking
from proxy.frontends.amqp.channel import Channel
from proxy.frontends.amqp.codes import REFUSALS, closure, name_of
from proxy.frontends.amqp.consuming import Consuming
from proxy.wire.amqp import Ack, AmqpError, Command, Publish, decode_properties, method_frame, spec

if TYPE_CHECKING:
    from proxy.frontends.amqp.connection import Connection


class Conversation:
    __slots__ = (
        "_channels",
        "blocking",
        "capabilities",
        "connection",
        "frame_max",
        "reply_addresses",
        "session",
        "targets",
    )

    def __init__(
        self, connection: Connection, session: Session, frame_max: int, capabilities: frozenset[str]
    ) -> None:
        self.connection = connection
        self.session = session
        self.frame_max = frame_max
        self.capabilities = capabilities
        self.targets = Targets(session)
        self.reply_addresses = ReplyAddresses(session)
        self.blocking = Blocking(self)
        self._channels: dict[int, Channel] = {}

    @property
    def awaits_backend(self) -> bool:
        outboxes = (channel.publishing.outbox for channel in self._channels.values())
        return any(outbox.confirmed < outbox.sent for outbox in outboxes)

    def handle(self, commands: Iterator[Command]) -> Awaitable[None] | None:
        """Act on commands until one needs time, and return its work. The rest wait for that."""
        channels, connection = self._channels, self.connection
        tracing = self.session.tracer is not None
        acknowledging: dict[Consuming, None] = {}
        self.blocking.watch()
        try:
            for number, method, properties, body in commands:
                channel, kind = channels.get(number), type(method)
                if tracing:
                    headers = decode_properties(properties, True)[0] if properties else {}
                    self.trace("in", number, method, headers, len(body))
                if channel is None or channel.closed:
                    work = self._handle_outside_channel(number, method)
                elif kind is Publish:
                    channel.publishing.publish(method, properties, body)
                    continue
                elif kind is Ack:
                    channel.consuming.ack(method)
                    acknowledging[channel.consuming] = None
                    continue
                elif kind is spec.Channel.Close:
                    work = self._close_channel(channel)
                else:
                    channel.consuming.pass_on_acks()
                    work = channel.handle(method)
                if work is not None:
                    return self._guarded(work, channel, method)
                if connection.closing:
                    break
        except REFUSALS as error:
            return self._refuse(error, channel, method)
        finally:
            for consuming in acknowledging:
                consuming.pass_on_acks()
        return None

    async def _guarded(self, work: Awaitable[None], channel: Channel | None, method: Any) -> None:
        try:
            await work
        except REFUSALS as error:
            await self._refuse(error, channel, method)

    async def _refuse(self, error: Exception, channel: Channel | None, method: Any) -> None:
        why = closure(error, method)
        if channel is None or why.ends_connection:
            self.connection.fail(why)
        else:
            await channel.publishing.outbox.drained()
            channel.fail(why)

    def _handle_outside_channel(self, number: int, method: Any) -> Awaitable[None] | None:
        if not number:
            if isinstance(method, spec.Connection.Close):
                return self._close()
            ours = name_of(method).startswith("connection.")
            code = spec.COMMAND_INVALID if ours else spec.CHANNEL_ERROR
            raise AmqpError(f"{name_of(method)} is not expected on channel 0", code)
        if isinstance(method, spec.Channel.CloseOk):
            self._channels.pop(number, None)  # gone already, if the two closes crossed
        elif number in self._channels:  # Whatever was sent before our close arrived is dropped.
            if isinstance(method, spec.Channel.Close):
                del self._channels[number]
                self.say(number, spec.Channel.CloseOk())
        elif isinstance(method, spec.Channel.Open):
            self._channels[number] = Channel(self, number)
            self.say(number, spec.Channel.OpenOk())
        else:
            reason = f"expected channel.open on channel {number}, got {name_of(method)}"
            raise AmqpError(reason, spec.CHANNEL_ERROR)
        return None

    async def _close_channel(self, channel: Channel) -> None:
        """`close-ok` says that every earlier send is safe."""
        channel.consuming.stop()
        await channel.publishing.outbox.drained()
        channel.close()
        del self._channels[channel.number]
        self.say(channel.number, spec.Channel.CloseOk())

    async def _close(self) -> None:
        self.stop_delivering()
        await self.session.drained()
        for channel in self._channels.values():
            channel.close()
        await self.session.vacate()
        self.say(0, spec.Connection.CloseOk())
        self.connection.hang_up()

    def stop_delivering(self) -> None:
        for channel in self._channels.values():
            channel.consuming.stop()

    def say(self, number: int, method: Any) -> None:
        self.connection.write([method_frame(number, method)])
        if self.session.tracer is not None:
            self.trace("out", number, method)

    def trace(
        self,
        direction: str,
        number: int,
        method: Any,
        headers: Headers | None = None,
        size: int = 0,
    ) -> None:
        fields = method._asdict() if hasattr(method, "_asdict") else vars(method)
        shown = {"channel": number, **fields, **(headers or {})}
        self.session.trace(direction, name_of(method), shown, size)
