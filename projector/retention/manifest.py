"""A checkpoint's stored format: its directory name and its manifest.

A location has one directory for each checkpoint, named `<namespace>-<UTC time>-<random suffix>`.
The manifest is written last, so a directory without a manifest is incomplete.
"""

import logging
import re
import secrets
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Self

from msgspec import Struct

from ...schemas.errors import OrderlaneError
from ...schemas.messages.control import Configuration
from ..storage.partitions import Partition
from .envelope import FormatVersionError, read_envelope, write_envelope
from .location import FileError, Location
from .parquet import ParquetFile

FORMAT_VERSION = 1
MANIFEST_NAME = "manifest.json"

_TIME_FORMAT = "%Y%m%dT%H%M%S%fZ"
_NAME_PATTERN = re.compile(r"(?P<namespace>[a-z0-9_-]+)-(?P<time>\d{8}T\d{12}Z)-[0-9a-f]{8}")

log = logging.getLogger("orderlane")


class CheckpointError(OrderlaneError):
    """A checkpoint is missing, incomplete or damaged, or cannot be used with this namespace."""


class PartitionPosition(Struct, frozen=True):
    """A checkpoint covers decisions below `next_offset`, and outcomes up to `last_sequence`."""

    kafka_partition: int
    generation: int
    next_offset: int
    answered_to: int
    last_sequence: int
    last_published_sequence: int
    """The outcomes after this sequence are in the checkpoint's outbox."""
    outcome_shift: int
    cluster_id: str
    decisions_topic_id: str
    outcomes_topic_id: str
    last_record_offset: int | None
    last_record_time: int | None
    last_posted_at: int
    rules_offsets: tuple[int, ...]
    lifecycles_index: int
    """The index of the partition's lifecycle files in `Manifest.lifecycles`."""

    @property
    def first_needed_outcome_offset(self) -> int:
        """A restore from this position needs no lower offset of the outcomes topic."""
        return max(0, self.last_published_sequence + self.outcome_shift)


class Manifest(Struct, frozen=True):
    namespace: str
    created_at: datetime
    """The time of the snapshot, on the database server's clock."""
    schema_version: str
    lane_partition_count: int
    lifecycles: list[tuple[str, ...]]
    """Each distinct list of lifecycle files. Partitions differ only during a replacement."""
    positions: list[PartitionPosition]
    """One position for each partition, indexed by partition id."""
    tables: dict[str, list[ParquetFile]]

    @property
    def files(self) -> list[ParquetFile]:
        return [file for files in self.tables.values() for file in files]

    def build_partitions(self) -> list[Partition]:
        """Returns the partitions as of the checkpoint, without their pending operations."""
        return [
            Partition(
                configuration=Configuration(
                    self.lane_partition_count,
                    self.lifecycles[position.lifecycles_index],
                    1 + len(position.rules_offsets),
                ),
                **{name: getattr(position, name) for name in PARTITION_FIELDS},
            )
            for position in self.positions
        ]


PARTITION_FIELDS = [
    name for name in PartitionPosition.__struct_fields__ if name in Partition.__struct_fields__
]


class Checkpoint(Struct, frozen=True):
    directory: Location
    manifest: Manifest

    @classmethod
    def read(cls, directory: Location) -> Self:
        """Reads and validates the manifest. `check_files` validates the other files."""
        if not directory.has_file(MANIFEST_NAME):
            raise CheckpointError(
                f"checkpoint {directory} is incomplete: it has no {MANIFEST_NAME}"
            )
        try:
            return cls(directory, read_envelope(directory, MANIFEST_NAME, Manifest, FORMAT_VERSION))
        except (FileError, FormatVersionError) as error:
            raise CheckpointError(f"checkpoint {directory} is unusable: {error}") from None

    def __str__(self) -> str:
        return str(self.directory)

    def write_manifest(self) -> None:
        write_envelope(self.directory, MANIFEST_NAME, self.manifest, FORMAT_VERSION)

    def check_files(self) -> None:
        """Reads every file, and raises `CheckpointError` unless its size and hash match."""
        try:
            for file in self.manifest.files:
                self.directory.check_digest(file.name, file.digest)
        except FileError as error:
            raise CheckpointError(f"checkpoint {self} is unusable: {error}") from None

    def check_namespace(self, namespace: str) -> None:
        if self.manifest.namespace != namespace:
            raise CheckpointError(
                f"checkpoint {self} belongs to namespace {self.manifest.namespace!r}, "
                f"expected {namespace!r}"
            )

    def find_history_mismatch(self, live_partitions: Sequence[Partition]) -> str | None:
        """Returns why this checkpoint is not an earlier state of `live_partitions`, or None."""
        positions = dict(enumerate(self.manifest.positions))
        for live in live_partitions:
            partition_id = live.kafka_partition
            # A partition that was added after the checkpoint starts at generation 0 and offset 0.
            saved = positions.get(partition_id)
            if live.generation > (saved.generation if saved else 0):
                return (
                    f"checkpoint {self} predates the latest `skip` or `adopt` of partition "
                    f"{partition_id}; take a new one with `orderlane checkpoint`"
                )
            if saved is None:
                continue
            if (saved_ids := _format_log_ids(saved)) != (live_ids := _format_log_ids(live)):
                return (
                    f"checkpoint {self} belongs to other topics: {saved_ids}, expected {live_ids}"
                )
            if saved.generation > live.generation or saved.last_sequence > live.last_sequence:
                return (
                    f"checkpoint {self} is ahead of the database in partition {partition_id}: it "
                    f"has outcome {saved.last_sequence} of generation {saved.generation}, and the "
                    f"database has outcome {live.last_sequence} of generation {live.generation}"
                )
        return None


