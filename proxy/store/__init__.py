"""The control store: SQLite for one proxy, PostgreSQL for several."""

from pathlib import Path

from proxy.core.errors import Invalid
from proxy.store.sql import SqlStore
from proxy.store.sqlite import SqliteStore


def create_store(url: str | None, data_dir: Path) -> SqlStore:
    """Opens nothing until its `open` is called."""
    if url is None:
        return SqliteStore(data_dir / "control.db")
    try:
        from proxy.store.postgres import PostgresStore
    except ImportError:
        raise Invalid("control_store needs psycopg: pip install 'mqproxy[postgres]'") from None
    return PostgresStore(url)
