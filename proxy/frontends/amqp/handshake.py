"""What the server offers a new connection, and how it reads the client's choices."""

from typing import Any, NamedTuple

from proxy import __version__
from proxy.wire.amqp import AmqpError, decode_table, spec

CHANNEL_MAX = 2047
FRAME_MAX = 128 * 1024
_LEAST_FRAME_MAX = 4096
_HEARTBEAT_SECONDS = 60
_CAPABILITIES = (
    "authentication_failure_close",
    "basic.nack",
    "connection.blocked",
    "consumer_cancel_notify",
    "consumer_priorities",
    "direct_reply_to",
    "exchange_exchange_bindings",
    "per_consumer_qos",
    "publisher_confirms",
)

TUNE = spec.Connection.Tune(CHANNEL_MAX, FRAME_MAX, _HEARTBEAT_SECONDS)


class Introduction(NamedTuple):
    username: str
    passwords: list[str]
    capabilities: frozenset[str]


class Tuning(NamedTuple):
    channel_max: int
    frame_max: int
    heartbeat: int


def start(certified: bool) -> Any:
    properties = {
        "product": "mqproxy",
        "version": __version__,
        "capabilities": dict.fromkeys(_CAPABILITIES, True),
    }
    mechanisms = "PLAIN AMQPLAIN EXTERNAL" if certified else "PLAIN AMQPLAIN"
    return spec.Connection.Start(0, 9, properties, mechanisms, "en_US")


def read_introduction(start_ok: Any, certified: bool) -> Introduction:
    properties = start_ok.client_properties or {}
    announced = properties.get("capabilities")
    capabilities = frozenset(
        name for name in _CAPABILITIES if isinstance(announced, dict) and announced.get(name)
    )
    if start_ok.mechanism == "EXTERNAL" and certified:
        return Introduction("", [], capabilities)
    username, password = _credentials(start_ok.mechanism, start_ok.response)
    return Introduction(username, [password], capabilities)


def _credentials(mechanism: str, response: bytes) -> tuple[str, str]:
    if mechanism == "PLAIN":
        fields: list[Any] = response.decode(errors="replace").split("\0")[1:]
    elif mechanism == "AMQPLAIN":
        table, _ = decode_table(len(response).to_bytes(4) + response)
        fields = [table.get("LOGIN"), table.get("PASSWORD")]
    else:
        raise AmqpError(f"the mechanism {mechanism!r} was not offered", spec.COMMAND_INVALID)
    if [type(each) for each in fields] != [str, str]:
        raise AmqpError(f"the {mechanism} response is malformed", spec.ACCESS_REFUSED)
    return fields[0], fields[1]


def read_tuning(tune_ok: Any) -> Tuning:
    """A client that names no limit of its own gets ours."""
    channels, frame = tune_ok.channel_max or CHANNEL_MAX, tune_ok.frame_max or FRAME_MAX
    if channels > CHANNEL_MAX:
        raise AmqpError(f"channel_max may be {CHANNEL_MAX} at most", spec.NOT_ALLOWED)
    if not _LEAST_FRAME_MAX <= frame <= FRAME_MAX:
        reason = f"frame_max must be from {_LEAST_FRAME_MAX} to {FRAME_MAX}"
        raise AmqpError(reason, spec.NOT_ALLOWED)
    return Tuning(channels, frame, tune_ok.heartbeat)
