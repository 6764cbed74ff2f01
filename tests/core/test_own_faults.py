"""A fault in the proxy's own code costs one request an error, and stalls nothing."""

from pathlib import Path

import pytest

from tests.support.stomp import Refused


@pytest.fixture
def start_with_fault(start_proxy):
    started = []

    def start(method):
        folder = Path(__file__).with_name("own_faults")
        started.append(start_proxy(env={"PYTHONPATH": str(folder), "FAULT": f"proxy.{method}"}))
        return started[0]

    yield start
    with pytest.raises(AssertionError, match="planted"):
        started[0].check_log()


def exchange(client):
    client.subscribe("/queue/q")
    client.send("/queue/q", "hello", x_delay=1)
    client.send("/queue/q", "hello")
    assert client.texts(2) == ["hello", "hello"]
    client.disconnect()


@pytest.mark.parametrize(
    "method",
    [
        "frontends.stomp.sending:Sending.send",
        "core.catalog:Catalog.prepare",
        "core.scheduler:Scheduler.add",
        "core.queue:Queue.prepare",
        "frontends.stomp.subscription:Outflow.deliver",
    ],
)
def test_the_client_is_told_and_the_next_is_served(start_with_fault, method):
    proxy = start_with_fault(method)
    with pytest.raises(Refused, match="internal error"):
        exchange(proxy.stomp())
    exchange(proxy.stomp())


@pytest.mark.parametrize("method", ["core.topics:Topics.restore", "core.scheduler:Entry.copy"])
def test_background_work_goes_on(start_with_fault, method):
    exchange(start_with_fault(method).stomp())
