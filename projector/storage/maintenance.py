"""Writes the changes that maintenance records request."""

from sqlalchemy import Connection, text

from ...schemas.messages.control import ARCHIVE, ERASE
from ..rules.batch import Batch
from .archive import archive_orders
from .bulk import build_input_relation, build_key_condition, encode_column_arrays
from .erasure import erase_rows

_DISMISSAL_COLUMNS = {"generation": "integer", "kafka_offset": "bigint", "dismissed_at": "bigint"}
# `coalesce` keeps the first dismissal's time. As a filter, `dismissed_at IS NULL` would let the
# planner scan the partial index for each key, instead of using the primary key.
_DISMISS_DEAD_LETTERS = text(f"""
    UPDATE dead_letter_rows stored
    SET dismissed_at = coalesce(stored.dismissed_at, input.dismissed_at)
    FROM {build_input_relation(_DISMISSAL_COLUMNS)}
    WHERE stored.kafka_partition = :partition_id
        AND {build_key_condition(("generation", "kafka_offset"))}
""")


def store_maintenance_changes(connection: Connection, batch: Batch) -> None:
    """Must run after the batch's other rows are stored, because a change can apply to them."""
    if batch.dismissals:
        rows = [(key.generation, key.offset, time) for key, time in batch.dismissals.items()]
        parameters = encode_column_arrays(_DISMISSAL_COLUMNS, rows)
        connection.execute(
            _DISMISS_DEAD_LETTERS, {**parameters, "partition_id": batch.partition_id}
        )
    if batch.maintenance and batch.maintenance[0].action == ARCHIVE:
        archive_orders(connection, *batch.maintenance)
    elif batch.maintenance and batch.maintenance[0].action == ERASE:
        erase_rows(connection, *batch.maintenance, batch.partition.generation)
