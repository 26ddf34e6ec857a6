"""Sums the balances of a period in a background thread, since the query can be slow."""

import time
from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager
from datetime import UTC, date, datetime, timedelta
from threading import Lock, Thread

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection

from ...projector.queries.lanes import resolve_selection
from ...projector.queries.ledger import CUSTOMER_ACCOUNTS, Balance, Period, read_balances
from ...projector.rules.ledger import CLEARING_ACCOUNT, HOLD_ACCOUNT, PAYOUT_ACCOUNT
from ...projector.storage.database import Database
from ...projector.storage.selection import Selection
from ...schemas.errors import InputError
from ...schemas.messages.terms import CUSTOMER, SETTLED_ACCOUNTS
from .csv_response import generate_csv_chunks
from .lane_shard import enter_requested_shard
from .sampler import OverviewSampler

ACCOUNTS = (CUSTOMER, HOLD_ACCOUNT, CLEARING_ACCOUNT, *SETTLED_ACCOUNTS, PAYOUT_ACCOUNT)
MAX_LISTED_PARTIES = 25
_RESULT_TIMEOUT_SECONDS = 0.1
CACHE_TTL_SECONDS = 15


class AccountTotals(Struct):
    amount: int = 0
    entry_count: int = 0
    party_count: int = 0
    largest_balances: list[Balance] = []


class PeriodTotals(Struct, frozen=True):
    accounts: dict[tuple[str, str, bool], AccountTotals]
    """The totals, keyed by account, currency and whether the orders are historical."""
    computed_at: float
    selection: Selection
    """The tenant and lane as they are stored."""


def parse_balance_period(query: Mapping[str, str]) -> Period:
    """Parses an inclusive range of whole UTC days from `query`. The default is today."""
    today = datetime.now(UTC).date().isoformat()
    first_day, last_day = query.get("from") or today, query.get("to") or today
    try:
        start = datetime.combine(date.fromisoformat(first_day), datetime.min.time(), UTC)
        end = datetime.combine(date.fromisoformat(last_day), datetime.min.time(), UTC)
        end += timedelta(days=1)
    except ValueError, OverflowError:
        period_text = f"from={first_day[:40]!r}, to={last_day[:40]!r}"
        raise InputError(f"invalid period {period_text}: expected YYYY-MM-DD") from None
    if end <= start:
        raise InputError(f"invalid period: to={last_day} is before from={first_day}")
    if (account := query.get("account") or None) not in (None, *ACCOUNTS):
        raise InputError(f"account is {account[:40]!r}; expected one of {', '.join(ACCOUNTS)}")
    selection = Selection(query.get("tenant") or None, query.get("lane") or None)
    return Period(start, end, selection, account)


class BalanceReader:
    def __init__(self, database: Database, sampler: OverviewSampler) -> None:
        self._database, self._sampler = database, sampler
        self._lock = Lock()
        self._jobs: dict[Period, Future[PeriodTotals]] = {}

    def get_totals(self, period: Period) -> PeriodTotals | None:
        """Returns the totals, or None if the caller must poll again. One query runs at a time."""
        with self._lock:
            jobs = self._jobs.items()
            self._jobs = {key: job for key, job in jobs if _should_retain_job(job, key == period)}
            if period not in self._jobs and all(job.done() for job in self._jobs.values()):
                self._jobs[period] = Future()
                arguments = period, self._jobs[period]
                Thread(target=self._compute_totals, args=arguments, daemon=True).start()
            job = self._jobs.get(period)
        if not (job and wait([job], _RESULT_TIMEOUT_SECONDS).done):
            return None
        if job.exception():
            with self._lock:
                self._jobs.pop(period, None)
        return job.result()

    def stream_csv(self, period: Period) -> Generator[str]:
        """Yields CSV chunks.

        The query runs before the first chunk, so that a query error can set the HTTP status.
        """
        with self._open_snapshot(period) as connection:
            # The client controls the read rate, so apply the role's timeout to a stalled download.
            connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout TO DEFAULT")
            period = self._resolve_lane(connection, period)
            header = [name.replace("amount", "minor_units") for name in Balance._fields]
            yield from generate_csv_chunks(header, read_balances(connection, period))

    def _compute_totals(self, period: Period, job: Future[PeriodTotals]) -> None:
        accounts: dict[tuple[str, str, bool], AccountTotals] = defaultdict(AccountTotals)
        by_customer = period.account in CUSTOMER_ACCOUNTS
        try:
            with self._open_snapshot(period) as connection:
                period = self._resolve_lane(connection, period)
                for balance in read_balances(connection, period, by_customer=by_customer):
                    account = accounts[balance.account, balance.currency, balance.historical]
                    account.amount += balance.amount
                    account.entry_count += balance.entries
                    if balance.party is not None:
                        account.party_count += 1
                        if account.party_count <= MAX_LISTED_PARTIES:
                            account.largest_balances.append(balance)
            sorted_keys = sorted(accounts, key=lambda key: (key[2], key[1], ACCOUNTS.index(key[0])))
            sorted_accounts = {key: accounts[key] for key in sorted_keys}
            job.set_result(PeriodTotals(sorted_accounts, time.monotonic(), period.selection))
        except Exception as error:
            job.set_exception(error)

    @contextmanager
    def _open_snapshot(self, period: Period) -> Iterator[Connection]:
        with (
            self._database.snapshot() as connection,
            enter_requested_shard(connection, period.selection.lane),
        ):
            yield connection

    def _resolve_lane(self, connection: Connection, period: Period) -> Period:
        tenant, lane = period.selection.tenant, period.selection.lane
        selection = resolve_selection(connection, tenant, lane, self._sampler.lanes)
        return replace(period, selection=selection)


def _should_retain_job(job: Future[PeriodTotals], is_requested: bool) -> bool:
    if not job.done():
        return True
    if job.exception():
        return is_requested
    return time.monotonic() - job.result().computed_at < CACHE_TTL_SECONDS
