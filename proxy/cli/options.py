"""Options that several commands share."""

from pathlib import Path

import click

config_option = click.option(
    "--config",
    "-c",
    "file",
    type=click.Path(dir_okay=False, path_type=Path),
    envvar="MQPROXY_CONFIG",
    show_envvar=True,
    help="The proxy's configuration file. Without one, the defaults apply.",
)
