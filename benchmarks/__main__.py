"""The command line."""

import json

import click
from rich import box
from rich.console import Console
from rich.table import Column, Table

from tests.brokers import Unavailable

from .comparisons import BACKENDS, PROTOCOLS, choose
from .http import HTTP_ROWS
from .measure import compare, measure
from .messages import Failure
from .rows import ROWS, STANDARD
from .servers import Servers


def several(*names, choices, default_text):
    text = f"May be repeated. Default: {default_text}."
    return click.option(*names, multiple=True, type=click.Choice(list(choices)), help=text)


@click.command()
@several(
    "-p",
    "--protocol",
    "protocols",
    choices=PROTOCOLS,
    default_text="all but stomp-tls, or stomp if backends are named",
)
@several(
    "-b",
    "--backend",
    "backends",
    choices=BACKENDS,
    default_text="all for stomp, embedded for the others",
)
@several("-r", "--row", "rows", choices=ROWS | HTTP_ROWS, default_text="queue to churn, and HTTP's")
@click.option("--seconds", type=click.FloatRange(0.05), default=1.5, help="Length of a round.")
@click.option("--rounds", type=click.IntRange(1), default=3, help="Counted rounds of each row.")
@click.option("--json", "json_file", type=click.File("w"), help="Also write the results here.")
def main(protocols, backends, rows, seconds, rounds, json_file):
    """Time mqproxy beside real brokers, on an otherwise idle machine.

    The figures are medians. A ratio sets mqproxy against the best of its peers, and is above 1
    where mqproxy is ahead. A lost, repeated, reordered or damaged message fails the run.
    """
    comparisons = choose(protocols, backends)
    try:
        tables, faults = run(comparisons, rows or STANDARD | HTTP_ROWS, seconds, rounds)
    except (Failure, Unavailable) as reason:
        raise click.ClickException(str(reason)) from None
    for table in tables:
        Console(width=120).print(render(table))
    if json_file:
        results = {"seconds": seconds, "rounds": rounds, "comparisons": tables, "faults": faults}
        json.dump(results, json_file, indent=2)
    if faults:
        raise click.ClickException("\n".join(["some rows failed:", *faults]))


def run(comparisons, rows, seconds, rounds):
    tables = [
        {"protocol": each.subject.protocol, "targets": [t.name for t in each.targets], "lines": []}
        for each in comparisons
    ]
    all_faults = []
    with Servers() as servers:
        for row in rows:
            concerned = [
                (each, table)
                for each, table in zip(comparisons, tables, strict=True)
                if row in each.rows
            ]
            if not concerned:
                continue
            runners = {t: servers.runner(t) for each, _ in concerned for t in each.targets}
            click.echo(f"{row}: {len(runners)} targets", err=True)
            medians, faults = measure(row, runners, seconds, rounds)
            all_faults += (f"{row}, {t.protocol} to {t.name}: {why}" for t, why in faults.items())
            for each, table in concerned:
                table["lines"] += compare(each, row, medians)
    return [table for table in tables if table["lines"]], all_faults


def render(results):
    names = results["targets"]
    columns = [Column(name, justify="right") for name in (*names, "ratio", "goal")]
    title = f"{results['protocol']} to {names[0]}"
    table = Table("row", "unit", *columns, "", title=title, title_justify="left", box=box.SIMPLE)
    for line in results["lines"]:
        figures, ratio, goal = line["figures"], line["ratio"], line["goal"]
        cells = [f"{figures[name]:,.0f}" if name in figures else "failed" for name in names]
        cells += [f"{ratio:.2f}x" if ratio else "", f"{goal:.2g}x" if goal else ""]
        verdict = ("met" if ratio >= goal else "missed") if ratio and goal else ""
        table.add_row(line["row"], line["unit"], *cells, verdict)
    return table


if __name__ == "__main__":
    main()
