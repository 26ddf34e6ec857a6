"""Publishes committed outcomes and tracks which batches can be deleted from the outbox."""

from collections.abc import Collection, Iterable

from ...projector.storage.outbox import OutcomeBatch, OutcomeBatchId
from ..kafka.writer import LogWriter
from ..settings import Settings

MAX_UNACKNOWLEDGED_OUTCOMES = 100_000
MAX_UNACKNOWLEDGED_BYTES = 32 * 1024 * 1024
_MAX_UNACKNOWLEDGED_BATCHES = 500


class OutcomePublisher:
    def __init__(self, settings: Settings) -> None:
        self._writer = LogWriter(settings, settings.outcomes_topic)
        self._unacked_sizes: dict[OutcomeBatchId, int] = {}
        """The outcome count of each unacknowledged batch."""
        self._outcome_count = self._byte_count = 0
        self.acknowledged: set[OutcomeBatchId] = set()
        """The acknowledged batches. The writer removes each id after deleting its outbox row."""

    @property
    def is_busy(self) -> bool:
        return bool(self._unacked_sizes or self.acknowledged)

    @property
    def is_congested(self) -> bool:
        """True if the worker must pause until the broker acknowledges the in-flight outcomes."""
        return (
            self._outcome_count > MAX_UNACKNOWLEDGED_OUTCOMES
            or self._byte_count > MAX_UNACKNOWLEDGED_BYTES
            or len(self._unacked_sizes) > _MAX_UNACKNOWLEDGED_BATCHES
        )

    def publish(self, batches: Iterable[OutcomeBatch]) -> None:
        for batch in batches:
            self._writer.write(batch.kafka_partition, batch.outcomes)
            self._unacked_sizes[batch.kafka_partition, batch.last_sequence] = batch.size
            self._outcome_count += batch.size
            self._byte_count += batch.uncompressed_bytes

    def drain(self, timeout: float) -> bool:
        """Returns True if all outcomes are acknowledged. Raises `SendError` on a rejection."""
        if self._writer.drain(timeout):
            return False
        self.acknowledged.update(self._unacked_sizes)
        self._unacked_sizes.clear()
        self._outcome_count = self._byte_count = 0
        return True

    def count_in_flight(self, partition: int) -> int:
        return sum(size for key, size in self._unacked_sizes.items() if key[0] == partition)

    def discard_partitions(self, partitions: Collection[int]) -> None:
        """Stops tracking `partitions`. The next owner publishes and deletes their outbox rows."""
        for batch_id in {*self._unacked_sizes, *self.acknowledged}:
            if batch_id[0] in partitions:
                self._unacked_sizes.pop(batch_id, None)
                self.acknowledged.discard(batch_id)

    def close(self) -> None:
        """Discards the unacknowledged outcomes, which remain in the outbox."""
        self._writer.abandon()
