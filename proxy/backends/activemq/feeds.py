"""Reading queues and topics."""

import secrets
from abc import abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from itertools import compress
from operator import not_

from proxy.backends.activemq.codec import Codec
from proxy.backends.activemq.connection import Inbox, Refused
from proxy.backends.activemq.flavour import Flavour, Progress, Route
from proxy.backends.activemq.virtual import group_of, is_spare
from proxy.core.address import Address, is_temporary, queue_address, topic_address
from proxy.core.backend import Delivery, Feed, QueueReader, TopicFeed
from proxy.core.clock import Signal, sleep, soon, spawn
from proxy.core.errors import ProxyError, Unavailable
from proxy.core.message import Message
from proxy.core.patterns import PatternTree
from proxy.wire.stomp import Frame, unescape

_MAX_CREDIT = 2**31 - 1
_AT_ONCE = 2048
"""How much of a window is asked for without waiting to see the subscriptions full."""
_LONGEST_STEP = 16 * 1024 * 1024
"""In bytes. One large message must not earn room for a whole window of its like."""
_LULL_SECONDS = 0.02
_PROD_FROM = 32
"""A queue that stops short has dealt a whole page: with fewer out, it has not."""


class _Reading(Progress):
    """Subscriptions that fill one inbox."""

    def __init__(self, flavour: Flavour, codec: Codec) -> None:
        self._flavour = flavour
        self._codec = codec
        self._connection = flavour.link.inbound
        self._inbox = Inbox(self._arrived)
        self._subscriptions: list[str] = []
        self._arrivals = 0
        self._started = False
        self._closed = False

    def arrivals(self) -> int:
        if self._is_over():
            raise Unavailable("the feed is over")
        self._start()
        return self._arrivals

    async def close(self) -> None:
        if not self._is_over():
            self._unsubscribe()
            with suppress(ProxyError):
                await self._connection.round_trip()

    async def _open(self, source: Route) -> None:
        try:
            await self._subscribe(source)
        except BaseException:  # Cancellation too.
            self._unsubscribe()
            raise
        soon(self._start)

    async def _subscribe(self, source: Route) -> None:
        self._subscriptions.append(self._connection.new_id())
        await self._connection.subscribe(self._subscriptions[-1], source, self._inbox)

    def _unsubscribe(self) -> None:
        self._closed = True
        for id_ in self._subscriptions:
            self._connection.unsubscribe(id_)

    def _is_over(self) -> bool:
        return self._closed or self._connection.error is not None

    def _start(self) -> None:
        self._started = True
        self._arrived()

    def _arrived(self) -> None:
        if self._started and self._inbox.frames and not self._is_over():
            self._take_in()

    @abstractmethod
    def _take_in(self) -> None: ...


