"""Measures the size of the database over rounds of traffic and archiving."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import timedelta

from orderlane import streams
from orderlane.streams import Settings

from .harness import ORDERLANE, Harness, encode_decisions, send_records
from .throughput import read_storage_size
from .workload import Workload

MAX_EXCESS_RATIO = 0.02
"""The tolerance for free space in pages, as a share of the growth without archiving."""

_ROUND_COUNT = 10
_MAX_ROUND_ORDERS = 5000
# A copy's size excludes the free space that the archived facts left in `fact_rows`.
_COPY_ORDERLESS_FACTS = """
    CREATE TEMPORARY TABLE orderless_facts (LIKE {ns}.fact_rows INCLUDING INDEXES);
    INSERT INTO orderless_facts SELECT * FROM {ns}.fact_rows WHERE order_key IS NULL
"""


@dataclass(frozen=True)
class RoundSizes:
    """The bytes of tables and indexes after one round's archive."""

    total: int
    markers: int
    orderless_facts: int


def measure_growth(harness: Harness, workload: Workload) -> Iterator[RoundSizes]:
    order_count = min(max(workload.orders // _ROUND_COUNT, 1), _MAX_ROUND_ORDERS)
    workload = replace(workload, orders=order_count, merchants=5, couriers=10)
    with harness.create_namespace() as settings, harness.run_system(ORDERLANE, settings):
        harness.wait_for_owners(settings)
        for round_number in range(1, _ROUND_COUNT + 1):
            decisions = replace(workload, seed=round_number).generate_decisions()
            send_records(settings, encode_decisions(decisions))
            harness.wait_until_applied(settings)
            streams.archive(
                harness.work_directory / f"{settings.namespace}-archive",
                older_than=timedelta(0),
                confirm=lambda _: True,
                settings=settings,
            )
            marker_count, marker_size = read_marker_size(harness, settings)
            if marker_count != (expected_count := round_number * order_count):
                raise SystemExit(f"invalid run: {marker_count=}, {expected_count=}")
            total_size = read_storage_size(harness, settings)
            yield RoundSizes(total_size, marker_size, _measure_orderless_facts(harness, settings))
        if findings := streams.verify(settings=settings).findings:
            raise SystemExit(f"invalid run: verify reported {findings[0]}")


def read_marker_size(harness: Harness, settings: Settings) -> tuple[int, int]:
    """Returns the number of markers, and their bytes with the index."""
    query = "SELECT count(*), pg_total_relation_size('{ns}.marker_rows') FROM {ns}.marker_rows"
    return harness.run_query(settings, query)[0]


def _measure_orderless_facts(harness: Harness, settings: Settings) -> int:
    harness.run_query(settings, _COPY_ORDERLESS_FACTS)
    [(size,)] = harness.run_query(settings, "SELECT pg_total_relation_size('orderless_facts')")
    harness.run_query(settings, "DROP TABLE orderless_facts")
    return size
