"""Declaring, binding, purging and deleting. Each request returns its reply."""

from __future__ import annotations

import secrets
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, get_args

from proxy.core.errors import Conflict, Forbidden, Invalid, NotFound
from proxy.core.message import plain
from proxy.core.topology import Binding, ExchangeSpec, ExchangeType, QueueSpec
from proxy.frontends.amqp.addresses import DIRECT_REPLY_TO
from proxy.wire.amqp import encode_table, spec

if TYPE_CHECKING:
    from proxy.frontends.amqp.channel import Channel

_COUNTED = 1000
_GENERATED_PREFIX = "mqproxy-gen-"  # RabbitMQ would not let us declare its own `amq.gen-`


def queue_named(channel: Channel, name: str) -> str:
    if not (name or channel.last_queue):
        raise NotFound("no queue is named, and this channel has declared none")
    return name or channel.last_queue


async def depth_of(channel: Channel, queue: str, fetch: bool = True) -> int:
    """Where the broker cannot tell, the messages in sight: with `fetch`, after taking a look."""
    tenant = channel.session.tenant
    if (depth := (await tenant.inspector.state(queue)).depth) is not None:
        return depth
    if fetch:
        async with tenant.queue(queue).reading(_COUNTED) as dispatcher:
            return dispatcher.waiting
    return tenant.queues[queue].dispatcher.waiting if queue in tenant.queues else 0


async def _declare_queue(channel: Channel, method: Any) -> Any:
    access, name = channel.session.access, method.queue
    if name == DIRECT_REPLY_TO:
        return spec.Queue.DeclareOk(name, 0, 1)
    if method.passive:
        await access.require_queue(name := queue_named(channel, name))
    elif name.startswith("amq."):
        raise Forbidden(f"the queue name {name!r} is reserved, as it starts with 'amq.'")
    else:
        wanted = QueueSpec.from_arguments(
            method.arguments,
            durable=method.durable and not method.exclusive,
            auto_delete=method.auto_delete,
            exclusive=method.exclusive,
        )
        if method.exclusive and not name:
            channel.last_queue = await access.temporary_queue(wanted)
            return spec.Queue.DeclareOk(channel.last_queue, 0, 0)
        name = name or _GENERATED_PREFIX + secrets.token_hex(16)
        await access.declare_queue(name, wanted, strict=True)
    channel.last_queue = name
    depth = 0 if method.nowait else await depth_of(channel, name, fetch=method.passive)
    in_use = channel.session.tenant.queues.get(name)
    return spec.Queue.DeclareOk(name, depth, len(in_use.dispatcher.consumers) if in_use else 0)


async def _purge_queue(channel: Channel, method: Any) -> Any:
    name = queue_named(channel, method.queue)
    return spec.Queue.PurgeOk(await channel.session.access.purge_queue(name))


async def _delete_queue(channel: Channel, method: Any) -> Any:
    session, name = channel.session, queue_named(channel, method.queue)
    try:
        await session.access.require_queue(name, "read")
    except NotFound:
        return spec.Queue.DeleteOk(0)
    depth = await depth_of(channel, name)
    if method.if_unused and await session.tenant.housekeeper.is_read(name):
        raise Conflict(f"queue {name} is in use")
    # A broker's count may be late or missing, and this must never delete a message.
    if method.if_empty and (depth or await session.tenant.inspector.peek(name, 1)):
        raise Conflict(f"queue {name} is not empty")
    await session.access.delete_queue(name)
    return spec.Queue.DeleteOk(depth)


async def _declare_exchange(channel: Channel, method: Any) -> Any:
    access = channel.session.access
    if not method.exchange:
        raise Forbidden("the default exchange cannot be declared")
    if method.passive:
        await access.require_exchange(method.exchange)
        return spec.Exchange.DeclareOk()
    kind, arguments = method.type, plain(method.arguments)
    if kind == "x-delayed-message":  # Every exchange honours `x-delay`.
        kind = arguments.get("x-delayed-type")
    if kind not in get_args(ExchangeType):
        raise Invalid(f"the exchange type {kind!r} is none of {', '.join(get_args(ExchangeType))}")
    alternate = arguments.get("alternate-exchange")
    if alternate is not None and not (isinstance(alternate, str) and len(alternate) < 256):
        raise Invalid("alternate-exchange: expected the name of an exchange")
    wanted = ExchangeSpec(
        type=kind,
        durable=method.durable,
        auto_delete=method.auto_delete,
        internal=method.internal,
        alternate_exchange=alternate,
    )
    await access.declare_exchange(method.exchange, wanted)
    return spec.Exchange.DeclareOk()


async def _delete_exchange(channel: Channel, method: Any) -> Any:
    session, name = channel.session, method.exchange
    if method.if_unused and session.tenant.catalog.router.bindings_of(name):
        raise Conflict(f"exchange {name} is in use")
    await session.access.delete_exchange(name)
    return spec.Exchange.DeleteOk()


def _binding(channel: Channel, method: Any) -> Binding:
    arguments, key = plain(method.arguments), method.routing_key
    encode_table(arguments)  # refuses what no broker could be given
    if to_exchange := method.NAME.startswith("Exchange."):
        source, destination = method.source, method.destination
    else:
        source, destination = method.exchange, queue_named(channel, method.queue)
        key = key if key or method.queue else destination
    return Binding(
        exchange=source,
        destination=destination,
        key=key,
        arguments=arguments,
        to_exchange=to_exchange,
    )


async def _bind(channel: Channel, method: Any) -> Any:
    await channel.session.access.bind(binding := _binding(channel, method))
    return spec.Exchange.BindOk() if binding.to_exchange else spec.Queue.BindOk()


async def _unbind(channel: Channel, method: Any) -> Any:
    await channel.session.access.unbind(binding := _binding(channel, method))
    return spec.Exchange.UnbindOk() if binding.to_exchange else spec.Queue.UnbindOk()


REQUESTS: dict[type, Callable[[Channel, Any], Awaitable[Any]]] = {
    spec.Queue.Declare: _declare_queue,
    spec.Queue.Purge: _purge_queue,
    spec.Queue.Delete: _delete_queue,
    spec.Queue.Bind: _bind,
    spec.Queue.Unbind: _unbind,
    spec.Exchange.Declare: _declare_exchange,
    spec.Exchange.Delete: _delete_exchange,
    spec.Exchange.Bind: _bind,
    spec.Exchange.Unbind: _unbind,
}
