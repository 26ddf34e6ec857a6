"""Reads the rows that `replay` compares with conflicts, and with ARCHIVE and ERASE records."""

from collections.abc import Collection, Iterable, Iterator

from sqlalchemy import Connection, text

from ...schemas.messages.entries import Operation
from ..storage.archive import find_archived_orders
from ..storage.bulk import KEYS, build_input_relation, encode_column_arrays, encode_key_array
from .verifier import StoredRow, stream_rows

type OrderName = tuple[str | None, str | None, str | None]
"""A tenant, a lane and an order id."""

_FROM_SEQUENCE = """
    WHERE kafka_partition = :partition_id AND sequence >= :min_sequence ORDER BY sequence
"""
_CONFLICTS = text(f"""
    SELECT sequence, kafka_offset, operation_id, tenant, lane, action, order_id
    FROM conflict_rows {_FROM_SEQUENCE}
""")
_ARCHIVES = text(f"""
    SELECT sequence, NULL AS kafka_offset, NULL AS operation_id, recorded_at, archive_id
    FROM archive_rows {_FROM_SEQUENCE}
""")
_OPERATION_COLUMNS = {"operation_id": "text", "kafka_partition": "smallint"}
# OFFSET 0 forces one index lookup per operation id.
_CONFLICTS_BY_OPERATION = text(f"""
    SELECT c.* FROM {build_input_relation(_OPERATION_COLUMNS)}, LATERAL (
        SELECT kafka_offset, recorded_at, tenant, lane, operation_id, action, order_id
        FROM conflict_rows
        WHERE (operation_id, kafka_partition) = (input.operation_id, input.kafka_partition) OFFSET 0
    ) c
""")
_ARCHIVE = text("""
    SELECT recorded_at, order_count, skipped_keys, ARRAY(
        SELECT order_key FROM order_rows
        WHERE kafka_partition = :partition_id AND order_key = ANY(CAST(:order_keys AS bigint[]))
    ) AS stored_keys
    FROM archive_rows WHERE (archive_id, kafka_partition) = (:archive_id, :partition_id)
""")
_UNERASED_FACTS = """
    SELECT kafka_offset, operation_id FROM fact_rows f
    WHERE kafka_partition = :partition_id AND {condition} AND NOT EXISTS (
        SELECT FROM erased_fact_rows e
        WHERE (e.operation_key, e.kafka_partition) = (f.operation_key, f.kafka_partition)
    )
"""
_UNERASED_ORDER_FACTS = text(
    _UNERASED_FACTS.format(condition="order_key = ANY(CAST(:order_keys AS bigint[]))")
)
_UNERASED_REJECTIONS = text(
    _UNERASED_FACTS.format(
        condition=f"operation_key = {KEYS} AND status <> 'applied' AND recorded_at < :recorded_at"
    )
)
_ERASED_DEAD_LETTERS = text("""
    SELECT generation, kafka_offset FROM erased_dead_letter_rows
    WHERE kafka_partition = :partition_id
""")
_LAST_ARCHIVED_POSTING = text("""
    SELECT max(last_posted_at) FROM archived_balance_rows WHERE kafka_partition = :partition_id
""")


def get_order_name(operation: Operation) -> OrderName:
    decision = operation.decision
    return decision.tenant, decision.lane, decision.order_id


def find_marked_orders(
    connection: Connection, partition_id: int, names: Iterable[OrderName]
) -> set[OrderName]:
    """Returns the `names` that have a marker in the partition."""
    keys = [(*name, partition_id) for name in set(names) if None not in name]
    return {(tenant, lane, id_) for tenant, lane, id_ in find_archived_orders(connection, keys)}


def stream_conflicts(
    connection: Connection, partition_id: int, min_sequence: int
) -> Iterator[StoredRow]:
    parameters = {"partition_id": partition_id, "min_sequence": min_sequence}
    return stream_rows(connection, _CONFLICTS, parameters)


def stream_archives(
    connection: Connection, partition_id: int, min_sequence: int
) -> Iterator[StoredRow]:
    parameters = {"partition_id": partition_id, "min_sequence": min_sequence}
    return stream_rows(connection, _ARCHIVES, parameters)


def read_conflicts(
    connection: Connection, partition_id: int, operations: Iterable[Operation]
) -> Iterable[StoredRow]:
    """Returns the partition's conflict rows that have the operation id of one of `operations`."""
    keys = {(operation.decision.operation_id, partition_id) for operation in operations}
    parameters = encode_column_arrays(_OPERATION_COLUMNS, keys) if keys else None
    return connection.execute(_CONFLICTS_BY_OPERATION, parameters) if parameters else ()


def has_conflicts(connection: Connection, partition_id: int) -> bool:
    query = text("SELECT EXISTS (SELECT FROM conflict_rows WHERE kafka_partition = :partition_id)")
    return bool(connection.scalar(query, {"partition_id": partition_id}))


def read_archive(
    connection: Connection, partition_id: int, archive_id: str, order_keys: Collection[int]
) -> StoredRow | None:
    """Returns the row of `archive_id`, with the `order_keys` that still have a row."""
    parameters = {"archive_id": archive_id, "order_keys": list(order_keys)}
    return connection.execute(_ARCHIVE, {**parameters, "partition_id": partition_id}).first()


def find_unerased_order_facts(
    connection: Connection, partition_id: int, order_keys: list[int]
) -> Iterable[StoredRow]:
    parameters = {"partition_id": partition_id, "order_keys": order_keys}
    return connection.execute(_UNERASED_ORDER_FACTS, parameters) if order_keys else ()


def find_unerased_rejections(
    connection: Connection, partition_id: int, keys: Collection[bytes], recorded_at: int
) -> Iterable[StoredRow]:
    """Returns the unapplied facts with one of `keys` that precede `recorded_at`, unless erased."""
    if not keys:
        return ()
    parameters = {"partition_id": partition_id, "recorded_at": recorded_at}
    return connection.execute(_UNERASED_REJECTIONS, {**parameters, **encode_key_array(keys)})


def read_erased_dead_letters(connection: Connection, partition_id: int) -> set[tuple[int, int]]:
    """Returns the generation and offset of each erased dead letter."""
    rows = connection.execute(_ERASED_DEAD_LETTERS, {"partition_id": partition_id})
    return {(generation, offset) for generation, offset in rows}


def read_last_archived_posting_time(connection: Connection, partition_id: int) -> int:
    """Returns the maximum `posted_at` of the partition's archived entries, or 0."""
    return connection.scalar(_LAST_ARCHIVED_POSTING, {"partition_id": partition_id}) or 0
