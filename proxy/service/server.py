"""One running proxy: its store, tenants and listeners."""

import logging
import signal
from pathlib import Path

from twisted.internet.defer import DeferredLock

from proxy import __version__
from proxy.admin.observer import RELOAD, Observer, group_of
from proxy.config import load_config
from proxy.config.load import blaming
from proxy.core.clock import gather, reactor, spawn
from proxy.core.entrance import LoginThrottle
from proxy.core.errors import Conflict, Invalid, ProxyError
from proxy.process import raise_open_files_limit, tune
from proxy.registry import Registry
from proxy.service.listeners import Listener
from proxy.service.logs import configure_logs
from proxy.store import create_store

log = logging.getLogger(__name__)

_NEED_RESTART = ("data_dir", "control_store", "limits")


class Server:
    def __init__(self, file: Path | None, workers: int = 1) -> None:
        """Reads the file, and raises `Invalid` for a bad one. Opens nothing."""
        self._file = file
        self._shared = workers > 1
        config = load_config(file)
        with blaming(file):
            if self._shared and config.control_store is None:
                raise Invalid('control_store: several workers need one, as "postgresql://..."')
            self._store = create_store(config.control_store, config.data_dir)
            self._listeners = [
                Listener(config, index, self._shared) for index in range(len(config.listeners))
            ]
        self.registry = Registry(config, self._store, workers)
        self._throttle = LoginThrottle()
        self._lock = DeferredLock()

    async def start(self) -> None:
        """Call `stop` afterwards, even if this fails."""
        configure_logs(self.registry.catalog.config.log)
        raise_open_files_limit()
        signal.signal(signal.SIGHUP, lambda *_: reactor().callFromThread(self._on_hangup))
        async with self._lock:
            await self._store.open()
            with blaming(self._file):
                await self.registry.start()
                Observer(self.registry).start()
                self._store.answer(RELOAD, self._on_reload_request)
                tune()
                for listener in self._listeners:
                    await listener.start(self.registry, self._throttle)
        log.info("ready", extra={"version": __version__, "proxy": self._store.proxy_id})

    async def stop(self) -> None:
        async with self._lock:
            await gather(listener.stop() for listener in self._listeners)
            await self.registry.stop()
            await self._store.close()

    async def reload(self) -> None:
        """Read the file and the certificates again. If anything is refused, nothing changes."""
        async with self._lock:
            config, running = load_config(self._file), self.registry.catalog.config
            with blaming(self._file):
                for key in _NEED_RESTART:
                    if getattr(config, key) != getattr(running, key):
                        raise Conflict(f"{key}: a change here needs a restart")
                fresh = [Listener(config, n, self._shared) for n in range(len(config.listeners))]
                await self.registry.check_config(config)
                await self._replace_listeners(fresh)
                configure_logs(config.log)
                await self.registry.reconfigure(config)
        log.info("reloaded")

    async def _replace_listeners(self, fresh: list[Listener]) -> None:
        running = {listener.config: listener for listener in self._listeners}
        added = [listener for listener in fresh if listener.config not in running]
        removed = [running[key] for key in running.keys() - {each.config for each in fresh}]
        try:
            await self._swap(removed, added)
        except ProxyError:
            await self._swap(added, removed)
            raise
        self._listeners = [running.get(listener.config, listener) for listener in fresh]
        for listener, renewed in zip(self._listeners, fresh, strict=True):
            listener.renew_certificate(renewed)

    async def _swap(self, old: list[Listener], new: list[Listener]) -> None:
        await gather(listener.stop() for listener in old)
        for listener in new:
            await listener.start(self.registry, self._throttle)

    async def _on_reload_request(self, group: str) -> None:
        if group == group_of(self.registry):
            await self.reload()

    def _on_hangup(self) -> None:
        spawn(self._reload_and_log())

    async def _reload_and_log(self) -> None:
        try:
            await self.reload()
        except ProxyError as error:
            log.error("reload refused", extra={"reason": str(error)})
