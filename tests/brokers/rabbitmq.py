"""RabbitMQ with its STOMP, Web STOMP and management plugins."""

import os

from .base import Broker
from .fetch import CACHE, conda_program

PLUGINS = "[rabbitmq_stomp, rabbitmq_web_stomp, rabbitmq_management]."
SETTINGS = {
    "listeners.tcp.1": "127.0.0.1:$amqp",
    "stomp.listeners.tcp.1": "127.0.0.1:$stomp",
    "stomp.tcp_listen_options.nodelay": "true",
    "stomp.tcp_listen_options.backlog": 4096,
    "web_stomp.tcp.ip": "127.0.0.1",
    "web_stomp.tcp.port": "$web_stomp",
    "management.tcp.ip": "127.0.0.1",
    "management.tcp.port": "$management",
}


class RabbitMQ(Broker):
    """`settings` are lines of rabbitmq.conf."""

    name = "rabbitmq"
    port_names = ("amqp", "stomp", "web_stomp", "management", "epmd", "distribution")
    url_template = "amqp://guest:guest@127.0.0.1:$amqp/%2F"
    ready_line = "Server startup complete"

    def _configure(self):
        self._write_settings("rabbitmq.conf", SETTINGS)
        (self.folder / "enabled_plugins").write_text(PLUGINS)

    def _launch(self):
        server = conda_program(CACHE / self.name, "rabbitmq-server=4", "rabbitmq-server")
        # conda's entry is a wrapper that moves the server's home and data into the shared cache.
        unwrapped = server.resolve().with_name("rabbitmq-server")
        environment = os.environ | {
            "PATH": f"{server.parent}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(self.folder),
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(self.ports["epmd"]),
            "ERL_AFLAGS": "-kernel inet_dist_use_interface {127,0,0,1}",
            "RABBITMQ_NODENAME": f"rabbit{self.ports['amqp']}@localhost",
            "RABBITMQ_DIST_PORT": str(self.ports["distribution"]),
            "RABBITMQ_CONF_ENV_FILE": str(self.folder / "rabbitmq-env.conf"),
            "RABBITMQ_CONFIG_FILE": str(self.folder / "rabbitmq.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.folder / "enabled_plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.folder / "data"),
            "RABBITMQ_LOG_BASE": str(self.folder),
            "RABBITMQ_LOGS": "-",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+sbwt none +sbwtdcpu none +sbwtdio none",
            # Makes the script become the server, so that signals reach it.
            "RUNNING_UNDER_SYSTEMD": "true",
        }
        # Left to itself, Erlang starts a port mapper that outlives the broker.
        self._spawn(["epmd"], env=environment)
        self._spawn([unwrapped], env=environment)
