"""Turns bytes, split anywhere, into whole commands."""

import io
import struct
from typing import Any, NamedTuple, TypeAlias

from pika import spec

from proxy.wire.amqp.errors import AmqpError, WrongProtocol
from proxy.wire.amqp.frames import FRAME_OVERHEAD, PROTOCOL_HEADER, Deliver, Publish, decode_method

Command: TypeAlias = tuple[int, Any, bytes, bytes]
"""Channel, method, encoded properties and body. The last two are empty without content."""

_FRAME = struct.Struct(">BHI")
_CONTENT_HEADER = struct.Struct(">HxxQ")
_WITH_CONTENT = frozenset({Publish, Deliver, spec.Basic.Return, spec.Basic.GetOk})
_BODIES_AT_ONCE = 4
_BAD_END = "a frame does not end where its length says"


class Greeting(NamedTuple):
    """Stands for a method: the client has sent the protocol header."""


class Oversized(NamedTuple):
    """Stands for a method whose body is past the limit. The body is skipped as it arrives."""

    size: int


class _Content:
    """A message whose body comes in several frames, or in a later read."""

    __slots__ = ("body", "method", "missing", "properties")

    def __init__(self, method: Any, properties: bytes, size: int, keep: bool) -> None:
        self.method = method
        self.properties = properties
        self.missing = size
        self.body = io.BytesIO() if keep else None


class Parser:
    """Heartbeats are checked and dropped: any bytes at all show that the peer lives.

    Set `frame_max` and `channel_max` once they are agreed. Unfinished messages on all channels
    together may hold four times `body_bytes`, plus a frame each.
    """

    def __init__(self, frame_max: int, body_bytes: int, *, server: bool = False) -> None:
        self.frame_max = frame_max
        self.channel_max = 65535
        self.body_bytes = body_bytes
        self._wants_greeting = server
        self._chunks: list[bytes] = []
        self._size = 0
        self._needed = 1  # bytes that must be there before another look is worth it
        self._announced: dict[int, Any] = {}  # by channel, a method that awaits its header
        self._contents: dict[int, _Content] = {}
        self._held = 0
        self._body_frame: tuple[int, int] | None = None  # an unfinished one's channel and rest
        self._error: AmqpError | None = None

    @property
    def buffered(self) -> int:
        """Bytes that were fed and are not yet part of a whole command."""
        return self._size + self._held

    def feed(self, data: bytes) -> None:
        self._chunks.append(data)
        self._size += len(data)

    def read(self) -> list[Command]:
        """The next whole commands. Call until it gives none.

        It stops before a bad frame, for which the next call, and each later one, raises.
        """
        commands: list[Command] = []
        if self._error is None and self._size >= self._needed:
            data = b"".join(self._chunks)
            try:
                rest = data[self._parse(data, commands) :]
            except AmqpError as error:
                self._error, rest = error, b""
            self._chunks = [rest] if rest else []
            self._size = len(rest)
        if self._error is not None and not commands:
            raise self._error
        return commands

    def _parse(self, data: bytes, commands: list[Command]) -> int:
        if self._wants_greeting:
            return self._greet(data, commands)
        at, size = 0, len(data)
        announced, contents, room = self._announced, self._contents, self.frame_max - FRAME_OVERHEAD
        largest_whole = min(room, self.body_bytes)
        if self._body_frame:
            at = self._read_body_frame(*self._body_frame, data, 0, commands)
        self._needed = _FRAME.size
        while size - at >= 7:
            kind, channel, length = _FRAME.unpack_from(data, at)
            if length > room:
                raise self._too_long(data[at : at + 4], length)
            start = at + 7
            if kind == 3:
                at = self._read_body_frame(channel, length, data, start, commands)
                continue
            end = start + length
            if end >= size:
                self._needed = length + FRAME_OVERHEAD
                break
            if data[end] != 0xCE:
                raise AmqpError(_BAD_END)
            at = end + 1
            if kind == 1:
                if channel in announced or channel in contents:
                    raise AmqpError("a method came in place of content", spec.UNEXPECTED_FRAME)
                if channel > self.channel_max:
                    raise AmqpError(f"channel {channel} is past the limit", spec.NOT_ALLOWED)
                method = decode_method(data[start:end])
                if type(method) in _WITH_CONTENT:
                    announced[channel] = method
                else:
                    commands.append((channel, method, b"", b""))
            elif kind == 2:
                method = announced.pop(channel, None)
                if method is None or length < 14:
                    raise AmqpError("a stray or short content header", spec.UNEXPECTED_FRAME)
                class_id, body_size = _CONTENT_HEADER.unpack_from(data, start)
                if class_id != 60:
                    raise AmqpError("content of another class than basic", spec.UNEXPECTED_FRAME)
                properties = data[start + 12 : end]
                end = at + 7 + body_size
                if not body_size:
                    commands.append((channel, method, properties, b""))
                elif (
                    end < size
                    and body_size <= largest_whole
                    and _FRAME.unpack_from(data, at) == (3, channel, body_size)
                    and data[end] == 0xCE
                ):  # The whole body is in the next frame, so there is nothing to assemble.
                    commands.append((channel, method, properties, data[at + 7 : end]))
                    at = end + 1
                else:
                    self._begin_body(channel, method, properties, body_size, commands)
            elif kind != 8 or channel or length:
                raise AmqpError(f"a frame of type {kind} makes no sense here")
        if self._body_frame:
            self._needed = 1
        return at

    def _greet(self, data: bytes, commands: list[Command]) -> int:
        if not PROTOCOL_HEADER.startswith(data[:8]):
            raise WrongProtocol("the client does not speak AMQP 0-9-1")
        if len(data) < 8:
            return 0
        self._wants_greeting = False
        commands.append((0, Greeting(), b"", b""))
        return 8

    def _too_long(self, head: bytes, length: int) -> AmqpError:
        if head == PROTOCOL_HEADER[:4]:
            return WrongProtocol("the peer wants another version of AMQP")
        size = length + FRAME_OVERHEAD
        return AmqpError(f"a frame of {size} bytes is past the limit of {self.frame_max}")

    def _begin_body(
        self, channel: int, method: Any, properties: bytes, size: int, commands: list[Command]
    ) -> None:
        keep = size <= self.body_bytes
        self._contents[channel] = _Content(method, properties, size, keep)
        if not keep:
            commands.append((channel, Oversized(size), b"", b""))

    def _read_body_frame(
        self, channel: int, length: int, data: bytes, start: int, commands: list[Command]
    ) -> int:
        """Take as much as has come, so that a body is copied once. Says where that ends."""
        content = self._contents.get(channel)
        if content is None:
            raise AmqpError("a stray body frame", spec.UNEXPECTED_FRAME)
        if length > content.missing:
            raise AmqpError("a body is longer than its header says")
        end = start + length
        part = memoryview(data)[start:end]
        content.missing -= len(part)
        if content.body is not None:
            self._held += content.body.write(part)
        if end >= len(data):
            self._body_frame = (channel, length - len(part))
            return len(data)
        self._body_frame = None
        if data[end] != 0xCE:
            raise AmqpError(_BAD_END)
        if not content.missing:
            del self._contents[channel]
            if content.body is not None:
                body = content.body.getvalue()
                self._held -= len(body)
                commands.append((channel, content.method, content.properties, body))
        elif self._held > _BODIES_AT_ONCE * self.body_bytes:
            raise AmqpError("too many unfinished messages at once", spec.RESOURCE_ERROR)
        return end + 1
