"""Adapts the number of records per batch to the speed of the database."""

INITIAL_RECORDS = 2000
MIN_RECORDS = 100
_GROWTH_FACTOR = 4
_LEASE_FRACTION = 0.4
"""The share of the lease that a commit may take. Reading and publishing also delay the renewal."""


class BatchLimit:
    """The limit starts low and grows with each commit, so batches commit between faults."""

    def __init__(self, max_records: int, lease_seconds: float) -> None:
        self._max_records = max_records
        self._target_seconds = lease_seconds * _LEASE_FRACTION
        self.records = min(INITIAL_RECORDS, max_records)

    def record_commit(self, record_count: int, seconds: float, loaded_count: int = 0) -> None:
        """Moves the limit towards the record count that commits in the target time.

        `loaded_count` orders were not cached. Each needs about as much memory as a record.
        """
        # A short, quick batch says nothing about the cost of a full one.
        if seconds <= self._target_seconds and record_count < self.records // 2:
            return
        target_count = record_count * self._target_seconds / seconds
        max_count = self._max_records * record_count / max(record_count + loaded_count, 1)
        self._set_records(min(target_count, max_count, self.records * _GROWTH_FACTOR))

    def record_failure(self) -> None:
        self._set_records(min(self.records // 2, INITIAL_RECORDS))

    def _set_records(self, record_count: float) -> None:
        self.records = min(max(int(record_count), MIN_RECORDS), self._max_records)
