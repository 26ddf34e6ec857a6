"""Sums the ledger, for `streams.balances()` and the console."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import asdict
from sqlalchemy import Connection, text

from ...schemas.errors import ArchivedError
from ...schemas.messages.terms import CUSTOMER, WALLET
from ...schemas.times import to_micros
from ..storage.database import limit_query_resources
from ..storage.selection import Selection
from ..storage.shards import execute_on_shards
from .archived_entries import create_period_error
from .reports import Row, fetch_rows
from .sorted_rows import stream_sorted_rows

CUSTOMER_ACCOUNTS = (CUSTOMER, WALLET)
"""The accounts whose party is a customer. `balance_rows` has only their totals."""

_COVERS_LEDGER = text("""
    SELECT NOT EXISTS (SELECT FROM partitions WHERE instant(last_posted_at) >= :end)
        AND NOT EXISTS (
            SELECT FROM fact_rows WHERE posted_at IS NOT NULL AND instant(posted_at) < :start
        )
        AND NOT EXISTS (SELECT FROM archived_balances WHERE first_posted_at < :start)
""")
_IS_ARCHIVED_IN_PERIOD = "first_posted_at < :end AND last_posted_at >= :start"


class Period(Struct, frozen=True):
    """Selects the ledger entries with `start` <= `posted_at` < `end`."""

    start: datetime
    end: datetime
    selection: Selection = Selection()
    account: str | None = None


class Balance(NamedTuple):
    account: str
    currency: str
    tenant: str
    lane: str
    party: str | None
    amount: int
    entries: int
    historical: bool
    """Whether the entries are those of historical orders, whose amounts are not owed."""


def read_account_totals(connection: Connection) -> list[Row]:
    """Returns the whole ledger's amount for each currency and account, in that order."""
    query = """
        SELECT currency, account, sum(balance) AS amount FROM balance_rows
        GROUP BY 1, 2 ORDER BY 1, 2
    """
    return [row | {"amount": int(row["amount"])} for row in fetch_rows(connection, query, {})]


def read_balances(
    connection: Connection, period: Period, *, by_customer: bool = True
) -> Iterator[Balance]:
    """Yields each party's balance in `period`, by account, currency and descending magnitude.

    The same party id in two lanes identifies two parties. Unless `by_customer` is set, each of
    `CUSTOMER_ACCOUNTS` has one balance per lane, with `party` set to None. Raises `ArchivedError`
    if a balance depends on archived entries in a way that their sums do not determine.
    """
    limit_query_resources(connection)
    connection.execute(text("SET LOCAL work_mem = '64MB'"))
    needs_customers = by_customer and period.account in (None, *CUSTOMER_ACCOUNTS)
    if not needs_customers and _covers_ledger(connection, period):
        source = "balance_rows"
        party, amount = "nullif(party, '')", "sum(balance)"
    else:
        _check_archived_sums_usable(connection, period, needs_customers)
        columns = "account, currency, tenant, lane, party, historical, amount"
        source = f"""(
            SELECT {columns}, 1 AS entry_count FROM ledger_entries
            WHERE posted_at >= :start AND posted_at < :end
            UNION ALL
            SELECT {columns}, entry_count FROM archived_balances WHERE {_IS_ARCHIVED_IN_PERIOD}
        )"""
        party, amount = "party", "sum(amount)"
        if not needs_customers:
            party = f"CASE WHEN account NOT IN {CUSTOMER_ACCOUNTS} THEN party END"
    query = text(f"""
        SELECT account, currency, tenant, lane, {party}, {amount}, sum(entry_count), historical
        FROM {source} e WHERE {_build_filter(period)}
        GROUP BY 1, 2, 3, 4, 5, 8
        ORDER BY account COLLATE "C", currency COLLATE "C", abs({amount}) DESC,
            tenant COLLATE "C", lane COLLATE "C", {party} COLLATE "C", historical
    """)
    parameters = asdict(period) | period.selection.parameters
    for row in stream_sorted_rows(connection, query, parameters, _get_balance_sort_key, 5000):
        account, currency, tenant, lane, party_id, total, count, historical = row
        yield Balance(account, currency, tenant, lane, party_id, int(total), int(count), historical)


def _get_balance_sort_key(row: Sequence[Any]) -> tuple[Any, ...]:
    """Returns the order of balances from different shards, which have different lanes."""
    account, currency, tenant, lane, _, total, *_ = row
    return account, currency, -abs(total), tenant, lane


def _build_filter(period: Period) -> str:
    return f"{period.selection.to_sql('e')} AND account = coalesce(:account, account)"


def _check_archived_sums_usable(connection: Connection, period: Period, by_customer: bool) -> None:
    """An archived sum is usable only as a whole, and names no customer."""
    query = text(f"""
        SELECT max(last_posted_at),
            bool_or({_IS_ARCHIVED_IN_PERIOD}
                AND (first_posted_at < :start OR last_posted_at >= :end)),
            bool_or({_IS_ARCHIVED_IN_PERIOD} AND account IN {CUSTOMER_ACCOUNTS})
        FROM archived_balances e WHERE {_build_filter(period)}
    """)
    row = connection.execute(query, asdict(period) | period.selection.parameters).one()
    last_posted_at, is_split, has_customers = row
    if is_split:
        raise create_period_error("these accounts", to_micros(last_posted_at))
    if by_customer and has_customers:
        error = create_period_error("customers", to_micros(last_posted_at))
        hint = f"an account other than {' and '.join(CUSTOMER_ACCOUNTS)} has exact sums"
        raise ArchivedError(f"{error}. For this period, {hint}")


def _covers_ledger(connection: Connection, period: Period) -> bool:
    """Returns whether every ledger entry was posted in `period`."""
    # The planner expects an early match from a sequential scan, which reads every fact if there is
    # no match. The rollback restores the setting.
    with connection.begin_nested() as savepoint:
        connection.execute(text("SET LOCAL enable_seqscan = off"))
        bounds = {"start": period.start, "end": period.end}
        rows = execute_on_shards(connection, _COVERS_LEDGER, bounds)
        savepoint.rollback()
    return all(row[0] for row in rows)
