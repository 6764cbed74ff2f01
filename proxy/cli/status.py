"""Looking at a running proxy, and having it reload."""

import json
from datetime import UTC, datetime
from typing import Any

import click
from rich.table import Table

from proxy.cli.admin_client import Connect, admin_options
from proxy.cli.tables import console, table

_QUEUE_COLUMNS = {
    "Queue": "name",
    "Depth": "depth",
    "Unacked": "unacknowledged",
    "Consumers": "consumers",
    "In/s": "rate_in",
    "Out/s": "rate_out",
}
_CONNECTION_COLUMNS = {
    "Connection": "id",
    "Protocol": "protocol",
    "Peer": "peer",
    "User": "user",
    "Subscriptions": "subscriptions",
}


@click.command()
@click.argument("tenant", required=False)
@click.option("--json", "as_json", is_flag=True)
@admin_options
def status(connect: Connect, tenant: str | None, as_json: bool) -> None:
    """Show a running proxy, or one TENANT's queues and connections."""
    admin = connect()
    if tenant is None:
        found = admin.call("GET", "status")
        tables = [_tenants(found["projects"]), _proxies(found["proxies"])]
    else:
        parts = {"queues": _QUEUE_COLUMNS, "connections": _CONNECTION_COLUMNS}
        found = {part: admin.call("GET", "projects", tenant, part) for part in parts}
        tables = [
            table(list(columns), ([row[key] for key in columns.values()] for row in found[part]))
            for part, columns in parts.items()
        ]
    if as_json:
        click.echo(json.dumps(found, indent=2))
    else:
        console().print(tables[0], "", tables[1])


def _tenants(tenants: list[Any]) -> Table:
    def row(tenant: Any) -> list[object]:
        problems = [f"{name}: {text}" for name, text in tenant["backends"].items() if text]
        switching = [] if tenant["phase"] == "settled" else [f"switch: {tenant['phase']}"]
        return [
            tenant["id"],
            tenant["backend"],
            tenant["connections"],
            tenant["subscriptions"],
            tenant["rates"].get("published", 0),
            tenant["rates"].get("delivered", 0),
            "; ".join(switching + problems) or "ok",
        ]

    headings = ["Tenant", "Backend", "Connections", "Subscriptions", "In/s", "Out/s", "State"]
    return table(headings, map(row, tenants))


def _proxies(proxies: list[Any]) -> Table:
    def row(proxy: Any) -> list[object]:
        started = datetime.fromtimestamp(proxy["started"] // 1000, UTC).isoformat()
        return [proxy["id"], proxy["host"], str(proxy["pid"]), started, proxy["connections"]]

    return table(["Proxy", "Host", "PID", "Started", "Connections"], map(row, proxies))


@click.command()
@admin_options
def reload(connect: Connect) -> None:
    """Have a running proxy read its file and certificates again."""
    connect().call("POST", "reload")
    click.echo("reloaded")


@click.command()
@click.argument("tenant")
@click.argument("connection")
@click.option("--seconds", type=float, default=5, show_default=True)
@click.option("--count", "-n", type=int, default=100, show_default=True)
@admin_options
def trace(connect: Connect, tenant: str, connection: str, seconds: float, count: int) -> None:
    """Show a connection's next frames, with secrets hidden. `status TENANT` lists the ids."""
    path = ("projects", tenant, "connections", connection, "trace")
    for frame in connect().call("GET", *path, query=f"?seconds={seconds}&count={count}"):
        click.echo(json.dumps(frame))
