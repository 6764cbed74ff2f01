"""Backend URLs: `scheme://user:password@host:port,host:port/path?option=value`."""

from dataclasses import dataclass, field
from typing import TypeVar
from urllib.parse import parse_qsl, unquote, urlsplit

from pydantic import BaseModel, ValidationError

from proxy.core.backend import BackendContext
from proxy.core.errors import Invalid

Options = TypeVar("Options", bound=BaseModel)


@dataclass(frozen=True)
class BrokerUrl:
    scheme: str
    hosts: list[tuple[str, int]]
    username: str | None
    password: str | None = field(repr=False)
    path: str
    """Decoded, without its first slash."""


def parse_url(url: str, default_port: int) -> BrokerUrl:
    """Errors never quote the URL, which may hold a password."""
    hint = "write a password's / ? # and % as %2F %3F %23 and %25"
    scheme, _, rest = url.partition("://")
    authority, _, path = rest.partition("?")[0].partition("/")
    if "@" in rest[len(authority) :]:
        raise Invalid(f"url: there is an @ after the host; {hint}")
    login, at, addresses = authority.rpartition("@")
    username, colon, password = login.partition(":")
    try:
        parts = [urlsplit("//" + address) for address in addresses.split(",")]
        hosts = [(part.hostname or "", part.port or default_port) for part in parts]
        secret = unquote(password, errors="strict") if colon else None
    except ValueError:
        raise Invalid(f"url: expected {scheme}://user:password@host:port; {hint}") from None
    if not all(host for host, _ in hosts):
        raise Invalid(f"url: a host is missing; expected {scheme}://host:port")
    return BrokerUrl(scheme, hosts, unquote(username) if at else None, secret, unquote(path))


def parse_options(model: type[Options], context: BackendContext) -> Options:
    """A backend's options, from its table and from the URL's query."""
    query = dict(parse_qsl(context.url.partition("?")[2]))
    try:
        return model.model_validate({**query, **context.options})
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        if first["type"] == "extra_forbidden":
            known = ", ".join(["url", *model.model_fields])
            raise Invalid(f"{key}: unknown key; the keys here are {known}") from None
        raise Invalid(f"{key}: {first['msg']}") from None
