"""The web console's files. They are public: all that it shows, it asks the API for."""

from importlib.resources import files
from pathlib import PurePath

from proxy.admin.access import Call
from proxy.core.errors import NotFound
from proxy.web import Routes

routes = Routes[Call]()

_MEDIA = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_FILES = {file.name: file for file in (files(__name__) / "static").iterdir()}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    # With these two the browser refuses to parse any string as markup.
    "require-trusted-types-for 'script'; trusted-types 'none'"
)


@routes.add("GET", "/", media="text/html")
async def read_console(call: Call) -> bytes:
    """The web console."""
    return await read_console_file(call, "index.html")


@routes.add("GET", "/console/{name}", media="*/*")
async def read_console_file(call: Call, name: str) -> bytes:
    """A script, style sheet or picture of the web console."""
    if name not in _FILES:
        raise NotFound(f"the console has no file {name!r}")
    call.request.setHeader("Content-Type", f"{_MEDIA[PurePath(name).suffix]}; charset=utf-8")
    call.request.setHeader("Content-Security-Policy", _POLICY)
    call.request.setHeader("Referrer-Policy", "no-referrer")
    return _FILES[name].read_bytes()
