"""Runs `archive`, and compares its files, read by DuckDB, with the views."""

from collections import Counter
from datetime import timedelta

import duckdb

from orderlane import streams
from orderlane.schemas.outcome import is_repeat

ARCHIVED_VIEWS = (
    *("orders", "operation_facts", "order_lines", "order_charges", "ledger_entries"),
    "operation_conflicts",
)
_PERSONAL_COLUMNS = {"customer_id", "payment_ref", "metadata", "attributes", "options"}
_REDACTED_REASONS = {"wrong_customer", "invalid", "guard_failed", "not_allowed"}


def run_archive(ns, location, **options):
    """Archives every finished order. A processor must be running."""
    defaults = {"older_than": timedelta(0), "confirm": lambda _: True, "settings": ns.settings}
    return streams.archive(location, **defaults | options)


def query_archive(directory, view):
    """Returns the published rows of `view` as dictionaries."""
    if not any((directory / view).glob("*.parquet")):
        return []
    with duckdb.connect() as connection:
        connection.execute("SET autoinstall_known_extensions = false")
        relation = connection.sql(f"SELECT * FROM '{directory}/{view}/*.parquet'")
        return relation.to_arrow_table().to_pylist()


def read_all_rows(ns, *directories):
    """Counts the rows of each view in PostgreSQL, without personal data, and in `directories`."""
    rows = {}
    with ns.connect() as connection:
        for view in ARCHIVED_VIEWS:
            stored_rows = connection.execute(f"SELECT * FROM {view}")
            rows[view] = Counter(tuple(_redact_row(row._asdict()).items()) for row in stored_rows)
            for directory in directories:
                rows[view].update(tuple(row.items()) for row in query_archive(directory, view))
    return rows


def list_archived_ids(directory):
    return sorted(row["order_id"] for row in query_archive(directory, "orders"))


def list_stored_ids(ns):
    return sorted(row.order_id for row in ns.execute_sql("SELECT order_id FROM orders"))


def assert_archive_complete(ns, directory):
    """Asserts that each published fact is stored exactly once, and that no batch is unfinished."""
    facts = [row._asdict() for row in ns.execute_sql("SELECT * FROM operation_facts")]
    facts += query_archive(directory, "operation_facts")
    outcomes = [
        outcome
        for outcome in ns.read_outcomes()
        if outcome.status in ("applied", "stale", "rejected") and not is_repeat(outcome)
    ]
    assert sorted((row["kafka_partition"], row["sequence"]) for row in facts) == [
        (outcome.partition, outcome.sequence) for outcome in outcomes
    ]
    [(marker_count,)] = ns.execute_sql("SELECT count(*) FROM marker_rows")
    assert len(list_archived_ids(directory)) == marker_count
    assert ns.execute_sql("SELECT * FROM archive_rows WHERE location IS NOT NULL") == []
    assert list(directory.glob("staging/*/*")) == []


def _redact_row(row):
    if row.get("account") in ("customer", "wallet"):
        row["party"] = None
    if row.get("reason") in _REDACTED_REASONS:
        row["detail"] = None
    if "operation_key" in row:
        row["operation_key"] = str(row["operation_key"])
    return {name: value for name, value in row.items() if name not in _PERSONAL_COLUMNS}
