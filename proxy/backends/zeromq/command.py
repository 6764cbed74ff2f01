"""`mqproxy zmq-hub`."""

import logging
import signal
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import click
from twisted.internet import task
from twisted.internet.defer import Deferred

from proxy.backends.embedded import Options
from proxy.backends.embedded.engine import Engine
from proxy.backends.zeromq import plain
from proxy.backends.zeromq.hub import PREFIX, Hub, Listeners
from proxy.backends.zeromq.protocol import DEFAULT_PORT
from proxy.core.errors import ProxyError
from proxy.process import tune

F = TypeVar("F", bound=Callable[..., Any])

_DEFAULTS = Options()
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
_TOPIC_PORTS = {"topics_in": plain.TopicsIn, "topics_out": plain.TopicsOut}
_QUEUE_PORTS = {
    "queue_in": plain.QueueIn,
    "queue_out": plain.QueueOut,
    "requests_in": plain.RequestsIn,
    "requests_out": plain.RequestsOut,
}


def _topic_option(name: str, text: str) -> Callable[[F], F]:
    return click.option(name, multiple=True, metavar="ENDPOINT", help=text)


def _queue_option(name: str, text: str) -> Callable[[F], F]:
    return click.option(name, multiple=True, nargs=2, metavar="ENDPOINT QUEUE", help=text)


@click.command("zmq-hub", context_settings={"show_default": True})
@click.option("--bind", default=f"tcp://127.0.0.1:{DEFAULT_PORT}", help="Where proxies connect.")
@click.option(
    "--data-dir",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    help="Where the messages are kept.",
)
@click.option("--key-file", type=_FILE, help="The hub's secret CURVE certificate.")
@click.option("--client-keys", type=_FOLDER, help="A folder of the .key files that may connect.")
@click.option(
    "--timeout",
    type=click.FloatRange(min=0.1, max=3600),
    default=10.0,
    help="Seconds of silence after which the hub and a proxy give each other up.",
)
@click.option(
    "--memory-bytes",
    type=click.IntRange(min=1024 * 1024),
    default=_DEFAULTS.memory_bytes,
    help="What waiting messages may take before they move to disk.",
)
@click.option("--disk-bytes", type=click.IntRange(min=1), help="A limit on stored messages.")
@click.option("--prefix", default="", help="The prefix of the tenant that plain sockets serve.")
@_topic_option("--topics-in", "Publish to topics what PUB sockets send here.")
@_topic_option("--topics-out", "Offer all topics to SUB sockets.")
@_queue_option("--queue-in", "Put into the queue what PUSH sockets send here.")
@_queue_option("--queue-out", "Deal the queue's messages to PULL sockets.")
@_queue_option("--requests-in", "Put the calls of REQ sockets into the queue.")
@_queue_option("--requests-out", "Have REP sockets answer the queue's requests.")
def hub_command(**settings: Any) -> None:
    """Run the broker that zeromq:// backends dial."""
    if bool(settings["key_file"]) != bool(settings["client_keys"]):
        raise click.UsageError("--key-file and --client-keys go together")
    if settings["client_keys"] and not any(settings["client_keys"].glob("*.key")):
        raise click.UsageError("--client-keys: the folder holds no .key file")
    if not PREFIX.fullmatch(settings["prefix"]):
        raise click.UsageError(f"--prefix must match {PREFIX.pattern}")
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    task.react(_run, [settings])


async def _run(reactor: Any, settings: dict[str, Any]) -> None:
    stopping: Deferred[None] = Deferred()

    def stop() -> None:
        if not stopping.called:
            stopping.callback(None)

    def on_signal() -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: reactor.callFromThread(stop))

    reactor.callWhenRunning(on_signal)
    engine = Engine(
        settings["data_dir"] / "hub.sqlite",
        settings["memory_bytes"],
        _DEFAULTS.min_free_bytes,
        lambda: settings["disk_bytes"],
    )
    try:
        await engine.connect(lambda error: None)
        with ExitStack() as cleanup:
            await _listen(engine, settings, cleanup)
            tune()
            logging.getLogger(__name__).info("the hub is listening on %s", settings["bind"])
            await stopping
    except ProxyError as error:
        click.echo(f"Error: {error}", err=True)
        raise SystemExit(1) from None
    finally:
        await engine.close()


async def _listen(engine: Engine, settings: dict[str, Any], cleanup: ExitStack) -> None:
    listeners = Listeners(settings["key_file"], settings["client_keys"])
    cleanup.callback(listeners.close)
    hub = Hub(engine, listeners, settings["bind"], settings["timeout"])
    cleanup.callback(hub.close)
    space = hub.space(settings["prefix"])
    for option, topic_port in _TOPIC_PORTS.items():
        for endpoint in settings[option]:
            await topic_port(space, listeners, endpoint).start()
    for option, queue_port in _QUEUE_PORTS.items():
        for endpoint, queue in settings[option]:
            await queue_port(space, listeners, endpoint, queue).start()
