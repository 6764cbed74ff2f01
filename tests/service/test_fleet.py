"""Several proxies on one control store, and workers on one port."""

import psutil
import pytest

from tests.brokers.base import accepts
from tests.support.admin import Admin
from tests.support.proxy import Proxy, tenant, wait_until
from tests.support.stomp import Refused


@pytest.fixture
def config(control_store, backend_url):
    return {
        "control_store": control_store,
        "backends": {"main": {"url": backend_url("zeromq")}},
        "tenants": {"main": tenant()},
    }


def test_a_change_made_on_one_proxy_holds_on_the_other_at_once(start_proxy, config):
    first, second = (start_proxy(config, listeners=["stomp", "admin"]) for _ in range(2))
    assert "control store: ok" in first.command("check").stdout
    admin, path = Admin(first), "/api/projects/fleet"
    token = admin("POST", "/api/projects", name="fleet", brokers=["main"])["token"]
    Admin(second, token)("PUT", f"{path}/users/guest", password="guest")
    near, far = first.stomp("fleet"), second.stomp("fleet")
    far.subscribe("/queue/q")
    near.send("/queue/q", "across")
    assert far.message().text == "across"
    assert len({each["proxy"] for each in admin("GET", f"{path}/connections")}) == 2
    assert admin("GET", f"{path}/queues")[0]["consumers"] == 1
    admin("DELETE", f"{path}/users/guest")
    far.error()
    with pytest.raises(Refused):
        second.stomp("fleet")
    admin("DELETE", f"{path}?force=true")
    assert Admin(second).refusal("GET", path) == (404, "not_found")


def test_workers_share_a_port_are_replaced_and_end_with_their_supervisor(config, tmp_path):
    proxy = Proxy(config, tmp_path, ["stomp", "admin"])
    proxy.arguments += ["--workers", "2"]

    def workers():
        response = admin.request("GET", "/api/status")
        return {each["pid"] for each in response.json()["proxies"]}

    with proxy:
        admin = Admin(proxy)
        wait_until(lambda: proxy.log.count(" ready ") == 2)
        first = workers()
        for _ in range(30):
            proxy.stomp()
        assert all(each["connections"] for each in admin("GET", "/api/status")["proxies"])
        assert admin.request("GET", "/metrics").text.count("mqproxy_connections{") == 2
        admin("POST", "/api/reload")
        assert proxy.log.count("reloaded") == 2
        psutil.Process(min(first)).terminate()
        wait_until(lambda: proxy.log.count(" ready ") == 3)
        assert len(workers()) == 2 and workers() & first == {max(first)}
        proxy.kill()
        wait_until(lambda: proxy.log.count("stopped") == 3)
        assert not accepts(proxy.ports["stomp"])


def test_workers_need_a_shared_store_and_a_shared_broker(control_store, tmp_path):
    for config, words in [
        ({}, "control_store: several workers need one"),
        ({"control_store": control_store}, "embedded is for one process"),
    ]:
        result = Proxy(config, tmp_path).command("run", "--workers", "2")
        assert result.returncode == 1 and words in result.stderr
        assert "Traceback" not in result.stderr


def test_a_second_proxy_is_refused_while_a_tenant_is_embedded(start_proxy, control_store, tmp_path):
    first = start_proxy({"control_store": control_store})
    second = Proxy(first.config | {"listeners": ["stomp"]}, tmp_path).command("run")
    assert second.returncode == 1 and "embedded is for one process" in second.stderr
    first.stomp().send("/queue/q")
