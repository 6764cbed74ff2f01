"""Tenants, users and backends made through the API."""

import pika
import pytest

from tests.support.admin import Admin
from tests.support.stomp import Refused, unique

NOWHERE = "amqp://app:hunter2@127.0.0.1:1/%2F"


def test_a_new_project_serves_at_once_and_keeps_to_itself(make_project):
    first, second = make_project(), make_project()
    first.stomp().send("/queue/q", "first")
    client = second.stomp()
    client.send("/queue/q", "second")
    client.subscribe("/queue/q")
    assert client.message().text == "second"
    view = first.own("GET", first.path)
    assert (view["prefix"], view["backend"], view["users"]) == (f"{first.id}.", "main", ["guest"])


def test_a_project_without_users_lets_nobody_in(admin, project):
    admin("DELETE", f"{project.path}/users/guest")
    with pytest.raises(Refused, match="login refused"):
        project.stomp()


def test_names_and_aliases_are_unique(admin, project, make_project):
    for name in (project.id, "main"):
        assert admin.refusal("POST", "/api/projects", name=name, brokers=["main"])[1] == "duplicate"
    assert admin.refusal("PATCH", project.path, aliases=["main"]) == (409, "conflict")
    assert project.id in [each["id"] for each in admin("GET", "/api/projects")]


@pytest.mark.parametrize(
    "change",
    [
        {"prefix": ""},
        {"aliases": ["/"]},
        {"quotas": {}},
        {"brokers": ["spare"]},
        {"anonymous": True},
    ],
    ids=str,
)
def test_a_projects_token_cannot_widen_the_project(project, change):
    assert project.own.refusal("PATCH", project.path, **change) == (403, "forbidden")


def test_a_projects_token_cannot_reach_other_backends_or_spend_our_cpu(project):
    refusal = project.own.refusal
    assert refusal("POST", f"{project.path}/switch", backend="spare") == (403, "broker_not_allowed")
    user = f"{project.path}/users/u"
    assert refusal("PUT", user, read=["re:(a+)+$"])[0] == 403
    assert refusal("PUT", user, password_hash="rabbitmq-md5:" + "A" * 27 + "=")[0] == 403
    assert refusal("PUT", user, password={"env": "MQPROXY_ADMIN_TOKEN"}) == (400, "invalid")


@pytest.mark.parametrize(
    "change",
    [
        {"exchanges": {"amq.native": {}}},
        {"exchanges": {"": {}}},
        {"queues": {"mqproxy.topics": {}}},
        {"queues": {"": {}}},
        {"queues": {"a\0b": {}}},
        {"queues": {"é" * 200: {}}},
        {"dead_letter_queue": "mqproxy.replies"},
    ],
    ids=lambda change: ascii(change)[:40],
)
def test_settings_cannot_declare_a_name_that_a_client_could_not(project, change):
    assert project.own.refusal("PATCH", project.path, **change) == (400, "invalid")


def test_a_change_touches_only_the_keys_given(admin, make_project):
    project = make_project(quotas={"connections": 5})
    view = project.own("PATCH", project.path, dialect="activemq", queues={"q": {"max_length": 1}})
    assert (view["dialect"], view["quotas"]["connections"]) == ("activemq", 5)
    [queue] = admin("GET", f"{project.path}/queues")
    assert (queue["name"], queue["spec"]["max_length"]) == ("q", 1)
    assert admin.refusal("PATCH", project.path, prefix="other.") == (409, "conflict")


def test_a_replaced_token_stops_working(project):
    token = project.own("POST", f"{project.path}/token")["token"]
    assert project.own.refusal("GET", project.path) == (401, "unauthorized")
    assert Admin(project.own.proxy, token)("GET", project.path)["id"] == project.id


def test_what_the_file_defines_is_changed_there(admin):
    for method, path, body in [
        ("PATCH", "/api/projects/main", {"dialect": "artemis"}),
        ("DELETE", "/api/projects/main", {}),
        ("DELETE", "/api/projects/main/users/guest", {}),
        ("PUT", "/api/brokers/main", {"url": "embedded:"}),
        ("DELETE", "/api/brokers/spare", {}),
    ]:
        assert admin.refusal(method, path, **body) == (409, "defined_in_file")
    admin("PUT", "/api/projects/main/users/added", password="secret")
    admin.proxy.stomp("main", login="added", passcode="secret")


def test_a_user_keeps_the_password_when_only_permissions_change(admin, project):
    admin("PUT", f"{project.path}/users/guest", write=["/queue/allowed"])
    client = project.stomp()
    client.send("/queue/allowed")
    with pytest.raises(Refused, match="may not write"):
        client.send("/queue/other")
    assert admin("GET", f"{project.path}/users") == [
        {
            "name": "guest",
            "origin": "api",
            "read": None,
            "write": ["/queue/allowed"],
            "dialect": None,
        }
    ]


