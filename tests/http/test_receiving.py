"""Streams, resuming them, and kept messages."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.http import refused, succeeded
from tests.support.proxy import wait_until

HOUR = 3600_000


def test_a_stream_dropped_again_and_again_loses_and_repeats_nothing(project):
    sender, receiver = project.sender(), project.receiver()
    stream, got = receiver.stream(), []
    with ThreadPoolExecutor(1) as thread:
        for start in range(0, 6000, 50):
            thread.submit(sender.send_all, range(start, start + 50))
        while len(got) < 6000:
            got += stream.data(min(333, 6000 - len(got)))
            if len(got) % 2:  # or else it is left half open
                stream.close()
            stream = receiver.stream(stream.last_id)
    sender.send("end")
    assert got + stream.data_until("end") == list(range(6000))


def test_without_an_id_a_stream_starts_after_what_was_sent_and_replaces_the_old_one(project):
    sender, receiver = project.sender(), project.receiver()
    old = receiver.stream()
    sender.send("first")
    assert old.data(1) == ["first"]
    new = receiver.stream()
    assert old.problem() == "replaced"
    sender.send("second")
    assert new.data(1) == ["second"]
    for id in ("3", "x", "-1"):
        response = receiver.call("GET", "/receive", {"Last-Event-ID": id})
        refused(response, 400, "invalid", "lastEventId")
    sender.send("third")
    assert succeeded(receiver.call("HEAD", "/receive")) is None
    assert new.data(1) == ["third"]


def test_a_receiver_that_does_not_read_leaves_its_messages_in_the_queue(start, make_project):
    proxy = start()
    project = make_project(proxy)
    sender, receiver = project.sender(), project.receiver()
    stalled, bodies = receiver.stream(), [f"{n:04}" * 25_000 for n in range(800)]
    for start in range(0, 800, 20):
        sender.send_all(bodies[start : start + 20])
    [queue] = succeeded(project.admin.get(f"{project.path}/queues"))
    assert queue["depth"] > 200, queue
    assert receiver.stream(stalled.last_id).data(800) == bodies


def test_resuming_from_beyond_the_log_says_how_much_is_missing(start, make_project):
    project = make_project(start({"http": {"resume_bytes": 1000, "kept_messages": 3}}))
    sender, receiver = project.sender(), project.receiver(persistenceTime=HOUR)
    stream = receiver.stream()
    for n in range(30):
        sender.send(n)
        stream.message()
    stream = receiver.stream("0")
    gap = stream.event()
    assert gap.kind == "gap" and 10 < (missed := gap.data["missed"]) < 25
    assert stream.data(30 - missed) == list(range(missed, 30))
    assert [each["data"] for each in receiver.get("/messages")["messages"]] == [27, 28, 29]


def test_logins_the_log_and_kept_messages_outlive_a_crash(start, make_project):
    proxy = start()
    project = make_project(proxy)
    sender, receiver = project.sender(), project.receiver(persistenceTime=HOUR)
    stream, ids = receiver.stream(), sender.send_all(["a", "b", "c"])
    stream.message()
    after_a = stream.last_id
    stream.data(2)
    proxy.restart()
    stream = receiver.stream(after_a)
    assert stream.data(2) == ["b", "c"]
    assert receiver.get(f"/message/{ids[0]}")["data"] == "a"
    sender.send("end")
    stream.data_until("end")  # a crash may repeat what had not been acknowledged
    assert proxy.terminate() == 0
    assert stream.problem() == "unavailable"


def test_an_open_stream_follows_each_change_but_not_a_refused_one(project):
    sender, receiver = project.sender(), project.receiver()
    stream = receiver.stream()
    receiver.change("queue", queue="second")
    sender.send("left behind")
    sender.send("moved", queue="second")
    assert stream.data(1) == ["moved"]

    receiver.change("strategy", strategy="topic", routingKey="a.*")
    sender.send("a", strategy="topic", routingKey="a.1")
    receiver.change("strategy", strategy="topic", routingKey="b.*")
    wrong_type = {"strategy": "fanout", "exchange": "amq.topic"}
    refused(receiver.call("PUT", "/strategy", json=wrong_type), 409, "exchange_type")
    refused(receiver.call("PUT", "/broker", json={"broker": "x"}), 403, "broker_not_allowed")
    refused(receiver.call("PUT", "/queue", json={"queue": "mqproxy.x"}), 403, "forbidden")
    sender.send("unbound", strategy="topic", routingKey="a.1")
    sender.send("b", strategy="topic", routingKey="b.1")
    assert stream.data(2) == ["a", "b"]
    receiver.change("queue", queue="q")
    assert stream.data(1) == ["left behind"]


def test_changing_queues_under_load_loses_and_repeats_nothing(project):
    sender, receiver = project.sender(), project.receiver()
    sender.send_all(range(9000))
    stream = receiver.stream()
    for _ in range(5):
        receiver.change("queue", queue="empty")
        receiver.change("queue", queue="q")
    sender.send("end")
    assert stream.data_until("end") == list(range(9000))


def test_a_binding_stays_while_another_receiver_needs_it(project):
    leaving, staying = (project.receiver(strategy="fanout") for _ in range(2))
    sender, stream = project.sender(strategy="fanout"), leaving.stream()
    succeeded(leaving.call("DELETE"))
    assert stream.problem() == "token_revoked"
    sender.send("still bound")
    succeeded(staying.call("DELETE"))
    sender.send("unbound")
    sender.send("end", strategy="direct")
    assert project.receiver().stream().data_until("end") == ["still bound"]


def test_a_stream_ends_with_its_login_or_its_queue(project):
    receiver = project.receiver(strategy="fanout")
    stream = receiver.stream()
    receiver.close()
    assert stream.problem() == "token_revoked"

    receiver.tokens = succeeded(receiver.connect())
    stream, sender = receiver.stream(), project.sender(strategy="fanout")
    sender.send("subscribed")
    stream.message()
    succeeded(project.admin.delete(f"{project.path}/queues/q", params={"force": True}))
    assert stream.problem() == "not_found"
    stream = receiver.stream()
    wait_until(lambda: succeeded(project.admin.get(f"{project.path}/subscriptions")))
    sender.send("made again")
    assert stream.data(1) == ["made again"]


def test_a_stream_stays_open_through_its_projects_switch(start, make_project):
    proxy = start({"backends": {"main": {"url": "embedded:"}, "next": {"url": "embedded:"}}})
    project = make_project(proxy, brokers=["main", "next"])
    sender, stream = project.sender(), project.receiver().stream()
    succeeded(project.admin.post(f"{project.path}/switch", json={"backend": "next"}))
    sent = []
    while succeeded(project.admin.get(project.path))["backend"] != "next":
        sent.append(len(sent))
        sender.send(sent[-1])
    sender.send("end")
    assert stream.data_until("end") == sent


def test_kept_messages_are_listed_read_again_and_deleted(project):
    sender, receiver = project.sender(), project.receiver()
    stream = receiver.stream()
    not_kept = sender.send("not kept")
    stream.message()
    receiver.change("persistence", persistenceTime=HOUR)
    sender.send_all(range(5))
    events = [stream.message() for _ in range(5)]

    first = receiver.get("/messages", limit=3)
    rest = receiver.get("/messages", after=first["after"])
    assert (first["messages"], rest["messages"]) == (events[:3], events[3:])
    assert receiver.get("/messages", after=rest["after"]) == {**rest, "messages": []}
    path = f"/message/{events[2]['id']}"
    assert receiver.get(path) == events[2]
    other = project.receiver(queue="other")
    for method in ("GET", "DELETE"):
        refused(other.call(method, path), 404, "not_found")
        refused(receiver.call(method, f"/message/{not_kept}"), 404, "not_found")
    refused(receiver.call("GET", "/messages", params={"limit": 0}), 400, "invalid", "limit")

    succeeded(receiver.call("DELETE", path))
    refused(receiver.call("GET", path), 404, "not_found")
    assert receiver.stream("0").data(5) == ["not kept", 0, 1, 3, 4]
    receiver.change("persistence", persistenceTime=0)
    assert receiver.get("/messages")["messages"] == []


def test_what_has_expired_or_been_deleted_leaves_the_disk(start, make_project):
    proxy = start({"http": {"resume_seconds": 1}})
    project = make_project(proxy)
    sender = project.sender()
    times = {"expired": 500, "deleted": HOUR, "removed": HOUR, "staying": HOUR}
    for name, time in times.items():
        receiver = project.receiver(queue=name, persistenceTime=time)
        id, stream = sender.send(f"secret-{name}", queue=name), receiver.stream()
        stream.message()
        receiver.stream()
        if name in ("deleted", "removed"):
            succeeded(receiver.call("DELETE", f"/message/{id}" if name == "deleted" else ""))
    sender.send("later", queue="staying")
    wait_until(lambda: receiver.stream("0").event().kind == "gap")
    assert proxy.terminate() == 0
    stored = b"".join(file.read_bytes() for file in (proxy.folder / "data").glob("control.db*"))
    assert [name for name in times if f"secret-{name}".encode() in stored] == ["staying"]


def test_a_stream_that_uses_up_the_quota_can_still_be_replaced(embedded_proxy, make_project):
    project = make_project(embedded_proxy, quotas={"connections": 1})
    sender, receiver = project.sender(), project.receiver()
    sender.send("waiting")
    receiver.stream()
    refused(sender.call("POST", "/send", json={"data": "x"}), 429, "over_limit")
    assert receiver.stream("0").data(1) == ["waiting"]


def test_a_pin_stops_working_while_its_broker_is_withdrawn(start, make_project):
    proxy = start({"backends": {"main": {"url": "embedded:"}, "other": {"url": "embedded:"}}})
    project = make_project(proxy, brokers=["main", "other"])
    sender, receiver = project.sender(broker="other"), project.receiver(broker="other")
    sender.send("kept meanwhile")
    refused(project.admin.delete(project.path), 409, "not_empty")
    succeeded(project.admin.patch(project.path, json={"brokers": ["main"]}))
    refused(sender.call("POST", "/send", json={"data": "x"}), 403, "broker_not_allowed")
    refused(receiver.call("GET", "/receive"), 403, "broker_not_allowed")
    refused(project.admin.delete(project.path), 409, "conflict")
    succeeded(project.admin.patch(project.path, json={"brokers": ["main", "other"]}))
    assert receiver.stream().data(1) == ["kept meanwhile"]


@pytest.mark.parametrize("kept_ms", [0, HOUR])
def test_the_oldest_of_what_receivers_had_makes_way_for_the_disk_quota(
    embedded_proxy, make_project, kept_ms
):
    project = make_project(embedded_proxy, quotas={"disk_bytes": 1_050_000})
    sender, ids = project.sender(), {}
    receivers = [project.receiver(queue=name, persistenceTime=kept_ms) for name in "ab"]
    for name, receiver in zip("ab", receivers, strict=True):
        stream = receiver.stream()
        for _ in range(12):
            sender.send("x" * 100_000, queue=name)
            ids.setdefault(name, []).append(stream.message()["id"])
        receiver.stream()
    kept = [[each["id"] for each in one.get("/messages")["messages"]] for one in receivers]
    assert kept == [[], ids["b"][-5:] if kept_ms else []]
    missed = [one.stream("0").event().data.get("missed") for one in receivers]
    assert missed == [12, 7 if kept_ms else 2]


def test_a_project_has_a_limit_on_users_and_on_profiles(start, make_project):
    proxy = start({"limits": {"users": 2, "profiles": 2}})
    project = make_project(proxy)
    sender, _ = project.sender(), project.receiver()
    problem = refused(project.register("receivers", queue="new"), 429, "over_limit")
    assert "2 profiles" in problem["detail"]
    assert [each["name"] for each in project.admin.get(f"{project.path}/queues").json()] == ["q"]
    succeeded(sender.call("DELETE"))
    project.receiver()

    def put(name):
        return project.admin.put(f"{project.path}/users/{name}", json={"password": "x"})

    succeeded(put("second"))
    assert "2 users" in refused(put("third"), 429, "over_limit")["detail"]
    succeeded(put("second"))
