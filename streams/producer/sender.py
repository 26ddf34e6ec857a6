"""Produces decisions to their lanes' partitions, for `send`, the outbox and the commands."""

import time
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Self

from msgspec import Struct

from ...schemas.errors import InputError, UnavailableError
from ..kafka.clients import get_lane_partition
from ..kafka.cluster import Cluster
from ..kafka.configuration import require_configuration
from ..kafka.reader import Message
from ..kafka.writer import JSON_HEADERS, Headers, LogWriter, Record
from ..runtime.timeouts import WaitTimeout
from ..settings import Settings
from .outcome_matcher import OutcomeSequence, collect_outcomes

_MAX_IN_FLIGHT = 50_000
_MAX_BYTES_IN_FLIGHT = 32 * 1024 * 1024
_LINGER_MS = 25
"""The maximum time for which a decision is buffered when no further input arrives."""
_OUTCOME_START_TTL_SECONDS = 1


class Position(Struct, array_like=True, gc=False):
    """Locates a record in the decisions topic."""

    partition: int
    offset: int
    outcome_start_offset: int
    """The record's outcome is at this offset of the outcomes topic, or later."""


class Sender:
    """Waits for Kafka's acknowledgements on exit from its `with` block, even after `InputError`.

    After any other error, call `abandon` and create a new sender.
    """

    def __init__(
        self,
        settings: Settings,
        deadline: WaitTimeout,
        *,
        track_offsets: bool = False,
        on_acknowledged: Callable[[Message], None] | None = None,
        linger_ms: int = _LINGER_MS,
    ) -> None:
        """`track_offsets` enables `wait_for_outcomes` and `take_positions`.

        If `track_offsets` is False, `on_acknowledged` receives each acknowledged record.
        """
        self.cluster = cluster = Cluster(settings)
        self.configuration = configuration = require_configuration(cluster)
        self.sent_count = self._bytes_since_flush = 0
        self._deadline, self._is_tracking = deadline, track_offsets
        self._record_partitions = array("H")
        self._offsets = offsets = [array("q") for _ in range(configuration.partitions)]
        self._outcome_starts: dict[int, int] = {}
        self._outcome_starts_expiry = 0.0

        # A bound method would create a reference cycle, which delays the producer's destruction.
        def record_offset(message: Message) -> None:
            offsets[message.partition()].append(message.offset())

        callback = record_offset if track_offsets else on_acknowledged
        self._writer = LogWriter(settings, settings.decisions_topic, callback, linger_ms)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, *_: object) -> None:
        try:
            if error is None or isinstance(error, InputError):
                self.flush()
        finally:
            self.abandon()

    def send(self, records: Iterable[tuple[str, bytes]], *, is_json: bool = False) -> None:
        """Sends (lane, value) pairs. Blocks while too many records or bytes are in flight."""
        self.enqueue(records, is_json=is_json)
        self._apply_backpressure()

    def send_to_partition(
        self, partition_id: int, value: bytes, headers: Headers | None = None
    ) -> None:
        """Sends a record that has no lane. The partition can be one that no lane maps to."""
        self._offsets += [array("q") for _ in range(len(self._offsets), partition_id + 1)]
        self._bytes_since_flush += len(value)
        if self._is_tracking:
            self._record_partitions.append(partition_id)
        self._write_records({partition_id: [(None, value)]}, headers)
        self._apply_backpressure()

    def enqueue(self, records: Iterable[tuple[str, bytes]], *, is_json: bool = False) -> None:
        """Queues (lane, value) pairs without backpressure. The caller must flush or drain."""
        if not self._record_partitions and time.monotonic() > self._outcome_starts_expiry:
            # A stale start offset is correct, but makes the reader scan more outcomes.
            self._outcome_starts = {}
            self._outcome_starts_expiry = time.monotonic() + _OUTCOME_START_TTL_SECONDS
        records_by_partition: dict[int, list[Record]] = defaultdict(list)
        partition_by_lane: dict[str, int] = {}
        for record in records:
            if (lane := record[0]) not in partition_by_lane:
                partition_by_lane[lane] = get_lane_partition(lane, self.configuration.partitions)
            partition_id = partition_by_lane[lane]
            records_by_partition[partition_id].append(record)
            self._bytes_since_flush += len(record[1])
            if self._is_tracking:
                self._record_partitions.append(partition_id)
        self._write_records(records_by_partition, JSON_HEADERS if is_json else None)

    def drain(self, max_in_flight: int = 0) -> int:
        """Waits until at most `max_in_flight` records are unacknowledged, and returns 0.

        If the deadline expires first, the method returns the number of unacknowledged records.
        """
        if not max_in_flight:
            self._bytes_since_flush = 0
        self._deadline.record_progress()
        in_flight = self._writer.drain(0)
        while in_flight > max_in_flight or self._writer.has_deferred_records:
            previous_in_flight, in_flight = in_flight, self._writer.drain(0.1, max_in_flight)
            if in_flight < previous_in_flight:
                self._deadline.record_progress()
            elif self._deadline.has_expired():
                return in_flight
        return 0

    def flush(self, max_in_flight: int = 0) -> None:
        """Calls `drain`, and raises `UnavailableError` if the deadline expires."""
        if in_flight := self.drain(max_in_flight):
            raise UnavailableError(
                f"Kafka has not acknowledged {in_flight:,} of {self.sent_count:,} decisions; "
                "resend all decisions, because duplicates have no effect"
            )

    def abandon(self) -> None:
        """Discards the records that have not been sent."""
        self._writer.abandon()

    def take_positions(self) -> list[Position | None]:
        """Returns the positions of the records queued since the last call.

        The position of an unacknowledged record is None.
        """
        starts, partition_ids = self._outcome_starts, self._record_partitions
        offsets = {partition: iter(self._offsets[partition]) for partition in set(partition_ids)}
        positions: list[Position | None] = [None] * len(partition_ids)
        for index, partition in enumerate(partition_ids):
            if (offset := next(offsets[partition], None)) is not None:
                positions[index] = Position(partition, offset, starts[partition])
        self._record_partitions = array("H")
        for partition in offsets:
            del self._offsets[partition][:]
        return positions

    def wait_for_outcomes(self, max_wait_seconds: int = 0) -> OutcomeSequence:
        """Returns the outcomes of all sent records. `max_wait_seconds` extends the deadline."""
        self.flush()
        self._deadline.seconds += max_wait_seconds
        partition_ids, starts = self._record_partitions, self._outcome_starts
        return collect_outcomes(self.cluster, partition_ids, self._offsets, starts, self._deadline)

    def _apply_backpressure(self) -> None:
        self.flush(0 if self._bytes_since_flush > _MAX_BYTES_IN_FLIGHT else _MAX_IN_FLIGHT)

    def _write_records(
        self, records_by_partition: dict[int, list[Record]], headers: Headers | None
    ) -> None:
        if self._is_tracking:
            self._fetch_outcome_starts(records_by_partition)
        for partition_id, partition_records in records_by_partition.items():
            self._writer.write(partition_id, partition_records, headers)
            self.sent_count += len(partition_records)

    def _fetch_outcome_starts(self, partition_ids: Collection[int]) -> None:
        """Reads the outcomes topic's end offsets. Must run before any write to `partition_ids`."""
        if missing_partitions := sorted(set(partition_ids) - self._outcome_starts.keys()):
            topic = self.cluster.settings.outcomes_topic
            self._outcome_starts |= self.cluster.get_end_offsets(topic, missing_partitions)