def test_only_a_deleted_users_connections_close(admin, project):
    admin("PUT", f"{project.path}/users/a%2Fb%20%C3%A9", password="x")
    staying, leaving = project.stomp(), project.stomp(login="a/b é", passcode="x")
    admin("DELETE", f"{project.path}/users/a%2Fb%20%C3%A9")
    assert "removed" in leaving.error().reason
    staying.send("/queue/q")


def test_deleting_a_project_with_messages_needs_force_and_leaves_nothing(admin, project):
    client = project.stomp()
    client.send("/queue/q", "old")
    assert project.own.refusal("DELETE", project.path) == (409, "not_empty")
    project.own("DELETE", f"{project.path}?force=true")
    client.error()
    assert project.own.refusal("GET", project.path) == (401, "unauthorized")
    admin("POST", "/api/projects", name=project.id, brokers=["main"])
    assert admin("GET", f"{project.path}/users") == admin("GET", f"{project.path}/queues") == []
    admin("DELETE", project.path)


def test_a_backend_never_shows_its_login(admin):
    name = unique("b")
    view = admin("POST", "/api/brokers", name=name, url=NOWHERE, options={"heartbeat": 7})
    assert (view["url"], view["options"]) == ("amqp://127.0.0.1:1/%2F", ["heartbeat"])
    assert view["strategies"] == ["direct", "topic", "fanout", "headers"]
    assert "hunter2" not in str(admin("GET", "/api/brokers"))
    assert admin.refusal("POST", "/api/brokers", name=name, url=NOWHERE) == (409, "duplicate")
    assert admin.refusal("PUT", f"/api/brokers/{name}", url="smtp://x") == (400, "invalid")
    admin("DELETE", f"/api/brokers/{name}")
    assert admin.refusal("GET", f"/api/brokers/{name}") == (404, "not_found")


def test_a_backend_that_holds_messages_cannot_be_deleted_or_repointed(admin, make_project):
    name = unique("b")
    admin("POST", "/api/brokers", name=name, url="embedded:")
    project = make_project(brokers=[name, "spare"])
    client = project.stomp()
    client.send("/queue/q", "kept")
    assert admin.refusal("DELETE", f"/api/brokers/{name}") == (409, "in_use")
    assert admin.refusal("PUT", f"/api/brokers/{name}", url=NOWHERE) == (409, "conflict")
    admin("PUT", f"/api/brokers/{name}", url="embedded:", options={"memory_bytes": 2**21})
    client.subscribe("/queue/q")
    assert client.message().text == "kept"


def test_tenants_that_could_meet_on_a_broker_need_prefixes_apart(admin, make_project):
    name = unique("b")
    admin("POST", "/api/brokers", name=name, url=NOWHERE)
    project = make_project(brokers=["main", name])
    inside = {"name": unique("p"), "prefix": f"{project.id}.x."}
    assert admin.refusal("POST", "/api/projects", brokers=[name], **inside) == (409, "conflict")
    admin("POST", "/api/projects", brokers=["main"], **inside)
    switch = f"/api/projects/{inside['name']}/switch"
    assert admin.refusal("POST", switch, backend=name) == (409, "conflict")


def test_changes_outlive_a_crash_and_no_secret_is_stored(start_proxy):
    proxy = start_proxy(listeners=["stomp", "admin"])
    admin = Admin(proxy)
    admin("POST", "/api/brokers", name="added", url="embedded:")
    token = admin("POST", "/api/projects", name="shop", brokers=["added"])["token"]
    admin("PUT", "/api/projects/shop/users/ann", password="hunter2")
    proxy.restart()
    proxy.stomp("shop", login="ann", passcode="hunter2")
    assert Admin(proxy, token)("GET", "/api/projects/shop")["backend"] == "added"
    stored = b"".join(file.read_bytes() for file in (proxy.folder / "data").glob("control.db*"))
    assert "method=PUT path=/api/projects/shop/users/ann by=admin" in proxy.log
    assert "hunter2" not in proxy.log
    assert b"ann" in stored and b"hunter2" not in stored and token.encode() not in stored


@pytest.mark.parametrize(("prefix", "stays"), [("", True), ("own.", False)])
def test_deleting_a_project_spares_queues_that_native_programs_share(
    start_proxy, backend_url, prefix, stays
):
    url, queue = backend_url("rabbitmq"), unique()
    config = {"backends": {"rabbit": {"url": url}}, "tenants": {}}
    admin = Admin(start_proxy(config, listeners=["admin"]))
    admin("POST", "/api/projects", name="p", brokers=["rabbit"], prefix=prefix, queues={queue: {}})
    admin("POST", "/api/projects/p/messages", destination=f"/queue/{queue}")
    admin("DELETE", "/api/projects/p?force=true")
    with pika.BlockingConnection(pika.URLParameters(url)) as native:
        assert native.channel().queue_delete(prefix + queue).method.message_count == stays


def test_a_users_name_has_a_limit(project):
    path = f"{project.path}/users/"
    project.own("PUT", path + "n" * 255, password="x")
    assert project.own.refusal("PUT", path + "n" * 256, password="x") == (400, "invalid")
