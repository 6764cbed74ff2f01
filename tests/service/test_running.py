"""Starting, stopping and reloading, and listeners with TLS."""

import signal
import socket
import ssl
import stat

import psutil
import pytest
import trustme

from tests.brokers.base import accepts, free_port
from tests.support.admin import Admin
from tests.support.proxy import Proxy, tenant, wait_until
from tests.support.stomp import Closed, Refused

ADMIN = ["stomp", "admin"]


def test_sigterm_sends_clients_away_and_keeps_their_messages(start_proxy):
    proxy = start_proxy()
    client = proxy.stomp()
    client.subscribe("/queue/q", ack="client")
    client.send("/queue/q", "held")
    client.message()
    proxy.process.send_signal(signal.SIGINT)  # a second signal does no harm
    assert proxy.terminate() == 0
    assert "shutting down" in client.error().reason
    client = proxy.start().stomp()
    client.subscribe("/queue/q")
    assert client.message().text == "held"


def test_a_taken_port_or_data_folder_is_named_without_a_traceback(start_proxy):
    proxy = start_proxy()
    for words in ("another mqproxy is using", "listeners[0].endpoint: cannot listen for stomp"):
        second = proxy.command("run")
        assert (
            second.returncode == 1 and words in second.stderr and "Traceback" not in second.stderr
        )
        proxy.config["data_dir"] = "other"
        proxy.write_config()


def test_the_backend_that_holds_a_tenants_messages_cannot_vanish_from_the_file(start_proxy):
    proxy = start_proxy()
    proxy.terminate()
    proxy.config["backends"] = {"other": {"url": "embedded:"}}
    proxy.config["tenants"]["main"]["backend"] = "other"
    proxy.write_config()
    result = proxy.command("run")
    assert result.returncode == 1 and "put [backends.main] back" in result.stderr
    assert "Traceback" not in result.stderr


def test_without_the_variable_commands_find_a_private_token(start_proxy):
    proxy = start_proxy(listeners=ADMIN, env={"MQPROXY_ADMIN_TOKEN": ""})
    file = proxy.folder / "data" / "admin-token"
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert proxy.command("status").returncode == 0
    assert file.read_text().strip() not in proxy.log


def test_reload_applies_users_tenants_listeners_and_a_new_backend(start_proxy):
    proxy = start_proxy(listeners=ADMIN)
    staying = proxy.stomp()
    staying.send("/queue/q", "moved")
    proxy.ports["more"] = port = free_port()
    endpoint = f"tcp:{port}:interface=127.0.0.1"
    proxy.config["listeners"].append({"protocol": "stomp", "endpoint": endpoint, "tenant": "new"})
    proxy.config["tenants"]["new"] = tenant()
    proxy.config["backends"]["other"] = {"url": "embedded:"}
    proxy.config["tenants"]["main"]["backend"] = "other"
    proxy.config["tenants"]["main"]["users"]["ann"] = {"password": "x"}
    proxy.write_config()
    assert proxy.command("reload").returncode == 0
    proxy.stomp(login="ann", passcode="x")
    leaving = proxy.stomp(listener="more")
    wait_until(lambda: "phase=linger" in proxy.log)
    staying.subscribe("/queue/q")
    assert staying.message().text == "moved"

    del proxy.config["tenants"]["new"], proxy.config["listeners"][-1]
    proxy.write_config()
    proxy.process.send_signal(signal.SIGHUP)
    leaving.error()
    assert not accepts(port)


@pytest.mark.parametrize("way", ["api", "reload", "restart"])
def test_taking_the_last_user_away_does_not_open_a_tenant(start_proxy, way):
    proxy = start_proxy(listeners=ADMIN, **({"users": {}} if way == "api" else {}))
    admin, settings = Admin(proxy), proxy.config["tenants"]["main"]
    proxy.stomp()
    settings["users"] = {}
    proxy.write_config()
    if way == "api":
        admin("PUT", "/api/projects/main/users/guest", password="guest")
        admin("DELETE", "/api/projects/main/users/guest")
    elif way == "reload":
        admin("POST", "/api/reload")
    else:
        proxy.restart()
    with pytest.raises(Refused):
        proxy.stomp()
    with pytest.raises(Refused):
        proxy.restart().stomp()
    assert "nobody can log in" in proxy.log

    settings["anonymous"] = True
    proxy.write_config()
    admin("POST", "/api/reload")
    proxy.stomp(login="anyone")


