"""Reading the configuration file, and what is said about a bad one."""

import re
import shutil
from pathlib import Path

import pytest
import trustme
from click.testing import CliRunner

from proxy.cli import main
from proxy.config import Config, load_config
from proxy.config.catalog import Catalog
from proxy.config.endpoint import parse_endpoint
from proxy.core.passwords import hash_password

CONF = Path(__file__).parents[2] / "conf"
SHOP = '[backends.b]\nurl = "embedded:"\n[tenants.shop]\nbackend = "b"\n'
USER = SHOP + "[tenants.shop.users.ann]\n"


def listener(endpoint, more="", protocol="stomp"):
    return f'[[listeners]]\nprotocol = "{protocol}"\nendpoint = "{endpoint}"\n{more}\n'


def sharing(first_url, second_url, first="", second="b."):
    return "".join(
        f'[backends.{name}]\nurl = "{url}"\n[tenants.{name}]\nbackend = "{name}"\nprefix = "{p}"\n'
        for name, url, p in (("a", first_url, first), ("b", second_url, second))
    )


@pytest.fixture
def write(tmp_path):
    def write(text):
        file = tmp_path / "mqproxy.toml"
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return file

    return write


def check(file):
    return CliRunner().invoke(main, ["check", "--offline", "-c", file], catch_exceptions=False)


LOCAL = "tcp:1:interface=127.0.0.1"
FAULTS = [
    ("# nothing\n", "it holds no settings"),
    ('data_dri = "x"', "data_dri: unknown key; did you mean data_dir?"),
    (
        USER + 'pasword = "hunter2"',
        "tenants.shop.users.ann.pasword: unknown key; did you mean password?",
    ),
    (
        listener(LOCAL, "tls.cert_file = 'x'\ntls.zzz = 1"),
        "listeners[0].tls.zzz: unknown key; expected one of cert_file",
    ),
    (SHOP + "[tenants.shop.queues.'a.b']\nttl = 1", 'tenants.shop.queues."a.b".ttl: unknown key'),
    (USER + "password = hunter2", "not TOML: Invalid value (at line 6"),
    (USER + "password = 1234", "ann.password: expected text in quotes"),
    (USER + 'password_hash = "hunter2"', "ann.password_hash: this is not a password hash"),
    (USER + 'password = { env = "MQPROXY_UNSET" }', "variable MQPROXY_UNSET holds nothing"),
    (USER + 'password = { file = "gone" }', "gone: No such file"),
    (USER + 'password = { text = "hunter2" }', 'expected "text", { env'),
    (USER + 'read = ["orders"]', "ann.read[0]: 'orders' must start with /queue/"),
    (
        SHOP + 'bindings = [{ exchange = "x", destination = "q", arguments.day = 2020-01-01 }]',
        "tenants.shop.bindings[0]: an argument is a date",
    ),
    ("[tenants.shop]", "tenants.shop.backend: this key is required"),
    ('[tenants.shop]\nbackend = "locl"', "no backend 'locl'; did you mean local?"),
    ('[tenants."../x"]\nbackend = "local"', 'tenants."../x": '),
    (SHOP + 'dialect = "rabbit"', "'rabbitmq', 'activemq' or 'artemis'"),
    ('[backends.b]\nurl = "hunter2"', "backends.b.url: unknown kind of backend"),
    ('[backends.b]\nurl = "amqp://a:hunter2/x@h"', "backends.b.url: there is an @ after the host"),
    ('[backends.b]\nurl = "embedded:"\ncolour = 1', "backends.b.colour: unknown key"),
    ('control_store = "mysql://a:hunter2@h"', "control_store: expected postgresql://"),
    ('control_store = "postgresql://a:hunter2%zz@h"', "control_store: expected postgresql://"),
    ('control_store = "postgresql://a:x@hunter2@h/db"', "control_store: expected postgresql://"),
    ('[listeners]\nprotocol = "stomp"', "listeners: expected a list"),
    (listener("61613", protocol="admin"), "listeners[0].endpoint: Unknown endpoint type"),
    (listener("tcp:99999"), "listeners[0].endpoint: expected a port"),
    (listener(LOCAL + ":colour=red"), "listeners[0].endpoint: "),
    (listener(LOCAL) * 2, "listeners[1].endpoint: an earlier listener has it"),
    (listener(LOCAL, 'tenant = "shp"') + SHOP, "no tenant 'shp'; did you mean shop?"),
    (listener(LOCAL, "tls.cert_file = 'gone.pem'"), "tls.cert_file: cannot read"),
    (listener(LOCAL, "tls.cert_file = 'mqproxy.toml'"), "holds no PEM certificate"),
    (listener("tcp:1") + SHOP, "the tenant shop has no users"),
    (listener("tcp:1"), "the tenant default has no users"),
    (
        sharing("amqp://localhost", "amqp://a:hunter2@127.0.0.1:5672/%2F"),
        "tenants.a.prefix: a and b would see",
    ),
    (sharing("kafka://k1,k2", "kafka://k2", "b"), "the prefix 'b' begins 'b.'"),
    (SHOP + 'aliases = ["x"]\n[tenants.x]\nbackend = "b"', "tenants.shop.aliases: 'x' already"),
    (SHOP.encode("utf-16"), "not UTF-8"),
]


