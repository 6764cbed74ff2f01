"""`python -m tests.brokers up|down [NAME...]`: brokers that stay running between test runs."""

import json
from concurrent.futures import ThreadPoolExecutor

import click

from . import KINDS, Unavailable
from .fetch import CACHE
from .pool import STANDING

names_argument = click.argument("names", nargs=-1, type=click.Choice(list(KINDS)))


@click.group()
def main():
    """Runs real brokers on loopback. Without names, a command applies to all of them."""


@main.command()
@names_argument
def up(names):
    """Start brokers, and list them in .brokers/urls.json and .brokers/ports.json."""
    try:
        with ThreadPoolExecutor() as threads:
            started = list(threads.map(_start, names or KINDS))
    finally:
        _write_lists()
    if not all(started):
        raise SystemExit(1)


@main.command()
@names_argument
def down(names):
    """Stop brokers and remove their data."""
    STANDING.stop(names or KINDS)
    _write_lists()


def _start(name):
    try:
        broker = STANDING.get(name)
    except Unavailable as reason:
        click.echo(f"{name:<11} unavailable: {reason}", err=True)
        return False
    click.echo(f"{name:<11} {broker.url}")
    return True


def _write_lists():
    running = [broker for broker in map(STANDING.find, KINDS) if broker and broker.running]
    urls = {broker.name: broker.url for broker in running}
    ports = {broker.name: broker.ports for broker in running}
    (CACHE / "urls.json").write_text(json.dumps(urls, indent=2) + "\n")
    (CACHE / "ports.json").write_text(json.dumps(ports, indent=2) + "\n")


if __name__ == "__main__":
    main()
