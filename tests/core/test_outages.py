"""What clients see while their backend is away or stuck. The hub stands for any broker."""

import threading
import time
from contextlib import suppress

import pytest

from tests.support.proxy import wait_until
from tests.support.stomp import Refused


@pytest.fixture
def hub(private_broker):
    return private_broker("zeromq")


def test_a_send_gives_up_after_its_deadline_and_reconnection_does_not(start_proxy, hub):
    proxy = start_proxy({"limits": {"send_seconds": 1}}, url=hub.url)
    sender, subscriber = proxy.stomp(), proxy.stomp()
    subscriber.subscribe("/queue/q")
    subscriber.subscribe("/topic/t")
    sender.send("/queue/q", "before")
    assert subscriber.message().text == "before"
    hub.kill()

    sender.send("/queue/q", "lost", wait=False, receipt="r")
    error = sender.error()
    assert error["receipt-id"] == "r"
    assert "outcome" in error.reason and "unknown" in error.reason

    hub.start()
    wait_until(lambda: proxy.log.count("backend connected") == 2)
    for destination in ("/queue/q", "/topic/t"):
        proxy.stomp().send(destination, destination)
        assert set(subscriber.texts_until(destination)) <= {"before"}


def test_an_ack_from_before_a_reconnect_succeeds_and_settles_nothing_else(start_proxy, hub):
    proxy = start_proxy(url=hub.url)
    client = proxy.stomp()
    client.send_all("/queue/q", ["a", "b"])
    client.subscribe("/queue/q", ack="client-individual")
    old = client.messages(2)
    hub.restart()
    assert client.texts(2) == ["a", "b"]
    for message in old:
        client.ack(message)
    client.disconnect()
    reader = proxy.stomp()
    reader.subscribe("/queue/q")
    assert reader.texts(2) == ["a", "b"]


def test_a_temporary_queue_outlives_a_reconnect(start_proxy, hub, control_store):
    config = {"control_store": control_store}
    first = start_proxy(config, url=hub.url, prefix="")
    second = start_proxy(config, url=hub.url, prefix="")
    caller, worker = first.stomp(), second.stomp()
    worker.subscribe("/queue/calls", ack="client")
    caller.send("/queue/calls", "ping", reply_to="/temp-queue/r")
    request = worker.message()
    hub.restart()
    caller.send("/topic/t", "once this is receipted, the caller's proxy is back")
    worker.send(request["reply-to"], "pong")
    assert caller.message().text == "pong"


def test_a_job_is_not_settled_before_its_result_is_safe(start_proxy):
    proxy = start_proxy(queues={"full": {"max_length": 0, "overflow": "reject-publish"}})
    worker = proxy.stomp()
    worker.send("/queue/jobs", "job")
    worker.subscribe("/queue/jobs", ack="client-individual")
    job = worker.message()
    worker.write(
        worker.encode("SEND", destination="/queue/full"), worker.encode("ACK", id=job["ack"])
    )
    assert "full" in worker.error().reason
    other = proxy.stomp()
    other.subscribe("/queue/jobs")
    assert other.message().text == "job"


def test_a_stuck_backend_pauses_the_producer_and_its_heart_beat_deadline(start_proxy, hub):
    proxy = start_proxy({"limits": {"unconfirmed_bytes": 100_000}}, url=hub.url)
    client = proxy.stomp(heart_beat="500,0")
    client.send("/queue/q", "first")
    hub.freeze()
    # Far more than the sockets hold, so the write can end only if the proxy reads it all.
    bodies = [bytes([number]) * 1_000_000 for number in range(40)]
    writer = threading.Thread(target=client.send_all, args=("/queue/q", bodies))
    writer.start()
    time.sleep(2.5)  # five of its intervals, in which the proxy hears nothing of it
    assert writer.is_alive()
    hub.thaw()
    writer.join()
    reader = proxy.stomp()
    reader.subscribe("/queue/q")
    seen = {}
    while len(seen) <= len(bodies):
        seen[reader.message().body] = None
    assert list(seen) == [b"first", *bodies]


def test_the_queues_of_a_client_that_left_in_a_long_outage_go_afterwards(start_proxy, hub):
    proxy = start_proxy({"limits": {"send_seconds": 0.5}}, url=hub.url, quotas={"destinations": 3})
    owner = proxy.stomp()
    owner.send("/queue/other")
    owner.subscribe("/queue/mine", exclusive="true")
    owner.subscribe("/temp-queue/r")
    hub.kill()
    wait_until(lambda: "backend lost" in proxy.log)
    owner.disconnect()
    time.sleep(1.5)  # for the proxy's patience to run out
    hub.start()

    def can_have_them():
        with proxy.stomp() as successor, suppress(Refused):
            successor.subscribe("/queue/mine", exclusive="true")
            return successor.subscribe("/temp-queue/r")

    wait_until(can_have_them)


def test_senders_to_one_new_queue_wait_out_their_deadlines_side_by_side(start_proxy, hub):
    proxy = start_proxy({"limits": {"send_seconds": 1}}, url=hub.url)
    senders = [proxy.stomp() for _ in range(12)]
    hub.kill()
    wait_until(lambda: "backend lost" in proxy.log)
    started = time.monotonic()
    for number, sender in enumerate(senders):
        sender.send("/queue/new" if number % 2 else "/amq/queue/other", wait=False, receipt="r")
    for sender in senders:
        assert sender.error()["receipt-id"] == "r"
    assert time.monotonic() - started < 4


def test_a_queue_made_for_a_client_that_fell_silent_meanwhile_is_not_kept(start_proxy, hub):
    proxy = start_proxy(url=hub.url)
    owner = proxy.stomp(heart_beat="250,0")
    hub.kill()
    owner.subscribe("/queue/mine", exclusive="true", wait=False)
    assert "heart-beat" in owner.error().reason
    hub.start()

    def can_have_it():
        with proxy.stomp() as successor, suppress(Refused):
            return successor.subscribe("/queue/mine", exclusive="true")

    wait_until(can_have_it)
