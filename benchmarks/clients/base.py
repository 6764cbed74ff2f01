"""The socket loop, and what a row may ask of a client."""

import selectors
import socket
import ssl
import time
from abc import ABC, abstractmethod
from collections import deque

from ..messages import Failure

PATIENCE_SECONDS = 30
PREFETCH = 1000
READ_BYTES = 256 * 1024
WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Loop:
    """Serves all the clients of one round on one thread, and closes them when it ends."""

    def __init__(self):
        self.selector = selectors.DefaultSelector()

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        clients = [key.data for key in self.selector.get_map().values()]
        try:
            if not failure:
                for client in clients:
                    client.disconnect()
        finally:
            for client in clients:
                client.socket.close()
            self.selector.close()

    def turn(self, timeout):
        """Serves the sockets that become ready in time, and says whether any did."""
        ready = self.selector.select(timeout)
        for key, events in ready:
            if events & selectors.EVENT_WRITE:
                key.data.flush()
            if events & selectors.EVENT_READ:
                key.data.read()
        return bool(ready)

    def run_until(self, finished):
        while not finished():
            if not self.turn(PATIENCE_SECONDS):
                raise Failure(f"nothing arrived for {PATIENCE_SECONDS} s: lost, or stalled")

    def run_to(self, moment):
        while (left := moment - time.perf_counter()) > 0:
            self.turn(left)


class Client(ABC):
    """A connection, logged in as guest. Methods that set something up wait for the server."""

    def __init__(self, loop, port, tls=None):
        self.loop = loop
        self.confirmed = 0
        self.on_confirmed = lambda: None
        self._unsent = deque()
        self._stuck = False
        self.socket = socket.create_connection(("127.0.0.1", port), PATIENCE_SECONDS)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_hostname="127.0.0.1")
        self.socket.setblocking(False)
        loop.selector.register(self.socket, selectors.EVENT_READ, self)

    @abstractmethod
    def subscribe(self, destination, shape, on_bodies, acks=False):
        """Passes on lists of bodies; with `acks`, acknowledges each message by itself."""

    @abstractmethod
    def publisher(self, destination, shape):
        """Returns `send(numbers)`. Confirmations, if the shape asks, add to `confirmed`."""

    @abstractmethod
    def serve(self, queue, shape):
        """Answers each request with its own body and correlation id."""

    @abstractmethod
    def caller(self, queue, shape, on_bodies):
        """Returns `send(numbers)` for requests, whose replies come through a temporary queue."""

    @abstractmethod
    def say_goodbye(self):
        """Returns once the server has dealt with all that was sent."""

    @abstractmethod
    def received(self, data):
        """Takes the next bytes from the server."""

    def disconnect(self):
        self.say_goodbye()
        self.loop.selector.unregister(self.socket)
        self.socket.close()

    def write(self, data):
        self._unsent.append(memoryview(data))
        if not self._stuck:
            self.flush()

    def flush(self):
        unsent = self._unsent
        try:
            while unsent:
                unsent[0] = unsent[0][self.socket.send(unsent[0]) :]
                if not unsent[0]:
                    unsent.popleft()
        except WOULD_BLOCK:
            pass
        if self._stuck != bool(unsent):
            self._stuck = bool(unsent)
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if unsent else 0)
            self.loop.selector.modify(self.socket, events, self)

    def read(self):
        try:
            data = self.socket.recv(READ_BYTES)
        except WOULD_BLOCK:
            return
        if not data:
            raise Failure("the server hung up")
        self.received(data)
