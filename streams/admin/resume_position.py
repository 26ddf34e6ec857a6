"""Finds the position at which `adopt` resumes reading a truncated or a new decisions topic."""

from collections.abc import Generator
from contextlib import closing
from enum import Enum, auto
from itertools import chain

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection

from ...projector.audit import retention_queries
from ...projector.audit.replay_queries import FirstUse, read_first_uses
from ...projector.audit.retention_queries import get_order_name
from ...projector.storage.interventions import read_applied_records, read_first_generation
from ...projector.storage.partitions import Offsets, Partition
from ...schemas.messages.control import ERASE, Configuration, Maintenance
from ...schemas.messages.entries import Control, Entry, Operation
from ..kafka.cluster import Cluster
from ..kafka.continuity import RecordId, get_record_id
from ..kafka.reader import scan_partition
from ..kafka.registry import get_schema_registry
from ..processor.record_decoder import EntryDecoder
from ..runtime.logs import Progress

_MAX_LEADING_RECORDS = 100_000
"""Bounds the search for a record that shows the rules version at the start of a topic."""


class ResumePosition(Struct, frozen=True):
    offset: int
    last_record: RecordId | None
    """The last applied record before `offset`."""
    rules_offsets: Offsets
    may_restore_erased_data: bool = False
    """Whether a record from `offset` on can be a copy of an erased dead letter."""


class _Evidence(Enum):
    """A row, other than a first use, that shows that an operation was processed."""

    MARKER = auto()
    CONFLICT = auto()


def find_position_after_truncation(
    connection: Connection, cluster: Cluster, partition: Partition
) -> ResumePosition:
    """Returns the first position that differs from the applied records."""
    offsets = _get_log_offsets(cluster, partition)
    last_record = _find_last_retained_record(connection, cluster, partition, offsets)
    offset = last_record.offset + 1 if last_record else offsets.start
    # Control records, duplicates and archived orders have no fact. Rereading an old configuration
    # would revert a later configuration, so skip the records that precede the last applied record.
    with closing(
        _scan_entries(connection, cluster, partition, range(offset, offsets.stop))
    ) as scan:
        for entry, evidence in scan:
            is_processed = isinstance(entry, Control) or evidence is not None
            if not is_processed or entry.recorded_at > (partition.last_record_time or 0):
                break
            offset, last_record = entry.offset + 1, RecordId(entry.offset, entry.recorded_at)
    rules_offsets = tuple(min(rules_offset, offset) for rules_offset in partition.rules_offsets)
    return ResumePosition(offset, last_record, rules_offsets)


def find_position_in_new_topic(
    connection: Connection, cluster: Cluster, partition: Partition
) -> ResumePosition:
    """Returns the topic's start, or the position after the last record that is unsafe to reread.

    The topic can be a mirror. Rereading a record has no effect, with two exceptions: an erased dead
    letter would be stored again, and a conflict with an archived fact would be decided again. Such
    a record is skipped only if every operation before it was processed.
    """
    offsets, partition_id = _get_log_offsets(cluster, partition), partition.kafka_partition
    rules_offsets = _infer_leading_rules_offsets(connection, cluster, partition, offsets)
    position = ResumePosition(offsets.start, None, rules_offsets)
    erased_keys = retention_queries.read_erased_dead_letters(connection, partition_id)
    uncovered_keys = set(erased_keys)
    has_archived_conflicts = partition.last_archive_sequence and retention_queries.has_conflicts(
        connection, partition_id
    )
    if not (erased_keys or has_archived_conflicts):
        return position
    mirrored = replace(partition, rules_offsets=rules_offsets)
    with closing(_scan_entries(connection, cluster, mirrored, offsets)) as scan:
        for entry, evidence in scan:
            is_unsafe = evidence is _Evidence.CONFLICT
            match entry:
                case Operation() if evidence is None:
                    break
                case Control(record=Configuration() as configuration):
                    rules_offsets = configuration.extend_rules_offsets(rules_offsets, entry.offset)
                case Control(record=Maintenance(action=action) as record) if action == ERASE:
                    keys = {(key.generation, key.offset) for key in record.dead_letters}
                    # An ERASE record follows its dead letters. It was applied if they are erased.
                    if is_unsafe := bool(keys) and keys <= erased_keys:
                        uncovered_keys -= keys
            if is_unsafe:
                record_id = RecordId(entry.offset, entry.recorded_at)
                position = ResumePosition(entry.offset + 1, record_id, rules_offsets)
    has_unread_records = position.offset < offsets.stop
    return replace(position, may_restore_erased_data=bool(uncovered_keys) and has_unread_records)


