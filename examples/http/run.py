"""Start a proxy with two backends, and run one sender and four receivers on it over HTTP."""

import argparse
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from threading import Thread

from client import Member, call

CONFIG = """
listeners = [
    {{ protocol = "http", endpoint = "tcp:{http}:interface=127.0.0.1" }},
    {{ protocol = "admin", endpoint = "tcp:{admin}:interface=127.0.0.1" }},
]

[backends]
first.url = {first}
second.url = {second}
"""
RECEIVERS = {
    "billing": {"strategy": "direct", "persistenceTime": 60_000},
    "europe": {"strategy": "topic", "routingKey": "orders.eu.*"},
    "audit": {"strategy": "fanout", "exchange": "news", "broker": "second"},
    "courier": {"strategy": "headers", "headers": {"rush": True}, "broker": "second"},
}


def show(url: str, project: dict[str, str]) -> None:
    shop = Member(url, project, "senders", "shop", strategy="direct", queue="billing")
    receivers = {
        name: Member(url, project, "receivers", name, queue=name, **profile)
        for name, profile in RECEIVERS.items()
    }
    streams = {name: receiver.messages() for name, receiver in receivers.items()}

    def send(data: object, **placing: object) -> str:
        return shop.call("POST", "/send", {"data": data, **placing})["id"]

    def hear(name: str) -> None:
        print(f"  {name} got", json.dumps(next(streams[name])["data"]))

    print("On the project's own broker")
    invoice = send({"invoice": 1})
    hear("billing")
    send("an order from Lima", strategy="topic", routingKey="orders.sa.lima")
    send("an order from Oslo", strategy="topic", routingKey="orders.eu.oslo")
    hear("europe")

    print("The sender changes to the second broker")
    shop.call("PUT", "/broker", {"broker": "second"})
    send("we are open", strategy="fanout", exchange="news")
    hear("audit")
    send("a slow parcel", strategy="headers", headers={"rush": False})
    send("a rush parcel", strategy="headers", headers={"rush": True})
    hear("courier")

    print("Billing follows it, and its stream stays open")
    billing = receivers["billing"]
    billing.call("PUT", "/broker", {"broker": "second"})
    send({"invoice": 2})
    hear("billing")

    print("Billing reads its first message again, and deletes it")
    print("  again:", json.dumps(billing.call("GET", f"/message/{invoice}")["data"]))
    billing.call("DELETE", f"/message/{invoice}")
    kept = billing.call("GET", "/messages")["messages"]
    print("  still kept:", json.dumps([each["data"] for each in kept]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", nargs="?", default="embedded:", help="the project's backend URL")
    parser.add_argument("second", nargs="?", default="embedded:", help="another backend URL")
    urls = {name: json.dumps(url) for name, url in vars(parser.parse_args()).items()}
    loopback, token = ("127.0.0.1", 0), secrets.token_urlsafe()
    with socket.create_server(loopback) as one, socket.create_server(loopback) as two:
        http, admin = one.getsockname()[1], two.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "mqproxy.toml")
        config.write_text(CONFIG.format(http=http, admin=admin, **urls))
        command = [sys.executable, "-m", "proxy", "run", "--config", config]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(
            command, env=os.environ | {"MQPROXY_ADMIN_TOKEN": token}, **pipes
        ) as proxy:
            try:
                wait_until_ready(proxy)
                projects = f"http://127.0.0.1:{admin}/api/projects"
                new = {"name": f"shop-{secrets.token_hex(4)}", "brokers": ["first", "second"]}
                project = call("POST", projects, f"Bearer {token}", new)
                show(f"http://127.0.0.1:{http}", project)
                call("DELETE", f"{projects}/{project['id']}?force=true", f"Bearer {token}")
            finally:
                proxy.terminate()


def wait_until_ready(proxy: subprocess.Popen[str]) -> None:
    said = ""
    while "ready" not in (line := proxy.stdout.readline()).split():
        if not line:
            sys.exit(said)
        said += line
    Thread(target=proxy.stdout.read, daemon=True).start()


if __name__ == "__main__":
    main()
