"""A logged-in connection: the core as a front end sees it."""

from __future__ import annotations

import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, Protocol

from proxy.core.access import Access
from proxy.core.address import topic_address
from proxy.core.backend import Delivery
from proxy.core.clock import later, now_ms, spawn
from proxy.core.consumer import Consumer, ConsumerOptions, Sink, Source
from proxy.core.dispatcher import body_bytes
from proxy.core.errors import OverLimit, ProxyError, Unavailable
from proxy.core.message import Headers, as_text
from proxy.core.outbox import Outbox, Sender
from proxy.core.queue import WIDE
from proxy.core.settings import UserSettings
from proxy.core.topics import Browse, TopicShare

if TYPE_CHECKING:
    from proxy.core.tenant import Tenant


Tracer = Callable[[dict[str, object]], None]
_SECRET_HEADER = re.compile("pass|secret|token|authorization|cookie|api.?key", re.IGNORECASE)


class Client(Protocol):
    """The front end's side of a session."""

    protocol: str
    peer: str

    def set_reading(self, reading: bool) -> None:
        """While not reading, the client's heart-beat deadline must stop too."""

    def dismiss(self, error: ProxyError) -> None:
        """Read no more, confirm what is under way, tell the client why, and hang up."""


class _LateAck(NamedTuple):
    after: list[tuple[Outbox, int]]
    source: Source
    deliveries: list[Delivery]


