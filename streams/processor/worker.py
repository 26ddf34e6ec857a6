"""Runs the worker loop, which reads, commits and publishes batches and retries transient errors."""

import logging
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from threading import Event

from ...projector.rules.batch import PartitionWork
from ...projector.rules.model import NEVER
from ...projector.storage.leases import Lease
from ...projector.storage.outbox import OutcomeBatch
from ...schemas.errors import OrderlaneError, UnavailableError
from ...schemas.fault_points import FaultPoint
from ..kafka.cluster import Cluster, Topics
from ..kafka.registry import get_schema_registry
from ..projection import create_database_handle
from ..settings import Settings
from .batch_limit import BatchLimit
from .batch_reader import MAX_BATCH
from .halts import get_topic_ids
from .monitor import Heartbeat, ReportCallback
from .ownership import Membership, Ownership
from .partition_status import is_idle
from .publisher import OutcomePublisher

ASSIGNMENT_POLL_SECONDS = 0.1
# Back-to-back small transactions would saturate Kafka and PostgreSQL and increase latency.
_MIN_READ_INTERVAL_SECONDS = 0.003
_DRAIN_SECONDS = 0.001
"""The time that the producer needs to send the last outcomes of a batch."""
_MAX_BACKOFF_SECONDS = 2.0

AFTER_PUBLISH = FaultPoint[[OutcomePublisher, list[OutcomeBatch]]]()

log = logging.getLogger("orderlane")


