"""Checks one partition's outcomes against its markers, conflict rows and archive rows."""

from collections.abc import Iterator

from sqlalchemy import Connection

from ....projector.audit import retention_queries
from ....projector.audit.retention_queries import OrderName
from ....projector.audit.verifier import StoredRow
from ....projector.storage.interventions import read_first_generation
from ....projector.storage.partitions import Partition
from ....schemas.messages.control import ARCHIVE
from ....schemas.outcome import (
    CONTROL,
    OPERATION_CONFLICT,
    ORDER_ARCHIVED,
    OutcomePrefix,
    decode_outcome,
)
from .findings import AuditFinding, AuditResult, format_differing_columns

_BATCH_SIZE = 5_000


class SequenceCursor:
    """Reads rows that start with a sequence, an offset and an operation id, in sequence order."""

    def __init__(
        self, audit: AuditResult, kind: str, rows: Iterator[StoredRow], deleted_to: int
    ) -> None:
        """The outcomes up to sequence `deleted_to` may have been deleted from the topic."""
        self._audit, self._kind, self._deleted_to = audit, kind, deleted_to
        self._rows, self._next_row = rows, next(rows, None)

    def take_row(self, sequence: int) -> StoredRow | None:
        """Returns the row with `sequence`, and reports each earlier row that was not taken."""
        while (row := self._next_row) is not None and row[0] <= sequence:
            self._next_row = next(self._rows, None)
            if row[0] == sequence:
                return row
            if row[0] > self._deleted_to:
                self._audit.add_finding(f"the {self._kind} has no outcome", row[1], row[2])
        return None

    def report_remaining_rows(self) -> None:
        self.take_row(2**63)


class RecordRowAudit:
    """Receives the outcomes that have no stored fact, in sequence order, with their encodings."""

    def __init__(
        self,
        audit: AuditResult,
        connection: Connection,
        partition: Partition,
        min_sequence: int,
        deleted_to: int,
    ) -> None:
        self._audit, self._connection, self._partition = audit, connection, partition
        self._has_original_offsets = not read_first_generation(connection, audit.partition)
        conflicts = retention_queries.stream_conflicts(connection, audit.partition, min_sequence)
        archives = retention_queries.stream_archives(connection, audit.partition, min_sequence)
        self._conflicts = SequenceCursor(audit, "conflict", conflicts, deleted_to)
        self._archives = SequenceCursor(audit, "row of archive_rows", archives, deleted_to)
        self._unconfirmed: list[tuple[OrderName, AuditFinding]] = []
        """The findings that apply only if their order has no marker."""

    def add_missing_fact(self, outcome: OutcomePrefix, value: bytes) -> None:
        # An outcome without a state had no order, so its fact is never archived.
        self._add_missing_row(outcome, value, "fact", is_archivable=outcome.state is not None)

    def add_factless_outcome(self, outcome: OutcomePrefix, value: bytes) -> None:
        if outcome.reason == ORDER_ARCHIVED:
            self._require_marker(outcome, value, f"is {ORDER_ARCHIVED}, but has no marker")
        elif outcome.reason == OPERATION_CONFLICT and not outcome.duplicate:
            self._compare_conflict(outcome, value)
        elif outcome.status == CONTROL and decode_outcome(value).action == ARCHIVE:
            # A repeated ARCHIVE record has no row. `MaintenanceAudit` reports a missing row.
            row = self._archives.take_row(outcome.sequence)
            if row and row.recorded_at != outcome.at:
                problem = f"archive_rows differs from outcome {outcome.sequence} in recorded_at"
                self._audit.add_finding(problem, outcome.offset)

    def report_unmatched_rows(self) -> None:
        self._check_markers()
        self._conflicts.report_remaining_rows()
        self._archives.report_remaining_rows()

    def _compare_conflict(self, outcome: OutcomePrefix, value: bytes) -> None:
        if row := self._conflicts.take_row(outcome.sequence):
            full = decode_outcome(value)
            expected = (full.offset, full.operation_id, full.tenant, full.lane)
            if columns := format_differing_columns(row, (*expected, full.action, full.order_id), 1):
                problem = f"the conflict differs from outcome {outcome.sequence} in {columns}"
                self._audit.add_finding(problem, outcome.offset, outcome.operation_id)
            return
        # Rules version 1 stores no conflicts, and only version 3 publishes `postings`.
        rules_offsets = self._partition.rules_offsets if self._has_original_offsets else ()
        if outcome.postings is not None or (rules_offsets and outcome.offset >= rules_offsets[0]):
            self._add_missing_row(outcome, value, "conflict row", is_archivable=True)

    def _add_missing_row(
        self, outcome: OutcomePrefix, value: bytes, kind: str, *, is_archivable: bool
    ) -> None:
        if is_archivable and outcome.sequence < self._partition.last_archive_sequence:
            self._require_marker(outcome, value, f"has no {kind}")
        else:
            self._audit.findings.append(self._create_finding(outcome, f"has no {kind}"))

    def _require_marker(self, outcome: OutcomePrefix, value: bytes, problem: str) -> None:
        full = decode_outcome(value)
        name = full.tenant, full.lane, full.order_id
        self._unconfirmed.append((name, self._create_finding(outcome, problem)))
        if len(self._unconfirmed) == _BATCH_SIZE:
            self._check_markers()

    def _create_finding(self, outcome: OutcomePrefix, problem: str) -> AuditFinding:
        problem = f"outcome {outcome.sequence} {problem}"
        return AuditFinding(self._audit.partition, outcome.offset, outcome.operation_id, problem)

    def _check_markers(self) -> None:
        names = (name for name, _ in self._unconfirmed)
        marked = retention_queries.find_marked_orders(
            self._connection, self._audit.partition, names
        )
        self._audit.findings += [item for name, item in self._unconfirmed if name not in marked]
        self._unconfirmed = []
