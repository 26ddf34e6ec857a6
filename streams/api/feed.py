"""Follows the outcomes topic for one API worker, and passes each outcome to the event loop once."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from threading import Event, Semaphore
from typing import NamedTuple

from ...schemas.errors import OrderlaneError
from ...schemas.outcome import OutcomeHead, decode_outcome_head
from ..consumer import start_offsets
from ..kafka.cluster import Cluster
from ..kafka.continuity import CHECK_SECONDS, ContinuousReader, RecordId
from ..kafka.deduplication import filter_first_appearances
from ..kafka.reader import Message, PositionLost, get_append_time
from ..kafka.topics import require_topics

_MAX_QUEUED_READS = 4
_RETRY_SECONDS = 1
_PROBE_SECONDS = 0.5

type FeedRecord = tuple[OutcomeHead, Message]

log = logging.getLogger("orderlane")


class FeedPosition(NamedTuple):
    offset: int
    """The next offset to read."""
    sequence: int
    """The highest sequence before `offset`. A republished outcome does not exceed it."""
    append_time: int
    """The append time of the record before `offset`, or 0. A restored log has a different one."""


def get_position_after(message: Message, sequence: int) -> FeedPosition:
    return FeedPosition(message.offset() + 1, sequence, get_append_time(message))


def get_previous_records(positions: Mapping[int, FeedPosition]) -> dict[int, RecordId]:
    return {
        partition: RecordId(position.offset - 1, position.append_time)
        for partition, position in positions.items()
        if position.offset and position.append_time
    }


def iterate_new_records(messages: Iterable[Message], sequence: int) -> Iterator[FeedRecord]:
    records = ((decode_outcome_head(message.value()), message) for message in messages)
    return ((head, message) for head, message, _ in filter_first_appearances(records, sequence))


class OutcomeFeed:
    """`positions`, `topic_id` and `reset_count` are written only on the event loop."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._queue_slots = cluster, Semaphore(_MAX_QUEUED_READS)
        self.topic_id, self.positions = self._read_end_positions()
        self._read_topic_id, self._read_positions = self.topic_id, dict(self.positions)
        self.reset_count = 0
        self.error: str | None = None
        self.on_records: list[Callable[[int, list[FeedRecord]], None]] = []
        self.on_gap: list[Callable[[], None]] = []
        """Called when the sequences of the latest records show that the log has lost outcomes."""
        self.on_reset: list[Callable[[], None]] = []
        """Called when the log was replaced, so that earlier positions are invalid."""

    def run(self, loop: asyncio.AbstractEventLoop, stop: Event) -> None:
        """Reads until `stop` is set, and retries after every error."""
        is_position_lost = False
        while not stop.is_set():
            try:
                if is_position_lost:
                    self._read_topic_id, self._read_positions = self._read_end_positions()
                    arguments = self._read_topic_id, dict(self._read_positions)
                    self._call_on_loop(loop, stop, self._reset_positions, *arguments)
                    is_position_lost = False
                self._follow_topic(loop, stop)
            except OrderlaneError as error:
                log.warning("cannot read the outcomes: %s; retrying", error)
                self.error = str(error)
                is_position_lost |= isinstance(error, PositionLost)
                stop.wait(_RETRY_SECONDS)

    def _follow_topic(self, loop: asyncio.AbstractEventLoop, stop: Event) -> None:
        cluster, positions = self._cluster, self._read_positions
        self._check_topic_id()
        next_check_at = time.monotonic() + CHECK_SECONDS
        with ContinuousReader(cluster, cluster.settings.outcomes_topic) as reader:
            offsets = {partition: position.offset for partition, position in positions.items()}
            reader.start(offsets, get_previous_records(positions))
            while not stop.is_set():
                for partition, fetched in reader.read(0.1).items():
                    if messages := fetched.messages:
                        sequence = positions[partition].sequence
                        records = list(iterate_new_records(messages, sequence))
                        sequence = records[-1][0].sequence if records else sequence
                        position = positions[partition] = get_position_after(messages[-1], sequence)
                        self._call_on_loop(loop, stop, self._dispatch, partition, records, position)
                self.error = None
                if time.monotonic() > next_check_at:
                    # A consumer reports no error if its topic is recreated.
                    if cluster.is_serving_topics(_PROBE_SECONDS):
                        self._check_topic_id()
                    next_check_at = time.monotonic() + CHECK_SECONDS

    def _check_topic_id(self) -> None:
        topic, expected_id = self._cluster.settings.outcomes_topic, self._read_topic_id
        if (actual_id := require_topics(self._cluster)[1].id) != expected_id:
            problem = f"topic {topic} has id {actual_id}, expected {expected_id}"
            raise PositionLost(f"{problem}: it was deleted and recreated")

    def _read_end_positions(self) -> tuple[str, dict[int, FeedPosition]]:
        cluster = self._cluster
        topic_id = require_topics(cluster)[1].id
        end_offsets = start_offsets.resolve_start_offsets(cluster, "latest")
        records = start_offsets.read_previous_records(cluster, end_offsets)
        return topic_id, {
            partition: FeedPosition(
                offset,
                start_offsets.read_sequence_before(cluster, partition, offset),
                records[partition].append_time if partition in records else 0,
            )
            for partition, offset in end_offsets.items()
        }

    def _call_on_loop[*Arguments](
        self,
        loop: asyncio.AbstractEventLoop,
        stop: Event,
        function: Callable[[*Arguments], None],
        *arguments: *Arguments,
    ) -> None:
        """Blocks while the loop is behind, so that memory stays bounded."""

        def call_function() -> None:
            self._queue_slots.release()
            function(*arguments)

        while not (self._queue_slots.acquire(timeout=0.1) or stop.is_set()):
            pass
        with suppress(RuntimeError):  # The loop is closed.
            loop.call_soon_threadsafe(call_function)

    def _dispatch(self, partition: int, records: list[FeedRecord], position: FeedPosition) -> None:
        has_gap = position.sequence - self.positions[partition].sequence > len(records)
        self.positions[partition] = position
        for on_gap in self.on_gap if has_gap else ():
            on_gap()
        for on_records in self.on_records:
            on_records(partition, records)

    def _reset_positions(self, topic_id: str, positions: dict[int, FeedPosition]) -> None:
        self.topic_id, self.positions = topic_id, positions
        self.reset_count += 1
        for callback in self.on_reset:
            callback()
