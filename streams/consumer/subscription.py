"""Implements `subscribe`, which calls a handler for each outcome, at least once and in order."""

import asyncio
import logging
import random
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from itertools import chain
from threading import Event

from confluent_kafka import Consumer, KafkaException, TopicPartition
from msgspec.structs import replace

from ...schemas.errors import OrderlaneError, SendError, UnavailableError
from ...schemas.outcome import APPLIED, Outcome, Status
from ..kafka.clients import create_group_consumer, poll_group_events
from ..kafka.cluster import Cluster
from ..kafka.continuity import ContinuousReader
from ..kafka.deduplication import decode_messages, filter_first_appearances
from ..kafka.groups import SUBSCRIBER_GROUP, build_group_id
from ..kafka.reader import Message, PositionLost, get_append_time
from ..runtime.timeouts import get_backoff_seconds
from ..settings import Settings
from .handlers import Handler, check_handler, is_selected, validate_statuses, wait_for_result
from .monitor import SubscriberMonitor
from .positions import (
    RESET_HINT,
    GroupPosition,
    PositionBackup,
    check_group_name,
    commit_group_positions,
    ensure_group,
    get_last_records,
    read_committed_positions,
    repair_positions,
)
from .start_offsets import Start, check_start

type BatchHandler = Callable[[Iterator[Outcome]], None]
"""Consumes an iterator of one partition's outcomes. Each `next` acknowledges the last outcome."""

COMMIT_INTERVAL_SECONDS = 0.1
_BACKUP_INTERVAL_SECONDS = TOPIC_CHECK_SECONDS = 2
MAX_ITERATION_SECONDS = 3
"""The time limit for handler calls between group polls. A member that stops polling is evicted."""

log = logging.getLogger("orderlane")


def subscribe(
    group: str,
    handler: Handler,
    *,
    start: Start | None = None,
    statuses: Collection[Status] = (APPLIED,),
    metrics_port: int | None = None,
    metrics_host: str = "127.0.0.1",
    stop: Event | None = None,
    settings: Settings | None = None,
) -> None:
    """Calls `handler` with each outcome, in partition order, until `stop` is set.

    Duplicates, republished outcomes and historical orders are skipped. If `handler` raises, the
    partition is blocked until a retry of the call succeeds. A crash can repeat a call, so
    pass `outcome.idempotency_key` to external providers. `start` applies only to a group's first
    run. Kafka must be reachable at startup; later outages are retried indefinitely.
    If `metrics_port` is set, /metrics and /healthz are served on that port.
    """
    check_handler(handler)

    def call_handler(outcomes: Iterator[Outcome]) -> None:
        for outcome in outcomes:
            try:
                if (result := handler(outcome)) is not None:
                    wait_for_result(result, runner)
            except Exception as error:
                raise _HandlerError(outcome) from error

    with closing(asyncio.Runner()) as runner:
        run_subscription(
            group, call_handler, start, statuses, metrics_port, metrics_host, stop, settings
        )


def run_subscription(
    group: str,
    handle_batch: BatchHandler,
    start: Start | None,
    statuses: Collection[Status],
    metrics_port: int | None = None,
    metrics_host: str = "127.0.0.1",
    stop: Event | None = None,
    settings: Settings | None = None,
    *,
    monitor: SubscriberMonitor | None = None,
    is_buffered: bool = False,
) -> None:
    """Passes outcomes to `handle_batch`, which must exhaust each iterator unless `stop` is set.

    With `is_buffered`, no outcome of a batch is acknowledged if `handle_batch` raises.
    """
    settings, stop = settings or Settings(), stop or Event()
    if start is not None:
        check_start(start)
    check_group_name(group)
    selected_statuses = validate_statuses(statuses)
    backup = PositionBackup(Cluster(settings), group)
    monitor = monitor or SubscriberMonitor(settings.namespace, group)
    with ExitStack() as stack:
        if metrics_port is not None:
            stack.enter_context(monitor.metrics.serve_http(metrics_host, metrics_port))
        member = _GroupMember(backup, handle_batch, selected_statuses, monitor, is_buffered)
        stack.callback(member.close)
        ensure_group(member.consumer, backup, start)
        member.run(stop)


class RetryLater(Exception):
    """Raised by a `BatchHandler` to pause the partition, and resume it after `delay_seconds`."""

    def __init__(self, delay_seconds: float) -> None:
        self.delay_seconds = delay_seconds


