"""What the API takes and gives."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    Json,
    PlainSerializer,
    StrictBool,
    model_validator,
)
from pydantic.alias_generators import to_camel

from proxy.core.message import OWN_PREFIX, PROPERTIES, as_text
from proxy.core.topology import MAX_MILLISECONDS, ExchangeType, Milliseconds, Model

Role = Literal["senders", "receivers"]
BATCH_MESSAGES = 10_000

_LARGEST = 2**63 - 1
_NUMERIC_HEADERS = {"expiration": MAX_MILLISECONDS, "priority": 255, "timestamp": _LARGEST}
_HEADERS_WITH_FIELDS = {"x-delay": "delay", "reply-to": "replyQueue"}


def _check_headers(headers: dict[str, Any]) -> dict[str, Any]:
    for name, value in headers.items():
        if not 0 < len(name.encode()) <= 255:
            raise ValueError("a header's name takes 1 to 255 bytes")
        if name.startswith(OWN_PREFIX):
            raise ValueError(f"names that start with {OWN_PREFIX} are reserved")
        if name in _HEADERS_WITH_FIELDS:
            raise ValueError(f"{name} is no header here; use {_HEADERS_WITH_FIELDS[name]}")
        if name in PROPERTIES:
            headers[name] = _check_property(name, as_text(value))
    return headers


def _check_property(name: str, text: str) -> str:
    if name == "persistent" and text not in ("true", "false"):
        raise ValueError("persistent is true or false")
    if (most := _NUMERIC_HEADERS.get(name)) is not None and not (
        text.isascii() and text.isdecimal() and len(text) < 20 and int(text) <= most
    ):
        raise ValueError(f"{name} is a whole number from 0 to {most}")
    return text


def _check_value(value: Any) -> Any:
    if isinstance(value, str) or (isinstance(value, int | float) and abs(value) <= _LARGEST):
        return value
    raise ValueError("expected text, true, false, or a number that fits in 64 bits")


Name = Annotated[str, Field(min_length=1, max_length=255)]
HeaderValue = Annotated[
    Any,
    AfterValidator(_check_value),
    Field(json_schema_extra={"type": ["string", "number", "boolean"]}),
]
Headers = Annotated[dict[str, HeaderValue], AfterValidator(_check_headers)]


class Shape(Model):
    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True)


# Profiles


class QueueChoice(Shape):
    queue: Name


class StrategyChoice(Shape):
    strategy: ExchangeType
    exchange: Name | None = Field(None, description="Made if it is missing.")
    routing_key: Name | None = Field(None, description="Without it, the queue's name.")
    headers: Headers = Field({}, description="Added by a sender; matched by a receiver.")


class BrokerChoice(Shape):
    broker: str | None = Field(description="Null, or the project's own, to follow the project.")


class PersistenceChoice(Shape):
    persistence_time: Milliseconds = Field(description="How long a receiver's messages are kept.")


class Settings(QueueChoice, StrategyChoice):
    username: Annotated[str, Field(min_length=1, max_length=100, pattern=r"^[^:\x00-\x1f]+$")]
    broker: str | None = Field(None, description="Null if it follows its project.")
    persistence_time: Milliseconds = 0


class Registration(Settings):
    password: Annotated[str, Field(min_length=1, max_length=1024, repr=False)]


class ProfileView(Settings):
    id: str
    project: str


class Profile(ProfileView):
    """As it is stored."""

    role: Role
    password_hash: str = Field(repr=False)

    def view(self) -> ProfileView:
        return ProfileView.model_validate(self.model_dump(exclude={"role", "password_hash"}))


# Logging in


class Login(Shape):
    project: str


class Renewal(Shape):
    refresh_token: str


class Tokens(Shape):
    id: str = Field(description="The profile's.")
    access_token: str
    refresh_token: str
    expires_in: int = Field(description="Seconds that the access token lasts.")


# Sending


class Placing(Shape):
    """Whatever is left out is as in the profile."""

    queue: Name | None = None
    strategy: ExchangeType | None = None
    exchange: Name | None = None
    routing_key: Name | None = None
    delay: Milliseconds = 0
    in_reply_to: str | None = Field(None, description="A received message's `replyTo`.")
    reply_queue: Name | None = Field(None, description="Where an answer is to be sent.")

    @model_validator(mode="after")
    def _has_one_place(self) -> Self:
        if self.in_reply_to and (self.queue or self.strategy or self.exchange or self.routing_key):
            raise ValueError("inReplyTo goes without queue, strategy, exchange and routingKey")
        return self


class Outgoing(Placing):
    data: Any = Field(description="A string goes as text, and anything else as JSON.")
    headers: Headers | None = None


class Batch(Shape):
    messages: Annotated[list[Outgoing], Field(min_length=1, max_length=BATCH_MESSAGES)]


class Question(Outgoing):
    timeout: Annotated[int, Field(gt=0, le=600_000, description="Milliseconds.")] = 30_000


class RawOptions(Placing):
    headers: Json[Headers] | None = None


class Sent(Shape):
    id: str


class BatchSent(Shape):
    ids: list[str]


# Receiving


class Event(Shape):
    id: str
    queue: str
    headers: dict[str, Any]
    data: Any
    encoding: Literal["base64"] | None = Field(None, description="If the body is not UTF-8.")
    reply_to: str | None = None
    redelivered: StrictBool = False


class KeptPage(Shape):
    messages: list[Event]
    after: int = Field(description="Ask with this for the next page, until one is empty.")


EncodedEvent = Annotated[bytes, PlainSerializer(bytes, return_type=Event)]
EncodedPage = Annotated[bytes, PlainSerializer(bytes, return_type=KeptPage)]
EventNumber = Annotated[int, Field(ge=0, le=_LARGEST)]


class Paging(Shape):
    after: EventNumber = 0
    limit: Annotated[int, Field(ge=1, le=1000)] = 100


class Resumption(Shape):
    access_token: str | None = Field(None, description="For an EventSource, which sets no headers.")
    last_event_id: EventNumber | None = Field(None, description="The header overrides it.")
