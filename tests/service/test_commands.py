"""The commands, run against a proxy as an operator would."""

import base64
import hashlib
import json
import tomllib
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from click.testing import CliRunner

from proxy.cli import main
from proxy.core.passwords import from_rabbitmq, verify
from tests.support.proxy import Proxy, tenant
from tests.support.stomp import Refused, unique

NOWHERE = "amqp://app:hunter2@127.0.0.1:1"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    urls = {"main": "embedded:", "spare": "embedded:", "away": NOWHERE}
    config = {
        "backends": {name: {"url": url} for name, url in urls.items()},
        "tenants": {"main": tenant(), "moving": tenant()},
    }
    with Proxy(config, tmp_path_factory.mktemp("commands"), ["stomp", "admin"]) as proxy:
        yield proxy


@pytest.fixture
def run(served):
    def run(*arguments, input=None, status=0):
        env = {"MQPROXY_CONFIG": str(served.config_file), "MQPROXY_ADMIN_TOKEN": served.admin_token}
        result = CliRunner().invoke(main, list(map(str, arguments)), input, env, False)
        assert result.exit_code == status, result.output
        return result.stderr if status else result.stdout

    yield run
    served.close_clients()


def test_tail_takes_just_what_was_asked_for(run, served):
    queue = f"/queue/{unique()}"
    run("send", queue, "--lines", input="".join(f"{n}\r\n" for n in range(151)))
    assert run("tail", queue, "-n", 150).split() == [str(n) for n in range(150)]
    last = json.loads(run("tail", queue, "-n", 1, "--json"))
    assert (last["body"], last["headers"]["redelivered"]) == ("150", "false")
    assert "no answer within 0.1 s" in run("tail", queue, "--timeout", 0.1, status=1)


def test_send_keeps_bytes_and_headers(run, served):
    queue, url = f"/queue/{unique()}", f"stomp://guest:guest@127.0.0.1:{served.ports['stomp']}"
    run("send", queue, "-H", "note:a:b\nc", "--url", url, input=b"\0\xff")
    client = served.stomp()
    client.subscribe(queue)
    message = client.message()
    assert (message.body, message["note"]) == (b"\0\xff", "a:b\nc")


def test_call_gets_the_answer_of_tail(run, served):
    queue = f"/queue/{unique()}"
    with ThreadPoolExecutor() as pool:
        worker = pool.submit(served.command, "tail", queue, "-n", "1", "--reply", "pong")
        assert run("call", queue, "ping") == "pong\n"
    assert worker.result().stdout == "ping\n"


def test_bad_arguments_are_named_without_a_traceback(run, served):
    for arguments in (
        ["send", "/queue/\udcff", "x"],
        ["send", "/queue/q", "x", "-H", "a:\udcff"],
        ["send", "/queue/q", "x", "-p", "\udcff"],
        ["switch", "\udcff", "spare"],
    ):
        assert "not UTF-8" in run(*arguments, status=1)
    assert "not UTF-8" in run("passwd", input=b"\xff\n", status=1)
    for command in (["status"], ["send", "/queue/q", "x"]):
        assert "no PEM certificate" in run(*command, "--ca-file", served.config_file, status=2)
    for seconds in ("inf", "nan"):
        assert "--timeout" in run("tail", "/queue/q", "--timeout", seconds, status=2)


def test_a_refusal_is_shown_and_fails_the_command(run):
    assert "login refused" in run("send", "/queue/q", "x", "-u", "guest", "-p", "no", status=1)
    assert "missing" in run("send", "/exchange/missing/key", "x", status=1)
    assert "cannot reach" in run("send", "/queue/q", "x", "--url", "stomp://127.0.0.1:1", status=1)
    assert "no admin listener" in run("status", "--admin-url", "http://127.0.0.1:1", status=1)


def test_passwd_makes_a_hash_that_verifies(run):
    hashed = run("passwd", input="p@ss é\n").strip()
    assert verify("p@ss é", hashed) and not verify("p@ss", hashed)


def test_check_tries_each_backend_beside_a_running_proxy(served):
    result = served.command("check")
    assert result.returncode == 1 and "backend main: ok" in result.stdout
    assert "backend away: FAILED" in result.stderr and "127.0.0.1:1" in result.stderr
    assert "hunter2" not in result.stderr and "Traceback" not in result.stderr


def test_status_shows_names_as_text(run, served):
    served.stomp().send("/queue/[bold]q\x1b[2J", "x")
    assert "[bold]q\\x1b[2J" in run("status", "main")
    assert "moving" in run("status")
    assert "no connection 'gone'" in run("trace", "main", "gone", status=1)
    assert json.loads(run("status", "--json"))["proxies"][0]["pid"] == served.pid


def test_a_switch_there_and_back(run, served):
    client = served.stomp("moving")
    client.send_all("/queue/orders", "abc")
    assert "unreachable" in run("switch", "moving", "away", status=1)
    assert "no tenant" in run("switch", "nobody", "spare", status=1)
    assert "no backend" in run("switch", "moving", "nothing", status=1)
    assert "orders 3" in " ".join(run("switch", "moving", "spare", "--dry-run").split())
    assert "moving is on spare." in run("switch", "moving", "spare")
    assert "moving is on spare." in run("switch", "moving", "spare")
    assert "strand nothing" in run("switch", "moving", "--abort", status=1)
    assert "moving is on main." in run("switch", "moving", "main")
    assert "goes to main" in run("switch", "moving", "spare", "--finish", status=1)
    assert "let go of spare" in run("switch", "moving", "--finish")
    client.subscribe("/queue/orders")
    assert client.texts(3) == list("abc")


