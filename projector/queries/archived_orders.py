"""Finds and counts archived orders, of which only a marker and a summary of each lane remain."""

from sqlalchemy import Connection, text

from ..storage.archive import build_marker_condition
from ..storage.selection import Selection
from ..storage.shards import execute_on_shards


def find_archived_lanes(connection: Connection, selection: Selection) -> list[tuple[str, str]]:
    """Returns each selected (tenant, lane) in which `selection.order_id` is archived."""
    # A marker is a digest of the tenant, lane and order id, so each lane needs its own lookup.
    query = text(f"""
        SELECT tenant, lane FROM archived_lane_rows t
        WHERE {selection.get_lane_selection().to_sql("t")}
            AND {build_marker_condition("t", order_id=":order_id")}
    """)
    rows = execute_on_shards(connection, query, selection.parameters)
    return sorted((tenant, lane) for tenant, lane in rows)


def count_archived_orders(connection: Connection, selection: Selection) -> int:
    """Counts the archived orders of a tenant or a lane. No other property of theirs is stored."""
    query = text(f"SELECT sum(order_count) FROM archived_lane_rows t WHERE {selection.to_sql('t')}")
    return int(connection.scalar(query, selection.parameters) or 0)
