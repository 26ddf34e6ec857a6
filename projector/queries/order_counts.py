"""Counts orders, for the console, the metrics and lifecycle replacement."""

from collections import Counter
from collections.abc import Iterable, Iterator

from msgspec import Struct
from sqlalchemy import Connection, text

from ...schemas.lifecycle.effects import ResourceState
from ..storage.database import limit_query_resources
from ..storage.shards import iterate_shards

type StateCount = tuple[str, ResourceState, int, str]
"""State, resource state, order count and an example order id."""

# OFFSET 0 stops the planner from reversing the join order, which would scan every order.
_OPEN_ORDERS = """open_order_rows open_order, LATERAL (
    SELECT * FROM order_rows
    WHERE (order_key, kafka_partition) = (open_order.order_key, open_order.kafka_partition) OFFSET 0
) o"""


class OrderCounts(Struct, frozen=True):
    orders: Counter[tuple[str, str]]
    """The order count for each (lifecycle, state)."""
    lanes: frozenset[tuple[str, str]]
    """The (tenant, lane) pairs that have a counted order."""


def read_order_counts(connection: Connection, *, active: bool) -> OrderCounts:
    """Counts the active orders or, if not `active`, the finished orders with a full table scan."""
    limit_query_resources(connection)
    query = text(f"""
        SELECT lifecycle, o.state, tenant, lane, count(*)
        FROM {_OPEN_ORDERS if active else "order_rows o WHERE NOT active"} GROUP BY 1, 2, 3, 4
    """)
    orders: Counter[tuple[str, str]] = Counter()
    lanes = set()
    for lifecycle, state, tenant, lane, count in connection.execute(query):
        orders[lifecycle, state] += count
        lanes.add((tenant, lane))
    return OrderCounts(orders, frozenset(lanes))


def count_overdue_orders(
    connection: Connection, limit: int | None = None, partition_ids: Iterable[int] | None = None
) -> Counter[int]:
    """Returns the overdue order count of each partition. The query stops at `limit` orders.

    With `partition_ids`, only the shards of those partitions are read.
    """
    query = text("""
        SELECT kafka_partition, count(*)
        FROM (SELECT kafka_partition FROM overdue_orders LIMIT :limit) overdue GROUP BY 1
    """)
    counts: Counter[int] = Counter()
    for _ in iterate_shards(connection, partition_ids):
        remaining_count = None if limit is None else limit - counts.total()
        counts.update(dict(connection.execute(query, {"limit": remaining_count}).all()))
    return counts


def count_overdue_orders_by_state(connection: Connection) -> Counter[tuple[str, str]]:
    """Returns the overdue order count for each (lifecycle, state)."""
    query = text("SELECT lifecycle, state, count(*) FROM overdue_orders GROUP BY 1, 2")
    return Counter({(row[0], row[1]): row[2] for row in connection.execute(query)})


def count_active_orders_by_state(connection: Connection, lifecycle: str) -> Iterator[StateCount]:
    """Yields the active order count of `lifecycle` for each state and resource state."""
    query = text(f"""
        SELECT o.state, merchant_slot, delivery, payment_status, count(*), min(order_id)
        FROM {_OPEN_ORDERS} WHERE lifecycle = :lifecycle
        GROUP BY 1, 2, 3, 4 ORDER BY 1, 2, 3, 4
    """)
    rows = connection.execute(query, {"lifecycle": lifecycle})
    for state, *resource_state, count, example_id in rows:
        yield state, ResourceState(*resource_state), count, example_id
