"""Heart-beats both ways."""

from __future__ import annotations

from collections.abc import Callable

from proxy.core.clock import cancel, later

_TICKS = 2.5
"""To an interval. A beat follows one whole tick of silence, so it is never late."""
_SHARERS = 64


class _Pulse:
    """One timer for several connections, as it takes more memory and time than their checks."""

    def __init__(self, tick: float) -> None:
        self.members: dict[Heartbeat, None] = {}
        self._tick = tick
        self._timer = later(tick, self._fire)

    def leave(self, member: Heartbeat) -> None:
        self.members.pop(member, None)
        if not self.members:
            cancel(self._timer)
            if _newest.get(self._tick) is self:
                del _newest[self._tick]

    def _fire(self) -> None:
        self._timer = later(self._tick, self._fire)
        for member in list(self.members):
            if member in self.members:
                member.check()


_newest: dict[float, _Pulse] = {}


class Heartbeat:
    """Set `heard` and `spoke` as bytes come and go. While `deaf`, silence does not count."""

    __slots__ = (
        "_beat",
        "_dead",
        "_pulse",
        "_quiet",
        "_send_every",
        "_silent",
        "_tick",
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
        self.spoke = self.deaf = False
        self.heard = True  # the first tick may come at once
        self._send_every, self._tolerance = send_every, tolerance
        self._beat, self._dead = beat, dead
        self._tick = min(each for each in (send_every, tolerance / 2) if each) / _TICKS
        # Counted in ticks and not by the clock: a stall of our own is no fault of the peer's.
        self._quiet = self._silent = 0.0
        if self._tick not in _newest or len(_newest[self._tick].members) >= _SHARERS:
            _newest[self._tick] = _Pulse(self._tick)
        self._pulse = _newest[self._tick]
        self._pulse.members[self] = None

    def stop(self) -> None:
        self._pulse.leave(self)

    def check(self) -> None:
        self._silent = 0 if self.heard or self.deaf else self._silent + self._tick
        self._quiet = self._tick if self.spoke else self._quiet + self._tick
        self.heard = self.spoke = False
        if self._tolerance and self._silent >= self._tolerance:
            self.stop()
            self._dead()
        elif self._send_every and self._quiet + self._tick >= self._send_every:
            self._beat()
            self._quiet, self.spoke = 0, False
