"""Looking into queues and emptying them, for browsers and operators."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, NamedTuple

from proxy.core.address import queue_address
from proxy.core.backend import Delivery
from proxy.core.clock import now_ms
from proxy.core.errors import NotFound
from proxy.core.message import Message
from proxy.core.queue import Queue
from proxy.core.target import Target
from proxy.core.topology import PLAIN_QUEUE

if TYPE_CHECKING:
    from proxy.core.tenant import Tenant

_STEP = 2000


class QueueState(NamedTuple):
    depth: int | None
    """Messages that no consumer has. None if the backend cannot tell."""
    unacknowledged: int
    consumers: int
    """The last two are of this proxy alone."""


class Inspector:
    def __init__(self, tenant: Tenant) -> None:
        self._tenant = tenant

    async def names(self) -> list[str]:
        """The queues that the proxy knows or that the backend lists."""
        listed = await self._tenant.placement.reading.call(lambda backend: backend.list_queues())
        return sorted({*self._tenant.catalog.queues, *(listed or ())})

    async def state(self, name: str) -> QueueState:
        depth: int | None = 0
        for link in self._tenant.placement.declaring:
            info = await link.find_queue(name)
            if info is not None:
                depth = None if depth is None or info.depth is None else depth + info.depth
        if (queue := self._tenant.queues.get(name)) is None:
            return QueueState(depth, 0, 0)
        consumers = queue.dispatcher.consumers
        depth = None if depth is None else depth + queue.dispatcher.waiting
        return QueueState(depth, sum(len(each.held) for each in consumers), len(consumers))

    async def peek(self, name: str, count: int) -> list[Message]:
        async with (await self._queue(name)).reading(count) as dispatcher:
            messages, now = [each.message for each in dispatcher.peek()], now_ms()
        return [each for each in messages if not 0 < each.expires <= now][:count]

    async def purge(self, name: str) -> int:
        async def discard(deliveries: list[Delivery]) -> None:
            pass

        return await self._drain(name, None, discard)

    async def replay(self, name: str, count: int | None = None, to: str | None = None) -> int:
        """Move messages to the queue `to`, or else each back to where it died."""

        async def move(deliveries: list[Delivery]) -> None:
            runs: dict[str, list[Message]] = {}
            for delivery in deliveries:
                message = delivery.message
                origin = to or message.headers.get("x-last-death-queue")
                if not origin or not isinstance(origin, str) or origin == name:
                    raise NotFound(f"message {message.id} names no queue that it came from")
                runs.setdefault(origin, []).append(
                    message.changed(destination=queue_address(origin))
                )
            sends = [(Target(queue_address(key), PLAIN_QUEUE), run) for key, run in runs.items()]
            for bounce in await self._tenant.publisher.deliver(sends):
                raise bounce.error or NotFound(f"there is no queue {bounce.address.key}")

        return await self._drain(name, count, move)

    async def _queue(self, name: str) -> Queue:
        if not await self._tenant.catalog.has_queue(name):
            raise NotFound(f"there is no queue {name}")
        return self._tenant.queue(name)

    async def _drain(
        self, name: str, limit: int | None, handle: Callable[[list[Delivery]], Awaitable[None]]
    ) -> int:
        """Handle and settle the messages that are there now. Those that come later are left."""
        queue, done = await self._queue(name), 0
        async with queue.reading(_STEP) as dispatcher:
            depth = (await self.state(name)).depth
            bounds = [each for each in (limit, depth and max(depth, dispatcher.waiting)) if each]
            while batch := dispatcher.take_first(min([_STEP, *(each - done for each in bounds)])):
                try:
                    await handle(batch)
                except BaseException:
                    queue.put_back(batch)
                    raise
                queue.settle(batch)
                done += len(batch)
                await queue.catch_up()
        return done
