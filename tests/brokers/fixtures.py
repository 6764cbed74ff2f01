"""The pytest plugin that hands brokers to tests."""

import os
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from . import KINDS, Unavailable
from .pool import Pool, obtain

POOL = pytest.StashKey[Pool]()


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        folder, owner = config.workerinput["broker_pool"]
        config.stash[POOL] = Pool(Path(folder), owner)
    else:
        pool = Pool(Path(tempfile.mkdtemp(prefix="mqproxy-pool-")), os.getpid())
        config.stash[POOL] = pool
        config.add_cleanup(lambda: shutil.rmtree(pool.folder))
        config.add_cleanup(pool.stop)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    """Gives every xdist worker the controller's pool."""
    pool = node.config.stash[POOL]
    node.workerinput["broker_pool"] = (str(pool.folder), pool.owner)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.excinfo and call.excinfo.errisinstance(Unavailable):
        path, line, _ = item.location
        report.outcome = "skipped"
        report.longrepr = (path, (line or 0) + 1, f"Skipped: to run this, {call.excinfo.value}")
    return _forbid_skips_in_ci(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _forbid_skips_in_ci((yield))


def _forbid_skips_in_ci(report):
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("CI") == "true":
        report.outcome = "failed"
        report.longrepr = f"With CI=true no test may be skipped. {report.longrepr[2]}"
    return report


class SharedBrokers:
    def __init__(self, pool):
        self._pool = pool
        self._missing = {}

    def get(self, name):
        """The broker that all tests share: never stop, restart or freeze it."""
        if name not in self._missing:
            try:
                return obtain(name, self._pool)
            except Unavailable as reason:
                self._missing[name] = str(reason)
        raise Unavailable(self._missing[name])


@pytest.fixture(scope="session")
def brokers(pytestconfig):
    """`brokers.get("kafka")` starts that broker when first asked, once for the whole run."""
    return SharedBrokers(pytestconfig.stash[POOL])


@pytest.fixture
def private_broker():
    """`private_broker("kafka", **extra)` starts a broker that this test may do anything to."""
    with ExitStack() as started:
        yield lambda name, **extra: started.enter_context(KINDS[name](**extra))
