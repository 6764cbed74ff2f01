"""Calling a running proxy's admin API from a command."""

import functools
import http.client
import json
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

import click

from proxy.backends.urls import parse_url
from proxy.cli.options import ca_file_option, config_option
from proxy.cli.stomp_client import tls_for
from proxy.config import load_config
from proxy.config.admin_token import find_token
from proxy.core.errors import Invalid, NotFound, ProxyError, Unavailable

_SECONDS = 120


class AdminClient:
    def __init__(self, host: str, port: int, tls: ssl.SSLContext | None, token: str) -> None:
        self._token = token
        self._connection = (
            http.client.HTTPSConnection(host, port, timeout=_SECONDS, context=tls)
            if tls
            else http.client.HTTPConnection(host, port, timeout=_SECONDS)
        )

    def call(self, method: str, *path: str, body: Any = None, query: str = "") -> Any:
        """`path` is the segments after /api."""
        target = "/api/" + "/".join(quote(part, safe="") for part in path) + query
        headers = {"Authorization": f"Bearer {self._token}".encode()}
        connection = self._connection
        try:
            connection.request(method, target, None if body is None else json.dumps(body), headers)
            response = connection.getresponse()
            answer = json.loads(response.read() or b"null")
            if response.status >= 400:
                raise (Unavailable if response.status == 503 else ProxyError)(answer["detail"])
        except (OSError, http.client.HTTPException, ValueError, LookupError, TypeError) as error:
            place = f"{connection.host}:{connection.port}"
            raise Unavailable(f"no admin listener answers at {place}: {error}") from None
        finally:
            connection.close()
        return answer


def find_admin(file: Path | None, url: str | None, ca_file: Path | None) -> AdminClient:
    config = load_config(file)
    if url is not None:
        if not url.startswith(("http://", "https://")):
            raise Invalid("--admin-url: expected http://host:port, or https://")
        tls = ssl.create_default_context(cafile=ca_file) if url.startswith("https") else None
        host, port = parse_url(url, 443 if tls else 80).hosts[0]
        return AdminClient(host, port, tls, find_token(config.data_dir))
    for listener in config.listeners:
        place = listener.place
        if listener.protocol == "admin" and place.host and place.port:
            tls = tls_for(listener, ca_file)
            return AdminClient(place.host, place.port, tls, find_token(config.data_dir))
    raise NotFound(
        f'{file} has no admin listener on a TCP port; add [[listeners]] with protocol = "admin"'
    )


def admin_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options that say which proxy, and hands the command the way to reach it."""

    @config_option
    @click.option(
        "--admin-url",
        envvar="MQPROXY_ADMIN_URL",
        help="A proxy elsewhere. Its token goes in MQPROXY_ADMIN_TOKEN.",
    )
    @ca_file_option
    @functools.wraps(command)
    def run(file: Path | None, admin_url: str | None, ca_file: Path | None, **options: Any) -> None:
        command(functools.partial(find_admin, file, admin_url, ca_file), **options)

    return run


Connect = Callable[[], AdminClient]
