"""What is recorded and reported about a switch."""

from typing import Literal

from proxy.core.topology import Model

Phase = Literal["settled", "prepare", "move", "flip", "linger"]


class SwitchState(Model):
    """The control store's record of where a tenant is."""

    backend: str
    """Where it is, or is going."""
    configured: str
    """What its settings last said, so that a change to them can be told from a switch."""
    phase: Phase = "settled"
    source: str | None = None
    turn_back: bool = False
    """Go back to the source as soon as the flip is done."""
    started: int | None = None


class PlannedQueue(Model):
    name: str
    depth: int | None
    native_consumers: int | None


class Plan(Model):
    source: str
    target: str
    queues: list[PlannedQueue]
    exchanges: int
    bindings: int
    delayed: int
    obstacles: list[str]
    """What would be left behind. Each stops the switch unless it is forced."""
    warnings: list[str]


class QueueProgress(Model):
    name: str
    moved: int
    left: int | None
    rate: float
    seconds_left: float | None
    problem: str | None


class Status(Model):
    phase: Phase
    backend: str
    """Where sends go now."""
    source: str | None
    target: str | None
    turn_back: bool
    started: int | None
    problem: str | None
    queues: list[QueueProgress]


class Stranded(Model):
    backend: str
    queues: dict[str, int]
    """Messages put on that backend and not taken off again, as far as the running proxies saw."""
