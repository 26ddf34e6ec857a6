"""Copies rows between PostgreSQL and Parquet in bounded memory.

Rows travel as CSV, which both PostgreSQL and Arrow convert in native code.
"""

from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pyarrow
from msgspec import Struct
from psycopg.abc import PQGen
from psycopg.errors import error_from_result
from psycopg.generators import fetch_many
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGconn
from psycopg.waiting import Wait
from pyarrow import csv, parquet
from sqlalchemy import Connection, text

from ..storage.database import get_driver_connection
from .location import FileDigest, FileError, Location

_CHUNK_BYTES = 16 * 1024 * 1024
"""The CSV size of one row group."""
TIMESTAMP = "timestamp with time zone"
_ARROW_TYPES = frozendict(
    {
        "smallint": pyarrow.int16(),
        "integer": pyarrow.int32(),
        "bigint": pyarrow.int64(),
        "boolean": pyarrow.bool_(),
        TIMESTAMP: pyarrow.timestamp("us", "UTC"),
    }
)
"""Every other type is stored as PostgreSQL's text representation, which loses nothing."""
_COLUMN_TYPES = text("""
    SELECT attname, format_type(atttypid, NULL) FROM pg_attribute
    WHERE attrelid = CAST(:relation AS regclass) AND attnum > 0 AND NOT attisdropped ORDER BY attnum
""")
_PARSE_OPTIONS = csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=False)

type ColumnTypes = Mapping[str, str]
"""Maps column names to SQL types."""
type RowCallback = Callable[[int], object]
"""Receives the number of rows in each chunk, to report progress."""


class ParquetFile(Struct, frozen=True):
    """A manifest's entry for one file."""

    name: str
    row_count: int
    digest: FileDigest


def read_column_types(connection: Connection, relation: str) -> dict[str, str]:
    return dict(connection.execute(_COLUMN_TYPES, {"relation": relation}).all())


def export_query(
    connection: Connection,
    query: str,
    columns: ColumnTypes,
    location: Location,
    name: str,
    on_rows: RowCallback = bool,
) -> ParquetFile:
    """Writes the result of `query`, whose select list must match `columns`, and reads it back."""
    schema = build_schema(columns)
    with open_query(connection, query, schema) as tables:
        return write_tables(tables, schema, location, name, on_rows)


def build_schema(columns: ColumnTypes) -> pyarrow.Schema:
    return pyarrow.schema(
        (column, _ARROW_TYPES.get(sql, pyarrow.string())) for column, sql in columns.items()
    )


def open_query(
    connection: Connection, query: str, schema: pyarrow.Schema
) -> closing[Generator[pyarrow.Table]]:
    """Yields the result of `query` in chunks, within a block."""
    # A suspended COPY holds the connection's lock, which a rollback after a failed write needs.
    return closing(_read_tables(connection, query, schema))


def write_tables(
    tables: Iterator[pyarrow.Table],
    schema: pyarrow.Schema,
    location: Location,
    name: str,
    on_rows: RowCallback = bool,
) -> ParquetFile:
    """Writes `tables` to one file, and raises `FileError` unless every row can be read back."""
    row_count = 0
    with (
        location.create_file(name) as file,
        parquet.ParquetWriter(file, schema, compression="zstd", write_page_checksum=True) as writer,
    ):
        for table in tables:
            writer.write_table(table)
            row_count += table.num_rows
            on_rows(table.num_rows)
    if (actual_count := sum(map(len, read_tables(location, name)))) != row_count:
        raise FileError(f"{location}/{name} has {actual_count:,} rows, expected {row_count:,}")
    return ParquetFile(name, row_count, location.compute_digest(name))


def read_tables(
    location: Location, name: str, columns: list[str] | None = None
) -> Iterator[pyarrow.Table]:
    """Yields each row group of a file, after verifying its page checksums."""
    with location.open_file(name) as file:
        reader = parquet.ParquetFile(file, page_checksum_verification=True)
        for index in range(reader.num_row_groups):
            yield reader.read_row_group(index, columns, use_threads=False)


def import_file(
    connection: Connection,
    table_name: str,
    location: Location,
    name: str,
    on_rows: RowCallback = bool,
    *,
    freeze: bool = False,
) -> None:
    """Inserts a file's rows into the columns of the same names.

    Set `freeze` if this transaction created the table, so that no vacuum rewrites its pages.
    """
    quote = connection.dialect.identifier_preparer.quote_identifier
    options = f"FORMAT csv, ENCODING 'UTF8', FREEZE {freeze}"
    chunks = _read_csv_chunks(location, name)
    # A thread converts the next row group while PostgreSQL loads the current one.
    with closing(chunks), ThreadPoolExecutor(1) as executor:
        future = executor.submit(next, chunks, None)
        while chunk := future.result():
            future = executor.submit(next, chunks, None)
            column_names, row_count, content = chunk
            target = f"{quote(table_name)} ({', '.join(map(quote, column_names))})"
            statement = f"COPY {target} FROM STDIN ({options})"
            with get_driver_connection(connection).cursor().copy(statement.encode()) as copy:
                copy.write(content)
            on_rows(row_count)


def _read_csv_chunks(location: Location, name: str) -> Generator[tuple[list[str], int, memoryview]]:
    """Yields the column names, row count and CSV of each row group."""
    for table in read_tables(location, name):
        buffer = pyarrow.BufferOutputStream()
        csv.write_csv(table, buffer, csv.WriteOptions(include_header=False))
        yield table.column_names, table.num_rows, memoryview(buffer.getvalue()).cast("B")


def _read_tables(
    connection: Connection, query: str, schema: pyarrow.Schema
) -> Generator[pyarrow.Table]:
    connection.execute(text("SET LOCAL bytea_output = hex"))
    statement = f"COPY ({query}) TO STDOUT (FORMAT csv, ENCODING 'UTF8')"
    driver = get_driver_connection(connection)
    with driver.cursor().copy(statement.encode()):
        has_more = True
        while has_more:
            chunk = _start_chunk(schema)
            has_more = driver.wait(_receive_rows(driver.pgconn, chunk))
            yield _parse_chunk(chunk, schema)


def _receive_rows(pgconn: PGconn, chunk: bytearray) -> PQGen[bool]:
    """Appends whole rows to `chunk` until it is full. Returns False at the end of the COPY.

    Iterating over psycopg's `Copy` would call `wait` for each row, which is several times slower.
    """
    while len(chunk) <= _CHUNK_BYTES:
        size, row = pgconn.get_copy_data(1)
        if size > 0:
            chunk += row
        elif size == 0:
            if (yield Wait.R):
                pgconn.consume_input()
        else:
            for result in (yield from fetch_many(pgconn)):
                if result.status != ExecStatus.COMMAND_OK:
                    raise error_from_result(result)
            return False
    return True


def _start_chunk(schema: pyarrow.Schema) -> bytearray:
    # Without a header, Arrow would strip a byte order mark from the first row's first value.
    return bytearray(",".join(schema.names).encode() + b"\n")


def _parse_chunk(chunk: bytearray, schema: pyarrow.Schema) -> pyarrow.Table:
    # PostgreSQL writes NULL as an empty field, and an empty string as a quoted empty field.
    conversion = csv.ConvertOptions(
        column_types=schema,
        null_values=[""],
        true_values=["t"],
        false_values=["f"],
        strings_can_be_null=True,
        quoted_strings_can_be_null=False,
    )
    options = csv.ReadOptions(block_size=len(chunk), use_threads=False)
    return csv.read_csv(pyarrow.py_buffer(chunk), options, _PARSE_OPTIONS, conversion)
