"""The `replay` command compares both logs, up to the committed position, with the facts."""

import os
from collections.abc import Iterator
from functools import partial

from msgspec import Struct
from sqlalchemy import Connection

from ...projector.storage.interventions import Intervention, read_interventions
from ...projector.storage.outbox import read_last_published_sequence
from ...projector.storage.partitions import Partition, read_partitions
from ...projector.storage.shards import iterate_shards
from ...schemas.errors import InputError, OrderlaneError
from ..kafka.cluster import Cluster
from ..kafka.configuration import read_configuration
from ..processor.halts import TopicSnapshot
from ..processor.restore import find_unrestored_partitions
from ..projection import create_database_handle
from ..settings import Settings
from .audit.decisions import audit_records
from .audit.findings import AuditFinding
from .audit.outcomes import audit_outcomes
from .audit.scope import MAX_LOCATED_FACTS, Audit, AuditScope, run_audits
from .parallel import run_in_parallel
from .stable_snapshot import read_stable_snapshot

# The import is lazy, so that a replay without a checkpoint does not load pyarrow.
lazy from .retention.checkpoint_source import select_live_checkpoint

_UNRESTORED_MESSAGE = "published outcomes are not stored; run `orderlane process` to restore them"


class ReplayResult(Struct, frozen=True):
    records: int
    outcomes: int
    findings: list[AuditFinding]
    unchecked: list[AuditFinding]
    """The ranges that could not be checked because they are no longer on the logs."""

    @property
    def passed(self) -> bool:
        return not self.findings


class _StoredPositions(Struct, frozen=True):
    partitions: list[Partition]
    selected_partitions: list[Partition]
    interventions: list[list[Intervention]]
    """`interventions` and `published_sequences` have one item per selected partition."""
    published_sequences: list[int]
    is_shard_shared: bool


def replay(
    *,
    partition: int | None = None,
    from_offset: int = 0,
    from_location: str | os.PathLike[str] | None = None,
    settings: Settings | None = None,
) -> ReplayResult:
    """Compares the decisions and outcomes logs with the stored rows.

    The comparison is read-only and safe under live traffic. A long log is checked in multiple
    processes. With `from_location`, the comparison starts at the positions of the latest checkpoint
    in that directory or URL. Otherwise it starts at `from_offset` in each partition.
    """
    if from_location is not None and from_offset:
        raise InputError(f"from_offset must be 0 if from_location is set, got {from_offset}")
    settings = settings or Settings()
    checkpoints = {} if from_location is None else _read_checkpoint(settings, from_location)
    stored = read_stable_snapshot(settings, partial(_read_positions, partition))
    partitions, rows = stored.partitions, stored.selected_partitions
    if not rows:
        raise InputError(f"partition must be from 0 to {len(partitions) - 1}, got {partition}")
    max_offset = max(max(row.next_offset, row.answered_to) for row in rows)
    if not 0 <= from_offset <= max_offset:
        raise InputError(f"from_offset must be from 0 to {max_offset}, got {from_offset}")
    cluster = Cluster(settings)
    logs = TopicSnapshot.read(cluster, rows)
    if all(map(logs.find_id_mismatch, partitions)):
        raise OrderlaneError(f"cannot replay any partition. {logs.find_id_mismatch(rows[0])}")
    findings = [
        AuditFinding(row.kafka_partition, None, None, problem)
        for row, history, sequence in zip(
            rows, stored.interventions, stored.published_sequences, strict=True
        )
        for problem in _find_position_errors(row, history, sequence, logs)
    ]
    is_trimmed = cluster.get_start_offset(settings.decisions_topic, 0) > 0
    initial_config = None if is_trimmed else read_configuration(cluster)
    partition_ids = [row.kafka_partition for row in rows]
    scopes = [
        AuditScope.from_checkpoint(checkpoints[partition_id])
        if partition_id in checkpoints
        else AuditScope(partition_id, from_offset)
        for partition_id in partition_ids
    ]
    pairs = list(zip(rows, scopes, strict=True))
    new_outcome_count = sum(row.last_sequence + 1 - scope.min_sequence for row, scope in pairs)
    # A shard with one partition has no scan to share, and its views have no `ctid`.
    can_share_scan = bool(checkpoints) and stored.is_shard_shared
    locates_facts = can_share_scan and new_outcome_count <= MAX_LOCATED_FACTS
    functions: list[Audit] = [partial(audit_records, initial_config=initial_config), audit_outcomes]
    tasks = [
        partial(run_audits, function, settings, group, locates_facts=locates_facts)
        for function in functions
        for group in ([scopes] if locates_facts else [[scope] for scope in scopes])
    ]
    results = run_in_parallel(
        tasks, sum(row.next_offset - scope.from_offset for row, scope in pairs)
    )
    audits = [audit for result in results for audit in result]
    with create_database_handle(settings) as database:
        lagging_ids = find_unrestored_partitions(cluster, database, partition_ids)
    findings += [finding for audit in audits for finding in audit.findings]
    for partition_id in lagging_ids:
        findings.append(AuditFinding(partition_id, None, None, _UNRESTORED_MESSAGE))
    counts = [audit.checked_count for audit in audits]
    record_count, outcome_count = sum(counts[: len(rows)]), sum(counts[len(rows) :])
    unchecked_ranges = [finding for audit in audits for finding in audit.unchecked]
    return ReplayResult(record_count, outcome_count, findings, unchecked_ranges)


def _read_positions(partition_id: int | None, connection: Connection) -> _StoredPositions:
    partitions = read_partitions(connection)
    rows = [row for row in partitions if partition_id in (None, row.kafka_partition)]
    return _StoredPositions(
        partitions=partitions,
        selected_partitions=rows,
        interventions=[read_interventions(connection, row.kafka_partition) for row in rows],
        published_sequences=[read_last_published_sequence(connection, row) for row in rows],
        is_shard_shared=None in list(iterate_shards(connection)),
    )


def _read_checkpoint(settings: Settings, location: str | os.PathLike[str]) -> dict[int, Partition]:
    """Returns the partitions as of the checkpoint, or raises if the logs do not continue it."""
    partitions = select_live_checkpoint(settings, location).manifest.build_partitions()
    return {partition.kafka_partition: partition for partition in partitions}


def _find_position_errors(
    partition: Partition, history: list[Intervention], sequence: int, logs: TopicSnapshot
) -> Iterator[str]:
    """Yields each inconsistency in `partition`. `sequence` is the last published sequence.

    `logs` must be read after the other arguments.
    """
    if cause := logs.find_id_mismatch(partition) or logs.find_truncation(partition, sequence):
        yield f"the partitions row is inconsistent with the logs. {cause}"
    generation = history[-1].generation if history else 0
    if partition.generation != generation:
        yield f"partitions.generation is {partition.generation}, expected {generation}"
    next_offset, answered_to = partition.next_offset, partition.answered_to
    # `skip` changes only `next_offset`. The next transaction sets `answered_to` to `next_offset`.
    has_skip = any(intervention.command == "skip" for intervention in history)
    start_offset = logs.start_offsets.get(partition.kafka_partition, 0)
    is_after_skip = has_skip and answered_to < next_offset <= start_offset
    if next_offset != answered_to and not is_after_skip:
        yield f"partitions.next_offset is {next_offset}, but answered_to is {answered_to}"