class Session:
    __slots__ = (
        "_closed",
        "_has_left",
        "_late_acks",
        "_outboxes",
        "_reading",
        "_throttled",
        "_unconfirmed_bytes",
        "access",
        "client",
        "client_id",
        "connected_at",
        "consumers",
        "id",
        "tenant",
        "tracer",
        "transaction_bytes",
        "username",
    )

    def __init__(self, tenant: Tenant, username: str, user: UserSettings, client: Client) -> None:
        self.id = secrets.token_hex(8)
        self.tenant = tenant
        self.username = username
        self.client = client
        self.access = Access(tenant, username, user)
        self.connected_at = now_ms()
        self.client_id: str | None = None
        self.consumers: dict[Consumer, str] = {}  # each with the destination that it reads
        self.tracer: Tracer | None = None  # while set, the front end calls `trace` for each frame
        self.transaction_bytes = 0
        self._outboxes: list[Outbox] = []
        self._late_acks: list[_LateAck] = []
        self._unconfirmed_bytes = 0
        self._throttled = 0
        self._reading = True
        self._has_left = self._closed = False

    async def claim_client_id(self, client_id: str) -> None:
        refusal = f"client-id {client_id!r} is in use by another connection"
        await self.tenant.claim(f"client/{client_id}", self, refusal)
        self.client_id = client_id

    def trace(self, direction: str, command: str, headers: Headers, size: int) -> None:
        """Bodies are left out, and headers that look secret are hidden."""
        if self.tracer is not None:
            shown = {
                name: "***" if _SECRET_HEADER.search(name) else as_text(value)
                for name, value in headers.items()
            }
            self.tracer(
                {
                    "time": now_ms(),
                    "direction": direction,
                    "command": command,
                    "headers": shown,
                    "body_bytes": size,
                }
            )

    # Sending

    def outbox(self, sender: Sender) -> Outbox:
        self._outboxes.append(outbox := Outbox(self, sender))
        return outbox

    async def close_outbox(self, outbox: Outbox) -> None:
        await outbox.drained()
        self._outboxes.remove(outbox)

    async def drained(self) -> None:
        """Wait until every earlier send is answered, as what follows may depend on it."""
        for outbox in list(self._outboxes):
            if outbox.confirmed < outbox.sent:
                await outbox.drained()

    def weigh(self, size: int) -> None:
        self._unconfirmed_bytes += size
        self._update_reading()

    def hold_reading(self, seconds: float) -> None:
        self._throttle(1)
        later(seconds, self._throttle, -1)

    def _throttle(self, step: int) -> None:
        self._throttled += step
        self._update_reading()

    def _update_reading(self) -> None:
        # Never the depth of a queue: a worker's ACKs share its socket with its sends.
        within_limit = self._unconfirmed_bytes < self.tenant.limits.unconfirmed_bytes
        reading = within_limit and not self._throttled
        if reading != self._reading:
            self._reading = reading
            self.client.set_reading(reading)

    def sends_answered(self, size: int) -> None:
        late = self._late_acks
        while late and all(outbox.confirmed >= position for outbox, position in late[0].after):
            ack = late.pop(0)
            ack.source.settle(ack.deliveries)
        self.weigh(-size)

    def send_failed(self) -> None:
        """A result may be lost, so the jobs acknowledged after it are to be done again."""
        late, self._late_acks = self._late_acks, []
        for ack in late:
            ack.source.requeue(ack.deliveries, False)

    # Subscribing

    async def consume(self, queue: str, sink: Sink, options: ConsumerOptions) -> Consumer:
        self._check_subscriptions()
        await self.access.require_queue(queue, "read")
        source = self.tenant.queue(queue)
        consumer = Consumer(source, sink, options)
        await source.join(consumer)
        return self._adopt(consumer, f"/queue/{queue}")

    async def listen(self, pattern: str, sink: Sink, options: ConsumerOptions) -> Consumer:
        """A plain topic subscription: whatever is published from now on, while it lasts."""
        self._check_subscriptions()
        self.access.check("read", topic_address(pattern))
        share = TopicShare(self.tenant, pattern, options.selector)
        consumer = Consumer(
            share, sink, replace(options, selector=None) if options.selector else options
        )
        share.dispatcher.join(consumer)
        await self.tenant.topics.add(pattern, share.received)
        return self._adopt(consumer, f"/topic/{pattern}")

    async def browse(self, queue: str, sink: Sink, options: ConsumerOptions) -> Consumer:
        """Copies of the queue's waiting messages. The consumer is then cancelled with None."""
        self._check_subscriptions()
        await self.access.require_queue(queue, "read")
        messages = await self.tenant.inspector.peek(queue, WIDE)
        copies = [Delivery(each, None, None) for each in filter(options.selector, messages)]
        source = Browse(self.tenant)
        consumer = Consumer(source, sink, replace(options, selector=None))
        source.dispatcher.join(consumer)
        if copies:
            source.dispatcher.note_size(body_bytes(copies) // len(copies) + 1024)
            source.dispatcher.add(copies, body_bytes(copies))
        return self._adopt(consumer, f"/queue/{queue}")

    async def get(self, queue: str, sink: Sink) -> tuple[Consumer, Delivery] | None:
        """The queue's first message, held by a consumer that is already stopped."""
        await self.access.require_queue(queue, "read")
        source = self.tenant.queue(queue)
        async with source.reading(1):
            delivery = await source.take_one()
        if delivery is None:
            return None
        consumer = Consumer(source, sink, ConsumerOptions())
        consumer.stopped = True
        consumer.held.add(delivery)
        self.tenant.counters.delivered += 1
        return self._adopt(consumer, f"/queue/{queue}"), delivery

    def _check_subscriptions(self) -> None:
        tenant = self.tenant
        limit, quota = tenant.limits.subscriptions, tenant.settings.quotas.subscriptions
        if len(self.consumers) >= limit:
            raise OverLimit(f"a connection may have {limit} subscriptions")
        if quota is not None and tenant.subscriptions >= quota:
            raise OverLimit(f"the tenant's quota of {quota} subscriptions is used up")

    def _adopt(self, consumer: Consumer, destination: str) -> Consumer:
        self.consumers[consumer] = destination
        self.tenant.subscriptions += 1
        if self._has_left:
            self.release(consumer)
        return consumer

    def stop(self, consumer: Consumer) -> None:
        """End a subscription. What it holds can still be acknowledged."""
        consumer.stop()
        if not consumer.held and self.consumers.pop(consumer, None) is not None:
            self.tenant.subscriptions -= 1

    def release(self, consumer: Consumer) -> None:
        """End a subscription, and give back what it holds."""
        consumer.stop()
        self.nack(consumer, list(consumer.held), refused=False)
        self.stop(consumer)

    # Acknowledging

    def ack(self, consumer: Consumer, deliveries: list[Delivery]) -> None:
        """Credit is freed at once. The backend hears only when earlier durable sends are safe,
        so that a crash cannot lose both a job and its result."""
        if deliveries := self._let_go(consumer, deliveries):
            self.tenant.counters.acknowledged += len(deliveries)
            after = [
                (each, each.last_durable)
                for each in self._outboxes
                if each.confirmed < each.last_durable
            ]
            if after:
                self._late_acks.append(_LateAck(after, consumer.source, deliveries))
            else:
                consumer.source.settle(deliveries)

    def nack(self, consumer: Consumer, deliveries: list[Delivery], refused: bool = True) -> None:
        """Have them delivered again."""
        if deliveries := self._let_go(consumer, deliveries):
            consumer.source.requeue(deliveries, refused)

    def reject(
        self, consumer: Consumer, deliveries: list[Delivery], fallback: str | None = None
    ) -> None:
        """Dead-letter them: as their queue says, or else to the queue named `fallback`."""
        if deliveries := self._let_go(consumer, deliveries):
            consumer.source.reject(deliveries, fallback)

    def _let_go(self, consumer: Consumer, deliveries: list[Delivery]) -> list[Delivery]:
        if not consumer.held.issuperset(deliveries):  # it was released in the meantime
            deliveries = [each for each in deliveries if each in consumer.held]
        consumer.let_go(deliveries)
        if consumer.stopped:
            self.stop(consumer)
        return deliveries

    # The end

    def leave(self) -> None:
        """Unacknowledged messages go back. Sends already made still go out."""
        self._has_left = True
        for consumer in list(self.consumers):
            self.release(consumer)

    def close(self) -> None:
        """Leave, and give up every name. No request may be under way, as it could take another."""
        if not self._closed:
            self._closed = True
            self.leave()
            spawn(self._clear_up())

    async def vacate(self) -> None:
        """Free the names that the client holds. Await it before the last answer to a client that
        takes its leave, as that client may come straight back for them."""
        with suppress(Unavailable):  # `close` keeps trying
            await self._free_names()

    async def _free_names(self) -> None:
        if self.client_id is not None:
            await self.tenant.disclaim(f"client/{self.client_id}", self)
        await self.drained()
        await self.access.give_up_queues(temporary=False)

    async def _free_all(self) -> None:
        await self._free_names()
        await self.access.give_up_queues(temporary=True)

    async def _clear_up(self) -> None:
        try:
            await self._free_all()
        except Unavailable:
            self.tenant.keep_trying(self._free_all)
        finally:
            self.tenant.session_ended(self)
