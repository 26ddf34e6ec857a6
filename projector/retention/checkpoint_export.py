"""Divides a snapshot's tables into checkpoint files, and describes the snapshot in a manifest."""

from collections.abc import Iterator, Mapping

from msgspec import Struct
from sqlalchemy import Connection, Table, func, select, text

from ..storage import tables
from ..storage.outbox import read_last_published_sequence
from ..storage.partitions import read_partitions
from ..storage.shards import iterate_shards
from .location import Location
from .manifest import PARTITION_FIELDS, CheckpointError, Manifest, PartitionPosition
from .parquet import ColumnTypes, ParquetFile, RowCallback, export_query, read_column_types

PAGES_PER_FILE = 32_768
"""256 MiB of a table or a shard. A Citus coordinator spools one file's rows to a temporary file."""

_CLEARED_COLUMNS = frozendict(partitions=("lease_token", "lease_owner", "lease_expires", "halt"))
"""The columns that describe a running processor, which are exported as NULL."""
_TABLE_PAGE_COUNT = (
    "SELECT pg_relation_size('{table}') / CAST(current_setting('block_size') AS integer)"
)
# The coordinator's own relation is empty, so a shard's size takes a scan.
_SHARD_PAGE_COUNT = (
    "SELECT CAST((CAST(CAST(max(ctid) AS text) AS point))[0] AS bigint) + 1 FROM {rows}"
)


class FileExport(Struct, frozen=True):
    table_name: str
    file_name: str
    query: str
    columns: ColumnTypes

    def write_file(
        self, connection: Connection, directory: Location, on_rows: RowCallback
    ) -> ParquetFile:
        # The planner could otherwise scan the whole table for each page range.
        connection.execute(text("SET LOCAL enable_seqscan = off"))
        file = export_query(
            connection, self.query, self.columns, directory, self.file_name, on_rows
        )
        connection.execute(text("SET LOCAL enable_seqscan = on"))
        return file


def lock_tables(connection: Connection) -> None:
    """Blocks table rewrites, which would move rows between page ranges. Writes continue."""
    connection.execute(text(f"LOCK {', '.join(tables.metadata.tables)} IN ACCESS SHARE MODE"))


def plan_exports(connection: Connection) -> list[FileExport]:
    """Returns at least one file for each table. No file has rows of two shards."""
    shard_ids = list(iterate_shards(connection))
    return [
        export
        for table in tables.metadata.tables.values()
        for export in _plan_table_exports(connection, table, shard_ids)
    ]


def check_row_counts(connection: Connection, files: Mapping[str, list[ParquetFile]]) -> None:
    """Raises unless the files of each table have as many rows as the table."""
    for name, table in tables.metadata.tables.items():
        expected = connection.execute(select(func.count()).select_from(table)).scalar_one()
        if (actual := sum(file.row_count for file in files[name])) != expected:
            raise CheckpointError(f"exported {actual:,} rows of {name}, expected {expected:,}")


def build_manifest(
    connection: Connection, namespace: str, files: Mapping[str, list[ParquetFile]]
) -> Manifest:
    partitions = read_partitions(connection)
    lifecycles = list(dict.fromkeys(row.configuration.lifecycles for row in partitions))
    positions = [
        PartitionPosition(
            **{name: getattr(partition, name) for name in PARTITION_FIELDS},
            last_published_sequence=read_last_published_sequence(connection, partition),
            lifecycles_index=lifecycles.index(partition.configuration.lifecycles),
        )
        for partition in partitions
    ]
    return Manifest(
        namespace=namespace,
        created_at=connection.execute(select(func.transaction_timestamp())).scalar_one(),
        schema_version=tables.SCHEMA_VERSION,
        lane_partition_count=partitions[0].configuration.partitions,
        lifecycles=lifecycles,
        positions=positions,
        tables=dict(files),
    )


def _plan_table_exports(
    connection: Connection, table: Table, shard_ids: list[int | None]
) -> Iterator[FileExport]:
    name, quote = str(table.name), connection.dialect.identifier_preparer.quote_identifier
    # A column that a user has added is omitted, because `init --from` would not create it.
    stored_types = read_column_types(connection, name)
    columns = {str(column.name): stored_types.get(column.name, "text") for column in table.columns}
    cleared_columns = _CLEARED_COLUMNS.get(name, ())
    values = ", ".join("NULL" if key in cleared_columns else quote(key) for key in columns)
    sources = [rows for key in shard_ids for rows in _split_shard(connection, name, key)]
    for index, rows in enumerate(sources or [f"{name} WHERE false"]):
        yield FileExport(
            name, f"{name}.{index:05}.parquet", f"SELECT {values} FROM {rows}", columns
        )


def _split_shard(connection: Connection, table_name: str, shard_id: int | None) -> Iterator[str]:
    """Yields a FROM and a WHERE clause for each page range. A shard's view has no `ctid`."""
    condition = "true" if shard_id is None else f"kafka_partition = {shard_id:d}"
    rows = f"{table_name} WHERE {condition}"
    query = _TABLE_PAGE_COUNT if shard_id is None else _SHARD_PAGE_COUNT
    page_count = connection.scalar(text(query.format(table=table_name, rows=rows))) or 0
    for start in range(0, page_count, PAGES_PER_FILE):
        yield f"{rows} AND ctid >= '({start},0)' AND ctid < '({start + PAGES_PER_FILE},0)'"
