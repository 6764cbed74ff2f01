import secrets
from contextlib import ExitStack, suppress

import pytest

from proxy.core.errors import ProxyError
from tests.backends.driver import Driver


@pytest.fixture
def url(backend, backend_url):
    """Each backend's in turn."""
    return backend_url(backend)


@pytest.fixture
def make_driver(tmp_path):
    """`make_driver(url)` is a `Driver` with a prefix of its own, cleared and closed afterwards."""

    def clear(driver):
        for reader in driver.readers:
            reader.close()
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
