"""Reads a customer's payments and ledger entries in one lane, without historical orders.

A customer has no running balance, so each query reads the customer's orders through their index.
An archived order has no customer, so no sum includes it. Call each function inside the lane's
shard.
"""

from collections import Counter, defaultdict
from datetime import tzinfo
from typing import NamedTuple

from sqlalchemy import Connection, text

from ...schemas.messages.terms import WALLET
from ..storage.selection import Selection
from .archived_entries import check_period_stored, read_archived_sums
from .reports import Row, fetch_rows
from .statement import CurrencyStatement, Party, StatementEntry, build_currency_statement

# OFFSET 0 keeps the other conditions from selecting another index.
_ORDERS = """(
    SELECT * FROM (SELECT * FROM order_rows WHERE customer_id = :party_id OFFSET 0) o
    WHERE (tenant, lane) = (:tenant, :lane) AND NOT historical
) o"""
_ORDER_ENTRIES = """LATERAL (
    SELECT posted_at, sequence, position, operation_id, transfer ->> 0 AS kind,
        CAST(transfer ->> 3 AS bigint) * CASE transfer ->> 2 WHEN :account THEN 1 ELSE -1 END
            AS amount
    FROM fact_rows f, jsonb_array_elements(CAST(f.postings AS jsonb))
        WITH ORDINALITY AS transfers (transfer, position)
    WHERE (f.order_key, f.kafka_partition) = (o.order_key, o.kafka_partition)
        AND :account IN (transfer ->> 1, transfer ->> 2)
    OFFSET 0
) entry"""
_TOTALS = f"""
    SELECT currency, sum(open_hold) AS open_hold, sum(captured) AS captured,
        sum(adjusted) AS adjusted, sum(refunded) AS refunded,
        coalesce(sum((SELECT sum(amount) FROM {_ORDER_ENTRIES})), 0) AS wallet
    FROM {_ORDERS} GROUP BY currency ORDER BY currency
"""
_ENTRIES = text(f"""
    SELECT o.currency, posted_at < :start, instant(posted_at), o.order_id, operation_id,
        kind, amount
    FROM {_ORDERS}, {_ORDER_ENTRIES} WHERE posted_at < :end ORDER BY posted_at, sequence, position
""")


class CustomerStatements(NamedTuple):
    currencies: list[CurrencyStatement]
    has_exact_balances: bool
    """If False, the entries are complete, but the balances may lack earlier, archived entries."""


def count_customer_orders(
    connection: Connection, tenant: str, lane: str, customer_id: str, limit: int
) -> int:
    """Counts the orders that the other queries would read, and stops at `limit`."""
    query = text(f"SELECT count(*) FROM (SELECT FROM {_ORDERS} LIMIT {limit:d}) orders")
    return int(connection.scalar(query, {"tenant": tenant, "lane": lane, "party_id": customer_id}))


def read_customer_totals(
    connection: Connection, tenant: str, lane: str, customer_id: str
) -> list[Row]:
    """Returns, per currency, the sums of the orders' amounts and the net of the wallet entries."""
    parameters = {"tenant": tenant, "lane": lane, "party_id": customer_id, "account": WALLET}
    return fetch_rows(connection, _TOTALS, parameters)


def read_customer_statements(
    connection: Connection, party: Party, start: int, end: int, zone: tzinfo
) -> CustomerStatements:
    """Returns a statement per currency of the `customer` or `wallet` account of `party`.

    Raises `ArchivedError` if the period may have an archived entry of any customer of the lane.
    """
    sums = read_archived_sums(connection, Selection(party.tenant, party.lane), "")
    archived = [item for key, item in sums.items() if key.account == party.account]
    check_period_stored(f"this lane's {party.account} accounts", archived, start, end, zone)
    names = {"tenant": party.tenant, "lane": party.lane, "party_id": party.party_id}
    rows = connection.execute(
        _ENTRIES, {**names, "account": party.account, "start": start, "end": end}
    )
    closing_balances = Counter[str]()
    entries: defaultdict[str, list[StatementEntry]] = defaultdict(list)
    for currency, is_earlier, posted_at, order_id, operation_id, kind, amount in rows:
        closing_balances[currency] += amount
        if not is_earlier:
            entry = StatementEntry(posted_at, order_id, operation_id, kind, None, amount)
            entries[currency].append(entry)
    currencies = [
        build_currency_statement(currency, entries[currency], balance)
        for currency, balance in sorted(closing_balances.items())
    ]
    return CustomerStatements(currencies, all(item.first_posted_at >= end for item in archived))
