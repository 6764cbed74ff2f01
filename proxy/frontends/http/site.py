"""Sorts requests into WebSocket upgrades and API calls, and decides which pages may make them."""

from collections.abc import Callable
from typing import Any

from twisted.web.resource import Resource

from proxy.config.endpoint import is_loopback
from proxy.config.http import HttpSettings
from proxy.web.problems import MEDIA_TYPE, Problem

_PREFLIGHT = {
    "Access-Control-Allow-Methods": "GET, POST, PUT, DELETE",
    "Access-Control-Allow-Headers": "Authorization, Content-Type, Last-Event-ID",
    "Access-Control-Max-Age": "600",
}


class Root(Resource):
    isLeaf = True

    def __init__(self, api: Any, websocket: Any, settings: Callable[[], HttpSettings]) -> None:
        Resource.__init__(self)
        self._api = api
        self._websocket = websocket
        self._settings = settings

    def render(self, request: Any) -> Any:
        if (origin := request.getHeader(b"origin")) is not None:
            if not self._admits(origin.decode("latin-1"), request):
                detail = "pages from this origin may not connect; list it in http.origins"
                request.setResponseCode(403)
                request.setHeader("Content-Type", MEDIA_TYPE)
                return Problem(403, "origin_refused", detail).details.model_dump_json().encode()
            request.setHeader("Access-Control-Allow-Origin", origin)
            request.setHeader("Vary", "Origin")
            if request.method == b"OPTIONS":
                request.setResponseCode(204)
                for name, value in _PREFLIGHT.items():
                    request.setHeader(name, value)
                return b""
        upgrades = (request.getHeader(b"upgrade") or b"").lower() == b"websocket"
        return (self._websocket if upgrades else self._api).render(request)

    def _admits(self, origin: str, request: Any) -> bool:
        listed = self._settings().origins
        if origin in listed or "*" in listed:
            return True
        # Libraries name the server itself as their origin. So does a page whose site has pointed
        # its own name at 127.0.0.1, to reach a proxy that trusts its machine.
        host = (request.getHeader(b"host") or b"").decode("latin-1")
        if origin.partition("://")[2] != host:
            return False
        arrived_at = getattr(request.getHost(), "host", "").removeprefix("::ffff:")
        name = request.getRequestHostname().decode("latin-1").strip("[]")
        return is_loopback(name) or not is_loopback(arrived_at)
