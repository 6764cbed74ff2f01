"""Queues, exchanges and bindings as plain values."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from proxy.core.errors import Invalid
from proxy.core.message import plain

MAX_MILLISECONDS = 10 * 365 * 24 * 3600 * 1000
Count = Annotated[int, Field(ge=0, lt=2**63)]
Milliseconds = Annotated[int, Field(ge=0, le=MAX_MILLISECONDS)]
Name = Annotated[str, Field(max_length=255)]


class Model(BaseModel):
    """Immutable, and strict about unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)


class QueueSpec(Model):
    durable: bool = True
    auto_delete: bool = False
    exclusive: bool = False
    # Each field below is a queue argument: `max_length` is `x-max-length`.
    message_ttl: Milliseconds | None = None
    expires: Annotated[Milliseconds, Field(gt=0)] | None = None
    max_length: Count | None = None
    max_length_bytes: Count | None = None
    overflow: Literal["drop-head", "reject-publish", "reject-publish-dlx"] | None = None
    max_priority: Annotated[int, Field(ge=0, le=255)] | None = None
    dead_letter_exchange: Name | None = None
    dead_letter_routing_key: Name | None = None
    single_active_consumer: bool | None = None
    delivery_limit: Count | None = None
    queue_type: Literal["classic", "quorum"] | None = None

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], **flags: bool) -> Self:
        """Read the `x-` arguments among `arguments`, ignoring everything else."""
        fields = {
            QUEUE_ARGUMENTS[k]: plain(v) for k, v in arguments.items() if k in QUEUE_ARGUMENTS
        }
        try:
            spec = cls.model_validate(fields | flags)
        except ValidationError as error:
            first = error.errors()[0]
            raise Invalid(f"{argument_name(str(first['loc'][0]))}: {first['msg']}") from None
        if spec.dead_letter_routing_key is not None and spec.dead_letter_exchange is None:
            raise Invalid("x-dead-letter-routing-key needs x-dead-letter-exchange")
        return spec

    @property
    def needs_sweeping(self) -> bool:
        """Whether its arguments act on messages even when nobody is consuming."""
        limits = (self.message_ttl, self.max_length, self.max_length_bytes)
        return limits != (None, None, None) or self.dead_letter_exchange is not None

    def arguments(self) -> dict[str, Any]:
        values = {name: getattr(self, field) for name, field in QUEUE_ARGUMENTS.items()}
        return {name: value for name, value in values.items() if value is not None}


def argument_name(field: str) -> str:
    return ("" if field in QUEUE_FLAGS else "x-") + field.replace("_", "-")


QUEUE_FLAGS = ("durable", "auto_delete", "exclusive")
QUEUE_ARGUMENTS = {argument_name(f): f for f in QueueSpec.model_fields if f not in QUEUE_FLAGS}
PLAIN_QUEUE = QueueSpec()

ExchangeType = Literal["direct", "topic", "fanout", "headers"]


class ExchangeSpec(Model):
    type: ExchangeType = "direct"
    durable: bool = True
    auto_delete: bool = False
    internal: bool = False
    alternate_exchange: Name | None = None


BUILT_IN_EXCHANGES = {
    "amq.direct": ExchangeSpec(type="direct"),
    "amq.fanout": ExchangeSpec(type="fanout"),
    "amq.headers": ExchangeSpec(type="headers"),
    "amq.match": ExchangeSpec(type="headers"),
    "amq.topic": ExchangeSpec(type="topic"),
}


class Binding(Model):
    """Sends an exchange's matching messages on to a queue, or to another exchange."""

    exchange: Name
    destination: Name
    key: Name = ""
    arguments: dict[str, Any] = {}
    """For a headers exchange: the headers to match, and `x-match`. Plain JSON values."""
    to_exchange: bool = False

    @property
    def id(self) -> str:
        return hashlib.sha256(json.dumps(self.model_dump(), sort_keys=True).encode()).hexdigest()[
            :32
        ]
