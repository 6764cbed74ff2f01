"""Messaging over HTTP: durable sends, one by one or in batches, to Server-Sent Events."""

import json
import re
from collections import deque
from contextlib import ExitStack, contextmanager
from functools import partial
from time import perf_counter

from tests.support.http import Project
from tests.support.proxy import Proxy

from .clients.base import Client, Loop
from .messages import RUN, Destination, Failure, InOrder, Shape, Stencil
from .rows import Throughput

DURABLE = Shape(durable=True, confirmed=True)
BATCH = 500
BACKLOG_A_SECOND = 40_000
_DATA = re.compile(rb'"data":"([^"]*)"}\n')


class HttpClient(Client):
    """One sender with one request under way at a time, or one receiver."""

    serve = caller = None

    def __init__(self, loop, project, batch):
        super().__init__(loop, project.http.base_url.port)
        self._project, self._batch = project, batch
        self._unread = b""
        self._waiting, self._under_way = deque(), 0
        self._on_bodies = None

    def subscribe(self, destination, shape, on_bodies, acks=False):
        self.prepare_stream(destination, on_bodies)()

    def prepare_stream(self, destination, on_bodies):
        """Returns the call that opens it. With HTTP/1.0 it comes without chunks."""
        receiver, self._on_bodies = self._project.receiver(queue=destination.name), on_bodies
        return partial(self.write, _head("GET", receiver, "/receive", "1.0") + b"\r\n")

    def publisher(self, destination, shape):
        sender = self._project.sender(queue=destination.name)
        self._head = _head("POST", sender, "/send/batch" if self._batch > 1 else "/send", "1.1")
        message = {"headers": shape.headers, "data": shape.body.decode()}
        stencil = Stencil(json.dumps(message).encode())

        def send(numbers):
            self._waiting.extend(stencil.copies(numbers))
            self._send_next()

        return send

    def _send_next(self):
        if self._waiting and not self._under_way:
            self._under_way = min(len(self._waiting), self._batch)
            body = b",".join([self._waiting.popleft() for _ in range(self._under_way)])
            if self._batch > 1:
                body = b'{"messages":[%b]}' % body
            self.write(b"%bContent-Length: %d\r\n\r\n%b" % (self._head, len(body), body))

    def received(self, data):
        data = self._unread + data
        if self._on_bodies is not None:
            events, end, self._unread = data.rpartition(b"\n\n")
            if b"\nevent: " in events or events.startswith(b"event: "):
                raise Failure(f"the stream said {events[-400:]!r}")
            if bodies := _DATA.findall(events + end):
                self._on_bodies(bodies)
        elif not data.endswith(b"\r\n0\r\n\r\n"):
            self._unread = data
        elif data.startswith(b"HTTP/1.1 200"):
            self.confirmed += self._under_way
            self._unread, self._under_way = b"", 0
            self._send_next()
            self.on_confirmed()
        else:
            raise Failure(f"a send was answered with {data[:600]!r}")

    def say_goodbye(self):
        self.loop.run_until(lambda: not self._under_way)


def _head(method, member, path, version):
    return (
        f"{method} {member.path}{path} HTTP/{version}\r\nHost: 127.0.0.1\r\n"
        f"Authorization: Bearer {member.tokens['accessToken']}\r\n"
    ).encode()


def drain(connect, seconds):
    """Events per second from a queue that is already full."""
    queue, check, count = Destination(), InOrder(DURABLE), int(seconds * BACKLOG_A_SECOND)
    with Loop() as loop:
        sender = connect(loop)
        sender.publisher(queue, DURABLE)(range(count))
        loop.run_until(lambda: sender.confirmed == count)
        open_stream = connect(loop).prepare_stream(queue, check.take)
        start = perf_counter()
        open_stream()
        loop.run_until(lambda: check.count >= count)
        return {"/s": count / (perf_counter() - start)}


HTTP_ROWS = {
    "http-single": (Throughput(DURABLE, window=4, streams=8), 1),
    "http-batch": (Throughput(DURABLE, window=4 * BATCH), BATCH),
    "http-stream": (drain, BATCH),
}
"""Each with the most messages in a request."""


@contextmanager
def http_runner(url, folder):
    """Gives `run(row, seconds)` on a proxy of its own, as a project needs a prefix."""
    config = {"backends": {"main": {"url": url}}}
    with Proxy(config, folder, ["http", "admin"]) as proxy, ExitStack() as clients:
        project = Project(proxy, clients, name=RUN)

        def run(row, seconds):
            work, batch = HTTP_ROWS[row]
            return work(partial(HttpClient, project=project, batch=batch), seconds)

        yield run
