"""The interval between batches grows with the load, and is limited while a caller waits."""

from contextlib import nullcontext

import pytest

from orderlane.streams.producer.outbox.commits import GroupCommitter
from orderlane.streams.producer.outbox.pacing import BatchPacer
from orderlane.streams.producer.receipts import ReceiptRegistry


@pytest.mark.parametrize(
    ("row_count", "write_seconds", "has_waiter", "expected_interval", "expects_saturation"),
    [
        (1, 0, False, 0.001, False),
        (500, 0, False, 0.04, False),
        (1, 0.02, False, 0.06, False),
        (1, 0.1, False, 0.12, True),
        (1, 0.1, True, 0.04, True),
        (1000, 0.1, False, 0, True),
    ],
)
def test_the_interval_depends_on_the_writes_since_the_batch_started(
    row_count, write_seconds, has_waiter, expected_interval, expects_saturation
):
    committer, receipts = GroupCommitter(lambda _: None), ReceiptRegistry(lambda _: None)
    pacer, (_, [receipt]) = BatchPacer(committer, receipts), receipts.create_receipts(["op"])
    committer.write_seconds = 100
    pacer.start_interval()
    committer.write_seconds += write_seconds

    with receipts.register_waiter(receipt, needs_outcome=False) if has_waiter else nullcontext():
        assert pacer.get_interval(row_count) == pytest.approx(expected_interval)
    assert pacer.is_saturated() == expects_saturation
