"""Reads the stored columns that `replay` compares with Kafka records and outcomes."""

from collections.abc import Collection, Iterable, Iterator
from heapq import merge
from operator import itemgetter
from typing import NamedTuple

from sqlalchemy import Connection, text

from ...schemas.lifecycle.model import Lifecycle
from ...schemas.messages.decision import ALLOCATE
from ..rules.model import SEQUENCE_BITS
from ..storage.bulk import KEYS, encode_key_array
from ..storage.partitions import Partition
from .verifier import StoredRow, build_loop_parameters, expand_sql, read_catalogs, stream_rows

FACT, PENDING, DEAD_LETTER = "fact", "pending operation", "dead letter"

_FROM_POSITION = """
    WHERE stored.kafka_partition = :partition_id AND generation >= :generation
        AND kafka_offset >= :start_offset
"""
_ORDERED_FROM_POSITION = f"{_FROM_POSITION} ORDER BY kafka_offset"
_OPERATION_COLUMNS = """
    operation_id, recorded_at, uuid_send(operation_key) AS operation_key, content,
    stored.tenant, stored.lane, action
"""
_FACTS = """fact_rows stored LEFT JOIN order_rows o USING (order_key)
    LEFT JOIN (
        SELECT operation_key, true AS is_erased FROM erased_fact_rows
        WHERE kafka_partition = :partition_id
    ) erased USING (operation_key)
"""
_DEAD_LETTERS = """dead_letter_rows stored LEFT JOIN (
    SELECT *, true AS is_erased FROM erased_dead_letter_rows
) erased USING (kafka_partition, generation, kafka_offset)"""
# Large values are compared by digest, which bounds the size of a fetched row.
_RECORD_QUERIES = [
    f"""
        SELECT kafka_offset, generation, '{FACT}' AS kind, is_erased, order_key,
            status = 'applied' AS is_applied, {_OPERATION_COLUMNS},
            coalesce(o.order_id, stored.order_id) AS order_id,
            sha256(convert_to(CAST(metadata AS text), 'UTF8')) AS metadata,
            sha256(convert_to(CAST(details AS text), 'UTF8')) AS details
        FROM {_FACTS} {_FROM_POSITION} AND {{located}} ORDER BY kafka_offset
    """,
    f"""
        SELECT kafka_offset, generation, '{PENDING}' AS kind, false AS is_erased,
            NULL AS order_key, false AS is_applied, {_OPERATION_COLUMNS}, order_id,
            sha256(metadata) AS metadata, sha256(decision) AS decision, wait_until, status
        FROM pending_rows stored {_ORDERED_FROM_POSITION}
    """,
    f"""
        SELECT kafka_offset, generation, '{DEAD_LETTER}' AS kind, is_erased,
            NULL AS order_key, false AS is_applied, NULL AS operation_id,
            recorded_at, is_json, sha256(key) AS key, sha256(value) AS value
        FROM {_DEAD_LETTERS} {_ORDERED_FROM_POSITION}
    """,
]
_FROM_SEQUENCE = """
    WHERE stored.kafka_partition = :partition_id AND sequence >= :min_sequence AND {located}
"""
_OUTCOME_QUERY = f"""
    SELECT sequence, kafka_offset, operation_id, status, reason, detail, winner, error_class, at,
        from_state, stored.state, stored.version, stored.courier_id, order_captured,
        order_refunded, is_erased,
        recorded_at, posted_at, CAST(postings AS text) AS postings, posted_merchant, posted_courier,
        CASE WHEN postings IS NOT NULL THEN o.customer_id END AS customer_id
    FROM {_FACTS} {_FROM_SEQUENCE} ORDER BY sequence
"""
_MAX_POSTED_AT = f"SELECT max(posted_at) FROM fact_rows stored {_FROM_SEQUENCE}"
# Each array is indexed by partition id. An array lookup, unlike a join, guarantees a single scan.
_FACTS_AFTER = text("""
    SELECT kafka_partition, CAST(array_agg(ctid) AS text) FROM fact_rows
    WHERE sequence > (CAST(:last_sequence AS bigint[]))[kafka_partition + 1]
        OR kafka_offset >= (CAST(:next_offset AS bigint[]))[kafka_partition + 1]
            AND generation >= (CAST(:generation AS bigint[]))[kafka_partition + 1]
    GROUP BY kafka_partition
""")
_AT_OFFSETS = (
    "WHERE kafka_partition = :partition_id AND kafka_offset = ANY(CAST(:offsets AS bigint[]))"
)
_PENDING_RESULTS = text(f"""
    SELECT kafka_offset, operation_id, place, sequence, status, reason, detail, error_class
    FROM pending_rows {_AT_OFFSETS}
""")
# Listing the generations lets the query look up the offsets by primary key.
_DEAD_LETTER_RESULTS = text(f"""
    SELECT kafka_offset, recorded_at, reason, detail, is_erased
    FROM {_DEAD_LETTERS} {_AT_OFFSETS}
        AND generation = ANY(ARRAY(
            SELECT 0 UNION
            SELECT generation FROM interventions WHERE kafka_partition = :partition_id
        ))
    ORDER BY generation
""")
_DISMISSAL_TIMES = text(f"""
    SELECT generation, kafka_offset, dismissed_at, is_erased IS NOT NULL
    FROM {_DEAD_LETTERS} {_FROM_POSITION}
""")
_FIRST_SEQUENCE = text(f"SELECT min(sequence) FROM fact_rows stored {_FROM_POSITION}")

