"""Queues that a broker's own clients make and delete behind the proxy's back."""

import pika
import pytest

from tests.support.steps import refusal


@pytest.fixture
def native(backend_url):
    with pika.BlockingConnection(pika.URLParameters(backend_url("rabbitmq"))) as connection:
        yield connection.channel()


def test_a_queue_deleted_on_the_broker_can_be_subscribed_to_again(start_proxy, backend_url, native):
    proxy = start_proxy(url=backend_url("rabbitmq"))
    client = proxy.stomp()
    client.send("/queue/q", "old")
    native.queue_delete(proxy.prefix() + "q")
    client.subscribe("/queue/q")
    client.send("/queue/q", "new")
    assert client.message().text == "new"


def test_a_native_queue_cannot_be_made_exclusive_and_so_deleted(start_proxy, backend_url, native):
    proxy = start_proxy(url=backend_url("rabbitmq"))
    native.queue_declare(proxy.prefix() + "q", durable=True)
    native.basic_publish("", proxy.prefix() + "q", b"theirs")
    assert "not exclusive" in refusal(proxy.stomp(), "subscribe", "/queue/q", exclusive="true")
    reader = proxy.stomp()
    reader.subscribe("/queue/q")
    assert reader.message().text == "theirs"
