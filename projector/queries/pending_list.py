"""Counts the pending operations, and reads them one page at a time."""

from collections.abc import Sequence
from operator import itemgetter

from sqlalchemy import Connection, text

from .reports import Row
from .shard_rows import fetch_shard_rows

_SORT_KEY = (
    "CAST(status = 'waiting' AS integer), recorded_at, kafka_partition, generation, kafka_offset"
)


def count_pending_operations(connection: Connection) -> dict[str, int]:
    """Returns the number of operations in each status that has any."""
    query = text("SELECT status, count(*) FROM pending_rows GROUP BY status")
    return dict(connection.execute(query).all())


def read_pending_page(connection: Connection, after: Sequence[int] | None, limit: int) -> list[Row]:
    """Returns the operations whose `sort_key` follows `after`: parked first, then oldest first.

    `currency` is None if the operation's order does not exist.
    """
    names = "is_waiting", "time", "partition_id", "generation", "offset"
    query = f"""
        SELECT tenant, lane, operation_id, order_id, action, status, reason, error_class, detail,
            instant(recorded_at) AS recorded_at, instant(wait_until) AS wait_until,
            ARRAY[{_SORT_KEY}] AS sort_key, (
                SELECT currency FROM order_rows o
                WHERE (o.order_id, o.lane, o.tenant, o.kafka_partition)
                    = (page.order_id, page.lane, page.tenant, page.kafka_partition)
            ) AS currency
        FROM (
            SELECT * FROM pending_rows WHERE ({_SORT_KEY}) > (:{", :".join(names)})
            ORDER BY {_SORT_KEY} LIMIT :limit
        ) page
    """
    parameters = dict(zip(names, after or (-1, 0, 0, 0, 0), strict=True))
    rows = fetch_shard_rows(connection, query, {**parameters, "limit": limit})
    return sorted(rows, key=itemgetter("sort_key"))[:limit]
