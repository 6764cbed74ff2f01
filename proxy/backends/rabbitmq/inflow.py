"""What queue feeds and the topic reader share: a channel that consumes one queue."""

from abc import ABC, abstractmethod
from typing import Any

from proxy.backends.rabbitmq.connection import Channel
from proxy.core.clock import sleep, soon
from proxy.core.errors import ProxyError, Unavailable
from proxy.wire.amqp import Deliver, spec

_STANDBY_SECONDS = 1.0


class Inflow(ABC):
    def __init__(self, channel: Channel, queue: str) -> None:
        self._channel = channel
        self._queue = queue
        self._arrived: list[tuple[Deliver, bytes, bytes]] = []
        self._last_tag = 0
        channel.on_event = self._on_event

    @abstractmethod
    def _hand_over(self) -> None:
        """Pass on what has arrived."""

    @abstractmethod
    def _cancelled(self) -> None:
        """The broker has ended the consumer."""

    def _is_full(self) -> bool:
        return False

    def _on_event(self, method: Any, properties: bytes, body: bytes) -> None:
        if type(method) is Deliver:
            if not self._arrived:
                soon(self._hand_over)
            self._arrived.append((method, properties, body))
            self._last_tag += 1
        else:
            self._cancelled()

    async def _flush_queue(self) -> Any:
        """Wait for all that the queue has sent so far, and give its counts."""
        counts = await self._channel.call(spec.Queue.Declare(0, self._queue, passive=True))
        # That answer overtakes the deliveries that the queue made while it was asked.
        await self._channel.round_trip()
        return counts

    async def catch_up(self) -> None:
        """Wait until the queue is empty, or as many as were in it have come, or no more may."""
        goal = None
        pause = waited = 0.0
        while True:
            before = self._last_tag
            try:
                queue = await self._flush_queue()
            except ProxyError as error:
                raise Unavailable(f"the feed is over: {error}") from None
            self._hand_over()
            goal = self._last_tag + queue.message_count if goal is None else goal
            if not queue.message_count or self._last_tag >= goal or self._is_full():
                return
            if self._last_tag > before:
                pause = waited = 0.0
                continue
            if waited > _STANDBY_SECONDS and queue.consumer_count > 1:
                return  # Another reader is the single active one.
            pause = min(2 * pause + 0.001, 0.1)
            waited += pause
            await sleep(pause)
