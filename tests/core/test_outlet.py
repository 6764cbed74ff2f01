"""Writing to a socket that takes only a little at a time."""

import random
import socket

import pytest
from twisted.internet import reactor
from twisted.internet.protocol import Factory, Protocol

from proxy.net.outlet import Outlet
from tests.support.reactor import in_reactor


@pytest.mark.parametrize("sizes", [(0, 1, 50), (0, 3000, 9000), (1, 70_000, 400_000)])
def test_pieces_arrive_whole_and_in_order_through_a_full_socket(sizes):
    dice = random.Random(1)
    writes = [
        [dice.randbytes(dice.choice(sizes)) for _ in range(dice.randint(1, 4))]
        for _ in range(min(3000, 20_000_000 // max(sizes)))
    ]
    taken = []

    class Writer(Protocol):
        def connectionMade(self):
            self.transport.getHandle().setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 70_000)
            self.outlet = Outlet(self.transport)
            for number, pieces in enumerate(writes):
                self.outlet.write(*pieces)
                self.outlet.when_sent(lambda number=number: taken.append(number))
            self.outlet.close()

        def connectionLost(self, reason):
            self.outlet.stopProducing()

    port = in_reactor(reactor.listenTCP, 0, Factory.forProtocol(Writer), interface="127.0.0.1")
    try:
        with socket.create_connection(("127.0.0.1", port.getHost().port), 20) as peer:
            received = b"".join(iter(lambda: peer.recv(30_000), b""))
    finally:
        in_reactor(port.stopListening)
    assert received == b"".join(piece for pieces in writes for piece in pieces)
    assert taken == list(range(len(writes)))
