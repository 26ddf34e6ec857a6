"""Checks one partition's outcomes against its facts, pending operations and dead letters."""

from collections.abc import Iterator
from itertools import chain, islice

from sqlalchemy import Connection

from ....projector.audit import replay_queries, retention_queries
from ....projector.audit.replay_queries import ScanPosition
from ....projector.audit.verifier import StoredRow
from ....projector.storage.interventions import read_first_generation, read_interventions
from ....projector.storage.outbox import read_outcome_batches
from ....projector.storage.partitions import Partition, read_partitions
from ....schemas.errors import Undecodable
from ....schemas.messages.erasure import ERASED_DETAIL
from ....schemas.outcome import APPLIED, DEAD_LETTER, OutcomePrefix, decode_outcome_prefix
from ...kafka.cluster import Cluster
from ...kafka.deduplication import filter_first_appearances
from ...kafka.reader import scan_partition
from ...runtime.logs import Progress
from ...settings import Settings
from .findings import AuditResult, format_differing_columns
from .postings import PostingAudit
from .record_rows import RecordRowAudit, SequenceCursor
from .scope import AuditScope

_BATCH_SIZE = 5_000
_FIRST_COMPARED_INDEX = 2
"""The index of a row's first column after the two key columns."""
_IS_ERASED_INDEX = 15
"""The index of `is_erased` in a fact's row. Access by name is much slower."""

type EncodedOutcome = tuple[OutcomePrefix, bytes]
type Columns = tuple[object, ...]
type Mismatch = tuple[StoredRow, OutcomePrefix, Columns]
"""A row, its latest outcome so far, and the columns that this outcome implies."""

_CAPPED_TIME_MARKER = " is capped at "
"""An applied fact stores its outcome's `detail` only if `detail` reports a capped time."""


def audit_outcomes(settings: Settings, connection: Connection, scope: AuditScope) -> AuditResult:
    """Compares the outcomes in `scope` with their stored rows."""
    partition_id = scope.partition_id
    audit = AuditResult(partition_id)
    (partition,) = read_partitions(connection, [partition_id])
    start, deleted_to, outcomes = _read_outcomes(settings, connection, scope, partition, audit)
    factless_audit = _FactlessAudit(audit, connection, start)
    row_audit = RecordRowAudit(audit, connection, partition, start, deleted_to)
    archived_time = retention_queries.read_last_archived_posting_time(connection, partition_id)
    posting_audit = PostingAudit(audit, archived_time, has_full_history=start == 1)
    position = ScanPosition(partition_id, 0, 0, start, scope.fact_ids)
    rows = replay_queries.stream_facts_by_sequence(connection, position)
    facts = SequenceCursor(audit, "fact", rows, deleted_to)
    outcome_count = partition.last_sequence - start + 1
    progress = Progress(f"replay, outcomes of partition {partition_id}", outcome_count)
    for outcome, value in outcomes:
        if (fact := facts.take_row(outcome.sequence)) is not None:
            is_erased = bool(fact[_IS_ERASED_INDEX])
            expected = _get_fact_columns(outcome, is_erased)
            if fact[: len(expected)] != expected:
                columns = format_differing_columns(fact, expected)
                problem = f"the fact differs from outcome {outcome.sequence} in {columns}"
                audit.add_finding(problem, fact[1], fact[2])
            posting_audit.compare_fact(fact, outcome, is_erased)
        elif outcome.has_fact:
            row_audit.add_missing_fact(outcome, value)
        else:
            factless_audit.add_outcome(outcome)
            posting_audit.add_factless_outcome(outcome)
            row_audit.add_factless_outcome(outcome, value)
        audit.checked_count += 1
        if audit.checked_count % 10_000 == 0:
            progress.report_count(audit.checked_count)
    facts.report_remaining_rows()
    row_audit.report_unmatched_rows()
    factless_audit.report_mismatches()
    posting_audit.report_late_postings()
    return audit


