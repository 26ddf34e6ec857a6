"""Loads a checkpoint into an empty schema, in the caller's transaction."""

from collections.abc import Callable, Mapping

from sqlalchemy import Connection, text

from ...schemas.fault_points import FaultPoint
from ..storage import tables
from ..storage.ddl import execute_ddl
from ..storage.migrations import migrate
from .location import FileError
from .manifest import Checkpoint, CheckpointError
from .parquet import ParquetFile, import_file

AFTER_LOAD_STEP = FaultPoint[[str]]()

type ProgressCallback = Callable[[int], object]
"""Receives the amount of completed work."""
type ProgressFactory = Callable[[str, int], ProgressCallback]
"""Receives the description and the total of one phase."""

_UNLOADED_TABLES = ("replaced_rows",)
"""An ERASE record does not change these rows, so loading them could restore erased data."""
_INDEX_STATEMENTS = text("""
    SELECT
        CASE WHEN c.oid IS NULL THEN format('DROP INDEX %s', CAST(indexrelid AS regclass))
            ELSE format('ALTER TABLE %I DROP CONSTRAINT %I', name, conname) END,
        CASE WHEN c.oid IS NULL THEN pg_get_indexdef(indexrelid)
            ELSE format(
                'ALTER TABLE %I ADD CONSTRAINT %I %s', name, conname, pg_get_constraintdef(c.oid)
            ) END
    FROM unnest(CAST(:names AS text[])) AS name
    JOIN pg_index ON indrelid = to_regclass(quote_ident(name))
    LEFT JOIN pg_constraint c ON conindid = indexrelid AND conrelid = indrelid
    ORDER BY indexrelid
""")


def load_checkpoint(
    connection: Connection,
    schema: str,
    checkpoint: Checkpoint,
    distribute_tables: Callable[[], object],
    start_progress: ProgressFactory,
) -> None:
    """Creates `schema` at the checkpoint's version, loads the rows, and migrates the schema.

    `schema` must be on the search path of `connection`. `distribute_tables` is called once, as
    soon as the tables have this release's version.
    """
    manifest = checkpoint.manifest
    if manifest.schema_version > tables.SCHEMA_VERSION:
        raise CheckpointError(
            f"checkpoint {checkpoint} has schema version {manifest.schema_version}, and this "
            f"release supports up to {tables.SCHEMA_VERSION}; upgrade Orderlane"
        )
    migrate(connection, schema, manifest.schema_version)
    files_by_table = {
        name: files
        for name, files in manifest.tables.items()
        if name not in _UNLOADED_TABLES and any(file.row_count for file in files)
    }
    # Building an index from all rows is several times faster than maintaining it during COPY.
    index_statements = connection.execute(_INDEX_STATEMENTS, {"names": list(files_by_table)}).all()
    for drop_statement, _ in index_statements:
        execute_ddl(connection, drop_statement)
    if is_current := manifest.schema_version == tables.SCHEMA_VERSION:
        distribute_tables()
    AFTER_LOAD_STEP.trigger("schema")
    _load_rows(connection, checkpoint, files_by_table, start_progress)
    connection.execute(text("SET LOCAL maintenance_work_mem = '256MB'"))
    report_count = start_progress("loading the checkpoint, indexes", len(index_statements))
    for completed_count, (_, create_statement) in enumerate(index_statements, 1):
        execute_ddl(connection, create_statement)
        report_count(completed_count)
    AFTER_LOAD_STEP.trigger("indexes")
    if not is_current:
        migrate(connection, schema)
        distribute_tables()
    connection.execute(text(f"ANALYZE {', '.join(tables.metadata.tables)}"))
    AFTER_LOAD_STEP.trigger("analyze")


def _load_rows(
    connection: Connection,
    checkpoint: Checkpoint,
    files_by_table: Mapping[str, list[ParquetFile]],
    start_progress: ProgressFactory,
) -> None:
    total_count = sum(file.row_count for files in files_by_table.values() for file in files)
    report_count = start_progress("loading the checkpoint, rows", total_count)
    loaded_count = 0

    def add_rows(row_count: int) -> None:
        nonlocal loaded_count
        loaded_count += row_count
        report_count(loaded_count)

    directory = checkpoint.directory
    for table_name, files in files_by_table.items():
        for file in files:
            expected_count = loaded_count + file.row_count
            try:
                import_file(connection, table_name, directory, file.name, add_rows, freeze=True)
            except FileError as error:
                raise CheckpointError(f"checkpoint {checkpoint} is unusable: {error}") from None
            if loaded_count != expected_count:
                raise CheckpointError(f"{directory}/{file.name} changed while it was being loaded")
            AFTER_LOAD_STEP.trigger(file.name)
