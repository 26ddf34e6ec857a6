"""Finds a selection's unfinished orders, and builds the cleanup plan for these orders."""

from collections import Counter
from collections.abc import Collection, Mapping

from msgspec import Struct
from sqlalchemy import Connection, text

from ...schemas.lifecycle.catalog import Catalog
from ...schemas.lifecycle.effects import ResourceState
from ...schemas.lifecycle.model import Lifecycle
from ...schemas.messages.decision import ADJUST, CASH
from ...schemas.outcome import PARKED, WAITING
from ...schemas.times import to_micros
from ..rules.event_time import MAX_LEAD
from ..storage.selection import Selection
from ..storage.shards import execute_on_shards
from .cash_orders import may_have_collected_cash
from .reports import PendingOperation, read_pending_operations

OPERATION_PREFIX = "cleanup:"

type Catalogs = Mapping[int, Catalog]
"""Maps each partition id to its lifecycle catalog."""
type LaneOrderId = tuple[str, str]
"""Lane and order id."""
type OrdersByKey = dict[LaneOrderId, UnfinishedOrder]


class UnfinishedOrder(Struct):
    """An order that is active or has pending operations, even if the order is not created yet."""

    lane: str
    order_id: str
    creation_position: tuple[int, int, int]
    """The partition, generation and offset of the creating or first pending operation."""
    latest_event_time: int
    """The order's latest event time, including a future activation."""
    last_activity_time: int
    """The start of the idle time: the last activity, or a later `activate_at` or `ready_at`."""
    last_position: tuple[int, int]
    """The generation and offset of the last applied or pending operation.

    `last_position` and `last_activity_time` exclude cleanup's operations, so a rerun reads the
    same values.
    """
    applied_count: int = 0
    """The count of applied operations, excluding cleanup's operations."""
    cash_actions: list[str] | None = None
    """The actions that were applied to a cash order. None for any other order."""
    lifecycle: str | None = None
    state: str | None = None
    version: int = 0
    payment_status: str | None = None
    currency: str = ""
    open_hold: int = 0
    active: bool = False
    merchant_slot: str | None = None
    delivery: str | None = None
    pending: list[PendingOperation] = []

    def get_pending_ids(self, status: str) -> list[str]:
        return [operation.operation_id for operation in self.pending if operation.status == status]


class SkippedOrder(Struct, frozen=True, order=True):
    lane: str
    order_id: str
    state: str | None


class CleanupPlan(Struct, frozen=True):
    orders: dict[str, int]
    """The order count for each state."""
    released: dict[str, int]
    """The total of the holds released before delivery, by currency."""
    reversed: dict[str, int]
    """The total of the holds reversed after delivery, by currency."""
    waiting: int
    parked: int
    cash_orders: list[SkippedOrder]
    """The orders that stay open because their cash may have been collected.

    The other fields exclude these orders and their pending operations.
    """


def read_unfinished_orders(connection: Connection, selection: Selection) -> OrdersByKey:
    open_orders = "open_order_rows"
    if selection.order_id is not None:
        open_orders = f"order_rows o WHERE active AND {selection.to_sql('o')}"
    # `entered_at` includes the time of a resume, but is ignored if cleanup made the last state
    # change. OFFSET 0 fixes the join order, so that the planner cannot scan every order.
    query = text(f"""
        SELECT o.lane, o.order_id, history.*, o.lifecycle, o.state, o.version, o.payment_status,
            o.currency, o.open_hold, o.active, o.merchant_slot, o.delivery
        FROM (
            SELECT order_key FROM {open_orders}
            UNION
            SELECT order_key FROM pending_rows p, LATERAL (
                SELECT order_key FROM order_rows
                WHERE (order_id, lane, tenant) = (p.order_id, p.lane, p.tenant) OFFSET 0
            ) o WHERE {selection.to_sql("p")}
        ) unfinished CROSS JOIN LATERAL (
            SELECT * FROM order_rows o
            WHERE order_key = unfinished.order_key AND {selection.to_sql("o")} OFFSET 0
        ) o CROSS JOIN LATERAL (
            SELECT coalesce(
                    min(ARRAY[kafka_partition, generation, kafka_offset])
                        FILTER (WHERE event_version = 1),
                    '{{0,0,0}}'
                ),
                coalesce(
                    greatest(max(least(at, recorded_at + {MAX_LEAD})), o.activate_at), o.updated_at
                ),
                coalesce(greatest(
                    max(recorded_at) FILTER (WHERE is_external),
                    CASE WHEN coalesce(max(event_version) FILTER (WHERE NOT is_external), 0)
                        < max(event_version) FILTER (WHERE f.state IS DISTINCT FROM from_state)
                    THEN o.entered_at END,
                    o.activate_at,
                    CASE WHEN o.payment_status = 'authorized'
                        AND o.delivery IN ('picked_up', 'in_delivery', 'delivered') IS NOT TRUE
                    THEN o.ready_at END
                ), o.entered_at),
                coalesce(
                    max(ARRAY[generation, kafka_offset]) FILTER (WHERE is_external), '{{0,0}}'
                ),
                count(*) FILTER (WHERE is_external),
                CASE WHEN o.payment_method = '{CASH}' THEN coalesce(array_agg(action), '{{}}') END
            FROM fact_rows f, CAST(NOT starts_with(operation_id, :prefix) AS boolean) AS is_external
            WHERE f.order_key = o.order_key AND status = 'applied'
        ) history
    """)
    rows = execute_on_shards(
        connection, query, {**selection.parameters, "prefix": OPERATION_PREFIX}
    )
    orders = {
        (lane, order_id): UnfinishedOrder(
            lane, order_id, tuple(origin), at, last_activity, tuple(last_position), *columns
        )
        for lane, order_id, origin, at, last_activity, last_position, *columns in rows
    }
    for row in read_pending_operations(connection, selection):
        if row.order_id is not None:
            key, recorded_at = (row.lane, row.order_id), to_micros(row.recorded_at)
            position = row.generation, row.kafka_offset
            first_position = row.kafka_partition, *position
            placeholder = UnfinishedOrder(*key, first_position, recorded_at, recorded_at, position)
            order = orders.setdefault(key, placeholder)
            order.pending.append(row)
            if not row.operation_id.startswith(OPERATION_PREFIX):
                order.last_activity_time = max(order.last_activity_time, recorded_at)
                order.last_position = max(order.last_position, position)
    return orders


