"""STOMP over TCP and TLS."""

from functools import partial

from proxy.core.entrance import Entrance
from proxy.frontends.stomp.connection import Connection
from proxy.frontends.tcp import TcpFactory


class StompFactory(TcpFactory):
    def __init__(self, entrance: Entrance) -> None:
        super().__init__("stomp", partial(Connection, entrance))
