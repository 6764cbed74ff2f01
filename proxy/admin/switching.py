"""Starting and watching a tenant's move to another backend."""

from proxy.admin.access import PROJECT, Call
from proxy.core.switch import Switch
from proxy.core.switch_state import Plan, Status, Stranded
from proxy.core.topology import Model
from proxy.web import Problem, Routes

routes = Routes[Call](access=PROJECT)


class Forced(Model):
    force: bool = False


class SwitchTarget(Model):
    backend: str


class SwitchStart(SwitchTarget, Forced):
    pass


async def _cleared(call: Call, id: str, backend: str) -> Switch:
    switch, catalog = call.tenant(id).switch, call.registry.catalog
    listed = backend in catalog.brokers_for(id) or backend == switch.state.source
    if not (listed or call.is_admin):
        raise Problem(403, "broker_not_allowed", f"{backend!r} is not among the project's brokers")
    await call.registry.check_target(id, backend)
    return switch


@routes.add("GET", "/api/projects/{id}/switch")
async def read_switch(call: Call, id: str) -> Status:
    """See where a tenant is, and how far each queue has come."""
    return await call.tenant(id).switch.status()


@routes.add("POST", "/api/projects/{id}/switch/plan")
async def plan_switch(call: Call, id: str, body: SwitchTarget) -> Plan:
    """See what would move and what stands in the way, changing nothing."""
    switch = await _cleared(call, id, body.backend)
    return await switch.plan(body.backend)


@routes.add("POST", "/api/projects/{id}/switch", status=202)
async def start_switch(call: Call, id: str, body: SwitchStart) -> Status:
    """Start a switch. Naming the source of one that is under way turns it back."""
    switch = await _cleared(call, id, body.backend)
    await switch.start(body.backend, body.force)
    return await read_switch(call, id)


@routes.add("POST", "/api/projects/{id}/switch/finish")
async def finish_switch(call: Call, id: str, body: Forced) -> Status:
    """After the flip, carry the last of the source over and let go of it."""
    await call.tenant(id).switch.finish(body.force)
    return await read_switch(call, id)


@routes.add("POST", "/api/projects/{id}/switch/abort")
async def abort_switch(call: Call, id: str, body: Forced) -> Stranded:
    """Go on from the source because the target is lost, and report what is stranded there."""
    return await call.tenant(id).switch.abort(body.force)
