import secrets
from contextlib import ExitStack, suppress

import pytest

from proxy.core.errors import ProxyError
from tests.backends.driver import Driver

BACKENDS = ["embedded", "rabbitmq", "activemq", "artemis", "kafka", "zeromq"]


@pytest.fixture(params=BACKENDS)
def backend_url(request, brokers):
    return "embedded:" if request.param == "embedded" else brokers.get(request.param).url


@pytest.fixture
def make_driver(tmp_path):
    """`make_driver(url)` is a `Driver` with a prefix of its own, cleared and closed afterwards."""

    def clear(driver):
        with suppress(ProxyError):
            for name in driver.declared:
                driver.call("delete_queue", name)

    def make(url, **context):
        context.setdefault("prefix", f"t{secrets.token_hex(4)}.")
        driver = Driver(url, tmp_path, **context)
        cleanup.callback(driver.close)
        cleanup.callback(clear, driver)
        return driver

    with ExitStack() as cleanup:
        yield make
