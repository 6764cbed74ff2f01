"""Frames from a broker, which writes a NUL in a native producer's header just as it is."""

from collections import deque
from collections.abc import Iterator

from proxy.wire.stomp import Frame, FrameError, Parser

_UNLIMITED = 2**31


class FrameReader:
    """Headers stay escaped: most are never read, and an ack id goes back as it came."""

    def __init__(self) -> None:
        self._restart()

    def read(self, data: bytes) -> Iterator[list[Frame]]:
        """Raises `FrameError` for what cannot be mended."""
        self._feed(data)
        while True:
            try:
                frames = self._parser.read()
            except FrameError:
                unread = b"".join(self._recent)[-self._parser.buffered :].lstrip(b"\n")
                head, blank_line, rest = unread.partition(b"\n\n")
                if not head.startswith(b"MESSAGE\n") or 0 not in head:
                    raise
                self._restart()
                self._feed(head.replace(b"\0", "\ufffd".encode()) + blank_line + rest)
                continue
            if not frames:
                break
            yield frames
        while self._recent and self._size - len(self._recent[0]) >= self._parser.buffered:
            self._size -= len(self._recent.popleft())

    def _restart(self) -> None:
        self._parser = Parser(_UNLIMITED, _UNLIMITED, _UNLIMITED)
        self._recent: deque[bytes] = deque()  # ends with what the parser has not used up
        self._size = 0

    def _feed(self, data: bytes) -> None:
        self._parser.feed(data)
        self._recent.append(data)
        self._size += len(data)
