"""Clients beyond those of the rows: one for any frames, and ones that fill and empty a queue."""

import re
from time import perf_counter

from ..clients.base import Loop
from ..clients.stomp import StompClient, encode, path, send_stencil
from ..messages import Failure, InOrder, Shape

STORED = Shape(durable=True)
_STRIDE = 1000
_STRIDES_AHEAD = 4
_ACK_ID = re.compile(b"\nack:(.*)")


class Peer(StompClient):
    """Writes any frames, and keeps the MESSAGE frames that come."""

    def __init__(self, loop, port, **login):
        self.messages = []
        self._login = login
        self._asked = 0
        self._rest = b""
        super().__init__(loop, port)

    def _ask(self, command, headers):
        super()._ask(command, headers | self._login if command == "CONNECT" else headers)

    def received(self, data):
        *frames, self._rest = (self._rest + data).split(b"\0")
        for frame in map(bytes.lstrip, frames):
            if frame.startswith(b"MESSAGE"):
                self.messages.append(frame)
            else:
                self._handle(frame)

    def post(self, frames):
        """Write frames, of which the last asks for a receipt."""
        self._asked += 1
        self.write_frames([*frames[:-1], frames[-1].replace(b"\n", b"\nreceipt:posted\n", 1)])

    def wait(self, but_for=0):
        self.loop.run_until(lambda: self.confirmed >= self._asked - but_for)

    def request(self, frames, at_once=_STRIDE):
        for start in range(0, len(frames), at_once):
            self.post(frames[start : start + at_once])
            self.wait()

    def take(self, count):
        self.loop.run_until(lambda: len(self.messages) >= count)
        taken = self.messages[:count]
        del self.messages[:count]
        return taken


def send(destination, number, headers=None):
    return encode("SEND", {"destination": destination, **(headers or {})}, b"%d" % number)


def subscribe(destination, headers=None):
    return encode("SUBSCRIBE", {"id": destination, "destination": destination, **(headers or {})})


def answers(command, messages):
    return [b"%b\nid:%b\n\n\0" % (command, _ACK_ID.search(each)[1]) for each in messages]


def numbers(messages):
    return [int(each.rpartition(b"\n")[2]) for each in messages]


def expect(found, wanted):
    if list(found) != list(wanted):
        raise Failure("messages were lost, repeated, reordered or given to the wrong subscriber")


def fill(port, destination, numbered, shape=STORED):
    """Send the range of numbers, and return how many were confirmed per second."""
    stencil = send_stencil(destination, shape)
    with Loop() as loop:
        producer, start = Peer(loop, port), perf_counter()
        for first in range(0, len(numbered), _STRIDE):
            producer.post(stencil.copies(numbered[first : first + _STRIDE]))
            producer.wait(but_for=_STRIDES_AHEAD)
        producer.wait()
        return len(numbered) / (perf_counter() - start)


def drain(port, queue, count, shape=STORED):
    """Take and check the numbers below `count`, and return how many came per second."""
    check = InOrder(shape)
    with Loop() as loop:
        consumer, start = _Drain(loop, port), perf_counter()
        consumer.read_from(queue, shape, check.take)
        loop.run_until(lambda: check.count >= count)
        rate = count / (perf_counter() - start)
    expect([check.count], [count])
    return rate


class _Drain(StompClient):
    def read_from(self, queue, shape, on_bodies):
        """Asks for no receipt, which would arrive among the backlog's messages."""
        self._expect(shape, lambda frames, bodies: on_bodies(bodies))
        self.write_frames([subscribe(path(queue))])