_COURIER_RELEASE_EFFECTS = {"deliver", "release_courier"}
_HOLD_RELEASE_EFFECTS = {"release_hold", "reverse_hold", "capture_fulfilled"}
# If a fact matches the condition, its edge must have one effect from each of the sets.
_REQUIRED_EFFECTS = {
    "hold_postings": [{"hold"}],
    "release_postings": [_HOLD_RELEASE_EFFECTS],
    "is_capture": [{"capture", "capture_fulfilled"}],
    "is_settlement": [{"settle", *_HOLD_RELEASE_EFFECTS}],
    "merchant_delta > 0": [{"reserve_merchant"}],
    "merchant_delta < 0": [{"free_merchant"}],
    "merchant_delta = 0": [{"reserve_merchant"}, {"free_merchant"}],
    "courier_delta > 0": [{"commit_courier"}],
    "courier_delta < 0": [_COURIER_RELEASE_EFFECTS],
    "courier_delta = 0": [{"commit_courier"}, _COURIER_RELEASE_EFFECTS],
}
_UNDECLARED_EFFECTS = """
    SELECT kafka_offset, operation_id, action, condition
    FROM fact_rows stored, LATERAL (
        SELECT strpos(CAST(postings AS text), '["hold",') > 0 AS hold_postings,
            strpos(CAST(postings AS text), '["release",') > 0 AS release_postings
    ) kinds, LATERAL (SELECT CASE {cases} END AS condition) checked
    WHERE kafka_partition = :partition_id AND sequence >= :min_sequence AND {located}
        AND condition IS NOT NULL AND NOT {is_money_action}
"""
_ORDER_KEYS = text(f"""
    SELECT uuid_send(operation_key), order_key FROM fact_rows
    WHERE operation_key = {KEYS} AND order_key IS NOT NULL
    UNION ALL
    SELECT uuid_send(operation_key), order_key FROM order_rows JOIN (
        SELECT operation_key, tenant, lane, order_id FROM fact_rows WHERE operation_key = {KEYS}
        UNION ALL
        SELECT operation_key, tenant, lane, order_id FROM pending_rows WHERE operation_key = {KEYS}
    ) operations USING (tenant, lane, order_id)
""")
_PARKED_ORDERS = f"""
    SELECT order_key, tenant, lane, order_id, entered_at, ({{event_log_times}}) AS event_log_times,
        stage_entered_at, ({{stage_log_times}}) AS stage_log_times
    FROM order_rows o
    WHERE order_key >> {SEQUENCE_BITS} = :partition_id AND order_key IN ({{order_keys}})
"""


class ScanPosition(NamedTuple):
    """The lower bounds of the generation and offset of the rows to read from a partition."""

    partition_id: int
    generation: int
    start_offset: int
    min_sequence: int = 0
    """The lower bound of the facts that are read by sequence."""
    fact_ids: str | None = None
    """If set, a result of `locate_facts_after`. No other facts are read."""

    @property
    def is_start_of_history(self) -> bool:
        return not (self.generation or self.start_offset)

    @property
    def fact_condition(self) -> str:
        return "true" if self.fact_ids is None else "stored.ctid = ANY(CAST(:fact_ids AS tid[]))"


class FirstUse(NamedTuple):
    content: int
    generation: int
    kafka_offset: int
    recorded_at: int


def locate_facts_after(connection: Connection, checkpoints: Iterable[Partition]) -> dict[int, str]:
    """Returns the `tid[]` of each partition's later facts, which is valid only in this snapshot."""
    by_id = {checkpoint.kafka_partition: checkpoint for checkpoint in checkpoints}
    partitions = [by_id.get(index) for index in range(max(by_id, default=0) + 1)]
    parameters = {
        name: [partition and getattr(partition, name) for partition in partitions]
        for name in ("last_sequence", "next_offset", "generation")
    }
    return dict.fromkeys(by_id, "{}") | dict(connection.execute(_FACTS_AFTER, parameters).all())


def stream_rows_by_offset(connection: Connection, position: ScanPosition) -> Iterator[StoredRow]:
    """Streams the facts, pending operations and dead letters from `position`, by offset."""
    streams = [_stream_from_position(connection, query, position) for query in _RECORD_QUERIES]
    return iter(merge(*streams, key=itemgetter(0)))


