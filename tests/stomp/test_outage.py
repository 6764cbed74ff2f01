"""What clients see while the backend is away. The hub stands for all, being quickest to start."""

import threading

import pytest

from tests.support.steps import EACH, drain, new_queue, new_topic, numbered, refusal, rest


@pytest.fixture
def broker(private_broker):
    return private_broker("zeromq")


def test_clients_ride_out_a_restart_and_a_send_gives_up_in_time(start_proxy, broker):
    proxy = start_proxy({"limits": {"send_seconds": 2}}, url=broker.url)
    client, queue, topic = proxy.stomp(), new_queue(), new_topic()
    client.subscribe(topic)
    client.subscribe(queue, ack=EACH)
    client.send(queue, "job", reply_to="/temp-queue/r")
    job = client.message()
    broker.kill()
    assert "unknown" in refusal(proxy.stomp(), "send", new_topic())
    broker.start()

    again = client.message()
    assert again.text == "job"
    client.ack(job)  # of the old feed, so it must not settle anything on the new one
    client.send(again["reply-to"], "answer")
    assert client.message().text == "answer"
    assert rest(client, topic) == []
    client.disconnect()
    assert drain(proxy.stomp(), queue) == ["job"]


def test_a_stalled_broker_pushes_back_without_costing_the_client_its_connection(
    start_proxy, broker
):
    proxy = start_proxy({"limits": {"unconfirmed_bytes": 100_000}}, url=broker.url)
    queue, reader = new_queue(), proxy.stomp()
    reader.send(queue, "first")
    bodies = [number.ljust(500_000) for number in numbered(60)]
    broker.freeze()
    frames = [reader.encode("SEND", {"destination": queue}, body) for body in bodies]
    client = proxy.stomp(heart_beat="500,0")
    pouring = threading.Thread(
        target=client.write, args=(*frames, client.encode("DISCONNECT", receipt="bye"))
    )
    pouring.start()
    pouring.join(2.5)  # longer than the heart-beat deadline
    assert pouring.is_alive()
    broker.thaw()
    pouring.join()
    client.expect("RECEIPT")
    assert drain(reader, queue) == ["first", *bodies]
