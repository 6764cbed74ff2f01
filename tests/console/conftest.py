import pytest
from playwright.sync_api import expect

from tests.console.console import Console
from tests.support.admin import Admin
from tests.support.proxy import Proxy, tenant
from tests.support.stomp import PATIENCE, unique

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="module")
def admin(tmp_path_factory):
    config = {"backends": {"main": {"url": "embedded:"}}, "tenants": {"main": tenant()}}
    with Proxy(config, tmp_path_factory.mktemp("console"), ["stomp", "admin"]) as proxy:
        yield Admin(proxy)


@pytest.fixture
def open_console(page):
    """Opens a proxy's console, which must ask nothing of others and log no error."""
    opened = []

    def open_at(proxy, fragment=""):
        opened.append(Console(page, proxy, fragment))
        return opened[-1]

    yield open_at
    for console in opened:
        assert console.requests
        assert [url for url in console.requests if not url.startswith(console.origin + "/")] == []
        assert [url for url in [*console.requests, page.url] if console.token in url] == []
        assert console.errors == []


@pytest.fixture
def project(admin):
    """The name of a new, empty tenant."""
    name = unique("tenant")
    admin("POST", "/api/projects", name=name, brokers=["main"], dead_letter_queue="dead")
    admin("PUT", f"/api/projects/{name}/users/guest", password="guest")
    yield name
    admin.proxy.close_clients()
    admin("DELETE", f"/api/projects/{name}?force=true")


@pytest.fixture
def client(admin, project):
    return admin.proxy.stomp(project)


@pytest.fixture
def console(admin, project, open_console):
    """At that tenant, and not yet signed in."""
    return open_console(admin.proxy, project)
