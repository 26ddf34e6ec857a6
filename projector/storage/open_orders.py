"""Maintains `open_order_rows`, through which the policies and reports find the active orders."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec import Struct, json
from sqlalchemy import Connection, text

from ...schemas.lifecycle.catalog import Catalog
from ...schemas.times import EARLIEST
from ..rules.batch import Batch
from ..rules.polled_state import get_polled_state
from . import tables
from .bulk import (
    WritePipeline,
    build_input_relation,
    build_key_condition,
    encode_column_arrays,
    insert_rows,
)
from .shards import IN_SHARD, bind_shard

_KEY_COLUMNS = {"order_key": "bigint"}
_POLLED_COLUMNS = {"state": "text", "entered_at": "bigint", "queue": "text", "queue_time": "bigint"}
_ASSIGNMENTS = ", ".join(f"{name} = input.{name}" for name in _POLLED_COLUMNS)
_NOT_POLLED = (None,) * len(_POLLED_COLUMNS)
_MATCHES_KEY = f"{build_key_condition(_KEY_COLUMNS)} AND {IN_SHARD}"
_UPDATE = text(f"""
    UPDATE open_order_rows stored SET {_ASSIGNMENTS}
    FROM {build_input_relation(_KEY_COLUMNS | _POLLED_COLUMNS)} WHERE {_MATCHES_KEY}
""")
_DELETE = text(f"""
    DELETE FROM open_order_rows stored USING {build_input_relation(_KEY_COLUMNS)}
    WHERE {_MATCHES_KEY}
""")
# In an UPDATE, Citus replaces the conditions of `CASE value WHEN` with constants.
EXPECTED_OPEN_ORDERS = f"""
    SELECT o.order_key, o.kafka_partition, o.deadline, o.activate_at,
        CASE WHEN is_state_polled THEN o.state END AS state,
        CASE WHEN is_state_polled THEN o.entered_at END AS entered_at,
        queue,
        CASE WHEN queue IS NOT NULL THEN coalesce(CASE
            WHEN time_column = 'ready_at' THEN o.ready_at
            WHEN time_column = 'stage_entered_at' THEN coalesce(o.stage_entered_at, o.entered_at)
        END, {EARLIEST}) END AS queue_time
    FROM {{orders}} o LEFT JOIN json_to_recordset(CAST(:polling_table AS json)) AS polling (
        partition_ids smallint[], lifecycle text, state text, delivery text, has_deadline boolean,
        is_state_polled boolean, queue text, time_column text
    ) ON (polling.lifecycle, polling.state, polling.delivery, polling.has_deadline)
            = (o.lifecycle, o.state, coalesce(o.delivery, ''), o.deadline IS NOT NULL)
        AND o.kafka_partition = ANY(polling.partition_ids) AND NOT o.historical
"""
"""Computes `get_polled_state` for the relation `orders`. Bind it with `encode_polling_tables`."""
_OPEN_ORDERS = """(
    SELECT order_rows.* FROM open_order_rows JOIN order_rows USING (order_key, kafka_partition)
    WHERE kafka_partition = :partition_id
)"""
_REFRESH = text(f"""
    UPDATE open_order_rows stored SET {_ASSIGNMENTS}
    FROM ({EXPECTED_OPEN_ORDERS.format(orders=_OPEN_ORDERS)}) input
    WHERE stored.order_key = input.order_key AND stored.kafka_partition = :partition_id
        AND (stored.state, stored.queue, stored.queue_time)
            IS DISTINCT FROM (input.state, input.queue, input.queue_time)
""")


class _Row(Struct, gc=False):
    order_key: int
    kafka_partition: int
    deadline: int | None
    activate_at: int | None
    state: str | None = None
    entered_at: int | None = None
    queue: str | None = None
    queue_time: int | None = None


def store_open_orders(pipeline: WritePipeline, batches: Sequence[Batch]) -> None:
    new_rows, changes, finished_keys = [], [], []
    for batch in batches:
        for order in batch.orders:
            key, is_new = order.order_key, order.xmin is None
            if not order.active:
                if not is_new:
                    finished_keys.append((key,))
                continue
            polled_state = get_polled_state(order, batch.catalog)
            if is_new:
                times = order.deadline, order.activate_at
                new_rows.append(_Row(key, order.kafka_partition, *times, *polled_state or ()))
            elif polled_state != order.polled_state:
                changes.append((key, *(polled_state or _NOT_POLLED)))
            order.polled_state = polled_state
    connection, partition_id = pipeline.connection, batches[0].partition_id
    if finished_keys:
        arrays = encode_column_arrays(_KEY_COLUMNS, sorted(finished_keys))
        pipeline.execute(_DELETE, bind_shard(connection, partition_id, arrays))
    if changes:
        arrays = encode_column_arrays(_KEY_COLUMNS | _POLLED_COLUMNS, sorted(changes))
        pipeline.execute(_UPDATE, bind_shard(connection, partition_id, arrays))
    insert_rows(pipeline, tables.open_orders, sorted(new_rows, key=lambda row: row.order_key))


def refresh_polled_states(connection: Connection, partition_id: int, catalog: Catalog) -> None:
    """Updates a partition's rows after its lifecycles changed."""
    polling_table = encode_polling_tables({partition_id: catalog})
    connection.execute(_REFRESH, {"polling_table": polling_table, "partition_id": partition_id})


def encode_polling_tables(catalogs_by_partition: Mapping[int, Catalog]) -> str:
    partition_ids = defaultdict[Catalog, list[int]](list)
    for partition_id, catalog in catalogs_by_partition.items():
        partition_ids[catalog].append(partition_id)
    rows = [
        {
            "partition_ids": partition_ids[catalog],
            "lifecycle": lifecycle,
            "state": state,
            "delivery": stage or "",
            "has_deadline": has_deadline,
            **polling._asdict(),
        }
        for catalog in partition_ids
        for (lifecycle, state, stage, has_deadline), polling in catalog.polling_table.items()
    ]
    return json.encode(rows).decode()
