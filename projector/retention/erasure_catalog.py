"""Removes the copies that are outside the namespace's tables: statistics and a rebuild's schema."""

from sqlalchemy import Connection, text

from ..storage.distribution import drop_namespace_schemas, execute_on_table_storage
from ..storage.locks import acquire_advisory_lock, try_advisory_lock

_REFRESH_STATISTICS = text("""
    ANALYZE order_rows (customer_id, payment_ref, attributes), fact_rows (detail),
        pending_rows, dead_letter_rows
""")
# ANALYZE keeps the old statistics of an empty table. PostgreSQL 18 can delete them.
_CAN_CLEAR_STATISTICS = text("SELECT to_regproc('pg_clear_attribute_stats') IS NOT NULL")
_CLEAR_STATISTICS = """
    SELECT count(pg_clear_attribute_stats(schemaname, tablename, attname, inherited))
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    JOIN pg_stats ON (schemaname, tablename) = (nspname, relname)
    WHERE c.oid = CAST(%L AS regclass) AND attname IN {columns}
"""
_CLEARED_COLUMNS = frozendict(
    pending_rows="('decision', 'metadata', 'detail')",
    order_rows="('customer_id', 'payment_ref', 'attributes')",
)
_IS_TABLE_OWNER = text("""
    SELECT pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = 'order_rows'::regclass
""")
_SCHEMA_OWNERSHIP = text(
    "SELECT pg_has_role(nspowner, 'USAGE') FROM pg_namespace WHERE nspname = :name"
)


def drop_rebuild_schema(connection: Connection, namespace: str) -> list[str]:
    """Drops the schema that a killed `rebuild` left. Returns a description if the schema stays."""
    schema = f"{namespace}.rebuild"
    if (is_owner := connection.scalar(_SCHEMA_OWNERSHIP, {"name": schema})) is None:
        return []
    if not (is_owner and try_advisory_lock(connection, schema)):
        return [f'the schema "{schema}", until `orderlane rebuild` next finishes']
    drop_namespace_schemas(connection, schema)
    return []


def refresh_statistics(connection: Connection, namespace: str) -> list[str]:
    """Replaces the values that the planner has sampled. Returns a description if they stay."""
    if not connection.scalar(_IS_TABLE_OWNER):
        return ["the planner's statistics, until the tables' owner or autovacuum runs ANALYZE"]
    # The lock prevents a deadlock between two erasures, and extends the timeout for table locks.
    acquire_advisory_lock(connection, f"{namespace}.erase")
    if connection.scalar(_CAN_CLEAR_STATISTICS):
        for table, columns in _CLEARED_COLUMNS.items():
            execute_on_table_storage(connection, table, _CLEAR_STATISTICS.format(columns=columns))
    connection.execute(_REFRESH_STATISTICS)
    return []
