"""Checks that one partition's records and facts correspond to each other."""

from hashlib import sha256

import msgspec
from msgspec.structs import replace
from sqlalchemy import Connection

from ....projector.audit import replay_queries, retention_queries
from ....projector.audit.replay_queries import DEAD_LETTER, FACT, FirstUse, ScanPosition
from ....projector.audit.retention_queries import get_order_name
from ....projector.audit.verifier import StoredRow
from ....projector.storage import interventions
from ....projector.storage.partitions import Partition, read_partitions
from ....schemas.codecs.records import encode_decision
from ....schemas.messages.control import Configuration, Maintenance
from ....schemas.messages.entries import Control, DeadLetter, Entry, Operation
from ....schemas.messages.erasure import erase_decision
from ....schemas.outcome import WAITING
from ...kafka.cluster import Cluster
from ...kafka.reader import Message, scan_partition
from ...kafka.registry import get_schema_registry
from ...processor.record_decoder import EntryDecoder, create_dead_letter
from ...runtime.logs import Progress
from ...settings import Settings
from .control_records import ControlAudit
from .findings import AuditResult, format_differing_columns
from .maintenance_records import MaintenanceAudit
from .scope import AuditScope

_FIRST_COMPARED_INDEX = 6
"""The index of `operation_id`, the first column of a row that is compared with its record."""

_encode_json = msgspec.json.Encoder().encode


def audit_records(
    settings: Settings,
    connection: Connection,
    scope: AuditScope,
    initial_config: Configuration | None,
) -> AuditResult:
    """Compares the records in `scope` with their stored rows.

    `initial_config` is the namespace's first configuration, or None if it is not on the log.
    """
    partition_id = scope.partition_id
    audit = AuditResult(partition_id)
    (partition,) = read_partitions(connection, [partition_id])
    cluster, topic = Cluster(settings), settings.decisions_topic
    position = _find_start_position(cluster, connection, scope, audit)
    applied_end = max(partition.next_offset, partition.answered_to)
    start, end = (
        position.start_offset,
        min(applied_end, cluster.get_end_offset(topic, partition_id)),
    )
    control_audit = ControlAudit(audit, partition, initial_config, scope, position)
    matcher = _RecordMatcher(audit, connection, partition, position, control_audit)
    progress = Progress(f"replay, records of partition {partition_id}", end - start)
    log_config = scope.checkpoint.configuration if scope.checkpoint else initial_config
    registry = get_schema_registry(settings)
    decoder = EntryDecoder(_override_partition_count(partition, log_config), registry)
    for chunk in scan_partition(settings, topic, partition_id, start, end):
        matcher.match_records(chunk, decoder.decode(chunk))
        progress.report_count(audit.checked_count)
    matcher.report_remaining_rows()
    control_audit.check_rows(settings, connection)
    return audit


def _find_start_position(
    cluster: Cluster, connection: Connection, scope: AuditScope, audit: AuditResult
) -> ScanPosition:
    """Returns the first position that can be checked, and lists the earlier ranges in `audit`."""
    partition_id, from_offset = scope.partition_id, scope.from_offset
    log_start = cluster.get_start_offset(cluster.settings.decisions_topic, partition_id)
    if (start := max(from_offset, log_start)) > from_offset:
        audit.add_unchecked(f"offsets {from_offset} to {start - 1} were deleted from the log")
    generation = interventions.read_first_generation(connection, partition_id)
    if generation and not scope.checkpoint:
        audit.add_unchecked(f"the facts before generation {generation} came from a replaced log")
    resume_offset = interventions.read_resume_offset(connection, partition_id)
    if resume_offset > start:
        audit.add_unchecked(f"offsets {start} to {resume_offset - 1} were applied before `adopt`")
        start = resume_offset
    min_sequence = scope.min_sequence if scope.checkpoint else 0
    return ScanPosition(partition_id, generation, start, min_sequence, scope.fact_ids)


def _override_partition_count(partition: Partition, log_config: Configuration | None) -> Partition:
    """Returns `partition` with the partition count of `log_config`, if `log_config` is set.

    A corrupt stored count would make the decoder report valid records as misrouted.
    """
    count = log_config.partitions if log_config else max(partition.configuration.partitions, 1)
    configuration = replace(partition.configuration, partitions=count)
    return replace(partition, configuration=configuration)


