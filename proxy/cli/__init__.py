"""The `mqproxy` command. Each subcommand is imported only when used, to start quickly."""

import pkgutil
from typing import Any

import click

from proxy import __version__
from proxy.core.errors import ProxyError

_COMMANDS = {
    "run": "proxy.cli.serve:run",
    "check": "proxy.cli.check:check",
    "send": "proxy.cli.messages:send",
    "tail": "proxy.cli.messages:tail",
    "call": "proxy.cli.messages:call",
    "passwd": "proxy.cli.passwd:passwd",
    "status": "proxy.cli.status:status",
    "reload": "proxy.cli.status:reload",
    "trace": "proxy.cli.status:trace",
    "switch": "proxy.cli.switch:switch",
    "import": "proxy.cli.importing:import_definitions",
    "zmq-hub": "proxy.backends.zeromq.command:hub_command",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return pkgutil.resolve_name(_COMMANDS[cmd_name]) if cmd_name in _COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ProxyError as error:
            raise click.ClickException(str(error)) from None
        except (UnicodeEncodeError, UnicodeDecodeError):
            raise click.ClickException("an argument or the input is not UTF-8") from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """A messaging proxy that frees applications from their broker."""
