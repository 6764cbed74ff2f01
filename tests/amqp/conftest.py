"""The cases run against the proxy, and straight against RabbitMQ to confirm what they expect."""

from urllib.parse import urlsplit

import pytest

from tests.support.amqp import Client
from tests.support.proxy import BACKENDS

REFERENCE = "reference"


@pytest.fixture
def dial():
    """`dial(port)` is a client that has yet to speak."""
    clients = []

    def dial(port, tls=None):
        clients.append(Client(port, tls))
        return clients[-1]

    yield dial
    for client in clients:
        client.close()


@pytest.fixture(params=[*BACKENDS, REFERENCE])
def port(request, borrow_proxy, backend_url):
    """An AMQP port: of a proxy on each backend, and of RabbitMQ itself."""
    if request.param == REFERENCE:
        yield urlsplit(backend_url("rabbitmq")).port
    else:
        with borrow_proxy(request.param) as proxy:
            yield proxy.ports["amqp"]


@pytest.fixture
def connect(port, dial):
    return lambda **options: dial(port).connect(**options)


@pytest.fixture
def channel(connect):
    return connect().channel()
