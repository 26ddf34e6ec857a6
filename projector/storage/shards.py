"""Runs the same SQL on one server and on Citus, where each partition has its own shard.

Citus supports all of SQL only in a statement that reads one shard. A distributed namespace
therefore has a schema for each partition, whose views have the names of the tables and select that
partition's rows. Entering a shard puts that schema first on the search path. One server has a
single shard with every partition, so there the functions of this module execute nothing.

Citus cannot write through a view, so a write runs outside the shard and names its partition.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from psycopg.pq import TransactionStatus
from sqlalchemy import Connection, Executable, Row, text

from ...schemas.errors import UnavailableError
from ...schemas.postgres.pipeline import Parameters
from .database import get_driver_connection, get_scope, get_shard_schema, monitor_shard

# Citus selects the shard by a `numeric` too, but no index supports that comparison. With a
# `smallint`, the planner scans a whole index for the partition, and compares each row to each key.
IN_SHARD = "(CAST(:shard AS numeric) IS NULL OR stored.kafka_partition = CAST(:shard AS numeric))"
"""Confines a write of several partitions' rows to their shard. Bind it with `bind_shard`."""

UNVERSIONED_ORDERS = "unversioned_order_rows"
"""A shard's view of `order_rows` without `xmin`, which its copies of the public views read."""

_VIEW_DEFINITION = text("SELECT rtrim(pg_get_viewdef(CAST(:view AS regclass)), ';')")
_SET_SEARCH_PATH = text("""
    SELECT set_config(
        'search_path', concat_ws(', ', quote_ident(:shard_schema), quote_ident(:schema)), true
    )
""")
_SHARD_PARTITIONS = text("""
    SELECT CAST(substr(nspname, length(:prefix) + 1) AS integer) FROM pg_namespace
    WHERE starts_with(nspname, :prefix) AND substr(nspname, length(:prefix) + 1) ~ '^[0-9]+$'
    ORDER BY 1
""")
_PARTITION_VERSIONS = text("SELECT kafka_partition, CAST(xmin AS text) FROM partitions")


class ShardMoved(UnavailableError):
    """A rebalance moved a shard to a node on which the transaction has a different snapshot."""


def is_distributed(connection: Connection) -> bool:
    return get_scope(connection).is_distributed


def bind_shard(connection: Connection, partition_id: int, parameters: Parameters) -> Parameters:
    """Returns `parameters`, and the shard of `partition_id` for `IN_SHARD`."""
    return {**parameters, "shard": partition_id if is_distributed(connection) else None}


def list_shard_partitions(connection: Connection, schema: str) -> list[int]:
    """Returns the partitions that have a schema of views. There are none on one server."""
    return list(connection.scalars(_SHARD_PARTITIONS, {"prefix": f"{schema}."}))


def read_view_definition(connection: Connection, view: str) -> str:
    """Returns the query of `view`. A shard's unchanged copy has the same text as the original."""
    definition: str = connection.execute(_VIEW_DEFINITION, {"view": view}).scalar_one()
    return definition.replace(UNVERSIONED_ORDERS, "order_rows")


@contextmanager
def enter_shard(connection: Connection, partition_id: int | None) -> Iterator[None]:
    """Within the block, statements see only the shard of `partition_id`, or every shard if None.

    A shard can have other partitions too, so a statement still needs its own conditions.
    """
    scope = get_scope(connection)
    if not scope.is_distributed or (previous_id := scope.partition_id) == partition_id:
        yield
        return
    _set_shard(connection, partition_id)
    try:
        yield
    finally:
        scope.partition_id = previous_id
        # An aborted transaction accepts no statement, and its rollback restores the path.
        if _accepts_statements(connection):
            _set_shard(connection, previous_id)


