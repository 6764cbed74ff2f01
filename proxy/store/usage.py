"""How many bytes of messages each tenant has in the store, for its `disk_bytes` quota.

Whoever changes a table that holds messages keeps the count, in the same transaction.
"""

from collections.abc import Sequence

from proxy.store.database import Sql

TABLE = "mqproxy_usage"
SCHEMA = f"""CREATE TABLE IF NOT EXISTS {TABLE} (
    scope BYTEA, part TEXT, bytes BIGINT NOT NULL, PRIMARY KEY (scope, part)
)"""
_ROW_BYTES = 128  # about what keys and indexes take, so that empty messages count too
SIZE = f"length(data) + {_ROW_BYTES}"


def size_of(rows: Sequence[bytes]) -> int:
    return sum(map(len, rows)) + _ROW_BYTES * len(rows)


def used(sql: Sql, scope: bytes, *tables: str) -> int:
    rows = sql.execute(f"SELECT part, bytes FROM {TABLE} WHERE scope = ?", [scope])
    return sum(size for table, size in rows if table in tables)


def charge(sql: Sql, scope: bytes, table: str, size: int) -> None:
    statement = f"""INSERT INTO {TABLE} VALUES (?, ?, ?)
        ON CONFLICT (scope, part) DO UPDATE SET bytes = {TABLE}.bytes + excluded.bytes"""
    sql.execute(statement, [scope, table, size])


def delete(sql: Sql, table: str, condition: str, parameters: Sequence[object]) -> None:
    rows = f"FROM {table} WHERE {condition}"
    # Grouping by the plain column would have SQLite read the whole table in that order.
    query = f"SELECT substr(scope, 1), sum({SIZE}) {rows} GROUP BY 1"
    sizes = sql.execute(query, parameters).fetchall()
    for scope, size in sizes:
        charge(sql, scope, table, -size)
    if sizes:
        sql.execute(f"DELETE {rows}", parameters)