def stream_facts_by_sequence(connection: Connection, position: ScanPosition) -> Iterator[StoredRow]:
    """Streams the outcome columns of each fact from `position.min_sequence`."""
    return _stream_from_position(connection, _OUTCOME_QUERY, position)


def _stream_from_position(
    connection: Connection, template: str, position: ScanPosition
) -> Iterator[StoredRow]:
    query = text(template.format(located=position.fact_condition))
    return stream_rows(connection, query, position._asdict())


def read_pending_results(
    connection: Connection, partition_id: int, offsets: list[int]
) -> dict[tuple[int, str | None], StoredRow]:
    """Returns the columns that pending rows take from outcomes, by offset and operation id."""
    rows = connection.execute(_PENDING_RESULTS, {"partition_id": partition_id, "offsets": offsets})
    return {(row.kafka_offset, row.operation_id): row for row in rows}


def read_dead_letter_results(
    connection: Connection, partition_id: int, offsets: list[int]
) -> dict[tuple[int, int], StoredRow]:
    """Returns the columns that dead letters take from outcomes, by offset and append time."""
    parameters = {"partition_id": partition_id, "offsets": offsets}
    rows = connection.execute(_DEAD_LETTER_RESULTS, parameters)
    return {(row.kafka_offset, row.recorded_at): row for row in rows}


def stream_dismissal_times(connection: Connection, position: ScanPosition) -> Iterator[StoredRow]:
    """Streams the generation, offset, `dismissed_at` and erased flag of each dead letter."""
    return stream_rows(connection, _DISMISSAL_TIMES, position._asdict())


def read_first_sequence(connection: Connection, position: ScanPosition) -> int | None:
    """Returns the minimum sequence of the facts at or after `position`."""
    sequence: int | None = connection.scalar(_FIRST_SEQUENCE, position._asdict())
    return sequence


def read_first_uses(connection: Connection, keys: list[bytes]) -> dict[bytes, FirstUse]:
    """Returns the first record of each operation key that has a fact or is pending."""
    select = f"SELECT uuid_send(operation_key), {', '.join(FirstUse._fields)}"
    where = f"WHERE operation_key = {KEYS}"
    query = text(f"{select} FROM fact_rows {where} UNION ALL {select} FROM pending_rows {where}")
    rows = connection.execute(query, encode_key_array(keys)) if keys else ()
    return {key: FirstUse(*columns) for key, *columns in rows}


def find_undeclared_effects(
    connection: Connection, position: ScanPosition, lifecycles: Iterable[Lifecycle]
) -> Iterator[StoredRow]:
    """Streams the facts with an effect that none of `lifecycles` declares for their action."""
    edges = {
        (name, edge.effects) for lifecycle in lifecycles for name, edge in lifecycle.edges.items()
    }
    edges.add((ALLOCATE, ("release_courier",)))
    cases, parameters = [], position._asdict()
    for index, (condition, effect_sets) in enumerate(_REQUIRED_EFFECTS.items()):
        cases.append(f"WHEN {condition} AND action <> ALL(:actions_{index}) THEN '{condition}'")
        parameters[f"actions_{index}"] = [
            action
            for action, effects in edges
            if all(alternatives.intersection(effects) for alternatives in effect_sets)
        ]
    query = expand_sql(_UNDECLARED_EFFECTS, cases=" ".join(cases), located=position.fact_condition)
    return stream_rows(connection, text(query), parameters)


def read_order_keys(connection: Connection, operation_keys: Collection[bytes]) -> dict[bytes, int]:
    """Returns the key of each operation's order, if that order exists."""
    return dict(connection.execute(_ORDER_KEYS, encode_key_array(operation_keys)).all())


def read_parked_orders(
    connection: Connection, partition_id: int, order_keys: list[int] | None
) -> Iterator[StoredRow]:
    """Streams orders with their events' log times.

    If `order_keys` is None, these are the orders that have ever had a parked operation.
    """
    catalogs, _ = read_catalogs(connection)
    parameters = {"partition_id": partition_id, **build_loop_parameters(catalogs.values())}
    source = "{parked_orders}" if order_keys is None else "SELECT unnest(CAST(:keys AS bigint[]))"
    query = text(expand_sql(_PARKED_ORDERS, order_keys=expand_sql(source)))
    return stream_rows(connection, query, {**parameters, "keys": order_keys})


def read_max_posted_at(connection: Connection, position: ScanPosition) -> int:
    """Returns the maximum `posted_at` from `position.min_sequence`, or 0 if there is none."""
    query = text(_MAX_POSTED_AT.format(located=position.fact_condition))
    return connection.scalar(query, position._asdict()) or 0
