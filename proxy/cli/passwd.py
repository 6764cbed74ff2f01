import sys

import click

from proxy.core.passwords import hash_password


@click.command()
def passwd() -> None:
    """Hash a password, for a user's password_hash.

    Asks for it at a terminal, and otherwise reads one line of standard input.
    """
    if sys.stdin.isatty():
        password = click.prompt("Password", hide_input=True, confirmation_prompt=True, err=True)
    else:
        password = sys.stdin.readline().rstrip("\r\n")
    if not password:
        raise click.ClickException("the password is empty")
    click.echo(hash_password(password))
