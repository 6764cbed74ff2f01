"""STOMP 1.0, 1.1 and 1.2 frames, for either end of a connection."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import TypeAlias

Frame: TypeAlias = tuple[str, dict[str, str], bytes]
"""Command, headers and body."""

VERSIONS = ("1.0", "1.1", "1.2")

_HANDSHAKE = frozenset({"CONNECT", "STOMP", "CONNECTED"})
_CR = 13
_LONG_HEAD = "the headers are over the limit of {} bytes"
_LONG_BODY = "the body is longer than its content-length"
_BLANK_LINES = re.compile(rb"[\r\n]*")
_HEAD_END = re.compile(rb"\r?\n\r?\n")
_ESCAPE = re.compile(r"\\.?", re.DOTALL)
_is_special = re.compile(r"[\\\n\r:\0]").search
_UNESCAPED = {"\\\\": "\\", "\\n": "\n", "\\r": "\r", "\\c": ":"}
# No version can carry a NUL in a header, nor 1.0 a line end: neither may be left to end the frame.
_ESCAPES = {
    "1.0": (("\n", "\\n"), ("\r", "\\r"), ("\0", "\ufffd")),
    "1.1": (("\\", "\\\\"), ("\n", "\\n"), (":", "\\c"), ("\0", "\ufffd")),
    "1.2": (("\\", "\\\\"), ("\n", "\\n"), (":", "\\c"), ("\r", "\\r"), ("\0", "\ufffd")),
}


class FrameError(Exception):
    """The peer sent something that is not a frame, or is past a limit."""

    def __init__(self, reason: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(reason)
        self.receipt = headers.get("receipt") if headers else None


class Parser:
    """Turns bytes, split anywhere, into frames."""

    __slots__ = ("_begun", "_chunks", "_limits", "_missing", "_size", "_start", "version")

    def __init__(self, frame_bytes: int, header_bytes: int, header_count: int) -> None:
        self.version = "1.0"
        self._limits = (frame_bytes, header_bytes, header_count)
        self._chunks: list[bytes] = []
        self._start = 0  # of what is unread, in the first chunk
        self._size = 0
        self._begun: tuple[str, dict[str, str], int] | None = None  # awaits a body of this length
        # What the unfinished frame still lacks, so that a long body is not scanned again with
        # every chunk: a number of bytes, or None for its closing NUL.
        self._missing: int | None = 0

    @property
    def buffered(self) -> int:
        return self._size

    def allow(self, frame_bytes: int) -> None:
        """Change the limit on a frame's size."""
        self._limits = (frame_bytes, *self._limits[1:])

    def feed(self, data: bytes) -> None:
        if data:
            self._chunks.append(data)
        self._size += len(data)
        if self._missing is not None:
            self._missing -= len(data)
        elif 0 in data or self._size > self._limits[0]:
            self._missing = 0

    def read(self) -> list[Frame]:
        """The next whole frames. Call until it gives none.

        It stops after a handshake frame, so that `version` can be set, and before a bad frame,
        for which the next call raises `FrameError`.
        """
        if self._missing is None or self._missing > 0 or not self._chunks:
            return []
        if self._begun is not None:
            return [self._finish(*self._begun)]
        if len(self._chunks) > 1:
            self._chunks, self._start = [self._take(self._size)], 0
        frames: list[Frame] = []
        self._skip_to(self._parse(self._chunks[0], self._start, frames))
        return frames

    def _finish(self, command: str, headers: dict[str, str], length: int) -> Frame:
        body = self._take(length)
        if self._chunks[0][self._start]:
            raise FrameError(_LONG_BODY, headers)
        self._size -= length
        self._begun, self._missing = None, 0
        self._skip_to(self._start + 1)
        return command, headers, body

    def _take(self, size: int) -> bytes:
        """The next bytes, copied once however many chunks they lie in."""
        parts: list[bytes | memoryview] = []
        start = self._start
        for chunk in self._chunks:
            if len(chunk) - start > size:
                break
            parts.append(memoryview(chunk)[start:] if start else chunk)
            start, size = 0, size - len(parts[-1])
        del self._chunks[: len(parts)]
        if size:
            parts.append(memoryview(self._chunks[0])[start : start + size])
        self._start = start + size
        return b"".join(parts)

    def _skip_to(self, place: int) -> None:
        self._size -= place - self._start
        self._start = place
        if place == len(self._chunks[0]):
            del self._chunks[0]
            self._start = 0

    def _parse(self, data: bytes, start: int, frames: list[Frame]) -> int:
        """Append the frames in `data`, and return where the remainder starts."""
        frame_bytes, header_bytes, header_count = self._limits
        find, size = data.find, len(data)
        self._missing = 0
        try:
            while start < size:
                if data[start] <= _CR and data[start] in b"\n\r":
                    start = _BLANK_LINES.match(data, start).end()  # type: ignore[union-attr]
                    continue
                if (end := find(0, start)) < 0:
                    end = size
                head_end = find(b"\n\n", start, end)
                body_start = head_end + 2
                if head_end < 0 or _CR in (head := data[start:head_end]):
                    if (match := _HEAD_END.search(data, start, end)) is None:
                        self._await_head(end - start, has_ended=end < size)
                        break
                    head_end, body_start = match.span()
                    head = data[start:head_end]
                    if head.partition(b"\n")[0].endswith(b"\r") or self.version == "1.2":
                        head = head.replace(b"\r\n", b"\n")
                if head_end - start > header_bytes:
                    raise FrameError(_LONG_HEAD.format(header_bytes))

                text = head.decode()
                lines = text.split("\n")
                command = lines.pop(0)
                headers: dict[str, str] = {}
                for line in lines:
                    name, colon, value = line.partition(":")
                    if not colon:
                        # Not quoted, as it may hold a password.
                        raise FrameError("a header line has no colon", headers)
                    if name not in headers:
                        headers[name] = value
                if len(lines) > header_count:
                    raise FrameError(f"there are more than {header_count} headers", headers)
                if "\\" in text and self.version != "1.0" and command not in _HANDSHAKE:
                    headers = _unescape_all(headers)

                if "content-length" in headers:
                    if (length := _length(headers["content-length"])) is None:
                        shown = headers["content-length"][:80]
                        raise FrameError(f"content-length {shown!r} is no number", headers)
                    end = body_start + length
                if end - start > frame_bytes:
                    raise FrameError(f"the frame is over the limit of {frame_bytes} bytes", headers)
                if end >= size:
                    self._missing = None
                    if "content-length" in headers:
                        self._missing, start = end + 1 - size, body_start
                        self._begun = command, headers, end - body_start
                    break
                if data[end]:
                    raise FrameError(_LONG_BODY, headers)
                frames.append((command, headers, data[body_start:end]))
                start = end + 1
                if command in _HANDSHAKE:
                    break
        except UnicodeDecodeError:
            if not frames:
                raise FrameError("the headers are not UTF-8") from None
        except FrameError:
            if not frames:
                raise
        return start

    def _await_head(self, size: int, has_ended: bool) -> None:
        header_bytes = self._limits[1]
        if size - 3 > header_bytes:  # It may end in three bytes of its blank line.
            raise FrameError(_LONG_HEAD.format(header_bytes))
        if has_ended:
            raise FrameError("the frame has no blank line after its headers")
        self._missing = 1


