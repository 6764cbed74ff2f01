"""STOMP 1.2 over TCP or TLS."""

import re
from functools import lru_cache

from ..messages import NUMBER, Destination, Failure, Stencil
from .base import PREFETCH, Client

ACK_IDS, REPLY_ADDRESSES, CORRELATION_IDS = (
    re.compile(b"\n%b:(.*)" % name).findall for name in (b"ack", b"reply-to", b"correlation-id")
)
PREFETCH_HEADERS = {
    "rabbitmq": {"prefetch-count": PREFETCH},
    "activemq": {"activemq.prefetchSize": PREFETCH},
    "artemis": {"consumer-window-size": PREFETCH * 1024},  # in bytes
}


def encode(command, headers, body=b""):
    lines = "".join(f"{name}:{value}\n" for name, value in headers.items())
    return f"{command}\n{lines}\n".encode() + body + b"\0"


def path(destination):
    return f"/{destination.kind}/{destination.name}"


def send_headers(shape):
    # RabbitMQ takes `persistent` for a property of the queue too, unless `durable` is given.
    lifetime = {"persistent": str(shape.durable).lower(), "durable": "true"}
    return {"content-type": "text/plain", "content-length": shape.size, **lifetime}


@lru_cache(maxsize=1)  # for a row that connects again and again
def send_stencil(destination, shape, reply_to=None):
    headers = {"destination": path(destination), "correlation-id": NUMBER.decode()}
    headers |= {"reply-to": reply_to} if reply_to else shape.headers
    if shape.confirmed:
        headers["receipt"] = NUMBER.decode()
    return Stencil(encode("SEND", headers | send_headers(shape), shape.body))


class StompClient(Client):
    """Relies on the rows' bodies holding neither a NUL nor a line break."""

    def __init__(self, loop, port, dialect="rabbitmq", tls=None):
        super().__init__(loop, port, tls)
        self._dialect = dialect
        self._incomplete = []
        self._find_bodies = lambda frames, start, end: []
        self._answered = False
        self.open_transport()
        login = {"accept-version": "1.2", "host": "/", "login": "guest", "passcode": "guest"}
        self._ask("CONNECT", login)

    def open_transport(self):
        """Does whatever must come before the first frame."""

    def write_frames(self, frames):
        self.write(b"".join(frames))

    def subscribe(self, destination, shape, on_bodies, acks=False):
        def on_messages(frames, bodies):
            if acks:
                self.write_frames([b"ACK\nid:%b\n\n\0" % ack_id for ack_id in ACK_IDS(frames)])
            on_bodies(bodies)

        self._expect(shape, on_messages)
        self._subscribe(path(destination), acks)

    def publisher(self, destination, shape):
        return self._sender(send_stencil(destination, shape))

    def serve(self, queue, shape):
        reply = encode(
            "SEND", {"destination": "%b", "correlation-id": "%b", **send_headers(shape)}, b"%b"
        )

        def answer(frames, bodies):
            addresses, ids = REPLY_ADDRESSES(frames), CORRELATION_IDS(frames)
            if not len(addresses) == len(ids) == len(bodies):
                raise Failure("a request lost its reply-to or correlation-id")
            self.write_frames([reply % parts for parts in zip(addresses, ids, bodies, strict=True)])

        self._expect(shape, answer)
        self._subscribe(path(queue))

    def caller(self, queue, shape, on_bodies):
        self._expect(shape, lambda frames, bodies: on_bodies(bodies))
        # Artemis has no temporary queues over STOMP, and RabbitMQ subscribes to them by itself.
        replies = path(Destination()) if self._dialect == "artemis" else "/temp-queue/replies"
        if self._dialect != "rabbitmq":
            self._subscribe(replies)
        return self._sender(send_stencil(queue, shape, replies))

    def say_goodbye(self):
        self._ask("DISCONNECT", {"receipt": "asked"})

    def received(self, data):
        self._incomplete.append(data)
        if 0 not in data:
            return
        frames = b"".join(self._incomplete)
        end = frames.rindex(0) + 1
        self._incomplete = [frames[end:]]
        # No row has messages and receipts arrive on one connection at the same time.
        if bodies := self._find_bodies(frames, 0, end):
            self._on_messages(memoryview(frames)[:end], bodies)
            return
        confirmed = self.confirmed
        for frame in frames.split(b"\0")[:-1]:
            self._handle(frame.lstrip())
        if self.confirmed > confirmed:
            self.on_confirmed()

    def _expect(self, shape, on_messages):
        # Given the length, the search jumps over a body. One of another length counts as lost.
        self._find_bodies = re.compile(b"\n\n(.{%d})\0" % shape.size, re.DOTALL).findall
        self._on_messages = on_messages

    def _handle(self, frame):
        if frame.startswith((b"CONNECTED", b"RECEIPT\nreceipt-id:asked")):
            self._answered = True
        elif frame.startswith(b"RECEIPT"):
            self.confirmed += 1
        else:
            raise Failure(f"the server sent {frame[:400]!r}")

    def _ask(self, command, headers):
        self._answered = False
        self.write_frames([encode(command, headers)])
        self.loop.run_until(lambda: self._answered)

    def _subscribe(self, destination, acks=False):
        mode = {"ack": "client-individual", **PREFETCH_HEADERS[self._dialect]} if acks else {}
        self._ask("SUBSCRIBE", {"id": 1, "destination": destination, "receipt": "asked", **mode})

    def _sender(self, stencil):
        return lambda numbers: self.write_frames(stencil.copies(numbers))
