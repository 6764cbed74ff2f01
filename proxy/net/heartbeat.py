"""Heart-beats both ways, on one timer."""

from collections.abc import Callable

from proxy.core.clock import cancel, later

_TICKS = 2.2
"""To an interval. A beat follows one whole tick of silence, so it is never late."""


class Heartbeat:
    """Set `heard` and `spoke` as bytes come and go. While `deaf`, silence does not count."""

    __slots__ = (
        "_beat",
        "_dead",
        "_quiet",
        "_send_every",
        "_silent",
        "_tick",
        "_timer",
        "_tolerance",
        "deaf",
        "heard",
        "spoke",
    )

    def __init__(
        self,
        send_every: float,
        tolerance: float,
        beat: Callable[[], None],
        dead: Callable[[], None],
    ) -> None:
        """Seconds between our beats, and of the peer's silence that we bear. One may be 0."""
        self.heard = self.spoke = self.deaf = False
        self._send_every, self._tolerance = send_every, tolerance
        self._beat, self._dead = beat, dead
        self._tick = min(each for each in (send_every, tolerance / 2) if each) / _TICKS
        # Counted in ticks and not by the clock: a stall of our own is no fault of the peer's.
        self._quiet = self._silent = 0.0
        self._timer = later(self._tick, self._check)

    def stop(self) -> None:
        cancel(self._timer)

    def _check(self) -> None:
        self._timer = later(self._tick, self._check)
        self._silent = 0 if self.heard or self.deaf else self._silent + self._tick
        self._quiet = self._tick if self.spoke else self._quiet + self._tick
        self.heard = self.spoke = False
        if self._tolerance and self._silent >= self._tolerance:
            self.stop()
            self._dead()
        elif self._send_every and self._quiet + self._tick >= self._send_every:
            self._beat()
            self._quiet, self.spoke = 0, False
