"""Reads the pending operations, dead letters and archive batches whose records `trim` keeps."""

from collections.abc import Iterable

from msgspec import Struct
from sqlalchemy import Connection, select, text

from ....projector.queries.dead_letters import DeadLetterId
from ....projector.storage import tables
from ....projector.storage.shards import execute_on_shards

# After `adopt` has replaced the decisions log, a row's offset refers to the current log only if it
# is below the offset at which reading resumed.
_OLDEST_DEAD_LETTERS = text("""
    SELECT DISTINCT ON (kafka_partition) kafka_partition, kafka_offset, generation
    FROM dead_letter_rows letter
    WHERE dismissed_at IS NULL AND NOT EXISTS (
        SELECT FROM interventions replacement
        WHERE replacement.kafka_partition = letter.kafka_partition AND decisions_replaced
            AND replacement.generation > letter.generation AND resume_offset <= kafka_offset
    )
    ORDER BY kafka_partition, kafka_offset
""")


class PendingRecord(Struct, frozen=True):
    """The columns of `pending_rows` that name an operation and locate its records."""

    kafka_partition: int
    generation: int
    kafka_offset: int
    recorded_at: int
    place: int
    """The sequence at which the operation entered its current status."""
    operation_id: str
    status: str


def select_oldest_pending(records: Iterable[PendingRecord]) -> list[PendingRecord]:
    """Returns the first record of each partition and generation, whose offsets are comparable."""
    oldest_records: dict[tuple[int, int], PendingRecord] = {}
    for record in records:
        key = record.kafka_partition, record.generation
        if record.kafka_offset < oldest_records.setdefault(key, record).kafka_offset:
            oldest_records[key] = record
    return list(oldest_records.values())


def read_oldest_pending(connection: Connection) -> list[PendingRecord]:
    query = select(*tables.pending.c[*PendingRecord.__struct_fields__])
    with connection.execute(query, execution_options={"yield_per": 5000}) as rows:
        return select_oldest_pending(PendingRecord(*row) for row in rows)


def read_unpublished_archives(connection: Connection) -> list[tuple[int, str]]:
    """Returns the partition and location of the batches whose files may still be staged."""
    query = select(*tables.archives.c["kafka_partition", "location"]).distinct()
    rows = connection.execute(query.where(tables.archives.c.location.is_not(None)))
    return [(partition_id, location) for partition_id, location in rows]


def read_oldest_dead_letters(connection: Connection) -> list[DeadLetterId]:
    return [DeadLetterId(*row) for row in execute_on_shards(connection, _OLDEST_DEAD_LETTERS)]
