import tempfile
from pathlib import Path

import click
from twisted.internet import task

from proxy.cli.options import config_option
from proxy.config import load_config
from proxy.config.load import blaming
from proxy.core.backend import Backend
from proxy.core.clock import gather, within
from proxy.core.errors import ProxyError
from proxy.registry import trial_backend
from proxy.service.listeners import Listener

_SECONDS = 15


@click.command()
@config_option
@click.option("--offline", is_flag=True, help="Only read the files; dial nothing.")
def check(file: Path | None, offline: bool) -> None:
    """Validate the configuration and try each backend.

    Safe beside a running proxy: it leaves the ports and the data folder alone.
    """
    config = load_config(file)
    with tempfile.TemporaryDirectory() as scratch:
        with blaming(file):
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
            task.react(lambda _: _try_all(backends))


async def _try_all(backends: dict[str, Backend]) -> None:
    if not all(await gather(_try(name, backend) for name, backend in backends.items())):
        raise SystemExit(1)


async def _try(name: str, backend: Backend) -> bool:
    try:
        await within(_SECONDS, backend.connect(lambda error: None), "connecting")
    except ProxyError as error:
        click.echo(f"backend {name}: FAILED: {error}", err=True)
        return False
    finally:
        await backend.close()
    click.echo(f"backend {name}: ok")
    return True