def rabbitmq_hash(algorithm, password):
    return base64.b64encode(b"salt" + hashlib.new(algorithm, b"salt" + password).digest()).decode()


@pytest.mark.parametrize("algorithm", ["sha256", "sha512", "md5"])
def test_rabbitmq_hashes_verify(algorithm):
    hashed = from_rabbitmq(algorithm, rabbitmq_hash(algorithm, "é".encode()))
    assert verify("é", hashed) and not verify("e", hashed)


@pytest.fixture
def definitions(tmp_path):
    def user(name):
        algorithm = "rabbit_password_hashing_sha256"
        return {
            "name": name,
            "password_hash": rabbitmq_hash("sha256", b"pw"),
            "hashing_algorithm": algorithm,
        }

    everything = {"configure": ".*", "read": ".*", "write": ".*"}
    content = {
        "vhosts": [{"name": "/"}, {"name": "eu/billing"}],
        "users": [user("app"), user("reader"), user("picky")],
        "permissions": [
            {"user": "app", "vhost": "/"} | everything,
            {"user": "picky", "vhost": "/"} | everything,
            {"user": "reader", "vhost": "/", "configure": "", "read": "^paid$", "write": ""},
        ],
        "topic_permissions": [{"user": "picky", "vhost": "/", "read": "^a", "write": "^a"}],
        "queues": [
            {
                "name": "paid",
                "vhost": "/",
                "arguments": {"x-max-length": 9, "x-queue-mode": "lazy"},
            },
            {"name": "log", "vhost": "/", "arguments": {"x-queue-type": "stream"}},
        ],
        "exchanges": [
            {"name": "orders", "vhost": "/", "type": "topic"},
            {"name": "spread", "vhost": "/", "type": "x-consistent-hash"},
        ],
        "bindings": [
            {"source": "orders", "vhost": "/", "destination": name, "routing_key": "paid.#"}
            for name in ("paid", "log")
        ],
        "policies": [{"name": "ttl", "vhost": "eu/billing"}],
    }
    file = tmp_path / "definitions.json"
    file.write_text(json.dumps(content))
    return file


def test_import_carries_over_what_it_can_and_lists_the_rest(run, served, definitions):
    report = run("import", definitions, "--backend", "main")
    left = [line.split(": ")[2] for line in report.splitlines() if line.startswith("not carried")]
    assert sorted(left) == [
        "argument x-queue-mode of queue paid",
        "binding orders -> log",
        "exchange spread",
        "policy ttl",
        "queue log",
        "the configure permission of user reader",
        "user picky",
    ]
    served.stomp("/", login="app", passcode="pw").send("/exchange/orders/paid.eu", "routed")
    reader = served.stomp("/", login="reader", passcode="pw")
    reader.subscribe("/amq/queue/paid")
    assert reader.message().text == "routed"
    with pytest.raises(Refused, match="may not write"):
        reader.send("/queue/paid")
    with pytest.raises(Refused, match="login refused"):
        served.stomp("eu/billing", login="app", passcode="pw")
    assert "nothing was imported" in run("import", definitions, "-b", "main", status=1)


def test_import_can_print_a_configuration(run, definitions, tmp_path):
    text = run("import", definitions, "--backend", "/=local", "--toml")
    [tenant] = tomllib.loads(text)["tenants"].values()
    assert (tenant["queues"], "prefix" in tenant) == ({"paid": {"max_length": 9}}, False)
    (tmp_path / "imported.toml").write_text(text)
    run("check", "--offline", "--config", tmp_path / "imported.toml")
    assert "export_definitions" in run("import", tmp_path / "imported.toml", "-b", "x", status=1)


def test_import_reads_what_a_real_rabbitmq_exports(run, served, brokers, tmp_path):
    name, file = unique("v"), tmp_path / "exported.json"
    api = f"http://127.0.0.1:{brokers.get('rabbitmq').ports['management']}/api"
    with httpx.Client(base_url=api, auth=("guest", "guest"), timeout=30, trust_env=False) as rabbit:
        for method, path, body in [
            ("PUT", f"vhosts/{name}", {}),
            ("PUT", f"users/{name}", {"password": "pässword", "tags": ""}),
            (
                "PUT",
                f"permissions/{name}/{name}",
                dict.fromkeys(["configure", "read", "write"], ".*"),
            ),
            ("PUT", f"queues/{name}/q", {"durable": True, "arguments": {"x-message-ttl": 60_000}}),
            ("PUT", f"exchanges/{name}/e", {"type": "headers"}),
            ("POST", f"bindings/{name}/e/e/q/q", {"arguments": {"x-match": "any", "kind": "a"}}),
        ]:
            rabbit.request(method, path, json=body).raise_for_status()
        file.write_bytes(rabbit.get("definitions").content)
        rabbit.delete(f"vhosts/{name}")
        rabbit.delete(f"users/{name}")
    assert "not carried" not in run("import", file, "--backend", f"{name}=main")
    client = served.stomp(name, login=name, passcode="pässword")
    client.send("/exchange/e", "unwanted", kind="b")
    client.send("/exchange/e", "wanted", kind="a")
    client.subscribe("/amq/queue/q")
    assert client.message().text == "wanted"
