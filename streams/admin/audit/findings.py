"""The findings of a `replay` audit, and the column comparison that describes them."""

from collections.abc import Sequence

from msgspec import Struct

from ....projector.audit.verifier import StoredRow


class AuditFinding(Struct, frozen=True):
    partition: int
    offset: int | None
    operation_id: str | None
    problem: str


class AuditResult(Struct):
    partition: int
    checked_count: int = 0
    findings: list[AuditFinding] = []
    unchecked: list[AuditFinding] = []

    def add_finding(
        self, problem: str, offset: int | None = None, operation_id: str | None = None
    ) -> None:
        self.findings.append(AuditFinding(self.partition, offset, operation_id, problem))

    def add_unchecked(self, description: str) -> None:
        self.unchecked.append(AuditFinding(self.partition, None, None, description))


def format_differing_columns(row: StoredRow, expected: Sequence[object], start: int = 0) -> str:
    """Returns the names of the columns, from index `start` on, that differ from `expected`."""
    columns = zip(row._fields[start:], row[start:], expected, strict=False)
    return ", ".join(name for name, actual, value in columns if actual != value)