def iterate_shards(
    connection: Connection, partition_ids: Iterable[int] | None = None
) -> Iterator[int | None]:
    """Enters each shard that has one of `partition_ids`, or each shard if that is None.

    Yields the shard's partition, or None on one server. Inside a shard, yields only that shard.
    """
    scope = get_scope(connection)
    if not scope.is_distributed or scope.partition_id is not None:
        yield scope.partition_id
        return
    shard_ids = set(list_shard_partitions(connection, scope.schema))
    if partition_ids is not None:
        shard_ids.intersection_update(partition_ids)
    if not shard_ids:
        return
    with enter_shard(connection, min(shard_ids)):
        for partition_id in sorted(shard_ids):
            if partition_id != scope.partition_id:
                _set_shard(connection, partition_id)
            yield partition_id


def iterate_shard_groups[Item](
    connection: Connection, items: Iterable[Item], get_partition_id: Callable[[Item], int]
) -> Iterator[list[Item]]:
    """Enters each shard that has one of `items`, and yields that shard's items."""
    groups: dict[int, list[Item]] = {}
    all_items = list(items)
    for item in all_items:
        groups.setdefault(get_partition_id(item), []).append(item)
    for partition_id in iterate_shards(connection, groups):
        if group := all_items if partition_id is None else groups.get(partition_id):
            yield group


@contextmanager
def enter_hashed_shard(
    connection: Connection, get_partition_id: Callable[[int], int]
) -> Iterator[None]:
    """Enters the shard of `get_partition_id(partition_count)`, unless a shard is already entered.

    The count is read from that same shard, unless partitions were added to the topic.
    """
    scope = get_scope(connection)
    if not scope.is_distributed or scope.partition_id is not None:
        yield
        return
    shard_count = len(list_shard_partitions(connection, scope.schema))
    with enter_shard(connection, get_partition_id(shard_count)):
        partition_count = connection.scalar(text("SELECT partitions FROM configurations"))
        with enter_shard(connection, get_partition_id(partition_count or shard_count)):
            yield


def execute_on_shards(
    connection: Connection,
    query: Executable,
    parameters: Parameters | None = None,
    partition_ids: Iterable[int] | None = None,
) -> list[Row[*tuple[Any, ...]]]:
    """Returns the rows of `query` from each shard. The caller merges any order, limit or sum."""
    shards = iterate_shards(connection, partition_ids)
    return [row for _ in shards for row in connection.execute(query, parameters)]


def is_true_on_any_shard(connection: Connection, query: Executable, parameters: Parameters) -> bool:
    return any(row[0] for row in execute_on_shards(connection, query, parameters))


@contextmanager
def detect_shard_moves(connection: Connection) -> Iterator[None]:
    """Raises `ShardMoved` on exit if a shard moved within the block, even if the block raises.

    Enter the block before a REPEATABLE READ transaction first reads a table. A move rewrites every
    row, so on the new node the row of `partitions` is invisible or has a different `xmin`.
    """
    if not is_distributed(connection):
        yield
        return
    versions = set(map(tuple, connection.execute(_PARTITION_VERSIONS)))

    def check_versions() -> None:
        if changes := versions ^ set(map(tuple, connection.execute(_PARTITION_VERSIONS))):
            partition_id = min(changes)[0]
            raise ShardMoved(f"a rebalance moved partition {partition_id} during the snapshot")

    try:
        yield
    except Exception:
        if _accepts_statements(connection):
            check_versions()
        raise
    check_versions()


def _accepts_statements(connection: Connection) -> bool:
    if connection.closed or connection.invalidated:
        return False
    return get_driver_connection(connection).info.transaction_status == TransactionStatus.INTRANS


def _set_shard(connection: Connection, partition_id: int | None) -> None:
    scope = get_scope(connection)
    shard_schema = None if partition_id is None else get_shard_schema(scope.schema, partition_id)
    connection.execute(_SET_SEARCH_PATH, {"shard_schema": shard_schema, "schema": scope.schema})
    scope.partition_id = partition_id
    if partition_id is not None:
        monitor_shard(connection, partition_id)
