"""Benchmarks the console's pages at a million orders, and the console's throughput overhead.

`python -m benchmarks.console HOME` keeps its orders in the local stack in HOME, for later runs.
"""

import argparse
import html
import re
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from statistics import median
from threading import Event, Thread
from urllib.parse import urljoin
from urllib.request import urlopen

from orderlane.compose.stack import LocalStack
from orderlane.streams import Settings, init

from . import throughput
from .harness import ORDERLANE, Harness, encode_workload
from .http import stored_orders
from .workload import PARTITIONS, Workload

_SEED_ORDER_COUNT = 10_000
_COPY_COUNT = 99
_OPEN_ORDER_COUNT = 50_000
_LATER_PAGE_NUMBER = 5
_PERIOD = "from=2000-01-01&to=2100-01-01"
_NEXT_LINK_PATTERN = re.compile(r'rel="next" href="([^"]*)"')
_PAGES = frozendict(
    {
        "overview": "",
        "services": "services",
        "pending": "pending",
        "dead letters": "dead-letters",
        "overdue": "overdue",
        "balances": f"balances?{_PERIOD}",
        "order": "order?{scope}&id={order_id}",
        "search order": "search?q={order_id}",
        "search operation": "search?q={operation_id}",
        "search merchant": "search?q={merchant_id}",
        "search large merchant": "search?q={large_merchant_id}",
        "search courier": "search?q={courier_id}",
        "search customer": "search?q={customer_id}",
        "search payment": "search?q={payment_ref}",
        "search no match": "search?q=nothing",
        "orders": "orders",
        "orders, oldest": "orders?sort=oldest",
        "orders by lane": "orders?{scope}",
        "orders by open state": "orders?lifecycle=food&state=ready&sort=oldest",
        "orders by empty open state": "orders?state=scheduled&sort=oldest",
        "orders by final state": "orders?state=settled&sort=oldest",
        "orders by lane and state": "orders?{scope}&state=ready",
        "orders by age, no match": "orders?age_since=creation&older_than=9999d",
        "open orders by age": "orders?status=open&older_than=1m",
        "orders by merchant": "orders?merchant={merchant_id}",
        "orders by large merchant": "orders?merchant={large_merchant_id}",
        "open orders by large merchant": "orders?merchant={large_merchant_id}&status=open",
        "orders by courier": "orders?courier={courier_id}",
        "orders by customer": "orders?customer={customer_id}",
        "orders by payment": "orders?payment_ref={payment_ref}",
        "merchant": "party?kind=merchant&{scope}&id={merchant_id}",
        "large merchant": "party?kind=merchant&{large_scope}&id={large_merchant_id}",
        "courier": "party?kind=courier&{scope}&id={courier_id}",
        "customer": "party?kind=customer&{scope}&id={customer_id}",
        "merchant statement": "statement?kind=merchant&{scope}&id={merchant_id}&" + _PERIOD,
        "large merchant statement": (
            "statement?kind=merchant&{large_scope}&id={large_merchant_id}&" + _PERIOD
        ),
        "large merchant statement, past day": (
            "statement?kind=merchant&{large_scope}&id={large_merchant_id}"
            "&from=2020-01-01&to=2020-01-01"
        ),
        "courier statement": "statement?kind=courier&{scope}&id={courier_id}&" + _PERIOD,
        "customer statement": "statement?kind=customer&{scope}&id={customer_id}&" + _PERIOD,
    }
)


def measure_pages(harness: Harness) -> dict[str, float]:
    """Returns each page's median response time in ms."""
    with harness.create_namespace() as settings:
        _store_orders(harness, settings)
        return dict(_time_pages(harness, settings))


def _store_orders(harness: Harness, settings: Settings) -> None:
    """Stores a million settled orders, a tenth of them for one merchant, and the open orders."""
    stored_orders.process_seed(
        harness,
        settings,
        _SEED_ORDER_COUNT,
        open_order_count=_OPEN_ORDER_COUNT,
        large_merchant_order_count=_SEED_ORDER_COUNT // 10,
    )
    stored_orders.copy_settled_orders(harness, settings, _COPY_COUNT)


