"""Tests how throughput is measured and reported."""

import itertools
import os
from types import SimpleNamespace

import pytest

from benchmarks import throughput, variations
from benchmarks.harness import RunningSystem
from benchmarks.workload import Workload

FAKE_PROCESS = SimpleNamespace(pid=os.getpid(), poll=lambda: None)


def measure_rate_from_samples(monkeypatch, *samples):
    """Each sample is (row count, outcome count) out of 1000. Samples are one second apart."""
    samples, seconds, current_sample = iter(samples), itertools.count(), []

    def count_stored():
        current_sample[:] = next(samples)
        return current_sample[0]

    cluster = SimpleNamespace(
        get_topics=lambda: (None, SimpleNamespace(partitions=1)),
        get_end_offsets=lambda *_, **__: {0: current_sample[1]},
    )
    clock = SimpleNamespace(monotonic=lambda: next(seconds), sleep=lambda _: None)
    monkeypatch.setattr(throughput, "Cluster", lambda _: cluster)
    monkeypatch.setattr(throughput, "time", clock)
    settings = SimpleNamespace(outcomes_topic="")
    return throughput.measure_rate(RunningSystem(FAKE_PROCESS, count_stored, 0), settings, 1000)[0]


def test_rows_stored_before_timing_starts_are_excluded(monkeypatch):
    assert measure_rate_from_samples(monkeypatch, (0, 0), (200, 0), (1000, 1000)) == 800


def test_outcomes_without_rows_count_as_half_processed(monkeypatch):
    assert measure_rate_from_samples(monkeypatch, (0, 0), (0, 200), (1000, 1000)) == 900


def test_single_batch_run_has_rate_zero(monkeypatch):
    assert measure_rate_from_samples(monkeypatch, (0, 0), (1000, 1000)) == 0


def test_ratio_divides_medians_and_range_compares_rates_of_the_same_round():
    text = throughput.format_ratio([100, 300, 200], [25, 100, 160])

    assert text == "2.00x (rounds 1.25x to 4.00x)"


def test_too_short_variation_run_exits_with_hint(monkeypatch):
    monkeypatch.setattr(variations, "run_standard", lambda *_, **__: (0.0, 0))

    with pytest.raises(SystemExit, match="increase --orders"):
        variations.compare_variations(None, Workload(), [], 1)