class _HandlerError(Exception):
    """The handler raised `__cause__` for `outcome`."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class _GroupMember:
    """Reads the partitions assigned to one member of a subscriber group, and commits positions."""

    def __init__(
        self,
        backup: PositionBackup,
        handle_batch: BatchHandler,
        statuses: frozenset[str],
        monitor: SubscriberMonitor,
        is_buffered: bool,
    ) -> None:
        self._monitor, self._is_buffered = monitor, is_buffered
        self._backup, self._handle_batch, self._statuses = backup, handle_batch, statuses
        self._cluster, settings = backup.cluster, backup.cluster.settings
        self._topic, self._namespace = settings.outcomes_topic, settings.namespace
        group_id = build_group_id(settings.namespace, SUBSCRIBER_GROUP, backup.group)
        # As in the processor, the group consumer fetches nothing, so no rebalance splits a batch.
        self.consumer = create_group_consumer(settings, {"group.id": group_id})
        self._reader = ContinuousReader(self._cluster, self._topic)
        self._is_position_lost = False
        self._outage: UnavailableError | None = None
        self._gap_error: OrderlaneError | None = None
        """The error for the sequence gap that ended the current batch."""
        self._positions: dict[int, GroupPosition] = {}
        self._handled_sequences: dict[int, int] = {}
        """The last sequence handled in earlier assignments, as a Kafka restore can lose commits."""
        self._pending_assignment: list[int] | None = None
        self._failure_counts: Counter[int] = Counter()
        self._paused_until: dict[int, float] = {}
        self._has_uncommitted_offsets = False
        self._commit_at = self._backup_at = self._check_at = self._probe_at = 0.0

    def run(self, stop: Event) -> None:
        topics = [self._topic]
        self.consumer.subscribe(
            topics, on_assign=self._on_assign, on_revoke=self._on_revoke, on_lost=self._on_lost
        )
        while not stop.is_set():
            try:
                self._run_iteration(stop)
                self._monitor.record_poll(list(self._positions), self._outage)
            except UnavailableError as error:
                log.warning("cannot consume topic %s: %s; retrying", self._topic, error)
                self._monitor.record_poll(list(self._positions), error)
                self._is_position_lost |= isinstance(error, PositionLost)
                # Records fetched by the failed read were discarded, so seek to the positions again.
                self._pending_assignment = self._pending_assignment or list(self._positions)
                stop.wait(1)

    def close(self) -> None:
        self.consumer.close()
        self._reader.consumer.close()
        self._backup.close()

    def _run_iteration(self, stop: Event) -> None:
        self._poll_group()
        self._start_assigned_partitions()
        self._monitor.offsets = {key: entry.offset for key, entry in self._positions.items()}
        for partition, resume_at in list(self._paused_until.items()):
            if time.monotonic() > resume_at:
                del self._paused_until[partition]
                self._seek_to_positions(partition)
        fetched_by_partition = self._reader.read(0.1)
        if not any(fetched.messages for fetched in fetched_by_partition.values()):
            self._probe_broker()
        elif time.monotonic() > self._check_at:
            self._backup.check_topic()
            self._check_at, self._outage = time.monotonic() + TOPIC_CHECK_SECONDS, None
        deadline = time.monotonic() + MAX_ITERATION_SECONDS
        # Handle the smallest batch first, so that a busy partition cannot starve other partitions.
        batches = sorted(fetched_by_partition.items(), key=lambda item: len(item[1].messages))
        for partition, fetched in batches:
            if partition in self._positions and partition not in self._paused_until:
                self._handle_messages(partition, fetched.messages, deadline, stop)
                if time.monotonic() > deadline:
                    self._poll_group()
        self._commit_positions_if_due()

    def _probe_broker(self) -> None:
        """Checks for an outage, which an idle consumer cannot distinguish from an empty topic."""
        if time.monotonic() < self._probe_at:
            return
        if self._cluster.is_serving_topics(TOPIC_CHECK_SECONDS):
            self._outage = None
        elif self._outage is None:
            self._outage = UnavailableError(f"Kafka is unreachable or has no topic {self._topic}")
            log.warning("cannot poll topic %s: %s; retrying", self._topic, self._outage)
        self._probe_at = time.monotonic() + TOPIC_CHECK_SECONDS

    def _poll_group(self) -> None:
        poll_group_events(self.consumer, "join the subscriber group")

    def _handle_messages(
        self, partition: int, messages: list[Message], deadline: float, stop: Event
    ) -> None:
        position = self._positions[partition]
        decoded_messages = decode_messages(messages, self._namespace)
        records = filter_first_appearances(decoded_messages, position.sequence)
        while first_record := next(records, None):
            outcomes = self._iterate_outcomes(partition, chain([first_record], records), stop)
            try:
                self._call_handler(partition, outcomes)
            except _HandlerError as error:
                self._pause_partition(partition, self._record_handler_error(error))
                return
            except RetryLater as retry:
                self._pause_partition(partition, retry.delay_seconds)
                return
            if stop.is_set():
                return
            if (now := time.monotonic()) > self._commit_at:
                self._commit_positions_if_due()
                if now > deadline:
                    self._seek_to_positions(partition)
                    return
        if messages:  # Advance past any republished outcomes at the end of the batch.
            position.offset, self._has_uncommitted_offsets = messages[-1].offset() + 1, True
            position.append_time = get_append_time(messages[-1])

    def _call_handler(self, partition: int, outcomes: Iterator[Outcome]) -> None:
        batch_start, self._gap_error = replace(self._positions[partition]), None
        try:
            self._handle_batch(outcomes)
        except BaseException:
            if self._is_buffered:
                self._positions[partition] = batch_start
            raise
        if self._gap_error:
            raise self._gap_error

    def _iterate_outcomes(
        self, partition: int, records: Iterable[tuple[Outcome, Message, int]], stop: Event
    ) -> Iterator[Outcome]:
        """Yields the selected outcomes and advances the position, until a commit is due.

        An event loop can run this generator, so it must not call Kafka.
        """
        position = self._positions[partition]
        for outcome, message, gap_size in records:
            if stop.is_set():
                return
            if gap_size and (gap_error := self._find_gap_error(outcome, position)):
                # Raising here would make a buffered handler discard the outcomes before the gap.
                self._gap_error = gap_error
                return
            if is_selected(outcome, self._statuses):
                self._monitor.start_call(partition)
                yield outcome
                self._monitor.end_call(partition, has_raised=False)
                if self._failure_counts:
                    self._failure_counts.pop(partition, None)
            position.sequence = outcome.sequence
            position.offset, self._has_uncommitted_offsets = message.offset() + 1, True
            position.append_time = get_append_time(message)
            if time.monotonic() > self._commit_at:
                return

    def _find_gap_error(self, outcome: Outcome, position: GroupPosition) -> OrderlaneError | None:
        earlier_sequence = self._handled_sequences.get(outcome.partition, 0)
        sequence = max(position.sequence, position.lost_sequence, earlier_sequence)
        if sequence and outcome.sequence > sequence + 1:
            return OrderlaneError(
                f"topic {self._topic} partition {outcome.partition} has lost outcomes "
                f"{sequence + 1} to {outcome.sequence - 1}, which this group may not have handled. "
                f"Reconcile them from the view operation_facts. To resume: {RESET_HINT}"
            )
        return None

    def _record_handler_error(self, error: _HandlerError) -> float:
        """Logs and counts `error`, and returns the delay before the retry."""
        partition, sequence = error.outcome.partition, error.outcome.sequence
        self._monitor.end_call(partition, has_raised=True)
        self._failure_counts[partition] += 1
        delay_seconds = get_backoff_seconds(self._failure_counts[partition], random.random())
        message = "the handler raised on outcome %d of partition %d; retrying in %.0f s"
        log.error(message, sequence, partition, delay_seconds, exc_info=error.__cause__)
        return delay_seconds

    def _pause_partition(self, partition: int, delay_seconds: float) -> None:
        self._paused_until[partition] = time.monotonic() + delay_seconds
        self._reader.stop([partition])

    def _seek_to_positions(self, *partitions: int) -> None:
        self._reader.stop(partitions)
        positions = {partition: self._positions[partition] for partition in partitions}
        offsets = {partition: position.offset for partition, position in positions.items()}
        self._reader.start(offsets, get_last_records(positions))

    def _start_assigned_partitions(self) -> None:
        if self._pending_assignment is None:
            return
        if new_partitions := set(self._pending_assignment) - self._positions.keys():
            stored_positions = read_committed_positions(self.consumer, self._backup, new_partitions)
            # Kafka expires the group's offsets if its only member is disconnected for long enough.
            if expired_partitions := new_partitions - stored_positions.keys():
                stored_positions |= self._backup.read_positions(expired_partitions)
            # A partition with no stored position was added after the group was created.
            for partition in new_partitions:
                self._positions[partition] = stored_positions.get(partition) or GroupPosition(0)
        if self._is_position_lost:
            self._backup.check_topic()
            self._positions |= repair_positions(self._cluster, self._positions)
            self._is_position_lost, self._has_uncommitted_offsets = False, True
        self._seek_to_positions(*(self._positions.keys() - self._paused_until.keys()))
        self._pending_assignment = None

    def _commit_positions_if_due(self) -> None:
        if time.monotonic() > self._commit_at:
            self._commit_at = time.monotonic() + COMMIT_INTERVAL_SECONDS
            self._commit_positions(wait=False)

    def _commit_positions(self, *, wait: bool) -> None:
        """Commits and backs up the positions. On failure, the next owner repeats some calls."""
        if self._positions and (self._has_uncommitted_offsets or wait):
            self._has_uncommitted_offsets = False
            with suppress(KafkaException):
                commit_group_positions(self.consumer, self._backup, self._positions, wait=wait)
        if self._positions and (wait or time.monotonic() > self._backup_at):
            self._backup_at = time.monotonic() + _BACKUP_INTERVAL_SECONDS
            timeout = _BACKUP_INTERVAL_SECONDS if wait else 0
            try:
                self._backup.write_positions(self._positions, timeout)
            except SendError as error:
                log.warning("cannot write the position backup: %s; retrying", error)

    def _on_assign(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        self._pending_assignment = [entry.partition for entry in partitions]
        consumer.assign([])

    def _on_revoke(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        self._commit_positions(wait=True)
        self._on_lost(consumer, partitions)

    def _on_lost(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        self._reader.stop(self._positions)
        for partition, position in self._positions.items():
            self._handled_sequences[partition] = max(position.sequence, position.lost_sequence)
        self._positions, self._paused_until, self._failure_counts = {}, {}, Counter()
        self._pending_assignment = None
