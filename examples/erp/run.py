"""Start a proxy and the worker, place some orders, and change the broker in the middle."""

import argparse
import json
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from threading import Thread

from caller import OWN_QUEUE, Caller
from worker import FAILURES

MQPROXY = [sys.executable, "-m", "proxy"]
CONFIG = """
listeners = [
    {{ protocol = "stomp", endpoint = "tcp:{stomp}:interface=127.0.0.1" }},
    {{ protocol = "amqp", endpoint = "tcp:{amqp}:interface=127.0.0.1" }},
    {{ protocol = "admin", endpoint = "tcp:{admin}:interface=127.0.0.1" }},
]

[backends]
old.url = {old}
new.url = {new}

[tenants.erp]
backend = "old"
prefix = "erp-{run}."
users.guest.password = "guest"
"""


def free_ports(*names: str) -> dict[str, int]:
    with ExitStack() as held:
        sockets = {
            name: held.enter_context(socket.create_server(("127.0.0.1", 0))) for name in names
        }
        return {name: each.getsockname()[1] for name, each in sockets.items()}


@contextmanager
def running(*command: str | Path) -> Iterator[None]:
    """Start a program, and wait until it says that it is ready."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        try:
            said = ""
            while "ready" not in (line := process.stdout.readline()).split():
                if not line:
                    sys.exit(said)
                said += line
            Thread(target=process.stdout.read, daemon=True).start()
            yield
        finally:
            process.terminate()


def show(caller: Caller, config: Path) -> None:
    print("Synchronous: the answer comes on the temp queue")
    print("  order 1:", caller.call("1", "gear", 2))

    print("Asynchronous: only a receipt comes on the temp queue")
    print("  order 2:", caller.call("2", "bolt", 50, wait=False))

    print("A failure: the caller is told, and so is the error exchange")
    print("  order 3:", caller.call("3", "unicorn", 1))

    print("Switching brokers, while orders go on and both clients stay connected")
    command = [*MQPROXY, "switch", "erp", "new", "--config", config]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as switch:
        calls = 0
        while switch.poll() is None:
            calls += 1
            if caller.call(f"4.{calls}", "bolt", calls).get("total") != 2 * calls:
                sys.exit("a wrong answer")
    if switch.returncode:
        sys.exit("the switch failed")
    subprocess.run([*command, "--finish"], stdout=subprocess.DEVNULL, check=True)
    print(f"  {calls} orders were answered meanwhile")

    print("On the new broker")
    print("  order 5:", caller.call("5", "gear", 1))
    for queue in (OWN_QUEUE, FAILURES):
        for number, content in caller.collect(queue, 1):
            print(f"  order {number}, from {queue}:", content)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", nargs="?", default="embedded:", help="the backend URL to start on")
    parser.add_argument("new", nargs="?", default="embedded:", help="the backend URL to move to")
    urls = {name: json.dumps(url) for name, url in vars(parser.parse_args()).items()}
    ports = free_ports("stomp", "amqp", "admin")
    worker = Path(__file__).with_name("worker.py")
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "mqproxy.toml")
        config.write_text(CONFIG.format(run=secrets.token_hex(4), **ports, **urls))
        with (
            running(*MQPROXY, "run", "--config", config),
            running(sys.executable, worker, f"amqp://guest:guest@127.0.0.1:{ports['amqp']}/erp"),
        ):
            caller = Caller(ports["stomp"])
            show(caller, config)
            caller.close()


if __name__ == "__main__":
    main()