def scan_outcome_values(
    settings: Settings, connection: Connection, partition_id: int, start: int
) -> Iterator[bytes]:
    """Streams the values on the outcomes topic from offset `start`, then the outbox's values."""
    cluster, topic = Cluster(settings), settings.outcomes_topic
    batches = read_outcome_batches(connection, partition_id)
    start = max(start, cluster.get_start_offset(topic, partition_id))
    end = cluster.get_end_offset(topic, partition_id)
    for chunk in scan_partition(settings, topic, partition_id, start, end):
        yield from [message.value() or b"" for message in chunk]
    yield from (value for batch in batches for _, value in batch.outcomes)


def _read_outcomes(
    settings: Settings,
    connection: Connection,
    scope: AuditScope,
    partition: Partition,
    audit: AuditResult,
) -> tuple[int, int, Iterator[EncodedOutcome]]:
    """Returns the first sequence to check, the last possibly deleted sequence, and the outcomes."""
    partition_id, last_sequence = scope.partition_id, partition.last_sequence
    start, offset = _find_start_position(connection, scope, last_sequence)
    history = read_interventions(connection, partition_id)
    lost_sequences = [row.outcomes_lost_to for row in history if row.outcomes_lost_to is not None]
    lost_to = max(lost_sequences, default=0)
    if lost_to >= start:
        audit.add_unchecked(f"outcomes {start} to {lost_to} were on a replaced log")
        start = lost_to + 1
    if lost_sequences and not scope.checkpoint:
        offset = 0
    if start > last_sequence:
        return start, 0, iter(())
    values = scan_outcome_values(settings, connection, partition_id, offset)
    outcomes = _decode_outcomes(audit, values, last_sequence)
    head = list(islice(outcomes, 1))
    first_sequence = head[0][0].sequence if head else last_sequence + 1
    # Each deleted offset held at most one outcome. A mirrored topic starts with outcomes of the
    # replaced log, and then its start offset bounds nothing.
    log_start = Cluster(settings).get_start_offset(settings.outcomes_topic, partition_id)
    deleted_to = lost_to + log_start if first_sequence > lost_to else 0
    if (end := min(first_sequence - 1, deleted_to)) >= start:
        _report_gap(audit, start, end, deleted_to)
        start = end + 1
    sequences = range(start, last_sequence + 1)
    return start, deleted_to, _deduplicate(audit, chain(head, outcomes), sequences, deleted_to)


def _find_start_position(
    connection: Connection, scope: AuditScope, last_sequence: int
) -> tuple[int, int]:
    """Returns the first sequence in `scope`, and a lower bound for its outcome's offset."""
    if scope.checkpoint or not scope.from_offset:
        return scope.min_sequence, scope.min_outcome_offset
    generation = read_first_generation(connection, scope.partition_id)
    position = ScanPosition(scope.partition_id, generation, scope.from_offset)
    sequence = replay_queries.read_first_sequence(connection, position) or last_sequence + 1
    return sequence, sequence - 1


def _decode_outcomes(
    audit: AuditResult, values: Iterator[bytes], last_sequence: int
) -> Iterator[EncodedOutcome]:
    for value in values:
        try:
            if (outcome := decode_outcome_prefix(value)).sequence <= last_sequence:
                yield outcome, value
        except Undecodable as error:
            audit.add_finding(str(error))


def _deduplicate(
    audit: AuditResult, outcomes: Iterator[EncodedOutcome], sequences: range, deleted_to: int
) -> Iterator[EncodedOutcome]:
    """Yields the first appearance of each of `sequences`, and reports each gap."""
    if not sequences:
        return
    sequence, last_sequence = sequences.start - 1, sequences[-1]
    for outcome, value, gap_size in filter_first_appearances(outcomes, sequence):
        if gap_size:
            _report_gap(audit, sequence + 1, sequence + gap_size, deleted_to)
        yield outcome, value
        if (sequence := outcome.sequence) == last_sequence:
            return
    _report_gap(audit, sequence + 1, last_sequence, deleted_to)


def _report_gap(audit: AuditResult, start: int, last_sequence: int, deleted_to: int) -> None:
    # A deleted range can follow the first outcome on the topic, if that outcome was republished.
    if last_sequence <= deleted_to:
        audit.add_unchecked(f"outcomes {start} to {last_sequence} were deleted from the log")
    else:
        audit.add_finding(
            f"outcomes {start} to {last_sequence} are missing from the outbox, and are "
            "missing or out of sequence on the topic"
        )


