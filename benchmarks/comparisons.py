"""Which servers are set beside which, and the ratios that mqproxy aims for."""

from dataclasses import dataclass

from .http import HTTP_ROWS
from .rows import ROWS, SMALL_MESSAGE_ROWS, STANDARD

PROTOCOLS = ("stomp", "amqp", "websocket", "http", "stomp-tls")
BACKENDS = ("embedded", "rabbitmq", "activemq", "artemis", "kafka", "zeromq")


@dataclass(frozen=True)
class Target:
    """A broker reached directly, or as mqproxy's backend."""

    protocol: str
    broker: str
    proxied: bool = False

    @property
    def name(self):
        if self.protocol == "http":
            return f"mqproxy+{self.broker} (http)"
        return f"mqproxy+{self.broker}" if self.proxied else self.broker


@dataclass(frozen=True)
class Comparison:
    """`goals` gives, by row, the least ratio of the subject to the best of its peers."""

    subject: Target
    peers: tuple[Target, ...]
    goals: dict[str, float]
    rows: tuple[str, ...] = tuple(ROWS)

    @property
    def targets(self):
        return (self.subject, *self.peers)


def _goals(small, others=None):
    rest = dict.fromkeys(STANDARD, others) if others else {}
    return rest | dict.fromkeys(SMALL_MESSAGE_ROWS, small)


def _stomp(backend, peers, goals, **options):
    return Comparison(Target("stomp", backend, proxied=True), tuple(peers), goals, **options)


_RABBITMQ, _ACTIVEMQ, _ARTEMIS = (Target("stomp", b) for b in ("rabbitmq", "activemq", "artemis"))
_THROUGH_JMS = _goals(0.8) | {"durable": 2, "fanout-50": 2}

WITH_GOALS = (
    _stomp("embedded", [_RABBITMQ, _ACTIVEMQ, _ARTEMIS], _goals(3, 2)),
    _stomp("rabbitmq", [_RABBITMQ], _goals(2, 0.8)),
    _stomp("activemq", [_ACTIVEMQ], _THROUGH_JMS),
    _stomp("artemis", [_ARTEMIS], _THROUGH_JMS),
    _stomp("kafka", [_RABBITMQ], _goals(2)),
    # A round trip may take one and a half times as long.
    _stomp("kafka", [Target("kafka", "kafka")], {"rpc-1": 1 / 1.5}, rows=("rpc-1",)),
    _stomp("zeromq", [Target("stomp", "embedded", proxied=True)], _goals(0.5, 0.5)),
    Comparison(Target("amqp", "embedded", proxied=True), (Target("amqp", "rabbitmq"),), _goals(2)),
    Comparison(
        Target("websocket", "embedded", proxied=True),
        (Target("websocket", "rabbitmq"),),
        _goals(2, 2),
    ),
    # The peer runs its `durable` row beside each of these.
    *(
        Comparison(
            Target("http", backend, proxied=True),
            (Target("stomp", backend, proxied=True),),
            {"http-batch": 0.5},
            tuple(HTTP_ROWS),
        )
        for backend in BACKENDS
    ),
)


def choose(protocols, backends):
    """The comparisons for these pairs. A pair that has no goals is set beside RabbitMQ."""
    if backends:
        pairs = [(protocol, b) for protocol in protocols or ["stomp"] for b in backends]
    else:
        pairs = [
            (protocol, backend)
            for protocol in protocols or ["stomp", "amqp", "websocket", "http"]
            for backend in (BACKENDS if protocol == "stomp" else ["embedded"])
        ]
    chosen = []
    for protocol, backend in pairs:
        subject = Target(protocol, backend, proxied=True)
        with_goals = [each for each in WITH_GOALS if each.subject == subject]
        chosen += with_goals or [Comparison(subject, (Target(protocol, "rabbitmq"),), {})]
    return chosen
