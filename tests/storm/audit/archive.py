"""Checks the archive's Parquet files, read by DuckDB, against the rows that the topics imply."""

import duckdb

from .expected_rows import MONEY_COLUMNS
from .report import CHANGED, INCONSISTENT, OTHER
from .rows import FACT_COLUMNS, OPERATION_COLUMNS, compare_rows, compare_sums, fetch_rows

ARCHIVE_DIRECTORY = "archive"
_ORDERS = f"""
    tenant, lane, order_id, state, version, epoch_us(ready_at),
    {", ".join(MONEY_COLUMNS)}
"""
_LEDGER = "account, party, currency, epoch_us(posted_at), amount"


def check_archive(report, expected, directory):
    """`expected` has the rows of the archived orders. Returns the keys of the orders found."""
    location = directory / ARCHIVE_DIRECTORY

    def read_view(view, columns):
        if not any(location.glob(f"{view}/*.parquet")):
            return ()
        query = f"SELECT {columns} FROM read_parquet('{location}/{view}/*.parquet')"
        return fetch_rows(connection.cursor(), query)

    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        order_rows = list(read_view("orders", _ORDERS))
        compare_rows(report, "an archived order", INCONSISTENT, expected.orders, order_rows, 3)
        fact_rows = read_view("operation_facts", FACT_COLUMNS)
        compare_rows(report, "an archived fact", CHANGED, expected.facts, fact_rows)
        entry_rows = read_view("ledger_entries", f"{OPERATION_COLUMNS}, {_LEDGER}")
        compare_sums(report, "an archived ledger entry", expected.entries, entry_rows)
    for path in location.glob("staging/*/*"):
        report.add_finding(OTHER, "an archive file is still staged", path)
    report.counters["archived orders"] = len(order_rows)
    return {row[:3] for row in order_rows}
