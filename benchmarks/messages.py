"""The messages that the rows send, and the check on those that arrive."""

import random
import secrets
import string
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count

# Marks where a message's number goes. Being of fixed width, it leaves every length as it is.
NUMBER = b"##########"
# Starts every name of this run, so that its queues can be found and removed.
RUN = f"bench{secrets.token_hex(4)}"
_serial = count()


class Failure(Exception):
    """A server refused, stalled, or delivered something other than what was sent."""


@dataclass(frozen=True)
class Destination:
    """A queue or topic that nobody has used before."""

    kind: str = "queue"
    name: str = field(default_factory=lambda: f"{RUN}n{next(_serial)}")


@dataclass(frozen=True)
class Shape:
    """A kind of message. Its number opens its body, and is its correlation id and `x-order`."""

    size: int = 256
    extra_headers: int = 0
    durable: bool = False
    confirmed: bool = False

    @cached_property
    def filler(self):
        # Letters only: valid as text, and nothing that looks like the end of a frame or a number.
        letters = (string.ascii_letters * 5).encode()[:256]
        return random.Random(0).randbytes(self.size - len(NUMBER)).translate(letters)

    @property
    def body(self):
        return NUMBER + self.filler

    @property
    def headers(self):
        extra = {f"x-field-{n}": f"value-of-field-{n}" for n in range(self.extra_headers)}
        return {"x-order": NUMBER.decode(), **extra}

    def numbers_of(self, bodies):
        """Checks every byte of these bodies, and returns their numbers."""
        filler = self.filler
        try:
            if sum(map(len, bodies)) == self.size * len(bodies):
                return [int(body.removesuffix(filler)) for body in bodies]
        except ValueError:
            pass
        raise Failure("a body arrived damaged")


class Stencil:
    """An encoded message, from which numbered copies are made without encoding it again."""

    def __init__(self, encoded):
        head, _, self._tail = encoded.rpartition(NUMBER)
        self._slots = head.count(NUMBER) + 1
        self._head = (head + NUMBER).replace(b"%", b"%%").replace(NUMBER, b"%b")

    def copies(self, numbers):
        head, slots, tail = self._head, self._slots, self._tail
        return [head % ((b"%010d" % number,) * slots) + tail for number in numbers]


class InOrder:
    """Expects the bodies numbered 0, 1, 2 and so on, each once."""

    def __init__(self, shape):
        self._shape = shape
        self.count = 0

    def take(self, bodies):
        numbers = self._shape.numbers_of(bodies)
        expected = list(range(self.count, self.count + len(numbers)))
        if numbers != expected:
            got, due = next(p for p in zip(numbers, expected, strict=True) if p[0] != p[1])
            fault = "was repeated" if got < due else f"overtook {due}, which is lost or late"
            raise Failure(f"message {got} {fault}")
        self.count += len(numbers)
