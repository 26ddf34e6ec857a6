"""Takes each batch of an archive through its steps: stage, send, publish and confirm.

An `archive_id` applies at most once, so a record with no orders cancels a batch that has not been
applied. A staged batch is discarded only after its result on the log shows that it deleted no
order. No step therefore depends on the command's lock.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from threading import Event

from msgspec import Struct
from sqlalchemy import Connection

from ....projector.retention.archive_export import export_orders
from ....projector.retention.archive_files import (
    ArchiveFiles,
    BatchManifest,
    Owner,
    generate_archive_id,
    parse_partition_id,
)
from ....projector.retention.archive_queries import (
    ArchiveRow,
    Candidate,
    CandidateScan,
    read_archive_rows,
)
from ....projector.retention.location import FileError, Location
from ....projector.storage.clock import read_server_time
from ....projector.storage.partitions import Partition, read_partitions
from ....schemas.errors import OrderlaneError, UnavailableError
from ....schemas.fault_points import FaultPoint
from ....schemas.messages.control import ARCHIVE, Maintenance, OrderVersion
from ....schemas.times import to_datetime
from ...projection import create_database_handle, open_snapshot
from ...settings import Settings
from ..maintenance import send_maintenance
from .pacing import Pacer

_MIN_GROUP_FACTS = 90_000

AFTER_EXPORT = FaultPoint[[Location]]()
"""Receives the staging directory, which has no manifest yet."""
AFTER_STAGING = FaultPoint[[Location]]()
BEFORE_SEND = FaultPoint[[]]()
AFTER_APPLIED = FaultPoint[[]]()
BEFORE_CONFIRM = FaultPoint[[]]()


class ArchiveCounts(Struct):
    orders: int = 0
    facts: int = 0
    size: int = 0
    skipped: int = 0


class BatchArchiver:
    def __init__(
        self, settings: Settings, files: ArchiveFiles, owner: Owner, timeout: float | None
    ) -> None:
        self.counts = ArchiveCounts()
        self._settings, self._files, self._owner, self._timeout = settings, files, owner, timeout
        self._unconfirmed_ids: list[str] = []

    def resume_batches(self, archive_ids: Sequence[str]) -> None:
        """Finishes the batches of an earlier run. One with an unusable file is cancelled."""
        with open_snapshot(self._settings) as connection:
            generations = {
                row.kafka_partition: row.generation for row in read_partitions(connection)
            }
        for archive_id in archive_ids:
            if (partition_id := parse_partition_id(archive_id)) not in generations:
                directory = self._files.get_staging_directory(archive_id)
                raise OrderlaneError(
                    f"{directory} is for partition {partition_id}, which is unknown"
                )
        self._commit_batches(
            {archive_id: generations[parse_partition_id(archive_id)] for archive_id in archive_ids}
        )
        self._confirm_batches()

    def archive_partitions(self, partitions: Sequence[Partition], cutoff: int, stop: Event) -> None:
        """Exports each group of batches while a second thread commits the previous group.

        Once `stop` is set, no further batch is exported.
        """
        commit: Future[None] | None = None
        with ThreadPoolExecutor(1) as executor:
            for generations in self._stage_groups(partitions, cutoff, stop):
                if commit:
                    commit.result()
                commit = executor.submit(self._commit_batches, generations, reject_damage=True)
            if commit:
                commit.result()
        self._confirm_batches()

    def _stage_groups(
        self, partitions: Sequence[Partition], cutoff: int, stop: Event
    ) -> Iterator[dict[str, int]]:
        """Yields the ids and generations of staged batches. Small batches share one round trip."""
        group: dict[str, int] = {}
        fact_count = 0
        with create_database_handle(self._settings) as database:
            pacer = Pacer(database)
            for partition in partitions:
                partition_id = partition.kafka_partition
                scan = CandidateScan(partition_id, partition.last_sequence, cutoff)
                while not (scan.is_done or stop.is_set()):
                    with database.snapshot(by_key=True, partition_id=partition_id) as connection:
                        if candidates := scan.read_batch(connection):
                            archive_id = self._stage_batch(connection, partition, candidates)
                            group[archive_id] = partition.generation
                    fact_count += sum(candidate.fact_count for candidate in candidates)
                    if fact_count >= _MIN_GROUP_FACTS:
                        yield group
                        group, fact_count = {}, 0
                    pacer.pause_if_busy()
        if group:
            yield group

    def _stage_batch(
        self, connection: Connection, partition: Partition, candidates: Sequence[Candidate]
    ) -> str:
        now = to_datetime(read_server_time(connection))
        archive_id = generate_archive_id(partition.kafka_partition, now)
        directory = self._files.get_staging_directory(archive_id)
        try:
            orders, files = export_orders(
                connection, partition.kafka_partition, candidates, directory
            )
            AFTER_EXPORT.trigger(directory)
        except OrderlaneError:
            # Without a manifest, no run can have sent this batch's orders.
            with suppress(FileError):
                self._files.delete_staged_batch(archive_id)
            raise
        manifest = BatchManifest(self._owner, partition.generation, files, orders)
        self._files.write_staged_manifest(archive_id, manifest)
        AFTER_STAGING.trigger(directory)
        return archive_id

    def _commit_batches(self, generations: dict[str, int], reject_damage: bool = False) -> None:
        """Sends one record for each `archive_id` in `generations`, and acts on its result.

        With `reject_damage`, a batch that was cancelled for a damaged file raises `FileError`.
        """
        errors: dict[str, OrderlaneError] = {}
        records, foreign_ids = [], set()
        for archive_id, generation in generations.items():
            orders: tuple[OrderVersion, ...] = ()
            try:
                manifest = self._files.read_staged_manifest(archive_id)
                if manifest.owner != self._owner:
                    foreign_ids.add(archive_id)
                elif manifest.generation == generation:
                    self._files.check_staged_files(archive_id, manifest)
                    orders = tuple(OrderVersion(*order[:2]) for order in manifest.orders)
            except FileError as error:
                if reject_damage:
                    errors[archive_id] = FileError(f"{error}; this batch was not archived")
            label = self._files.location.label
            records.append(
                Maintenance(ARCHIVE, orders=orders, archive_id=archive_id, location=label)
            )
        BEFORE_SEND.trigger()
        self._send_records(records)
        AFTER_APPLIED.trigger()
        with open_snapshot(self._settings) as connection:
            rows = read_archive_rows(connection, generations)
        for archive_id in generations:
            try:
                self._finish_batch(archive_id, rows.get(archive_id), archive_id in foreign_ids)
            except OrderlaneError as error:
                errors[archive_id] = error
        if errors:
            self._confirm_batches()
            raise FileError("\n".join(map(str, errors.values())))

    def _finish_batch(self, archive_id: str, row: ArchiveRow | None, is_foreign: bool) -> None:
        directory = self._files.get_staging_directory(archive_id)
        if row is None:
            raise UnavailableError(
                f"the database lacks the result of batch {archive_id}, whose outcome is published; "
                "run `orderlane archive` again when the processor has restored it"
            )
        if row.order_count:
            try:
                manifest = self._files.publish_batch(archive_id, row.skipped_keys)
            except FileError as error:
                raise FileError(
                    f"{error}. The {row.order_count:,} orders of batch {archive_id} are no longer "
                    f"in PostgreSQL, so keep {directory}: repair the file or restore it from a "
                    "copy, and run `orderlane archive` again"
                ) from None
            self._unconfirmed_ids.append(archive_id)
            self.counts.orders += row.order_count
            self.counts.facts += manifest.files["operation_facts"].row_count
            self.counts.size += sum(file.digest.size for file in manifest.files.values())
        elif is_foreign:
            raise OrderlaneError(
                f"{directory} was staged for other topics, and may have the only copy of another "
                "deployment's orders; if this namespace staged it before an `adopt`, delete it"
            )
        else:
            self._files.delete_staged_batch(archive_id)
        self.counts.skipped += len(row.skipped_keys)

    def _confirm_batches(self) -> None:
        BEFORE_CONFIRM.trigger()
        self._send_records([])

    def _send_records(self, records: Sequence[Maintenance]) -> None:
        """Also confirms the batches that have been published since the previous call."""
        confirmations = [Maintenance(ARCHIVE, archive_id=name) for name in self._unconfirmed_ids]
        pairs = [
            (parse_partition_id(record.archive_id), record)
            for record in chain(confirmations, records)
        ]
        send_maintenance(self._settings, pairs, self._timeout)
        self._unconfirmed_ids.clear()
