"""Reads and writes many rows per statement, using the columns of the table definitions."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import astuple
from psycopg import postgres
from psycopg.copy import LibpqWriter
from sqlalchemy import Connection, Dialect, Table, TextClause, text

from ...schemas.attribute_access import build_attribute_getter
from ...schemas.fault_points import FaultPoint
from ...schemas.postgres.pipeline import Expectation, Pipeline
from .database import get_driver_connection, run_prepared
from .shards import IN_SHARD, bind_shard
from .tables import VERSIONED_TABLES, metadata

# The binary format of uuid and json is the raw bytes, and the rules hold both types as bytes.
_COPY_TYPES = {"UUID": "bytea", "JSON": "bytea"}
_COPY_BUFFER_BYTES = 64 * 1024
_JSON_ARRAY_TYPES = ("text", "jsonb")
"""The types whose values are passed as a JSON array, since an SQL array needs other escapes."""

KEYS = "ANY(CAST((SELECT CAST(:keys AS uuid[])) AS uuid[]))"
"""Matches the result of `encode_key_array`. The subquery avoids a planner estimate per key."""
XMIN = "CAST(CAST(stored.xmin AS text) AS bigint)"

INSIDE_COPY = FaultPoint[[Table]]()

type Names = tuple[str, ...]
"""Column names."""
type Columns = Mapping[str, str]
"""Maps column names to SQL types."""


class ConcurrentUpdateError(Exception):
    """Another transaction changed the rows after they were read."""


class WritePipeline(Pipeline):
    """Sends a batch's writes in one round trip. `connection` only identifies their shard."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(get_driver_connection(connection))
        self.connection = connection


def encode_key_array(keys: Iterable[bytes]) -> dict[str, str]:
    return {"keys": "{" + b"".join(keys).hex(",", 16) + "}"}


def build_input_relation(columns: Columns) -> str:
    """Returns SQL for a relation `input` with `columns`, bound with `encode_column_arrays`."""
    # In a select list the functions stream their values. In FROM, each would fill a tuple store.
    sources = [
        f"CAST(json_array_elements_text(CAST(:{name} AS json)) AS {sql_type}) AS {name}"
        if sql_type in _JSON_ARRAY_TYPES
        else f"unnest((SELECT CAST(:{name} AS {sql_type}[]))) AS {name}"
        for name, sql_type in columns.items()
    ]
    return f"(SELECT {', '.join(sources)}) AS input"


def build_lookup_relation(table: str, columns: Columns) -> str:
    """Returns SQL for a relation `stored`: the rows of `table` that match `input`.

    OFFSET 0 forces one index lookup per key. With a plain join, statistics from when the table
    was small can make the planner reverse the join order.
    """
    names = ", ".join(metadata.tables[table].columns.keys())
    if table in VERSIONED_TABLES:
        names += ", xmin"
    rows = f"SELECT {names} FROM {table} WHERE {_build_match_condition(columns)} OFFSET 0"
    input_relation = build_input_relation(columns)
    return f"(SELECT matched.* FROM {input_relation}, LATERAL ({rows}) matched) stored"


def build_key_condition(key: Iterable[str]) -> str:
    """Returns an UPDATE or DELETE condition that `stored` has the same `key` as `input`.

    With a plain equality, statistics from when the table was small can make the planner scan a
    whole index. ANY leaves a transaction that is `by_key` only one index lookup per input row.
    """
    return " AND ".join(f"stored.{name} = ANY(ARRAY[input.{name}])" for name in key)


def encode_column_arrays(columns: Columns, rows: Iterable[Sequence[object]]) -> dict[str, str]:
    """Encodes `rows` as one array per column, with msgspec, which is far faster than psycopg."""
    arrays, values = {}, list(zip(*rows, strict=True)) or [()] * len(columns)
    for (name, sql_type), column in zip(columns.items(), values, strict=True):
        array = msgspec.json.encode(column).decode()
        arrays[name] = array if sql_type in _JSON_ARRAY_TYPES else f"{{{array[1:-1]}}}"
    return arrays


