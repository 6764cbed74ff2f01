"""Brokers that several processes share, each started when first asked for."""

import os
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from . import KINDS
from .fetch import CACHE, Unavailable, locked


class Pool:
    """Notes in `folder` where its brokers live. They end with the process `owner`, if any."""

    def __init__(self, folder, owner):
        self.folder = folder
        self.owner = owner

    def find(self, name):
        """The pool's broker of this name, running or not, or None."""
        with suppress(FileNotFoundError):
            return KINDS[name].attach(Path(self._note(name).read_text()))
        return None

    def get(self, name):
        with locked(self.folder / f"{name}.lock"):
            broker = self.find(name)
            if not (broker and broker.running):
                self._stop(name)
                broker = KINDS[name]().start(self.owner)
                self._note(name).write_text(str(broker.folder))
            return broker

    def stop(self, names=KINDS):
        for name in names:
            with locked(self.folder / f"{name}.lock"):
                self._stop(name)

    def _stop(self, name):
        if broker := self.find(name):
            broker.stop()
        self._note(name).unlink(missing_ok=True)

    def _note(self, name):
        return self.folder / f"{name}.path"


# The brokers of `make brokers`.
STANDING = Pool(CACHE / "running", owner=None)


class _OnlyTheUrlsPort(dict):
    def __missing__(self, port_name):
        raise Unavailable(f"a broker given by URL has no known {port_name} port; unset the URL")


class External:
    """A broker that somebody else runs, of which only the URL is known."""

    def __init__(self, kind, url):
        self.name, self.url, self._kind = kind.name, url, kind
        first_host = urlsplit(url).netloc.split(",")[0]
        self.ports = _OnlyTheUrlsPort({kind.port_names[0]: urlsplit(f"//{first_host}").port})

    def jars(self):
        return self._kind.jars()


def url_variable(name):
    return f"MQPROXY_TEST_{name.upper()}_URL"


def obtain(name, pool):
    """The broker that the environment names, else that of `make brokers`, else the pool's."""
    if url := os.environ.get(url_variable(name)):
        return External(KINDS[name], url)
    standing = STANDING.find(name)
    return standing if standing and standing.running else pool.get(name)
