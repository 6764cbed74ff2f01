"""Publishing with confirms.

RabbitMQ refuses a message by closing its channel, and what else was under way there is then in
doubt. So whatever could be refused goes on a lane, a channel, apart: each exchange that can be
deleted has one, and a body larger than any that the broker has taken so far goes alone. Order
holds across lanes because one is used only after the broker has routed all from the last.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

from twisted.internet.defer import Deferred, maybeDeferred

from proxy.backends.rabbitmq.connection import Channel, Connection
from proxy.backends.rabbitmq.messages import Translator, id_in
from proxy.backends.rabbitmq.names import Names
from proxy.core.address import NATIVE, TOPIC, Address
from proxy.core.backend import Bounce, Parcel, bounce_all
from proxy.core.clock import Signal, as_refusal, soon
from proxy.core.errors import Invalid, ProxyError, QueueFull
from proxy.core.message import Message
from proxy.wire import amqp
from proxy.wire.amqp import Ack, AmqpError, spec

_MAX_IDLE_LANES = 64
_SURELY_ACCEPTED_BYTES = 64 * 1024
_SHARED, _TRIAL = "", "\n"  # no exchange is named so
_STOMP_QUEUE = re.compile("^/(?:queue|amq/queue|reply-queue)/")
_body = attrgetter("body")


class _Route(NamedTuple):
    exchange: str
    key: str
    lane: str
    mandatory: bool
    implied: Address | None


class _Batch:
    __slots__ = ("atomic", "bounces", "done", "left", "refusal")

    def __init__(self, atomic: bool) -> None:
        self.atomic = atomic
        self.bounces: list[Bounce] = []
        self.done: Deferred[list[Bounce]] = Deferred()
        self.left = 0
        self.refusal: ProxyError | None = None  # the first

    def bounce(self, address: Address, messages: list[Message], error: ProxyError | None) -> None:
        self.bounces += bounce_all([(address, messages)], error)
        self.refusal = self.refusal or error


class _Run:
    """Messages of one batch that follow each other on one route."""

    __slots__ = ("address", "batch", "first", "messages", "properties", "route")

    # Known once it is encoded:
    route: _Route
    properties: list[bytes]

    def __init__(self, batch: _Batch, address: Address, messages: list[Message]) -> None:
        self.batch = batch
        self.address = address
        self.messages = messages
        self.first = 0  # the first message's number on its lane

    def bounce(self, number: int, error: ProxyError | None) -> None:
        self.batch.bounce(self.address, [self.messages[number - self.first]], error)

    def singly(self) -> list[_Run]:
        return [_Run(self.batch, self.address, [each]) for each in self.messages]

    def refuse(self, error: ProxyError | None) -> None:
        self.batch.bounce(self.address, self.messages, error)
        self.finish(len(self.messages))

    def finish(self, count: int) -> None:
        batch = self.batch
        batch.left -= count
        if not batch.left and not batch.done.called:
            batch.done.callback(batch.bounces)

    def fail(self, error: ProxyError) -> None:
        if not self.batch.done.called:
            self.batch.done.errback(error)


class _Lane:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.unconfirmed: dict[int, _Run] = {}
        self.emptied = Signal()
        self._sent = 0
        self._confirmed_up_to = 0
        self._last_returned = 0
        channel.on_event = self._on_event
        channel.on_end = self._on_end
        channel.ask(spec.Confirm.Select())

    def send(self, run: _Run, out: amqp.Pieces) -> None:
        number, frame_max, route = self.channel.number, self.channel.connection.frame_max, run.route
        publish = amqp.publish_frame(number, route.exchange, route.key, route.mandatory)
        for message, properties in zip(run.messages, run.properties, strict=True):
            out.append(publish)
            amqp.add_content(out, number, properties, message.body, frame_max)
        run.first = self._sent + 1
        self._sent += len(run.messages)
        self.unconfirmed.update(dict.fromkeys(range(run.first, self._sent + 1), run))

    def _on_event(self, method: Any, properties: bytes, body: bytes) -> None:
        if isinstance(method, spec.Basic.Return):
            self._returned(str(method.exchange), str(method.routing_key), id_in(properties))
            return
        last = first = method.delivery_tag
        if method.multiple:
            first, self._confirmed_up_to = self._confirmed_up_to + 1, last
        elif last == self._confirmed_up_to + 1:
            self._confirmed_up_to = last
        numbers = range(first, last + 1)
        if type(method) is not Ack:
            self._bounce(
                numbers, QueueFull("RabbitMQ refused the message: a queue is full or down")
            )
        self._finish(numbers)

    def _returned(self, exchange: str, key: str, message_id: str) -> None:
        """Returns carry no number, but they come in order, each before its confirm."""
        for number in range(max(self._last_returned, self._confirmed_up_to) + 1, self._sent + 1):
            run = self.unconfirmed.get(number)
            if (
                run
                and run.messages[number - run.first].id == message_id
                and (run.route.exchange, run.route.key) == (exchange, key)
            ):
                self._last_returned = number
                run.bounce(number, None)
                return

    def _on_end(self, error: ProxyError) -> None:
        if self.channel.connection.error:
            for run in set(self.unconfirmed.values()):
                run.fail(error)
            self.emptied.fire()
        else:
            numbers = list(self.unconfirmed)
            self._bounce([number for number in numbers if number > self._last_returned], error)
            self._finish(numbers)

    def _bounce(self, numbers: Sequence[int], error: ProxyError) -> None:
        for number in numbers:
            if run := self.unconfirmed.get(number):
                run.bounce(number, error)

    def _finish(self, numbers: Sequence[int]) -> None:
        runs = [self.unconfirmed.pop(number, None) for number in numbers]
        for run, same in groupby(runs):
            if run:
                run.finish(len(list(same)))
        if not self.unconfirmed:
            self.emptied.fire()


class Publisher:
    def __init__(self, connection: Connection, names: Names, translator: Translator) -> None:
        self._connection = connection
        self._names = names
        self._translator = translator
        self._route = lru_cache(4096)(self._find_route)
        self._lanes: dict[str, _Lane] = {}
        self._last_lane: _Lane | None = None
        self._new: list[_Run] = []
        self._waiting: deque[_Run] = deque()
        self._paused = False
        self._accepted_bytes = _SURELY_ACCEPTED_BYTES

    def publish(self, parcels: Sequence[Parcel], atomic: bool) -> Deferred[list[Bounce]]:
        batch = _Batch(atomic)
        for address, messages in parcels:
            if messages:
                batch.left += len(messages)
                run = _Run(batch, address, messages.copy())
                needs_trial = max(map(len, map(_body, messages))) > self._accepted_bytes
                self._new += run.singly() if needs_trial else [run]
        if batch.left:
            soon(self._start)  # so that all clients' sends of this turn are encoded together
        else:
            batch.done.callback(batch.bounces)
        return batch.done

    def _start(self) -> None:
        runs, self._new = self._new, []
        self._waiting += self._encode(runs)
        self._pump()

    def _encode(self, runs: list[_Run]) -> list[_Run]:
        """Those that can be sent. What the broker would close the connection for is refused."""
        messages: list[Message] = []
        implied: list[Address | None] = []
        try:
            for run in runs:
                run.route = self._route(run.address)
                messages += run.messages
                implied += [run.route.implied] * len(run.messages)
            properties = self._translator.properties(messages, implied)
            room = amqp.properties_room(self._connection.frame_max)
            if max(map(len, properties)) > room:
                raise AmqpError(f"RabbitMQ takes no more than {room} bytes of headers")
        except Exception as problem:  # Whatever it is, it must cost no other message anything.
            parts = runs if len(runs) > 1 else runs[0].singly()
            if len(parts) > 1:
                return [run for part in parts for run in self._encode([part])]
            is_invalid = isinstance(problem, AmqpError)
            runs[0].refuse(Invalid(str(problem)) if is_invalid else as_refusal(problem))
            return []
        end = 0
        for run in runs:
            start, end = end, end + len(run.messages)
            run.properties = properties[start:end]
        return runs

    def _find_route(self, address: Address) -> _Route:
        if address.exchange != NATIVE:
            exchange, key = self._names.route(address)
        elif address.key.startswith("/topic/"):  # from a client of RabbitMQ's STOMP plugin
            exchange, key = TOPIC, address.key.removeprefix("/topic/")
        else:
            exchange, key = "", _STOMP_QUEUE.sub("", address.key)
        # Some releases return a direct reply although they have delivered it.
        mandatory = bool(exchange) or not key.startswith("amq.rabbitmq.reply-to.")
        amqp.publish_frame(0, exchange, key, mandatory)  # raises if the key is too long
        lane = _SHARED if exchange == TOPIC else exchange
        implied = self._translator.implied_destination(address, exchange, key)
        return _Route(exchange, key, lane, mandatory, implied)

    def _pump(self) -> None:
        out: amqp.Pieces = []
        wait: Callable[[], Any] | None = None
        while self._waiting and not self._paused and wait is None:
            run = self._waiting[0]
            size = len(run.messages[0].body)
            name = _TRIAL if size > self._accepted_bytes else run.route.lane
            last = self._last_lane
            if last and last.unconfirmed and last is not self._lanes.get(name):
                wait = last.channel.round_trip
                break
            self._waiting.popleft()
            if run.batch.atomic and run.batch.refusal:
                # RabbitMQ has no atomic commit, but what has not gone yet can be kept back.
                run.refuse(run.batch.refusal)
                continue
            try:
                lane = self._last_lane = self._lane(name)
            except ProxyError as error:
                run.fail(error)
                continue
            lane.send(run, out)
            if name == _TRIAL:
                wait = partial(self._verdict, lane, size)
        self._connection.write(*out)
        if wait:
            self._paused = True
            maybeDeferred(wait).addBoth(self._resume)

    async def _verdict(self, lane: _Lane, size: int) -> None:
        await lane.emptied.wait()
        if lane.channel.error is None:
            self._accepted_bytes = size

    def _resume(self, outcome: object) -> None:
        self._paused = False
        self._last_lane = None
        self._pump()

    def _lane(self, name: str) -> _Lane:
        lane = self._lanes.get(name)
        if lane is None or lane.channel.error:
            if len(self._lanes) >= min(_MAX_IDLE_LANES, self._connection.free_channels):
                for idle in [key for key, each in self._lanes.items() if not each.unconfirmed]:
                    self._lanes.pop(idle).channel.close()
            lane = self._lanes[name] = _Lane(self._connection.channel())
        return lane
