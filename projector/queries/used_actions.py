"""Finds out whether a namespace has used an action."""

from sqlalchemy import Connection, text

from ..storage.shards import execute_on_shards

_FIND_USED_ACTION = text("""
    SELECT action FROM fact_rows WHERE action = ANY(:actions) AND status = 'applied'
    UNION ALL SELECT action FROM pending_operations WHERE action = ANY(:actions)
    UNION ALL SELECT action FROM archived_lane_rows, unnest(actions) AS action
        WHERE action = ANY(:actions)
    LIMIT 1
""")


def find_stored_action(connection: Connection, actions: list[str]) -> str | None:
    """Returns one of `actions` that an applied, archived or pending operation has, or None."""
    rows = execute_on_shards(connection, _FIND_USED_ACTION, {"actions": actions})
    return rows[0].action if rows else None
