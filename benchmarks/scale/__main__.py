"""The command line."""

import json
from dataclasses import asdict

import click
from rich import box
from rich.console import Console
from rich.table import Column, Table

from proxy.process import raise_open_files_limit
from tests.brokers import Unavailable

from ..messages import Failure
from . import connections, features, memory, neighbour, switch
from .stage import Stage

MEASUREMENTS = {
    f"{module.__name__.rpartition('.')[2]}/{name}": measure
    for module in (connections, memory, neighbour, features, switch)
    for name, measure in module.MEASUREMENTS.items()
}


@click.command(epilog=f"The measurements: {', '.join(MEASUREMENTS)}")
@click.argument("names", nargs=-1)
@click.option("--quick", type=click.FloatRange(1), default=1, help="Divide the sizes by this.")
@click.option("--json", "json_file", type=click.File("w"), help="Also write the results here.")
def main(names, quick, json_file):
    """Measure mqproxy at scale, on an otherwise idle Linux machine.

    NAMES are the beginnings of measurements' names; the default is all of them. A lost, repeated,
    reordered or damaged message fails the run. A missed goal does not.
    """
    if unknown := [name for name in names if not any(m.startswith(name) for m in MEASUREMENTS)]:
        raise click.UsageError(f"no measurement begins with {unknown[0]!r}; --help lists them")
    raise_open_files_limit()
    results, faults = {}, []
    with Stage(quick) as stage:
        for name in [each for each in MEASUREMENTS if each.startswith(names or "")]:
            click.echo(name, err=True)
            try:
                results[name] = list(MEASUREMENTS[name](stage))
            except (Failure, Unavailable, AssertionError) as reason:
                faults.append(f"{name}: {reason}")
    Console(width=160).print(render(results))
    if json_file:
        figures = {
            name: [asdict(figure) | {"met": figure.met} for figure in found]
            for name, found in results.items()
        }
        json.dump({"quick": quick, "figures": figures, "faults": faults}, json_file, indent=2)
    if faults:
        raise click.ClickException("\n".join(["some measurements failed:", *faults]))


def render(results):
    value = Column("value", justify="right")
    table = Table("measurement", "figure", value, "unit", "goal", "", "", box=box.SIMPLE)
    for name, figures in results.items():
        for each in figures:
            shown = f"{each.value:,.0f}" if abs(each.value) >= 100 else f"{each.value:.3g}"
            verdict = {True: "met", False: "missed", None: ""}[each.met]
            table.add_row(name, each.what, shown, each.unit, each.goal, verdict, each.detail)
    return table


if __name__ == "__main__":
    main()
