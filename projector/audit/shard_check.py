"""Finds the inconsistencies that no check inside one shard can see.

Each is invalid at any time, so the checks need no snapshot across shards.
"""

from collections.abc import Iterator
from itertools import batched

from sqlalchemy import Connection, text

from ..storage import tables
from ..storage.bulk import encode_key_array
from ..storage.database import get_scope, get_shard_schema
from ..storage.selection import Selection
from ..storage.shards import enter_shard, list_shard_partitions, read_view_definition
from .verifier import Finding, create_partition_finding, stream_rows

_KEY_BATCH_SIZE = 10_000
_FACT_PARTITIONS = text("""
    SELECT uuid_send(operation_key), kafka_partition FROM fact_rows
    WHERE operation_key = ANY(CAST(:keys AS uuid[]))
""")
_SCHEMA_EXISTS = text("SELECT to_regnamespace(quote_ident(:schema)) IS NOT NULL")


def find_cross_partition_duplicates(
    connection: Connection, selection: Selection
) -> Iterator[Finding]:
    """Finds the pending operations that have a fact in another partition."""
    query = text(f"""
        SELECT uuid_send(operation_key), kafka_partition, tenant, lane, order_id, operation_id
        FROM pending_rows p WHERE {selection.to_sql("p")}
    """)
    pending_rows = stream_rows(connection, query, selection.parameters)
    for rows in batched(pending_rows, _KEY_BATCH_SIZE, strict=False):
        rows_by_key = {row[0]: row for row in rows}
        for key, fact_partition in connection.execute(
            _FACT_PARTITIONS, encode_key_array(rows_by_key)
        ):
            _, partition_id, tenant, lane, order_id, operation_id = rows_by_key[key]
            if fact_partition != partition_id:
                problem = f"the operation has a pending row in partition {partition_id}"
                problem += f" and a fact in partition {fact_partition}"
                yield Finding("fact_pairing", tenant, lane, order_id, operation_id, problem)


def find_rows_outside_shards(connection: Connection, selection: Selection) -> Iterator[Finding]:
    """Finds the rows that no shard schema selects, and that the other checks therefore skip."""
    schema = get_scope(connection).schema
    if not (partition_ids := list_shard_partitions(connection, schema)):
        return
    for name, table in tables.metadata.tables.items():
        if table is tables.replaced_rows or not selection.parameters.keys() <= set(table.c.keys()):
            continue
        query = text(f"""
            SELECT kafka_partition, count(*) FROM {name} t
            WHERE kafka_partition <> ALL(CAST(:partition_ids AS smallint[]))
                AND {selection.to_sql("t")}
            GROUP BY 1 ORDER BY 1
        """)
        parameters = {**selection.parameters, "partition_ids": partition_ids}
        for partition_id, row_count in connection.execute(query, parameters).all():
            shard_schema = get_shard_schema(schema, partition_id)
            # `init` can have added the partition after the coordinator's snapshot was taken.
            if not connection.scalar(_SCHEMA_EXISTS, {"schema": shard_schema}):
                problem = f'{name} has {row_count} rows, but schema "{shard_schema}" does not exist'
                yield create_partition_finding("shard", partition_id, problem)


def compare_shard_view(connection: Connection, partition_id: int, view: str) -> Iterator[Finding]:
    """Checks that the shard's copy of `view`, which `verify` reads, is the view that users read."""
    definitions = set()
    for shard_id in partition_id, None:
        with enter_shard(connection, shard_id):
            definitions.add(read_view_definition(connection, view))
    if len(definitions) > 1:
        shard_schema = get_shard_schema(get_scope(connection).schema, partition_id)
        problem = f'the view {view} differs from its copy in schema "{shard_schema}"'
        yield create_partition_finding("shard", partition_id, problem)
