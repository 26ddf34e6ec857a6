"""Selects the two checkpoints that must cover every record that `trim` deletes."""

from collections.abc import Sequence

from msgspec import Struct

from ....projector.retention import manifest
from ....projector.retention.location import FileError, Location
from ....projector.retention.manifest import MANIFEST_NAME, Checkpoint, CheckpointError
from ....projector.retention.parquet import read_tables
from ....projector.storage.partitions import Partition
from ....schemas.errors import InputError
from ...runtime.logs import Progress
from .checkpoint_source import check_topics_continue
from .trim_rows import PendingRecord, select_oldest_pending
from .trim_state import LiveLog

REQUIRED_CHECKPOINT_COUNT = 2


class CheckpointSelection(Struct, frozen=True):
    checkpoints: list[Checkpoint]
    """The two newest valid checkpoints, newest first."""
    pending_records: list[list[PendingRecord]]
    """For each checkpoint, the pending operations that bound the cut."""
    rejections: list[str]
    """The reason for which each newer or incomplete checkpoint is not counted."""

    def check_current(self, partitions: Sequence[Partition]) -> None:
        """Raises if a checkpoint was removed or outdated since its files were hashed."""
        for checkpoint in self.checkpoints:
            for name in (MANIFEST_NAME, *(file.name for file in checkpoint.manifest.files)):
                if not checkpoint.directory.has_file(name):
                    raise CheckpointError(f"checkpoint {checkpoint} lost {name} during the trim")
            if mismatch := checkpoint.find_history_mismatch(partitions):
                raise CheckpointError(mismatch)


def select_checkpoints(location: Location, live_log: LiveLog) -> CheckpointSelection:
    """Hashes checkpoints, newest first, until two are valid. Raises if fewer are valid."""
    if manifest.is_checkpoint_directory(location):
        raise InputError(f"{location} is one checkpoint; pass the location that has all of them")
    if not location.list_names():
        raise CheckpointError(
            f"{location} does not exist or is empty; pass the location of "
            "`orderlane checkpoint --to` to --from"
        )
    namespace = live_log.cluster.settings.namespace
    listing = manifest.list_checkpoints(location, namespace)
    selection = CheckpointSelection([], [], [])
    for name in listing.incomplete_names:
        problem = f"checkpoint {location / name} is incomplete: it has no {MANIFEST_NAME}"
        selection.rejections.append(problem)
    progress = Progress("trim, checked checkpoints", REQUIRED_CHECKPOINT_COUNT)
    for name in reversed(listing.complete_names):
        try:
            checkpoint = manifest.open_checkpoint(location / name, namespace)
            partitions = live_log.read_partitions()
            if mismatch := checkpoint.find_history_mismatch(partitions):
                raise CheckpointError(mismatch)
            check_topics_continue(live_log.cluster, checkpoint)
            pending_records = _read_pending_records(checkpoint)
        except (CheckpointError, FileError) as error:
            selection.rejections.append(str(error))
            continue
        selection.checkpoints.append(checkpoint)
        selection.pending_records.append(pending_records)
        if len(selection.checkpoints) == REQUIRED_CHECKPOINT_COUNT:
            return selection
        progress.report_count(len(selection.checkpoints))
    problem = (
        f"trim needs {REQUIRED_CHECKPOINT_COUNT} valid checkpoints of namespace {namespace!r}, and "
        f"{location} has {len(selection.checkpoints)}; take one with `orderlane checkpoint`"
    )
    if names := listing.other_namespaces:
        selection.rejections.append(f"it has checkpoints of {', '.join(map(repr, names))}")
    raise CheckpointError("\n".join((problem, *selection.rejections)))


def _read_pending_records(checkpoint: Checkpoint) -> list[PendingRecord]:
    return select_oldest_pending(
        PendingRecord(**row)
        for file in checkpoint.manifest.tables["pending_rows"]
        for table in read_tables(checkpoint.directory, file.name)
        for row in table.select(PendingRecord.__struct_fields__).to_pylist()
    )
