import pytest

from tests.faults.relay import Relay
from tests.support.proxy import tenant


@pytest.fixture
def start_on(start_proxy, backend_url):
    """`start_on("embedded", "kafka")`: a proxy whose tenant is on the first of those backends.

    `urls` names private brokers. With a `control_store` it gives two proxies.
    """

    def start(*names, urls=None, control_store=None, listeners=("stomp",), limits=None, **settings):
        backends = {name: {"url": (urls or {}).get(name) or backend_url(name)} for name in names}
        config = {
            "backends": backends,
            "tenants": {"main": tenant(names[0], **settings)},
            "limits": limits or {},
        }
        listeners = [*listeners, "admin"]
        if control_store is None:
            return start_proxy(config, listeners=listeners)
        config["control_store"] = control_store
        return [start_proxy(config, listeners=listeners) for _ in range(2)]

    return start


class MortalTarget:
    """A hub behind a relay, which keeps a move of over 1 MB from ending before the hub dies."""

    def __init__(self, hub, relay):
        self._hub, self._relay = hub, relay
        self.url = f"zeromq://127.0.0.1:{hub.ports['relay']}"
        self.start = hub.start

    def die_in_a_move(self, operator):
        self._relay.stall_after(1_000_000)
        operator.do(backend="hub")
        operator.wait_for_first_moves()
        self._hub.kill()
        self._relay.reset()


@pytest.fixture
def mortal_hub(private_broker):
    hub = private_broker("zeromq", extra_ports=["relay"], arguments=["--timeout", "1"])
    with Relay(hub.ports["relay"], hub.ports["hub"]) as relay:
        yield MortalTarget(hub, relay)
