"""Options that several commands share."""

import ssl
from pathlib import Path
from typing import Any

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


def _check_authorities(context: click.Context, option: Any, file: Path | None) -> Path | None:
    if file is not None:
        try:
            ssl.create_default_context(cafile=file)
        except ssl.SSLError:
            raise click.BadParameter(f"{file} holds no PEM certificate") from None
    return file


ca_file_option = click.option(
    "--ca-file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    callback=_check_authorities,
    help="Authorities for TLS.",
)
