"""Registering, logging in, and who may call what."""

import re
import ssl
from concurrent.futures import ThreadPoolExecutor

import jwt
import pytest
import trustme
from jsonschema import Draft202012Validator
from openapi_spec_validator import validate

from tests.support.http import PASSWORD, bearer, refused, succeeded
from tests.support.proxy import wait_until

roles = pytest.mark.parametrize("role", ["senders", "receivers"])


def member(project, role, **fields):
    return (project.sender if role == "senders" else project.receiver)(**fields)


@roles
def test_a_profile_is_registered_read_changed_and_removed(project, role):
    own = member(project, role, username="ünï", strategy="topic", routingKey="a.b")
    expected = {
        "id": own.tokens["id"],
        "project": project.name,
        "username": "ünï",
        "strategy": "topic",
        "queue": "q",
        "exchange": None,
        "routingKey": "a.b",
        "headers": {},
        "broker": None,
        "persistenceTime": 0,
    }
    assert own.profile == own.get() == expected
    own.change("queue", queue="other")
    own.change("strategy", strategy="headers", exchange="e", headers={"a": 1})
    own.change("persistence", persistenceTime=5)
    expected |= {"queue": "other", "strategy": "headers", "exchange": "e", "routingKey": None}
    expected |= {"headers": {"a": 1}, "persistenceTime": 5}
    as_project = {"headers": bearer(project.token)}
    assert succeeded(project.http.get(own.path, **as_project)) == expected
    assert succeeded(project.http.get(f"/api/{role}", **as_project)) == [expected]

    refused(project.register(role, username="ünï"), 409, "duplicate")
    succeeded(own.call("DELETE"))
    refused(project.http.get(own.path, **as_project), 404, "not_found")
    refused(own.call("GET"), 401, "token_revoked")
    refused(own.connect(), 401, "unauthorized")
    succeeded(project.register(role, username="ünï"))


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"queue": None}, "queue"),
        ({"queue": ""}, "queue"),
        ({"username": "a:b"}, "username"),
        ({"password": ""}, "password"),
        ({"strategy": "random"}, "strategy"),
        ({"persistenceTime": -1}, "persistenceTime"),
        ({"routingkey": "k"}, "routingkey"),
        ({"routingKey": "k"}, "routingKey"),
        ({"headers": {"a": "b"}}, "headers"),
        ({"strategy": "headers", "headers": {"a": [1]}}, "headers.a"),
    ],
)
def test_an_invalid_field_is_named(project, fields, field):
    refused(project.register("receivers", **fields), 400, "invalid", field)


def test_other_refusals_of_a_registration(project):
    refused(project.register("senders", broker="elsewhere"), 403, "broker_not_allowed", "broker")
    refused(project.register("senders", exchange="amq.topic"), 409, "exchange_type")
    refused(project.register("receivers", queue="mqproxy.own"), 403, "forbidden")
    malformed = project.http.post("/api/senders", content=b"{", headers=bearer(project.token))
    refused(malformed, 400, "invalid", "body")
    refused(project.http.get("/api/nothing"), 404, "no_such_route")
    refused(project.http.patch("/api/senders"), 405, "method_not_allowed")


@roles
def test_a_login_is_refreshed_and_closed_without_touching_another(project, role):
    own = member(project, role)
    first, other = own.tokens, succeeded(own.connect())

    def refresh(token):
        return project.http.post(f"/api/{role}/refresh", json={"refreshToken": token})

    refused(refresh(first["accessToken"]), 401, "unauthorized")
    refused(own.call("GET", headers=bearer(first["refreshToken"])), 401, "unauthorized")
    own.tokens = succeeded(refresh(first["refreshToken"]))
    own.get()
    own.close()
    for tokens in (first, own.tokens):
        refused(own.call("GET", headers=bearer(tokens["accessToken"])), 401, "token_revoked")
        refused(refresh(tokens["refreshToken"]), 401, "token_revoked")
    succeeded(own.call("GET", headers=bearer(other["accessToken"])))
    succeeded(project.http.post(f"/api/{role}/close", headers=bearer(other["refreshToken"])))
    refused(own.call("GET", headers=bearer(other["accessToken"])), 401, "token_revoked")


def test_bad_credentials_all_get_the_same_answer(project):
    name = project.sender().profile["username"]

    def connect(project_name, role="senders", **options):
        response = project.http.post(
            f"/api/{role}/connect", json={"project": project_name}, **options
        )
        return refused(response, 401, "unauthorized")["detail"]

    wrong = connect(project.name, auth=(name, "wrong"))
    assert connect(project.name, auth=("nobody", PASSWORD)) == wrong
    assert connect("nowhere", auth=(name, PASSWORD)) == wrong
    assert connect(project.name, "receivers", auth=(name, PASSWORD)) == wrong
    for header in ({}, {"Authorization": "Basic ///"}, {"Authorization": "Basic /w=="}):
        assert "Basic" in connect(project.name, headers=header)


