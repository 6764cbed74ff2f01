"""A tenant's clients, on every proxy."""

from typing import Any, Literal

from pydantic import Field

from proxy.admin.access import PROJECT, Call
from proxy.admin.observer import ask_all
from proxy.core.errors import NotFound
from proxy.core.topology import Model
from proxy.web import Routes

routes = Routes[Call](access=PROJECT)


class Connection(Model):
    id: str
    proxy: str
    protocol: str
    peer: str
    user: str
    client_id: str | None
    connected_at: int = Field(description="Epoch milliseconds.")
    subscriptions: int


class Subscription(Model):
    connection: str
    destination: str
    prefetch: int = Field(description="0 if the client set no limit.")
    unacknowledged: int


class TraceLength(Model):
    seconds: float = Field(5, gt=0, le=50)
    count: int = Field(100, gt=0, le=1000)


class TracedFrame(Model):
    time: int
    direction: Literal["in", "out"]
    command: str
    headers: dict[str, str]
    body_bytes: int


async def _ask(call: Call, topic: str, id: str, **arguments: Any) -> list[Any]:
    return await ask_all(call.registry.store, topic, id=call.tenant(id).name, **arguments)


async def _ask_holder(call: Call, topic: str, id: str, connection: str, **arguments: Any) -> Any:
    if not (answers := await _ask(call, topic, id, connection=connection, **arguments)):
        raise NotFound(f"there is no connection {connection!r}")
    return answers[0]


@routes.add("GET", "/api/projects/{id}/connections")
async def list_connections(call: Call, id: str) -> list[Connection]:
    """List a tenant's connections."""
    return [Connection(**row) for row in await _ask(call, "connections", id)]


@routes.add("DELETE", "/api/projects/{id}/connections/{connection}", status=204)
async def close_connection(call: Call, id: str, connection: str) -> None:
    """Close a connection. What it has not acknowledged goes back."""
    await _ask_holder(call, "close", id, connection)


@routes.add("GET", "/api/projects/{id}/connections/{connection}/trace")
async def trace_connection(
    call: Call, id: str, connection: str, query: TraceLength
) -> list[TracedFrame]:
    """Record a connection's next frames, without bodies and with secrets hidden.

    Answers after `seconds`, or as soon as there are `count` frames.
    """
    frames = await _ask_holder(call, "trace", id, connection, **query.model_dump())
    return [TracedFrame(**frame) for frame in frames]


@routes.add("GET", "/api/projects/{id}/subscriptions")
async def list_subscriptions(call: Call, id: str) -> list[Subscription]:
    """List a tenant's subscriptions."""
    return [Subscription(**row) for row in await _ask(call, "subscriptions", id)]
