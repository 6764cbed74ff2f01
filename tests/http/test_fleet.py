from tests.support.http import bearer, refused, succeeded


def test_any_proxy_takes_any_request(start, control_store, brokers, make_project):
    backends = {"main": {"url": brokers.get("rabbitmq").url}}
    backends["other"] = {"url": brokers.get("zeromq").url}
    one = start({"control_store": control_store, "backends": backends})
    two = start({key: one.config[key] for key in ("control_store", "backends", "tenants")})
    project = make_project(one, brokers=["main", "other"])
    first, second = project.http, project.client(two.url("http"))
    sender, receiver = project.sender(), project.receiver(persistenceTime=3600_000)
    stream = receiver.stream()

    sender.http = receiver.http = project.http = second
    refused(project.register("senders", username=sender.profile["username"]), 409, "duplicate")
    ids = sender.send_all(range(100))
    assert stream.data(40) == list(range(40))
    old, stream = stream, receiver.stream(stream.last_id)
    assert stream.data(60) == list(range(40, 100))
    while (event := old.event()).kind == "message":
        pass
    assert event.data["code"] == "replaced"

    sender.http = receiver.http = first
    assert receiver.get(f"/message/{ids[7]}")["data"] == 7
    succeeded(receiver.call("DELETE", f"/message/{ids[7]}"))
    assert len(receiver.get("/messages")["messages"]) == 99
    receiver.change("broker", broker="other")
    sender.change("broker", broker="other")
    sender.send("pinned")
    assert stream.data(1) == ["pinned"]

    resume_from = stream.last_id
    sender.send("unread")
    stream.message()
    two.kill()
    stream = receiver.stream(resume_from)
    assert stream.data(1) == ["unread"]
    two.start()
    succeeded(second.post("/api/receivers/close", headers=bearer(receiver.tokens["accessToken"])))
    while (event := stream.event()).kind == "message":
        assert event.data["data"] in ("pinned", "unread")
    assert event.data["code"] == "token_revoked"
    refused(receiver.call("GET"), 401, "token_revoked")
    succeeded(project.admin.delete(project.path, params={"force": True}))
