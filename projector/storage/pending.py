"""Reads and writes pending operations in `pending_rows`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection, Row, TextClause, text

from ...schemas.codecs.records import decode_record, encode_decision
from ...schemas.errors import Undecodable
from ...schemas.messages.decision import Decision
from ...schemas.messages.digests import compute_operation_key
from ...schemas.messages.entries import Operation
from ...schemas.outcome import WAITING
from ..rules.batch import Batch, is_divisible
from ..rules.errors import Halt
from ..rules.model import Pending, RuleResult
from . import bulk, tables
from .bulk import KEYS, build_input_relation, encode_key_array
from .selection import Selection
from .shards import IN_SHARD, bind_shard

MAX_DUE = 20_000
MAX_LOADED_BYTES = 8 * 1024 * 1024
ORDER_ID_COLUMNS = dict.fromkeys(("tenant", "lane", "order_id"), "text")

_Row = bulk.define_row_type(tables.pending)
# The metadata can be large, and is read only for an operation whose outcome or row is written.
_COLUMNS = ", ".join(name for name in tables.pending.columns.keys() if name != "metadata")  # noqa: SIM118
_SELECT = f"""
    SELECT uuid_send(operation_key) AS key, {_COLUMNS}, length(decision) AS size,
        coalesce(length(metadata), 0) AS metadata_size
    FROM pending_rows
"""
_BY_KEY = f"{_SELECT} WHERE operation_key = {KEYS}"
_QUEUE_COLUMNS = ORDER_ID_COLUMNS | {"parked_limit": "integer"}
_MATCHES_ORDER = "(order_id, lane, tenant) = (input.order_id, input.lane, input.tenant)"
_BY_ORDER = f"""
    SELECT queue.* FROM {build_input_relation(_QUEUE_COLUMNS)}, LATERAL (
        ({_SELECT} WHERE {_MATCHES_ORDER} AND status = 'waiting' OFFSET 0)
        UNION ALL
        ({_SELECT} WHERE {_MATCHES_ORDER} AND status = 'parked' ORDER BY place LIMIT parked_limit)
    ) queue
"""
_METADATA = text(f"""
    SELECT uuid_send(operation_key) AS key, kafka_partition, operation_id, metadata
    FROM pending_rows WHERE operation_key = {KEYS}
""")
_DUE = f"""
    {_SELECT} WHERE kafka_partition = :partition_id AND wait_until < :now
    ORDER BY wait_until, place LIMIT :limit
