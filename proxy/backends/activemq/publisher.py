"""Sending: whatever gathers while one transaction is stored goes into the next."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from twisted.internet.defer import Deferred

from proxy.backends.activemq.codec import Codec
from proxy.backends.activemq.connection import Connection, Refused
from proxy.backends.activemq.flavour import Flavour, Route
from proxy.backends.activemq.virtual import served_lines
from proxy.core.address import NATIVE, QUEUE, TOPIC, Address, is_temporary
from proxy.core.backend import Bounce, Parcel
from proxy.core.clock import gather, soon, spawn
from proxy.core.errors import Invalid, ProxyError, Unavailable
from proxy.core.message import Message
from proxy.core.topology import QueueSpec
from proxy.wire.stomp import header_lines

_BATCH_BYTES = 1024 * 1024
"""A broker holds a transaction in memory, and could wait for ever for room for a large one."""
_REMEMBERED = 4096
# Always the same name: Artemis keeps a session for each one until the connection ends.
_IN_TRANSACTION = b"transaction:t\n"
_PIECES = 4
"""Of a frame: command and route, the rest of the head, body, end."""


@dataclass(slots=True)
class _Part:
    """Messages for one address."""

    address: Address
    messages: list[Message]
    heads: list[bytes]
    size: int
    route: bytes | None = None

    def pieces(self, command: bytes) -> list[bytes]:
        """Its frames, left apart so that a large body is not copied."""
        pieces = [command + (self.route or b""), b"", b"", b"\0"] * len(self.heads)
        pieces[1::_PIECES] = self.heads
        pieces[2::_PIECES] = [message.body for message in self.messages]
        return pieces


@dataclass(slots=True)
class _Unit:
    """What is stored, or refused, as a whole."""

    parts: list[_Part]
    bounces: list[Bounce]
    """Shared by the units of a call."""
    done: Deferred[list[Bounce]] | None = None
    """On the last unit of a call."""
    turning_durable: Sequence[str] = ()


class Queues(NamedTuple):
    """What the backend knows of its queues, across reconnections."""

    declared: dict[str, QueueSpec]
    had_durable: dict[str, bool]
    """For those that were sent to, where the broker has more than one order."""


class Publisher:
    def __init__(self, flavour: Flavour, codec: Codec, queues: Queues) -> None:
        self._flavour = flavour
        self._link = flavour.link
        self._codec = codec
        self._queues = queues
        self._waiting: deque[_Unit] = deque()
        self._running = False
        self._accepted: set[bytes | None] = set()  # routes that the broker has taken messages for
        self._route = lru_cache(_REMEMBERED)(self._find_route)

    async def open(self) -> None:
        self._connection: Connection = await self._link.dial()
        self._connection.lost = self._lost
        self._accepted.clear()

    def publish(self, parcels: Sequence[Parcel], atomic: bool) -> Deferred[list[Bounce]]:
        bounces: list[Bounce] = []
        turning = [] if self._flavour.keeps_one_order else self._note_durability(parcels)
        may_double = self._flavour.has_virtual_topics and len(parcels) > 1
        served = served_lines(parcels, self._flavour.names) if may_double else {}
        parts = [part for parcel in parcels for part in self._encode(parcel, served, bounces)]
        if not atomic:
            groups = [[part] for part in parts]
        elif bounces:
            groups, error = [], bounces[0].error
            bounces += [Bounce(p.address, message, error) for p in parts for message in p.messages]
        else:
            # A caller who has gone is no reason to refuse the rest.
            groups = [[part for part in parts if part.address.exchange != NATIVE]]
            groups += [[part] for part in parts if part.address.exchange == NATIVE]
        units = [_Unit(group, bounces) for group in groups or [[]]]
        units[0].turning_durable = turning
        done = units[-1].done = Deferred()
        self._waiting += units
        soon(self._start)
        return done

    def _note_durability(self, parcels: Sequence[Parcel]) -> list[str]:
        """Returns the queues that get their first durable message behind transient ones."""
        had_durable = self._queues.had_durable
        before: dict[str, bool | None] = {}
        for (exchange, queue), messages in parcels:
            if exchange == QUEUE and not (had := had_durable.get(queue)):
                before.setdefault(queue, had)
                had_durable[queue] = any(message.durable for message in messages)
        return [queue for queue, had in before.items() if had is False and had_durable[queue]]

    def _encode(
        self, parcel: Parcel, served: Mapping[tuple[str, str], bytes], bounces: list[Bounce]
    ) -> Iterator[_Part]:
        to, messages = parcel
        persistent, may_expire = False, True
        if to.exchange == QUEUE:
            # From its first durable message on, all of a queue's go to the one store.
            persistent = self._queues.had_durable.get(to.key, False)
            spec = self._queues.declared.get(to.key)
            may_expire = spec is not None and spec.dead_letter_exchange is None
        encode, part = self._codec.head, _Part(to, [], [], 0)
        for message in messages:
            try:
                head = encode(message, to, persistent, may_expire)
            except Invalid as error:
                bounces.append(Bounce(to, message, error))
                continue
            if served and to.exchange == TOPIC:
                head = served.get((to.key, message.id), b"") + head
            part.messages.append(message)
            part.heads.append(head)
            part.size += len(head) + len(message.body)
            if part.size >= _BATCH_BYTES:
                yield part
                part = _Part(to, [], [], 0)
        if part.heads:
            yield part

    def _start(self) -> None:
        if not self._running:
            self._running = True
            spawn(self._run())

    async def _run(self) -> None:
        while self._waiting:
            batch = self._next_batch()
            try:
                await self._send(batch)
            except ProxyError as error:
                self._link.inbound.drop(Unavailable(str(error)))
                for unit in batch:
                    if unit.done:
                        unit.done.errback(Unavailable(str(error)))
            else:
                for unit in batch:
                    if unit.done:
                        unit.done.callback(unit.bounces)
        self._running = False

    def _next_batch(self) -> list[_Unit]:
        waiting, size = self._waiting, 0
        batch: list[_Unit] = []
        while waiting and size < _BATCH_BYTES and not (batch and waiting[0].turning_durable):
            batch.append(waiting.popleft())
            size += sum([part.size for part in batch[-1].parts])
        return batch

    async def _send(self, batch: list[_Unit]) -> None:
        if self._link.inbound.error:
            raise self._link.inbound.error
        for queue in batch[0].turning_durable:
            await self._flavour.fix_order(self._flavour.names.on_broker(queue))
        await self._flavour.prepare_replies()
        parts = [part for unit in batch for part in unit.parts]
        doubtful = list({part.address for part in parts if self._may_be_gone(part.address)})
        found: dict[Address, bytes | None] = {}
        if doubtful:
            found = dict(zip(doubtful, await gather(map(self._look_for, doubtful)), strict=True))
        for unit in batch:
            for part in unit.parts:
                to = part.address
                part.route = found[to] if to in found else self._route(to)
                if part.route is None:
                    unit.bounces += [Bounce(to, message) for message in part.messages]
        if await self._store(parts):
            for unit in batch:
                if error := await self._store(unit.parts):
                    unit.bounces += [
                        Bounce(to, message, None if _caller_left(to, error) else error)
                        for part in unit.parts
                        if part.route and (to := part.address)
                        for message in part.messages
                    ]

    def _may_be_gone(self, to: Address) -> bool:
        """Sending would bring it back, as brokers create whatever is sent to."""
        if to.exchange == QUEUE:
            return to.key not in self._queues.declared and is_temporary(to.key)
        return to.exchange == NATIVE

    async def _look_for(self, to: Address) -> bytes | None:
        route: Route | None
        try:
            if to.exchange == NATIVE:
                route = await self._flavour.reply_route(to.key)
                return _lines(route) if route else None
            there = await self._flavour.find(self._flavour.names.on_broker(to.key), likely=True)
        except Refused:
            return None
        return None if there is None else self._route(to)

    def _find_route(self, to: Address) -> bytes:
        name = self._flavour.names.on_broker(to.key)
        return _lines(self._flavour.route(name, topic=to.exchange == TOPIC))

    async def _store(self, parts: list[_Part]) -> ProxyError | None:
        """Returns the broker's reason if it refuses them."""
        if self._connection.error:
            await self.open()
        try:
            await self._transact([part for part in parts if part.route])
        except Refused as refusal:
            # A new connection ends the transaction, and shows that the broker is not just leaving.
            self._connection.drop(refusal)
            await self.open()
            return refusal.final()
        return None

    async def _transact(self, parts: list[_Part]) -> None:
        routes = {part.route for part in parts}
        if len(parts) == 1 and len(parts[0].heads) == 1:
            await self._confirmed(parts[0].pieces(b"SEND\n"))
        elif parts:
            pieces = [b"BEGIN\n%b\n\0" % _IN_TRANSACTION]
            for part in parts:
                pieces += part.pieces(b"SEND\n" + _IN_TRANSACTION)
            # Artemis would commit the rest after refusing one, so a new route is tried first.
            if not routes <= self._accepted:
                await self._confirmed(pieces)
                pieces = []
            await self._confirmed([*pieces, b"COMMIT\n" + _IN_TRANSACTION, b"\n", b"", b"\0"])
        if len(self._accepted) > _REMEMBERED:
            self._accepted.clear()
        self._accepted |= routes

    def _confirmed(self, pieces: list[bytes]) -> Deferred[object]:
        """Write frames, and ask a receipt for the last.

        Only one is ever awaited: a full Classic queue sets such a SEND aside, and lets others pass.
        """
        receipt = self._connection.new_id()
        pieces[-_PIECES] += b"receipt:%b\n" % receipt.encode()
        self._connection.write(*pieces)
        return self._connection.expect(receipt)  # type: ignore[return-value]

    def _lost(self, error: ProxyError) -> None:
        if not isinstance(error, Refused):
            self._link.inbound.drop(error)


def _lines(route: Mapping[str, str]) -> bytes:
    return header_lines(route, "1.2").encode()


def _caller_left(to: Address, error: ProxyError) -> bool:
    return to.exchange == NATIVE and isinstance(error, Invalid)