def _get_lifecycle(order: UnfinishedOrder, catalogs: Catalogs) -> Lifecycle | None:
    catalog = catalogs.get(order.creation_position[0])
    if catalog and order.lifecycle in catalog.lifecycles:
        return catalog.get_order_lifecycle(order)
    return None


def get_cleanup_edge(order: UnfinishedOrder, catalogs: Catalogs) -> str | None:
    """Returns the cleanup edge of the order's state, or None if the state has no such edge."""
    lifecycle = _get_lifecycle(order, catalogs)
    state = lifecycle.states.get(order.state or "") if lifecycle else None
    return state.cleanup if state else None


def must_skip_cash_order(order: UnfinishedOrder, catalogs: Catalogs) -> bool:
    """Returns whether cleanup must leave `order` open, because its cash may have been collected."""
    if order.cash_actions is None or not order.active:
        return False
    lifecycle = _get_lifecycle(order, catalogs)
    if lifecycle is None or order.state is None or order.state not in lifecycle.states:
        return False
    resources = ResourceState(order.merchant_slot, order.delivery, order.payment_status)
    actions = [*order.cash_actions, *(operation.action for operation in order.pending)]
    return may_have_collected_cash(lifecycle, order.state, resources, actions)


def must_resume(order: UnfinishedOrder, catalogs: Catalogs) -> bool:
    """Returns whether cleanup must resume the order's parked operations.

    From pickup onwards no edge can overtake a parked operation, so the operation must be resumed.
    """
    if order.lifecycle is None or not order.get_pending_ids(PARKED):
        return False
    lifecycle, edge = _get_lifecycle(order, catalogs), get_cleanup_edge(order, catalogs)
    if lifecycle and edge:
        return not lifecycle.edges[edge].overtakes
    # ADJUST is the only action that is legal on a finished order with a released hold.
    has_adjustment = any(operation.action == ADJUST for operation in order.pending)
    return order.payment_status != "released" or has_adjustment


def build_cleanup_plan(orders: Collection[UnfinishedOrder], catalogs: Catalogs) -> CleanupPlan:
    states: Counter[str] = Counter()
    holds_by_effect = {"release_hold": Counter[str](), "reverse_hold": Counter[str]()}
    cash_orders, pending_counts = [], Counter[str]()
    for order in orders:
        if must_skip_cash_order(order, catalogs):
            cash_orders.append(SkippedOrder(order.lane, order.order_id, order.state))
            continue
        pending_counts.update(operation.status for operation in order.pending)
        lifecycle = _get_lifecycle(order, catalogs)
        if lifecycle and order.state and get_cleanup_edge(order, catalogs):
            states[order.state] += 1
            for effect in holds_by_effect.keys() & lifecycle.get_cleanup_effects(order.state):
                if order.open_hold:
                    holds_by_effect[effect][order.currency] += order.open_hold
    return CleanupPlan(
        dict(states),
        dict(holds_by_effect["release_hold"]),
        dict(holds_by_effect["reverse_hold"]),
        pending_counts[WAITING],
        pending_counts[PARKED],
        sorted(cash_orders),
    )
