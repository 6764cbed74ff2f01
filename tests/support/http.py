"""A client of the HTTP messaging API, and the pytest plugin that hands out projects."""

import json
from contextlib import ExitStack
from typing import NamedTuple

import httpx
import pytest

from tests.support.stomp import PATIENCE, Closed, unique

PASSWORD = "pa:ss wörd"


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def succeeded(response):
    assert response.is_success, f"{response.status_code} {response.text}"
    return response.json() if response.content else None


def refused(response, status, code, field=None):
    """Checks that this is the problem, and returns it."""
    problem = response.json()
    assert (response.status_code, problem.get("code")) == (status, code), problem
    assert response.headers["content-type"] == "application/problem+json"
    assert problem["status"] == status
    if field is not None:
        assert field in [fault["field"] for fault in problem["errors"]], problem
    return problem


class Project:
    """Made through the admin API, with a user guest/guest for other protocols."""

    def __init__(self, proxy, stack, brokers=("main",), name=None, **settings):
        self.name = name or unique("p")
        self.stack = stack
        self.admin = self.client(proxy.url("admin"), headers=bearer(proxy.admin_token))
        self.http = self.client(proxy.url("http"))
        new = {"name": self.name, "brokers": list(brokers), **settings}
        self.token = succeeded(self.admin.post("/api/projects", json=new))["token"]
        self.path = f"/api/projects/{self.name}"
        succeeded(self.admin.put(f"{self.path}/users/guest", json={"password": "guest"}))

    def client(self, url, verify=False, **options):
        options |= {"base_url": url, "timeout": PATIENCE, "trust_env": False, "verify": verify}
        return self.stack.enter_context(httpx.Client(**options))

    def register(self, role, **fields):
        given = {"username": unique("u"), "password": PASSWORD, "strategy": "direct", "queue": "q"}
        return self.http.post(f"/api/{role}", json=given | fields, headers=bearer(self.token))

    def sender(self, **fields):
        return Member(self, "senders", succeeded(self.register("senders", **fields)))

    def receiver(self, **fields):
        return Member(self, "receivers", succeeded(self.register("receivers", **fields)))


class Member:
    """A sender or receiver that has logged in. Set `http` to have it call another proxy."""

    def __init__(self, project, role, profile):
        self.project, self.role, self.profile = project, role, profile
        self.http = project.http
        self.path = f"/api/{role}/{profile['id']}"
        self.tokens = succeeded(self.connect())

    def connect(self, password=PASSWORD):
        body, auth = {"project": self.project.name}, (self.profile["username"], password)
        return self.http.post(f"/api/{self.role}/connect", json=body, auth=auth)

    def close(self):
        headers = bearer(self.tokens["accessToken"])
        succeeded(self.http.post(f"/api/{self.role}/close", headers=headers))

    def call(self, method, path="", headers=None, **options):
        headers = bearer(self.tokens["accessToken"]) | (headers or {})
        return self.http.request(method, self.path + path, headers=headers, **options)

    def get(self, path="", **query):
        return succeeded(self.call("GET", path, params=query))

    def change(self, what, **fields):
        return succeeded(self.call("PUT", f"/{what}", json=fields))

    def send(self, data, **fields):
        return succeeded(self.call("POST", "/send", json={"data": data, **fields}))["id"]

    def send_all(self, data):
        batch = {"messages": [{"data": each} for each in data]}
        return succeeded(self.call("POST", "/send/batch", json=batch))["ids"]

    def stream(self, last_event_id=None):
        headers = bearer(self.tokens["accessToken"])
        if last_event_id is not None:
            headers["Last-Event-ID"] = last_event_id
        opening = self.http.stream("GET", f"{self.path}/receive", headers=headers)
        stream = Stream(self.project.stack.enter_context(opening))
        self.project.stack.callback(stream.close)  # which also keeps it from being collected
        return stream


class Event(NamedTuple):
    kind: str
    data: dict
    text: str


class Stream:
    def __init__(self, response):
        assert response.status_code == 200, response.read()
        assert response.headers["content-type"] == "text/event-stream"
        self._response = response
        self._chunks = response.iter_bytes()
        self._buffer = b""
        self.last_id = self._block()["id"]

    def close(self):
        self._response.close()

    def _block(self):
        while b"\n\n" not in self._buffer:
            if (chunk := next(self._chunks, None)) is None:
                raise Closed
            self._buffer += chunk
        block, _, self._buffer = self._buffer.partition(b"\n\n")
        lines = [line.decode().partition(":") for line in block.splitlines()]
        return {name: value.removeprefix(" ") for name, _, value in lines}

    def event(self):
        while "data" not in (fields := self._block()):
            pass
        self.last_id = fields.get("id", self.last_id)
        return Event(fields.get("event", "message"), json.loads(fields["data"]), fields["data"])

    def message(self):
        event = self.event()
        assert event.kind == "message", event
        return event.data

    def data(self, count):
        return [self.message()["data"] for _ in range(count)]

    def data_until(self, sentinel):
        return list(iter(lambda: self.message()["data"], sentinel))

    def problem(self):
        """The code of the problem that must come next, and end the stream."""
        event = self.event()
        assert event.kind == "problem", event
        with pytest.raises(Closed):
            self.event()
        return event.data["code"]


@pytest.fixture
def make_project():
    """`make_project(proxy, brokers=["main"], **settings)`. It needs http and admin listeners."""
    with ExitStack() as stack:
        yield lambda proxy, **options: Project(proxy, stack, **options)