def test_a_removed_user_does_not_wait_for_a_removed_tenant_to_drain(start_proxy):
    proxy = start_proxy({"tenants": {"main": tenant(), "old": tenant()}})
    removed, stalled = proxy.stomp(), proxy.stomp("old")
    stalled.subscribe("/queue/q", ack="client")
    proxy.stomp("old").send_all("/queue/q", ["x" * 1_000_000] * 20)
    del proxy.config["tenants"]["old"]
    proxy.config["tenants"]["main"]["users"] = {}
    proxy.write_config()
    proxy.process.send_signal(signal.SIGHUP)
    assert "removed" in removed.read(timeout=4).reason


def test_a_refused_reload_changes_nothing(start_proxy):
    proxy = start_proxy(listeners=ADMIN)
    good = proxy.config_file.read_text()
    changed = good.replace('password = "guest"', 'password = "changed"')
    with socket.create_server(("127.0.0.1", 0)) as taken:
        moved = changed.replace(f":{proxy.ports['stomp']}:", f":{taken.getsockname()[1]}:")
        for text, words in [
            (changed.replace('"data"', '"elsewhere"'), "data_dir: a change here needs a restart"),
            (changed.replace(proxy.prefix(), "x."), "prefix: changing it would strand"),
            (changed.replace("embedded:", "amqp://127.0.0.1:1"), "has messages there"),
            (moved, "cannot listen"),
        ]:
            proxy.config_file.write_text(text)
            result = proxy.command("reload")
            assert result.returncode == 1 and words in result.stderr
    proxy.config_file.write_text(changed + "[oops")
    proxy.process.send_signal(signal.SIGHUP)
    wait_until(lambda: "reload refused" in proxy.log)
    proxy.stomp().send("/queue/q")


def test_a_unix_socket_is_a_listener_like_any_other(tmp_path):
    proxy = Proxy({}, tmp_path)
    proxy.config["listeners"].insert(0, {"protocol": "stomp", "endpoint": f"unix:{tmp_path}/s"})
    proxy.write_config()
    with proxy, socket.socket(socket.AF_UNIX) as client:
        client.connect(f"{tmp_path}/s")
        client.sendall(b"CONNECT\n\n\0")
        assert client.recv(100).startswith(b"CONNECTED")
        soft, hard = psutil.Process(proxy.pid).rlimit(psutil.RLIMIT_NOFILE)
        assert soft == hard


def trusting(authority, client=None):
    context = ssl.create_default_context()
    authority.configure_trust(context)
    if client:
        client.configure_cert(context)
    return context


def test_tls_with_client_certificates_and_a_renewed_server_certificate(start_proxy, tmp_path):
    def issue(authority):
        pem = authority.issue_cert("localhost").private_key_and_cert_chain_pem
        pem.write_to_path(tmp_path / "server.pem")

    old, new, clients = trustme.CA(), trustme.CA(), trustme.CA()
    issue(old)
    clients.cert_pem.write_to_path(tmp_path / "clients.pem")
    tls = {"cert_file": f"{tmp_path}/server.pem", "client_ca_file": f"{tmp_path}/clients.pem"}
    listeners = [
        {"protocol": "stomp", "tls": tls},
        {"protocol": "stomp", "name": "strict", "tls": tls | {"require_client_cert": True}},
        {"protocol": "admin", "tls": tls},
    ]
    proxy = start_proxy(listeners=listeners, users={"guest": {"password": "guest"}, "erp": {}})
    erp, forged = (ca.issue_cert("erp.test", common_name="erp") for ca in (clients, new))
    staying = proxy.stomp(tls=trusting(old))
    proxy.stomp(listener="strict", tls=trusting(old, erp), login=None, passcode=None)
    with pytest.raises(Refused):
        proxy.stomp(tls=trusting(old), login="erp", passcode="")
    for listener, certificate in (("strict", None), ("stomp", forged)):
        with pytest.raises((ssl.SSLError, Closed, ConnectionError)):
            proxy.stomp(listener=listener, tls=trusting(old, certificate))

    issue(new)
    result = proxy.command("reload")
    assert result.returncode == 0, result.stderr
    proxy.stomp(tls=trusting(new))
    staying.send("/queue/q")
    assert proxy.command("send", "/queue/q", "x").returncode == 0
