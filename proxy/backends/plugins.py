"""Finding the code for a backend by its URL scheme."""

from collections.abc import Callable
from functools import cache
from importlib.metadata import EntryPoints, entry_points

from proxy.core.backend import Backend, BackendContext
from proxy.core.errors import Invalid


@cache
def _installed() -> EntryPoints:
    return entry_points(group="mqproxy.backends")


def create_backend(context: BackendContext) -> Backend:
    scheme = context.url.partition(":")[0]
    if scheme not in _installed().names:
        schemes = ", ".join(f"{name}:" for name in sorted(_installed().names))
        raise Invalid(f"url: unknown kind of backend; it must start with one of {schemes}")
    create: Callable[[BackendContext], Backend] = _installed()[scheme].load()
    return create(context)
