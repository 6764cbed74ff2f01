"""What clients did and saw, and what was done to the proxy meanwhile. Times are monotonic."""

import json
import math
from dataclasses import asdict, dataclass, field

CONFIRMED, FAILED, UNKNOWN = "confirmed", "failed", "unknown"

# Where messages arrive. Both tenants use the same names.
ORDERS, JOBS, BACKLOG, CALLS = "/queue/orders", "/queue/jobs", "/queue/backlog", "/queue/calls"
NEWS = "/topic/news"  # as its durable subscription gets it
LIVE_NEWS = "live news"  # as a plain subscriber gets it
REPLIES = "/temp-queue/replies"

PREFETCH = 16


@dataclass
class Send:
    id: str
    tenant: str
    client: str
    connection: int
    destination: str
    digest: int
    at: float
    outcome: str = UNKNOWN
    answered: float = math.inf
    """When the receipt or the error came, or the connection went."""


@dataclass
class Delivery:
    """A reply carries the id and the body of its request."""

    id: str
    tenant: str
    client: str
    connection: int
    source: str
    digest: int
    at: float
    acknowledged: bool = False
    released: float = math.inf
    """When the client acknowledged it, or its connection went."""


@dataclass
class Drop:
    """A connection that ended against its client's will."""

    tenant: str
    client: str
    sends: bool
    opened: float
    at: float
    reason: str


@dataclass
class Fault:
    kind: str
    backend: str
    tenants: tuple[str, ...]
    """Those who may notice it."""
    in_switch: bool
    ghost: bool
    """Whether the broker may for a while have gone on dealing to a dead connection."""
    began: float
    ended: float = math.inf
    """When traffic was flowing again."""

    def touches(self, tenant, start, end):
        return tenant in self.tenants and self.began <= end and start <= self.ended


@dataclass
class History:
    sends: dict[str, Send] = field(default_factory=dict)
    deliveries: list[Delivery] = field(default_factory=list)
    drops: list[Drop] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    stalls: list[str] = field(default_factory=list)
    """What was waited for in vain."""
    resources_before: dict[str, int] = field(default_factory=dict)
    resources_after: dict[str, int] = field(default_factory=dict)

    def save(self, path):
        path.write_text(json.dumps(asdict(self)))
