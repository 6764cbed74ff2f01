"""Backends, which the API calls brokers. No route gives out a login or an option's value."""

from typing import Any, Literal, get_args

from pydantic import Field

from proxy.admin.access import ADMIN, Call
from proxy.admin.projects import defined_in_file
from proxy.config import BackendConfig
from proxy.config.catalog import BACKEND, Catalog
from proxy.config.model import Label
from proxy.core.errors import NotFound
from proxy.core.store import Change
from proxy.core.topology import ExchangeType, Model
from proxy.web import Problem, Routes

routes = Routes[Call](access=ADMIN)


class BrokerSettings(Model):
    url: str = Field(repr=False)
    options: dict[str, Any] = Field({}, description="The other keys of a backend's table.")


class NewBroker(BrokerSettings):
    name: Label


class BrokerView(Model):
    name: str
    origin: Literal["file", "api"]
    kind: str = Field(description="The URL's scheme.")
    url: str = Field(description="Without its login and query.")
    options: list[str]
    strategies: list[ExchangeType]
    projects: list[str] = Field(description="The tenants that have messages on it.")


def _projects_on(call: Call, name: str) -> list[str]:
    return sorted(id for id, used in call.registry.backends_in_use().items() if name in used)


def _without_secrets(url: str) -> str:
    scheme, slashes, rest = url.partition("?")[0].partition("://")
    return scheme + slashes + rest.rpartition("@")[2]


def _record(name: str, body: BrokerSettings) -> Change:
    return Change(BACKEND, name, body.options | {"url": body.url})


def _find(catalog: Catalog, name: str) -> BackendConfig:
    if name not in catalog.backends:
        raise NotFound(f"there is no backend {name!r}")
    return catalog.backends[name]


def _check_changeable(catalog: Catalog, name: str) -> None:
    _find(catalog, name)
    if name in catalog.config.backends:
        raise defined_in_file(f"the backend {name}")


@routes.add("GET", "/api/brokers")
async def list_brokers(call: Call) -> list[BrokerView]:
    """List the backends, those of the configuration file included."""
    return [await read_broker(call, name) for name in sorted(call.registry.catalog.backends)]


@routes.add("POST", "/api/brokers", status=201)
async def create_broker(call: Call, body: NewBroker) -> BrokerView:
    """Add a backend. It is not dialled until a tenant uses it."""

    def propose(catalog: Catalog) -> list[Change]:
        if body.name in catalog.backends:
            raise Problem(409, "duplicate", f"there is a backend {body.name} already")
        return [_record(body.name, body)]

    await call.registry.change(propose)
    return await read_broker(call, body.name)


@routes.add("GET", "/api/brokers/{name}")
async def read_broker(call: Call, name: str) -> BrokerView:
    """Read a backend."""
    catalog = call.registry.catalog
    backend = _find(catalog, name)
    return BrokerView(
        name=name,
        origin="file" if name in catalog.config.backends else "api",
        kind=backend.scheme,
        url=_without_secrets(backend.url),
        options=sorted(backend.options),
        strategies=list(get_args(ExchangeType)),
        projects=_projects_on(call, name),
    )


@routes.add("PUT", "/api/brokers/{name}")
async def change_broker(call: Call, name: str, body: BrokerSettings) -> BrokerView:
    """Change a backend's login, hosts or options. One in use must stay the same broker."""

    def propose(catalog: Catalog) -> list[Change]:
        _check_changeable(catalog, name)
        return [_record(name, body)]

    await call.registry.change(propose)
    return await read_broker(call, name)


@routes.add("DELETE", "/api/brokers/{name}", status=204)
async def delete_broker(call: Call, name: str) -> None:
    """Delete a backend that no tenant is on, or may use."""

    def propose(catalog: Catalog) -> list[Change]:
        _check_changeable(catalog, name)
        if holding := _projects_on(call, name):
            raise Problem(409, "in_use", f"{name} holds the messages of {', '.join(holding)}")
        if listing := [id for id, project in catalog.projects.items() if name in project.brokers]:
            raise Problem(409, "in_use", f"{name} is among the brokers of {', '.join(listing)}")
        return [Change(BACKEND, name, None)]

    await call.registry.change(propose)
