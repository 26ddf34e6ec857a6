"""Checks one partition's ARCHIVE and ERASE records against the rows that they changed."""

from itertools import chain

from sqlalchemy import Connection

from ....projector.audit import retention_queries
from ....projector.audit.verifier import StoredRow
from ....projector.storage.archive import find_unchanged_orders
from ....schemas.messages.control import ARCHIVE, ERASE, Maintenance
from ....schemas.messages.entries import Control
from .findings import AuditResult


class MaintenanceAudit:
    """Receives a partition's maintenance records and erased facts in log order."""

    def __init__(self, audit: AuditResult, connection: Connection, has_full_history: bool) -> None:
        self._audit, self._connection = audit, connection
        self._has_full_history = has_full_history
        self._archive_ids: set[str] = set()
        self._erased_orders: dict[int, tuple[int, str]] = {}
        """The offset and operation id of one applied, erased fact, by order key."""
        self._erased_rejections: dict[bytes, tuple[int, str, int | None]] = {}
        """The offset, operation id and order key of each other erased fact, by operation key."""
        self._named_order_keys: set[int | None] = set()

    def add_erased_fact(self, fact: StoredRow) -> None:
        """Requires a later ERASE record to name `fact` or its order."""
        identity = fact.kafka_offset, fact.operation_id
        if fact.is_applied and fact.order_key is not None:
            self._erased_orders.setdefault(fact.order_key, identity)
        else:
            self._erased_rejections[fact.operation_key] = (*identity, fact.order_key)

    def add_record(self, control: Control, record: Maintenance) -> None:
        if record.action == ERASE:
            self._check_erasure(control, record)
        elif record.action == ARCHIVE and record.archive_id not in self._archive_ids:
            self._archive_ids.add(record.archive_id)
            if problem := self._find_archive_problem(control, record):
                problem = f"the ARCHIVE record {record.archive_id!r} {problem}"
                self._audit.add_finding(problem, control.offset)

    def report_unconfirmed_erasures(self) -> None:
        rejections = [
            (offset, operation_id)
            for offset, operation_id, order_key in self._erased_rejections.values()
            if order_key not in self._named_order_keys
        ]
        for offset, operation_id in chain(self._erased_orders.values(), rejections):
            problem = "the fact is erased, but no ERASE record names it or its order"
            self._audit.add_finding(problem, offset, operation_id)

    def _find_archive_problem(self, control: Control, record: Maintenance) -> str | None:
        keys = {order.order_key for order in record.orders}
        partition_id, archive_id = self._audit.partition, record.archive_id
        row = retention_queries.read_archive(self._connection, partition_id, archive_id, keys)
        if row is None:
            return "has no row in archive_rows"
        if row.recorded_at != control.recorded_at:
            # Only the first record with an id has an effect, and that record can precede the scan.
            return "differs from archive_rows in recorded_at" if self._has_full_history else None
        skipped_keys = keys.intersection(row.skipped_keys)
        if row.skipped_keys != sorted(skipped_keys):
            return "differs from archive_rows in skipped_keys"
        if row.order_count != (expected_count := len(keys) - len(skipped_keys)):
            return f"has order_count {row.order_count} in archive_rows, expected {expected_count}"
        if stored_keys := set(row.stored_keys) - skipped_keys:
            return f"archived order_key {min(stored_keys)}, which still has a row"
        return None

    def _check_erasure(self, control: Control, record: Maintenance) -> None:
        for order in record.orders:
            self._erased_orders.pop(order.order_key, None)
            self._named_order_keys.add(order.order_key)
        operation_keys = list(map(bytes.fromhex, record.operation_keys))
        for key in operation_keys:
            self._erased_rejections.pop(key, None)

        connection, partition_id = self._connection, self._audit.partition
        # An order that is unchanged now was also unchanged when the record was applied.
        unchanged_keys = find_unchanged_orders(connection, partition_id, record)
        for offset, operation_id in chain(
            retention_queries.find_unerased_order_facts(connection, partition_id, unchanged_keys),
            retention_queries.find_unerased_rejections(
                connection, partition_id, operation_keys, control.recorded_at
            ),
        ):
            problem = f"the fact is not erased, despite the ERASE record at offset {control.offset}"
            self._audit.add_finding(problem, offset, operation_id)
