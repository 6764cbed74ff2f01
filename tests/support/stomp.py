"""A small blocking STOMP client. It shares no code with the proxy, so it can judge the proxy."""

import itertools
import re
import socket
import time
import uuid
from collections import deque
from dataclasses import dataclass

PATIENCE = 30
"""Seconds to wait for something that must happen, on a machine that may be very busy."""

_ESCAPES = {"\\": "\\\\", "\n": "\\n", "\r": "\\r", ":": "\\c"}
_UNESCAPES = {escaped: raw for raw, escaped in _ESCAPES.items()}


def unique(stem="q"):
    """A name that no other test uses."""
    return f"{stem}{uuid.uuid4().hex[:12]}"


class Closed(ConnectionError):
    """The server closed the connection."""


class Refused(AssertionError):
    """The server sent an ERROR where the test expected something else."""

    def __init__(self, frame):
        super().__init__(frame.reason)
        self.frame = frame


@dataclass
class Frame:
    command: str
    headers: dict
    body: bytes
    raw: bytes

    def __getitem__(self, name):
        return self.headers[name]

    def __contains__(self, name):
        return name in self.headers

    def get(self, name, default=None):
        return self.headers.get(name, default)

    @property
    def text(self):
        return self.body.decode()

    @property
    def reason(self):
        return f"{self.get('message', '')} {self.body.decode(errors='replace')}".strip()


def _merged(headers, keywords):
    """Keywords spell `-` as `_`. A header whose value is None is left out."""
    merged = {name.replace("_", "-"): value for name, value in keywords.items()} | (headers or {})
    return {
        name: str(value).lower() if isinstance(value, bool) else str(value)
        for name, value in merged.items()
        if value is not None
    }


