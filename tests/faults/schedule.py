"""Which faults come in which order. The seed decides, and nothing else."""

import random
from typing import NamedTuple

from tests.faults.stage import SILENCE_SECONDS

ANYWHERE = ("kill-proxy", "freeze-proxy", "kill-consumer")
ON_A_LINK = ("reset-link", "stall-link", "cut-link")
ON_A_BROKER = ("kill-broker", "restart-broker", "freeze-broker", *ON_A_LINK)
ON_DISK = ("fill-disk",)


class Step(NamedTuple):
    kind: str
    backend: str
    """The one that is struck, or that the shop is on when something else is."""
    delay: float
    seconds: float
    switch_to: str | None = None
    """Begin this switch first, so that the fault lands in it."""

    @property
    def abandons_a_connection(self):
        """Whether a running broker is left to find out that a connection is dead."""
        silent = self.kind in ("freeze-proxy", "freeze-broker", "stall-link")
        abrupt = self.kind in ("kill-proxy", "reset-link", "cut-link")
        return abrupt or (silent and self.seconds > SILENCE_SECONDS)


def kinds_for(backend):
    return ANYWHERE + (ON_DISK if backend == "embedded" else ON_A_BROKER)


def short_schedule(seed, home, away):
    """Each kind of fault on the home backend, then a switch away and back with a fault in each.

    The proxy is killed first, so that whatever the others leak is still there at the end.
    """
    dice = random.Random(f"{seed}/{home}")
    rest = [kind for kind in kinds_for(home) if kind not in ("kill-proxy", "restart-broker")]
    dice.shuffle(rest)

    def step(kind, backend=home, switch_to=None):
        return Step(kind, backend, dice.uniform(0, 0.1), dice.uniform(0.3, 1), switch_to)

    broker = away if home == "embedded" else home
    return [
        step("kill-proxy", switch_to=away),
        step("reset-link", broker, switch_to=home),
        *map(step, rest),
    ]


def long_schedule(seed, home, away, count):
    """`count` faults or one more. Some outlast the heart-beats, and some land in switches."""
    dice = random.Random(f"{seed}/{home}")
    steps, here = [], home
    decks = {home: [], away: []}
    while len(steps) < count or here != home:
        # Stays away are short, as that backend has a run of its own.
        switching = len(steps) >= count or dice.random() < (0.15 if here == home else 0.6)
        backend = dice.choice([home, away]) if switching else here
        if not decks[backend]:
            decks[backend] = dice.sample(kinds_for(backend), len(kinds_for(backend)))
        kind = decks[backend].pop()
        if kind == "kill-proxy" and len(steps) > count * 2 / 3:  # it would hide a leak
            continue
        if switching:
            here = away if here == home else home
        seconds = SILENCE_SECONDS * 1.6 if dice.random() < 0.2 else dice.uniform(0.1, 1.5)
        steps.append(
            Step(kind, backend, dice.random() ** 2 / 2, seconds, here if switching else None)
        )
    return steps
