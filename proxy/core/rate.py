"""A token bucket."""

import time

_BURST_SECONDS = 0.1


class Rate:
    def __init__(self) -> None:
        self.quota: float | None = None
        self.pace: float | None = None
        """Set by a switch, so that its movers gain on the producers."""
        self._tokens = 0.0
        self._filled = 0.0

    def take(self, wanted: int, whole: bool) -> tuple[int, float]:
        """How many may go now, and the seconds until it is worth asking for the rest.

        What must go `whole` goes as soon as any of it may, and leaves a debt.
        """
        if self.quota is None and self.pace is None:
            return wanted, 0
        rate = min(limit for limit in (self.quota, self.pace) if limit is not None)
        now = time.monotonic()
        self._tokens = min(
            self._tokens + (now - self._filled) * rate, max(1, rate * _BURST_SECONDS)
        )
        self._filled = now
        granted = 0 if self._tokens < 1 else wanted if whole else min(wanted, int(self._tokens))
        self._tokens -= granted
        return granted, max(0.005, (1 - self._tokens) / rate)
