"""The settings that the core acts on. The configuration file and the admin API both fill them."""

import json
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt

from proxy.core.address import MAX_NAME_BYTES, RESERVED_PREFIX
from proxy.core.topology import (
    BUILT_IN_EXCHANGES,
    Binding,
    ExchangeSpec,
    Milliseconds,
    Model,
    QueueSpec,
)

DialectName = Literal["rabbitmq", "activemq", "artemis"]
MIB = 1024 * 1024


def declarable(name: str) -> str:
    """Settings are declared with no client's check, and a project's own token can change them."""
    if not 0 < len(name.encode()) <= MAX_NAME_BYTES or "\0" in name:
        raise ValueError(f"a name takes 1 to {MAX_NAME_BYTES} bytes, none of them NUL")
    if name.startswith(RESERVED_PREFIX):
        raise ValueError(f"names that start with {RESERVED_PREFIX} are the proxy's own")
    return name


def _declarable_exchange(name: str) -> str:
    if name.startswith("amq.") and name not in BUILT_IN_EXCHANGES:
        raise ValueError("names that start with amq. are reserved")
    return declarable(name)


def _storable(binding: Binding) -> Binding:
    try:
        json.dumps(binding.arguments)
    except TypeError:
        raise ValueError("an argument is a date or a time; put it in quotes") from None
    return binding


QueueName = Annotated[str, AfterValidator(declarable)]
ExchangeName = Annotated[str, AfterValidator(_declarable_exchange)]


class Limits(Model):
    """Limits on any one client or project, the same for every tenant."""

    frame_bytes: PositiveInt = 16 * MIB
    header_count: PositiveInt = 1000
    header_bytes: PositiveInt = 64 * 1024
    login_seconds: PositiveFloat = 10
    open_transactions: PositiveInt = 100
    transaction_bytes: PositiveInt = 128 * MIB
    subscriptions: PositiveInt = 10_000
    """For each connection; temporary queues count."""
    unconfirmed_bytes: PositiveInt = 16 * MIB
    """Past this, the proxy stops reading from the client until the backend catches up."""
    send_seconds: PositiveFloat = 60
    """How long a send, or any other request, waits for a backend that is away."""
    topic_buffer_bytes: PositiveInt = 32 * MIB
    slow_subscriber_seconds: PositiveFloat = 10
    """How long a topic subscriber may stay over its buffer. At four times the size it has none."""
    delay_ms: PositiveInt = 366 * 24 * 3600 * 1000
    bindings: PositiveInt = 250_000
    """For each tenant; a durable subscription has one."""
    users: PositiveInt = 10_000
    """That the admin API may add to a tenant."""
    profiles: PositiveInt = 10_000
    """A project's HTTP senders and receivers together."""


class Quotas(Model):
    """Limits on a tenant, in each proxy. None means no limit."""

    connections: PositiveInt | None = None
    subscriptions: PositiveInt | None = None
    destinations: PositiveInt | None = None
    messages_per_second: PositiveFloat | None = None
    disk_bytes: PositiveInt | None = None


class Redelivery(Model):
    """What happens when a consumer gives a message back."""

    limit: Annotated[int, Field(ge=0)] | None = None
    """Redeliveries before the message is dead-lettered."""
    delay_ms: Milliseconds = 0
    multiplier: Annotated[float, Field(ge=1, le=100)] = 2
    max_delay_ms: Milliseconds = 60_000


class UserSettings(Model):
    password: str | None = Field(default=None, repr=False)
    password_hash: str | None = Field(default=None, repr=False)
    """From `proxy.core.passwords`. With neither, only a client certificate logs the user in."""
    read: list[str] | None = None
    write: list[str] | None = None
    """Patterns, as in `proxy.core.permissions`. With neither list, everything is allowed."""
    dialect: DialectName | None = None


class TenantSettings(Model):
    backend: str
    dialect: DialectName = "rabbitmq"
    aliases: list[str] = []
    prefix: Annotated[str, Field(max_length=64, pattern=r"^[A-Za-z0-9._-]*$")] = ""
    users: dict[str, UserSettings] = {}
    anonymous: bool = False
    """Whether a login that names none of the users is let in, with every permission."""
    persistent: bool = True
    """Whether a message is durable when its sender does not say."""
    dead_letter_queue: QueueName | None = None
    """Catches what expires, overflows, is refused or cannot be routed, and has nowhere else."""
    redelivery: Redelivery = Redelivery()
    quotas: Quotas = Quotas()
    queues: dict[QueueName, QueueSpec] = {}
    exchanges: dict[ExchangeName, ExchangeSpec] = {}
    bindings: list[Annotated[Binding, AfterValidator(_storable)]] = []
