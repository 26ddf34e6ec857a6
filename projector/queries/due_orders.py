"""The PostgreSQL implementation of `PolicyView`.

Each query starts from an index range that contains only matching rows.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import msgspec
from sqlalchemy import Connection, text

from ...schemas.lifecycle.catalog import Catalog
from ...schemas.lifecycle.polling import DISPATCH_QUEUE
from ..rules.effects.capacity import COURIER_COUNTERS
from ..rules.model import SEQUENCE_BITS
from ..storage.bulk import build_input_relation, encode_column_arrays
from ..storage.clock import read_server_time
from ..storage.partitions import read_current_catalogs
from ..storage.shards import execute_on_shards, iterate_shards
from .policy_view import (
    ORDER_COLUMNS,
    QUEUE_TIME_COLUMN,
    TRACEPARENT_KEY,
    CourierOrder,
    DueOrder,
    FreeCourier,
    LaneName,
    OrderRow,
    OrderTimer,
    QueuedOrder,
    Scope,
    build_courier_order,
    get_timers,
)

# OFFSET 0 stops the planner from reversing the join order, which would scan every order.
_POLLED_ORDER = """LATERAL (
    SELECT * FROM order_rows
    WHERE (order_key, kafka_partition) = (polled.order_key, polled.kafka_partition) OFFSET 0
) o"""
_IN_SCOPE = """
    JOIN (
        SELECT CAST(key AS bigint), CAST(value AS bigint) FROM json_each_text(CAST(:until AS json))
    ) AS applied (partition_id, until) ON partition_id = o.kafka_partition
    WHERE o.tenant = coalesce(:tenant, o.tenant)
        AND NOT EXISTS (
            SELECT FROM pending_rows p WHERE p.status = 'parked'
                AND (p.order_id, p.lane, p.tenant) = (o.order_id, o.lane, o.tenant)
        )
"""
_TIMER_COLUMNS = {
    "lifecycle": "text",
    "state": "text",
    "queue": "text",
    "delay": "bigint",
    "timer_index": "integer",
}
_OVERDUE_SAMPLE_SIZE = 100
_WAITING_ORDERS = text(f"""
    SELECT o.tenant, o.lane, CAST(json_agg(
        json_build_array(o.order_key, o.queue_time, o.attempt, o.delivery IS NOT NULL)
    ) AS text)
    FROM (
        SELECT o.*, polled.queue_time FROM open_order_rows polled, {_POLLED_ORDER}
        WHERE polled.queue = '{DISPATCH_QUEUE}' AND polled.queue_time <= :latest OFFSET 0
    ) o {_IN_SCOPE} AND o.queue_time <= applied.until + :lead
    GROUP BY o.tenant, o.lane
""")
_ORDERS = text(f"""
    SELECT CAST(json_build_array({", ".join(ORDER_COLUMNS)}, (
        SELECT coalesce(json_agg(json_build_array(
            f.operation_id, f.action, f.status, f.from_state, f.state, f.courier_id, f.at,
            f.recorded_at, f.metadata ->> '{TRACEPARENT_KEY}'
        ) ORDER BY f.sequence), '[]')
        FROM fact_rows f WHERE f.order_key = o.order_key
    )) AS text)
    FROM order_rows o WHERE o.order_key = ANY(CAST(translate(:keys, '[]', '{{}}') AS bigint[]))
""")
_LANE_COLUMNS = {"tenant": "text", "lane": "text", "max_count": "integer"}
# `age(xmin)` counts the transactions since the courier's row was last updated, which happens when
# the courier is assigned or finishes an order.
_FREE_COURIERS = text(f"""
    SELECT input.tenant, input.lane, free.resource_id, free.capacity, free.in_use
    FROM {build_input_relation(_LANE_COLUMNS)} CROSS JOIN LATERAL (
        SELECT resource_id, capacity, reserved + committed + occupied AS in_use, age(xmin) AS idle
        FROM resource_rows r
        WHERE kind = 'courier' AND (r.lane, r.tenant) = (input.lane, input.tenant)
            AND reserved + committed + occupied < capacity
        ORDER BY in_use, idle DESC, resource_id LIMIT input.max_count
    ) free
    ORDER BY free.in_use, free.idle DESC, free.resource_id
""")
_COURIER_COLUMNS = {"tenant": "text", "lane": "text", "courier_id": "text", "in_use": "integer"}
# The scan starts at the courier's newest order and stops after `in_use` matches, so it reads no
# allocation older than the courier's oldest current order.
_COURIER_ORDERS = text(f"""
    SELECT input.tenant, input.lane, input.courier_id,
        held.order_id, held.merchant_id, held.delivery, held.attributes, held.ready_at
    FROM {build_input_relation(_COURIER_COLUMNS)} CROSS JOIN LATERAL (
        SELECT o.* FROM allocation_rows polled, {_POLLED_ORDER}
        WHERE (polled.courier_id, polled.lane) = (input.courier_id, input.lane)
            AND (o.tenant, o.attempt) = (input.tenant, polled.attempt)
            AND o.delivery = ANY(:stages)
        ORDER BY polled.order_key DESC LIMIT input.in_use
    ) held
    ORDER BY held.order_key
