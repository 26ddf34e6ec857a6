"""The `skip` and `adopt` commands resolve a halt and record the intervention."""

import logging
from collections.abc import Callable
from contextlib import closing

from sqlalchemy import Connection

from ...projector.storage.interventions import Intervention, apply_intervention
from ...projector.storage.locks import acquire_advisory_lock
from ...projector.storage.outbox import read_last_published_sequence
from ...projector.storage.partitions import Partition, read_partitions, store_configuration
from ...projector.storage.shards import enter_shard
from ...schemas.errors import InputError, OrderlaneError
from ...schemas.messages.control import ARCHIVE, ERASE
from ...schemas.outcome import CONTROL
from ..kafka.cluster import Cluster
from ..kafka.configuration import read_configuration, replace_configuration
from ..kafka.topics import check_topics, create_missing_topics
from ..processor.halts import TopicSnapshot, get_log_identity
from ..processor.restore import read_new_outcomes
from ..projection import create_database_handle
from ..settings import Settings
from .configuration import recover_configuration
from .init import ensure_configuration
from .resume_position import (
    ResumePosition,
    find_position_after_truncation,
    find_position_in_new_topic,
)

type Confirm = Callable[[str], bool]

_RESTORE_HINT = "restore a newer backup, or load a checkpoint with `orderlane init --from`"
_ERASURE_WARNING = (
    "The new topic may have copies of erased dead letters, which would be stored again. After it "
    "is processed, check `orderlane dead-letters`, and repeat `orderlane erase` for any such copy."
)

log = logging.getLogger("orderlane")


def skip(
    partition: int, *, confirm: Confirm, settings: Settings | None = None
) -> list[Intervention]:
    """Skips the records that were deleted before they were applied, and so are permanently lost.

    `confirm` receives a description of the change. If `confirm` returns False, the result is empty.
    """
    settings = settings or Settings()
    with create_database_handle(settings) as database:
        with database.snapshot() as connection:
            partitions = read_partitions(connection)
        if not 0 <= partition < len(partitions):
            raise InputError(f"partition must be from 0 to {len(partitions) - 1}, got {partition}")
        cluster = Cluster(settings)
        row = partitions[partition]
        logs = TopicSnapshot.read(cluster, [row])
        if cause := logs.find_id_mismatch(row):
            raise OrderlaneError(cause)
        if not logs.find_deleted_offsets(row):
            raise OrderlaneError(f"partition {partition} has no deleted records to skip")
        start = logs.start_offsets[partition]
        _check_range_unpublished(cluster, row, start, logs.outcome_end_offsets[partition])
        offsets = f"{row.next_offset} to {start - 1} of partition {partition}"
        detail = f"Offsets {offsets} were skipped."
        if not confirm(f"Offsets {offsets} will be skipped permanently."):
            return []
        intervention = Intervention(partition, row.generation + 1, "skip", detail)
        with database.transaction() as connection:
            apply_intervention(connection, row, intervention, next_offset=start)
    return [intervention]


def adopt(*, confirm: Confirm, settings: Settings | None = None) -> list[Intervention]:
    """Replaces the topics recorded in the database with the current Kafka topics.

    A new decisions topic is read from its start offset, except for the records of a mirror that
    would undo an erasure or change an outcome. A truncated topic is read from the first offset that
    differs from the applied records. Stored operations are still detected as duplicates.
    """
    settings = settings or Settings()
    cluster = Cluster(settings)
    with create_database_handle(settings) as database:
        with database.snapshot() as connection:
            partitions = read_partitions(connection)
            sequences = [read_last_published_sequence(connection, row) for row in partitions]
        logs = TopicSnapshot.read(cluster, partitions)
        truncations = map(logs.find_truncation, partitions, sequences, strict=True)
        if not (any(map(logs.find_id_mismatch, partitions)) or any(truncations)):
            message = "the topic ids match the database, so there is no new topic to adopt"
            raise OrderlaneError(message)
        _check_topics_compatible(cluster, len(partitions))
        if not confirm(f"The topics of cluster {logs.cluster_id} will replace the old topics."):
            return []
        with database.transaction() as connection:
            acquire_advisory_lock(connection, settings.namespace)
            identity = get_log_identity(cluster, *create_missing_topics(cluster, len(partitions)))
            had_configuration = read_configuration(cluster) is not None
            ensure_configuration(cluster, partitions[0].configuration.partitions, partitions)
            # The search can be slow, so search every partition before locking any row.
            positions = [
                _find_resume_position(connection, cluster, row, logs) for row in partitions
            ]
            interventions = []
            for partition, position, sequence in zip(partitions, positions, sequences, strict=True):
                intervention, changes = _plan_adoption(partition, position, sequence, logs)
                if intervention.detail:
                    apply_intervention(connection, partition, intervention, **identity, **changes)
                    interventions.append(intervention)
                if position:
                    partition_id, offsets = partition.kafka_partition, position.rules_offsets
                    store_configuration(connection, partition_id, partition.configuration, offsets)
            if had_configuration and any(row.decisions_replaced for row in interventions):
                # The log may have lost the active configuration, so rewrite the configuration.
                replace_configuration(cluster, recover_configuration(cluster, partitions))
    return interventions