class QueueFeed(_Reading, Feed):
    """A subscription's window is fixed, so this adds subscriptions as the core's grows.

    What comes beyond the core's window waits here. Messages are acknowledged one by one, since a
    cumulative ACK could never pass one that a client is still working on.
    """

    def __init__(
        self, flavour: Flavour, codec: Codec, queue: str, window: int, reader: QueueReader
    ) -> None:
        super().__init__(flavour, codec)
        self._address = queue_address(queue)
        self._name = flavour.names.on_broker(queue)
        self._window = window
        self._reader = reader
        self._surplus: deque[Delivery] = deque()
        self._weights: dict[str, int] = {}  # by ack id, for all that is not settled
        self._credit = 0  # the subscriptions' windows together, in the broker's unit
        self._held = 0  # how much of that is taken
        self._sorting = False
        self._sorted = Signal()
        self._gatherer = ""  # the subscription that fetched returned messages for sorting
        self._prodding = False
        self._virtual_group = group_of(self._name) if flavour.has_virtual_topics else None

    async def open(self) -> None:
        source = await self._flavour.queue_source(self._name)
        self._source = source | {"ack": "client-individual"}
        await self._open(self._with_credit(self._window * self._flavour.least_weight))

    def set_window(self, count: int) -> None:
        self._window = count
        soon(self._deliver)

    def settle(self, deliveries: list[Delivery]) -> None:
        if self._is_over():
            return
        acks = [delivery.tag for delivery in deliveries]
        self._held -= sum(map(self._weights.pop, acks))
        self._connection.write(("ACK\nid:%s\n\n\0" * len(acks) % tuple(acks)).encode())
        if self._gatherer and not self._weights:
            self._stop_gathering()
        if self._surplus or self._held >= self._credit:
            soon(self._deliver)

    async def close(self) -> None:
        self._flavour.note_returned(self._weights)
        await super().close()

    @property
    def _out(self) -> int:
        return len(self._weights) - len(self._surplus)

    def unsettled(self) -> int:
        return len(self._weights)

    def is_full(self) -> bool:
        self.arrivals()
        self._deliver()
        return self._out >= self._window

    async def catch_up(self) -> None:
        while not self.is_full():
            credit = self._credit
            if not self._sorting:
                try:
                    await self._flavour.catch_up_queue(self._name, self)
                except Refused as refusal:
                    raise Unavailable(str(refusal)) from None
            if self._sorting:
                await self._sorted.wait()
            elif self.is_full() or self._credit == credit:
                return

    def _take_in(self) -> None:
        if self._sorting:
            return
        first = not self._arrivals and not self._flavour.keeps_one_order
        if first and _is_redelivered(self._inbox.frames[0]):
            self._sorting = True
            spawn(self._sort_returned())
        else:
            self._accept(self._inbox.take())

    async def _sort_returned(self) -> None:
        """Classic puts each returned window behind those returned before, so fetch them all."""
        returned = {"selector": "JMSRedelivered = TRUE", self._flavour.window_header: "100000"}
        with suppress(ProxyError):
            await self._subscribe(self._source | returned)
            self._gatherer = self._subscriptions[-1]
            await self._flavour.catch_up_queue(self._name, self)
        self._sorting = False
        if not self._is_over():
            frames = self._inbox.take()
            own = [frame for frame in frames if frame[1]["subscription"] != self._gatherer]
            in_order = sorted(frames, key=_original_place)
            if in_order == frames and own == frames[: len(own)]:
                self._stop_gathering()
                in_order = own
            self._accept(in_order)
        self._sorted.fire()

    def _stop_gathering(self) -> None:
        """Leave returned messages to whoever has room for them."""
        self._connection.unsubscribe(self._gatherer)
        self._gatherer = ""

    def _accept(self, frames: list[Frame]) -> None:
        decode, address, weights = self._codec.decode, self._address, self._weights
        ack_header, weigh = self._flavour.ack_header, self._flavour.weight
        deliveries, held = [], 0
        for _, headers, body in frames:
            ack = headers[ack_header]
            weights[ack] = weight = weigh(headers, body)
            held += weight
            attempts = 1 if headers.get("redelivered") == "true" else 0
            deliveries.append(Delivery(decode(headers, body, address), self, ack, attempts))
        self._flavour.recall_returned(deliveries)
        self._held += held
        if self._virtual_group:
            spare = [is_spare(headers, self._virtual_group) for _, headers, _ in frames]
            self.settle(list(compress(deliveries, spare)))
            deliveries = list(compress(deliveries, map(not_, spare)))
            self.spares += sum(spare)
        self._surplus += deliveries
        self._arrivals += len(frames)
        self._deliver()
        if self._flavour.needs_prodding and not self._prodding and self._out >= _PROD_FROM:
            self._prodding = True
            spawn(self._prod())

    async def _prod(self) -> None:
        """Ask for more once messages have stopped coming."""
        with suppress(ProxyError):
            seen = 0
            while seen != self._arrivals:
                seen = self._arrivals
                await sleep(_LULL_SECONDS)
                if self.arrivals() == seen and self._out >= _PROD_FROM:
                    await self.catch_up()
        self._prodding = False

    def _deliver(self) -> None:
        if self._is_over():
            return
        surplus, room = self._surplus, self._window - self._out
        if room >= len(surplus):
            deliveries = list(surplus)
            surplus.clear()
        else:
            deliveries = [surplus.popleft() for _ in range(room)]
        if missing := self._missing_credit():
            # Growing by half at least keeps the subscriptions few.
            spawn(self._widen(self._with_credit(max(missing, self._credit // 2))))
        if deliveries:
            self._reader.received(deliveries)

    def _missing_credit(self) -> int:
        out, credit = self._out, self._credit
        if not 0 < out < self._window:
            return 0
        if self._held >= credit:
            return min((self._window - out) * self._held // out, max(credit, _LONGEST_STEP))
        # The broker may be waiting for ACKs that are on their way, though nothing looks full here.
        wanted = min(self._window, _AT_ONCE) * self._flavour.least_weight
        return wanted - credit if wanted >= 2 * credit else 0

    async def _widen(self, source: Route) -> None:
        try:
            await self._subscribe(source)
        except ProxyError as error:
            if not self._is_over():
                self._unsubscribe()
                self._reader.ended(error)

    def _with_credit(self, credit: int) -> Route:
        credit = min(credit, _MAX_CREDIT)
        self._credit += credit
        return self._source | {self._flavour.window_header: str(credit)}


def _is_redelivered(frame: Frame) -> bool:
    return frame[1].get("redelivered") == "true"


def _original_place(frame: Frame) -> tuple[int, int, int]:
    """Returned messages go first, by the time of sending and then by their producer's count."""
    if not _is_redelivered(frame):
        return 1, 0, 0
    numbers = frame[1]["timestamp"], frame[1]["message-id"].rpartition("\\c")[2]
    time, count = (int(text) if text.isdecimal() and len(text) < 20 else 0 for text in numbers)
    return 0, time, count


class PatternFeed(_Reading, TopicFeed):
    """The broker's pattern may be wider than the tenant's, so each topic is checked here."""

    def __init__(
        self,
        flavour: Flavour,
        codec: Codec,
        pattern: str,
        received: Callable[[list[Message]], None],
    ) -> None:
        super().__init__(flavour, codec)
        self._pattern = pattern
        self._received = received
        self._key = secrets.token_hex(8)
        self._matcher: PatternTree[bool] = PatternTree()
        self._matcher.add(pattern, True)
        self._topic = lru_cache(1024)(self._find_topic)

    async def open(self) -> None:
        await self._open(await self._flavour.topic_source(self._pattern, self._key))

    async def catch_up(self) -> None:
        self.arrivals()
        await self._flavour.catch_up_topic(self._key, self)
        self.arrivals()

    def _take_in(self) -> None:
        frames, decode = self._inbox.take(), self._codec.decode
        self._arrivals += len(frames)
        messages = [
            decode(headers, body, topic)
            for _, headers, body in frames
            if (topic := self._topic(headers["destination"]))
        ]
        if messages:
            self._received(messages)

    def _find_topic(self, destination: str) -> Address | None:
        name = self._flavour.names.of_tenant(self._flavour.name_in(unescape(destination)))
        # On Artemis, a reply that its sender gave no routing type also reaches wildcards.
        if name is None or is_temporary(name) or not self._matcher.match(name):
            return None
        return topic_address(name)
