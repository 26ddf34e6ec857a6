"""Checks the views of docs/reference/sql.md against the rows that the topics imply."""

from collections import Counter

import psycopg
from psycopg.sql import SQL, Identifier

from .expected_rows import MONEY_COLUMNS
from .report import CHANGED, INCONSISTENT, OTHER
from .rows import FACT_COLUMNS, OPERATION_COLUMNS, compare_rows, compare_sums, fetch_rows

_FACTS = f"SELECT {FACT_COLUMNS} FROM operation_facts"
_EVENTS = f"SELECT {OPERATION_COLUMNS}, version, to_state FROM order_events"
_ORDERS = f"""
    SELECT tenant, lane, order_id, state, version,
        CAST(extract(epoch FROM ready_at) * 1000000 AS bigint), {", ".join(MONEY_COLUMNS)},
        nullif(attributes, '{{}}')
    FROM orders
"""
_LEDGER = f"""
    SELECT {OPERATION_COLUMNS}, account, party, currency,
        CAST(extract(epoch FROM posted_at) * 1000000 AS bigint), amount
    FROM ledger_entries
"""
_BALANCES = "SELECT tenant, lane, account, party, currency, balance FROM balances"
_PAYOUT_COLUMNS = "account", "party", "currency", "amount", "status"
_PAYOUTS = f"SELECT tenant, lane, operation_id, {', '.join(_PAYOUT_COLUMNS)} FROM payouts"
_CAPACITY_ENTRIES = f"SELECT {OPERATION_COLUMNS}, kind, resource_id, delta FROM capacity_entries"
_RESOURCES = """
    SELECT tenant, lane, 'merchant', merchant_id, {0} FROM merchants WHERE {0} IS NOT NULL
    UNION ALL SELECT tenant, lane, 'courier', courier_id, {0} FROM couriers
"""


def check_views(report, history, expected, database, namespace):
    """`expected` has the rows that are not archived. Returns the keys of the orders found."""
    state, archived_keys = history.expected_state, history.expected_archive.operations
    events = {key: row for key, row in state.events.items() if key not in archived_keys}
    capacity_entries = {
        key: delta for key, delta in state.capacity_entries.items() if key[:4] not in archived_keys
    }
    balances, payouts = _merge_ledgers(state.ledgers_by_partition.values())

    def read_rows(query):
        return fetch_rows(connection.cursor("audit"), query)

    with psycopg.connect(database) as connection:
        connection.execute(SQL("SET search_path = {}").format(Identifier(namespace)))
        compare_rows(report, "a fact", CHANGED, expected.facts, read_rows(_FACTS))
        compare_rows(report, "an event", INCONSISTENT, events, read_rows(_EVENTS))
        order_rows = list(read_rows(_ORDERS))
        compare_rows(report, "an order", INCONSISTENT, expected.orders, order_rows, 3)
        compare_rows(report, "a payout", INCONSISTENT, payouts, read_rows(_PAYOUTS), 3)
        for description, expected_sums, query in (
            ("a ledger entry", expected.entries, _LEDGER),
            ("a balance", balances, _BALANCES),
            ("a capacity entry", capacity_entries, _CAPACITY_ENTRIES),
            ("a count of slots in use", state.in_use, _RESOURCES.format("in_use")),
            ("a capacity", state.capacities, _RESOURCES.format("capacity")),
        ):
            compare_sums(report, description, expected_sums, read_rows(query))
        for row in read_rows(f"SELECT {OPERATION_COLUMNS}, status FROM pending_operations"):
            report.add_finding(OTHER, "an operation is still pending", row)
    report.counters.update(facts=len(history.final_outcomes), events=len(state.events))
    report.counters.update(orders=len(state.orders), payouts=len(payouts), balances=len(balances))
    return {row[:3] for row in order_rows}


def _merge_ledgers(ledgers):
    """Returns the sums that `_BALANCES` must give, and the rows of `_PAYOUTS`."""
    balances, payouts = Counter(), {}
    for ledger in ledgers:
        balances.update(ledger.balances)
        for key, payout in ledger.payouts.items():
            payouts[key] = tuple(map(payout.get, _PAYOUT_COLUMNS))
    return balances, payouts
