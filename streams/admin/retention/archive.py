"""The `archive` command moves finished orders from PostgreSQL to Parquet files."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager
from datetime import datetime, timedelta
from functools import partial
from threading import Event

from msgspec import Struct

from ....projector.retention.archive_files import ArchiveFiles, Owner, parse_partition_id
from ....projector.retention.archive_queries import (
    count_batched_orders,
    count_candidates,
    read_unconfirmed_rows,
)
from ....projector.retention.location import Location
from ....projector.storage.archive import vacuum_archived_tables
from ....projector.storage.clock import read_server_time
from ....projector.storage.database import Database
from ....projector.storage.locks import acquire_command_lock
from ....projector.storage.partitions import Partition, read_lane_partitions, read_log_id
from ....schemas.errors import InputError, OrderlaneError, UnavailableError
from ....schemas.times import to_datetime
from ...kafka.cluster import Cluster
from ...projection import create_database_handle
from ...runtime.logs import Progress
from ...settings import Settings
from ..parallel import MIN_PARALLEL_RECORDS, count_usable_cpus
from .archive_batches import ArchiveCounts, BatchArchiver
from .archive_checks import check_location, check_namespace
from .processor_check import check_processor

_MAX_THREADS = 2
"""Each thread holds one batch's rows, so this limit bounds the command's memory."""

log = logging.getLogger("orderlane")


class UnpublishedBatch(Struct, frozen=True):
    """A batch whose orders were deleted by a run that was interrupted before it published them."""

    archive_id: str
    location: str
    orders: int


class ArchivePlan(Struct, frozen=True):
    location: str
    cutoff: datetime
    """An order is eligible if it is finished and its last fact has an earlier log time."""
    orders: int
    facts: int
    oversized_orders: int
    """The number of eligible orders that stay, because they have too many facts."""
    unfinished_batches: int
    """The number of batches that an interrupted run left at `location`. They are finished first."""
    batches_elsewhere: list[UnpublishedBatch]
    """The unfinished batches at other locations. Run `archive` with each of those locations."""
    orders_elsewhere: int
    """The number of orders archived at other locations. 0 once `location` has a published batch."""


class ArchiveResult(Struct, frozen=True):
    plan: ArchivePlan
    orders: int = 0
    """The number of orders that this run published, including those of unfinished batches."""
    facts: int = 0
    size: int = 0
    """The size of the published Parquet files, in bytes."""
    skipped: int = 0
    """The number of orders that stayed, because they changed after they were exported."""


def archive(
    to: str | os.PathLike[str],
    *,
    older_than: timedelta,
    confirm: Callable[[ArchivePlan], bool],
    timeout: float | None = None,
    settings: Settings | None = None,
) -> ArchiveResult:
    """Moves the orders that are finished and unchanged for `older_than` to Parquet files in `to`.

    Passes the plan to `confirm`, and changes nothing unless `confirm` returns True. A processor
    must be running, and `timeout` limits each wait for it. After any failure, run it again with
    the same `to`. Raises `OrderlaneError` if another call is running or a file is damaged.
    """
    if older_than < timedelta(0):
        raise InputError(f"older_than (--older-than) must not be negative, got {older_than}")
    settings, files = settings or Settings(), ArchiveFiles(Location.parse(to))
    with create_database_handle(settings) as database, _hold_lock(settings):
        with database.snapshot() as connection:
            partitions = read_lane_partitions(connection)
        cluster = Cluster(settings)
        check_namespace(cluster, database, partitions)
        with database.snapshot() as connection:
            partitions = read_lane_partitions(connection)
            owner = Owner(settings.namespace, read_log_id(connection))
            cutoff = max(0, read_server_time(connection) - older_than // timedelta(microseconds=1))
        with database.transaction() as connection:
            check_location(connection, files, owner)
        unfinished_ids, batches_elsewhere = _find_unfinished_batches(database, files)
        log.info("planning the archive")
        with database.snapshot() as connection:
            candidates = count_candidates(connection, cutoff)
        order_counts, fact_count = candidates.orders, candidates.facts
        plan = ArchivePlan(
            location=files.location.label,
            cutoff=to_datetime(cutoff),
            orders=sum(order_counts.values()),
            facts=fact_count,
            oversized_orders=candidates.oversized_orders,
            unfinished_batches=len(unfinished_ids),
            batches_elsewhere=batches_elsewhere,
            orders_elsewhere=_count_orders_elsewhere(database, files, unfinished_ids),
        )
        if partition_ids := {*order_counts, *map(parse_partition_id, unfinished_ids)}:
            check_processor(database, partition_ids, timeout)
        if not confirm(plan) or not partition_ids:
            return ArchiveResult(plan)
        if files.read_owner() != owner:
            # Another namespace may have claimed the location while `confirm` waited.
            with database.transaction() as connection:
                check_location(connection, files, owner)
            files.write_owner(owner)
        create_archiver = partial(BatchArchiver, settings, files, owner, timeout)
        archiver = create_archiver()
        if unfinished_ids:
            archiver.resume_batches(unfinished_ids)
        groups = _divide_partitions(partitions, order_counts, fact_count)
        tasks = {create_archiver(): group for group in groups}
        _run_archivers(tasks, cutoff, plan.orders)
        counts = [archiver.counts, *(task.counts for task in tasks)]
        totals = {
            name: sum(getattr(task_counts, name) for task_counts in counts)
            for name in ArchiveCounts.__struct_fields__
        }
        if totals["orders"]:
            _vacuum_tables(database)
    return ArchiveResult(plan, **totals)


@contextmanager
def _hold_lock(settings: Settings) -> Iterator[None]:
    """Prevents duplicate work. Losing the lock is safe, so a lost connection is not an error."""
    is_finished = False
    try:
        with create_database_handle(settings) as database, database.transaction() as connection:
            acquire_command_lock(connection, settings.namespace, "archive")
            yield
            is_finished = True
    except UnavailableError:
        if not is_finished:
            raise


def _find_unfinished_batches(
    database: Database, files: ArchiveFiles
) -> tuple[list[str], list[UnpublishedBatch]]:
    """Returns the ids to finish at this location, and the unpublished batches elsewhere."""
    with database.snapshot() as connection:
        rows = read_unconfirmed_rows(connection)
    archive_ids, batches_elsewhere = set(files.list_staged_ids()), []
    # A location can be moved or renamed, so its files take precedence over the stored label.
    local_ids = archive_ids.union(files.list_published_ids()) if rows else set()
    for row in rows:
        if row.archive_id in local_ids or row.location == files.location.label:
            archive_ids.add(row.archive_id)
        else:
            batch = UnpublishedBatch(row.archive_id, row.location or "", row.order_count)
            batches_elsewhere.append(batch)
            log.warning(
                "batch %s, with %d deleted orders, is unfinished; run `orderlane archive --to %s`",
                *(batch.archive_id, batch.orders, batch.location),
            )
    return sorted(archive_ids), batches_elsewhere


def _count_orders_elsewhere(
    database: Database, files: ArchiveFiles, unfinished_ids: list[str]
) -> int:
    # A location in use can lack batches because the operator has deleted their expired files.
    if files.list_published_ids():
        return 0
    with database.snapshot() as connection:
        return count_batched_orders(connection, unfinished_ids)


def _divide_partitions(
    partitions: Sequence[Partition], order_counts: dict[int, int], fact_count: int
) -> list[list[Partition]]:
    """Divides the partitions that have eligible orders evenly, into one group for each thread."""
    is_large = fact_count >= MIN_PARALLEL_RECORDS
    thread_count = min(_MAX_THREADS, count_usable_cpus(), len(order_counts)) if is_large else 1
    groups: list[dict[int, int]] = [{} for _ in range(thread_count)]
    for partition_id in sorted(order_counts, key=order_counts.__getitem__, reverse=True):
        smallest_group = min(groups, key=lambda group: sum(group.values()))
        smallest_group[partition_id] = order_counts[partition_id]
    return [[partitions[partition_id] for partition_id in sorted(group)] for group in groups]


def _run_archivers(
    tasks: dict[BatchArchiver, list[Partition]], cutoff: int, order_count: int
) -> None:
    """Threads suffice, because PostgreSQL and Arrow do most of the work, outside the GIL."""
    progress, stop = Progress("archiving orders", order_count), Event()
    with ThreadPoolExecutor(len(tasks)) as executor:
        try:
            futures = {
                executor.submit(archiver.archive_partitions, group, cutoff, stop)
                for archiver, group in tasks.items()
            }
            while futures:
                finished_futures, futures = wait(futures, 1, FIRST_EXCEPTION)
                for future in finished_futures:
                    future.result()
                progress.report_count(sum(archiver.counts.orders for archiver in tasks))
        finally:
            stop.set()


def _vacuum_tables(database: Database) -> None:
    """Makes the freed space reusable at once. Autovacuum does the same later, if this fails."""
    try:
        vacuum_archived_tables(database)
    except OrderlaneError as error:
        log.warning("the orders are archived, but VACUUM failed: %s", error)
