"""A full disk refuses new sends. What the proxy has already promised to keep waits for room."""

from contextlib import suppress

import pytest

from tests.support.steps import EACH
from tests.support.stomp import Refused

LARGE = bytes(100_000)


@pytest.fixture
def proxy(start_proxy):
    return start_proxy(quotas={"disk_bytes": 2_000_000}, dead_letter_queue="dead")


def fill(proxy):
    client = proxy.stomp()
    with suppress(Refused):
        while True:
            client.send("/queue/ballast", LARGE)


def test_a_delayed_message_waits_for_room(proxy):
    client = proxy.stomp()
    client.subscribe("/queue/q")
    fill(proxy)
    client.send("/queue/q", LARGE, x_delay=1)
    assert client.is_quiet()
    proxy.stomp().subscribe("/queue/ballast")
    assert client.message().body == LARGE


def test_a_refused_message_stays_until_its_dead_letter_fits(proxy):
    worker = proxy.stomp()
    worker.send("/queue/q", LARGE)
    worker.subscribe("/queue/q", ack=EACH)
    fill(proxy)
    worker.nack(worker.message(), requeue="false")
    assert worker.message().body == LARGE
