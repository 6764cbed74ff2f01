"""The pytest plugin that hands running proxies to tests."""

import functools
from contextlib import ExitStack, contextmanager

import pytest

from tests.support.proxy import BACKENDS, SHARED_TENANTS, Proxy, tenant

LISTENERS = ["stomp", "amqp", "http", "admin"]


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Runs the test once for each backend, by name."""
    return request.param


@pytest.fixture(scope="session")
def backend_url(brokers):
    """`backend_url("kafka")` is the URL of a shared broker, which is started if need be."""
    return lambda name: "embedded:" if name == "embedded" else brokers.get(name).url


@pytest.fixture(scope="session")
def borrow_proxy(backend_url, tmp_path_factory):
    """Lends a test the one proxy on a backend, and holds it to account for what is logged."""
    with ExitStack() as started:

        @functools.cache
        def shared(backend):
            config = {
                "backends": {"main": {"url": backend_url(backend)}},
                "tenants": {name: tenant(**settings) for name, settings in SHARED_TENANTS.items()},
            }
            folder = tmp_path_factory.mktemp(f"proxy-{backend}")
            return started.enter_context(Proxy(config, folder, LISTENERS))

        @contextmanager
        def borrow(backend):
            proxy = shared(backend)
            if not proxy.running:
                proxy.start()
            yield proxy
            proxy.close_clients()
            proxy.check_log()
            assert proxy.running, "the proxy has died"

        yield borrow


@pytest.fixture
def proxy(backend, borrow_proxy):
    """A shared proxy with a tenant named after each dialect. Never stop it."""
    with borrow_proxy(backend) as proxy:
        yield proxy


@pytest.fixture
def embedded_proxy(borrow_proxy):
    """`proxy`, for behaviour that no backend has a part in."""
    with borrow_proxy("embedded") as proxy:
        yield proxy


@pytest.fixture
def start_proxy(tmp_path_factory):
    """Starts a proxy that this test may do anything to.

    Unless `config` has its own, the one backend and the one tenant are both called `main`.
    """
    with ExitStack() as started:

        def start(config=None, url="embedded:", listeners=("stomp",), env=None, **settings):
            defaults = {"backends": {"main": {"url": url}}, "tenants": {"main": tenant(**settings)}}
            folder = tmp_path_factory.mktemp("proxy")
            return started.enter_context(Proxy(defaults | (config or {}), folder, listeners, env))

        yield start
