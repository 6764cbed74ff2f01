"""RabbitMQ, over AMQP 0-9-1."""

from proxy.backends.rabbitmq.backend import RabbitMQ
from proxy.core.backend import Backend, BackendContext


def create(context: BackendContext) -> Backend:
    return RabbitMQ(context)