class Worker:
    def __init__(
        self,
        settings: Settings,
        pinned_partitions: Collection[int] | None,
        lease_seconds: float,
        on_report: ReportCallback | None = None,
    ) -> None:
        self._pinned_partitions = pinned_partitions
        self._cluster = Cluster(settings)
        self._database = create_database_handle(settings)
        self._registry = get_schema_registry(settings)
        self._lease = Lease(lease_seconds)
        self._heartbeat = Heartbeat(self._lease.owner, on_report)
        self._membership = Membership(settings, pinned_partitions, lease_seconds)
        self._ownership = self._create_ownership()
        self._batch_limit = BatchLimit(MAX_BATCH, lease_seconds)
        self._poll_assignment_at = self._renew_at = self._read_at = 0.0
        self._backoff_seconds = 0.0

    def run(self, stop: Event, until_idle: bool) -> None:
        try:
            while not stop.is_set():
                self._heartbeat.report_if_due()
                try:
                    is_done = not self._run_iteration() and until_idle
                    if is_done and is_idle(self._cluster, self._database, self._pinned_partitions):
                        return
                except UnavailableError as error:
                    self._reset_state(error, stop)
        finally:
            self._shut_down()

    def _run_iteration(self) -> bool:
        """Runs one loop iteration. Returns False if there was no work."""
        ownership = self._ownership
        if time.monotonic() > self._poll_assignment_at:
            ownership.apply_assignment(self._membership.poll_assignment())
            self._poll_assignment_at = time.monotonic() + ASSIGNMENT_POLL_SECONDS
            self._report_shard_error()
        batches = self._read_batches()
        self._commit_and_publish([*batches.values(), *self._create_maintenance_batches(batches)])
        if ownership.is_restoring:
            self._restore_next_batch()
        has_work = batches or ownership.unavailable_shards
        return bool(has_work) or ownership.is_restoring or ownership.publisher.is_busy

    def _report_shard_error(self) -> None:
        """Logs the start of an outage of assigned shards, and reports it until it ends."""
        errors = self._ownership.unavailable_shards
        cause = next(filter(None, errors.values()), None)
        partition_ids = sorted(key for key, error in errors.items() if error and key is not None)
        subject = f"partitions {partition_ids}" if partition_ids else "the added partitions"
        message = cause and f"{subject} are unavailable: {cause}"
        if message and not self._heartbeat.shard_error:
            log.warning("%s; retrying", message)
        self._heartbeat.shard_error = message

    def _read_batches(self) -> dict[int, PartitionWork]:
        ownership, publisher = self._ownership, self._ownership.publisher
        if publisher.is_congested and not publisher.drain(0.1):
            return {}
        publisher.drain(max(self._read_at - time.monotonic(), _DRAIN_SECONDS))
        time.sleep(max(self._read_at - time.monotonic(), 0))
        timeout = 0 if ownership.is_restoring else 0.01 if publisher.is_busy else 0.1
        batches = ownership.reader.read_batch(timeout, self._batch_limit.records)
        if batches:
            self._read_at = time.monotonic() + _MIN_READ_INTERVAL_SECONDS
        publisher.drain(_DRAIN_SECONDS)
        return batches

    def _create_maintenance_batches(self, busy_partitions: Collection[int]) -> list[PartitionWork]:
        """Returns empty batches that renew leases, trim the outbox and expire overdue waits."""
        ownership, partitions = self._ownership, self._ownership.owned
        partition_ids = {partition_id for partition_id, _ in ownership.publisher.acknowledged}
        if partitions and time.monotonic() > self._renew_at:
            self._renew_at = time.monotonic() + self._lease.seconds / 4
            partition_ids.update(partitions)
            self._membership.mirror_offsets(partitions.values())
        idle_ids = ownership.serving.difference(busy_partitions)
        candidates = [partitions[key] for key in idle_ids if partitions[key].next_due < NEVER]
        now = 0
        if candidates:
            with ownership.handle_partition_errors():
                now = ownership.read_time(candidates[0].kafka_partition)
        due_partitions = [partition for partition in candidates if partition.next_due < now]
        offsets = {partition.kafka_partition: partition.next_offset for partition in due_partitions}
        topic = self._cluster.topic_names[0]
        # Read the end offsets after the clock, so they include every record appended before `now`.
        end_offsets = self._cluster.get_end_offsets(topic, list(offsets), committed=False)
        clocks = {key: now for key, offset in offsets.items() if end_offsets[key] <= offset}
        return [
            PartitionWork(partition=partitions[partition_id], clock=clocks.get(partition_id))
            for partition_id in partition_ids.union(clocks).difference(busy_partitions)
            if partition_id in partitions
        ]

    def _restore_next_batch(self) -> None:
        with self._ownership.handle_partition_errors():
            if batch := self._ownership.read_restore_batch(self._batch_limit.records):
                self._commit_and_publish([batch])

    def _commit_and_publish(self, batches: list[PartitionWork]) -> None:
        """Commits `batches`, publishes their outcomes, and adapts the batch size limit."""
        if not batches:
            return
        start_time = time.monotonic()
        ownership, publisher = self._ownership, self._ownership.publisher
        initial_read_seconds = ownership.reader.read_ahead_seconds
        # The metadata request runs concurrently with the write, and is awaited before COMMIT.
        check_topics = partial(self._check_topics, self._cluster.request_topics())
        for result in ownership.writer.commit_batches(batches, check_topics):
            if isinstance(result, Exception):
                ownership.handle_partition_error(result)
                continue
            self._heartbeat.count_outcomes(result)
            if publisher.is_congested:  # Possible between the transactions of a bisected batch.
                publisher.drain(1)
            publisher.publish(result)
            AFTER_PUBLISH.trigger(publisher, result)
        if any(batch.partition.kafka_partition not in ownership.owned for batch in batches):
            return  # A shard failed, so the duration does not measure a commit.
        record_count = sum(len(batch.entries) for batch in batches)
        seconds = time.monotonic() - start_time
        loaded_count = sum(batch.loaded_count for batch in batches)
        read_seconds = ownership.reader.read_ahead_seconds - initial_read_seconds
        self._batch_limit.record_commit(record_count, seconds - read_seconds, loaded_count)
        if record_count:
            self._backoff_seconds = 0
            self._heartbeat.batches.append((record_count, seconds))

    def _check_topics(
        self, get_topics: Callable[[], Topics], batches: Sequence[PartitionWork]
    ) -> None:
        actual_ids = tuple(topic and topic.id for topic in get_topics())
        for batch in batches:
            is_used = batch.published or batch.partition.kafka_partition in self._ownership.serving
            if is_used and actual_ids != (expected_ids := get_topic_ids(batch.partition)):
                problem = f"have ids {actual_ids}, expected {expected_ids}"
                cause = "a topic was deleted or recreated"
                raise UnavailableError(f"topics {self._cluster.topic_names} {problem}: {cause}")

    def _reset_state(self, error: OrderlaneError, stop: Event) -> None:
        """Discards in-memory state, since only the database shows if the last commit succeeded."""
        self._record_failure(error)
        self._heartbeat.report_if_due()
        self._ownership.close()
        self._database.disconnect()
        stop.wait(self._backoff_seconds)
        self._backoff_seconds = min(self._backoff_seconds * 2 + 0.05, _MAX_BACKOFF_SECONDS)
        self._ownership = self._create_ownership()
        self._poll_assignment_at = 0

    def _create_ownership(self) -> Ownership:
        return Ownership(
            self._cluster, self._database, self._registry, self._lease, self._record_failure
        )

    def _record_failure(self, error: OrderlaneError) -> None:
        log.warning("the worker's iteration failed: %s; retrying", error)
        self._heartbeat.errors.append(str(error))
        self._batch_limit.record_failure()

    def _shut_down(self) -> None:
        """Releases the partitions immediately. If the release fails, the leases expire instead."""
        ownership = self._ownership
        with suppress(OrderlaneError):
            if ownership.publisher.drain(2):
                partitions = ownership.owned.values()
                batches = [PartitionWork(partition=partition) for partition in partitions]
                self._commit_and_publish(batches)
        with suppress(OrderlaneError):
            if ownership.owned:
                self._membership.mirror_offsets(ownership.owned.values())
                ownership.release(list(ownership.owned))
        ownership.close()
        self._membership.close()
        self._database.disconnect()
