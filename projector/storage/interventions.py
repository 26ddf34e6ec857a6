"""The audit log of operator commands that changed a partition's position."""

from collections.abc import Generator

from msgspec import Struct
from msgspec.structs import asdict
from sqlalchemy import Connection, desc, func, insert, select, union_all, update

from ...schemas.errors import OrderlaneError
from . import tables
from .partitions import Partition


class Intervention(Struct, frozen=True):
    kafka_partition: int
    generation: int
    """The generation that this intervention starts."""
    command: str
    detail: str
    decisions_replaced: bool = False
    """Whether the offsets in facts of earlier generations refer to a log that no longer exists."""
    outcomes_lost_to: int | None = None
    """The outcomes up to this sequence may be lost."""
    resume_offset: int | None = None
    """The offset where reading resumed, if `decisions_replaced`. Earlier records were applied."""


def apply_intervention(
    connection: Connection, partition: Partition, intervention: Intervention, **changes: object
) -> None:
    """Applies `changes` to the partition's row, and revokes the lease to force a reload."""
    table = tables.partitions
    result = connection.execute(
        update(table)
        .filter_by(
            kafka_partition=partition.kafka_partition,
            generation=partition.generation,
            next_offset=partition.next_offset,
        )
        .values(generation=intervention.generation, lease_token=None, lease_owner=None, halt=None)
        .values(**changes)
    )
    if not result.rowcount:
        raise OrderlaneError(
            f"partition {partition.kafka_partition} is no longer at offset {partition.next_offset} "
            f"of generation {partition.generation}; check `orderlane status`, and retry"
        )
    row = {**asdict(intervention), "at": func.now(), "operator": func.current_user()}
    connection.execute(insert(tables.interventions).values(row))


def read_applied_records(
    connection: Connection, partition_id: int
) -> Generator[list[tuple[int, int]]]:
    """Yields chunks of (offset, append time) for records with a stored row, last offset first."""
    selects = [
        select(table.c.kafka_offset, table.c.recorded_at).filter_by(kafka_partition=partition_id)
        for table in (tables.facts, tables.pending, tables.dead_letters)
    ]
    query = union_all(*selects).order_by(desc("kafka_offset"))
    with connection.execute(query, execution_options={"yield_per": 5000}) as rows:
        for chunk in rows.partitions():
            yield [(offset, append_time) for offset, append_time in chunk]


def read_interventions(connection: Connection, partition_id: int) -> list[Intervention]:
    table = tables.interventions
    query = select(*(table.c[name] for name in Intervention.__struct_fields__))
    query = query.filter_by(kafka_partition=partition_id).order_by(table.c.generation)
    return [Intervention(*row) for row in connection.execute(query)]


def read_first_generation(connection: Connection, partition_id: int) -> int:
    """Returns the first generation whose offsets refer to the current decisions log."""
    replacement = _read_last_replacement(connection, partition_id)
    return replacement.generation if replacement else 0


def read_resume_offset(connection: Connection, partition_id: int) -> int:
    """Returns the start offset of the generation that `read_first_generation` returns."""
    replacement = _read_last_replacement(connection, partition_id)
    return (replacement.resume_offset or 0) if replacement else 0


def _read_last_replacement(connection: Connection, partition_id: int) -> Intervention | None:
    rows = reversed(read_interventions(connection, partition_id))
    return next((row for row in rows if row.decisions_replaced), None)
