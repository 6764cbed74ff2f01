"""Declaring, finding and deleting queues, exchanges and bindings."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from proxy.backends.rabbitmq.names import Names
from proxy.core.address import MAX_NAME_BYTES, is_temporary
from proxy.core.backend import Exchanges, QueueInfo
from proxy.core.errors import Conflict, Forbidden, Locked, NotFound
from proxy.core.topology import Binding, ExchangeSpec, QueueSpec
from proxy.wire.amqp import spec as amqp

Request: TypeAlias = Callable[[Any], Awaitable[Any]]


class Queues:
    def __init__(self, request: Request, names: Names) -> None:
        self._request = request
        self._names = names
        self.delivery_limits: dict[str, int] = {}  # of the quorum queues declared with one

    async def declare(self, name: str, spec: QueueSpec) -> None:
        """Always durable: RabbitMQ 4.3 has no other kind that outlives a connection."""
        arguments = self._arguments(name, spec)
        method = amqp.Queue.Declare(0, self._names.queue(name), durable=True, arguments=arguments)
        while True:
            try:
                await self._request(method)
                if "x-delivery-limit" in arguments:
                    self.delivery_limits[name] = arguments["x-delivery-limit"]
                return
            except (Conflict, Forbidden, Locked) as refusal:
                if (not arguments or is_temporary(name)) and await self.find(name):
                    return
                # A native program's flags may stand, so long as the arguments agree.
                if method.durable and "inequivalent arg 'durable'" in str(refusal):
                    method.durable = False
                elif not method.auto_delete and "inequivalent arg 'auto_delete'" in str(refusal):
                    method.auto_delete = True
                elif arguments or not isinstance(refusal, Conflict):
                    raise
                else:  # It was there a moment ago, and has gone.
                    method.durable, method.auto_delete = True, False

    async def find(self, name: str) -> QueueInfo | None:
        try:
            found = await self._request(amqp.Queue.Declare(0, self._names.queue(name), True))
        except NotFound:
            return None
        except Locked:
            return QueueInfo(None)
        return QueueInfo(found.message_count, found.consumer_count)

    async def delete(self, name: str) -> None:
        await self._request(amqp.Queue.Delete(0, self._names.queue(name)))
        self.delivery_limits.pop(name, None)

    def _arguments(self, name: str, spec: QueueSpec) -> dict[str, Any]:
        arguments = spec.arguments()
        exchange, key = spec.dead_letter_exchange, spec.dead_letter_routing_key
        if exchange:
            arguments["x-dead-letter-exchange"] = self._names.exchange(exchange)
        elif exchange is not None and (key is not None or self._names.prefix):
            # Left to keep its own key, a dead letter could name another tenant's queue.
            arguments["x-dead-letter-routing-key"] = self._names.queue(name if key is None else key)
        if spec.queue_type != "quorum":
            arguments.pop("x-delivery-limit", None)  # Other queues refuse it.
        if is_temporary(name):
            arguments["x-queue-type"] = "classic"  # whatever the virtual host's default
        return arguments


class NativeExchanges(Exchanges):
    def __init__(self, request: Request, names: Names) -> None:
        self._request = request
        self._names = names

    async def declare(self, name: str, spec: ExchangeSpec) -> None:
        method = amqp.Exchange.Declare(0, self._names.exchange(name), spec.type)
        method.durable, method.internal = spec.durable, spec.internal
        if spec.alternate_exchange:
            method.arguments = {"alternate-exchange": self._names.exchange(spec.alternate_exchange)}
        try:
            await self._request(method)
        except Conflict as conflict:
            if not (spec.auto_delete and "inequivalent arg 'auto_delete'" in str(conflict)):
                raise
            method.auto_delete = True  # A native program has made it so.
            await self._request(method)

    async def exists(self, name: str) -> bool:
        try:
            if name:
                await self._request(
                    amqp.Exchange.Declare(0, self._names.exchange(name), passive=True)
                )
        except NotFound:
            return False
        return True

    async def delete(self, name: str) -> None:
        await self._request(amqp.Exchange.Delete(0, self._names.exchange(name)))

    async def bind(self, binding: Binding) -> None:
        kind = amqp.Exchange.Bind if binding.to_exchange else amqp.Queue.Bind
        for fields in self._bindings(binding):
            await self._request(kind(0, *fields[:3], arguments=fields[3]))

    async def unbind(self, binding: Binding) -> None:
        kind = amqp.Exchange.Unbind if binding.to_exchange else amqp.Queue.Unbind
        for fields in self._bindings(binding):
            await self._request(kind(0, *fields[:3], arguments=fields[3]))

    def _bindings(self, binding: Binding) -> list[tuple[str, str, str, dict[str, Any]]]:
        names = self._names
        target = (names.exchange if binding.to_exchange else names.queue)(binding.destination)
        ends = (target, names.exchange(binding.exchange))
        bindings = [(*ends, binding.key, binding.arguments)]
        # A message sent to a queue has the prefixed name as its key, and a dead letter keeps it.
        twin = names.prefix + binding.key
        if names.prefix and binding.key and len(twin.encode()) <= MAX_NAME_BYTES:
            bindings.append((*ends, twin, {**binding.arguments, "x-mqproxy-prefixed": True}))
        return bindings
