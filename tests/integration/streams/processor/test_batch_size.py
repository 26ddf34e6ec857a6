"""A worker whose connection drops on every large batch makes progress with smaller batches."""

import pytest

from orderlane.projector.writer import batch_writer
from orderlane.schemas.errors import UnavailableError
from tests.support.decisions import set_courier
from tests.support.fault_injection import drop_namespace_schema, read_projected_rows


def fail_batches_above(size, max_failures):
    """Fails each batch larger than `size`, and fails the test after `max_failures` such batches."""
    failed_sizes = []

    def fail_large_batch(_, batches):
        if (count := sum(len(batch.entries) for batch in batches)) > size:
            failed_sizes.append(count)
            if len(failed_sizes) > max_failures:
                pytest.fail(f"the worker kept retrying with batch sizes {failed_sizes}")
            raise UnavailableError("PostgreSQL: the connection is lost")

    return batch_writer.BEFORE_WRITE.inject(fail_large_batch)


def test_a_restore_uses_smaller_batches_after_a_failure(empty_ns):
    empty_ns.init(1)
    empty_ns.send_and_process([set_courier() for _ in range(400)])
    rows_before = read_projected_rows(empty_ns)
    drop_namespace_schema(empty_ns)
    empty_ns.init(1)

    with fail_batches_above(300, max_failures=12):
        empty_ns.process()

    assert read_projected_rows(empty_ns) == rows_before


def test_a_new_worker_commits_a_small_batch_before_it_tries_a_large_one(empty_ns):
    empty_ns.init(1)
    empty_ns.send_and_process([set_courier() for _ in range(6000)])
    drop_namespace_schema(empty_ns)
    empty_ns.init(1)

    with fail_batches_above(3000, max_failures=0), pytest.raises(pytest.fail.Exception):
        empty_ns.process()

    assert empty_ns.execute_sql("SELECT next_offset FROM partitions") != [(0,)]
