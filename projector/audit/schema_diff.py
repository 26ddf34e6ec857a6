"""Compares the live schema with a rebuilt schema, and copies rebuilt rows to the live schema."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from msgspec import Struct
from sqlalchemy import Connection, Table, text

from ...schemas.errors import OrderlaneError
from ..storage import tables
from ..storage.bulk import build_input_relation, encode_column_arrays
from ..storage.database import read_schema_version, require_current_version
from ..storage.shards import IN_SHARD, bind_shard

_DERIVED_TABLES = (
    *(tables.facts, tables.orders, tables.open_orders, tables.allocations, tables.balances),
    *(tables.resources, tables.pending, tables.dead_letters, tables.configurations),
    tables.conflicts,
    *(tables.markers, tables.archives, tables.archived_balances, tables.archived_lanes),
    *(tables.erased_facts, tables.erased_dead_letters),
)
"""The tables whose rows are a function of the two topics."""
_NAME_COLUMNS = ("operation_id", "order_id", "resource_id", "party")
_COLUMN_DEFINITIONS = text("""
    SELECT quote_ident(attname) || ' ' || format_type(atttypid, atttypmod) FROM pg_attribute
    WHERE attrelid = CAST(:table AS regclass) AND attnum > 0 AND NOT attisdropped ORDER BY attnum
""")


class Difference(Struct, frozen=True):
    table: str
    kind: str
    """`missing` from the live schema, `extra` in the live schema, or `changed`."""
    partition: int
    key: tuple[Any, ...]
    tenant: str | None
    lane: str | None
    name: str | None
    columns: list[str]
    """The names of the columns that differ."""


def check_columns(connection: Connection, live_schema: str, rebuilt_schema: str) -> None:
    """Raises unless each table has the same columns in both schemas.

    `find_row_differences` compares whole rows, so the column order must match too.
    """
    for table in _DERIVED_TABLES:
        actual = _read_column_definitions(connection, live_schema, table)
        expected = _read_column_definitions(connection, rebuilt_schema, table)
        if actual == expected:
            continue
        require_current_version(read_schema_version(connection))
        problems = [f"has the unexpected column {name}" for name in actual if name not in expected]
        problems += [f"lacks the column {name}" for name in expected if name not in actual]
        raise OrderlaneError(
            f"cannot rebuild: table {live_schema}.{table.name} "
            f"{' and '.join(problems) or 'has its columns in a different order'}; "
            "revert the ALTER TABLE, and store custom columns in a separate table"
        )


def find_row_differences(connection: Connection, rebuilt_schema: str) -> Iterator[Difference]:
    """Yields the rows that differ between the connection's live schema and `rebuilt_schema`.

    Each key includes `kafka_partition`, so Citus compares each pair of shards on their node. Unlike
    a shard's views, the tables also have the rows of unknown partitions.
    """
    for table in _DERIVED_TABLES:
        keys = table.primary_key.columns.keys()
        changed_names = ", ".join(
            f"CASE WHEN CAST(live.{name} AS text) IS DISTINCT FROM CAST(rebuilt.{name} AS text) "
            f"THEN '{name}' END"
            for name in sorted(table.columns.keys())
        )
        query = text(f"""
            SELECT CASE WHEN live.{keys[0]} IS NULL THEN 'missing'
                    WHEN rebuilt.{keys[0]} IS NULL THEN 'extra' ELSE 'changed' END,
                kafka_partition,
                coalesce(to_jsonb(rebuilt), to_jsonb(live)) - 'value' - 'details' - 'lifecycles',
                array_remove(ARRAY[{changed_names}], NULL)
            FROM {table.name} live
            FULL JOIN {_qualify_table(connection, rebuilt_schema, table)} rebuilt
                USING ({", ".join(keys)})
            WHERE live.{keys[0]} IS NULL OR rebuilt.{keys[0]} IS NULL OR live *<> rebuilt
        """)
        for kind, partition_id, row, changed_columns in connection.execute(query):
            columns = changed_columns if kind == "changed" else []
            name = next(filter(None, map(row.get, _NAME_COLUMNS)), None)
            key = tuple(row[column] for column in keys)
            tenant, lane = row.get("tenant"), row.get("lane")
            # `table.name` is a subclass of str, which the JSON encoder rejects.
            yield Difference(str(table.name), kind, partition_id, key, tenant, lane, name, columns)


def replace_rows(
    connection: Connection,
    rebuilt_schema: str,
    row_differences: Iterable[Difference],
    copy_partition_id: int,
) -> None:
    """Replaces live rows with rebuilt rows, and copies the old rows to `replaced_rows`.

    The copies are stored in `copy_partition_id`. An old row's own partition can be unknown, and
    then has no shard for `erase` and `checkpoint` to read.
    """
    key_groups = defaultdict(list)
    for difference in row_differences:
        key_groups[difference.table, difference.partition].append(difference.key)
    for (table_name, partition_id), keys in key_groups.items():
        table = tables.metadata.tables[table_name]
        key_columns, dialect = table.primary_key, connection.dialect
        types = {column.name: column.type.compile(dialect).lower() for column in key_columns}
        input_relation = build_input_relation(types)
        key_condition = f"({', '.join(types)}) IN (SELECT * FROM {input_relation}) AND {IN_SHARD}"
        columns = ", ".join(table.columns.keys())
        archive = f"""
            WITH old AS (DELETE FROM {table.name} stored WHERE {key_condition} RETURNING *)
            INSERT INTO replaced_rows
            SELECT now(), '{table.name}', to_json(old), {copy_partition_id:d} FROM old
        """
        copy = f"""
            INSERT INTO {table.name} ({columns})
            SELECT {columns} FROM {_qualify_table(connection, rebuilt_schema, table)} stored
            WHERE {key_condition}
        """
        parameters = bind_shard(connection, partition_id, encode_column_arrays(types, keys))
        for statement in archive, copy:
            connection.execute(text(statement), parameters)


def _read_column_definitions(connection: Connection, schema: str, table: Table) -> Sequence[str]:
    parameters = {"table": _qualify_table(connection, schema, table)}
    return connection.scalars(_COLUMN_DEFINITIONS, parameters).all()


def _qualify_table(connection: Connection, schema: str, table: Table) -> str:
    return f"{connection.dialect.identifier_preparer.quote_identifier(schema)}.{table.name}"
