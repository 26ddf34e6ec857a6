"""The `checkpoint` command verifies one snapshot of the projection, and writes it to files."""

import logging
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Struct
from sqlalchemy import Connection

from ....projector.retention import checkpoint_export, manifest
from ....projector.retention.archive_files import OWNER_NAME
from ....projector.retention.location import FileError, Location
from ....projector.retention.manifest import MANIFEST_NAME, Checkpoint, CheckpointError
from ....projector.retention.parquet import ParquetFile
from ....projector.storage.clock import read_server_time
from ....projector.storage.locks import acquire_command_lock, check_connection
from ....projector.storage.partitions import count_outcomes
from ....projector.storage.shards import detect_shard_moves
from ....schemas.errors import InputError
from ....schemas.fault_points import FaultPoint
from ....schemas.times import to_datetime
from ...projection import create_database_handle, open_snapshot
from ...runtime.logs import Progress
from ...settings import Settings
from ..verify import verify_snapshot
from .pacing import Pacer

AFTER_STEP = FaultPoint[[str]]()

_PROBE_NAME = "write-probe"

log = logging.getLogger("orderlane")


class CheckpointResult(Struct, frozen=True):
    name: str
    location: str
    """The checkpoint's own directory, without a URL's credentials and options."""
    outcomes: int
    rows: int
    size: int
    """The total size of the Parquet files, in bytes."""
    verify_seconds: float
    export_seconds: float


def checkpoint(to: str | os.PathLike[str], *, settings: Settings | None = None) -> CheckpointResult:
    """Writes the projection to a new directory under `to`, a path or an object store's URL.

    The call is safe under live traffic, and needs no Kafka. It raises `OrderlaneError`, and leaves
    no checkpoint, unless `verify` passes on the snapshot that it writes.
    """
    settings, location = settings or Settings(), Location.parse(to)
    namespace = settings.namespace
    if manifest.is_checkpoint_directory(location):
        raise InputError(f"{location} is a checkpoint; pass the directory that contains it")
    if location.has_file(OWNER_NAME):
        raise InputError(
            f"{location} is an archive location (it has {OWNER_NAME}), and cannot hold "
            "checkpoints; pass another location to --to"
        )
    # One transaction holds the lock and the snapshot, so a run that loses its lock also fails.
    with open_snapshot(settings) as connection:
        acquire_command_lock(connection, namespace, "checkpoint")
        name = _allocate_name(connection, location, namespace)
        with _create_directory(location, name) as directory:
            # Each node has its own snapshot, so a shard's rows are stable only if it stays there.
            with detect_shard_moves(connection):
                checkpoint_export.lock_tables(connection)
                # This query reads every shard, so the nodes' snapshots are close in time.
                outcome_count = count_outcomes(connection)
                AFTER_STEP.trigger("snapshot")
                started_at = time.monotonic()
                _require_no_findings(connection)
                verified_at = time.monotonic()
                AFTER_STEP.trigger("verify")
                files = _export_tables(connection, settings, directory)
                checkpoint_export.check_row_counts(connection, files)
                contents = checkpoint_export.build_manifest(connection, namespace, files)
            AFTER_STEP.trigger("export")
            Checkpoint(directory, contents).write_manifest()
            AFTER_STEP.trigger("manifest")
            manifest.open_checkpoint(directory, namespace)
            # Another run may delete the files after the lock is lost.
            check_connection(connection)
    return CheckpointResult(
        name=name,
        location=str(directory),
        outcomes=outcome_count,
        rows=sum(file.row_count for file in contents.files),
        size=sum(file.digest.size for file in contents.files),
        verify_seconds=round(verified_at - started_at, 3),
        export_seconds=round(time.monotonic() - verified_at, 3),
    )


def _allocate_name(connection: Connection, location: Location, namespace: str) -> str:
    """Deletes the namespace's incomplete checkpoints, and returns a name for the next one."""
    listing = manifest.list_checkpoints(location, namespace)
    # The query follows the listing, to prove that the lock was held while the listing was made.
    now = to_datetime(read_server_time(connection))
    for name in listing.incomplete_names:
        log.warning("deleting %s: it is incomplete, and has no %s", location / name, MANIFEST_NAME)
        location.delete_directory(name)
    return manifest.generate_checkpoint_name(namespace, now, listing.complete_names)


@contextmanager
def _create_directory(location: Location, name: str) -> Iterator[Location]:
    """Yields the checkpoint's directory, and deletes the directory if the block raises."""
    directory = location / name
    try:
        # Detect an unwritable location before `verify`, which can take minutes.
        directory.write_bytes(_PROBE_NAME, b"")
        directory.delete_file(_PROBE_NAME)
        yield directory
    except BaseException:
        try:
            # Delete the manifest first, so that an interrupted deletion leaves no manifest.
            directory.delete_file(MANIFEST_NAME)
            location.delete_directory(name)
        except FileError as error:
            log.warning("%s", error)
        raise


def _require_no_findings(connection: Connection) -> None:
    if findings := verify_snapshot(connection):
        first = findings[0]
        raise CheckpointError(
            f"no checkpoint was written, because `verify` failed. Finding 1 of {len(findings):,} "
            f"is {first.rule} on {first.name!r}: {first.problem}. Run `orderlane verify` for the "
            "list, and `orderlane rebuild --repair` to correct the rows"
        )


def _export_tables(
    connection: Connection, settings: Settings, directory: Location
) -> dict[str, list[ParquetFile]]:
    exports = checkpoint_export.plan_exports(connection)
    progress = Progress("checkpoint, files", len(exports))
    files_by_table = defaultdict(list)
    with create_database_handle(settings) as database:
        pacer = Pacer(database)
        for completed_count, export in enumerate(exports, 1):
            file = export.write_file(connection, directory, lambda _: pacer.pause_if_busy())
            files_by_table[export.table_name].append(file)
            AFTER_STEP.trigger(export.file_name)
            progress.report_count(completed_count)
    return files_by_table
