"""Reads each partition's status from the database and the Kafka logs, and detects stalls."""

import time
from collections.abc import Collection
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection, Row

from ...projector.storage.clock import read_server_time
from ...projector.storage.database import Database
from ...projector.storage.nodes import read_each_node
from ...projector.storage.outbox import read_oldest_batch_ids
from ...projector.storage.partitions import (
    Partition,
    check_rows_complete,
    read_partition_counts,
    read_partitions,
)
from ...schemas.errors import AccessError, OrderlaneError, UnavailableError
from ..kafka.cluster import Cluster, read_record_ages
from ..kafka.topic_config import find_topic_errors
from .halts import TopicSnapshot
from .restore import find_unrestored_partitions
lazy from ..runtime.metrics import STALL_SECONDS

_STORED_FIELDS = ("owner", "outbox", "waiting", "overdue", "parked", "dead_letters")
TOPIC_CONFIG_DENIED = (
    "Kafka denies access to the topics' settings, so retention and compaction are not checked; "
    "grant this principal DescribeConfigs on the decisions and outcomes topics"
)


class PartitionStatus(Struct, kw_only=True, frozen=True):
    partition: int
    owner: str | None = None
    next_offset: int = 0
    lag: int
    """Offsets that can be read and are not yet applied."""
    held_back: int = 0
    """Offsets from the start of a producer's open transaction, which are not yet readable."""
    held_back_seconds: int = 0
    """The age of that transaction's first record on this partition."""
    outbox: int = 0
    waiting: int = 0
    overdue: int = 0
    """Waiting operations whose deadline has passed."""
    parked: int = 0
    dead_letters: int = 0
    halt: str | None = None
    topic_errors: tuple[str, ...] | None = ()
    """Topic settings that can lose this partition's records. None if an ACL hides the settings."""
    unavailable: str | None = None
    """The error, if the partition's Citus node is unavailable. Offsets and counts are then 0."""


def read_partition_statuses(
    cluster: Cluster, database: Database, *, allow_unavailable: bool = False
) -> list[PartitionStatus]:
    """Raises if the node of a partition is unavailable, unless `allow_unavailable` is set."""
    statuses, stable_offsets = _read_progress(cluster, database, None)
    for status in statuses:
        if status.unavailable and not allow_unavailable:
            message = f"partition {status.partition} is unavailable: {status.unavailable}"
            raise UnavailableError(message)
    try:
        topic_errors = tuple(error.message for error in find_topic_errors(cluster))
    except AccessError:
        topic_errors = None
    ages = {}
    if held_ids := [status.partition for status in statuses if status.held_back]:
        held_offsets = {partition_id: stable_offsets[partition_id] for partition_id in held_ids}
        with database.snapshot() as connection:
            now = read_server_time(connection)
        ages = read_record_ages(cluster, cluster.topic_names[0], held_offsets, now)
    return [
        replace(status, held_back_seconds=ages.get(status.partition, 0), topic_errors=topic_errors)
        for status in statuses
    ]


def get_topic_errors(statuses: list[PartitionStatus]) -> tuple[str, ...] | None:
    """Returns `topic_errors`, which is the same for every partition."""
    return statuses[0].topic_errors if statuses else ()


def read_available_partitions(
    database: Database, partition_ids: Collection[int] | None = None
) -> tuple[list[Partition], dict[int, Row[Any]], dict[int, str]]:
    """Returns the partitions of the available nodes, their counts, and the others' errors.

    A node that has none of `partition_ids` is not read.
    """

    def read_node(
        connection: Connection, node_ids: list[int] | None
    ) -> tuple[list[Partition], dict[int, Row[Any]]]:
        return read_partitions(connection, node_ids), read_partition_counts(connection, node_ids)

    results, errors = read_each_node(database, read_node, partition_ids)
    partitions = [partition for node_partitions, _ in results for partition in node_partitions]
    counts = {key: row for _, node_counts in results for key, row in node_counts.items()}
    if partition_ids is None:
        check_rows_complete(partitions, errors)
    return partitions, counts, errors


