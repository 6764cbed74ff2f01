import pytest


@pytest.fixture
def project(embedded_proxy, make_project):
    return make_project(embedded_proxy)


@pytest.fixture
def start(start_proxy):
    """A private proxy with the listeners that a project needs."""
    return lambda config=None, **more: start_proxy(
        config, listeners=["stomp", "http", "admin"], **more
    )
