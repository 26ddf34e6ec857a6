"""The latency measurement excludes the startup time of the system under test."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest

from benchmarks import latency
from benchmarks.harness import RunningSystem, encode_workload
from benchmarks.workload import PARTITIONS, Workload
from orderlane.streams.kafka.reader import LogReader
from orderlane.streams.kafka.writer import LogWriter

pytestmark = pytest.mark.single_server

FAKE_PROCESS = SimpleNamespace(pid=os.getpid(), poll=lambda: None)


@pytest.mark.slow
def test_startup_time_is_excluded_from_latency(ns, monkeypatch):
    workload, delay = Workload(orders=20, open_orders=5, lanes=2, merchants=1, couriers=1), 4
    records, processed_records = encode_workload(workload), []

    def process_after_delay():
        time.sleep(delay)
        writer = LogWriter(ns.settings, ns.settings.outcomes_topic)
        with LogReader(ns.settings, ns.settings.decisions_topic) as reader:
            reader.start(dict.fromkeys(range(PARTITIONS), 1))  # Skips the configuration record.
            while len(processed_records) < len(records):
                for partition_id, batch in reader.read(0.1).items():
                    writer.write(partition_id, [(None, b"outcome")] * len(batch.messages))
                    writer.drain(30)
                    processed_records.extend(batch.messages)

    @contextmanager
    def run_system(*_, **__):
        with ThreadPoolExecutor() as pool:
            pool.submit(process_after_delay)
            yield RunningSystem(FAKE_PROCESS, lambda: len(processed_records), 0)

    harness = SimpleNamespace(
        create_namespace=lambda: nullcontext(ns.settings), run_system=run_system
    )
    monkeypatch.setattr(latency, "check_result", lambda *_: None)
    monkeypatch.setattr(os, "sync", lambda: None)

    _, p99 = latency.measure_latency(harness, "slow to start", workload, records, 1000)

    assert 0 < p99 < delay * 1000 / 2
