"""Delays the leader's next batch, because each batch has two commits that contend with `submit`."""

import time

from ..forks import PipeEvent
from ..receipts import ReceiptRegistry
from .commits import GroupCommitter

_FULL_BATCH_ROWS = 1000
"""A batch of this size amortizes its commits, so the next batch starts immediately."""
_INTERVAL_SECONDS_PER_ROW = 0.001
_INTERVAL_PER_WRITE_SECOND = 3
"""The interval keeps growing while this process spends over a third of its time storing rows."""
MAX_INTERVAL_SECONDS = 0.04
MAX_SATURATED_INTERVAL_SECONDS = 0.12
"""This limit applies while this process submits continuously and no caller waits for a receipt."""


class BatchPacer:
    """Computes the interval from the start of one batch to the start of the next."""

    def __init__(self, committer: GroupCommitter, receipts: ReceiptRegistry) -> None:
        self._committer, self._receipts = committer, receipts
        self._started_at = self._initial_write_seconds = 0.0
        self.skip_event = PipeEvent()
        """Setting this event ends the current interval, or else the next one."""

    def start_interval(self) -> None:
        self._started_at = time.monotonic()
        self._initial_write_seconds = self._committer.write_seconds

    def wait_for_interval(self, row_count: int) -> None:
        """Blocks until the next batch is due. `row_count` is the size of the current batch."""
        while (delay := self._started_at + self.get_interval(row_count) - time.monotonic()) > 0:
            if self.skip_event.wait(min(delay, MAX_INTERVAL_SECONDS)):
                break
        self.skip_event.clear()

    def get_interval(self, row_count: int) -> float:
        if row_count >= _FULL_BATCH_ROWS:
            return 0
        # `row_count` includes other processes' rows, whose write time is unknown.
        min_interval = min(row_count * _INTERVAL_SECONDS_PER_ROW, MAX_INTERVAL_SECONDS)
        has_waiters = self._receipts.has_waiters(is_resolved=False)
        max_interval = MAX_INTERVAL_SECONDS if has_waiters else MAX_SATURATED_INTERVAL_SECONDS
        return min(max(self._get_write_interval(), min_interval), max_interval)

    def is_saturated(self) -> bool:
        """Returns whether this interval's writes took long enough to reach the higher limit."""
        return self._get_write_interval() >= MAX_SATURATED_INTERVAL_SECONDS

    def _get_write_interval(self) -> float:
        write_seconds = self._committer.write_seconds - self._initial_write_seconds
        return write_seconds * _INTERVAL_PER_WRITE_SECOND
