"""What all brokers share: ports, a folder, and control of their processes."""

import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from string import Template

import psutil

from .fetch import CHECKOUT, maven_jars

START_SECONDS = 110
STOP_SECONDS = 30
THIS_PROCESS = os.getpid()
# Below the ephemeral ranges, so no outgoing connection takes a port while its broker is down.
PORT_RANGE = range(15000, 32000)
_taken = set()


def free_port():
    # Not the shared generator: a seeded test would pick the same ports in every process.
    while True:
        port = random.SystemRandom().choice(PORT_RANGE)
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            if port not in _taken:
                _taken.add(port)
                return port


def accepts(port):
    with socket.socket() as probe:
        probe.settimeout(2)
        return probe.connect_ex(("127.0.0.1", port)) == 0


def living(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Broker:
    """One broker with its own ports and data, gone again after `stop()`.

    `extra_ports` names more ports to reserve, and `settings` adds to or overrides the broker's
    configuration. In a setting, `$name` stands for that port and `$folder` for the broker's folder:

        RabbitMQ(extra_ports=["tls"], settings={"listeners.ssl.1": "127.0.0.1:$tls", ...})
    """

    name: str
    port_names: tuple[str, ...]
    url_template: str
    ready_line: str
    stop_signal = signal.SIGTERM

    def __init__(self, *, extra_ports=(), settings=None):
        self.ports = {name: free_port() for name in (*self.port_names, *extra_ports)}
        self.settings = settings or {}
        self.folder = None
        self._processes = []
        self._children = []

    def _configure(self):
        """Prepares a new folder."""

    def _launch(self):
        """Spawns the broker's processes, the main one last."""
        raise NotImplementedError

    @property
    def url(self):
        """The URL by which mqproxy reaches this broker."""
        return self._fill(self.url_template)

    @property
    def log(self):
        return self.folder / "broker.log"

    @property
    def running(self):
        return bool(self._processes) and all(map(living, self._processes))

    def start(self, owner=THIS_PROCESS):
        """Returns once the broker serves. After `kill()` or `shut_down()` it finds its data again.

        It is stopped when the process `owner` ends, however that ends; with None it stays.
        """
        try:
            if self.folder is None:
                self.folder = Path(tempfile.mkdtemp(prefix=f"mqproxy-{self.name}-"))
                self._save()
                if owner:
                    self._start_keeper(owner)
                self._configure()
            self.log.write_bytes(b"")
            self._launch()
            self._wait_until_ready()
        except BaseException:
            self.stop()
            raise
        return self

    def stop(self):
        """Ends the broker and removes its data."""
        self.kill()
        if self.folder:
            shutil.rmtree(self.folder, ignore_errors=True)
            self.folder = None

    def kill(self):
        """A crash: no warning, and the data stays."""
        _wait_for_end(self._signal(signal.SIGKILL))
        for child in self._children:
            child.wait()
        self._processes, self._children = [], []

    def shut_down(self):
        """An orderly end: the data stays."""
        if self.running:
            self.thaw()
            self._processes[-1].send_signal(self.stop_signal)
            _wait_for_end(self._processes[-1:])
        self.kill()

    def restart(self):
        """Shuts down, unless killed already, and starts on the same ports and data."""
        self.shut_down()
        return self.start()

    def freeze(self):
        """Leaves connections open but unanswered, as a hung machine would."""
        self._signal(signal.SIGSTOP)

    def thaw(self):
        self._signal(signal.SIGCONT)

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.stop()

    @classmethod
    def attach(cls, folder):
        """The broker that another process started in `folder`."""
        state = json.loads((folder / "state.json").read_text())
        broker = cls()
        broker.folder, broker.ports = folder, state["ports"]
        for pid in state["pids"]:
            with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                process = psutil.Process(pid)
                # A process id may have been given to a stranger since.
                if Path(process.cwd()).is_relative_to(folder.resolve()):
                    broker._processes.append(process)
        return broker

    def _save(self):
        state = {"ports": self.ports, "pids": [process.pid for process in self._processes]}
        (self.folder / "state.json").write_text(json.dumps(state))

    def _start_keeper(self, owner):
        keeper = [sys.executable, "-m", "tests.brokers.keeper", self.name, self.folder, str(owner)]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        subprocess.run(keeper, cwd=CHECKOUT, start_new_session=True, check=True, **quiet)

    def _fill(self, text):
        return Template(str(text)).safe_substitute(self.ports, folder=self.folder)

    def _write_settings(self, name, defaults):
        lines = [f"{key} = {value}\n" for key, value in (defaults | self.settings).items()]
        (self.folder / name).write_text(self._fill("".join(lines)))

    def _run(self, command, **options):
        result = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, **options)
        if result.returncode:
            raise RuntimeError(f"could not set up {self.name}:\n{result.stdout}{result.stderr}")

    def _spawn(self, command, **options):
        with self.log.open("ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            child = subprocess.Popen(
                command, cwd=self.folder, start_new_session=True, **streams, **options
            )
        self._children.append(child)
        self._processes.append(psutil.Process(child.pid))
        self._save()

    def _signal(self, number):
        family = list(self._processes)
        for process in self._processes:
            with suppress(psutil.NoSuchProcess):
                family += process.children(recursive=True)
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        return family

    def _wait_until_ready(self):
        deadline = time.monotonic() + START_SECONDS
        while self.ready_line not in (log := self.log.read_text(errors="replace")):
            if not self.running or time.monotonic() > deadline:
                raise RuntimeError(f"{self.name} did not start; its log ends:\n{log[-4000:]}")
            time.sleep(0.1)


class JavaBroker(Broker):
    """A broker run from Maven artifacts. `java_options` go to its virtual machine."""

    artifacts: tuple[str, ...]

    def __init__(self, *, java_options=(), **options):
        super().__init__(**options)
        self.java_options = java_options

    @classmethod
    def jars(cls):
        """The folder of jars, clients included: `java -cp "FOLDER/*" Client.java`."""
        return maven_jars(cls.name, cls.artifacts)

    def _java(self, *arguments):
        options = ["-Xmx1g", "-XX:-UsePerfData", f"-Djava.io.tmpdir={self.folder}"]
        options += map(self._fill, self.java_options)
        return ["java", *options, "-cp", f"{self.jars()}/*", *arguments]


def _wait_for_end(processes):
    # psutil's own wait never returns for an orphan that nobody reaps, as in many containers.
    deadline = time.monotonic() + STOP_SECONDS
    while any(map(living, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)
