import pytest

from orderlane.streams.processor.batch_limit import BatchLimit


def run_full_batches(limit, count, seconds_per_record, fixed_seconds=0.0):
    sizes = []
    for _ in range(count):
        sizes.append(limit.records)
        limit.record_commit(limit.records, fixed_seconds + limit.records * seconds_per_record)
    return sizes


@pytest.mark.parametrize(
    ("seconds_per_record", "expected_sizes"),
    [
        (2**-17, [2000, 8000, 32_000, 60_000, 60_000]),
        (2**-13, [2000, 8000, 32_000, 32_768, 32_768]),
        (2**-8, [2000, 1024, 1024, 1024, 1024]),
        (1, [2000, 100, 100, 100, 100]),
    ],
)
def test_the_limit_converges_without_oscillating(seconds_per_record, expected_sizes):
    limit = BatchLimit(max_records=60_000, lease_seconds=10)

    assert run_full_batches(limit, 5, seconds_per_record) == expected_sizes


def test_a_short_batch_changes_the_limit_only_if_it_is_slow():
    limit = BatchLimit(max_records=60_000, lease_seconds=10)

    limit.record_commit(10, 1)
    assert limit.records == 2000
    limit.record_commit(900, 8)
    assert limit.records == 450


def test_failures_reset_and_then_halve_the_limit():
    limit = BatchLimit(max_records=60_000, lease_seconds=10)
    run_full_batches(limit, 5, 0, fixed_seconds=0.1)
    sizes = []

    for _ in range(7):
        limit.record_failure()
        sizes.append(limit.records)

    assert sizes == [2000, 1000, 500, 250, 125, 100, 100]


def test_loaded_orders_count_against_the_maximum():
    limit = BatchLimit(max_records=60_000, lease_seconds=10)
    run_full_batches(limit, 5, 0, fixed_seconds=0.1)

    limit.record_commit(60_000, 0.1, loaded_count=30_000)
    assert limit.records == 40_000
    limit.record_commit(40_000, 0.1)
    assert limit.records == 60_000