def test_every_guarded_route_refuses_a_token_that_is_not_its_own(
    project, embedded_proxy, make_project
):
    foreign = make_project(embedded_proxy)
    description = succeeded(project.http.get("/api/openapi.json"))
    for role, other_role in [("senders", "receivers"), ("receivers", "senders")]:
        own = member(project, role)
        claims = jwt.decode(own.tokens["accessToken"], options={"verify_signature": False})
        wrong = ["mqp_wrong", jwt.encode(claims, "k" * 32), jwt.encode(claims, None, "none")]
        others = [member(project, role), member(project, other_role), member(foreign, role)]
        calls = [
            (method, re.sub(r"{\w+}", own.profile["id"], path))
            for path, methods in description["paths"].items()
            for method in methods
            if path.startswith(f"/api/{role}/{{id}}") or path == f"/api/{role}"
        ]
        assert len(calls) == 12
        for call in calls:
            refused(project.http.request(*call), 401, "unauthorized")
            for token in wrong:
                refused(project.http.request(*call, headers=bearer(token)), 401, "unauthorized")
            for other in others:
                headers = bearer(other.tokens["accessToken"])
                refused(project.http.request(*call, headers=headers), 403, "forbidden")
        for method in ("GET", "DELETE"):
            refused(own.call(method, headers=bearer(foreign.token)), 404, "not_found")
        action = ("POST", "/send") if role == "senders" else ("GET", "/receive")
        refused(own.call(*action, headers=bearer(project.token)), 403, "forbidden")


def test_an_access_token_expires_but_its_open_stream_goes_on(start, make_project):
    project = make_project(start({"http": {"access_token_seconds": 2}}))
    receiver = project.receiver()
    stream = receiver.stream()
    wait_until(lambda: receiver.call("GET").is_error)
    refused(receiver.call("GET"), 401, "token_expired")
    renewal = {"refreshToken": receiver.tokens["refreshToken"]}
    receiver.tokens = succeeded(project.http.post("/api/receivers/refresh", json=renewal))
    receiver.get()
    project.sender().send("late")
    assert stream.data(1) == ["late"]


def test_a_project_made_again_under_its_name_inherits_nothing(
    project, embedded_proxy, make_project
):
    receiver = project.receiver(username="old")
    stream = receiver.stream()
    succeeded(project.admin.delete(project.path))
    stream.problem()
    again = make_project(embedded_proxy, name=project.name)
    refused(receiver.call("GET"), 401, "token_revoked")
    refused(receiver.connect(), 401, "unauthorized")
    succeeded(again.register("receivers", username="old"))


def test_https(start_proxy, make_project, tmp_path):
    authority, pem = trustme.CA(), tmp_path / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    secure = {"protocol": "http", "name": "https", "tls": {"cert_file": str(pem)}}
    proxy = start_proxy(listeners=["http", "admin", secure])
    project = make_project(proxy)
    trust = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
    project.http = project.client(f"https://127.0.0.1:{proxy.ports['https']}", verify=trust)
    stream, bodies = project.receiver().stream(), [f"{n}" * 300_000 for n in range(30)]
    project.sender().send_all(bodies)
    assert stream.data(30) == bodies


def test_the_description_is_valid_and_every_route_answers_as_it_says(project):
    description = succeeded(project.http.get("/api/openapi.json"))
    validate(description)
    unseen = {(m.upper(), path) for path, methods in description["paths"].items() for m in methods}

    def conforms(value, schema):
        Draft202012Validator({"components": description["components"], **schema}).validate(value)

    def check(response):
        request = response.request
        path = re.sub(r"/[0-9a-f]{24}", "/{id}", request.url.path)
        path = re.sub(r"/message/.+", "/message/{messageId}", path)
        answers = description["paths"][path][request.method.lower()]["responses"]
        answer = answers[str(response.status_code) if response.is_success else "default"]
        if response.is_success:
            unseen.discard((request.method, path))
        if response.status_code != 204:
            media = response.headers["content-type"]
            schema = answer["content"][media]["schema"]
            if media.endswith("json"):
                response.read()
                conforms(response.json(), schema)

    project.http.event_hooks["response"] = [check]
    project.http.get("/api/openapi.json")
    sender, receiver = project.sender(), project.receiver(persistenceTime=60_000)
    stream = receiver.stream()
    id = sender.send({"a": 1}, replyQueue="answers")
    conforms(stream.message(), {"$ref": "#/components/schemas/Event"})
    sender.send_all(["one"])
    sender.call("POST", "/send/raw", content=b"\xff")
    stream.data(2)
    with ThreadPoolExecutor() as threads:
        threads.submit(sender.call, "POST", "/send/request", json={"data": "?"})
        sender.send("!", inReplyTo=stream.message()["replyTo"])
    receiver.get("/messages")
    receiver.get(f"/message/{id}")
    receiver.call("DELETE", f"/message/{id}")
    refused(receiver.call("GET", f"/message/{id}"), 404, "not_found")
    for own in (sender, receiver):
        own.get()
        own.change("queue", queue="q2")
        own.change("strategy", strategy="fanout")
        own.change("broker", broker=None)
        own.change("persistence", persistenceTime=0)
        renewal = {"refreshToken": own.tokens["refreshToken"]}
        project.http.post(f"/api/{own.role}/refresh", json=renewal)
        project.http.get(f"/api/{own.role}", headers=bearer(project.token))
        own.close()
        own.call("DELETE", headers=bearer(project.token))
    assert unseen == set()


def test_a_stranger_cannot_have_a_large_body_parsed(project):
    for path in ("/api/senders/connect", "/api/receivers/refresh"):
        refused(project.http.post(path, json={"project": "x" * 70_000}), 413, "too_large")
