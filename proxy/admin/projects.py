"""Tenants, which the API calls projects."""

import secrets
from typing import Annotated, Any, Literal

from pydantic import Field, create_model

from proxy.admin.access import ADMIN, PROJECT, Call
from proxy.config import catalog as kinds
from proxy.config.catalog import Catalog, Project, hash_token, user_key
from proxy.config.model import Label
from proxy.core.errors import Conflict, NotFound, Unavailable
from proxy.core.settings import TenantSettings
from proxy.core.store import Change
from proxy.core.tenant import Tenant
from proxy.core.topology import Model
from proxy.web import Problem, Routes, parse

routes = Routes[Call](access=PROJECT)

_SETTINGS: dict[str, Any] = {
    name: (field.annotation, field)
    for name, field in TenantSettings.model_fields.items()
    if name not in ("backend", "users")
}
_OWN_SETTINGS = {
    "dialect",
    "persistent",
    "dead_letter_queue",
    "redelivery",
    "queues",
    "exchanges",
    "bindings",
}
"""What a project's own token may change. None of it reaches beyond the project."""

Settings: Any = create_model("Settings", __base__=Model, **_SETTINGS)
Brokers = Annotated[list[str], Field(min_length=1, description="The first is its own.")]


class NewProject(Settings):
    """Without a `prefix`, it is the name and a dot."""

    name: Label
    brokers: Brokers


class ProjectChange(Settings):
    """Only the keys that are given change. Another first broker starts a switch."""

    brokers: Brokers | None = None


class ProjectView(Settings):
    id: str
    name: str
    origin: Literal["file", "api"]
    brokers: list[str]
    backend: str = Field(description="Where its sends go now.")
    users: list[str]


class ProjectToken(Model):
    id: str
    token: str = Field(description="Shown only this once.")


class Deletion(Model):
    force: bool = Field(False, description="Even if it holds messages, or its backend is away.")


def _view(call: Call, id: str) -> ProjectView:
    tenant, catalog = call.tenant(id), call.registry.catalog
    return ProjectView(
        id=id,
        name=id,
        origin="file" if id in catalog.config.tenants else "api",
        brokers=catalog.brokers_for(id),
        backend=tenant.backend_name,
        users=sorted(tenant.settings.users),
        **{name: getattr(tenant.settings, name) for name in _SETTINGS},
    )


def defined_in_file(what: str) -> Problem:
    return Problem(409, "defined_in_file", f"{what} is in the configuration file; change it there")


def _stored(catalog: Catalog, id: str) -> Project:
    if id in catalog.config.tenants:
        raise defined_in_file(f"the tenant {id}")
    if id not in catalog.projects:
        raise NotFound(f"there is no tenant {id!r}")
    return catalog.projects[id]


def _record(id: str, project: Project) -> Change:
    return Change(kinds.PROJECT, id, project.model_dump(mode="json"))


def _given(body: Any) -> dict[str, Any]:
    return {name: getattr(body, name) for name in body.model_fields_set & _SETTINGS.keys()}


def _check_brokers(catalog: Catalog, brokers: list[str]) -> None:
    if unknown := [name for name in brokers if name not in catalog.backends]:
        fault = f"there is no backend {unknown[0]!r}"
        raise Problem(400, "invalid", f"brokers: {fault}", [("brokers", fault)])


def _new_token() -> str:
    return "mqp_" + secrets.token_urlsafe(32)


@routes.add("GET", "/api/projects", access=ADMIN)
async def list_projects(call: Call) -> list[ProjectView]:
    """List the tenants, those of the configuration file included."""
    return [_view(call, id) for id in sorted(call.registry.tenants)]


@routes.add("POST", "/api/projects", status=201, access=ADMIN, bulky=True)
async def create_project(call: Call, body: NewProject) -> ProjectToken:
    """Create a tenant."""
    token = _new_token()
    defaults = {"backend": body.brokers[0], "prefix": f"{body.name}."}
    settings = parse(TenantSettings, defaults | _given(body))
    project = Project(settings=settings, brokers=body.brokers, token_hash=hash_token(token))

    def propose(catalog: Catalog) -> list[Change]:
        if body.name in catalog.tenants:
            raise Problem(409, "duplicate", f"there is a tenant {body.name} already")
        _check_brokers(catalog, body.brokers)
        return [*_without_users(catalog, body.name), _record(body.name, project)]

    await call.registry.change(propose)
    return ProjectToken(id=body.name, token=token)


