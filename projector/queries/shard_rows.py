"""Collects a query's rows from several shards, in no defined order."""

from collections.abc import Iterable
from typing import Any

from sqlalchemy import Connection, Row, TextClause, text

from ...schemas.postgres.pipeline import Parameters
from ..rules.model import SEQUENCE_BITS
from ..storage.bulk import encode_column_arrays
from ..storage.shards import execute_on_shards, iterate_shard_groups

KEY_COLUMNS = {"order_key": "bigint"}


def fetch_shard_rows(
    connection: Connection, query: str, parameters: Parameters
) -> list[dict[str, Any]]:
    return [row._asdict() for row in execute_on_shards(connection, text(query), parameters)]


def look_up_order_keys(
    connection: Connection, query: TextClause, order_keys: Iterable[int]
) -> list[Row[*tuple[Any, ...]]]:
    """Runs `query` on the shards of `order_keys`. Its `input` relation must have `KEY_COLUMNS`."""
    rows: list[Row[*tuple[Any, ...]]] = []
    for keys in iterate_shard_groups(connection, order_keys, lambda key: key >> SEQUENCE_BITS):
        rows += connection.execute(query, encode_column_arrays(KEY_COLUMNS, zip(keys, strict=True)))
    return rows
