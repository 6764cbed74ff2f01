"""Running totals, raised once a batch and read by the admin side."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Counters:
    published: int = 0
    delivered: int = 0
    acknowledged: int = 0
    requeued: int = 0
    unrouted: int = 0
    """Sent to where nobody was there for it."""
    refused: int = 0
    """Sends that got an error."""
    expired: int = 0
    dead_lettered: int = 0
    dropped: int = 0
    """Expired, overflowed or rejected, with nowhere to go."""
    queue_in: Counter[str] = field(default_factory=Counter)
    queue_out: Counter[str] = field(default_factory=Counter)
    """By queue, leaving out temporary ones."""
