"""Collects the served partitions' records into batches, and reads ahead during a backlog."""

import time
from collections.abc import Collection

from ...projector.rules.batch import PartitionWork
from ...projector.storage.partitions import Partition
from ...schemas.messages.entries import Entry, Operation
from ..kafka.cluster import Cluster
from ..kafka.continuity import ContinuousReader
from ..kafka.reader import MAX_RECORDS
from ..kafka.registry import Registry
from .halts import get_last_record
from .record_decoder import EntryDecoder

MAX_BATCH = 100_000
"""A batch updates each order and balance once, so a larger batch costs less per record."""
MAX_BATCH_BYTES = 7 * 1024 * 1024
_ID_BYTES = 50
"""The part of each record that `MAX_BATCH_BYTES` omits, since `MAX_BATCH` bounds its memory."""
_DETAILS_BYTES = 200
"""The extra size of a decision with details, which needs far more memory, even on a later edge."""
_READ_AHEAD_FRACTION = 0.5
"""The share of the next batch that may be in memory beside the batch that is being committed."""
_READ_AHEAD_STEP = 500
"""The records to decode before checking whether PostgreSQL has responded."""


class BatchReader:
    def __init__(self, cluster: Cluster, registry: Registry | None) -> None:
        topic = cluster.settings.decisions_topic
        self._reader = ContinuousReader(cluster, topic, raise_unreadable=False)
        self._registry = registry
        self._sources: dict[int, tuple[Partition, EntryDecoder]] = {}
        self._batches: dict[int, PartitionWork] = {}
        self._record_count = self._byte_count = self._read_ahead_limit = 0
        self._read_ahead_error: Exception | None = None
        self.read_ahead_seconds = 0.0
        """The total time spent in `read_ahead`."""

    def start(self, partition: Partition) -> None:
        partition_id, last_record = partition.kafka_partition, get_last_record(partition)
        self._sources[partition_id] = partition, EntryDecoder(partition, self._registry)
        offsets = {partition_id: partition.next_offset}
        self._reader.start(offsets, last_record and {partition_id: last_record})

    def stop(self, partition_ids: Collection[int]) -> None:
        """Stops reading the partitions, and discards their records that were read ahead."""
        for partition_id in partition_ids:
            self._sources.pop(partition_id, None)
            self._batches.pop(partition_id, None)
        self._reader.stop(partition_ids)

    def close(self) -> None:
        self._reader.consumer.close()

    def get_unreadable_causes(self) -> dict[int, str]:
        """Returns why each partition is unreadable, once its earlier records have been returned."""
        causes = self._reader.unreadable_causes.items()
        return {key: cause for key, cause in causes if key not in self._batches}

    def read_batch(self, timeout: float, limit: int) -> dict[int, PartitionWork]:
        """Reads the available records, up to `limit`, so the batch size grows with the load.

        The batch includes every record that was read ahead, even if `limit` has since fallen.
        """
        if self._read_ahead_error:
            raise self._read_ahead_error
        has_more = True
        while has_more and self._record_count < limit and self._byte_count < MAX_BATCH_BYTES:
            step = min(limit - self._record_count, MAX_RECORDS)
            has_more = self._read_records(0 if self._batches else timeout, step)
        # Without a backlog, the next batch has too few records to be worth decoding early.
        self._read_ahead_limit = int(limit * _READ_AHEAD_FRACTION) if has_more else 0
        batches, self._batches = self._batches, {}
        self._record_count = self._byte_count = 0
        return batches

    def read_ahead(self) -> bool:
        """Decodes some records of the next batch. Returns whether more should be decoded.

        This method runs inside a transaction, so its error is raised by the next `read_batch`.
        """
        step = min(self._read_ahead_limit - self._record_count, _READ_AHEAD_STEP)
        if step <= 0 or self._byte_count > MAX_BATCH_BYTES * _READ_AHEAD_FRACTION:
            return False
        start_time = time.monotonic()
        try:
            return self._read_records(0, step)
        except Exception as error:
            self._read_ahead_error, self._read_ahead_limit = error, 0
            return False
        finally:
            self.read_ahead_seconds += time.monotonic() - start_time

    def _read_records(self, timeout: float, limit: int) -> bool:
        """Adds up to `limit` records to the next batch. Returns whether there were that many."""
        initial_count = self._record_count
        for partition_id, fetched in self._reader.read(timeout, limit).items():
            (partition, decoder), messages = self._sources[partition_id], fetched.messages
            if messages or (fetched.end or 0) > partition.next_offset:
                batch = self._batches.setdefault(partition_id, PartitionWork(partition=partition))
                entries = decoder.decode(messages)
                batch.entries += entries
                batch.next_offset = fetched.end or batch.next_offset
                self._record_count += len(messages)
                self._byte_count += sum(map(len, messages)) - _ID_BYTES * len(messages)
                self._byte_count += _DETAILS_BYTES * _count_details(entries)
        return self._record_count - initial_count >= limit


def _count_details(entries: list[Entry]) -> int:
    return len([1 for entry in entries if type(entry) is Operation and entry.decision.details])