class CheckpointListing(Struct, frozen=True):
    """The names of one namespace's checkpoint directories, oldest first."""

    complete_names: list[str]
    """The directories that have a manifest. Their files have not been checked."""
    incomplete_names: list[str]
    other_namespaces: list[str]


def list_checkpoints(location: Location, namespace: str) -> CheckpointListing:
    listing = CheckpointListing([], [], [])
    for match in filter(None, map(_NAME_PATTERN.fullmatch, location.list_names())):
        if match["namespace"] != namespace:
            if match["namespace"] not in listing.other_namespaces:
                listing.other_namespaces.append(match["namespace"])
        elif (location / match[0]).has_file(MANIFEST_NAME):
            listing.complete_names.append(match[0])
        else:
            listing.incomplete_names.append(match[0])
    return listing


def generate_checkpoint_name(namespace: str, now: datetime, existing_names: Sequence[str]) -> str:
    """Returns a name that sorts after `existing_names`, even if the clock has been set back."""
    for match in filter(None, map(_NAME_PATTERN.fullmatch, existing_names)):
        existing_time = datetime.strptime(match["time"], _TIME_FORMAT).replace(tzinfo=UTC)
        now = max(now, existing_time + timedelta(microseconds=1))
    return f"{namespace}-{now.astimezone(UTC):{_TIME_FORMAT}}-{secrets.token_hex(4)}"


def is_checkpoint_directory(location: Location) -> bool:
    """Returns whether `location` is one checkpoint's own directory, complete or not."""
    name = location.path.rpartition("/")[2]
    return bool(_NAME_PATTERN.fullmatch(name)) or location.has_file(MANIFEST_NAME)


def has_checkpoints(location: Location) -> bool:
    """Returns whether `location` is or contains a checkpoint of any namespace, complete or not."""
    names = location.list_names()
    return any(map(_NAME_PATTERN.fullmatch, names)) or is_checkpoint_directory(location)


def open_checkpoint(directory: Location, namespace: str) -> Checkpoint:
    """Returns the checkpoint in `directory`, after checking its namespace and every file."""
    checkpoint = Checkpoint.read(directory)
    checkpoint.check_namespace(namespace)
    checkpoint.check_files()
    return checkpoint


def select_checkpoint(location: Location, namespace: str) -> Checkpoint:
    """Opens the checkpoint in `location`, or else the latest checkpoint under `location`.

    A damaged latest checkpoint raises `CheckpointError`, because an older one may restore less.
    """
    if is_checkpoint_directory(location):
        return open_checkpoint(location, namespace)
    listing = list_checkpoints(location, namespace)
    for name in listing.incomplete_names:
        log.warning("ignoring %s: it is incomplete, and has no %s", location / name, MANIFEST_NAME)
    if not listing.complete_names:
        problem = f"{location} has no complete checkpoint of namespace {namespace!r}"
        if listing.incomplete_names:
            problem += f"; incomplete: {', '.join(listing.incomplete_names)}"
        if listing.other_namespaces:
            problem += f"; it has checkpoints of {', '.join(map(repr, listing.other_namespaces))}"
        raise CheckpointError(problem)
    *older_names, latest_name = listing.complete_names
    try:
        return open_checkpoint(location / latest_name, namespace)
    except CheckpointError as error:
        if not older_names:
            raise
        hint = f"To use the previous checkpoint, pass --from {location / older_names[-1]}"
        raise CheckpointError(f"{error}. {hint}") from None


def _format_log_ids(position: PartitionPosition | Partition) -> str:
    topic_ids = f"{position.decisions_topic_id} and {position.outcomes_topic_id}"
    return f"topic ids {topic_ids} in cluster {position.cluster_id}"
