from pathlib import Path

import click

from proxy.cli.options import config_option
from proxy.service.run import serve


@click.command()
@config_option
def run(file: Path | None) -> None:
    """Serve until stopped. SIGTERM drains; SIGHUP reloads."""
    serve(file)
