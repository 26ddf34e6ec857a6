"""The largest valid input stays within a worker's resource limits."""

import time
from dataclasses import replace

import psutil
import pytest

from orderlane import streams
from orderlane.schemas.errors import InputError
from orderlane.schemas.messages.validation import MAX_WAITING
from tests.support.decisions import build_decision, build_decisions
from tests.support.wire import HEADER, encode_as_avro, encode_avro_long

MAX_WORKER_RSS_BYTES = 400_000_000


def measure_worker_peak_rss(ns):
    worker = ns.start_process("process", "--until-idle", "--partitions", "0-1")
    process, peak = psutil.Process(worker.pid), 0
    while worker.poll() is None:
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.005)
    assert worker.returncode == 0
    return peak


@pytest.mark.slow
def test_large_decisions_wait_and_are_released_in_bounded_memory(ns):
    """The decisions total 300 MB uncompressed and are highly compressible."""
    large_fields = {"metadata": {"note": "x" * 250_000}, "wait_seconds": 3600}
    names = [f"o{index}" for index in range(1200)]
    ns.send(build_decision("F-MERCHANT-ACCEPT", name, **large_fields) for name in names)
    ingest_peak = measure_worker_peak_rss(ns)
    ns.send(build_decision("F-SUBMIT", name) for name in names)
    release_peak = measure_worker_peak_rss(ns)

    assert ns.execute_sql("SELECT state, count(*) FROM orders GROUP BY 1") == [("accepted", 1200)]
    assert max(ingest_peak, release_peak) < MAX_WORKER_RSS_BYTES


def test_a_declared_length_or_count_allocates_no_memory_before_its_bytes_are_read(ns):
    """Each declared size, 10**9, is small enough that the allocation would succeed."""
    encoded_value = encode_as_avro(build_decision("F-SUBMIT"))
    prefix_before_lines = encoded_value[: encoded_value.index(b"EUR") + 4]
    prefix_before_metadata = encode_as_avro(build_decision("F-READY"))[:-2]
    ns.produce(
        0,
        [
            start + encode_avro_long(10**9)
            for start in (HEADER, prefix_before_metadata, prefix_before_lines)
        ],
    )

    assert measure_worker_peak_rss(ns) < MAX_WORKER_RSS_BYTES
    assert ns.execute_sql("SELECT reason FROM dead_letters") == [("truncated",)] * 3


def test_at_most_max_waiting_decisions_wait_for_one_order(ns):
    outcomes = ns.send_and_process(
        build_decisions(["F-READY"] * (MAX_WAITING + 1), wait_seconds=3600)
    )

    assert [outcome.status for outcome in outcomes] == ["waiting"] * MAX_WAITING + ["rejected"]
    assert "limit of 256 waiting operations" in outcomes[-1].detail


@pytest.mark.parametrize("password", ["S@ecret", "S@ecret/x", "S@ecret?x"])
def test_a_password_with_an_unescaped_at_sign_is_rejected_and_not_disclosed(empty_ns, password):
    settings = replace(empty_ns.settings, database=f"postgresql://user:{password}@127.0.0.1/name")

    with pytest.raises(InputError, match="%40") as exc_info:
        streams.show("o", settings=settings)

    assert "ecret" not in str(exc_info.value)
