"""Publishing, subscribing and calling from a shell."""

import base64
import functools
import itertools
import json
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

from proxy.cli.options import ca_file_option, config_option
from proxy.cli.stomp_client import StompClient, connect_to_configured, connect_to_url
from proxy.config import load_config
from proxy.core.errors import Unavailable
from proxy.wire.stomp import Frame

_PREFETCH = 100
_LONGEST_WAIT_SECONDS = 1_000_000


def _connected(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options that say where and who, and hands the command a client."""

    @config_option
    @click.option("--url", envvar="MQPROXY_URL", help="stomp://host:port, or stomps:// for TLS.")
    @ca_file_option
    @click.option("--tenant", "-t")
    @click.option("--user", "-u", envvar="MQPROXY_USER", show_envvar=True)
    @click.option("--password", "-p", envvar="MQPROXY_PASSWORD", show_envvar=True)
    @functools.wraps(command)
    def run(file: Path | None, url: str | None, ca_file: Path | None, **options: Any) -> None:
        names = {"host": "tenant", "login": "user", "passcode": "password"}
        login = {header: value for header, name in names.items() if (value := options.pop(name))}
        if url:
            client = connect_to_url(url, ca_file, login)
        else:
            client = connect_to_configured(load_config(file), ca_file, login)
        command(client, **options)
        client.close()

    return run


def _parse_headers(context: click.Context, option: Any, given: Iterable[str]) -> dict[str, str]:
    headers = {}
    for text in given:
        name, colon, value = text.partition(":")
        if not (name and colon):
            raise click.BadParameter(f"expected NAME:VALUE, not {text!r}")
        headers[name] = value.removeprefix(" ")
    return headers


def _seconds(text: str) -> float:
    if not 0 < float(text) <= _LONGEST_WAIT_SECONDS:  # which a FloatRange lets `nan` pass
        raise ValueError(f"expected more than 0 seconds, and {_LONGEST_WAIT_SECONDS} at most")
    return float(text)


_headers_option = click.option(
    "--header", "-H", "headers", multiple=True, metavar="NAME:VALUE", callback=_parse_headers
)
_json_option = click.option("--json", "as_json", is_flag=True, help="Show the headers too.")


def _publish(client: StompClient, destination: str, headers: dict[str, str], body: bytes) -> None:
    # Without content-length, brokers take the body for text.
    length = {} if _as_text(body) is not None else {"content-length": str(len(body))}
    client.send("SEND", headers | length | {"destination": destination}, body)


def _as_text(body: bytes) -> str | None:
    try:
        return None if 0 in body else body.decode()
    except UnicodeDecodeError:
        return None


def _body(argument: str | None) -> bytes:
    return sys.stdin.buffer.read() if argument is None else os.fsencode(argument)


def _show(frame: Frame, as_json: bool) -> None:
    _, headers, body = frame
    text = _as_text(body)
    if as_json:
        shown = {"base64": base64.b64encode(body).decode()} if text is None else {"body": text}
        click.echo(json.dumps({"headers": headers, **shown}))
    elif sys.stdout.isatty():
        # A message must not be able to drive the terminal.
        lines = body.decode(errors="backslashreplace").splitlines()
        click.echo("\n".join(line if line.isprintable() else repr(line)[1:-1] for line in lines))
    else:
        click.echo(body)


@click.command()
@click.argument("destination")
@click.argument("body", required=False)
@_headers_option
@click.option("--lines", is_flag=True, help="Send each line of standard input as a message.")
@_connected
def send(
    client: StompClient, destination: str, body: str | None, headers: dict[str, str], lines: bool
) -> None:
    """Publish BODY, or standard input, and wait until it is safe."""
    if lines and body is not None:
        raise click.UsageError("give BODY or --lines, not both")
    for each in (line.rstrip(b"\r\n") for line in sys.stdin.buffer) if lines else [_body(body)]:
        _publish(client, destination, headers, each)


@click.command()
@click.argument("destination")
@_headers_option
@click.option("--count", "-n", type=click.IntRange(1), help="Stop after this many messages.")
@click.option("--timeout", type=_seconds, metavar="SECONDS", help="Fail after this silence.")
@click.option("--reply", metavar="BODY", help="Answer each request with this.")
@_json_option
@_connected
def tail(
    client: StompClient,
    destination: str,
    headers: dict[str, str],
    count: int | None,
    timeout: float | None,
    reply: str | None,
    as_json: bool,
) -> None:
    """Print messages as they come, taking them from a queue."""
    own = {"destination": destination, "id": "tail", "ack": "client-individual"}
    window = min(count or _PREFETCH, _PREFETCH)
    client.send("SUBSCRIBE", {"prefetch-count": str(window)} | headers | own)
    try:
        for number in itertools.islice(itertools.count(1), count):
            _, given, _ = frame = client.expect("MESSAGE", timeout)
            _show(frame, as_json)
            if reply is not None and "reply-to" in given:
                echoed = {name: given[name] for name in given.keys() & {"correlation-id"}}
                _publish(client, given["reply-to"], echoed, os.fsencode(reply))
            # The last acknowledgements would make room for messages that we do not want.
            is_late = count is not None and number > count - window
            (client.send_on_closing if is_late else client.send)("ACK", {"id": given["ack"]})
    except (Unavailable, KeyboardInterrupt):
        client.close()
        raise


@click.command()
@click.argument("destination")
@click.argument("body", required=False)
@_headers_option
@click.option("--timeout", type=_seconds, metavar="SECONDS", default=30, show_default=True)
@_json_option
@_connected
def call(
    client: StompClient,
    destination: str,
    body: str | None,
    headers: dict[str, str],
    timeout: float,
    as_json: bool,
) -> None:
    """Send a request, and print the reply."""
    replies = "/temp-queue/reply"
    client.send("SUBSCRIBE", {"destination": replies, "id": "reply"})
    _publish(client, destination, headers | {"reply-to": replies}, _body(body))
    _show(client.expect("MESSAGE", timeout), as_json)
