"""Requests and replies through temporary destinations."""

import pytest

from tests.support.steps import new_queue, new_topic, numbered, refusal, rest


def serve(proxy, dialect="rabbitmq"):
    worker, queue = proxy.stomp(dialect), new_queue()
    worker.subscribe(queue)
    return worker, queue


def test_each_caller_gets_its_own_answers_without_subscribing(proxy):
    worker, queue = serve(proxy)
    callers = {name: proxy.stomp(version=v) for name, v in [("old", "1.0"), ("new", "1.2")]}
    for name, caller in callers.items():
        for number in numbered(3):
            caller.send(queue, name, reply_to="/temp-queue/a", correlation_id=number)
    for request in worker.messages(6):
        assert request["reply-to"].startswith("/reply-queue/")
        worker.send(request["reply-to"], request.body, correlation_id=request["correlation-id"])
    for name, caller in callers.items():
        answers = [(m.text, m["correlation-id"], m["subscription"]) for m in caller.messages(3)]
        assert answers == [(name, number, "/temp-queue/a") for number in numbered(3)]


@pytest.mark.parametrize(
    ("dialect", "temporary", "seen_as"),
    [
        ("rabbitmq", "/temp-queue/a", "/reply-queue/"),
        ("activemq", "/temp-queue/a", "/remote-temp-queue/"),
        ("activemq", "/temp-topic/a", "/remote-temp-"),
    ],
)
def test_an_explicit_subscription_gets_the_answer_once(proxy, dialect, temporary, seen_as):
    worker, queue = serve(proxy, dialect)
    caller = proxy.stomp(dialect)
    caller.subscribe(temporary, id="7", ack="client")
    caller.send(queue, reply_to=temporary)
    address = worker.message()["reply-to"]
    assert address.startswith(seen_as)
    worker.send_all(address, ["answer", "end"])
    answer = caller.message()
    assert (answer.text, answer["subscription"]) == ("answer", "7")
    caller.ack(answer)
    assert caller.texts_until("end") == []


def test_in_activemqs_dialect_an_answer_waits_for_the_subscription(proxy):
    worker, queue = serve(proxy, "activemq")
    caller = proxy.stomp("activemq")
    caller.send(queue, reply_to="/temp-queue/a")
    worker.send(worker.message()["reply-to"], "answer")
    caller.subscribe("/temp-queue/a", id="late")
    answer = caller.message()
    assert (answer["subscription"], answer["destination"]) == ("late", "/temp-queue/a")
    assert rest(caller, "/temp-queue/a") == []


def test_an_answer_to_a_caller_who_has_left_does_the_worker_no_harm(proxy):
    worker, queue = serve(proxy)
    caller = proxy.stomp()
    caller.send(queue, reply_to="/temp-queue/a")
    caller.disconnect()
    worker.send(worker.message()["reply-to"], "too late")
    assert rest(worker, queue) == []


def test_an_ordinary_destination_serves_as_a_reply_address(proxy):
    worker, queue = serve(proxy)
    caller = proxy.stomp()
    for address in (new_queue(), new_topic()):
        caller.subscribe(address)
        caller.send(queue, reply_to=address)
        assert worker.message()["reply-to"] == address
        worker.send(address, "answer")
        assert caller.message().text == "answer"


@pytest.mark.parametrize("spelling", ["/reply-queue/", "/queue/", "/amq/queue/"])
def test_nobody_else_can_read_a_callers_answers(embedded_proxy, spelling):
    worker, queue = serve(embedded_proxy)
    embedded_proxy.stomp().send(queue, reply_to="/temp-queue/a")
    name = worker.message()["reply-to"].removeprefix("/reply-queue/")
    assert refusal(worker, "subscribe", spelling + name)


@pytest.mark.parametrize(("dialect", "seen"), [("rabbitmq", "/reply-queue/r"), ("activemq", "r")])
def test_a_bare_reply_address_reads_as_the_dialect_expects(proxy, dialect, seen):
    worker, queue = serve(proxy, dialect)
    worker.send(queue, reply_to="r")
    assert worker.message()["reply-to"] == seen
