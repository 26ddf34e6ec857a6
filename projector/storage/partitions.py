"""Reads and writes each partition's position, topic ids and configuration."""

from collections.abc import Collection
from typing import Any

from msgspec.structs import asdict
from sqlalchemy import Connection, Row, func, select, text, update
from sqlalchemy.dialects.postgresql import insert as upsert

from ...schemas.errors import OrderlaneError
from ...schemas.lifecycle.catalog import Catalog, get_cached_catalog
from ...schemas.messages.control import Configuration
from ..rules.model import NEVER, PartitionState
from . import tables
from .clock import read_server_time

type Offsets = tuple[int, ...]


class Partition(PartitionState, kw_only=True, eq=False):
    """A partition's state, and the stored values that tie its position to the two topics."""

    cluster_id: str
    decisions_topic_id: str
    outcomes_topic_id: str
    outcome_shift: int
    """Outcome `n + 1` first appears at offset `n + outcome_shift` or later.

    Republished outcomes increase the shift.
    """
    last_record_offset: int | None = None
    """`last_record_offset` and `last_record_time` together identify the decisions log."""


_STORED_FIELDS = [name for name in Partition.__struct_fields__ if name in tables.partitions.c]
_PENDING_SUMMARY = text("""
    SELECT EXISTS (SELECT FROM pending_rows WHERE kafka_partition = :partition_id),
        (SELECT min(wait_until) FROM pending_rows WHERE kafka_partition = :partition_id)
""")
_CURRENT_LIFECYCLES = text("""
    SELECT lifecycles, array_agg(kafka_partition), array_agg(next_offset)
    FROM partitions JOIN configurations USING (kafka_partition) GROUP BY lifecycles
""")
# Citus reads every shard unless each table of a statement has this condition.
_IS_SELECTED = "(CAST(:ids AS smallint[]) IS NULL OR kafka_partition = ANY(:ids))"
_PARTITION_COUNTS = text(f"""
    SELECT kafka_partition, halt,
        CASE WHEN lease_expires > clock_timestamp() THEN lease_owner END AS owner,
        (SELECT coalesce(sum(size), 0) FROM outbox o
         WHERE o.kafka_partition = p.kafka_partition AND {_IS_SELECTED}) AS outbox,
        (SELECT count(*) FROM dead_letter_rows d
         WHERE d.kafka_partition = p.kafka_partition AND {_IS_SELECTED}
            AND dismissed_at IS NULL) AS dead_letters,
        pending.*
    FROM partitions p, LATERAL (
        SELECT count(*) FILTER (WHERE status = 'waiting') AS waiting,
            count(*) FILTER (WHERE status = 'parked') AS parked,
            count(*) FILTER (WHERE wait_until < :now) AS overdue
        FROM pending_rows w WHERE w.kafka_partition = p.kafka_partition AND {_IS_SELECTED}
    ) pending
    WHERE {_IS_SELECTED}
""")
_EARLIER_GENERATION_PENDING = text("""
    SELECT kafka_offset, operation_id FROM pending_rows
    WHERE kafka_partition = :kafka_partition AND generation < :generation
""")


def read_partitions(
    connection: Connection, partition_ids: Collection[int] | None = None
) -> list[Partition]:
    table, configurations = tables.partitions, tables.configurations
    configuration_columns = configurations.c["partitions", "lifecycles", "rules_offsets"]
    last_archive = select(func.coalesce(func.max(tables.archives.c.sequence), 0))
    last_archive = last_archive.where(tables.archives.c.kafka_partition == table.c.kafka_partition)
    if partition_ids is not None:  # Citus reads every shard unless each table has a condition.
        last_archive = last_archive.where(tables.archives.c.kafka_partition.in_(partition_ids))
    query = select(
        *configuration_columns, last_archive.scalar_subquery(), *table.c[*_STORED_FIELDS]
    )
    join_condition = table.c.kafka_partition == configurations.c.kafka_partition
    query = query.join_from(table, configurations, join_condition).order_by(table.c.kafka_partition)
    if partition_ids is not None:
        for filtered_table in table, configurations:
            query = query.where(filtered_table.c.kafka_partition.in_(partition_ids))
    partitions = [
        Partition(
            configuration=Configuration(partition_count, tuple(lifecycles), 1 + len(rules_offsets)),
            rules_offsets=tuple(rules_offsets),
            last_archive_sequence=sequence,
            **dict(zip(_STORED_FIELDS, values, strict=True)),
        )
        for partition_count, lifecycles, rules_offsets, sequence, *values in connection.execute(
            query
        )
    ]
    if partition_ids is None:
        check_rows_complete(partitions)
    for partition in partitions:
        partition.has_pending, partition.next_due = read_pending_summary(connection, partition)
        if partition.generation and partition.has_pending:
            rows = connection.execute(_EARLIER_GENERATION_PENDING, asdict(partition))
            partition.earlier_generation_pending = frozenset(map(tuple, rows))
    return partitions


def read_lane_partitions(connection: Connection) -> list[Partition]:
    """Omits the partitions that were added to the topic later, since no lane maps to them."""
    partitions = read_partitions(connection)
    return partitions[: partitions[0].configuration.partitions]


