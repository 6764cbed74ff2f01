"""Frames from a broker.

A MESSAGE has a dozen headers that nobody reads, and mostly the same names as the one before it. So
its head is only cut into fields, and where each header lies is worked out once for all like it.
"""

import re
from collections.abc import Callable
from operator import itemgetter
from typing import Any, TypeAlias

from proxy.wire.stomp import Frame, FrameError

ABSENT = -1
"""The place of a header that is not there. Its field is empty."""

_LINE_END = 10
_FRAME_END = len(b"\0\n")
_LONG_BODY = "a body is longer than its content-length"
_REMEMBERED_BYTES = 256 * 1024
_find_blank_line = re.compile(b"\n\n").search
_may_start_frame = re.compile(rb"[A-Z]*(\n|\Z)").match


class Shape:
    """Where the values lie among the fields of a frame that has these header names."""

    __slots__ = ("length", "places", "plan", "subscription")

    def __init__(self, names: list[str]) -> None:
        self.places: dict[str, int] = {}
        for number, name in enumerate(names, 1):
            self.places.setdefault(name, 2 * number)
        self.length = self.places.get("content-length", ABSENT)
        self.subscription = self.places.get("subscription", ABSENT)
        self.plan: Any = None  # the codec's own

    def getter(self, *names: str) -> Callable[[list[str]], tuple[str, ...]]:
        return itemgetter(*[self.places.get(name, ABSENT) for name in names])


RawFrame: TypeAlias = tuple[Shape, list[str], bytes, int]
"""Shape, fields, body, and size on the wire.

The fields are the command, then names and values in turn, then an empty one. They stay escaped:
an ack id goes back as it came.
"""


def header(frame: RawFrame, name: str) -> str:
    """Empty if there is none."""
    return frame[1][frame[0].places.get(name, ABSENT)]


def spelled_out(frame: RawFrame) -> Frame:
    shape, fields, body, _ = frame
    return fields[0], {name: fields[place] for name, place in shape.places.items()}, body


class FrameReader:
    def __init__(self) -> None:
        self._chunks: list[bytes | memoryview] = []
        self._begun: RawFrame | None = None  # lacks only its body, of which those are the start
        # What the unfinished frame still lacks: a number of bytes, or None for its closing NUL.
        self._missing: int | None = 0
        self._shapes: dict[str, Shape] = {}
        self._remembered = 0

    def read(self, data: bytes) -> list[RawFrame]:
        """The frames that `data` completes. Raises `FrameError`."""
        if self._missing is not None:
            self._missing -= len(data)
        elif 0 in data:
            self._missing = 0
        if self._missing is None or self._missing > 0:
            self._chunks.append(data)
            return []
        try:
            if self._begun is None:
                return self._parse(b"".join([*self._chunks, data]), 0, [])
            end = len(data) + self._missing - 1
            if data[end]:
                raise FrameError(_LONG_BODY)
            shape, fields, _, size = self._begun
            body = b"".join([*self._chunks, memoryview(data)[:end]])
            return self._parse(data, end + 1, [(shape, fields, body, size)])
        except ValueError:
            raise FrameError("a head is not UTF-8, or its content-length is no number") from None

    def _parse(self, data: bytes, start: int, frames: list[RawFrame]) -> list[RawFrame]:
        shapes, size = self._shapes, len(data)
        self._begun, self._missing = None, 0
        while start < size:
            if data[start] == _LINE_END:
                start += 1
                continue
            if (blank_line := _find_blank_line(data, start)) is None:
                if not _may_start_frame(data, start):
                    raise FrameError("it starts with no command")
                break
            head_end, body_start = blank_line.span()
            # A NUL in a native producer's header is written just as it is.
            head = data[start:head_end].decode().replace("\0", "\ufffd")
            fields = head.replace(":", "\n").split("\n")
            shape = shapes.get(":".join(fields[1::2]))
            if shape is None:
                shape, fields = self._learn(head)
            fields.append("")
            if length := fields[shape.length]:
                end = body_start + abs(int(length))
                if end >= size:
                    self._begun = shape, fields, b"", end + _FRAME_END - start
                    self._missing, start = end + 1 - size, body_start
                    break
                if data[end]:
                    raise FrameError(_LONG_BODY)
            elif (end := data.find(0, body_start)) < 0:
                self._missing = None
                break
            frames.append((shape, fields, data[body_start:end], end + _FRAME_END - start))
            start = end + 1
        self._chunks = [memoryview(data)[start:]] if start < size else []
        return frames

    def _learn(self, head: str) -> tuple[Shape, list[str]]:
        """Also for a head with a colon to spare, which a broker may leave in a name or a login."""
        command, *lines = head.split("\n")
        fields = [command]
        for line in lines:
            name, colon, value = line.partition(":")
            if not colon:
                raise FrameError("a header line has no colon")
            fields += name, value
        names = fields[1::2]
        key = ":".join(names)
        if self._remembered > _REMEMBERED_BYTES:
            self._shapes.clear()
            self._remembered = 0
        self._remembered += len(key)
        shape = self._shapes[key] = Shape(names)
        return shape, fields
