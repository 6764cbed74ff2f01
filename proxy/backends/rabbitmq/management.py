"""Listing queues, for which AMQP has no method."""

import base64
import json
from pathlib import Path
from typing import Any
from urllib.parse import quote

from twisted.web.client import Agent, readBody
from twisted.web.http_headers import Headers
from twisted.web.iweb import IPolicyForHTTPS
from zope.interface import implementer

from proxy.backends.rabbitmq.settings import Settings
from proxy.backends.urls import parse_url
from proxy.core.clock import reactor, within
from proxy.core.errors import Unauthorized, Unavailable

_ANSWER_SECONDS = 30


@implementer(IPolicyForHTTPS)
class Management:
    def __init__(self, url: str, settings: Settings, config_dir: Path) -> None:
        secure = url.startswith("https:")
        parts = parse_url(url, 443 if secure else 80)
        host, port = parts.hosts[0]
        self._tls = settings.options.for_host(host, config_dir) if secure else None
        self._name = f"RabbitMQ's management API at {host}:{port}"
        login = parts if parts.username else settings
        self._login = base64.b64encode(f"{login.username}:{login.password}".encode())
        root = f"{parts.scheme}://{f'[{host}]' if ':' in host else host}:{port}/{quote(parts.path)}"
        virtual_host = quote(settings.virtual_host, safe="")
        self._queues_url = f"{root.rstrip('/')}/api/queues/{virtual_host}"

    def creatorForNetloc(self, hostname: bytes, port: int) -> Any:
        return self._tls

    async def queues(self) -> list[str]:
        """The broker's names, but for queues that belong to one connection."""
        try:
            status, body = await within(_ANSWER_SECONDS, self._get(), "the request")
            if status == 200:
                return [each["name"] for each in json.loads(body) if not each.get("exclusive")]
        except Exception as problem:  # Twisted's client has no common class of errors.
            raise Unavailable(f"{self._name}: {problem}") from None
        kind = Unauthorized if status == 401 else Unavailable
        raise kind(f"{self._name} answers with status {status}")

    async def _get(self) -> tuple[int, bytes]:
        url = self._queues_url + "?columns=name,exclusive&disable_stats=true"
        headers = Headers({b"authorization": [b"Basic " + self._login]})
        response = await Agent(reactor(), self).request(b"GET", url.encode(), headers)
        return response.code, await readBody(response)
