"""Benchmarks a balance, a statement, the console's sums and `payouts` at a million orders."""

import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from statistics import median

from orderlane import streams
from orderlane.streams import Settings

from .console import fetch_page, run_console
from .harness import ORDERLANE, Harness, encode_decisions, send_records
from .workload import Workload

# With seven merchants in each of the 48 lanes, a merchant has about 3,000 orders.
_WORKLOAD = Workload(orders=1_000_000, merchants=7, has_charges=True)
_BALANCE_QUERY = """
    SELECT balance FROM {{ns}}.balances
    WHERE (tenant, lane, account, party) = ('default', '{lane}', 'merchant', '{party}')
"""
_BUSIEST_MERCHANTS_QUERY = """
    SELECT lane, merchant_id, count(*) FROM {ns}.orders GROUP BY 1, 2 ORDER BY 3 DESC LIMIT 9
"""


def measure_ledger(harness: Harness) -> dict[str, float]:
    """Returns median times in ms. Each sample reads another merchant, so none repeats a query."""
    with harness.create_namespace() as settings:
        _load_orders(harness, settings)
        harness.run_query(settings, "VACUUM ANALYZE")
        merchants = harness.run_query(settings, _BUSIEST_MERCHANTS_QUERY)
        balance_times, statement_times = [], []
        for lane, party, _ in merchants:
            query = _BALANCE_QUERY.format(lane=lane, party=party)
            milliseconds, [(balance,)] = _time_call(harness.run_query, settings, query)
            balance_times.append(milliseconds)
            milliseconds, closing_balance = _time_call(_read_statement, settings, lane, party)
            statement_times.append(milliseconds)
            if closing_balance != balance:
                raise SystemExit(f"invalid run: {closing_balance=}, expected {balance}")
        return {
            "balance": median(balance_times),
            "statement": median(statement_times),
            "orders in the smallest statement": merchants[-1][2],
            "console sums": median(_time_console_sums(harness, settings) for _ in range(3)),
            "payouts": _time_payouts(harness, settings),
        }


def _load_orders(harness: Harness, settings: Settings) -> None:
    with harness.run_system(ORDERLANE, settings) as system:
        send_records(settings, encode_decisions(_WORKLOAD.generate_decisions()))
        while system.count_stored() < _WORKLOAD.decision_count + system.configuration_count:
            time.sleep(1)


def _read_statement(settings: Settings, lane: str, party: str) -> int:
    end = datetime.now(UTC)
    statement = streams.statement(
        merchant_id=party, lane=lane, start=end - timedelta(days=31), end=end, settings=settings
    )
    return statement.currencies[0].closing_balance


def _time_console_sums(harness: Harness, settings: Settings) -> float:
    """Starts a new console, because a running console caches the sums."""

    def wait_for_sums(url: str) -> None:
        while b"By account" not in fetch_page(f"{url}balances?from=2000-01-01&to=2100-01-01"):
            time.sleep(0.02)

    with run_console(harness, settings) as url:
        return _time_call(wait_for_sums, url)[0]


def _time_payouts(harness: Harness, settings: Settings) -> float:
    def pay_all() -> None:
        streams.payouts("default", through="now", confirm=lambda _: True, settings=settings)

    with harness.run_system(ORDERLANE, settings):
        milliseconds, _ = _time_call(pay_all)
    if rows := harness.run_query(settings, "SELECT party FROM {ns}.balances WHERE balance > 0"):
        raise SystemExit(f"invalid run: {len(rows):,} balances are positive after payouts")
    return milliseconds


def _time_call[Result](function: Callable[..., Result], *arguments: object) -> tuple[float, Result]:
    start_time = time.perf_counter()
    result = function(*arguments)
    return (time.perf_counter() - start_time) * 1000, result