class Client:
    """Headers go in as a dict, as keywords (`reply_to=...`), or both.

    Every request waits for its RECEIPT unless given `wait=False`. Messages that arrive
    meanwhile are kept for `message`.
    """

    def __init__(self, port, version="1.2", tls=None):
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=PATIENCE)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_hostname="localhost")
        self.version = version
        self.connected = None
        self.inbox = deque()
        self.beats = 0
        self._buffer = bytearray()
        self._numbers = itertools.count(1)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        """Drop the connection without a DISCONNECT."""
        self.socket.close()

    # Frames

    def encode(self, command, headers=None, body=b"", **more):
        special = {"1.0": "", "1.1": "\\\n:", "1.2": "\\\n\r:"}[self.version]
        plain = command in ("CONNECT", "STOMP")
        table = {} if plain else {ord(character): _ESCAPES[character] for character in special}
        lines = "".join(
            f"{name.translate(table)}:{value.translate(table)}\n"
            for name, value in _merged(headers, more).items()
        )
        body = body.encode() if isinstance(body, str) else body
        return f"{command}\n{lines}\n".encode() + body + b"\0"

    def write(self, *chunks):
        self.socket.settimeout(PATIENCE)
        self.socket.sendall(b"".join(chunks))

    def read(self, timeout=PATIENCE):
        """The next frame off the wire, whatever it is. Raises TimeoutError or Closed."""
        deadline = time.monotonic() + timeout
        while (frame := self._take_frame()) is None:
            self.socket.settimeout(max(deadline - time.monotonic(), 0.001))
            try:
                data = self.socket.recv(1 << 20)
            except ConnectionResetError:
                data = b""
            if not data:
                raise Closed
            self._buffer += data
        return frame

    def _take_frame(self):
        buffer = self._buffer
        while buffer[:1] == b"\n":
            self.beats += 1
            del buffer[0]
        head_end = buffer.find(b"\n\n")
        if head_end < 0:
            return None
        command, *lines = buffer[:head_end].decode().split("\n")
        pairs = [line.split(":", 1) for line in lines]
        if self.version != "1.0" and command != "CONNECTED":
            pairs = [
                [re.sub(r"\\.", lambda m: _UNESCAPES[m[0]], part) for part in p] for p in pairs
            ]
        headers = {}
        for name, value in pairs:
            headers.setdefault(name, value)
        start = head_end + 2
        length = headers.get("content-length")
        end = start + int(length) if length else buffer.find(0, start)
        if not 0 <= end < len(buffer):
            return None
        assert buffer[end] == 0, "content-length does not match the body"
        raw = bytes(buffer[: end + 1])
        del buffer[: end + 1]
        return Frame(command, headers, raw[start:end], raw)

    def expect(self, command, timeout=PATIENCE):
        """The next frame other than a MESSAGE, which must be a `command`."""
        while (frame := self.read(timeout)).command == "MESSAGE":
            self.inbox.append(frame)
        if frame.command == "ERROR" != command:
            raise Refused(frame)
        assert frame.command == command, frame
        return frame

    def request(self, command, headers=None, body=b"", wait=True, **more):
        receipt = f"r{next(self._numbers)}" if wait else None
        self.write(self.encode(command, headers, body, **({"receipt": receipt} | more)))
        if wait:
            assert self.expect("RECEIPT")["receipt-id"] == receipt

    # Requests

    def connect(self, headers=None, **more):
        version = None if self.version == "1.0" else self.version
        self.write(self.encode("CONNECT", headers, **({"accept_version": version} | more)))
        self.connected = self.expect("CONNECTED")
        return self

    def disconnect(self):
        self.request("DISCONNECT")
        self.close()

    def send(self, destination, body="", headers=None, **more):
        """A `bytes` body goes with `content-length`, a `str` without."""
        length = len(body) if isinstance(body, bytes) else None
        more = {"destination": destination, "content_length": length} | more
        self.request("SEND", headers, body, **more)

    def send_all(self, destination, bodies, headers=None, **more):
        """Send without pausing, and wait for the last one's receipt."""
        *earlier, last = bodies
        for body in earlier:
            self.send(destination, body, headers, wait=False, **more)
        self.send(destination, last, headers, **more)

    def subscribe(self, destination, headers=None, **more):
        """Returns the subscription's id."""
        more = {"destination": destination, "id": f"s{next(self._numbers)}"} | more
        self.request("SUBSCRIBE", headers, **more)
        return more["id"]

    def unsubscribe(self, id, headers=None, **more):
        self.request("UNSUBSCRIBE", headers, id=id, **more)

    def ack(self, message, **more):
        self.request("ACK", self._naming(message), **more)

    def nack(self, message, **more):
        self.request("NACK", self._naming(message), **more)

    def _naming(self, message):
        if self.version == "1.2":
            return {"id": message["ack"]}
        subscription = message["subscription"] if self.version == "1.1" else None
        return {"message-id": message["message-id"], "subscription": subscription}

    # What arrives

    def message(self, timeout=PATIENCE):
        frame = self.inbox.popleft() if self.inbox else self.read(timeout)
        if frame.command == "ERROR":
            raise Refused(frame)
        assert frame.command == "MESSAGE", frame
        return frame

    def messages(self, count):
        return [self.message() for _ in range(count)]

    def texts(self, count):
        return [message.text for message in self.messages(count)]

    def texts_until(self, sentinel):
        """The bodies that come before the one equal to `sentinel`."""
        return list(iter(lambda: self.message().text, sentinel))

    def is_quiet(self, seconds=0.3):
        """Whether nothing arrives for a while. Prefer a sentinel, which cannot be early."""
        if self.inbox:
            return False
        try:
            self.inbox.append(self.read(seconds))
        except TimeoutError:
            return True
        return False

    def error(self):
        """The ERROR that must come next, and be the last thing before the server closes."""
        frame = self.expect("ERROR")
        assert self.until_closed() == []
        return frame

    def until_closed(self):
        frames = []
        try:
            while True:
                frames.append(self.read())
        except Closed:
            return frames
