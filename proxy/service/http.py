"""Puts the `http` listener together."""

from functools import cache

from twisted.web.server import Site

from proxy.config.catalog import PIN, pin_name
from proxy.config.http import HttpSettings
from proxy.core.entrance import Entrance
from proxy.core.store import Change
from proxy.core.tenant import Tenant
from proxy.frontends.http.api import api_resource
from proxy.frontends.http.projects import Projects
from proxy.frontends.http.site import Root
from proxy.frontends.stomp.websocket import websocket_resource
from proxy.registry import Registry
from proxy.web import create_site


class _Directory:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    @property
    def settings(self) -> HttpSettings:
        return self._registry.catalog.config.http

    def project_of(self, token: str) -> str | None:
        return self._registry.catalog.project_of(token)

    def brokers_of(self, project: str) -> list[str]:
        found = self._registry.catalog.projects.get(project)
        return found.brokers if found else []

    def tenant(self, project: str, pin: str | None = None) -> Tenant | None:
        if project not in self._registry.catalog.projects:
            return None
        return self._registry.tenants.get(project if pin is None else pin_name(project, pin))

    async def pin(self, project: str, broker: str) -> None:
        record = Change(PIN, pin_name(project, broker), [project, broker])
        await self._registry.change(lambda _: [record])


@cache
def _projects(registry: Registry) -> Projects:
    return Projects(_Directory(registry), registry.store, registry.store.received)


def create_http_site(entrance: Entrance, registry: Registry) -> Site:
    projects = _projects(registry)
    api, websocket = api_resource(projects, entrance.throttle), websocket_resource(entrance)
    root = Root(api, websocket, lambda: projects.directory.settings)
    return create_site(root, entrance.limits.frame_bytes)
