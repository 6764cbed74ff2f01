"""Runs the proxy as its users do: a separate process, started from a configuration file."""

import copy
import os
import re
import secrets
import signal
import subprocess
import sys
import time
from pathlib import Path

import tomli_w

from tests.brokers.base import accepts, free_port
from tests.support.stomp import PATIENCE, Client, unique

BACKENDS = ("embedded", "rabbitmq", "activemq", "artemis", "kafka", "zeromq")
DIALECTS = ("rabbitmq", "activemq", "artemis")
SHARED_TENANTS = {dialect: {"dialect": dialect} for dialect in DIALECTS}

_FAULT = re.compile(r"Traceback \(most recent call last\)|unexpected error", re.IGNORECASE)


def shared_tenant(name, **settings):
    """Have every shared proxy serve one more tenant. Call it while the test module is imported."""
    assert SHARED_TENANTS.setdefault(name, settings) == settings, f"{name} is taken"
    return name


def unique_prefix():
    return unique("t") + "."


def tenant(backend="main", **settings):
    """A tenant's settings, with a prefix that keeps it apart from others on a shared broker."""
    users = {"guest": {"password": "guest"}}
    return {"backend": backend, "prefix": unique_prefix(), "users": users} | settings


def wait_until(condition, timeout=PATIENCE):
    """Poll for what has no event to wait on. Returns the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not true after {timeout} s"
        time.sleep(0.03)
    return value


class Proxy:
    """Each of `listeners` is a protocol's name, or a listener's settings.

    Those may add a `name` for `ports`, and `{port}` in their endpoint is filled in.
    """

    def __init__(self, config, folder, listeners=("stomp",), env=None):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.admin_token = secrets.token_hex(16)
        self.env = os.environ | {"MQPROXY_ADMIN_TOKEN": self.admin_token} | (env or {})
        self.process = None
        self.arguments = []  # more of them for `mqproxy run`
        self.ports = {}
        self.config = {"data_dir": "data"} | copy.deepcopy(config)
        self.config["listeners"] = list(map(self._listener, config.get("listeners", listeners)))
        self.config_file = self.folder / "mqproxy.toml"
        self.write_config()
        self._log_file = self.folder / "output.log"
        self._log_file.touch()
        self._checked = 0
        self._clients = []

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.close_clients()
        self.kill()
        self.check_log()

    @property
    def pid(self):
        return self.process.pid

    @property
    def running(self):
        return self.process is not None and self.process.poll() is None

    @property
    def log(self):
        return self._log_file.read_text(errors="replace")

    def start(self):
        with self._log_file.open("ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "proxy", "run", "-c", self.config_file, *self.arguments],
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            wait_until(self._is_serving, timeout=2 * PATIENCE)
        except BaseException:
            self.kill()
            raise
        return self

    def _is_serving(self):
        assert self.running, f"it exited with {self.process.returncode}:\n{self.log}"
        return all(map(accepts, self.ports.values()))

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def terminate(self):
        """Send SIGTERM and return the exit code."""
        self.process.terminate()
        return self.process.wait(PATIENCE)

    def restart(self):
        """Crash, and start again on the same ports and data."""
        self.kill()
        return self.start()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def check_log(self):
        """Fail on a fault logged since the last check."""
        log = self.log
        fresh, self._checked = log[self._checked :], len(log)
        if fault := _FAULT.search(fresh):
            excerpt = fresh[max(fault.start() - 300, 0) :][:6000]
            raise AssertionError(f"a fault was logged:\n{excerpt}")

    def _listener(self, given):
        settings = {"protocol": given} if isinstance(given, str) else dict(given)
        port = self.ports[settings.pop("name", settings["protocol"])] = free_port()
        endpoint = settings.get("endpoint", "tcp:{port}:interface=127.0.0.1")
        settings["endpoint"] = endpoint.format(port=port)
        if settings["protocol"] != "admin" and self.config.get("tenants"):
            settings.setdefault("tenant", next(iter(self.config["tenants"])))
        return {name: value for name, value in settings.items() if value is not None}

    def write_config(self):
        self.config_file.write_text(tomli_w.dumps(self.config))

    def prefix(self, tenant="main"):
        return self.config["tenants"][tenant].get("prefix", "")

    def url(self, listener):
        return f"http://127.0.0.1:{self.ports[listener]}"

    def command(self, *arguments):
        """Run another `mqproxy` command on this proxy's configuration."""
        return subprocess.run(
            [sys.executable, "-m", "proxy", *arguments, "--config", self.config_file],
            env=self.env,
            capture_output=True,
            text=True,
            timeout=3 * PATIENCE,
        )

    def dial(self, version="1.2", listener="stomp", tls=None):
        """A STOMP client that has yet to send CONNECT."""
        self._clients.append(Client(self.ports[listener], version, tls))
        return self._clients[-1]

    def stomp(self, tenant=None, version="1.2", listener="stomp", tls=None, **headers):
        login = {"host": tenant, "login": "guest", "passcode": "guest"}
        return self.dial(version, listener, tls).connect(**(login | headers))

    def close_clients(self):
        while self._clients:
            self._clients.pop().close()
