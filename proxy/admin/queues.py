"""Looking into a tenant's queues, and mending what is in them."""

import base64
from collections import Counter, defaultdict
from contextlib import suppress
from typing import Any, Literal

from pydantic import Field

from proxy.admin.access import PROJECT, Call
from proxy.admin.observer import ask_all
from proxy.core.access import Access
from proxy.core.address import QUEUE, Address, queue_address, topic_address
from proxy.core.clock import gather, shielded, within
from proxy.core.errors import Invalid, ProxyError, Unavailable
from proxy.core.message import OWN_PREFIX, Message, next_id, plain
from proxy.core.settings import UserSettings
from proxy.core.tenant import Tenant
from proxy.core.topology import PLAIN_QUEUE, Model, QueueSpec
from proxy.web import Routes

routes = Routes[Call](access=PROJECT)

_DEPTH_SECONDS = 3


class QueueView(Model):
    name: str
    spec: QueueSpec
    depth: int | None = Field(description="Messages that no consumer has. Null if unknown.")
    unacknowledged: int = 0
    consumers: int = 0
    rate_in: float = Field(0, description="Messages a second, over the last few seconds.")
    rate_out: float = 0


class Peek(Model):
    count: int = Field(10, gt=0, le=100)
    body_bytes: int = Field(16 * 1024, ge=0, le=1024 * 1024, description="Longer ones are cut.")


class PeekedMessage(Model):
    id: str
    destination: str
    headers: dict[str, Any]
    reply_to: str | None
    durable: bool
    expires: int | None
    size: int
    encoding: Literal["text", "base64"]
    body: str


class Replay(Model):
    to: str | None = Field(None, description="Without it, each goes back to where it died.")
    count: int | None = Field(None, gt=0)


class Handled(Model):
    count: int


class NewMessage(Model):
    destination: str = Field(description="/queue/NAME, /topic/NAME or /exchange/NAME/KEY.")
    body: str = ""
    headers: dict[str, str] = {}


class Sent(Model):
    id: str
    routed: bool = Field(description="False if there was nobody to give it to.")


async def broker_depths(tenant: Tenant) -> dict[str, int | None]:
    """What waits on the backends, by queue. One that is away or slow leaves that unknown."""
    depths: dict[str, int | None] = dict.fromkeys(sorted(tenant.catalog.queues))

    async def measure(name: str) -> None:
        links = tenant.placement.links.values()
        found = await gather(link.backend.find_queue(name) for link in links)
        known = [info.depth if info else 0 for info in found]
        depths[name] = None if None in known else sum(filter(None, known))

    async def measure_all() -> None:
        await gather(map(measure, await tenant.inspector.names()))

    if tenant.ready:
        with suppress(ProxyError):
            await within(_DEPTH_SECONDS, shielded(measure_all()), "queue depths")
    return dict(depths)


@routes.add("GET", "/api/projects/{id}/queues")
async def list_queues(call: Call, id: str) -> list[QueueView]:
    """List a tenant's queues with their depth and rates, over every proxy."""
    tenant = call.tenant(id)
    depths = await broker_depths(tenant)
    usage: dict[str, Counter[str]] = defaultdict(Counter)
    for name, row in await ask_all(call.registry.store, "queues", id=id):
        usage[name].update(row)
    views = []
    for name, depth in sorted(depths.items()):
        fetched = usage[name].pop("fetched", 0)
        depth = None if depth is None else depth + fetched
        views.append(
            QueueView(name=name, spec=tenant.catalog.spec(name), depth=depth, **usage[name])
        )
    return views


def _cleared(call: Call, id: str) -> tuple[Tenant, Access]:
    """An operator may do what a client with every permission may, and without the long wait."""
    tenant = call.tenant(id)
    if not tenant.ready:
        raise Unavailable(f"the backend {tenant.backend_name} is away")
    return tenant, Access(tenant, "operator", UserSettings())


async def _holder(call: Call, id: str, queue: str) -> Tenant:
    tenant, access = _cleared(call, id)
    if queue not in tenant.catalog.queues:
        await access.require_queue(queue, "read")
    return tenant


@routes.add("DELETE", "/api/projects/{id}/queues/{queue}", status=204)
async def delete_queue(call: Call, id: str, queue: str) -> None:
    """Delete a queue with its messages."""
    await (await _holder(call, id, queue)).catalog.delete_queue(queue)


@routes.add("GET", "/api/projects/{id}/queues/{queue}/messages")
async def peek_queue(call: Call, id: str, queue: str, query: Peek) -> list[PeekedMessage]:
    """Look at the first messages that wait in a queue, leaving them there."""
    messages = await (await _holder(call, id, queue)).inspector.peek(queue, query.count)
    return [_peeked(message, query.body_bytes) for message in messages]


def _peeked(message: Message, body_bytes: int) -> PeekedMessage:
    encoding: Literal["text", "base64"]
    try:
        message.body.decode()
        encoding, body = "text", message.body[:body_bytes].decode(errors="ignore")
    except UnicodeDecodeError:
        encoding, body = "base64", base64.b64encode(message.body[:body_bytes]).decode()
    return PeekedMessage(
        id=message.id,
        destination=str(message.destination),
        headers={name: plain(value) for name, value in message.headers.items()},
        reply_to=message.reply_to and str(message.reply_to),
        durable=message.durable,
        expires=message.expires or None,
        size=len(message.body),
        encoding=encoding,
        body=body,
    )


@routes.add("DELETE", "/api/projects/{id}/queues/{queue}/messages")
async def purge_queue(call: Call, id: str, queue: str) -> Handled:
    """Remove the messages that wait in a queue."""
    return Handled(count=await (await _holder(call, id, queue)).inspector.purge(queue))


@routes.add("POST", "/api/projects/{id}/queues/{queue}/replay")
async def replay_queue(call: Call, id: str, queue: str, body: Replay) -> Handled:
    """Move a queue's messages on: dead letters back to their queues, or all to one queue."""
    tenant = await _holder(call, id, queue)
    if body.to is not None:
        _cleared(call, id)[1].check_queue("write", body.to)
    return Handled(count=await tenant.inspector.replay(queue, body.count, body.to))


@routes.add("POST", "/api/projects/{id}/messages", status=201, bulky=True)
async def send_message(call: Call, id: str, body: NewMessage) -> Sent:
    """Send a test message. Its headers are carried as they are, and ask for nothing."""
    tenant, access = _cleared(call, id)
    if any(name.startswith(OWN_PREFIX) for name in body.headers):
        raise Invalid(f"headers: names that start with {OWN_PREFIX} are the proxy's own")
    address = _address(body.destination)
    target = access.target(address, PLAIN_QUEUE if address.exchange == QUEUE else None)
    message = Message(next_id(), address, dict(body.headers), body.body.encode(), text=True)
    bounces = await tenant.publisher.deliver([(target, [message])])
    if bounces and bounces[0].error:
        raise bounces[0].error
    return Sent(id=message.id, routed=not bounces)


def _address(destination: str) -> Address:
    match destination.split("/", 2):
        case ["", "queue", name] if name:
            return queue_address(name)
        case ["", "topic", name] if name:
            return topic_address(name)
        case ["", "exchange", rest] if rest:
            exchange, _, key = rest.partition("/")
            return Address(exchange, key)
    raise Invalid("destination: expected /queue/NAME, /topic/NAME or /exchange/NAME/KEY")
