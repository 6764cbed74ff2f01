"""What holds for every route."""

import re
import socket

import pytest
from openapi_spec_validator import validate

from proxy.admin import BODY_BYTES
from tests.support.admin import Admin


def operations(admin):
    return [
        (method.upper(), template, operation["security"])
        for template, by_method in admin.description["paths"].items()
        for method, operation in by_method.items()
    ]


def fill(template, id):
    return re.sub(r"{\w+}", "x", template.replace("{id}", id))


def test_the_description_is_valid_openapi(admin):
    validate(admin.description)


def test_only_the_probes_and_the_console_answer_without_a_token(admin):
    stranger = Admin(admin.proxy, "wrong")
    for method, template, security in operations(admin):
        if template.startswith(("/api/", "/metrics")):
            assert security, template
            assert stranger.refusal(method, fill(template, "main")) == (401, "unauthorized")
    del stranger.http.headers["Authorization"]
    assert stranger.request("GET", "/api/status").headers["www-authenticate"] == "Bearer"
    assert stranger("GET", "/healthz") == stranger("GET", "/readyz") == {"ok": True}


def test_a_projects_token_opens_nothing_else(admin, project):
    for method, template, security in operations(admin):
        if security:
            assert project.own.refusal(method, fill(template, "main")) == (403, "forbidden")


def test_every_route_knows_an_unknown_project(admin):
    body = {"POST": {"/switch": {"backend": "spare"}, "/plan": {"backend": "spare"}}}
    body["POST"]["/messages"] = {"destination": "/queue/q"}
    for method, template, _ in operations(admin):
        if template.startswith("/api/projects/"):
            given = body.get(method, {}).get(template[template.rindex("/") :], {})
            assert admin.refusal(method, fill(template, "nobody"), **given) == (404, "not_found")


@pytest.mark.parametrize(
    ("content", "field", "words"),
    [
        (b"{", "body", "Invalid JSON"),
        (b"\xff", "body", "Invalid JSON"),
        (b"[" * 100_000, "body", "recursion"),
        (b"[]", "body", "expected a table"),
        (b'{"brokers": ["main"]}', "name", "required"),
        (b'{"name": "../x", "brokers": ["main"]}', "name", "pattern"),
        (b'{"name": "x", "brokers": []}', "brokers", "at least 1"),
        (b'{"name": "x", "brokers": ["gone"]}', "brokers", "no backend 'gone'"),
        (
            b'{"name": "x", "brokers": ["main"], "quotas": {"conections": 1}}',
            "quotas.conections",
            "mean connections",
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_body_is_refused_with_the_field_named(admin, content, field, words):
    response = admin.http.post("/api/projects", content=content)
    assert (response.status_code, response.json()["code"]) == (400, "invalid")
    [fault] = response.json()["errors"]
    assert fault["field"] == field and words in fault["detail"]


def test_a_wrong_path_or_method_is_a_problem_too(admin):
    assert admin.http.get("/api/nothing").json()["code"] == "no_such_route"
    response = admin.http.put("/api/status")
    assert (response.json()["code"], "GET" in response.headers["allow"]) == (
        "method_not_allowed",
        True,
    )


def test_an_oversized_body_is_refused_before_it_is_sent(admin):
    with socket.create_connection(("127.0.0.1", admin.proxy.ports["admin"]), 10) as peer:
        peer.sendall(
            b"POST /api/projects HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % (BODY_BYTES + 1)
        )
        assert peer.recv(4096).startswith(b"HTTP/1.1 413")


def test_an_oversized_chunked_body_is_refused(admin):
    response = admin.http.post("/api/projects", content=iter([bytes(BODY_BYTES), b"x"]))
    assert (response.status_code, response.json()["code"]) == (413, "too_large")
