"""The admin listener: its API, its probes and its metrics."""

from functools import partial
from typing import Any

from twisted.web.server import Site

from proxy.admin import (
    brokers,
    connections,
    console,
    delayed,
    operations,
    projects,
    queues,
    switching,
    users,
)
from proxy.admin.access import ADMIN, SCHEMES, Call, admit
from proxy.config.admin_token import ensure_token
from proxy.core.settings import MIB
from proxy.registry import Registry
from proxy.web import Routes, create_site, describe

BODY_BYTES = 4 * MIB

_PARTS = (operations, projects, users, brokers, switching, connections, queues, delayed, console)
routes = Routes[Call](*(part.routes for part in _PARTS))


@routes.add("GET", "/api/openapi.json", access=ADMIN)
async def read_description(call: Call) -> dict[str, Any]:
    """This description."""
    return describe("mqproxy admin API", routes, SCHEMES)


def create_admin_site(registry: Registry) -> Site:
    token = ensure_token(registry.catalog.config.data_dir)
    return create_site(routes.resource(partial(admit, registry, token)), BODY_BYTES)
