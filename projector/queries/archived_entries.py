"""Accounts for archived ledger entries, of which only each balance's sum and time range remain."""

from collections.abc import Iterable
from datetime import UTC, date, timedelta, tzinfo
from typing import NamedTuple

from sqlalchemy import Connection, text

from ...schemas.errors import ArchivedError
from ...schemas.times import format_timestamp, to_datetime
from ..storage.selection import Selection
from .party_ledger import BalanceKey


class ArchivedSum(NamedTuple):
    """The archived entries of one balance. Entries that are still stored can be in the range."""

    amount: int
    first_posted_at: int
    last_posted_at: int

    def overlaps(self, start: int, end: int) -> bool:
        return self.first_posted_at < end and self.last_posted_at >= start


def read_archived_sums(
    connection: Connection, selection: Selection, party_id: str | None = None
) -> dict[BalanceKey, ArchivedSum]:
    """Returns the sums of `selection.tenant`, without historical orders.

    The `party` of an account other than a merchant or a courier is the empty string.
    """
    query = text(f"""
        SELECT lane, account, party, currency, balance, first_posted_at, last_posted_at
        FROM archived_balance_rows b WHERE {selection.to_sql("b")} AND NOT historical
            {"" if party_id is None else "AND party = :party_id"}
    """)
    rows = connection.execute(query, {**selection.parameters, "party_id": party_id})
    return {BalanceKey(*row[:4]): ArchivedSum(*map(int, row[4:])) for row in rows}


def check_period_stored(
    subject: str, sums: Iterable[ArchivedSum], start: int, end: int, zone: tzinfo
) -> None:
    """Raises `ArchivedError` if an entry of `sums` may have been posted in the period."""
    sums = list(sums)
    if any(item.overlaps(start, end) for item in sums):
        raise create_period_error(subject, max(item.last_posted_at for item in sums), zone)


def create_period_error(subject: str, last_posted_at: int, zone: tzinfo = UTC) -> ArchivedError:
    return ArchivedError(
        f"the period is incomplete, because ledger entries of {subject} are archived through "
        f"{format_timestamp(last_posted_at)}; the first complete date is "
        f"{get_next_date(last_posted_at, zone)} ({zone}), and earlier entries are in the archive"
    )


def get_next_date(time: int, zone: tzinfo) -> date:
    return to_datetime(time).astimezone(zone).date() + timedelta(days=1)
