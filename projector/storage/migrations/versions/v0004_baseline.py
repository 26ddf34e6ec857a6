"""Creates the schema of release 0.1. A database of that release is already at this revision."""

from collections.abc import Iterator

from alembic import op

# Alembic loads this file by path, so its imports must be absolute.
from orderlane.projector.storage.migrations import execute_sql_file

revision = "0004"
down_revision = None

_PAYER = "CASE WHEN f.refunded > 0 THEN coalesce(f.details ->> 'payer', 'platform') END"
# Maps each amount column to its source and target accounts, in the order of the ledger entries.
_MOVEMENTS = {
    "f.held": ("'customer'", "'hold'"),
    "f.captured": ("'hold'", "'clearing'"),
    "f.to_merchant": ("'clearing'", "'merchant'"),
    "f.to_courier": ("'clearing'", "'courier'"),
    "f.to_platform": ("'clearing'", "'platform'"),
    "f.released": ("'hold'", "'customer'"),
    "f.refunded": (_PAYER, "'customer'"),
}


def upgrade() -> None:
    execute_sql_file("v0004_tables.sql")
    execute_sql_file("v0004_views.sql")
    branches = " UNION ALL ".join(_build_ledger_branches())
    op.get_bind().exec_driver_sql(f"""
        CREATE VIEW ledger_entries AS
        SELECT o.tenant, o.lane, o.order_id, f.operation_id, entry.ordinal, entry.account,
            CASE entry.account
                WHEN 'customer' THEN o.customer_id
                WHEN 'merchant' THEN o.merchant_id
                WHEN 'courier' THEN f.courier_id
            END AS party,
            o.currency, entry.amount, instant(f.at) AS at, instant(f.recorded_at) AS recorded_at
        FROM order_rows o JOIN fact_rows f USING (order_key)
        CROSS JOIN LATERAL ({branches}) AS entry (ordinal, account, amount)
        WHERE coalesce({", ".join(_MOVEMENTS)}) IS NOT NULL
    """)


def _build_ledger_branches() -> Iterator[str]:
    """Yields one SELECT per debit and credit, so that the planner can prune by account."""
    preceding_count = "0"
    for column, (source, target) in _MOVEMENTS.items():
        for account, amount in (source, f"-{column}"), (target, column):
            ordinal = f"{preceding_count} + CASE WHEN {amount} < 0 THEN 1 ELSE 2 END"
            yield f"SELECT {ordinal}, CAST({account} AS text), {amount} WHERE {column} <> 0"
        preceding_count += f" + CASE WHEN {column} <> 0 THEN 2 ELSE 0 END"