""")
_decode_queued_orders = msgspec.json.Decoder(list[QueuedOrder]).decode
_decode_order = msgspec.json.Decoder(OrderRow).decode

type _CourierName = tuple[str, str, str]
"""Tenant, lane and courier id."""


class SqlPolicyView:
    """Reads through `connection`, whose transaction must be `by_key` and REPEATABLE READ."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def read_due_orders(
        self, scope: Scope, timers: Sequence[OrderTimer], limit: int | None = None
    ) -> list[DueOrder]:
        """Returns the due timers, earliest first, with up to `limit` per timer and shard."""
        due_rows: list[Any] = []
        for column in {timer.column for timer in timers}:
            prefix = "queue" if column == QUEUE_TIME_COLUMN else "state"
            query = text(f"""
                SELECT due.*, input.timer_index
                FROM {build_input_relation(_TIMER_COLUMNS)} CROSS JOIN LATERAL (
                    SELECT o.due_time, o.order_key FROM (
                        SELECT o.*, polled.{column} + input.delay AS due_time
                        FROM open_order_rows polled, {_POLLED_ORDER}
                        WHERE polled.{prefix} = input.{prefix}
                            AND polled.{column} <= :latest - input.delay
                            AND (o.lifecycle, o.state) = (input.lifecycle, input.state)
                        ORDER BY polled.{column} OFFSET 0
                    ) o {_IN_SCOPE} AND o.due_time <= applied.until
                    LIMIT :limit OFFSET 0
                ) due
            """)
            rows = [
                (timer.lifecycle, timer.state, timer.stage, timer.delay, index)
                for index, timer in enumerate(timers)
                if timer.column == column
            ]
            bounds = {"latest": scope.now, "limit": limit}
            parameters = _build_scope_parameters(scope) | encode_column_arrays(_TIMER_COLUMNS, rows)
            due_rows += execute_on_shards(
                self._connection, query, parameters | bounds, scope.applied_until
            )
        return [(time, key, timers[index]) for time, key, index in sorted(map(tuple, due_rows))]

    def read_waiting_orders(self, scope: Scope, lead: int) -> dict[LaneName, list[QueuedOrder]]:
        parameters = _build_scope_parameters(scope) | {"latest": scope.now + lead, "lead": lead}
        rows = execute_on_shards(self._connection, _WAITING_ORDERS, parameters, scope.applied_until)
        return {(tenant, lane): _decode_queued_orders(orders) for tenant, lane, orders in rows}

    def read_orders(self, keys: Collection[int]) -> list[OrderRow]:
        if not keys:
            return []
        parameters = {"keys": msgspec.json.encode(list(keys)).decode()}
        partition_ids = (key >> SEQUENCE_BITS for key in keys)
        rows = execute_on_shards(self._connection, _ORDERS, parameters, partition_ids)
        return [_decode_order(row[0]) for row in rows]

    def read_free_couriers(
        self, limits: Mapping[LaneName, int], *, include_orders: bool
    ) -> dict[LaneName, list[FreeCourier]]:
        if not limits:
            return {}
        lanes = [(*name, limit) for name, limit in limits.items()]
        parameters = encode_column_arrays(_LANE_COLUMNS, lanes)
        rows = execute_on_shards(self._connection, _FREE_COURIERS, parameters)
        busy_couriers = [(*row[:3], row.in_use) for row in rows if include_orders and row.in_use]
        orders = self._read_courier_orders(busy_couriers)
        couriers: dict[LaneName, list[FreeCourier]] = {}
        for tenant, lane, courier_id, capacity, in_use in rows:
            current_orders = tuple(orders.get((tenant, lane, courier_id), ()))
            courier = FreeCourier(courier_id, capacity, in_use, current_orders)
            couriers.setdefault((tenant, lane), []).append(courier)
        return couriers

    def _read_courier_orders(
        self, couriers: Sequence[Sequence[object]]
    ) -> dict[_CourierName, list[CourierOrder]]:
        orders: dict[_CourierName, list[CourierOrder]] = defaultdict(list)
        if couriers:
            arrays = encode_column_arrays(_COURIER_COLUMNS, couriers)
            parameters = {**arrays, "stages": list(COURIER_COUNTERS)}
            rows = execute_on_shards(self._connection, _COURIER_ORDERS, parameters)
            for tenant, lane, courier_id, *fields in rows:
                orders[tenant, lane, courier_id].append(build_courier_order(*fields))
        return orders


def read_overdue_timers(connection: Connection, partition_ids: Collection[int]) -> dict[int, float]:
    """Returns the delay in seconds of each partition's most overdue timer, or 0 if none is due.

    Only `_OVERDUE_SAMPLE_SIZE` orders are read per timer, so a large backlog in one partition can
    make another partition's delay too low.
    """
    now, delays = read_server_time(connection), dict.fromkeys(partition_ids, 0.0)
    view = SqlPolicyView(connection)
    for catalog, scope in iterate_scopes(connection, delays, now):
        timers = [*chain.from_iterable(map(get_timers, catalog.lifecycles.values()))]
        for due_time, key, _ in view.read_due_orders(scope, timers, _OVERDUE_SAMPLE_SIZE):
            partition_id = key >> SEQUENCE_BITS
            delays[partition_id] = max(delays[partition_id], (now - due_time) / 1e6)
    return delays


def iterate_scopes(
    connection: Connection, partition_ids: Collection[int], now: int
) -> Iterator[tuple[Catalog, Scope]]:
    """Enters each shard, and yields each catalog with a scope that is applied until `now`."""
    for _ in iterate_shards(connection, partition_ids):
        times_by_catalog: dict[Catalog, dict[int, int]] = defaultdict(dict)
        for partition_id, catalog in read_current_catalogs(connection).items():
            if partition_id in partition_ids:
                times_by_catalog[catalog][partition_id] = now
        for catalog, times in times_by_catalog.items():
            yield catalog, Scope(times, None)


def _build_scope_parameters(scope: Scope) -> dict[str, object]:
    return {"until": msgspec.json.encode(scope.applied_until).decode(), "tenant": scope.tenant}