def _get_log_offsets(cluster: Cluster, partition: Partition) -> range:
    topic, partition_id = cluster.settings.decisions_topic, partition.kafka_partition
    start = cluster.get_start_offset(topic, partition_id)
    return range(start, cluster.get_end_offset(topic, partition_id))


def _infer_leading_rules_offsets(
    connection: Connection, cluster: Cluster, partition: Partition, offsets: range
) -> Offsets:
    """Returns the `rules_offsets` for the records before the topic's first configuration.

    A mirror of a trimmed topic has such records, and they must keep their original semantics. The
    first stored operation shows their version. Without one, the current version applies.
    """
    generation = read_first_generation(connection, partition.kafka_partition)
    current_offsets = (0,) * len(partition.rules_offsets)
    current = replace(partition, rules_offsets=current_offsets)
    leading_offsets: Offsets = ()
    with closing(
        _scan_entries(connection, cluster, current, offsets[:_MAX_LEADING_RECORDS])
    ) as scan:
        for entry, evidence in scan:
            if isinstance(entry, Control) and isinstance(entry.record, Configuration):
                break
            if isinstance(evidence, FirstUse) and evidence.generation >= generation:
                return (0,) * sum(old <= evidence.kafka_offset for old in partition.rules_offsets)
            leading_offsets = current_offsets
    return leading_offsets


def _scan_entries(
    connection: Connection, cluster: Cluster, partition: Partition, offsets: range
) -> Generator[tuple[Entry, FirstUse | _Evidence | None]]:
    """Yields each entry in `offsets` with any evidence that its operation was processed."""
    settings, partition_id = cluster.settings, partition.kafka_partition
    decoder = EntryDecoder(partition, get_schema_registry(settings))
    progress = Progress(f"adopt, records of partition {partition_id}", len(offsets))
    topic = settings.decisions_topic
    with closing(
        scan_partition(settings, topic, partition_id, offsets.start, offsets.stop)
    ) as scan:
        for entries in map(decoder.decode, scan):
            operations = [entry for entry in entries if isinstance(entry, Operation)]
            evidence_by_offset = _find_evidence(connection, partition, operations)
            yield from ((entry, evidence_by_offset.get(entry.offset)) for entry in entries)
            progress.report_count(entries[-1].offset + 1 - offsets.start)


def _find_evidence(
    connection: Connection, partition: Partition, operations: list[Operation]
) -> dict[int, FirstUse | _Evidence]:
    """Returns the evidence for each of `operations` that was processed, by offset."""
    partition_id = partition.kafka_partition
    first_uses = read_first_uses(connection, [operation.key for operation in operations])
    evidence: dict[int, FirstUse | _Evidence] = {
        operation.offset: first_use
        for operation in operations
        if (first_use := first_uses.get(operation.key))
    }
    if not partition.last_archive_sequence:
        return evidence
    names = map(get_order_name, operations)
    marked = retention_queries.find_marked_orders(connection, partition_id, names)
    for operation in operations:
        if get_order_name(operation) in marked:
            evidence[operation.offset] = _Evidence.MARKER
    unknown_operations = [operation for operation in operations if operation.offset not in evidence]
    conflicts = {
        (row.tenant, row.lane, row.order_id, row.operation_id, row.action)
        for row in retention_queries.read_conflicts(connection, partition_id, unknown_operations)
    }
    for operation in unknown_operations:
        decision = operation.decision
        if (*get_order_name(operation), decision.operation_id, decision.action) in conflicts:
            evidence[operation.offset] = _Evidence.CONFLICT
    return evidence


def _find_last_retained_record(
    connection: Connection, cluster: Cluster, partition: Partition, offsets: range
) -> RecordId | None:
    settings, topic = cluster.settings, cluster.settings.decisions_topic
    partition_id = partition.kafka_partition
    with closing(read_applied_records(connection, partition_id)) as chunks:
        for chunk in chunks:
            if applied_ids := {RecordId(*record) for record in chunk if record[0] in offsets}:
                start, end = min(applied_ids).offset, max(applied_ids).offset + 1
                messages = scan_partition(settings, topic, partition_id, start, end)
                record_ids = map(get_record_id, chain.from_iterable(messages))
                if retained_ids := applied_ids.intersection(record_ids):
                    return max(retained_ids)
    return None