def _get_fact_columns(outcome: OutcomePrefix, is_erased: bool) -> Columns:
    detail: str | None
    if outcome.status == APPLIED:
        detail = outcome.detail if _CAPPED_TIME_MARKER in outcome.detail else None
    else:
        detail = ERASED_DETAIL if is_erased else outcome.detail
    return (
        outcome.sequence,
        outcome.offset,
        outcome.operation_id,
        outcome.status,
        outcome.reason,
        detail,
        outcome.winner,
        outcome.error_class,
        outcome.at,
        outcome.from_state,
        outcome.state,
        outcome.version,
        outcome.courier_id,
        outcome.captured or None,
        outcome.refunded or None,
    )


class _FactlessAudit:
    """Checks the outcomes that have no fact against the pending operation and dead letter rows.

    A row must match its record's latest outcome, so a mismatch is reported only at the end.
    Only one batch of outcomes and the rows that do not match yet are kept in memory.
    """

    def __init__(self, audit: AuditResult, connection: Connection, first_sequence: int) -> None:
        self._audit, self._connection, self._first_sequence = audit, connection, first_sequence
        self._pending_outcomes: list[OutcomePrefix] = []
        self._dead_letter_outcomes: list[OutcomePrefix] = []
        self._mismatches: dict[Columns, Mismatch] = {}

    def add_outcome(self, outcome: OutcomePrefix) -> None:
        if outcome.status == DEAD_LETTER:
            self._dead_letter_outcomes.append(outcome)
        elif outcome.sets_status:
            self._pending_outcomes.append(outcome)
        if len(self._dead_letter_outcomes) + len(self._pending_outcomes) == _BATCH_SIZE:
            self._compare_batch()

    def report_mismatches(self) -> None:
        self._compare_batch()
        for row, outcome, expected in self._mismatches.values():
            kind = "dead letter" if outcome.status == DEAD_LETTER else "pending operation"
            columns = format_differing_columns(row, expected, _FIRST_COMPARED_INDEX)
            problem = f"the {kind} differs from outcome {outcome.sequence} in {columns}"
            self._audit.add_finding(problem, outcome.offset, outcome.operation_id)

    def _compare_batch(self) -> None:
        connection, partition_id = self._connection, self._audit.partition
        if outcomes := self._pending_outcomes:
            offsets = [outcome.offset for outcome in outcomes]
            rows = replay_queries.read_pending_results(connection, partition_id, offsets)
            for outcome in outcomes:
                if row := rows.get((outcome.offset, outcome.operation_id)):
                    result = outcome.status, outcome.reason, outcome.detail, outcome.error_class
                    position = self._get_queue_position(row, outcome), outcome.sequence
                    self._compare_row(row, outcome, (*position, *result))
        if outcomes := self._dead_letter_outcomes:
            offsets = [outcome.offset for outcome in outcomes]
            letters = replay_queries.read_dead_letter_results(connection, partition_id, offsets)
            for outcome in outcomes:
                if row := letters.get((outcome.offset, outcome.at)):
                    detail = ERASED_DETAIL if row.is_erased else outcome.detail
                    self._compare_row(row, outcome, (outcome.reason, detail, row.is_erased))
        self._pending_outcomes, self._dead_letter_outcomes = [], []

    def _get_queue_position(self, row: StoredRow, outcome: OutcomePrefix) -> object:
        """Returns the expected `place`: the sequence at which the operation entered its status."""
        if mismatch := self._mismatches.get(row[:_FIRST_COMPARED_INDEX]):
            _, previous_outcome, (position, *_) = mismatch
            return position if previous_outcome.status == outcome.status else outcome.sequence
        # Otherwise `row` matched an earlier outcome, or entered its status before
        # `_first_sequence`.
        is_known = row.sequence < outcome.sequence or 0 < row.place < self._first_sequence
        return row.place if is_known and row.status == outcome.status else outcome.sequence

    def _compare_row(self, row: StoredRow, outcome: OutcomePrefix, expected: Columns) -> None:
        if row[_FIRST_COMPARED_INDEX:] == expected:
            self._mismatches.pop(row[:_FIRST_COMPARED_INDEX], None)
        else:
            self._mismatches[row[:_FIRST_COMPARED_INDEX]] = row, outcome, expected
