"""Several proxies on the same ports, each a process of its own."""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence

log = logging.getLogger(__name__)

_SIGNALS = {signal.SIGCHLD, signal.SIGHUP, signal.SIGINT, signal.SIGTERM}
_REFUSED_TO_START = 1
_START_SECONDS = 30
_RESTART_SECONDS = 1


def supervise(arguments: Sequence[str], count: int) -> int:
    """Run workers until told to stop, replacing any that dies. Returns the exit status."""

    def spawn() -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", "proxy", *arguments]
        return subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0)

    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    started, workers = time.monotonic(), [spawn() for _ in range(count)]
    try:
        while (received := signal.sigwait(_SIGNALS)) in (signal.SIGCHLD, signal.SIGHUP):
            for index, worker in enumerate(workers):
                if received == signal.SIGHUP:
                    worker.send_signal(received)
                if (status := worker.poll()) is not None:
                    if status == _REFUSED_TO_START and time.monotonic() - started < _START_SECONDS:
                        return status
                    log.error("worker died", extra={"pid": worker.pid, "status": status})
                    time.sleep(_RESTART_SECONDS)
                    workers[index] = spawn()
        return 0
    finally:
        for worker in workers:
            worker.terminate()
        for worker in workers:
            worker.wait()


def become_worker() -> None:
    """Hear signals again, and stop when the supervisor is gone, which closes our input."""

    def watch() -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
    threading.Thread(target=watch, name="supervisor", daemon=True).start()
