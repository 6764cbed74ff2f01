"""Why the proxy says no. Each front end maps these to its own error frames or codes."""


class ProxyError(Exception):
    """A refusal. Its text names the cause, holds no secret and may be shown to a client."""


class Invalid(ProxyError):
    """The input makes no sense, or the broker cannot hold it."""


class Unauthorized(ProxyError):
    """The login was refused."""


class Forbidden(ProxyError):
    """The user may not do this."""


class NotFound(ProxyError):
    """There is no such queue, exchange, tenant or backend."""


class Conflict(ProxyError):
    """It exists with other settings, or its present state rules this out."""


class Locked(ProxyError):
    """Another connection has it to itself."""


class OverLimit(ProxyError):
    """A stated limit or quota is used up."""


class QueueFull(OverLimit):
    """The queue takes no more for now. Other sends may still succeed."""


class Unavailable(ProxyError):
    """The backend is away. What was asked of it may or may not have happened."""


def may_pass(error: ProxyError | None) -> bool:
    """Whether it is the backend that is away or out of room, so that a later try may succeed."""
    return isinstance(error, Unavailable | OverLimit) and not isinstance(error, QueueFull)