def _check_range_unpublished(cluster: Cluster, partition: Partition, start: int, end: int) -> None:
    """Raises if a record to skip has a published outcome.

    An operation could otherwise be decided twice, or an archiving or an erasure be undone.
    """
    topic, partition_id = cluster.settings.outcomes_topic, partition.kafka_partition
    # `read_new_outcomes` detects deleted outcomes only if the topic has a later outcome.
    next_outcome_offset = partition.last_sequence + partition.outcome_shift
    if next_outcome_offset < cluster.get_start_offset(topic, partition_id) == end > 0:
        raise OrderlaneError(
            f"the outcomes after {partition.last_sequence} of partition {partition_id} were "
            f"deleted from topic {topic} and are not in this database; {_RESTORE_HINT}"
        )
    with closing(read_new_outcomes(cluster, partition, end)) as outcomes:
        for outcome, _ in outcomes:
            if not partition.next_offset <= outcome.offset < start:
                continue
            if outcome.sets_status:
                raise OrderlaneError(
                    f"operation {outcome.operation_id!r}, at offset {outcome.offset}, has a "
                    "published outcome, but its record was deleted and is not in this database. "
                    f"Skipping could apply it twice; {_RESTORE_HINT}"
                )
            # An `OutcomePrefix` has no action, but a maintenance outcome's detail names it.
            words = outcome.detail.split() if outcome.status == CONTROL else ()
            if action := next((name for name in (ARCHIVE, ERASE) if name in words), None):
                raise OrderlaneError(
                    f"the {action} record at offset {outcome.offset} has a published outcome, but "
                    "it was deleted and is not applied in this database. Skipping would keep the "
                    f"data that it removed; {_RESTORE_HINT}"
                )


def _check_topics_compatible(cluster: Cluster, partition_count: int) -> None:
    check_topics(cluster)
    decisions, _ = cluster.get_topics()
    if decisions and decisions.partitions < partition_count:
        problem = f"has {decisions.partitions} partitions, expected at least {partition_count}"
        raise OrderlaneError(f"topic {cluster.topic_names[0]} {problem}; add more partitions")


def _find_resume_position(
    connection: Connection, cluster: Cluster, partition: Partition, logs: TopicSnapshot
) -> ResumePosition | None:
    """Returns None if the partition's decisions log is intact."""
    if not logs.has_lost_decisions(partition):
        return None
    with enter_shard(connection, partition.kafka_partition):
        if logs.is_same_decisions_topic(partition):
            return find_position_after_truncation(connection, cluster, partition)
        return find_position_in_new_topic(connection, cluster, partition)


def _plan_adoption(
    partition: Partition,
    position: ResumePosition | None,
    published_sequence: int,
    logs: TopicSnapshot,
) -> tuple[Intervention, dict[str, object]]:
    """Returns the intervention (empty `detail` if nothing was lost) and the new column values."""
    partition_id, details = partition.kafka_partition, []
    changes: dict[str, object] = {}
    offset = position.offset if position else None
    if position:
        changes["next_offset"] = changes["answered_to"] = offset
        last_record = position.last_record or (None, None)
        changes["last_record_offset"], changes["last_record_time"] = last_record
        old_position = f"offset {partition.next_offset} of topic {partition.decisions_topic_id}"
        details.append(f"Decisions were at {old_position}, and resume at offset {offset}.")
        if position.may_restore_erased_data:
            details.append(_ERASURE_WARNING)
            log.warning("partition %d: %s", partition_id, _ERASURE_WARNING)
    if has_lost_outcomes := logs.has_lost_outcomes(partition, published_sequence):
        # This shift makes the next owner scan the new topic from offset 0 for outcomes to restore.
        changes["outcome_shift"] = -partition.last_sequence
        topic_id = partition.outcomes_topic_id
        details.append(f"Outcomes up to {published_sequence} were on topic {topic_id}.")
    last_lost_sequence = published_sequence if has_lost_outcomes else None
    detail, generation = " ".join(details), partition.generation + 1
    loss_fields = position is not None, last_lost_sequence, offset
    return Intervention(partition_id, generation, "adopt", detail, *loss_fields), changes
