"""Turning RabbitMQ's exported definitions into tenants, and saying what stays behind."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pydantic import BaseModel, ValidationError

from proxy.config.explain import explain
from proxy.config.model import TenantConfig, UserConfig
from proxy.core.errors import Invalid
from proxy.core.passwords import from_rabbitmq
from proxy.core.settings import declarable
from proxy.core.topology import (
    BUILT_IN_EXCHANGES,
    QUEUE_ARGUMENTS,
    Binding,
    ExchangeSpec,
    QueueSpec,
)


class _Item(BaseModel):
    name: str = ""
    vhost: str = "/"


class _User(_Item):
    password_hash: str | None = None
    hashing_algorithm: str | None = None
    limits: dict[str, Any] = {}


class _Permission(_Item):
    user: str
    configure: str = ""
    read: str = ""
    write: str = ""


class _Declared(_Item):
    type: str = ""
    durable: bool = True
    auto_delete: bool = False
    internal: bool = False
    arguments: dict[str, Any] = {}


class _Binding(_Item):
    source: str
    destination: str
    destination_type: str = "queue"
    routing_key: str = ""
    arguments: dict[str, Any] = {}


class Definitions(BaseModel):
    vhosts: list[_Item] = [_Item(name="/")]
    """The export of one virtual host lists none."""
    users: list[_User] = []
    permissions: list[_Permission] = []
    topic_permissions: list[_Permission] = []
    queues: list[_Declared]
    exchanges: list[_Declared] = []
    bindings: list[_Binding] = []
    policies: list[_Item] = []
    parameters: list[_Item] = []


def parse_definitions(data: bytes) -> Definitions:
    try:
        return Definitions.model_validate_json(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        fault = "it is not UTF-8"
    except ValidationError as error:
        fault = ": ".join(filter(None, explain(error, Definitions)[0]))
    raise Invalid(f"{fault}; expected what `rabbitmqctl export_definitions` writes")


def tenant_name(vhost: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]+", "-", vhost).strip("-")[:60] or "root"


class Import:
    """`backends` gives the backend of each virtual host that is to be taken."""

    def __init__(self, definitions: Definitions, backends: Mapping[str, str]) -> None:
        self.tenants: dict[str, TenantConfig] = {}
        self.left_behind: list[str] = []
        self._all = definitions
        sharing = Counter(backends.values())
        for vhost, backend in backends.items():
            name, self._vhost = tenant_name(vhost), vhost
            if name in self.tenants:
                raise Invalid(f"two virtual hosts would both become the tenant {name}")
            queues, exchanges = self._queues(), self._exchanges()
            self.tenants[name] = TenantConfig(
                backend=backend,
                aliases=[] if name == vhost else [vhost],
                prefix=f"{name}." if sharing[backend] > 1 else "",
                anonymous=False,
                users=self._users(),
                queues=queues,
                exchanges=exchanges,
                bindings=self._bindings(queues, exchanges | BUILT_IN_EXCHANGES),
            )
            for policy in self._here(definitions.policies):
                self._note(f"policy {policy.name}", "give its queues those arguments instead")
            for parameter in self._here(definitions.parameters):
                self._note(f"parameter {parameter.name}", "shovels, federation and limits stay")

    def _here(self, items: list[Any]) -> list[Any]:
        return [item for item in items if item.vhost == self._vhost]

    def _note(self, what: str, why: str) -> None:
        self.left_behind.append(f"{self._vhost}: {what}: {why}")

    @contextmanager
    def _or_leave(self, what: str) -> Iterator[None]:
        try:
            yield
        except ValidationError as error:
            first = error.errors()[0]
            self._note(what, f"{first['loc'][0]}: {first['msg']}")
        except (Invalid, ValueError) as error:
            self._note(what, str(error))

    def _users(self) -> dict[str, UserConfig]:
        users, known = {}, {user.name: user for user in self._all.users}
        restricted = {each.user for each in self._here(self._all.topic_permissions)}
        for allowed in self._here(self._all.permissions):
            name = allowed.user
            with self._or_leave(f"user {name}"):
                if name in restricted:
                    raise Invalid("without its topic permissions it would be allowed too much")
                users[name] = _user(known.get(name), allowed)
                if known[name].limits:
                    self._note(f"the limits of user {name}", "quotas are set for a whole tenant")
                if allowed.configure not in (".*", "^.*$", "^.*"):
                    why = "a user may declare whatever it may read or write"
                    self._note(f"the configure permission of user {name}", why)
        return users

    def _queues(self) -> dict[str, QueueSpec]:
        queues = {}
        for queue in self._here(self._all.queues):
            with self._or_leave(f"queue {queue.name}"):
                queues[declarable(queue.name)] = QueueSpec.from_arguments(
                    queue.arguments, durable=queue.durable, auto_delete=queue.auto_delete
                )
                for name in sorted(queue.arguments.keys() - QUEUE_ARGUMENTS.keys()):
                    self._note(f"argument {name} of queue {queue.name}", "it is not supported")
        return queues

    def _exchanges(self) -> dict[str, ExchangeSpec]:
        exchanges = {}
        for exchange in self._here(self._all.exchanges):
            if exchange.name and not exchange.name.startswith("amq."):
                with self._or_leave(f"exchange {exchange.name}"):
                    settings = exchange.model_dump(include=set(ExchangeSpec.model_fields))
                    alternate = exchange.arguments.get("alternate-exchange")
                    exchanges[declarable(exchange.name)] = ExchangeSpec(
                        **settings, alternate_exchange=alternate
                    )
                    for name in sorted(exchange.arguments.keys() - {"alternate-exchange"}):
                        what = f"argument {name} of exchange {exchange.name}"
                        self._note(what, "it is not supported")
        return exchanges

    def _bindings(self, queues: Mapping[str, Any], exchanges: Mapping[str, Any]) -> list[Binding]:
        bindings = []
        for each in self._here(self._all.bindings):
            to_exchange = each.destination_type == "exchange"
            with self._or_leave(f"binding {each.source} -> {each.destination}"):
                destinations = exchanges if to_exchange else queues
                if each.source not in exchanges or each.destination not in destinations:
                    raise Invalid("one of its ends is not carried over")
                bindings.append(
                    Binding(
                        exchange=each.source,
                        destination=each.destination,
                        key=each.routing_key,
                        arguments=each.arguments,
                        to_exchange=to_exchange,
                    )
                )
        return bindings


def _user(user: _User | None, allowed: _Permission) -> UserConfig:
    if user is None or not user.password_hash:
        raise Invalid("it has no password in the file")
    algorithm = (user.hashing_algorithm or "md5").removeprefix("rabbit_password_hashing_")
    read, write = ([f"re:{rule}"] if rule else [] for rule in (allowed.read, allowed.write))
    password_hash = from_rabbitmq(algorithm, user.password_hash)
    UserConfig(read=read, write=write)  # so that a pattern is known to compile before it is tried
    if write and re.search(allowed.write, "amq.default"):
        write.append("/queue/*")  # on RabbitMQ, the default exchange reaches every queue
    return UserConfig(password_hash=password_hash, read=read, write=write)