class _RecordMatcher:
    def __init__(
        self,
        audit: AuditResult,
        connection: Connection,
        partition: Partition,
        start: ScanPosition,
        control: ControlAudit,
    ) -> None:
        self._audit, self._control_audit, self._partition = audit, control, partition
        self._maintenance_audit = MaintenanceAudit(audit, connection, start.is_start_of_history)
        self._unverifiable_count = 0
        self._connection, self._generation = connection, start.generation
        self._rows = replay_queries.stream_rows_by_offset(connection, start)
        self._next_row = next(self._rows, None)
        history = interventions.read_interventions(connection, audit.partition)
        # The log has no record from a generation before the last `skip`.
        skips = (row for row in history if row.command == "skip")
        min_generation = max((row.generation for row in skips), default=0)
        max_generation = max((row.generation for row in history), default=0)
        self._valid_generations = range(min_generation, max_generation + 1)
        self._previous_generation = self._valid_generations.start

    def match_records(self, messages: list[Message], entries: list[Entry]) -> None:
        unmatched_operations = []
        for message, entry in zip(messages, entries, strict=True):
            if self._next_row is not None and self._next_row[0] < entry.offset:
                self._report_rows_before(entry.offset)
            if self._next_row is not None and self._next_row[0] == entry.offset:
                # A record that is reread after `adopt` can have one dead letter per generation.
                while self._next_row is not None and self._next_row[0] == entry.offset:
                    self._compare_row(message, entry, self._next_row)
                    self._next_row = next(self._rows, None)
            elif isinstance(entry, Operation):
                unmatched_operations.append((entry, self._previous_generation))
            elif isinstance(entry, Control):
                self._control_audit.add_record(entry)
                if isinstance(entry.record, Maintenance):
                    self._maintenance_audit.add_record(entry, entry.record)
            else:
                self._audit.add_finding("the record has no dead letter", entry.offset)
        self._audit.checked_count += len(entries)
        self._check_duplicates(unmatched_operations)

    def report_remaining_rows(self) -> None:
        self._report_rows_before(2**63)
        self._maintenance_audit.report_unconfirmed_erasures()
        if count := self._unverifiable_count:
            self._audit.add_unchecked(
                f"{count:,} records of rules version 1 have no fact, and may have reused the "
                "operation id of an archived fact"
            )

    def _report_rows_before(self, offset: int) -> None:
        while self._next_row is not None and self._next_row[0] < offset:
            self._report_row(self._next_row, " has no record")
            self._next_row = next(self._rows, None)

    def _report_row(self, row: StoredRow, problem: str) -> None:
        self._audit.add_finding(f"the {row.kind}{problem}", row.kafka_offset, row.operation_id)

    def _compare_row(self, message: Message, entry: Entry, row: StoredRow) -> None:
        kind = row[2]
        if row[1] != self._previous_generation:
            self._check_generation(row)
        if kind == DEAD_LETTER:
            # A dead letter remains valid even if this release can decode its record.
            letter = entry if isinstance(entry, DeadLetter) else create_dead_letter(message, "", "")
            if row.is_erased:
                letter = replace(letter, key=None, value=None)
            expected = _get_dead_letter_columns(letter)
        elif not isinstance(entry, Operation):
            self._report_row(row, "'s record is not a decision")
            return
        elif kind == FACT:
            if row[3]:
                self._maintenance_audit.add_erased_fact(row)
                entry = replace(entry, decision=erase_decision(entry.decision))
            details = entry.decision.details
            digest = details and _compute_digest(_encode_json(details))
            expected = (*_get_operation_columns(entry), digest)
        else:
            expected = _get_pending_columns(entry, row.status)
        if row[_FIRST_COMPARED_INDEX:] != expected:
            columns = format_differing_columns(row, expected, _FIRST_COMPARED_INDEX)
            self._report_row(row, f" differs from its record in {columns}")

    def _check_generation(self, row: StoredRow) -> None:
        valid_range, generation = self._valid_generations, row.generation
        if generation not in valid_range:
            expected = f"{valid_range[0]} to {valid_range[-1]}"
            self._report_row(row, f" has generation {generation}, expected {expected}")
        elif row.kind != DEAD_LETTER:
            if generation < self._previous_generation:
                expected = f"at least {self._previous_generation}"
                self._report_row(row, f" has generation {generation}, expected {expected}")
            self._previous_generation = generation

    def _check_duplicates(self, operations: list[tuple[Operation, int]]) -> None:
        """Checks that each record without a fact duplicates or conflicts with an earlier record.

        `operations` pairs each operation with the generation of the preceding record.
        """
        connection, partition = self._connection, self._partition
        partition_id = partition.kafka_partition
        if partition.last_archive_sequence:
            names = (get_order_name(operation) for operation, _ in operations)
            marked = retention_queries.find_marked_orders(connection, partition_id, names)
            operations = [pair for pair in operations if get_order_name(pair[0]) not in marked]
        keys = [operation.key for operation, _ in operations]
        first_uses_by_key = replay_queries.read_first_uses(connection, keys)
        conflict_times = self._read_conflict_times(operations, first_uses_by_key)
        for operation, previous_generation in operations:
            first_use = first_uses_by_key.get(operation.key)
            record_id = operation.offset, operation.recorded_at
            conflict_time = conflict_times.get((operation.offset, operation.decision.operation_id))
            is_on_current_log = first_use is not None and first_use.generation >= self._generation
            if not first_use or (is_on_current_log and first_use.kafka_offset > operation.offset):
                if self._is_archived_conflict(operation, conflict_time):
                    continue
                problem = "the record has no fact"
            elif (first_use.kafka_offset, first_use.recorded_at) == record_id and not (
                previous_generation <= first_use.generation < self._generation
            ):
                problem = f"the row has the wrong partition or generation ({first_use.generation})"
            # A conflict row has no generation, so it can belong to a replaced log.
            elif conflict_time not in (None, operation.recorded_at) and not self._generation:
                problem = "the conflict differs from its record in recorded_at"
            else:
                continue
            self._audit.add_finding(problem, operation.offset, operation.decision.operation_id)

    def _read_conflict_times(
        self, operations: list[tuple[Operation, int]], first_uses: dict[bytes, FirstUse]
    ) -> dict[tuple[int, str], int]:
        """Returns the `recorded_at` of conflict rows, by offset and operation id."""
        candidates = (
            operation
            for operation, _ in operations
            if not (first_use := first_uses.get(operation.key))
            or first_use.content != operation.content
            or first_use.kafka_offset > operation.offset
        )
        rows = retention_queries.read_conflicts(self._connection, self._audit.partition, candidates)
        return {(row.kafka_offset, row.operation_id): row.recorded_at for row in rows}

    def _is_archived_conflict(self, operation: Operation, conflict_time: int | None) -> bool:
        """Returns whether `operation` can have conflicted with a fact that is now archived."""
        if not self._partition.last_archive_sequence:
            return False
        if conflict_time is not None:
            return bool(self._generation) or conflict_time == operation.recorded_at
        # Rules version 1 stores no conflicts. `audit_outcomes` still reports a missing fact.
        is_v1_record = operation.offset < min(self._partition.rules_offsets, default=0)
        self._unverifiable_count += is_v1_record
        return is_v1_record


def _get_operation_columns(operation: Operation) -> tuple[object, ...]:
    decision = operation.decision
    return (
        decision.operation_id,
        operation.recorded_at,
        operation.key,
        operation.content,
        decision.tenant,
        decision.lane,
        decision.action,
        decision.order_id,
        _compute_digest(_encode_json(decision.metadata)) if decision.metadata else None,
    )


def _get_pending_columns(operation: Operation, status: str) -> tuple[object, ...]:
    """Returns the expected columns of a pending row. `audit_outcomes` validates `status`."""
    decision = operation.decision
    return (
        *_get_operation_columns(operation),
        _compute_digest(encode_decision(replace(decision, metadata={}))),
        decision.get_wait_deadline(operation.recorded_at) if status == WAITING else None,
        status,
    )


def _get_dead_letter_columns(letter: DeadLetter) -> tuple[object, ...]:
    digests = _compute_digest(letter.key), _compute_digest(letter.value)
    return None, letter.recorded_at, letter.is_json, *digests


def _compute_digest(value: bytes | None) -> bytes | None:
    return None if value is None else sha256(value).digest()
