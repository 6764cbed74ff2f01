"""A message that the proxy passes on must not get where its sender may not write."""

import pytest
from pika import spec

from tests.support.amqp import Refused
from tests.support.proxy import Proxy, tenant

OWN = ["/queue/own.*", "/exchange/own.*", "/exchange/shared/own.*", "/exchange/shared/"]


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    users = {"guest": {"password": "guest", "read": OWN, "write": OWN}}
    config = {
        "backends": {"main": {"url": "embedded:"}},
        "tenants": {"main": tenant(users=users, exchanges={"shared": {}})},
    }
    with Proxy(config, tmp_path_factory.mktemp("guarded"), ["amqp"]) as proxy:
        yield proxy


@pytest.fixture
def clerk(guarded, dial):
    channel = dial(guarded.ports["amqp"]).connect().channel()
    for type in ("direct", "topic", "fanout", "headers"):
        channel.exchange(type, f"own.{type}")
    return channel


def dead_letters(channel, queue, exchange, key=None):
    routed = {} if key is None else {"x-dead-letter-routing-key": key}
    channel.queue(queue, arguments={"x-dead-letter-exchange": exchange} | routed)


def alternate(channel, name, exchange):
    channel.exchange(name=name, arguments={"alternate-exchange": exchange})


def forward(channel, source, destination):
    channel.call(spec.Exchange.Bind(0, destination, source, "own.key"))


@pytest.mark.parametrize(
    ("route", "names"),
    [
        (dead_letters, ["own.a", ""]),
        (dead_letters, ["own.a", "shared"]),
        (alternate, ["own.a", "shared"]),
        (forward, ["own.fanout", "shared"]),
        (forward, ["own.headers", "shared"]),
    ],
)
def test_a_route_that_keeps_the_senders_key_needs_the_right_to_every_key(clerk, route, names):
    with pytest.raises(Refused, match=r"403.*may not write to .* with any key"):
        route(clerk, *names)


def test_a_route_is_allowed_where_no_key_can_lead_astray(clerk):
    dead_letters(clerk, "own.b", "shared", "own.key")
    dead_letters(clerk, "own.c", "own.direct")
    alternate(clerk, "own.b", "own.fanout")
    forward(clerk, "own.direct", "shared")
    forward(clerk, "own.topic", "shared")
    forward(clerk, "own.fanout", "own.direct")
    clerk.bind(clerk.queue("own.end"), "shared", "own.key")
    clerk.confirming().publish("own.key", "through", exchange="own.fanout")
    clerk.confirms(1)
    assert clerk.drain("own.end") == ["through"]
