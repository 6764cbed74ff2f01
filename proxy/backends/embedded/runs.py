"""Runs: neighbouring messages of a queue, kept, stored and fetched as one.

Every message has a position in its queue, and positions only grow.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Any

from proxy.core.message import Message
from proxy.core.packing import pack

SETTLED = 255
"""The mark of a message that is gone. Any other mark counts its earlier deliveries."""
ONE_MORE_ATTEMPT = bytes([*range(1, SETTLED), SETTLED - 1, SETTLED])
"""Maps a mark to the next."""

_RUN_MESSAGES = 512
_RUN_BYTES = 256 * 1024
# What Python's objects take beyond the bytes that they hold.
_RUN_OVERHEAD = 400
_MESSAGE_OVERHEAD = 450
_HEADER_OVERHEAD = 120

_body = attrgetter("body")
_durable = attrgetter("durable")
_headers = attrgetter("headers")


class Run:
    __slots__ = (
        "durable",
        "held",
        "marks",
        "messages",
        "remaining",
        "size",
        "start",
        "waiting",
        "weight",
    )

    def __init__(self, messages: list[Message], durable: bool) -> None:
        self.start = 0  # position of the first message
        self.messages: list[Any] = messages  # None where settled
        self.durable = durable
        self.marks = bytearray(len(messages))
        self.waiting: Sequence[int] = range(len(messages))  # indexes neither settled nor out
        self.remaining = len(messages)  # not settled
        self.held = False  # until its sender can be told that it is safe
        self.size = 0  # bytes in the file, or on their way there
        self.weight = 0  # bytes of memory; not measured for a run that need not wait

    @classmethod
    def restored(
        cls, start: int, messages: list[Message], durable: bool, marks: bytes, size: int
    ) -> Run:
        run = cls(messages, durable)
        run.start, run.size = start, size
        run.marks[:] = marks
        if SETTLED in marks:
            run.waiting = [index for index, mark in enumerate(marks) if mark != SETTLED]
            run.remaining = len(run.waiting)
        run.weigh()
        return run

    @property
    def end(self) -> int:
        return self.start + len(self.marks)

    def weigh(self) -> None:
        present = list(filter(None, self.messages))
        headers = list(map(_headers, present))
        self.weight = (
            (self.size or len(pack(headers)) + sum(map(len, map(_body, present))))
            + _RUN_OVERHEAD
            + _MESSAGE_OVERHEAD * len(present)
            + _HEADER_OVERHEAD * sum(map(len, headers))
        )


@dataclass(slots=True, eq=False)
class Gap:
    """A stretch of a queue, of any length, that lies only on disk."""

    start: int
    end: int
    remaining: int


def cut(messages: list[Message], may_be_durable: bool) -> list[Run]:
    """Runs of a handy size, each either durable or transient."""
    runs = []
    for durable, group in groupby(messages, _durable):
        alike = list(group)
        size = sum(map(len, map(_body, alike)))
        step = max(1, min(_RUN_MESSAGES, len(alike) * _RUN_BYTES // (size + 1)))
        for first in range(0, len(alike), step):
            runs.append(Run(alike[first : first + step], durable and may_be_durable))
    return runs


def count_attempt(marks: bytes, count: int) -> bytes:
    """The marks after one more delivery of the first `count` messages."""
    return marks[:count].translate(ONE_MORE_ATTEMPT) + marks[count:]
