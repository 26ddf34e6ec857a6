"""A worker's memory and the cost of a batch must not grow with the number of processed records."""

import time
from dataclasses import replace
from itertools import pairwise

import psutil
import pytest

from orderlane.streams.processor import worker
from tests.support.decisions import build_decision
from tests.support.deployment import wait_until
from tests.support.fault_injection import read_outcome_end_offsets
from tests.support.history import LANES
from tests.support.processors import read_committed_sequences

pytestmark = [pytest.mark.slow, pytest.mark.timeout(480)]

MAX_WORKER_RSS_BYTES = 400_000_000
_OUTBOX_STATS_QUERY = """
    SELECT n_tup_del, heap_blks_hit + heap_blks_read + idx_blks_hit + idx_blks_read
    FROM pg_stat_user_tables JOIN pg_statio_user_tables USING (relid)
    WHERE relid = 'outbox'::regclass AND n_tup_del = n_tup_ins
"""
_SLOW_COMMITS = """
    CREATE FUNCTION delay_insert() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN PERFORM pg_sleep(%s); RETURN NULL; END';
    CREATE TRIGGER delay_insert AFTER INSERT ON outbox EXECUTE FUNCTION delay_insert()
"""


def generate_submissions(indexes, **fields):
    return (
        build_decision("F-SUBMIT", f"o{index}", LANES[index % 2], **fields) for index in indexes
    )


def read_outbox_stats(ns):
    """Returns (rows deleted, pages accessed), after the sessions exit and flush their stats."""
    sessions_query = "SELECT 1 FROM pg_stat_activity WHERE application_name = %s"
    wait_until(lambda: not ns.execute_sql(sessions_query, ns.name))
    return ns.execute_sql(_OUTBOX_STATS_QUERY)[0]


def test_under_an_old_snapshot_the_outbox_drains_at_a_bounded_cost_per_row(ns, monkeypatch):
    # Small batches leave many dead rows, as sustained low traffic would.
    monkeypatch.setattr(worker, "MAX_BATCH", 100)
    named_settings = replace(
        ns.settings, database=f"{ns.settings.database}?application_name={ns.name}"
    )
    stats = [(0, 0)]

    with ns.connect() as snapshot_connection, snapshot_connection.transaction():
        snapshot_connection.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        snapshot_connection.execute("TABLE partitions")
        for first in range(0, 200_000, 50_000):
            ns.send(generate_submissions(range(first, first + 50_000)))
            ns.process(settings=named_settings)
            stats.append(read_outbox_stats(ns))
            assert read_outcome_end_offsets(ns) == read_committed_sequences(ns)
            ns.execute_sql("ANALYZE outbox")  # Autovacuum could run ANALYZE at any time.
        assert snapshot_connection.execute("SELECT count(*) FROM orders").fetchall() == [(0,)]
        assert ns.execute_sql("TABLE outbox") == []

    pages_per_row = [(end[1] - start[1]) / (end[0] - start[0]) for start, end in pairwise(stats)]
    assert pages_per_row[-1] < 3 * pages_per_row[0], f"pages per row grew: {pages_per_row}"
    assert ns.execute_sql("SELECT count(*) FROM orders") == [(200_000,)]


def measure_peak_rss_by_quarter(ns, count):
    """Returns a worker's peak RSS in bytes for each quarter of a backlog of `count` records."""
    child = ns.start_process(
        "process", "--until-idle", "--partitions", "0-1", "--lease-seconds", "600"
    )
    process, peaks = psutil.Process(child.pid), [0] * 4
    with ns.connect() as connection:
        while child.poll() is None:
            [(processed_count,)] = connection.execute(
                "SELECT sum(last_sequence)::int FROM partitions"
            )
            quarter = min(4 * processed_count // count, 3)
            peaks[quarter] = max(peaks[quarter], process.memory_info().rss)
            time.sleep(0.05)
    assert child.returncode == 0
    return peaks


@pytest.mark.parametrize(
    ("count", "note_bytes", "delay_seconds"),
    [(12_000, 100_000, 0.02), (400_000, 0, 0.5)],
    ids=["1.2 GB of large decisions", "400,000 open orders"],
)
def test_memory_is_bounded_under_a_backlog_on_a_slow_database(ns, count, note_bytes, delay_seconds):
    ns.send(generate_submissions(range(count), metadata={"note": "x" * note_bytes}))
    ns.execute_sql(_SLOW_COMMITS % delay_seconds)

    peaks = measure_peak_rss_by_quarter(ns, count)

    assert ns.execute_sql("SELECT count(*) FROM orders") == [(count,)]
    assert max(peaks) < MAX_WORKER_RSS_BYTES
    assert peaks[3] < 1.2 * max(peaks[:2])