@routes.add("GET", "/api/projects/{id}")
async def read_project(call: Call, id: str) -> ProjectView:
    """Read a tenant's settings."""
    return _view(call, id)


@routes.add("PATCH", "/api/projects/{id}", bulky=True)
async def change_project(call: Call, id: str, body: ProjectChange) -> ProjectView:
    """Change a tenant's settings."""
    if reserved := body.model_fields_set - _OWN_SETTINGS:
        call.require_admin(f"changing {', '.join(sorted(reserved))}")

    def propose(catalog: Catalog) -> list[Change]:
        project = _stored(catalog, id)
        brokers = body.brokers or project.brokers
        _check_brokers(catalog, brokers)
        settings = project.settings.model_copy(update=_given(body) | {"backend": brokers[0]})
        return [_record(id, project.model_copy(update={"settings": settings, "brokers": brokers}))]

    await call.registry.change(propose)
    return _view(call, id)


@routes.add("POST", "/api/projects/{id}/token")
async def replace_token(call: Call, id: str) -> ProjectToken:
    """Give a project a new token. The old one stops working."""
    token = _new_token()
    update = {"token_hash": hash_token(token)}
    await call.registry.change(
        lambda now: [_record(id, _stored(now, id).model_copy(update=update))]
    )
    return ProjectToken(id=id, token=token)


@routes.add("DELETE", "/api/projects/{id}", status=204)
async def delete_project(call: Call, id: str, query: Deletion) -> None:
    """Delete a tenant with its users, and the queues that were made through the proxy.

    One without a prefix leaves its queues on an external broker, whose own applications may be
    using them.
    """
    registry = call.registry
    _stored(registry.catalog, id)
    pins = [name for name, owner in registry.catalog.pins.items() if owner == id]
    tenants = [call.tenant(id), *(registry.tenants[pin] for pin in pins if pin in registry.tenants)]
    if not query.force and (withdrawn := [pin for pin in pins if pin not in registry.tenants]):
        raise Conflict(
            f"{withdrawn[0]} may hold messages on a backend that is no longer among the project's"
            " brokers; list it again, or add ?force=true to leave them there"
        )
    for tenant in () if query.force else tenants:
        await _require_empty(tenant)

    def lock_out(catalog: Catalog) -> list[Change]:
        project = _stored(catalog, id)
        bare = TenantSettings(backend=project.settings.backend, prefix=project.settings.prefix)
        closed = project.model_copy(update={"settings": bare})
        return [*_without_users(catalog, id), _record(id, closed)]

    await registry.change(lock_out)
    for tenant in tenants:
        if tenant.ready and _owns_queues(tenant):
            await tenant.delete_queues()
    gone = [Change(kinds.PROJECT, id, None), *(Change(kinds.PIN, pin, None) for pin in pins)]
    await registry.change(
        lambda now: [*(user for name in (id, *pins) for user in _without_users(now, name)), *gone]
    )
    for name in (id, *pins):
        await registry.store.forget(name)


def _owns_queues(tenant: Tenant) -> bool:
    return bool(tenant.settings.prefix) or not tenant.placement.writing.backend.has_native_clients


async def _require_empty(tenant: Tenant) -> None:
    advice = "add ?force=true to delete it even so"
    if tenant.switch.state.phase != "settled":
        raise Conflict(f"the tenant's switch is not finished; {advice}")
    if not tenant.ready:
        raise Unavailable(f"the backend {tenant.backend_name} is away; {advice}")
    if await tenant.store.count_delayed(tenant.name):
        raise Problem(409, "not_empty", f"the tenant has delayed messages; {advice}")
    for name in [name for name, known in tenant.catalog.queues.items() if known.spec]:
        state = await tenant.inspector.state(name)
        if state.unacknowledged or await tenant.inspector.peek(name, 1):
            raise Problem(409, "not_empty", f"the queue {name} holds messages; {advice}")


def _without_users(catalog: Catalog, id: str) -> list[Change]:
    return [
        Change(kinds.USER, user_key(id, name), None) for name in catalog.added_users.get(id, ())
    ]
