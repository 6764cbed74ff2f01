"""Errors as RFC 9457 problem details, each with a code that programs can rely on."""

from collections.abc import Sequence
from http import HTTPStatus

from pydantic import Field

from proxy.core import errors
from proxy.core.topology import Model

MEDIA_TYPE = "application/problem+json"

_REFUSALS: dict[type, tuple[int, str]] = {
    errors.Invalid: (400, "invalid"),
    errors.Unauthorized: (401, "unauthorized"),
    errors.Forbidden: (403, "forbidden"),
    errors.NotFound: (404, "not_found"),
    errors.Conflict: (409, "conflict"),
    errors.Locked: (409, "locked"),
    errors.OverLimit: (429, "over_limit"),
    errors.QueueFull: (429, "queue_full"),
    errors.Unavailable: (503, "unavailable"),
    errors.ProxyError: (500, "internal"),
}


class FieldFault(Model):
    field: str
    detail: str


class ProblemDetails(Model):
    title: str
    status: int
    code: str = Field(description="Stable, unlike the wording of `detail`.")
    detail: str
    errors: list[FieldFault] = []


class Problem(Exception):
    """Raise it for a status or code that no `ProxyError` stands for."""

    def __init__(
        self, status: int, code: str, detail: str, faults: Sequence[tuple[str, str]] = ()
    ) -> None:
        super().__init__(detail)
        self.details = ProblemDetails(
            title=HTTPStatus(status).phrase,
            status=status,
            code=code,
            detail=detail,
            errors=[FieldFault(field=field, detail=text) for field, text in faults],
        )

    @classmethod
    def of(cls, error: errors.ProxyError) -> "Problem":
        status, code = next(_REFUSALS[kind] for kind in type(error).__mro__ if kind in _REFUSALS)
        return cls(status, code, str(error))


def too_large(limit: int) -> Problem:
    return Problem(413, "too_large", f"the body is over the limit of {limit} bytes")