def look_up_rows(
    connection: Connection, query: TextClause, columns: Columns, keys: Collection[Sequence[object]]
) -> Iterable[Any]:
    """Runs `query` with `keys` as its `input` relation, unless `keys` is empty."""
    return run_prepared(connection, query, encode_column_arrays(columns, keys)) if keys else ()


def define_row_type(table: Table) -> Callable[..., Struct]:
    """Defines a struct with the columns of `table`, for a table that has no class in `rules`."""
    return msgspec.defstruct("Row", [str(column.name) for column in table.columns])


def copy_rows(connection: Connection, table: Table, rows: Sequence[Struct]) -> None:
    """Inserts structs whose leading fields are the table's columns, in any order."""
    if not rows:
        return
    names = rows[0].__struct_fields__[: len(table.columns)]
    statement, types = _build_copy_statement(table, names, connection.dialect)
    cursor = get_driver_connection(connection).cursor()
    # libpq moves its whole unsent buffer after each partial send, so keep that buffer small.
    writer = LibpqWriter(cursor, flush_threshold=_COPY_BUFFER_BYTES)
    with cursor.copy(statement, writer=writer) as copy:
        copy.set_types(types)
        INSIDE_COPY.trigger(table)
        write_row, columns = copy.write_row, slice(len(names))
        for row in rows:
            # Sorted rows are scattered in memory, and `astuple` overlaps their cache misses.
            write_row(astuple(row)[columns])


def insert_rows(pipeline: WritePipeline, table: Table, rows: Sequence[Struct]) -> None:
    """Inserts like `copy_rows`, without its two round trips. It is slower for each column."""
    if rows:
        statement, columns = _build_insert_statement(table)
        pipeline.execute(statement, _encode_attributes(columns, rows))


def update_rows(pipeline: WritePipeline, table: Table, names: Names, rows: Sequence[Any]) -> None:
    """Stores the attributes in `names`. Fails with `ConcurrentUpdateError` if an `xmin` changed."""
    if not rows:
        return
    statement, columns = _build_update_statement(table, names)
    arrays = _encode_attributes(columns, rows)
    parameters = bind_shard(pipeline.connection, rows[0].kafka_partition, arrays)
    error = ConcurrentUpdateError(f"A row of {table.name} was modified by another transaction.")
    pipeline.execute(statement, parameters, Expectation(len(rows), error))


def _encode_attributes(columns: Columns, rows: Sequence[Any]) -> dict[str, str]:
    return encode_column_arrays(columns, map(_build_row_getter(tuple(columns)), rows))


_build_row_getter = cache(build_attribute_getter)


def _build_match_condition(names: Iterable[str]) -> str:
    return " AND ".join(f"{name} = input.{name}" for name in names)


@lru_cache(maxsize=256)
def _build_copy_statement(table: Table, names: Names, dialect: Dialect) -> tuple[bytes, list[int]]:
    types = [table.c[name].type.compile(dialect) for name in names]
    statement = f"COPY {table.name} ({', '.join(names)}) FROM STDIN (FORMAT binary)"
    type_names = (_COPY_TYPES.get(sql_type, sql_type.lower()) for sql_type in types)
    return statement.encode(), list(map(postgres.types.get_oid, type_names))


def _get_column_types(table: Table, names: Iterable[str]) -> dict[str, str]:
    return {name: str(table.c[name].type).lower() for name in names}


@cache
def _build_insert_statement(table: Table) -> tuple[TextClause, Columns]:
    types = _get_column_types(table, table.columns.keys())
    source = f"SELECT * FROM {build_input_relation(types)}"
    return text(f"INSERT INTO {table.name} ({', '.join(types)}) {source}"), types


@cache
def _build_update_statement(table: Table, names: Names) -> tuple[TextClause, Columns]:
    key, _ = table.primary_key.columns.keys()  # The key's high bits are `kafka_partition`.
    types = _get_column_types(table, (key, *names)) | {"xmin": "xid"}
    assignments = ", ".join(f"{name} = input.{name}" for name in names)
    statement = f"""
        UPDATE {table.name} stored SET {assignments} FROM {build_input_relation(types)}
        WHERE {build_key_condition([key])} AND stored.xmin = input.xmin AND {IN_SHARD}
    """
    return text(statement), types
