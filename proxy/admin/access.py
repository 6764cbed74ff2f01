"""Who may call what: the administrator everything, a project's token only its own project."""

import hmac
import logging
from collections.abc import Mapping
from dataclasses import dataclass

from twisted.web.server import Request

from proxy.core.errors import Forbidden, Unauthorized
from proxy.core.tenant import Tenant
from proxy.registry import Registry
from proxy.web import Route, bearer_token

log = logging.getLogger(__name__)

ADMIN, PROJECT = "admin", "project"
SCHEMES = {
    ADMIN: {"type": "http", "scheme": "bearer", "description": "The admin token."},
    PROJECT: {
        "type": "http",
        "scheme": "bearer",
        "description": "The admin token, or the token of the project in the path.",
    },
}


@dataclass(frozen=True)
class Call:
    request: Request
    registry: Registry
    is_admin: bool = False

    def tenant(self, id: str) -> Tenant:
        return self.registry.tenant(id)

    def require_admin(self, what: str) -> None:
        if not self.is_admin:
            raise Forbidden(f"{what} needs the admin token")


def admit(
    registry: Registry, admin_token: str, request: Request, route: Route, path: Mapping[str, str]
) -> Call:
    if route.access is None:
        return Call(request, registry)
    token = bearer_token(request)
    if token is None:
        raise Unauthorized("send a token, as `Authorization: Bearer TOKEN`")
    is_admin = hmac.compare_digest(token.encode(), admin_token.encode())
    if not is_admin:
        project = registry.catalog.project_of(token)
        if project is None:
            raise Unauthorized("the token is wrong")
        if route.access != PROJECT or path["id"] != project:
            raise Forbidden(f"this token is only for /api/projects/{project}")
    if route.method != "GET":
        fields = {"method": route.method, "path": route.path.format_map(path)}
        log.info("admin request", extra=fields | {"by": ADMIN if is_admin else PROJECT})
    return Call(request, registry, is_admin)