@pytest.mark.parametrize(("text", "words"), FAULTS, ids=[words[:50] for _, words in FAULTS])
def test_a_fault_is_named_with_its_file_and_key_and_no_secret(write, text, words):
    file = write(text)
    result = check(file)
    assert result.exit_code == 1
    assert f"{file}: " in result.output and words in result.output
    assert "hunter2" not in result.output


@pytest.mark.parametrize(
    "text",
    [
        sharing("amqp://h/one", "amqp://h/two"),
        sharing("kafka://k", "kafka://k", "a."),
        sharing("embedded:", "embedded:"),
        listener("tcp:1") + SHOP + "anonymous = true",
        listener("tcp:1", protocol="admin") + SHOP,
    ],
)
def test_what_keeps_tenants_safe_is_accepted(write, text):
    assert check(write(text)).exit_code == 0


def test_a_file_as_windows_saves_it_is_read(write):
    text = USER.replace("shop", '"café"') + "password = 'p@ss%é\\'\n"
    config = load_config(write(text.replace("\n", "\r\n").encode("utf-8-sig")))
    assert config.tenants["café"].users["ann"].password == "p@ss%é\\"


def test_secrets_and_paths_are_found_beside_the_file(write, tmp_path, monkeypatch):
    (tmp_path / "secret").write_bytes("s é \r\n".encode("utf-8-sig"))
    monkeypatch.setenv("URL", "embedded:")
    text = USER.replace('"embedded:"', '{ env = "URL" }') + 'password = { file = "secret" }'
    config = load_config(write(text))
    assert config.tenants["shop"].users["ann"].password == "s é "
    assert (config.backends["b"].url, config.data_dir) == ("embedded:", tmp_path / "data")


@pytest.mark.parametrize(
    ("text", "anonymous"),
    [
        (SHOP, True),
        (SHOP + "anonymous = false", False),
        (USER, False),
        (
            listener("tcp:1", 'tenant = "x"')
            + SHOP
            + '[tenants.x]\nbackend = "b"\nanonymous = true',
            False,
        ),
    ],
)
def test_any_login_works_only_where_no_other_machine_can_connect(write, text, anonymous):
    assert Catalog(load_config(write(text))).tenants["shop"].anonymous == anonymous


def test_the_defaults_are_one_open_embedded_tenant_on_loopback():
    config = load_config(None)
    assert all(each.place.is_loopback for each in config.listeners)
    [tenant] = Catalog(config).tenants.values()
    assert tenant.anonymous and config.backends[tenant.backend].url == "embedded:"


@pytest.mark.parametrize(
    ("endpoint", "loopback"),
    [
        ("tcp:port=1:interface=127.0.0.2", True),
        (r"tcp6:1:interface=\:\:1", True),
        ("unix:/run/mqproxy.sock", True),
        ("tcp:1:interface=", False),
        ("tcp6:1", False),
        ("tcp:1:interface=127.0.0.1:interface=0.0.0.0", False),
        ("haproxy:tcp:1:interface=127.0.0.1", False),
        ("systemd:domain=INET:index=0", False),
    ],
)
def test_an_endpoint_is_loopback_only_when_that_is_certain(endpoint, loopback):
    assert parse_endpoint(endpoint).is_loopback == loopback


@pytest.mark.parametrize("name", sorted(file.name for file in CONF.glob("*.toml")))
def test_the_examples_are_valid(name, tmp_path, monkeypatch):
    monkeypatch.setenv("CONTROL_STORE_URL", "postgresql://mqproxy@127.0.0.1/mqproxy")
    monkeypatch.setenv("RABBITMQ_URL", "amqps://a:b@127.0.0.1:5671/%2F")
    for folder in ("tls", "secrets"):
        (tmp_path / folder).mkdir()
    authority = trustme.CA()
    server = authority.issue_cert("localhost")
    server.cert_chain_pems[0].write_to_path(tmp_path / "tls/server.pem")
    server.private_key_pem.write_to_path(tmp_path / "tls/server.key")
    authority.cert_pem.write_to_path(tmp_path / "tls/clients.pem")
    (tmp_path / "secrets/checkout.hash").write_text(hash_password("x") + "\n")
    result = check(shutil.copy(CONF / name, tmp_path))
    assert result.exit_code == 0, result.output


MANUAL = (CONF.parent / "docs" / "configuration.md").read_text()


@pytest.mark.parametrize("text", re.findall(r"```toml\n(.*?)```", MANUAL, re.DOTALL), ids=len)
def test_the_manuals_examples_are_valid(write, tmp_path, monkeypatch, text):
    monkeypatch.setenv("BOB_PASSWORD", "x")
    (tmp_path / "secrets").mkdir()
    (tmp_path / "secrets/eve").write_text(hash_password("x"))
    result = check(write(text))
    assert result.exit_code == 0, result.output


def test_the_manual_names_every_key():
    schema = Config.model_json_schema()
    keys = {key for model in [schema, *schema["$defs"].values()] for key in model["properties"]}
    keys -= set(schema["$defs"]["HttpSettings"]["properties"])  # they have a page of their own
    assert keys - set(re.findall(r"\w+", MANUAL)) <= {"exclusive"}  # it belongs to a connection
