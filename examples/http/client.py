"""Senders and receivers with nothing but the standard library."""

import json
import secrets
from base64 import b64encode
from collections.abc import Iterator
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

_open = build_opener(ProxyHandler({})).open


def call(method: str, url: str, authorization: str, body: Any = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    headers = {"Authorization": authorization, "Content-Type": "application/json"}
    with _open(Request(url, data, headers, method=method), timeout=60) as response:
        return json.loads(response.read() or "null")


class Member:
    """Registers a sender or a receiver, and logs it in."""

    def __init__(self, url: str, project: dict[str, str], role: str, name: str, **profile: Any):
        base, password = f"{url}/api/{role}", secrets.token_urlsafe()
        profile |= {"username": name, "password": password}
        id = call("POST", base, f"Bearer {project['token']}", profile)["id"]
        basic = "Basic " + b64encode(f"{name}:{password}".encode()).decode()
        tokens = call("POST", f"{base}/connect", basic, {"project": project["id"]})
        self._url, self._authorization = f"{base}/{id}", f"Bearer {tokens['accessToken']}"

    def call(self, method: str, path: str, body: Any = None) -> Any:
        return call(method, self._url + path, self._authorization, body)

    def messages(self) -> Iterator[dict[str, Any]]:
        """Opens the stream now. When it drops, it is resumed from the last event."""
        headers = {"Authorization": self._authorization}

        def connect() -> Any:
            return _open(Request(f"{self._url}/receive", headers=headers), timeout=60)

        def read(stream: Any) -> Iterator[dict[str, Any]]:
            while True:
                fields: dict[str, str] = {}
                for line in stream:
                    if line != b"\n":
                        name, _, value = line.decode().rstrip("\n").partition(": ")
                        fields[name] = value
                        continue
                    if "event" in fields:
                        raise RuntimeError(fields["data"])
                    if "id" in fields:
                        headers["Last-Event-ID"] = fields["id"]
                    if "data" in fields:
                        yield json.loads(fields["data"])
                    fields = {}
                stream = connect()

        return read(connect())
