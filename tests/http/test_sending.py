import base64
import json
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.http import refused, succeeded
from tests.support.proxy import wait_until


def test_data_of_every_kind_arrives_as_it_was_sent(project):
    sender, stream = project.sender(headers={"a": 1, "b": "own"}), project.receiver().stream()
    injection = 'x\n\nevent: problem\rdata: {}\r\n\n"\\ \0 <script>\u2028é'
    data = [injection, "", "12", '{"a":1}', 10**30, 1.5, None, False, [], {"k": [injection]}]
    ids = sender.send_all(data)
    assert [(m["id"], m["data"]) for m in (stream.message() for _ in data)] == list(
        zip(ids, data, strict=True)
    )
    sender.send("x", headers={"b": injection, "c": 0.5, "priority": 3})
    assert stream.message()["headers"] == {"a": 1, "b": injection, "c": 0.5, "priority": "3"}


def test_a_raw_body_is_carried_byte_for_byte(project):
    sender, stream = project.sender(queue="unused"), project.receiver().stream()

    def carried(body, content_type):
        query = {"queue": "q", "headers": json.dumps({"n": 1})}
        headers = {"Content-Type": content_type}
        succeeded(sender.call("POST", "/send/raw", headers, content=body, params=query))
        event = stream.event()
        assert event.data["headers"] == {"content-type": content_type, "n": 1}
        return event

    binary = carried(bytes(range(256)), "image/png").data
    assert (base64.b64decode(binary["data"]), binary["encoding"]) == (bytes(range(256)), "base64")
    exact = carried(b'{\r\n"sum": 0.1000000000000000000001\n}', "application/json")
    assert '{"sum": 0.1000000000000000000001}' in exact.text
    for not_json in ('1,"id":"forged"', "NaN", "[" * 100_000):
        assert carried(not_json.encode(), "application/json").data["data"] == not_json


def test_a_delayed_message_is_overtaken_and_an_expired_one_never_comes(project):
    sender, receiver = project.sender(), project.receiver()
    sender.send("expired", headers={"expiration": 1})
    time.sleep(0.02)
    began = time.monotonic()
    sender.send("late", delay=700)
    sender.send("prompt")
    assert receiver.stream().data(2) == ["prompt", "late"]
    assert time.monotonic() - began >= 0.69


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"delay": -1}, "delay"),
        ({"delay": 400 * 24 * 3600 * 1000}, "delay"),
        ({"routingKey": "k"}, "routingKey"),
        ({"inReplyTo": "nowhere"}, "inReplyTo"),
        ({"inReplyTo": "/q", "queue": "q"}, "body"),
        ({"headers": {"priority": "high"}}, "headers"),
        ({"headers": {"persistent": "yes"}}, "headers"),
        ({"headers": {"x-delay": 5}}, "headers"),
        ({"headers": {"mqproxy-id": "mine"}}, "headers"),
        ({"headers": {"n": 2**64}}, "headers.n"),
        ({"headers": {"big": "x" * 70_000}}, "headers"),
    ],
)
def test_an_invalid_send_is_named_and_spoils_its_batch(project, fields, field):
    sender, bad = project.sender(), {"data": "bad", **fields}
    refused(sender.call("POST", "/send", json=bad), 400, "invalid", field)
    batch = {"messages": [{"data": "good"}, bad]}
    problem = refused(sender.call("POST", "/send/batch", json=batch), 400, "invalid")
    assert problem["errors"][0]["field"].startswith("messages[1]")
    sender.send("end")
    assert project.receiver().stream().data_until("end") == []


def test_other_refusals_of_a_send(project):
    sender = project.sender(strategy="fanout", exchange="news")

    def send(**fields):
        return sender.call("POST", "/send", json=fields)

    refused(send(), 400, "invalid", "data")
    refused(sender.call("POST", "/send", content=b'{"data":[1e999]}'), 400, "invalid", "data")
    refused(send(data="x", strategy="topic", exchange="news"), 409, "exchange_type")
    refused(send(data="x", headers={"user-id": "another"}), 403, "forbidden")
    refused(send(data="x", strategy="direct", queue="mqproxy.sub.x"), 403, "forbidden")
    refused(send(data="x", inReplyTo="amq.native/other-tenants.queue"), 400, "invalid")
    refused(sender.call("POST", "/send/raw", content=bytes(17 << 20)), 413, "too_large")
    many = {"messages": [{"data": 1}] * 10_001}
    refused(sender.call("POST", "/send/batch", json=many), 400, "invalid", "messages")


def test_a_batch_that_overfills_a_queue_names_what_was_refused(embedded_proxy, make_project):
    small = {"q": {"max_length": 2, "overflow": "reject-publish"}}
    project = make_project(embedded_proxy, queues=small)
    batch = {"messages": [{"data": n} for n in range(5)]}
    response = project.sender().call("POST", "/send/batch", json=batch)
    refused(response, 429, "queue_full", "messages[2:5]")
    assert project.receiver().stream().data(2) == [0, 1]


def test_requests_side_by_side_each_get_their_own_reply(project):
    sender, stream = project.sender(), project.receiver().stream()
    with ThreadPoolExecutor(5) as threads:
        asked = [
            threads.submit(sender.call, "POST", "/send/request", json={"data": n}) for n in range(5)
        ]
        for question in reversed([stream.message() for _ in asked]):
            sender.send(question["data"] ** 2, inReplyTo=question["replyTo"])
        assert [succeeded(each.result())["data"] for each in asked] == [0, 1, 4, 9, 16]


def test_an_unanswered_or_abandoned_request_leaves_nothing_behind(project):
    sender = project.sender()
    response = sender.call("POST", "/send/request", json={"data": "?", "timeout": 50})
    refused(response, 504, "no_reply")
    with pytest.raises(httpx.ReadTimeout):
        sender.call("POST", "/send/request", json={"data": "?", "timeout": 600_000}, timeout=0.3)
    wait_until(lambda: not succeeded(project.admin.get(f"{project.path}/connections")))


def test_while_the_backend_is_away_calls_say_so_and_the_stream_waits(
    start, private_broker, make_project
):
    hub = private_broker("zeromq")
    project = make_project(start({"limits": {"send_seconds": 1}}, url=hub.url))
    sender, receiver = project.sender(), project.receiver()
    stream, idle = receiver.stream(), project.receiver(queue="idle")
    hub.kill()
    refused(sender.call("POST", "/send", json={"data": "?", "queue": "x"}), 503, "unavailable")
    refused(receiver.call("PUT", "/queue", json={"queue": "other"}), 503, "unavailable")
    refused(project.register("receivers"), 503, "unavailable")
    opened_meanwhile = idle.stream()
    hub.start()
    wait_until(lambda: sender.call("POST", "/send", json={"data": "?", "queue": "x"}).is_success)
    sender.send("back")
    sender.send("here too", queue="idle")
    assert (stream.data(1), opened_meanwhile.data(1)) == (["back"], ["here too"])


@pytest.mark.parametrize(("count", "length"), [(200_000, 10), (1, 8_000_000)])
def test_unknown_keys_are_refused_quickly_and_briefly(project, count, length):
    body = {"data": "x"} | {f"{number:0{length}}": 1 for number in range(count)}
    sender = project.sender()
    response = sender.call("POST", "/send", json=body)
    refused(response, 400, "invalid")
    assert len(response.content) < 1000 and response.elapsed.total_seconds() < 3
