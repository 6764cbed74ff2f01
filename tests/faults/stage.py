"""A proxy with brokers, links and a disk of its own, for faults to be done to."""

import errno
import subprocess
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.brokers import KINDS
from tests.faults.relay import Relay
from tests.support.proxy import Proxy, tenant

SHOP, BYSTANDER = "shop", "bystander"
PATIENCE = 90
SEND_SECONDS = 300
"""Longer than any outage, even with a broker that is slow to start."""
SILENCE_SECONDS = 8
"""After this, a proxy and its broker give each other up."""

_ENV = {"PYTHONPATH": str(Path(__file__).with_name("installed"))}
_QUICK_START = {"java_options": ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]}
_BROKER_OPTIONS = {
    "activemq": _QUICK_START,
    "artemis": _QUICK_START,
    "kafka": _QUICK_START | {"settings": {"advertised.listeners": "PLAINTEXT://127.0.0.1:$relay"}},
    "zeromq": {"arguments": ["--timeout", SILENCE_SECONDS]},
}
_BACKEND_OPTIONS = {
    "rabbitmq": {"heartbeat": SILENCE_SECONDS // 2},
    "activemq": {"heartbeat_seconds": SILENCE_SECONDS / 2},
    "artemis": {"heartbeat_seconds": SILENCE_SECONDS / 2},
}


class Stuck(Exception):
    pass


def await_all(what, missing):
    """Wait until `missing()` is empty."""
    deadline = time.monotonic() + PATIENCE
    while left := missing():
        if time.monotonic() > deadline:
            raise Stuck(f"no end to {what} within {PATIENCE} s: {', '.join(map(str, left))}")
        time.sleep(0.05)


class Stage(ExitStack):
    """Both tenants start on the first backend. A name that is no broker's is a URL scheme."""

    def __init__(self, folder, backends):
        super().__init__()
        self.home = backends[0]
        self.brokers, self.relays = {}, {}
        self._folder, self._backends = folder, backends

    def open(self):
        self._data = self._folder / "data"
        self._data.mkdir(parents=True)
        mount = ["mount", "-t", "tmpfs", "-o", "size=160m", "tmpfs", self._data]
        self.has_own_disk = subprocess.run(mount, capture_output=True).returncode == 0
        if self.has_own_disk:
            self.callback(subprocess.run, ["umount", self._data], check=True)
        config = {
            "backends": {name: self._backend(name) for name in self._backends},
            "tenants": {SHOP: tenant(self.home), BYSTANDER: tenant(self.home)},
            "limits": {"send_seconds": SEND_SECONDS, "login_seconds": SEND_SECONDS},
        }
        self.proxy = Proxy(config, self._folder, ["stomp", "admin"], _ENV)
        self.callback(self.proxy.kill)
        self.proxy.start()
        token = {"Authorization": f"Bearer {self.proxy.admin_token}"}
        admin = httpx.Client(base_url=self.proxy.url("admin"), headers=token, timeout=PATIENCE)
        self.admin = self.enter_context(admin)

    def _backend(self, name):
        if name not in KINDS:
            return {"url": f"{name}:"}
        broker = KINDS[name](extra_ports=["relay"], **_BROKER_OPTIONS.get(name, {}))
        relayed, direct = broker.ports["relay"], broker.ports[broker.port_names[0]]
        self.relays[name] = self.enter_context(Relay(relayed, direct))
        self.brokers[name] = self.enter_context(broker)
        url = broker.url.replace(f":{direct}", f":{relayed}")
        return {"url": url} | _BACKEND_OPTIONS.get(name, {})

    @contextmanager
    def full_disk(self):
        """The data folder's file system is filled, or without one the quota is used up."""
        if not self.has_own_disk:
            self._set_quotas({"disk_bytes": 1})
            yield
            self._set_quotas({})
            return
        ballast = self._data / "ballast"
        with ballast.open("wb", buffering=0) as file:
            try:
                while True:
                    file.write(bytes(1 << 20))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
        yield
        ballast.unlink()

    def _set_quotas(self, quotas):
        self.proxy.config["tenants"][SHOP]["quotas"] = quotas
        self.proxy.write_config()
        self.admin.post("/api/reload").raise_for_status()

    def resources(self):
        gauges = Counter()
        text = self.admin.get("/metrics").raise_for_status().text
        for family in text_string_to_metric_families(text):
            gauges.update({family.name: int(sum(sample.value for sample in family.samples))})
        process = psutil.Process(self.proxy.pid)
        named = ("timers", "temporary_queues", "connections", "subscriptions")
        assert all(f"mqproxy_{name}" in gauges for name in named)
        return {name: gauges[f"mqproxy_{name}"] for name in named} | {
            "sockets": len(process.net_connections("all")),
            "files": len(process.open_files()),
            "threads": process.num_threads(),
        }
