"""PostgreSQL, the control store of several proxies."""

import os
import pwd
import signal
import stat

from .base import Broker
from .fetch import CACHE, conda_program

SETTINGS = {"listen_addresses": "'127.0.0.1'", "port": "$sql", "unix_socket_directories": "''"}


class PostgreSQL(Broker):
    """`settings` are lines of postgresql.conf."""

    name = "postgresql"
    port_names = ("sql",)
    url_template = "postgresql://postgres@127.0.0.1:$sql/postgres"
    ready_line = "database system is ready to accept connections"
    stop_signal = signal.SIGINT  # SIGTERM would wait for every client to leave.

    def _configure(self):
        self._account, home = {}, CACHE
        if os.geteuid() == 0:
            # PostgreSQL refuses to run as root, and other users may not see into the checkout.
            nobody = pwd.getpwnam("nobody")
            self._account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            if not all(parent.stat().st_mode & stat.S_IXOTH for parent in CACHE.parents):
                home = self.folder
        self._programs = conda_program(home / self.name, "postgresql", "initdb").resolve().parent
        options = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-locale"]
        self._run([self._programs / "initdb", *options, "--no-sync", "data"], **self._account)
        self._write_settings("data/postgresql.auto.conf", SETTINGS)

    def _launch(self):
        self._spawn([self._programs / "postgres", "-D", "data"], **self._account)
