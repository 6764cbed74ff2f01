"""The server as a Twisted service, and the two ways to launch it."""

import atexit
import logging
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from twisted.application.service import Service
from twisted.internet.asyncioreactor import AsyncioSelectorReactor
from twisted.internet.defer import Deferred
from twisted.internet.error import ReactorNotRunning
from twisted.python import usage

from proxy.core.clock import deferred, reactor, spawn
from proxy.core.errors import ProxyError
from proxy.service.logs import capture_twisted_logs
from proxy.service.server import Server

log = logging.getLogger(__name__)


class ProxyService(Service):
    def __init__(self, server: Server) -> None:
        self._server = server

    def startService(self) -> None:
        Service.startService(self)
        reactor().callWhenRunning(lambda: spawn(self._start()))

    async def _start(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: reactor().callFromThread(_stop_once))
        try:
            await self._server.start()
            return
        except ProxyError as error:
            print(f"Error: {error}", file=sys.stderr, flush=True)
        except Exception:
            log.exception("cannot start")
        atexit.register(os._exit, 1)  # twistd gives a service no other say in its exit status
        _stop_once()

    def stopService(self) -> Deferred[None]:
        Service.stopService(self)
        return deferred(self._server.stop()).addCallback(lambda _: log.info("stopped"))


def _stop_once() -> None:
    """Twisted's own handler logs a traceback for a signal that comes while we are stopping."""
    with suppress(ReactorNotRunning):
        reactor().stop()


def serve(server: Server) -> None:
    """Run until SIGTERM or SIGINT."""
    service = ProxyService(server)
    capture_twisted_logs()
    service.startService()
    reactor().addSystemEventTrigger("before", "shutdown", service.stopService)
    reactor().run()


class Options(usage.Options):
    optParameters = [["config", "c", None, "The configuration file.", Path]]


def makeService(options: Any) -> ProxyService:
    if isinstance(reactor(), AsyncioSelectorReactor):  # it has no turns for `soon` to follow
        sys.exit("Error: mqproxy cannot run on the asyncio reactor; leave out --reactor")
    try:
        file = options["config"] or os.environ.get("MQPROXY_CONFIG")
        return ProxyService(Server(Path(file) if file else None))
    except ProxyError as error:
        sys.exit(f"Error: {error}")
