"""ActiveMQ Classic and Artemis, over STOMP."""

from proxy.backends.activemq.artemis import Artemis
from proxy.backends.activemq.backend import ActiveMQBackend, Options
from proxy.backends.activemq.classic import Classic
from proxy.backends.urls import parse_options, parse_url
from proxy.core.backend import Backend, BackendContext
from proxy.core.errors import Invalid


def create(context: BackendContext) -> Backend:
    secure = context.url.startswith(("activemqs:", "artemiss:"))
    url = parse_url(context.url, default_port=61614 if secure else 61613)
    options = parse_options(Options, context)
    if not secure and (options.ca_file or options.cert_file or options.key_file):
        raise Invalid(f"url: TLS files are given, so it should start with {url.scheme}s://")
    if any(char in f"{url.username}{url.password}" for char in "\r\n\0"):
        raise Invalid("url: STOMP cannot carry a line end or a NUL in a login")
    flavour = Artemis if url.scheme.startswith("artemis") else Classic
    return ActiveMQBackend(context, url, options, secure, flavour(context.prefix))
