"""Gives each measurement a proxy of its own, and watches what that proxy uses."""

import shutil
import time
from contextlib import contextmanager
from itertools import count

import psutil

from tests.support.proxy import Proxy, tenant

from ..messages import RUN
from ..servers import Servers

MIB = 1024 * 1024


class WatchedProxy(Proxy):
    def port(self, tenant="main"):
        return self.ports[tenant]

    def resident(self):
        return psutil.Process(self.pid).memory_info().rss

    def cpu_seconds(self):
        # Linux's clock for another process. What psutil reads moves in steps of 10 ms.
        return time.clock_gettime(~self.pid << 3 | 2)

    def connections_to(self, port):
        sockets = psutil.Process(self.pid).net_connections("tcp")
        return sum(1 for each in sockets if each.raddr and each.raddr.port == port)


class Stage(Servers):
    def __init__(self, quick=1):
        super().__init__()
        self._quick = quick
        self._serial = count()

    def sized(self, full):
        return max(round(full / self._quick), 1)

    def urls(self, *backends):
        return {name: self._url(name) for name in backends}

    @contextmanager
    def proxy(self, urls=None, tenants=None, limits=None):
        """Each tenant has a STOMP listener of its own, and starts on the first of `urls`."""
        urls, tenants = urls or self.urls("embedded"), tenants or {"main": {}}
        config = {
            "backends": {name: {"url": url} for name, url in urls.items()},
            "limits": limits or {},
            "tenants": {
                name: tenant(next(iter(urls)), prefix=f"{RUN}t{next(self._serial)}.", **settings)
                for name, settings in tenants.items()
            },
        }
        listeners = [{"protocol": "stomp", "name": name, "tenant": name} for name in tenants]
        folder = self._folder / f"proxy{next(self._serial)}"
        with WatchedProxy(config, folder, [*listeners, "admin"]) as proxy:
            yield proxy
        shutil.rmtree(folder)
