"""`mqproxy import`."""

from collections.abc import Sequence
from pathlib import Path

import click
import tomli_w

from proxy.cli.admin_client import AdminClient, Connect, admin_options
from proxy.cli.tables import printable
from proxy.config.definitions import Import, parse_definitions
from proxy.config.load import blaming
from proxy.config.model import TenantConfig
from proxy.core.errors import Conflict


@click.command("import")
@click.argument("definitions", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--backend",
    "-b",
    "choices",
    multiple=True,
    required=True,
    metavar="[VHOST=]BACKEND",
    help="The backend of every virtual host, or of one. Those given none are not imported.",
)
@click.option("--toml", is_flag=True, help="Print the tenants for a configuration file instead.")
@click.option("--dry-run", is_flag=True, help="Only report.")
@admin_options
def import_definitions(
    connect: Connect, definitions: Path, choices: Sequence[str], toml: bool, dry_run: bool
) -> None:
    """Make tenants in a running proxy from RabbitMQ's exported DEFINITIONS.

    Carries over virtual hosts, users with their passwords, permissions, queues, exchanges and
    bindings, and lists the rest. It moves no messages.
    """
    with blaming(definitions):
        parsed = parse_definitions(definitions.read_bytes())
        result = Import(parsed, _backends([vhost.name for vhost in parsed.vhosts], choices))
    if toml:
        tenants = {
            name: tenant.model_dump(exclude_defaults=True) | {"anonymous": False}
            for name, tenant in result.tenants.items()
        }
        click.echo(tomli_w.dumps({"tenants": tenants}))
    elif not dry_run:
        _create(connect(), result.tenants)
    for name, tenant in result.tenants.items():
        parts = ("users", "queues", "exchanges", "bindings")
        counts = ", ".join(f"{len(getattr(tenant, part))} {part}" for part in parts)
        click.echo(f"{name} on {tenant.backend}, prefix {tenant.prefix!r}: {counts}", err=toml)
    for text in result.left_behind:
        click.echo(f"not carried over: {printable(text)}", err=toml)


def _backends(vhosts: list[str], choices: Sequence[str]) -> dict[str, str]:
    chosen = {vhost: backend for vhost, _, backend in (each.rpartition("=") for each in choices)}
    if unknown := chosen.keys() - {"", *vhosts}:
        raise click.BadParameter(
            f"there is no virtual host {min(unknown)!r}", param_hint="--backend"
        )
    return {vhost: name for vhost in vhosts if (name := chosen.get(vhost, chosen.get("")))}


def _create(admin: AdminClient, tenants: dict[str, TenantConfig]) -> None:
    if taken := tenants.keys() & {each["id"] for each in admin.call("GET", "projects")}:
        raise Conflict(f"there is a tenant {min(taken)} already; nothing was imported")
    known = [each["name"] for each in admin.call("GET", "brokers")]
    if unknown := {tenant.backend for tenant in tenants.values()} - set(known):
        raise Conflict(f"there is no backend {min(unknown)!r}; nothing was imported")
    for name, tenant in tenants.items():
        settings = tenant.model_dump(mode="json", exclude={"backend", "users"})
        admin.call("POST", "projects", body=settings | {"name": name, "brokers": [tenant.backend]})
        for username, user in tenant.users.items():
            admin.call("PUT", "projects", name, "users", username, body=user.model_dump())
