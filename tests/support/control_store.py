"""The pytest plugin that hands out PostgreSQL control stores."""

import secrets

import psycopg
import pytest


@pytest.fixture
def control_store(brokers):
    """The URL of an empty database of this test's own."""
    server, name = brokers.get("postgresql").url, f"test_{secrets.token_hex(6)}"
    with psycopg.connect(server, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
        yield f"{server.rpartition('/')[0]}/{name}"
        connection.execute(f"DROP DATABASE {name} WITH (FORCE)")
