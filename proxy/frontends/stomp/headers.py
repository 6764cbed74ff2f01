"""Reading values out of a frame's headers, with errors that name the header."""

from collections.abc import Mapping

from proxy.core.errors import Invalid
from proxy.core.topology import PLAIN_QUEUE, QUEUE_ARGUMENTS, QueueSpec

_LARGEST = 2**63 - 1
UNSUPPORTED = {
    "transformation": "bodies are carried as they are",
    "AMQ_SCHEDULER_ACTION": "list and cancel delayed messages through the admin API",
}
"""What ActiveMQ's clients may ask for in vain, and must not think was done."""


def required(headers: Mapping[str, str], name: str) -> str:
    if not (value := headers.get(name)):
        raise Invalid(f"the {name} header is missing")
    return value


def first_of(headers: Mapping[str, str], *names: str) -> str | None:
    """The first of these names that is there: dialects spell the same wish differently."""
    return next((name for name in names if name in headers), None)


def number(
    headers: Mapping[str, str], *names: str, least: int = 0, most: int = _LARGEST
) -> int | None:
    if (name := first_of(headers, *names)) is None:
        return None
    text = headers[name].strip()
    if not (text.isascii() and text.removeprefix("-").isdecimal() and len(text) < 21):
        raise Invalid(f"{name}: {text[:40]!r} is not a whole number")
    if not least <= int(text) <= most:
        raise Invalid(f"{name}: {text} is outside the limits of {least} to {most}")
    return int(text)


def flag(headers: Mapping[str, str], *names: str, default: bool = False) -> bool:
    if (name := first_of(headers, *names)) is None:
        return default
    text = headers[name].strip().lower()
    if text not in ("true", "false", "1", "0"):
        raise Invalid(f"{name}: {text[:40]!r} is neither true nor false")
    return text in ("true", "1")


def routing_type(headers: Mapping[str, str], name: str) -> str | None:
    if (kind := headers.get(name)) not in (None, "ANYCAST", "MULTICAST"):
        raise Invalid(f"{name}: {kind!r} is neither ANYCAST nor MULTICAST")
    return kind


def refuse_unsupported(headers: Mapping[str, str]) -> None:
    for name in UNSUPPORTED.keys() & headers.keys():
        if (name, headers[name]) != ("transformation", "jms-byte"):  # which asks for no change
            raise Invalid(f"{name}: not supported; {UNSUPPORTED[name]}")


def queue_spec(headers: Mapping[str, str], auto_delete: bool = False) -> QueueSpec:
    flags = {
        "auto_delete": flag(headers, "auto-delete", default=auto_delete),
        "exclusive": flag(headers, "exclusive"),
    }
    if not any(flags.values()) and QUEUE_ARGUMENTS.keys().isdisjoint(headers):
        return PLAIN_QUEUE
    return QueueSpec.from_arguments(headers, **flags)