def read_lane_partition_count(connection: Connection) -> int:
    """Returns the number of partitions that lanes map to, which every partition stores."""
    query = text("SELECT partitions FROM configurations ORDER BY kafka_partition LIMIT 1")
    if (partition_count := connection.scalar(query)) is None:
        raise OrderlaneError("`configurations` has no row; run `orderlane init` first")
    return int(partition_count)


def check_rows_complete(partitions: list[Partition], unread_ids: Collection[int] = ()) -> None:
    """Raises if a partition has no row, so that no command reports that partition as healthy."""
    configured_counts = (partition.configuration.partitions for partition in partitions)
    expected_count = max(len(partitions), min(configured_counts, default=1))
    stored_ids = {partition.kafka_partition for partition in partitions}.union(unread_ids)
    if missing_ids := set(range(expected_count)) - stored_ids:
        problem = f"partition {min(missing_ids)} has no row in `partitions` or in `configurations`"
        raise OrderlaneError(f"{problem}; run `orderlane init` first")


def read_positions_and_catalogs(connection: Connection) -> dict[int, tuple[int, Catalog]]:
    """Returns each partition's next offset and the lifecycle catalog in effect at that offset."""
    positions: dict[int, tuple[int, Catalog]] = {}
    for files, partition_ids, offsets in connection.execute(_CURRENT_LIFECYCLES):
        catalog = get_cached_catalog(tuple(files))
        for partition_id, offset in zip(partition_ids, offsets, strict=True):
            positions[partition_id] = offset, catalog
    return positions


def read_current_catalogs(connection: Connection) -> dict[int, Catalog]:
    positions = read_positions_and_catalogs(connection)
    return {partition_id: catalog for partition_id, (_, catalog) in positions.items()}


def read_partition_counts(
    connection: Connection, partition_ids: list[int] | None = None
) -> dict[int, Row[Any]]:
    """Returns each partition's owner, halt cause, and outbox, dead letter and pending counts."""
    parameters = {"now": read_server_time(connection), "ids": partition_ids}
    rows = connection.execute(_PARTITION_COUNTS, parameters)
    return {row.kafka_partition: row for row in rows}


def read_log_id(connection: Connection, partition_id: int = 0) -> str:
    """Returns a text that changes if the cluster or one of the two topics is replaced."""
    columns = "cluster_id, decisions_topic_id, outcomes_topic_id"
    query = text(f"SELECT concat_ws(':', {columns}) FROM partitions WHERE kafka_partition = :id")
    return str(connection.execute(query, {"id": partition_id}).scalar_one())


def count_outcomes(connection: Connection) -> int:
    return int(connection.scalar(text("SELECT sum(last_sequence) FROM partitions")) or 0)


def read_pending_summary(connection: Connection, partition: Partition) -> tuple[bool, int]:
    """Returns whether any operation is pending, and the earliest `wait_until` or `NEVER`."""
    parameters = {"partition_id": partition.kafka_partition}
    has_pending, next_due = connection.execute(_PENDING_SUMMARY, parameters).one()
    return has_pending, NEVER if next_due is None else next_due


def add_partitions(
    connection: Connection, count: int, identity: dict[str, str], configuration: Configuration
) -> None:
    """Inserts the missing rows for partitions 0 to `count` - 1."""
    counter_columns = (
        *("generation", "next_offset", "answered_to"),
        *("last_sequence", "last_posted_at", "outcome_shift"),
    )
    rules_offsets = configuration.extend_rules_offsets((), 0)
    for table, values in (
        (tables.partitions, dict.fromkeys(counter_columns, 0) | identity),
        (tables.configurations, _build_configuration_row(configuration, rules_offsets)),
    ):
        # Skip existing rows: a conflicting insert would block on the lease holder's row lock.
        existing_ids = set(connection.scalars(select(table.c.kafka_partition)))
        missing_ids = sorted(set(range(count)) - existing_ids)
        if rows := [{"kafka_partition": partition_id, **values} for partition_id in missing_ids]:
            connection.execute(upsert(table).on_conflict_do_nothing(), rows)


def store_configuration(
    connection: Connection, partition_id: int, configuration: Configuration, rules_offsets: Offsets
) -> None:
    statement = update(tables.configurations).filter_by(kafka_partition=partition_id)
    connection.execute(statement.values(_build_configuration_row(configuration, rules_offsets)))


def list_overdue_limits(catalog: Catalog) -> list[dict[str, object]]:
    """Returns the value of `configurations.overdue_limits`, which `overdue_orders` reads."""
    return [
        {"lifecycle": lifecycle.name, "state": name, "seconds": state.overdue_seconds}
        for lifecycle in catalog.lifecycles.values()
        for name, state in lifecycle.states.items()
        if state.overdue_seconds
    ]


def _build_configuration_row(configuration: Configuration, offsets: Offsets) -> dict[str, object]:
    partitions, lifecycles = configuration.partitions, configuration.lifecycles
    return {
        "partitions": partitions,
        "lifecycles": lifecycles,
        "rules_offsets": offsets,
        "overdue_limits": list_overdue_limits(get_cached_catalog(lifecycles)),
    }
