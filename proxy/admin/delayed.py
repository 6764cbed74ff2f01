"""Messages that wait for their time."""

from pydantic import Field

from proxy.admin.access import PROJECT, Call
from proxy.core.topology import Model
from proxy.web import Routes

routes = Routes[Call](access=PROJECT)


class DelayedMessage(Model):
    id: str
    destination: str
    due: int = Field(description="Of the next copy, in epoch milliseconds.")
    period: int
    repeat: int
    cron: str | None


class DelayedMessages(Model):
    count: int
    first: list[DelayedMessage] = Field(description="Those that are due soonest.")


@routes.add("GET", "/api/projects/{id}/delayed")
async def list_delayed(call: Call, id: str) -> DelayedMessages:
    """Count a tenant's delayed and repeating messages, and show the next ones."""
    tenant = call.tenant(id)
    first = [
        DelayedMessage(
            id=entry.message.id,
            destination=str(entry.message.destination),
            due=entry.due,
            period=entry.schedule.period,
            repeat=entry.schedule.repeat,
            cron=entry.schedule.cron or None,
        )
        for entry in await tenant.scheduler.upcoming()
    ]
    return DelayedMessages(count=await tenant.store.count_delayed(id), first=first)


@routes.add("DELETE", "/api/projects/{id}/delayed/{message}", status=204)
async def cancel_delayed(call: Call, id: str, message: str) -> None:
    """Cancel a delayed message, with all its later copies. One that is not waiting is no error."""
    await call.tenant(id).scheduler.cancel(message)
