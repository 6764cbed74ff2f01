"""Queue arguments, enforced on a queue's window where its backend does not do it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from twisted.internet.interfaces import IDelayedCall

from proxy.core.backend import Delivery
from proxy.core.clock import cancel, later, now_ms
from proxy.core.message import Message, as_text
from proxy.core.supply import by_rank
from proxy.core.topology import QueueSpec

if TYPE_CHECKING:
    from proxy.core.queue import Queue

_PRIORITY_STEP = 1 << 48
_SWEEP_GAP_MS = 20
_NO_TTL_GRACE_MS = 250
"""A TTL of 0 means "only if a consumer is waiting", and the trip to the broker takes a moment."""


def deadline_after(time_to_live: int, now: int) -> int:
    return now + (time_to_live or _NO_TTL_GRACE_MS)


def with_deadline(message: Message, spec: QueueSpec, now: int) -> Message:
    """The message as it enters a queue that has a TTL."""
    deadline = deadline_after(spec.message_ttl or 0, now)
    return message if 0 < message.expires <= deadline else message.changed(expires=deadline)


def refuses_when_full(spec: QueueSpec) -> bool:
    limited = spec.max_length is not None or spec.max_length_bytes is not None
    return limited and spec.overflow not in (None, "drop-head")


class Rules:
    def __init__(self, queue: Queue, spec: QueueSpec) -> None:
        self._queue = queue
        self._spec = spec
        self._sweep: IDelayedCall | None = None
        self._sweep_at = 0

    @staticmethod
    def needed(spec: QueueSpec) -> bool:
        return bool(spec.max_priority) or spec.needs_sweeping

    def stop(self) -> None:
        cancel(self._sweep)

    def admit(self, deliveries: list[Delivery]) -> None:
        spec = self._spec
        if spec.message_ttl is not None:
            now = now_ms()
            for delivery in deliveries:  # a native producer's have no deadline yet
                delivery.message = with_deadline(delivery.message, spec, now)
        if spec.max_priority:
            for delivery in deliveries:
                text = as_text(delivery.message.headers.get("priority", ""))[:4]
                priority = min(int(text), spec.max_priority) if text.isdecimal() else 0
                delivery.rank = delivery.rank % _PRIORITY_STEP - priority * _PRIORITY_STEP
            deliveries.sort(key=by_rank)
        self._sweep_for(deliveries)

    def trim(self) -> None:
        """Drop the oldest of what is over the length limits."""
        spec, dispatcher = self._spec, self._queue.dispatcher
        if refuses_when_full(spec):
            return
        dropped: list[Delivery] = []
        if spec.max_length is not None and dispatcher.waiting > spec.max_length:
            dropped = dispatcher.take_first(dispatcher.waiting - spec.max_length)
        while (
            spec.max_length_bytes is not None and dispatcher.waiting_bytes > spec.max_length_bytes
        ):
            dropped += dispatcher.take_first(1)
        self._queue.discard(dropped, "maxlen")

    def expire(self) -> None:
        dispatcher, now = self._queue.dispatcher, now_ms()
        if not 0 < self._sweep_at <= now:
            return
        self._sweep_at = 0
        self._queue.discard(
            dispatcher.take_where(lambda d: 0 < d.message.expires <= now), "expired"
        )
        # A sweep looks at every waiting message, so a long queue is swept less often.
        self._sweep_for(dispatcher.peek(), now + _SWEEP_GAP_MS + dispatcher.waiting // 200)

    def _sweep_for(self, deliveries: list[Delivery], not_before: int = 0) -> None:
        earliest = min(filter(None, [each.message.expires for each in deliveries]), default=0)
        if earliest and not 0 < self._sweep_at <= earliest:
            cancel(self._sweep)
            self._sweep_at = earliest
            self._sweep = later(
                max(max(earliest, not_before) - now_ms(), 0) / 1000 + 0.002, self.expire
            )
