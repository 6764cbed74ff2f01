"""Listening sockets, and which front end serves each protocol."""

import logging
from collections.abc import Callable
from typing import Any

from OpenSSL import SSL
from twisted.internet import defer, endpoints, error, tcp
from twisted.protocols.tls import TLSMemoryBIOFactory

from proxy.admin import create_admin_site
from proxy.config import Config, ListenerConfig
from proxy.core.clock import reactor
from proxy.core.entrance import Entrance, LoginThrottle
from proxy.core.errors import Invalid
from proxy.frontends.amqp import AmqpFactory
from proxy.frontends.stomp import StompFactory
from proxy.registry import Registry
from proxy.service.http import create_http_site
from proxy.service.tls import Certificate, load_context

log = logging.getLogger(__name__)

FRONT_ENDS: dict[str, Callable[[Entrance, Registry], Any]] = {
    "stomp": lambda entrance, registry: StompFactory(entrance),
    "amqp": lambda entrance, registry: AmqpFactory(entrance),
    "http": create_http_site,
    "admin": lambda entrance, registry: create_admin_site(registry),
}

BACKLOG = 4096
_TWISTED_BACKLOG = 50


class _Binder:
    """The reactor as endpoints see it: with a long backlog, and ports that workers share."""

    def __init__(self, shared: bool) -> None:
        self._shared = shared

    def __getattr__(self, name: str) -> Any:
        return getattr(reactor(), name)

    def listenTCP(self, port: int, factory: Any, backlog: int, interface: str) -> Any:
        binding = tcp.makeBinding(interface, port, reuseAddress=True, reusePort=self._shared)
        return reactor().listenTCP(binding, factory, _longer(backlog))

    def listenSSL(self, port: int, factory: Any, contextFactory: Any, **options: Any) -> Any:
        return self.listenTCP(port, TLSMemoryBIOFactory(contextFactory, False, factory), **options)

    def listenUNIX(self, address: str, factory: Any, backlog: int, **options: Any) -> Any:
        return reactor().listenUNIX(address, factory, _longer(backlog), **options)


def _longer(backlog: int) -> int:
    return BACKLOG if backlog == _TWISTED_BACKLOG else backlog


class Listener:
    """Checked when made, with its certificate loaded, but not yet listening."""

    def __init__(self, config: Config, index: int, shared: bool = False) -> None:
        listener = config.listeners[index]
        self.config: ListenerConfig = listener.model_copy(
            update={"tenant": config.default_tenant(listener)}
        )
        self._key = f"listeners[{index}]"
        self._port: Any = None
        try:
            self._certificate = Certificate(load_context(listener.tls)) if listener.tls else None
            self._endpoint = endpoints.serverFromString(_Binder(shared), listener.endpoint)
        except Invalid as problem:
            raise Invalid(f"{self._key}.{problem}") from None
        except (OSError, SSL.Error, LookupError, TypeError, ValueError) as problem:
            raise Invalid(
                f"{self._key}.endpoint: {problem}; expected a Twisted server endpoint such as"
                ' "tcp:61613:interface=127.0.0.1"'
            ) from None

    async def start(self, registry: Registry, throttle: LoginThrottle) -> None:
        config, limits = self.config, registry.catalog.config.limits
        entrance = Entrance(registry.tenants, limits, throttle, config.tenant, config.dialect)
        factory = FRONT_ENDS[config.protocol](entrance, registry)
        if self._certificate:
            factory = TLSMemoryBIOFactory(self._certificate, False, factory)
        try:
            self._port = await self._endpoint.listen(factory)
        except (error.CannotListenError, OSError) as problem:
            reason = getattr(problem, "socketError", problem)
            raise Invalid(
                f"{self._key}.endpoint: cannot listen for {config.protocol} on {config.endpoint}:"
                f" {reason}; stop what has that port, or configure another"
            ) from None
        log.info("listening", extra={"protocol": config.protocol, "endpoint": config.endpoint})

    def renew_certificate(self, fresh: "Listener") -> None:
        if self._certificate and fresh._certificate:
            self._certificate.context = fresh._certificate.context

    async def stop(self) -> None:
        """Connections that are already made stay."""
        port, self._port = self._port, None
        if port is not None:
            await defer.maybeDeferred(port.stopListening)