def _read_progress(
    cluster: Cluster, database: Database, partition_ids: Collection[int] | None
) -> tuple[list[PartitionStatus], dict[int, int]]:
    """Returns the statuses without their diagnostics, and each partition's last stable offset."""
    partitions, counts, errors = read_available_partitions(database, partition_ids)
    decisions, _ = cluster.get_topics()
    partition_count = decisions.partitions if decisions else 0
    topic_snapshot = TopicSnapshot.read(cluster, partitions)
    stable_offsets = cluster.get_end_offsets(cluster.topic_names[0], range(partition_count))
    statuses = [PartitionStatus(partition=key, lag=0, unavailable=errors[key]) for key in errors]
    for partition in partitions:
        partition_id, row = partition.kafka_partition, counts[partition.kafka_partition]
        stable_offset = stable_offsets.get(partition_id, 0)
        halt = topic_snapshot.find_halt_cause(partition, partition.last_sequence - row.outbox)
        status = PartitionStatus(
            partition=partition_id,
            next_offset=partition.next_offset,
            lag=max(stable_offset - partition.next_offset, 0),
            held_back=max(topic_snapshot.end_offsets.get(partition_id, 0) - stable_offset, 0),
            halt=halt or row.halt,
            **{name: getattr(row, name) for name in _STORED_FIELDS},
        )
        statuses.append(status)
    for partition_id in stable_offsets.keys() - counts - errors.keys():
        statuses.append(PartitionStatus(partition=partition_id, lag=stable_offsets[partition_id]))
    if partition_ids is not None:
        statuses = [status for status in statuses if status.partition in partition_ids]
    return sorted(statuses, key=lambda status: status.partition), stable_offsets


def is_idle(cluster: Cluster, database: Database, partition_ids: Collection[int] | None) -> bool:
    """Returns True if all decisions are applied and all outcomes are published.

    Raises `OrderlaneError` if only halted partitions have work left.
    """
    statuses, _ = _read_progress(cluster, database, partition_ids)
    if any(status.unavailable for status in statuses):
        return False
    # The halt of an unowned partition may be stale: the next owner rechecks the cause.
    halted_statuses = [status for status in statuses if status.halt and status.owner]
    for status in statuses:
        is_due = status.overdue and not status.held_back
        if status not in halted_statuses and (status.lag or status.outbox or is_due or status.halt):
            return False
    if halted_statuses:
        causes = [f"partition {row.partition} is halted. {row.halt}" for row in halted_statuses]
        raise OrderlaneError("\n".join(causes))
    # Lag is zero if a restore was interrupted between two outcomes of the last record.
    selected_ids = [status.partition for status in statuses]
    return not find_unrestored_partitions(cluster, database, selected_ids)


class StallDetector:
    """Compares successive statuses to find partitions that have work but make no progress."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._start_times: dict[tuple[int, str, int], float] = {}

    def find_stalled_partitions(self, partitions: Collection[PartitionStatus]) -> list[int]:
        now = time.monotonic()
        lagging_statuses = [status for status in partitions if status.lag]
        positions = [(status.partition, "log", status.next_offset) for status in lagging_statuses]
        # `next_offset` can still advance after publishing stalls, so track the outbox too.
        if unpublished_ids := {status.partition for status in partitions if status.outbox}:
            with self._database.snapshot() as connection:
                for partition_id, sequence in read_oldest_batch_ids(connection, unpublished_ids):
                    positions.append((partition_id, "outbox", sequence))
        self._start_times = {key: self._start_times.get(key, now) for key in positions}
        stalled_keys = (key for key in positions if now - self._start_times[key] > STALL_SECONDS)
        return sorted({partition_id for partition_id, _, _ in stalled_keys})
