"""Connections, queues, probes and metrics."""

from concurrent.futures import ThreadPoolExecutor

from prometheus_client.parser import text_string_to_metric_families

from tests.support.admin import Admin
from tests.support.proxy import wait_until


def metrics(admin, **labels):
    families = text_string_to_metric_families(admin.request("GET", "/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    return {s.name: s.value for s in samples if labels.items() <= s.labels.items()}


def test_queues_connections_and_subscriptions_are_listed(admin, project):
    client = project.stomp()
    client.send_all("/queue/q", "abcde")
    client.subscribe("/queue/q", ack="client-individual", prefetch_count=2)
    client.messages(2)
    [queue] = project.own("GET", f"{project.path}/queues")
    assert (queue["depth"], queue["unacknowledged"], queue["consumers"]) == (3, 2, 1)
    assert queue["rate_in"] > 0
    [connection] = project.own("GET", f"{project.path}/connections")
    assert (connection["user"], connection["protocol"]) == ("guest", "stomp")
    assert project.own("GET", f"{project.path}/subscriptions") == [
        {
            "connection": connection["id"],
            "destination": "/queue/q",
            "prefetch": 2,
            "unacknowledged": 2,
        }
    ]
    [status] = [
        each for each in admin("GET", "/api/status")["projects"] if each["id"] == project.id
    ]
    assert (status["connections"], status["totals"]["published"]) == (1, 5)

    path = f"connections/{connection['id']}"
    assert admin.refusal("DELETE", f"/api/projects/main/{path}") == (404, "not_found")
    project.own("DELETE", f"{project.path}/{path}")
    assert "operator" in client.error().reason
    wait_until(lambda: admin("GET", f"{project.path}/queues")[0]["depth"] == 5)


def test_peeking_leaves_messages_and_purging_removes_them(admin, project):
    client, path = project.stomp(), f"{project.path}/queues/a%2Fmessages"
    admin("POST", f"{project.path}/messages", destination="/queue/a/messages", body="héllo")
    admin("POST", f"{project.path}/messages", destination="/queue/a/messages", headers={"k": "v"})
    first, second = admin("GET", f"{path}/messages?body_bytes=3")
    assert (first["body"], first["size"], second["headers"]) == ("hé", 6, {"k": "v"})
    assert admin("DELETE", f"{path}/messages") == {"count": 2}
    assert admin("GET", f"{path}/messages") == []
    admin("DELETE", path)
    assert admin.refusal("GET", f"{path}/messages") == (404, "not_found")

    client.send("/queue/binary", b"\xff\0")
    [peeked] = admin("GET", f"{project.path}/queues/binary/messages")
    assert (peeked["encoding"], peeked["body"]) == ("base64", "/wA=")
    client.subscribe("/queue/binary")
    assert client.message()["redelivered"] == "false"


def test_a_test_message_says_when_nobody_got_it(admin, project):
    path = f"{project.path}/messages"
    assert not admin("POST", path, destination="/exchange/amq.direct/nobody")["routed"]
    assert admin.refusal("POST", path, destination="/exchange/missing/key") == (404, "not_found")
    assert admin.refusal("POST", path, destination="orders") == (400, "invalid")


def test_dead_letters_are_replayed_to_their_queue(admin, make_project):
    project = make_project(dead_letter_queue="dead")
    client = project.stomp()
    client.subscribe("/queue/jobs", ack="client-individual")
    client.send("/queue/jobs", "job")
    client.nack(client.message(), requeue=False)
    wait_until(lambda: admin("GET", f"{project.path}/queues/dead/messages"))
    assert admin("POST", f"{project.path}/queues/dead/replay") == {"count": 1}
    assert client.message().text == "job"


def test_a_trace_shows_frames_without_bodies_or_secrets(admin, project):
    client = project.stomp()
    [connection] = admin("GET", f"{project.path}/connections")
    with ThreadPoolExecutor() as pool:
        path = f"{project.path}/connections/{connection['id']}/trace?count=3&seconds=30"
        traced = pool.submit(admin, "GET", path)
        wait_until(lambda: client.send("/queue/q", "private", api_key="hunter2") or traced.done())
    frames = traced.result()
    sent = next(frame for frame in frames if frame["command"] == "SEND")
    assert (sent["headers"]["destination"], sent["body_bytes"]) == ("/queue/q", 7)
    assert len(frames) == 3 and "hunter2" not in str(frames) and "private" not in str(frames)


def test_metrics_count_by_tenant_and_keep_names_as_text(admin, project):
    name = 'q"} 1'
    project.stomp().send_all(f"/queue/{name}", "abc")
    found = metrics(admin, tenant=project.id)
    assert (found["mqproxy_messages_published_total"], found["mqproxy_connections"]) == (3, 1)
    assert metrics(admin, tenant=project.id, queue=name) == {"mqproxy_queue_depth": 3}


def test_readiness_follows_the_backend_and_liveness_does_not(start_proxy, private_broker):
    hub = private_broker("zeromq", arguments=["--timeout", "1"])
    admin = Admin(start_proxy(url=hub.url, listeners=["admin"]))
    wait_until(lambda: admin.request("GET", "/readyz").is_success)
    hub.kill()
    wait_until(lambda: admin.request("GET", "/readyz").status_code == 503)
    assert admin("GET", "/healthz") == {"ok": True}
    assert metrics(admin, backend="main") == {"mqproxy_backend_up": 0}
    assert admin("GET", "/api/status")["projects"][0]["backends"]["main"]
    assert admin.refusal("GET", "/api/projects/main/queues/q/messages") == (503, "unavailable")
    hub.start()
    wait_until(lambda: admin.request("GET", "/readyz").is_success)
