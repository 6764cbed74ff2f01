import tempfile
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

import click
from twisted.internet import task

from proxy.cli.options import config_option
from proxy.config import load_config
from proxy.config.load import blaming
from proxy.core.clock import gather, within
from proxy.core.errors import ProxyError
from proxy.registry import trial_backend
from proxy.service.listeners import Listener
from proxy.store import create_store

_SECONDS = 15


@click.command()
@config_option
@click.option("--offline", is_flag=True, help="Only read the files; dial nothing.")
def check(file: Path | None, offline: bool) -> None:
    """Validate the configuration and try each backend, and a shared control store.

    Safe beside a running proxy: it leaves the ports and the data folder alone.
    """
    config = load_config(file)
    with tempfile.TemporaryDirectory() as scratch:
        with blaming(file):
            store = create_store(config.control_store, Path(scratch))
            for index in range(len(config.listeners)):
                Listener(config, index)
            backends = {
                name: trial_backend(name, backend, config, Path(scratch))
                for name, backend in config.backends.items()
            }
        click.echo(f"{file or 'the default configuration'}: ok")
        for name, tenant in config.tenants.items():
            users = len(tenant.users)
            click.echo(
                f"tenant {name}: backend {tenant.backend}, {tenant.dialect}, {users} user(s)"
            )
        if not offline:
            trials = [
                _try(f"backend {name}", backend.connect(lambda error: None), backend.close)
                for name, backend in backends.items()
            ]
            if config.control_store:
                trials.append(_try("control store", store.ping(), store.close))
            task.react(lambda _: _require_all(trials))


async def _require_all(trials: Sequence[Awaitable[bool]]) -> None:
    if not all(await gather(trials)):
        raise SystemExit(1)


async def _try(what: str, dial: Awaitable[None], close: Callable[[], Awaitable[None]]) -> bool:
    try:
        await within(_SECONDS, dial, "connecting")
    except ProxyError as error:
        click.echo(f"{what}: FAILED: {error}", err=True)
        return False
    finally:
        await close()
    click.echo(f"{what}: ok")
    return True
