"""Stores the records that reused an operation id with different content."""

from sqlalchemy import Connection, text

from ..rules.batch import Batch
from . import tables
from .bulk import copy_rows, define_row_type

_ConflictRow = define_row_type(tables.conflicts)
_DECISION_FIELDS = ("tenant", "lane", "operation_id", "action", "order_id")
# Rows with these sequences exist only if the partition's stored position was rewound.
_DELETE_CONFLICTS = text("""
    DELETE FROM conflict_rows WHERE kafka_partition = :partition_id AND sequence = ANY(:sequences)
""")


def store_conflicts(connection: Connection, batch: Batch) -> None:
    if not batch.conflicts:
        return
    parameters = {"partition_id": batch.partition_id, "sequences": list(batch.conflicts)}
    connection.execute(_DELETE_CONFLICTS, parameters)
    rows = [
        _ConflictRow(
            **{name: getattr(operation.decision, name) for name in _DECISION_FIELDS},
            kafka_partition=batch.partition_id,
            sequence=sequence,
            kafka_offset=operation.offset,
            recorded_at=operation.recorded_at,
        )
        for sequence, operation in batch.conflicts.items()
    ]
    copy_rows(connection, tables.conflicts, rows)
