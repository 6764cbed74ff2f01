"""A queue's feed: a channel of its own, with one consumer."""

from contextlib import suppress
from operator import attrgetter
from typing import Any

from proxy.backends.rabbitmq.connection import Channel
from proxy.backends.rabbitmq.inflow import Inflow
from proxy.backends.rabbitmq.messages import Translator
from proxy.backends.rabbitmq.upkeep import CountedDelivery, Upkeep
from proxy.core.backend import Delivery, Feed, QueueReader
from proxy.core.clock import Signal, cancel, later, soon, spawn
from proxy.core.errors import ProxyError, Unavailable
from proxy.core.locks import Lock
from proxy.wire.amqp import ack_frame, spec

_ACK_DELAY_SECONDS = 0.02
_LARGE_BYTES = 32 * 1024
_returns = attrgetter("returns")
WORN_SECONDS = 600
"""Twice this is within RabbitMQ's usual consumer timeout, which would give the window back."""


class QueueFeed(Inflow, Feed):
    def __init__(
        self,
        channel: Channel,
        queue: str,
        translator: Translator,
        reader: QueueReader,
        upkeep: Upkeep,
    ) -> None:
        super().__init__(channel, queue)
        self._translator = translator
        self._reader = reader
        self._upkeep = upkeep
        self._window = 0
        self._prefetch = 0
        self._consumers = 0  # how many there have been; the number is the tag of the present one
        self._tags_before = 0  # deliveries to earlier consumers
        self._released = 0  # deliveries whose credit the present one has got back
        self._changing = True
        self._changed = Signal()
        self._closing = False
        self._closing_lock = Lock()
        self._out: dict[int, CountedDelivery] = {}
        self._settled: list[int] = []  # tags that the broker has not been told of
        self._lowest_unsettled = 1
        self._handed_over = 0
        self._ack_timer: Any = None
        self._wear_timer: Any = None

    async def open(self, window: int) -> None:
        self._window = window
        try:
            await self._consume()
        except BaseException:
            self._channel.close()
            raise
        self._changing = False
        self._channel.on_end = self._ended

    def set_window(self, count: int) -> None:
        self._window = count
        soon(self._hand_over)

    def settle(self, deliveries: list[Delivery]) -> None:
        tags = [delivery.tag for delivery in deliveries]
        self._settled += [tag for tag in tags if self._out.pop(tag, None)]
        if self._arrived:
            soon(self._hand_over)
        # Each ack costs the broker as much as a message does, so they wait while credit lasts,
        # and while a consumer that is to be widened uses it up. But a prompt one can spare the
        # broker writing a large body to disk.
        if self._window <= self._prefetch and (
            4 * len(self._settled) >= self._prefetch
            or 2 * len(self._out) >= self._prefetch
            or (deliveries and len(deliveries[0].message.body) >= _LARGE_BYTES)
        ):
            soon(self._send_acks)
        elif self._ack_timer is None:
            self._ack_timer = later(_ACK_DELAY_SECONDS, self._send_acks)

    def reject(self, deliveries: list[Delivery]) -> None:
        self._follow_window()
        for delivery in deliveries:
            if self._out.pop(delivery.tag, None):
                self._released += delivery.tag > self._tags_before
                self._send(spec.Basic.Reject(delivery.tag, requeue=False))
        soon(self._hand_over)

    async def catch_up(self) -> None:
        if self._closing:
            raise Unavailable("the feed is closed")
        self._send_acks()
        await super().catch_up()

    async def close(self) -> None:
        async with self._closing_lock:
            if not self._closing:
                await self._give_back()

    async def _give_back(self) -> None:
        self._closing = True
        cancel(self._wear_timer)
        self._channel.on_end = lambda error: None
        if self._changing:  # Cancelling a consumer before it is confirmed crashes the connection.
            await self._changed.wait()
        with suppress(ProxyError):
            self._send_acks()
            await self._flush_queue()
            await self._channel.call(spec.Basic.Cancel(str(self._consumers)))
            # The channel holds back acks from a busy quorum queue, and closing would lose them.
            await self._channel.round_trip()
            self._take(len(self._arrived))
            self.settle(await self._upkeep.renew_if_worn(list(self._out.values())))
        self._send_acks()
        if self._out:
            # From RabbitMQ 4.3 this, unlike closing, does not count against a delivery limit.
            self._send(spec.Basic.Nack(max(self._out), multiple=True, requeue=True))
        self._out.clear()
        await self._channel.close()

    def _is_full(self) -> bool:
        return len(self._out) >= self._window

    def _hand_over(self) -> None:
        self._follow_window()
        count = min(len(self._arrived), self._window - len(self._out))
        if count > 0 and not self._closing and self._channel.error is None:
            deliveries = self._take(count)
            if self._wear_timer is None and any(map(_returns, deliveries)):
                self._wear_timer = later(WORN_SECONDS, self._check_wear, self._handed_over)
            self._reader.received(deliveries)

    def _check_wear(self, old_up_to: int) -> None:
        self._wear_timer = later(WORN_SECONDS, self._check_wear, self._handed_over)
        old = [each for each in self._out.values() if each.returns and each.tag <= old_up_to]
        if self._upkeep.is_worn(old):
            spawn(self._start_afresh())

    async def _start_afresh(self) -> None:
        await self.close()
        self._ended(Unavailable("messages near their delivery limit were published anew"))

    def _take(self, count: int) -> list[Delivery]:
        translate, arrivals, out = self._translator.message, self._arrived[:count], self._out
        del self._arrived[:count]
        deliveries: list[Delivery] = []
        for tag, arrival in enumerate(arrivals, self._handed_over + 1):
            message, attempts = translate(*arrival)
            out[tag] = delivery = CountedDelivery(message, self, tag, attempts)
            delivery.returns = attempts
            deliveries.append(delivery)
        self._handed_over += count
        return deliveries

    def _send_acks(self) -> None:
        cancel(self._ack_timer)
        self._ack_timer = None
        self._follow_window()
        tags, self._settled = self._settled, []
        if not tags or self._channel.error:
            return
        lowest = self._lowest_unsettled if self._out else self._handed_over + 1
        while lowest <= self._handed_over and lowest not in self._out:
            lowest += 1
        self._lowest_unsettled = lowest
        self._released += sum(map(self._tags_before.__lt__, tags))
        number = self._channel.number
        frames = [ack_frame(number, tag, False) for tag in tags if tag > lowest]
        if len(frames) < len(tags):
            frames.append(ack_frame(number, max(tag for tag in tags if tag < lowest), True))
        self._channel.connection.write(b"".join(frames))

    def _send(self, method: Any) -> None:
        if self._channel.error is None:
            self._channel.connection.send(self._channel.number, method)

    def _follow_window(self) -> None:
        """A consumer's prefetch is fixed, so a new one takes over. What is out stays valid.

        That waits until the old one has no credit left. A quorum queue would take back whatever
        was on its way to it, and deliver that out of order.
        """
        if (
            not self._prefetch // 4 < self._window <= self._prefetch
            and self._last_tag - self._tags_before - self._released >= self._prefetch
            and not (self._changing or self._closing or self._channel.error)
        ):
            self._changing = True
            spawn(self._replace_consumer())

    async def _replace_consumer(self) -> None:
        with suppress(ProxyError):  # The channel's end is reported by itself.
            await self._consume()
        self._changing = False
        self._changed.fire()
        soon(self._hand_over)

    async def _consume(self) -> None:
        channel, old = self._channel, self._consumers
        self._consumers += 1
        self._prefetch, self._tags_before, self._released = self._window, self._last_tag, 0
        channel.ask(spec.Basic.Qos(prefetch_count=self._prefetch))
        started = channel.call(spec.Basic.Consume(0, self._queue, str(self._consumers)))
        if old:  # Only now, or an auto-delete queue would go.
            channel.ask(spec.Basic.Cancel(str(old)))
        await started

    def _cancelled(self) -> None:
        # If the queue is gone, the broker now closes the channel and says so.
        if self._channel.error is None:
            asked = self._channel.call(spec.Queue.Declare(0, self._queue, passive=True))
            asked.addCallbacks(lambda _: self._give_up(), lambda _: None)

    def _give_up(self) -> None:
        if not self._closing:
            self._closing = True
            self._send_acks()
            self._channel.close()
            self._ended(Unavailable("RabbitMQ has ended the consumer"))

    def _ended(self, error: ProxyError) -> None:
        self._closing = True
        cancel(self._wear_timer)
        self._arrived.clear()
        self._out.clear()
        if self._channel.connection.error is None:
            self._reader.ended(error)
