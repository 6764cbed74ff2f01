"""Starts the brokers and proxies of a run, and tidies up after it."""

import ssl
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path

import httpx
import trustme
from confluent_kafka.admin import AdminClient

from tests.brokers import RabbitMQ
from tests.brokers.base import THIS_PROCESS, accepts, free_port
from tests.brokers.pool import Pool, obtain

from . import native_kafka
from .clients.amqp import AmqpClient
from .clients.base import PATIENCE_SECONDS
from .clients.stomp import StompClient
from .clients.websocket import WebSocketClient
from .http import HTTP_ROWS, http_runner
from .messages import RUN, Failure
from .rows import ROWS

CONFIG = """
data_dir = "data"

[[listeners]]
protocol = "stomp"
endpoint = "tcp:{stomp}:interface=127.0.0.1"
tenant = "bench"

[[listeners]]
protocol = "stomp"
endpoint = "ssl:{stomp-tls}:interface=127.0.0.1:privateKey={pem}"
tenant = "bench"

[[listeners]]
protocol = "amqp"
endpoint = "tcp:{amqp}:interface=127.0.0.1"
tenant = "bench"

[[listeners]]
protocol = "http"
endpoint = "tcp:{websocket}:interface=127.0.0.1"
tenant = "bench"

[backends.measured]
url = "{url}"

[tenants.bench]
backend = "measured"

[tenants.bench.users.guest]
password = "guest"
"""
BROKER_PORTS = {
    ("stomp", "rabbitmq"): "stomp",
    ("stomp", "activemq"): "stomp",
    ("stomp", "artemis"): "stomp_prefixed",
    ("amqp", "rabbitmq"): "amqp",
    ("websocket", "rabbitmq"): "web_stomp",
}


class Servers(ExitStack):
    """Starts each server when a target first needs it. Those of `make brokers` are reused."""

    def __init__(self):
        super().__init__()
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="mqproxy-")))
        self._pool = Pool(self._folder / "pool", THIS_PROCESS)
        self.callback(self._pool.stop)
        self._brokers, self._proxies, self._http = {}, {}, {}
        authority = trustme.CA()
        self._pem = self._folder / "server.pem"
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(self._pem)
        self._tls = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())

    def runner(self, target):
        """Returns `run(row, seconds)`, which gives that row's figures on the target."""
        if target.protocol == "kafka":
            address = _kafka_address(self._broker("kafka"))
            return lambda row, seconds: native_kafka.round_trips(address, seconds)
        if target.protocol == "http":
            return self._http_runner(target.broker)
        client = {
            "stomp": partial(StompClient, dialect="rabbitmq" if target.proxied else target.broker),
            "stomp-tls": partial(StompClient, tls=self._tls),
            "amqp": AmqpClient,
            "websocket": WebSocketClient,
        }[target.protocol]
        connect = partial(client, port=self._port(target))
        return lambda row, seconds: ROWS["durable" if row in HTTP_ROWS else row](connect, seconds)

    def _http_runner(self, backend):
        if backend not in self._http:
            url = self._broker(backend).url if backend != "embedded" else "embedded:"
            self._http[backend] = self.enter_context(
                http_runner(url, self._folder / f"http-{backend}")
            )
        return self._http[backend]

    def _port(self, target):
        if target.proxied:
            return self._proxy(target.broker)[target.protocol]
        if target.protocol == "stomp-tls":
            return self._rabbitmq_with_tls.ports["tls"]
        return self._broker(target.broker).ports[BROKER_PORTS[target.protocol, target.broker]]

    def _broker(self, name):
        if name not in self._brokers:
            broker = self._brokers[name] = obtain(name, self._pool)
            # Over STOMP, ActiveMQ and Artemis cannot be asked to; their queues stay, empty.
            if remove := {"rabbitmq": _remove_queues, "kafka": _remove_topics}.get(name):
                self.callback(remove, broker)
        return self._brokers[name]

    @cached_property
    def _rabbitmq_with_tls(self):
        settings = {
            "stomp.listeners.ssl.1": "127.0.0.1:$tls",
            "ssl_options.certfile": self._pem,
            "ssl_options.keyfile": self._pem,
        }
        return self.enter_context(RabbitMQ(extra_ports=["tls"], settings=settings))

    def _proxy(self, backend):
        if backend not in self._proxies:
            ports = {name: free_port() for name in ("stomp", "stomp-tls", "amqp", "websocket")}
            config = self._folder / backend / "mqproxy.toml"
            config.parent.mkdir()
            config.write_text(CONFIG.format(url=self._url(backend), pem=self._pem, **ports))
            self._mqproxy(backend, ["run", "--config", config], ports.values())
            self._proxies[backend] = ports
        return self._proxies[backend]

    def _url(self, backend):
        if backend == "embedded":
            return "embedded:"
        if backend == "zeromq":
            port = free_port()
            options = ["--bind", f"tcp://127.0.0.1:{port}", "--data-dir", self._folder / "hub"]
            self._mqproxy("hub", ["zmq-hub", *options], [port])
            return f"zeromq://127.0.0.1:{port}"
        return self._broker(backend).url

    def _mqproxy(self, name, arguments, ports):
        log = self._folder / f"{name}.log"
        with log.open("w") as output:
            command = [Path(sys.executable).with_name("mqproxy"), *arguments]
            process = subprocess.Popen(command, stdout=output, stderr=output)
        self.callback(_end, process)
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not all(map(accepts, ports)):
            if process.poll() is not None or time.monotonic() > deadline:
                raise Failure(f"mqproxy ({name}) did not start:\n{log.read_text()}")
            time.sleep(0.05)


def _end(process):
    process.terminate()
    try:
        process.wait(PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def _kafka_address(broker):
    return broker.url.removeprefix("kafka://")


def _remove_queues(rabbitmq):
    if "management" not in rabbitmq.ports:
        return
    queues = f"http://127.0.0.1:{rabbitmq.ports['management']}/api/queues/%2F"
    with httpx.Client(auth=("guest", "guest"), trust_env=False, timeout=PATIENCE_SECONDS) as api:
        for queue in api.get(queues, params={"columns": "name"}).raise_for_status().json():
            if queue["name"].startswith(RUN):
                api.delete(f"{queues}/{queue['name']}")


def _remove_topics(kafka):
    admin = AdminClient({"bootstrap.servers": _kafka_address(kafka), "log_level": 3})
    if ours := [name for name in admin.list_topics(timeout=PATIENCE_SECONDS).topics if RUN in name]:
        for deleted in admin.delete_topics(ours).values():
            deleted.result()
