"""`mqproxy switch`."""

import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from typing import Any

import click
from rich.console import Group
from rich.live import Live
from rich.text import Text

from proxy.cli.admin_client import Connect, admin_options
from proxy.cli.tables import console, printable, table
from proxy.core.errors import Conflict, Unavailable

_POLL_SECONDS = 0.2
_REPORT_SECONDS = 2
_PATIENCE_SECONDS = 60
_QUEUES_SHOWN = 20

Ask = Callable[..., Any]


@click.command()
@click.argument("tenant")
@click.argument("backend", required=False)
@click.option("--dry-run", is_flag=True, help="Report what would move, and what is in the way.")
@click.option("--finish", is_flag=True, help="After the flip, let go of the old backend.")
@click.option("--abort", is_flag=True, help="The target is lost: go on from the source.")
@click.option("--force", is_flag=True, help="Go on although something would be left behind.")
@admin_options
def switch(
    connect: Connect,
    tenant: str,
    backend: str | None,
    dry_run: bool,
    finish: bool,
    abort: bool,
    force: bool,
) -> None:
    """Move TENANT to BACKEND while its clients stay connected.

    Shows the progress, and ends after the flip. The switch goes on if this is interrupted:
    run it again to watch. To go back, name the old backend.
    """
    if dry_run + finish + abort > 1:
        raise click.UsageError("give only one of --dry-run, --finish and --abort")
    if backend is None and not (finish or abort):
        raise click.UsageError("name the BACKEND to move to")
    admin = connect()

    def ask(method: str, *step: str, **body: Any) -> Any:
        return admin.call(method, "projects", tenant, "switch", *step, body=body or None)

    now = ask("GET")
    if dry_run:
        _show_plan(ask("POST", "plan", backend=backend))
    elif abort:
        _show_stranded(ask("POST", "abort", force=force))
    elif finish:
        if backend not in (None, now["target"] or backend):
            raise Conflict(f"the switch under way goes to {now['target']}, not to {backend}")
        ask("POST", "finish", force=force)
        click.echo(f"{tenant} is on {now['target']}, and has let go of {now['source']}")
    else:
        if _destination(now) != backend or now["phase"] == "settled":
            ask("POST", backend=backend, force=force)
        _watch(partial(ask, "GET"), tenant, str(backend))


def _destination(status: Any) -> str:
    return str(status["source"] if status["turn_back"] else status["target"] or status["backend"])


def _statuses(read: Ask) -> Iterator[Any]:
    """Waits out a restart of the proxy, as the switch itself does."""
    heard = time.monotonic()
    while True:
        try:
            yield read()
            heard = time.monotonic()
        except Unavailable:
            if time.monotonic() - heard > _PATIENCE_SECONDS:
                raise
        time.sleep(_POLL_SECONDS)


def _watch(read: Ask, tenant: str, backend: str) -> None:
    screen, reported = console(), time.monotonic()
    with Live(console=screen, auto_refresh=False) as live:
        for status in _statuses(read):
            live.update(_progress(status), refresh=True)
            if _destination(status) != backend:
                raise Conflict(f"the switch was called off; {tenant} is on {status['backend']}")
            if status["phase"] in ("linger", "settled") and not status["turn_back"]:
                break
            if not screen.is_terminal and time.monotonic() - reported > _REPORT_SECONDS:
                screen.print(_progress(status))
                reported = time.monotonic()
    click.echo(f"\n{tenant} is on {backend}.")
    if status["source"]:
        click.echo(
            f"What still arrives on {status['source']} is carried over until you run:"
            f" mqproxy switch {tenant} {backend} --finish"
        )


def _progress(status: Any) -> Group:
    def row(queue: Any) -> list[object]:
        seconds = queue["seconds_left"]
        left = None if seconds is None else timedelta(seconds=round(seconds))
        counts = [queue[key] for key in ("name", "moved", "left", "rate")]
        return [*counts, left, queue["problem"] or ""]

    queues = sorted(
        status["queues"], key=lambda queue: (not queue["problem"], -(queue["left"] or 0))
    )
    route = f"{status['source']} -> {status['target']}: " if status["source"] else ""
    notes = [route + status["phase"], status["problem"]]
    if len(queues) > _QUEUES_SHOWN:
        notes.append(f"the {_QUEUES_SHOWN} fullest of {len(queues)} queues")
    headings = ["Queue", "Moved", "Left", "Per second", "Time left", ""]
    headline = Text(printable("; ".join(filter(None, notes))))
    return Group(headline, table(headings, map(row, queues[:_QUEUES_SHOWN])))


def _show_plan(plan: Any) -> None:
    click.echo(
        f"{plan['source']} -> {plan['target']}: {len(plan['queues'])} queue(s),"
        f" {plan['exchanges']} exchange(s), {plan['bindings']} binding(s),"
        f" {plan['delayed']} delayed message(s)"
    )
    rows = ([each["name"], each["depth"], each["native_consumers"]] for each in plan["queues"])
    console().print(table(["Queue", "Messages", "Native consumers"], rows))
    for label, key in (("Warning", "warnings"), ("In the way", "obstacles")):
        for text in plan[key]:
            click.echo(f"{label}: {printable(text)}")
    if plan["obstacles"]:
        raise Conflict("the switch would be refused unless it is forced")
    click.echo("Nothing stands in the way.")


def _show_stranded(stranded: Any) -> None:
    click.echo(f"Aborted. Stranded on {stranded['backend']}, as far as the running proxies saw:")
    console().print(table(["Queue", "Messages"], stranded["queues"].items()))
