"""What must be the same on every backend."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.http import refused, succeeded


@pytest.fixture
def project(proxy, make_project):
    project = make_project(proxy)
    yield project
    succeeded(project.admin.delete(project.path, params={"force": True}))


def test_each_strategy_routes_to_the_receivers_that_match(project):
    settings = {
        "direct": {"strategy": "direct", "exchange": "work", "routingKey": "eu.paid"},
        "topic": {"strategy": "topic", "routingKey": "*.paid"},
        "fanout": {"strategy": "fanout"},
        "headers": {"strategy": "headers", "headers": {"region": "eu", "rush": True}},
    }
    receivers = {name: project.receiver(queue=name, **each) for name, each in settings.items()}
    sender = project.sender(queue="direct")
    for key, region in [("us.new", "us"), ("eu.paid", "eu")]:
        for name, each in settings.items():
            place = {"strategy": name, "exchange": each.get("exchange"), "routingKey": key}
            sender.send(f"{name} {key}", headers={"region": region, "rush": True}, **place)

    # The streams open only now: the queues have been collecting since the registration.
    streams = {name: receiver.stream() for name, receiver in receivers.items()}
    assert streams["direct"].data(1) == ["direct eu.paid"]
    assert streams["topic"].data(1) == ["topic eu.paid"]
    assert streams["fanout"].data(2) == ["fanout us.new", "fanout eu.paid"]
    assert streams["headers"].data(1) == ["headers eu.paid"]
    for name, stream in streams.items():
        sender.send("end", queue=name)
        assert stream.data_until("end") == []
    other_type = project.register("senders", strategy="fanout", exchange="work")
    refused(other_type, 409, "exchange_type")


def test_http_and_stomp_clients_exchange_messages_and_answer_each_other(proxy, project):
    stomp = proxy.stomp(project.name)
    stomp.subscribe("/queue/out")
    sender, stream = project.sender(queue="out"), project.receiver(queue="in").stream()

    ids = sender.send_all([f"n{n}" for n in range(200)])
    assert [(m["message-id"], m.text) for m in stomp.messages(200)] == [
        (id, f"n{n}") for n, id in enumerate(ids)
    ]
    sender.send({"total": 3}, headers={"colour": "red"})
    message = stomp.message()
    assert (message.text, message["colour"]) == ('{"total":3}', "red")
    assert message["content-type"] == "application/json"
    succeeded(sender.call("POST", "/send/raw", content=b"\xff\x00"))
    assert stomp.message().body == b"\xff\x00"

    stomp.send("/queue/in", "ping", colour="blue", reply_to="/temp-queue/r")
    question = stream.message()
    assert (question["data"], question["queue"]) == ("ping", "in")
    assert question["headers"]["colour"] == "blue"
    sender.send("pong", inReplyTo=question["replyTo"])
    assert stomp.message().text == "pong"

    with ThreadPoolExecutor() as threads:
        asking = threads.submit(sender.call, "POST", "/send/request", json={"data": "2+2"})
        stomp.send(stomp.message()["reply-to"], "4")
        assert succeeded(asking.result())["data"] == "4"


def test_a_pinned_profile_is_on_that_backend_and_apart_from_the_rest(
    backend, backend_url, embedded_proxy, make_project
):
    brokers = make_project(embedded_proxy).admin
    name = f"pinned-{backend}"
    succeeded(brokers.post("/api/brokers", json={"name": name, "url": backend_url(backend)}))
    project = make_project(embedded_proxy, brokers=["main", name])
    sender, receiver = project.sender(), project.receiver()
    stream = receiver.stream()
    sender.send("at home")
    assert stream.data(1) == ["at home"]

    assert receiver.change("broker", broker=name)["broker"] == name
    sender.send("waits at home")
    sender.change("broker", broker=name)
    sender.send("away")
    assert stream.data(1) == ["away"]
    pin = f"/api/projects/{project.name}@{name}"
    assert succeeded(project.admin.get(pin))["backend"] == name

    assert receiver.change("broker", broker="main")["broker"] is None
    assert stream.data(1) == ["waits at home"]
    succeeded(project.admin.delete(project.path, params={"force": True}))
    refused(project.admin.get(pin), 404, "not_found")
    succeeded(brokers.delete(f"/api/brokers/{name}"))
