"""Routes whose input and output are read from their handlers' type hints.

    @routes.add("PUT", "/api/things/{name}")
    async def put_thing(call: Call, name: str, body: NewThing, query: Options) -> Thing:
        '''The first line is the summary in the OpenAPI description.'''

The first parameter is whatever the `admit` function made of the request. `body` and `query` are
optional. A handler runs to its end even if the client leaves, so one that streams should watch
`request.notifyFinish()`.
"""

import inspect
import json
import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeAlias, TypeVar, get_type_hints
from urllib.parse import quote_from_bytes, unquote

from klein import Klein
from klein.resource import KleinResource
from pydantic import BaseModel, TypeAdapter, ValidationError
from twisted.internet.defer import Deferred
from twisted.python.failure import Failure
from twisted.web.server import Request
from werkzeug.exceptions import HTTPException

from proxy.config.explain import explain
from proxy.core.clock import deferred
from proxy.core.errors import ProxyError
from proxy.web.problems import MEDIA_TYPE, Problem, too_large

log = logging.getLogger(__name__)

Call = TypeVar("Call")
M = TypeVar("M", bound=BaseModel)
Handler = TypeVar("Handler", bound=Callable[..., Awaitable[Any]])

JSON = "application/json"
_MOST_FAULTS = 20
_MOST_READ_FAULTS = 10_000
_SMALL_BODY_BYTES = 64 * 1024


@dataclass
class Route:
    method: str
    path: str
    handler: Callable[..., Awaitable[Any]]
    access: str | None
    """For `admit` to act on, and the name of an OpenAPI security scheme. None is public."""
    status: int
    media: str
    """Unless it is JSON, the handler returns bytes, or None after writing them itself."""
    bulky: bool
    """Whether its body may be as large as the site allows. Parsing one holds the reactor up."""

    @cached_property
    def hints(self) -> dict[str, Any]:
        return get_type_hints(self.handler, include_extras=True)

    @cached_property
    def output(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.hints["return"])


Admit: TypeAlias = Callable[[Request, Route, Mapping[str, str]], Call | Awaitable[Call]]
"""Given the path's parameters too, before the body is parsed. Raises to refuse the request."""


class Routes(Generic[Call]):
    def __init__(self, *parts: "Routes[Call]", access: str | None = None) -> None:
        self.all: list[Route] = [route for part in parts for route in part.all]
        self._access = access

    def add(
        self,
        method: str,
        path: str,
        status: int = 200,
        access: str = "",
        media: str = JSON,
        bulky: bool = False,
    ) -> Callable[[Handler], Handler]:
        def register(handler: Handler) -> Handler:
            self.all.append(
                Route(method, path, handler, access or self._access, status, media, bulky)
            )
            return handler

        return register

    def resource(self, admit: Admit[Call]) -> KleinResource:
        app = Klein()
        app.url_map.merge_slashes = False
        app.handle_errors(_show_failure)
        for number, route in enumerate(self.all):
            rule = route.path.replace("{", "<").replace("}", ">")
            app.route(rule, methods=[route.method], endpoint=str(number))(_view(route, admit))
        return _Resource(app)


class _Resource(KleinResource):
    def render(self, request: Any) -> Any:
        # Twisted has decoded the segments, so a name's own slash would pass for a separator.
        request.postpath = [quote_from_bytes(part, safe="").encode() for part in request.postpath]
        request.setHeader("Server", "mqproxy")
        request.setHeader("Cache-Control", "no-store")
        request.setHeader("X-Content-Type-Options", "nosniff")
        return super().render(request)


def _view(route: Route, admit: Admit[Any]) -> Callable[..., Deferred[Any]]:
    def view(request: Request, /, **path: str) -> Deferred[Any]:
        shield: Deferred[Any] = Deferred()  # what Klein cancels when the client leaves
        names = {name: unquote(value) for name, value in path.items()}
        deferred(_serve(route, admit, request, names)).chainDeferred(shield)
        return shield

    return view


async def _serve(route: Route, admit: Admit[Any], request: Any, path: dict[str, str]) -> Any:
    content = request.content.getvalue()  # now, as it is closed when the client leaves
    if len(content) > _SMALL_BODY_BYTES and not route.bulky:
        raise too_large(_SMALL_BODY_BYTES)
    call = admit(request, route, path)
    if inspect.isawaitable(call):
        call = await call
    arguments: dict[str, Any] = {**path}
    if "query" in route.hints:
        query = {_text(name): _text(values[-1]) for name, values in request.args.items()}
        arguments["query"] = parse(route.hints["query"], query)
    if "body" in route.hints:
        arguments["body"] = parse(route.hints["body"], content or b"{}")
    request.setResponseCode(route.status)
    request.setHeader("Content-Type", route.media)
    result = await route.handler(call, **arguments)
    if result is None or isinstance(result, bytes):
        return result
    return json.dumps(route.output.dump_python(result, mode="json", by_alias=True)).encode()


def _text(raw: bytes) -> str:
    return raw.decode(errors="replace")


def parse(model: type[M], data: bytes | Mapping[str, Any]) -> M:
    """Validate JSON or a mapping, or raise the problem that names the faulty fields."""
    try:
        if isinstance(data, bytes):
            return model.model_validate_json(data)
        return model.model_validate(data)
    except ValidationError as error:
        if error.error_count() > _MOST_READ_FAULTS:
            faults = [("body", f"{error.error_count()} of its fields are unknown or invalid")]
        else:
            faults = [(key or "body", text) for key, text in explain(error, model, _MOST_FAULTS)]
        raise Problem(400, "invalid", "; ".join(map(": ".join, faults)), faults) from None


def bearer_token(request: Request) -> str | None:
    scheme, _, token = _text(request.getHeader(b"authorization") or b"").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None


def _show_failure(request: Any, failure: Failure) -> bytes | None:
    match failure.value:
        case Problem() as problem:
            pass
        case ProxyError() as error:
            problem = Problem.of(error)
        case HTTPException(code=405) as error:
            request.setHeader("Allow", dict(error.get_headers())["Allow"])
            problem = Problem(405, "method_not_allowed", "this path does not take that method")
        case HTTPException():
            problem = Problem(404, "no_such_route", "there is nothing at this path")
        case _:
            log.error("unexpected error", extra={"traceback": failure.getTraceback()})
            problem = Problem(500, "internal", "the proxy failed; see its log")
    if request.startedWriting:
        return None
    request.setResponseCode(problem.details.status)
    request.setHeader("Content-Type", MEDIA_TYPE)
    if problem.details.status == 401 and not request.responseHeaders.hasHeader("WWW-Authenticate"):
        request.setHeader("WWW-Authenticate", "Bearer")
    return json.dumps(problem.details.model_dump()).encode()