def _time_pages(harness: Harness, settings: Settings) -> Iterator[tuple[str, float]]:
    """Yields the time of each page in ms and, for a long list, also that of a later page."""
    ids = _read_sample_ids(harness, settings)
    with run_console(harness, settings) as console_url:
        for name, template in _PAGES.items():
            url = console_url + template.format_map(ids)
            yield name, _measure_median_ms(url)
            if later_url := _find_later_page(url):
                yield f"{name}, page {_LATER_PAGE_NUMBER}", _measure_median_ms(later_url)


def _read_sample_ids(harness: Harness, settings: Settings) -> dict[str, str]:
    names = "order_id", "merchant_id", "courier_id", "customer_id", "payment_ref"
    [(large_merchant_id, large_lane)] = harness.run_query(
        settings,
        "SELECT party, lane FROM {ns}.balances WHERE account = 'merchant'"
        " ORDER BY balance DESC LIMIT 1",
    )
    # The first settled order is not a copy, so its operations can be found by id.
    [(lane, operation_id, *ids)] = harness.run_query(
        settings,
        f"SELECT lane, (SELECT operation_id FROM {{ns}}.fact_rows f"
        f" WHERE (f.order_key, f.event_version) = (o.order_key, 1)), {', '.join(names)}"
        " FROM {ns}.order_rows o WHERE NOT active ORDER BY order_key LIMIT 1",
    )
    return dict(zip(names, ids, strict=True)) | {
        "operation_id": operation_id,
        "large_merchant_id": large_merchant_id,
        "scope": f"tenant=default&lane={lane}",
        "large_scope": f"tenant=default&lane={large_lane}",
    }


def _find_later_page(url: str) -> str | None:
    for _ in range(_LATER_PAGE_NUMBER - 1):
        if not (match := _NEXT_LINK_PATTERN.search(fetch_page(url).decode())):
            return None
        url = urljoin(url, html.unescape(match[1]))
    return url


def measure_overhead(harness: Harness, workload: Workload, run_count: int) -> dict[str, float]:
    records, rates = encode_workload(workload), {False: [], True: []}
    for _ in range(run_count):
        for has_console, samples in rates.items():
            with (
                harness.create_namespace(records) as settings,
                _poll_overview(harness, settings) if has_console else nullcontext(),
            ):
                samples.append(
                    throughput.measure_throughput(harness, ORDERLANE, settings, workload).rate
                )
    baseline, rate = median(rates[False]), median(rates[True])
    return {"decisions/s": rate, "baseline/s": baseline, "ratio": rate / baseline}


@contextmanager
def _poll_overview(harness: Harness, settings: Settings) -> Iterator[None]:
    """Fetches the overview page at the browser's refresh interval until the context exits."""
    stop = Event()

    def refresh_page() -> None:
        while not stop.wait(2):
            fetch_page(url)

    with run_console(harness, settings) as url:
        (thread := Thread(target=refresh_page)).start()
        try:
            yield
        finally:
            stop.set()
            thread.join()


@contextmanager
def run_console(harness: Harness, settings: Settings) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    process = harness.start_command(settings, "console", "--port", str(port))
    url = f"http://127.0.0.1:{port}/"
    try:
        deadline = time.monotonic() + 60
        while not _has_order_counts(url):
            if time.monotonic() > deadline:
                raise SystemExit(f"the console at {url} showed no order counts within 60 s")
            time.sleep(0.2)
        yield url
    finally:
        process.terminate()
        process.wait()


def _has_order_counts(url: str) -> bool:
    with suppress(OSError):
        return b"finished as of" in fetch_page(url)
    return False


def _measure_median_ms(url: str) -> float:
    durations = []
    for _ in range(9):
        start_time = time.perf_counter()
        fetch_page(url)
        durations.append(time.perf_counter() - start_time)
    return median(durations) * 1000


def fetch_page(url: str) -> bytes:
    with urlopen(url) as response:
        return response.read()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("home", type=Path, help="the directory of a local stack, which stays up")
    with tempfile.TemporaryDirectory() as work_directory:
        harness = Harness(LocalStack(parser.parse_args().home), Path(work_directory))
        addresses = harness.addresses
        settings = Settings(kafka=addresses.kafka, database=addresses.database, namespace="console")
        if harness.run_query(settings, "SELECT to_regnamespace('console') IS NULL")[0][0]:
            init(PARTITIONS, settings=settings)
            _store_orders(harness, settings)
        for name, milliseconds in _time_pages(harness, settings):
            print(f"{milliseconds:7.1f} ms  {name}", flush=True)


if __name__ == "__main__":
    main()
