"""AMQP 0-9-1, as RabbitMQ's clients speak it."""

from functools import partial

from proxy.core.entrance import Entrance
from proxy.frontends.amqp.connection import Connection
from proxy.frontends.tcp import TcpFactory

__all__ = ["AmqpFactory"]


class AmqpFactory(TcpFactory):
    def __init__(self, entrance: Entrance) -> None:
        super().__init__("amqp", partial(Connection, entrance))
