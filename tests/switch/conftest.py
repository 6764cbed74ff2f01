import pytest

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