@lru_cache(256)
def _length(text: str) -> int | None:
    text = text.strip()
    return int(text) if text.isdecimal() and len(text) < 20 else None


def unescape(text: str) -> str:
    """Raises `KeyError` for an undefined escape."""
    return _ESCAPE.sub(lambda match: _UNESCAPED[match[0]], text) if "\\" in text else text


def _unescape_all(headers: dict[str, str]) -> dict[str, str]:
    try:
        return {
            unescape(name) if "\\" in name else name: unescape(value) if "\\" in value else value
            for name, value in headers.items()
        }
    except KeyError as error:
        raise FrameError(f"a header has the undefined escape {error.args[0]}", headers) from None


def escape(text: str, version: str) -> str:
    if _is_special(text):
        for character, escaped in _ESCAPES[version]:
            text = text.replace(character, escaped)
    return text


def escape_all(values: tuple[str, ...], version: str) -> tuple[str, ...]:
    text = "".join(values)
    if ":" in text or "\n" in text or "\\" in text or "\r" in text or "\0" in text:
        return tuple([escape(value, version) for value in values])
    return values


def header_lines(headers: Mapping[str, str], version: str) -> str:
    """One line for each header, each with its line end."""
    return _template(version, *headers) % escape_all(tuple(headers.values()), version)


@lru_cache(256)
def _template(version: str, *names: str) -> str:
    """A template for the values. Even 1.0 cannot have a colon in a name."""
    written = (escape(name, version).replace(":", "\\c").replace("%", "%%") for name in names)
    return "".join([f"{name}:%s\n" for name in written])


def encode(
    command: str, headers: Mapping[str, str], body: bytes = b"", version: str = "1.2"
) -> bytes:
    """One frame. A body that may hold a NUL needs `content-length` among the headers."""
    lines = header_lines(headers, "1.0" if command in _HANDSHAKE else version)
    return b"%b%b\0" % (f"{command}\n{lines}\n".encode(), body)
