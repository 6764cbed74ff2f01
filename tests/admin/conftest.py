import pytest

from tests.support.admin import Admin
from tests.support.proxy import Proxy, tenant
from tests.support.stomp import unique


@pytest.fixture(scope="package")
def served(tmp_path_factory):
    config = {
        "backends": {"main": {"url": "embedded:"}, "spare": {"url": "embedded:"}},
        "tenants": {"main": tenant()},
    }
    with Proxy(config, tmp_path_factory.mktemp("admin"), ["stomp", "admin"]) as proxy:
        yield proxy


@pytest.fixture
def admin(served):
    yield Admin(served)
    served.close_clients()
    served.check_log()


class Project:
    def __init__(self, admin, **settings):
        self.id = unique("p")
        self.path = f"/api/projects/{self.id}"
        made = admin("POST", "/api/projects", name=self.id, **({"brokers": ["main"]} | settings))
        self.own = Admin(admin.proxy, made["token"])
        admin("PUT", f"{self.path}/users/guest", password="guest")

    def stomp(self, **headers):
        return self.own.proxy.stomp(self.id, **headers)


@pytest.fixture
def make_project(admin):
    return lambda **settings: Project(admin, **settings)


@pytest.fixture
def project(make_project):
    return make_project()
