"""The messaging API as a whole, and its description."""

from functools import cache, partial
from typing import Any

from proxy.core.entrance import LoginThrottle
from proxy.frontends.http import profiles, receiving, sending
from proxy.frontends.http.access import SCHEMES, Call, admit
from proxy.frontends.http.projects import Projects
from proxy.web import Routes, describe

routes = Routes[Call](profiles.routes, sending.routes, receiving.routes)


@routes.add("GET", "/api/openapi.json")
async def read_description(call: Call) -> dict[str, Any]:
    """This description."""
    return _description()


@cache
def _description() -> dict[str, Any]:
    description = describe("mqproxy messaging API", routes, SCHEMES)
    for path, operations in description["paths"].items():
        for operation in operations.values():  # the roles share their handlers
            operation["tags"] = [part := path.split("/")[2].removesuffix(".json")]
            operation["operationId"] = f"{part}_{operation['operationId']}"
    description["paths"][sending.RAW_PATH]["post"]["requestBody"] = {"content": {"*/*": {}}}
    return description


def api_resource(projects: Projects, throttle: LoginThrottle) -> Any:
    return routes.resource(partial(admit, projects, throttle))
