import sys
from pathlib import Path

import click

from proxy.cli.options import config_option
from proxy.service.logs import configure_logs
from proxy.service.run import serve
from proxy.service.server import Server
from proxy.service.workers import become_worker, supervise


@click.command()
@config_option
@click.option(
    "--workers",
    type=click.IntRange(1),
    default=1,
    help="Processes that share the ports. Several need a PostgreSQL control_store.",
)
@click.option("--supervised", is_flag=True, hidden=True)
def run(file: Path | None, workers: int, supervised: bool) -> None:
    """Serve until stopped. SIGTERM drains; SIGHUP reloads."""
    if supervised:
        become_worker()
    server = Server(file, workers)
    if workers > 1 and not supervised:
        configure_logs(server.registry.catalog.config.log)
        arguments = ["run", f"--config={file}", f"--workers={workers}", "--supervised"]
        sys.exit(supervise(arguments, workers))
    serve(server)
