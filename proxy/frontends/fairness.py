"""How much to read from a client at a time, so that one tenant's flood does not delay another.

All that is read is worked through before any other socket has a turn. Large reads are the cheapest,
so they are cut short only while some other tenant has light traffic, which would feel the wait.
"""

import time

from proxy.net.outlet import READ_BYTES

_SHORT_READ_BYTES = 4096
_LONG_READ_BYTES = 4 * READ_BYTES
_LARGE_FRAME_BYTES = 16 * 1024
_PERIOD_SECONDS = 0.5
_LIGHT_BYTES = 1024 * 1024
"""In a period."""
_HEART_BEAT_BYTES = 8


class Fairness:
    def __init__(self) -> None:
        self._read: dict[str, int] = {}  # bytes by tenant, in this period
        self._light: set[str] = set()  # in the one before
        self._period_ends = 0.0

    def next_read(self, tenant: str, just_read: int, unfinished: int, last_size: int) -> int:
        """An `unfinished` frame earns as much again, as a large one is little work for its size."""
        if (now := time.monotonic()) > self._period_ends:
            self._light = {name for name, size in self._read.items() if size <= _LIGHT_BYTES}
            self._read, self._period_ends = {}, now + _PERIOD_SECONDS
        if just_read > _HEART_BEAT_BYTES:
            self._read[tenant] = self._read.get(tenant, 0) + just_read
        if len(self._light) > (tenant in self._light):
            return min(max(unfinished, _SHORT_READ_BYTES), READ_BYTES)
        if not unfinished:  # which tells nothing of how large the frames are
            return max(last_size, READ_BYTES)
        return _LONG_READ_BYTES if unfinished > _LARGE_FRAME_BYTES else READ_BYTES
