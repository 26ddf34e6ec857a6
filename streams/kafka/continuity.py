"""Detects a log that was truncated and refilled, as by a restore or an unclean leader election.

Such a log keeps its topic id and can grow past a reader's position, so id and offset checks pass.
This module instead compares the append time of the last record that the reader received.
"""

import time
from collections.abc import Collection, Mapping
from itertools import pairwise
from typing import NamedTuple

from ...schemas.errors import UnavailableError
from . import reader
from .cluster import Cluster
from .reader import FetchedRecords, LogReader, Message, PositionLost, get_append_time

CHECK_SECONDS = 5
_PROBE_SECONDS = 0.5
_MAX_GAP_MICROS = 200_000
"""Records appended within this interval are from the same log: replacing a log takes longer."""


class RecordId(NamedTuple):
    offset: int
    append_time: int


type RecordIds = Mapping[int, RecordId]
"""One record id for each partition."""


def get_record_id(message: Message) -> RecordId:
    return RecordId(message.offset(), get_append_time(message))


def find_replaced_partitions(cluster: Cluster, topic: str, records: RecordIds) -> set[int]:
    """Returns the partitions whose log no longer has the record that `records` identifies.

    A record that was deleted from the start of the log cannot be compared, and is ignored.
    """
    # An append time of 0 denotes a timestamp that the broker did not assign.
    records = {partition: record for partition, record in records.items() if record.append_time}
    times = {partition: record.append_time for partition, record in records.items()}
    first_offsets = cluster.find_offsets(topic, times)
    later_times = {partition: append_time + 1000 for partition, append_time in times.items()}
    later_offsets = cluster.find_offsets(topic, later_times)
    end_offsets = cluster.get_end_offsets(topic, records, committed=False)
    offsets = {}
    for partition, (offset, _) in records.items():
        later_offset = later_offsets.get(partition, end_offsets[partition])
        if not first_offsets.get(partition, offset + 1) <= offset < later_offset:
            offsets[partition] = offset
    # The time index is inconclusive if brokers' clocks differ, so read the remaining records.
    start_offsets = cluster.get_start_offsets(topic, offsets)
    lost_ids = {partition for partition in offsets if offsets[partition] >= end_offsets[partition]}
    offsets = {
        partition: offset
        for partition, offset in offsets.items()
        if start_offsets[partition] <= offset < end_offsets[partition]
    }
    actual_times = reader.read_append_times(cluster.settings, topic, offsets)
    return lost_ids | {
        partition for partition in offsets if actual_times.get(partition) != times[partition]
    }


class ContinuousReader(LogReader):
    """Raises `PositionLost` instead of returning records of a log that was replaced mid-read."""

    def __init__(self, cluster: Cluster, topic: str, *, raise_unreadable: bool = True) -> None:
        super().__init__(cluster.settings, topic, raise_unreadable=raise_unreadable)
        self._cluster = cluster
        self._last_records: dict[int, RecordId] = {}
        self._unverified_partitions: set[int] = set()
        self._next_check_at = 0.0

    def start(self, offsets: Mapping[int, int], last_records: RecordIds | None = None) -> None:
        """`last_records` identifies the record that preceded each offset, where that is known."""
        super().start(offsets)
        self._last_records.update(last_records or {})
        self._unverified_partitions.update(last_records or {})

    def stop(self, partitions: Collection[int]) -> None:
        for partition in partitions:
            self._last_records.pop(partition, None)
            self._unverified_partitions.discard(partition)
        super().stop(partitions)

    def read(self, timeout: float, limit: int = reader.MAX_RECORDS) -> dict[int, FetchedRecords]:
        fetched_by_partition = super().read(timeout, limit)
        records_to_verify = {}
        for partition, fetched in fetched_by_partition.items():
            if fetched.messages:
                if record := self._find_record_to_verify(partition, fetched.messages):
                    records_to_verify[partition] = record
                self._last_records[partition] = get_record_id(fetched.messages[-1])
        if records_to_verify:
            self._verify_records(records_to_verify)
        if time.monotonic() > self._next_check_at:
            # Skip the check during a broker outage, so that `read` does not block.
            if self._last_records and self._cluster.is_serving_topics(_PROBE_SECONDS):
                self._verify_records(self._last_records)
            self._next_check_at = time.monotonic() + CHECK_SECONDS
        return fetched_by_partition

    def _find_record_to_verify(self, partition: int, messages: list[Message]) -> RecordId | None:
        """Returns the only record after which the log may have been replaced, or None.

        If there are several such records, this method verifies them by a scan and returns None.
        """
        previous_record = self._last_records.get(partition) or get_record_id(messages[0])
        candidates = {previous_record} if partition in self._unverified_partitions else set()
        self._unverified_partitions.discard(partition)
        if _is_gap(previous_record.append_time, get_append_time(messages[-1])):
            for record, next_record in pairwise([previous_record, *map(get_record_id, messages)]):
                if _is_gap(record.append_time, next_record.append_time):
                    candidates.add(record)
        if len(candidates) > 1:
            self._verify_records_by_scan(partition, candidates)
            return None
        return next(iter(candidates), None)

    def _verify_records(self, records: RecordIds) -> None:
        if replaced_ids := find_replaced_partitions(self._cluster, self.topic, records):
            raise self._create_error(min(replaced_ids), records[min(replaced_ids)])

    def _verify_records_by_scan(self, partition: int, records: set[RecordId]) -> None:
        """Verifies all `records` of `partition` in a single scan."""
        start = max(min(records).offset, self._cluster.get_start_offset(self.topic, partition))
        end = min(max(records).offset + 1, self._cluster.get_end_offset(self.topic, partition))
        missing_records = {record for record in records if record.offset >= start}
        chunks = reader.scan_partition(self._cluster.settings, self.topic, partition, start, end)
        for messages in chunks:
            missing_records.difference_update(map(get_record_id, messages))
        if missing_records:
            raise self._create_error(partition, min(missing_records))

    def _create_error(self, partition: int, record: RecordId) -> UnavailableError:
        return PositionLost(
            f"topic {self.topic} partition {partition} no longer has the record that was read at "
            f"offset {record.offset}: the log was truncated, or restored from an older backup"
        )


def _is_gap(earlier_time: int, later_time: int) -> bool:
    return not 0 <= later_time - earlier_time <= _MAX_GAP_MICROS
