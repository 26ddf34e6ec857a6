"""Finds a selection's unapplied records, and waits until they are applied."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from functools import partial

from sqlalchemy import Connection

from ...projector.storage.database import Database
from ...projector.storage.outbox import read_last_published_sequence
from ...projector.storage.partitions import Partition, read_partitions
from ...projector.storage.selection import Selection
from ...schemas.errors import OrderlaneError, UnavailableError
from ...schemas.fault_points import FaultPoint
from ...schemas.messages.control import Directive
from ...schemas.messages.decision import Decision
from ...schemas.messages.entries import Control, Entry, Operation
from ..kafka.clients import get_lane_partition
from ..kafka.cluster import Cluster
from ..kafka.reader import scan_partition
from ..kafka.registry import get_schema_registry
from ..processor.halts import TopicSnapshot
from ..processor.partition_status import read_partition_statuses
from ..processor.record_decoder import EntryDecoder
from ..projection import create_database_handle
from ..runtime.timeouts import WaitTimeout
from ..settings import Settings

type LagReader = Callable[[Connection, Partition], int]

BEFORE_WAIT = FaultPoint[[]]()
"""Triggers after the target positions are read and before polling starts."""


def select_partitions(partitions: list[Partition], selection: Selection) -> Iterator[Partition]:
    """Yields the partitions that can contain records of `selection`."""
    for partition in partitions:
        lane, partition_count = selection.lane, partition.configuration.partitions
        if lane is None or get_lane_partition(lane, partition_count) == partition.kafka_partition:
            yield partition


def scan_unapplied_records(
    settings: Settings, partition: Partition, start: int, end: int, selection: Selection
) -> Iterator[tuple[int, Decision | None]]:
    """Yields the offset and decision of each unapplied record in `selection`.

    A record that will become a dead letter matches only an unfiltered selection.
    """
    decoder = EntryDecoder(partition, get_schema_registry(settings))
    topic, partition_id = settings.decisions_topic, partition.kafka_partition
    start = max(start, partition.next_offset)
    with closing(scan_partition(settings, topic, partition_id, start, end)) as chunks:
        for entry in (entry for chunk in chunks for entry in decoder.decode(chunk)):
            if _is_selected(entry, selection):
                yield entry.offset, entry.decision if isinstance(entry, Operation) else None


def _is_selected(entry: Entry, selection: Selection) -> bool:
    if isinstance(entry, Operation):
        decision = entry.decision
        return selection.matches(decision.tenant, decision.lane, decision.order_id)
    if isinstance(entry, Control):
        record = entry.record
        return isinstance(record, Directive) and selection.matches(record.tenant, record.lane, None)
    return not selection.parameters


def wait_for_backlog(
    settings: Settings, selection: Selection, deadline: WaitTimeout
) -> dict[int, tuple[int, int]]:
    """Waits until the records of `selection` that are currently on the log are applied.

    Returns each partition's generation and end offset as of the start of the call.
    """
    with create_database_handle(settings) as database:
        with database.snapshot() as connection:
            partitions = read_partitions(connection)
        cluster = Cluster(settings)
        logs = TopicSnapshot.read(cluster, partitions)
        ends = cluster.get_end_offsets(settings.decisions_topic, logs.end_offsets)
        targets = {}
        for partition in select_partitions(partitions, selection):
            if cause := logs.find_id_mismatch(partition):
                raise OrderlaneError(cause)
            partition_id = partition.kafka_partition
            start, end = logs.start_offsets[partition_id], ends[partition_id]
            for offset, _ in scan_unapplied_records(settings, partition, start, end, selection):
                targets[partition_id] = offset + 1
        _wait_until_caught_up(cluster, database, deadline, partial(_get_offset_lag, targets))
    return {
        partition.kafka_partition: (partition.generation, ends.get(partition.kafka_partition, 0))
        for partition in partitions
    }


def wait_for_offsets(settings: Settings, offsets: Mapping[int, int], deadline: WaitTimeout) -> None:
    """Waits until each partition in `offsets` has applied the records before its offset."""
    with create_database_handle(settings) as database:
        get_lag = partial(_get_offset_lag, offsets)
        _wait_until_caught_up(Cluster(settings), database, deadline, get_lag)


def wait_for_outboxes(settings: Settings, partition_ids: set[int], deadline: WaitTimeout) -> None:
    """Waits until the outcomes committed so far in `partition_ids` have left the outbox."""
    with create_database_handle(settings) as database:
        with database.snapshot() as connection:
            partitions = read_partitions(connection, partition_ids)
        targets = {partition.kafka_partition: partition.last_sequence for partition in partitions}

        def get_lag(connection: Connection, partition: Partition) -> int:
            target = targets.get(partition.kafka_partition)
            return target - read_last_published_sequence(connection, partition) if target else 0

        _wait_until_caught_up(Cluster(settings), database, deadline, get_lag)


def _get_offset_lag(offsets: Mapping[int, int], _: Connection, partition: Partition) -> int:
    return offsets.get(partition.kafka_partition, 0) - partition.next_offset


def _wait_until_caught_up(
    cluster: Cluster, database: Database, deadline: WaitTimeout, get_lag: LagReader
) -> None:
    BEFORE_WAIT.trigger()
    previous_lags: dict[int, int] = {}
    while lags := _read_lags(database, get_lag):
        if lags != previous_lags:
            deadline.record_progress()
        else:
            for status in read_partition_statuses(cluster, database):
                if status.halt and status.owner and status.partition in lags:
                    raise OrderlaneError(f"partition {status.partition} is halted. {status.halt}")
            if deadline.has_expired():
                problem = f"partitions {sorted(lags)} made no progress before the timeout"
                hint = "start `orderlane process`, or see `orderlane status`"
                raise UnavailableError(f"{problem}; {hint}")
        previous_lags = lags
        time.sleep(0.1)


def _read_lags(database: Database, get_lag: LagReader) -> dict[int, int]:
    with database.snapshot() as connection:
        partitions = read_partitions(connection)
        lags = {row.kafka_partition: get_lag(connection, row) for row in partitions}
    return {partition_id: lag for partition_id, lag in lags.items() if lag > 0}