"""
_BY_OFFSET = f"{_SELECT} WHERE kafka_partition = :partition_id AND kafka_offset = ANY(:offsets)"
_DELETE = text(f"DELETE FROM pending_rows stored WHERE operation_key = {KEYS} AND {IN_SHARD}")


class PendingLimitExceeded(Exception):
    """A batch affects more pending operations than one transaction may load."""


def read_pending_by_key(
    connection: Connection, keys: Sequence[bytes], is_bounded: bool
) -> list[Pending]:
    return _read_complete_result(connection, _BY_KEY, encode_key_array(keys), is_bounded)


def read_pending_by_order(
    connection: Connection, queues: Mapping[tuple[str, ...], bool], is_bounded: bool
) -> list[Pending]:
    """Returns each order's waiting operations and its first parked operation.

    `queues` maps (tenant, lane, order id) to whether all the parked operations are needed.
    """
    rows = [(*ids, None if load_all else 1) for ids, load_all in queues.items()]
    parameters = bulk.encode_column_arrays(_QUEUE_COLUMNS, rows)
    # Splitting the batch cannot make a single order's queue smaller.
    return _read_complete_result(connection, _BY_ORDER, parameters, is_bounded and len(rows) > 1)


def read_pending_by_offset(
    connection: Connection, partition_id: int, offsets: list[int]
) -> list[Pending]:
    rows = connection.execute(text(_BY_OFFSET), {"partition_id": partition_id, "offsets": offsets})
    return [_decode_row(row) for row in rows]


def read_pending_by_selection(connection: Connection, selection: Selection) -> Iterator[Pending]:
    query = text(f"{_SELECT} WHERE {selection.to_sql('pending_rows')}")
    rows = connection.execute(query, selection.parameters, execution_options={"yield_per": 100})
    return map(_decode_row, rows)


def read_due_pending(
    connection: Connection, partition_id: int, now: int, require_all: bool
) -> list[Pending]:
    """Returns the earliest operations due before `now`, up to `MAX_DUE` and `MAX_LOADED_BYTES`.

    If `require_all` is set and a limit is reached, raises `PendingLimitExceeded`.
    """
    parameters = {"partition_id": partition_id, "now": now, "limit": MAX_DUE}
    size_sql = "size + metadata_size"
    query = _build_bounded_query(_DUE, "wait_until, place", size_sql, MAX_LOADED_BYTES)
    rows = connection.execute(query, parameters).all()
    if require_all and rows and (len(rows) < rows[0].row_count or len(rows) == MAX_DUE):
        raise PendingLimitExceeded
    return [_decode_row(row) for row in rows]


def load_pending_metadata(connection: Connection, batches: Sequence[Batch]) -> None:
    """Loads the metadata of the stored pending operations that the rules have changed."""
    changed_rows: dict[bytes, Pending] = {}
    for batch in batches:
        rows = batch.unloaded_metadata
        changed_rows |= {key: rows[key] for key in batch.pending_changes & rows.keys()}
    if not changed_rows:
        return
    size = sum(pending.metadata_size for pending in changed_rows.values())
    if size > MAX_LOADED_BYTES and is_divisible(batches):
        raise PendingLimitExceeded
    for row in connection.execute(_METADATA, encode_key_array(changed_rows)):
        decision = changed_rows[row.key].operation.decision
        try:
            decision.metadata = msgspec.json.decode(row.metadata, type=dict[str, str])
        except msgspec.DecodeError:
            raise _create_corrupt_row_error(row) from None


def store_pending(connection: Connection, batches: Sequence[Batch]) -> None:
    if keys := [key for batch in batches for key in batch.pending_changes]:
        parameters = bind_shard(connection, batches[0].partition_id, encode_key_array(keys))
        connection.execute(_DELETE, parameters)
        rows = [
            _encode_row(batch.pending[key], batch.partition_id)
            for batch in batches
            for key in batch.pending_changes & batch.pending.keys()
        ]
        bulk.copy_rows(connection, tables.pending, rows)


def _read_complete_result(
    connection: Connection, select: str, parameters: Mapping[str, object], is_bounded: bool
) -> list[Pending]:
    max_bytes = MAX_LOADED_BYTES if is_bounded else 2**62
    query = _build_bounded_query(select, "place", "size", max_bytes)
    rows = connection.execute(query, parameters).all()
    if rows and len(rows) < rows[0].row_count:
        raise PendingLimitExceeded
    return [_decode_row(row) for row in rows]


def _build_bounded_query(select: str, order_by: str, size_sql: str, max_bytes: int) -> TextClause:
    """Limits `select` to its first `max_bytes` of rows. `row_count` is the unlimited row count."""
    return text(f"""
        SELECT * FROM (
            SELECT *, count(*) OVER () AS row_count,
                sum({size_sql}) OVER (ORDER BY {order_by}) - ({size_sql}) AS bytes_before
            FROM ({select}) selected
        ) sized WHERE bytes_before < {max_bytes} ORDER BY {order_by}
    """)


def _decode_decision(row: Row[Any]) -> Decision:
    with suppress(Undecodable):
        decision = decode_record(row.decision)
        if (
            isinstance(decision, Decision)
            and all(getattr(decision, name) == getattr(row, name) for name in ORDER_ID_COLUMNS)
            and compute_operation_key(decision) == row.key
            and row.wait_until
            == (decision.get_wait_deadline(row.recorded_at) if row.status == WAITING else None)
        ):
            return decision
    raise _create_corrupt_row_error(row)


def _create_corrupt_row_error(row: Row[Any]) -> Halt:
    cause = f"The row of pending operation {row.operation_id!r} is corrupt."
    return Halt(row.kafka_partition, f"{cause} Run `orderlane rebuild --repair`.")


def _decode_row(row: Row[Any]) -> Pending:
    decision = _decode_decision(row)
    return Pending(
        Operation(row.kafka_offset, row.recorded_at, decision, row.key, row.content),
        RuleResult(row.status, row.reason, row.detail, error_class=row.error_class),
        row.generation,
        row.place,
        row.sequence,
        row.metadata_size,
    )


def _encode_row(pending: Pending, partition_id: int) -> Struct:
    operation, decision, result = pending.operation, pending.operation.decision, pending.result
    return _Row(
        **{name: getattr(result, name) for name in ("status", "reason", "detail", "error_class")},
        **{name: getattr(decision, name) for name in (*ORDER_ID_COLUMNS, "operation_id", "action")},
        operation_key=operation.key,
        content=operation.content,
        kafka_partition=partition_id,
        kafka_offset=operation.offset,
        recorded_at=operation.recorded_at,
        generation=pending.generation,
        place=pending.queue_sequence,
        sequence=pending.sequence,
        wait_until=pending.wait_until if result.status == WAITING else None,
        decision=encode_decision(replace(decision, metadata={})),
        metadata=msgspec.json.encode(decision.metadata) if decision.metadata else None,
    )
