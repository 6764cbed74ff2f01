"""Rules between the parts of a configuration, whether they come from the file or the API."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from itertools import pairwise

from proxy.backends.urls import parse_url
from proxy.config.endpoint import is_loopback
from proxy.config.explain import key_path, suggest
from proxy.config.model import BackendConfig, Config
from proxy.core.errors import Conflict, Invalid
from proxy.core.settings import TenantSettings

Broker = tuple[str, int, str]
"""Host, port and virtual host."""

_USUAL_PORTS = {
    "amqp": 5672,
    "amqps": 5671,
    "activemq": 61613,
    "artemis": 61613,
    "kafka": 9092,
}


def brokers_of(backend: BackendConfig) -> set[Broker]:
    """The external brokers that a backend dials, each spelled one way."""
    if "://" not in backend.url or backend.scheme == "embedded":
        return set()
    url = parse_url(backend.url, _USUAL_PORTS.get(backend.scheme, 0))
    return {
        ("localhost" if is_loopback(host) else host, port, url.path or "/")
        for host, port in url.hosts
    }


def check_tenants(
    tenants: Mapping[str, TenantSettings],
    backends: Mapping[str, BackendConfig],
    also_on: Mapping[str, Collection[str]] = {},
) -> None:
    """`also_on` names further backends that a tenant is using, or may use."""
    _check_aliases(tenants)
    brokers = {}
    for name, backend in backends.items():
        try:
            brokers[name] = brokers_of(backend)
        except Invalid as error:
            raise Invalid(f"{key_path('backends', name)}.{error}") from None
    sharing: dict[Broker, dict[str, str]] = defaultdict(dict)
    for name, tenant in tenants.items():
        for used in (tenant.backend, *also_on.get(name, ())):
            if used not in backends:
                raise Invalid(
                    f"{key_path('tenants', name, 'backend')}: there is no backend {used!r};"
                    f" {suggest(used, backends)}"
                )
            for broker in brokers[used]:
                sharing[broker][name] = used
    for users in sharing.values():
        # Sorted, a prefix stands right before one that it begins, if there is any.
        for short, long in pairwise(sorted(users, key=lambda name: tenants[name].prefix)):
            if tenants[long].prefix.startswith(tenants[short].prefix):
                raise Conflict(
                    f"{key_path('tenants', short, 'prefix')}: {short} and {long} would see each"
                    f" other's queues on {users[short]}, as the prefix {tenants[short].prefix!r}"
                    f" begins {tenants[long].prefix!r}; give each its own, such as '{short}.'"
                )


def _check_aliases(tenants: Mapping[str, TenantSettings]) -> None:
    owners = {name: name for name in tenants}
    for name, tenant in tenants.items():
        for alias in tenant.aliases:
            if owners.setdefault(alias, name) != name:
                raise Conflict(
                    f"{key_path('tenants', name, 'aliases')}: {alias!r} already leads to the"
                    f" tenant {owners[alias]}; remove it from one of them"
                )


def check_listeners(config: Config) -> None:
    for index, listener in enumerate(config.listeners):
        key = key_path("listeners", index)
        if listener.tenant is not None and listener.tenant not in config.tenants:
            raise Invalid(
                f"{key}.tenant: there is no tenant {listener.tenant!r};"
                f" {suggest(listener.tenant, config.tenants)}"
            )
        if any(listener.endpoint == other.endpoint for other in config.listeners[:index]):
            raise Invalid(f"{key}.endpoint: an earlier listener has it; choose another port")
        if listener.protocol == "admin" or listener.place.is_loopback:
            continue
        for name in [listener.tenant] if listener.tenant else config.tenants:
            if not (config.tenants[name].users or config.tenants[name].anonymous):
                raise Invalid(
                    f"{key}.endpoint: other machines can reach it, but the tenant {name} has no"
                    f" users; add [{key_path('tenants', name)}.users.NAME], set anonymous = true"
                    " on the tenant, or add :interface=127.0.0.1"
                )
