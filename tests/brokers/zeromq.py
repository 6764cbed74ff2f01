"""The project's own ZeroMQ hub."""

import sys

from .base import Broker


class ZeroMQ(Broker):
    """`arguments` are added to the hub's command line, with `$name` filled in as in a setting."""

    name = "zeromq"
    port_names = ("hub",)
    url_template = "zeromq://127.0.0.1:$hub"
    ready_line = "the hub is listening"

    def __init__(self, *, arguments=(), **options):
        super().__init__(**options)
        self.arguments = arguments

    def _launch(self):
        arguments = ["--bind", "tcp://127.0.0.1:$hub", "--data-dir", "data", *self.arguments]
        self._spawn([sys.executable, "-m", "proxy.backends.zeromq", *map(self._fill, arguments)])
