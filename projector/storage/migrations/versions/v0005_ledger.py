"""Adds postings, balances and log times, and puts `kafka_partition` in every unique key."""

import msgspec
from alembic import op
from sqlalchemy import text

# Alembic loads this file by path, so its imports must be absolute.
from orderlane.projector.storage.migrations import execute_sql_file
from orderlane.projector.storage.open_orders import refresh_polled_states
from orderlane.projector.storage.partitions import read_current_catalogs
from orderlane.projector.storage.tables import VIEW_NAMES
from orderlane.schemas.codecs.records import decode_record, encode_decision
from orderlane.schemas.errors import Undecodable
from orderlane.schemas.messages.decision import Decision

revision = "0005"
down_revision = "0004"

_UPDATE_PENDING = text(
    "UPDATE pending_rows SET decision = :decision, metadata = :metadata WHERE operation_key = :key"
)
_RESTORE_VIEW_OPTIONS = text("""
    SELECT format('ALTER VIEW %I SET (%s)', relname, array_to_string(reloptions, ', '))
    FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
    WHERE nspname = current_schema() AND relkind = 'v' AND reloptions IS NOT NULL
        AND relname IN (
            'orders', 'order_lines', 'operation_facts', 'ledger_entries',
            'settlements', 'deliveries', 'dead_letters'
        )
""")
# A view keeps the names of the columns that its tables had when it was defined. Citus sends those
# names to the nodes, where a dropped column's name is an error.
_REDEFINE_FACT_VIEWS = text("""
    SELECT format(
        'CREATE OR REPLACE VIEW %I %s AS %s',
        relname, 'WITH (' || array_to_string(reloptions, ', ') || ')', pg_get_viewdef(oid)
    )
    FROM unnest(CAST(:names AS text[])) AS name JOIN pg_class ON oid = to_regclass(name)
    WHERE strpos(pg_get_viewdef(to_regclass(name)), 'fact_rows') > 0
""")


def upgrade() -> None:
    connection = op.get_bind()
    execute_sql_file("v0005_partitions.sql")
    execute_sql_file("v0005_tables.sql")
    # Replacing a view resets the options that a user has set on it, such as `security_invoker`.
    option_statements = connection.scalars(_RESTORE_VIEW_OPTIONS).all()
    execute_sql_file("v0005_views.sql")
    execute_sql_file("v0005_retention.sql")
    execute_sql_file("v0005_erasure.sql")
    view_statements = connection.scalars(_REDEFINE_FACT_VIEWS, {"names": list(VIEW_NAMES)}).all()
    for statement in *view_statements, *option_statements:
        connection.exec_driver_sql(statement, execution_options={"no_parameters": True})
    for partition_id, catalog in read_current_catalogs(connection).items():
        refresh_polled_states(connection, partition_id, catalog)
    _move_pending_metadata()
    # A table rewrite does not trigger autovacuum, so the new columns would have no statistics.
    if connection.scalar(text("SELECT EXISTS (SELECT FROM fact_rows)")):
        connection.execute(text("ANALYZE fact_rows, order_rows, resource_rows"))


def _move_pending_metadata() -> None:
    """Moves each pending decision's metadata out of its Avro value, into its own column."""
    connection = op.get_bind()
    query = text("SELECT operation_key, decision FROM pending_rows")
    with connection.execute(query, execution_options={"yield_per": 100}) as rows:
        for key, value in rows:
            try:
                decision = decode_record(value)
            except Undecodable:
                continue  # The processor reports a corrupt row, and `rebuild --repair` fixes it.
            if isinstance(decision, Decision) and decision.metadata:
                metadata, decision.metadata = msgspec.json.encode(decision.metadata), {}
                values = {"key": key, "decision": encode_decision(decision), "metadata": metadata}
                connection.execute(_UPDATE_PENDING, values)
