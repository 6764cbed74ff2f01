"""ZeroMQ has no broker, so here are both halves: the hub, and the backend that dials it."""

from proxy.backends.urls import parse_options, parse_url
from proxy.backends.zeromq.backend import ZeroMQBackend
from proxy.backends.zeromq.curve import ClientOptions
from proxy.backends.zeromq.protocol import DEFAULT_PORT
from proxy.core.backend import Backend, BackendContext
from proxy.core.errors import Invalid


def create(context: BackendContext) -> Backend:
    url = parse_url(context.url, DEFAULT_PORT)
    if url.username is not None or url.path or len(url.hosts) > 1:
        raise Invalid("url: expected zeromq://host:port; a hub knows its clients by their keys")
    keys = parse_options(ClientOptions, context).load(context.config_dir)
    return ZeroMQBackend(*url.hosts[0], keys, context.prefix, context.replies)
