"""Real brokers on free loopback ports, for tests and benchmarks."""

from .activemq import ActiveMQ, Artemis
from .base import Broker
from .fetch import Unavailable
from .kafka import Kafka
from .postgresql import PostgreSQL
from .rabbitmq import RabbitMQ
from .zeromq import ZeroMQ

KINDS = {kind.name: kind for kind in (RabbitMQ, ActiveMQ, Artemis, Kafka, ZeroMQ, PostgreSQL)}

__all__ = [
    "KINDS",
    "ActiveMQ",
    "Artemis",
    "Broker",
    "Kafka",
    "PostgreSQL",
    "RabbitMQ",
    "Unavailable",
    "ZeroMQ",
]
