"""The implementation of `PolicyView` on the test engine's store."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from operator import attrgetter, itemgetter
from typing import Any

from ...projector.queries.policy_view import (
    ORDER_COLUMNS,
    QUEUE_TIME_COLUMN,
    TRACEPARENT_KEY,
    CourierOrder,
    DueOrder,
    FactRow,
    FreeCourier,
    LaneName,
    OrderRow,
    OrderTimer,
    QueuedOrder,
    Scope,
    build_courier_order,
)
from ...projector.rules.effects.capacity import COURIER_COUNTERS
from ...projector.rules.model import Fact, Order
from ...schemas.lifecycle.polling import DISPATCH_QUEUE
from .store import IndexName, Store

_get_order_columns = attrgetter(*ORDER_COLUMNS)


class MemoryView:
    """Reads the current state of `store`, which has one partition and parks no operation."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._allocations = defaultdict[tuple[LaneName, str | None], set[int]](set)
        """Each courier's order keys. A read removes the orders that the courier no longer has."""
        self._indexed_fact_count = 0

    def read_due_orders(self, scope: Scope, timers: Sequence[OrderTimer]) -> list[DueOrder]:
        due_orders = [
            (time + timer.delay, order.order_key, timer)
            for timer in timers
            if self._store.indexes.get(name := get_index_name(timer))
            for time, order in self._scan_index(name, scope, timer.delay)
            if order.state == timer.state
        ]
        return sorted(due_orders, key=itemgetter(0, 1))

    def read_waiting_orders(self, scope: Scope, lead: int) -> dict[LaneName, list[QueuedOrder]]:
        queues: dict[LaneName, list[QueuedOrder]] = {}
        for lifecycle in self._store.catalog.lifecycles:
            name = lifecycle, DISPATCH_QUEUE, QUEUE_TIME_COLUMN
            for time, order in self._scan_index(name, scope, -lead):
                entry = QueuedOrder(order.order_key, time, order.attempt, bool(order.delivery))
                queues.setdefault((order.tenant, order.lane), []).append(entry)
        return queues

    def read_orders(self, keys: Collection[int]) -> list[OrderRow]:
        rows = []
        for key in keys:
            facts = list(map(_build_fact_row, self._store.facts_by_order[key]))
            values: tuple[Any, ...] = (*_get_order_columns(self._store.orders_by_key[key]), facts)
            rows.append(OrderRow(*values))
        return rows

    def read_free_couriers(
        self, limits: Mapping[LaneName, int], *, include_orders: bool
    ) -> dict[LaneName, list[FreeCourier]]:
        if include_orders:
            self._index_allocations()
        couriers: dict[LaneName, list[FreeCourier]] = {}
        for lane, limit in limits.items():
            rows = sorted(
                (courier.in_use, courier.xmin, courier.resource_id, courier.capacity)
                for courier in self._store.partition.lanes[lane].couriers.values()
                if courier.capacity and courier.in_use < courier.capacity
            )
            for in_use, _, courier_id, capacity in rows[:limit]:
                has_orders = include_orders and in_use
                orders = self._read_courier_orders(lane, courier_id) if has_orders else ()
                courier = FreeCourier(courier_id, capacity, in_use, orders)
                couriers.setdefault(lane, []).append(courier)
        return couriers

    def _index_allocations(self) -> None:
        for fact in self._store.facts[self._indexed_fact_count :]:
            if fact.attempt and (order := fact.order):
                self._allocations[(order.tenant, order.lane), fact.courier_id].add(order.order_key)
        self._indexed_fact_count = len(self._store.facts)

    def _read_courier_orders(self, lane: LaneName, courier_id: str) -> tuple[CourierOrder, ...]:
        keys, current_orders = self._allocations[lane, courier_id], []
        for key in sorted(keys):
            order = self._store.orders_by_key[key]
            if (
                order.courier_id == courier_id
                and (stage := order.delivery or "") in COURIER_COUNTERS
            ):
                fields = order.order_id, order.merchant_id, stage, order.attributes, order.ready_at
                current_orders.append(build_courier_order(*fields))
            else:
                keys.remove(key)
        return tuple(current_orders)

    def _scan_index(self, name: IndexName, scope: Scope, delay: int) -> Iterator[tuple[int, Order]]:
        """Yields the index's orders that are in `scope`, and are due `delay` after their time."""
        latest_time = scope.now - delay
        for time, key in self._store.indexes.get(name, ()):
            if time > latest_time:
                return
            order = self._store.orders_by_key[key]
            if scope.tenant in (None, order.tenant):
                yield time, order


def get_index_name(timer: OrderTimer) -> IndexName:
    return timer.lifecycle, timer.stage or timer.state, timer.column


def _build_fact_row(fact: Fact) -> FactRow:
    return FactRow(
        operation_id=fact.operation_id or "",
        action=fact.action or "",
        status=fact.status,
        from_state=fact.from_state,
        state=fact.state,
        courier_id=fact.courier_id,
        at=fact.at,
        recorded_at=fact.recorded_at,
        traceparent=fact.decision.metadata.get(TRACEPARENT_KEY) if fact.decision else None,
    )
