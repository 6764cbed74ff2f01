"""What the URL and the options say."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Self

from pydantic import Field

from proxy.backends.urls import parse_options, parse_url
from proxy.core.backend import BackendContext
from proxy.core.errors import Invalid
from proxy.net.dial import TlsOptions


class Options(TlsOptions):
    heartbeat: Annotated[int, Field(ge=1, le=3600)] = 10
    """Seconds. A broker that is silent for twice as long counts as lost."""
    delivery_limit: Annotated[int, Field(ge=2)] = 20
    """The lowest delivery limit that the broker's defaults or policies put on quorum queues."""
    management_url: str | None = Field(None, pattern="^https?://", repr=False)


@dataclass(frozen=True)
class Settings:
    hosts: list[tuple[str, int]]
    tls: dict[str, Any]
    """By host; empty without TLS."""
    username: str
    password: str = field(repr=False)
    virtual_host: str
    options: Options
    tenant: str

    @classmethod
    def read(cls, context: BackendContext) -> Self:
        secure = context.url.startswith("amqps:")
        url = parse_url(context.url, 5671 if secure else 5672)
        options = parse_options(Options, context)
        if not secure and (options.cert_file or (options.ca_file and not options.management_url)):
            raise Invalid("url: TLS files are given, so it must start with amqps://")
        tls = {host: options.for_host(host, context.config_dir) for host, _ in url.hosts if secure}
        login = ("guest", "guest") if url.username is None else (url.username, url.password or "")
        return cls(url.hosts, tls, *login, url.path or "/", options, context.tenant)
