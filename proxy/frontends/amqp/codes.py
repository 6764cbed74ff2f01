"""Reply codes and their scopes. They are RabbitMQ's, because clients branch on them."""

from typing import Any, NamedTuple

from proxy.core import errors
from proxy.wire.amqp import AmqpError, Oversized, Publish, spec

REFUSALS = (errors.ProxyError, AmqpError)

_CODES: dict[type[Exception], int] = {
    errors.Invalid: spec.PRECONDITION_FAILED,
    errors.Conflict: spec.PRECONDITION_FAILED,
    errors.OverLimit: spec.PRECONDITION_FAILED,
    errors.Unauthorized: spec.ACCESS_REFUSED,
    errors.Forbidden: spec.ACCESS_REFUSED,
    errors.NotFound: spec.NOT_FOUND,
    errors.Locked: spec.RESOURCE_LOCKED,
    errors.Unavailable: spec.CONNECTION_FORCED,  # the one code that makes clients dial again
}
_OF_A_CHANNEL = (
    "CONTENT_TOO_LARGE",
    "ACCESS_REFUSED",
    "NOT_FOUND",
    "RESOURCE_LOCKED",
    "PRECONDITION_FAILED",
)
_OF_A_CONNECTION = (
    "CONNECTION_FORCED",
    "FRAME_ERROR",
    "SYNTAX_ERROR",
    "COMMAND_INVALID",
    "CHANNEL_ERROR",
    "UNEXPECTED_FRAME",
    "RESOURCE_ERROR",
    "NOT_ALLOWED",
    "NOT_IMPLEMENTED",
    "INTERNAL_ERROR",
)
_NAMES = {getattr(spec, name): name for name in _OF_A_CHANNEL + _OF_A_CONNECTION}


class Closure(NamedTuple):
    """The fields of a `channel.close` or a `connection.close`."""

    reply_code: int
    reply_text: str
    class_id: int
    method_id: int

    @property
    def ends_connection(self) -> bool:
        return _NAMES[self.reply_code] in _OF_A_CONNECTION


def closure(error: Exception, method: Any = None) -> Closure:
    """`method` is the one that failed, or its class."""
    if isinstance(error, AmqpError):
        code = error.code
    else:
        known = (_CODES[kind] for kind in type(error).__mro__ if kind in _CODES)
        code = next(known, spec.INTERNAL_ERROR)
    text = f"{_NAMES[code]} - {error}".encode(errors="replace")[:255].decode(errors="ignore")
    if isinstance(method, Publish | Oversized):
        method = spec.Basic.Publish
    elif isinstance(method, tuple):
        method = getattr(spec.Basic, type(method).__name__, None)
    return Closure(code, text, *divmod(getattr(method, "INDEX", 0), 1 << 16))


def name_of(method: Any) -> str:
    """As the specification writes it, but for the hyphens: `queue.declare`."""
    return str(getattr(method, "NAME", f"basic.{type(method).__name__}")).lower()
