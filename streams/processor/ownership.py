"""Determines which partitions a worker owns, and tracks the state of each partition."""

import logging
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from operator import attrgetter

from confluent_kafka import Consumer, KafkaException, TopicPartition
from sqlalchemy import Connection

from ...projector.rules.batch import PartitionWork
from ...projector.rules.errors import Halt
from ...projector.storage.clock import ServerClock, read_server_time
from ...projector.storage.database import Database, check_schema_loaded, read_schema_version
from ...projector.storage.distribution import create_shard_schemas
from ...projector.storage.leases import Lease
from ...projector.storage.outbox import read_last_published_sequence, read_outcome_batches
from ...projector.storage.partitions import Partition, add_partitions, read_partitions
from ...projector.storage.routing import ShardId, ShardRouter, ShardUnavailable
from ...projector.writer.batch_writer import BatchWriter
from ...schemas.errors import UnavailableError
from ..kafka.clients import SESSION_SECONDS, create_group_consumer, poll_group_events
from ..kafka.cluster import Cluster
from ..kafka.configuration import read_configuration
from ..kafka.registry import Registry
from ..kafka.topics import create_missing_topics
from ..settings import Settings
from .batch_reader import BatchReader
from .halts import TopicSnapshot, get_log_identity, get_topic_ids
from .publisher import OutcomePublisher
from .restore import Restorer

_RECHECK_SECONDS = 5
_PROBE_TIMEOUT_SECONDS = 0.5

log = logging.getLogger("orderlane")


class Membership:
    """Gets an advisory partition assignment from a consumer group. Leases determine ownership.

    The member fetches no records, so that a rebalance never interrupts a batch.
    """

    def __init__(
        self, settings: Settings, pinned_partitions: Collection[int] | None, lease_seconds: float
    ) -> None:
        self._topic = settings.decisions_topic
        self._assignment = set(pinned_partitions or ())
        # Heartbeats continue while a worker is blocked on the database. Limit the poll interval so
        # that the group reassigns a blocked worker's partitions.
        properties = {"max.poll.interval.ms": int(max(2 * lease_seconds, SESSION_SECONDS) * 1000)}
        self._consumer = create_group_consumer(settings, properties)
        if pinned_partitions is None:
            topics = [self._topic]
            self._consumer.subscribe(topics, on_assign=self._on_assign, on_lost=self._on_lost)

    def poll_assignment(self) -> set[int]:
        poll_group_events(self._consumer, "share partitions with other workers")
        return self._assignment

    def mirror_offsets(self, partitions: Iterable[Partition]) -> None:
        """Commits each next offset for external lag monitors only, so errors are ignored."""
        positions = [(partition.kafka_partition, partition.next_offset) for partition in partitions]
        with suppress(KafkaException):
            topic_partitions = [TopicPartition(self._topic, *position) for position in positions]
            self._consumer.commit(offsets=topic_partitions, asynchronous=True)

    def close(self) -> None:
        self._consumer.close()

    def _on_assign(self, consumer: Consumer, topic_partitions: list[TopicPartition]) -> None:
        self._assignment = {topic_partition.partition for topic_partition in topic_partitions}
        consumer.assign([])

    def _on_lost(self, consumer: Consumer, topic_partitions: list[TopicPartition]) -> None:
        self._assignment = set()


class Ownership:
    """Each owned partition is halted, being restored from its published outcomes, or served.

    A partition whose shard fails is dropped, and is acquired again when the shard responds.
    After any exception, call `close` and create a new `Ownership` with the same lease.
    """

    def __init__(
        self,
        cluster: Cluster,
        database: Database,
        registry: Registry | None,
        lease: Lease,
        on_shard_failure: Callable[[ShardUnavailable], None],
    ) -> None:
        self._cluster, self._database, self._lease = cluster, database, lease
        self._on_shard_failure = on_shard_failure
        self.reader = BatchReader(cluster, registry)
        self.publisher = OutcomePublisher(cluster.settings)
        self.owned: dict[int, Partition] = {}
        self._router = ShardRouter(database)
        self.writer = BatchWriter(
            self._router,
            lease,
            self.owned.values(),
            self.publisher.acknowledged,
            self.reader.read_ahead,
        )
        self.serving: set[int] = set()
        self._restore_queue: list[int] = []
        self._restorer: Restorer | None = None
        self._halt_causes: dict[int, str] = {}
        self._recheck_at = 0.0
        self._registered_count = 0
        self._is_registration_pending = False
        self._clock = ServerClock(lifetime_seconds=1)
        self.unavailable_shards: dict[ShardId, str | None] = {}
        """The shards that this worker waits for, each with its last error, if it has one."""

    @property
    def is_restoring(self) -> bool:
        return bool(self._restore_queue)

    def close(self) -> None:
        self._close_restorer()
        # Flush committed outcomes before the end offsets of the outcomes topic are read again.
        with suppress(UnavailableError):
            self.publisher.drain(1)
        self.publisher.close()
        self.reader.close()
        self._router.disconnect()

    def apply_assignment(self, assigned: Collection[int]) -> None:
        # This method runs between batches, so all records before an unreadable batch are committed.
        for partition_id, cause in self.reader.get_unreadable_causes().items():
            self.handle_partition_error(Halt(partition_id, cause))
        if revoked_ids := self.owned.keys() - assigned:
            self.release(revoked_ids)
        self.unavailable_shards = {}
        if self._is_registration_pending or max(assigned, default=-1) >= self._registered_count:
            with self.handle_partition_errors():
                self._register_partitions()
        self.unavailable_shards |= self._router.poll_routes(assigned)
        registered_ids = set(assigned).intersection(range(self._registered_count))
        if unowned_ids := registered_ids.difference(self.owned, self.unavailable_shards):
            self._acquire_partitions(unowned_ids)
        if time.monotonic() > self._recheck_at:
            if self.serving and self._cluster.is_serving_topics(_PROBE_TIMEOUT_SECONDS):
                self._check_outcomes()
            if self._halt_causes:
                halted_partitions = [self.owned[partition_id] for partition_id in self._halt_causes]
                self._inspect_partitions(halted_partitions)
            self._recheck_at = time.monotonic() + _RECHECK_SECONDS

    def release(self, partition_ids: Collection[int]) -> None:
        self.reader.stop(partition_ids)
        for group in self._router.group_by_shard(partition_ids, int):
            # The lease of an unavailable shard expires instead.
            with suppress(ShardUnavailable), self._router.transaction(group[0]) as connection:
                self._lease.release(connection, group)
        self._discard_partitions(partition_ids)
        log.info("the worker released partitions %s", sorted(partition_ids))

    @contextmanager
    def handle_partition_errors(self) -> Iterator[None]:
        """Ends the block at an error that affects one partition, and handles that error."""
        try:
            yield
        except (Halt, ShardUnavailable) as error:
            self.handle_partition_error(error)

    def handle_partition_error(self, error: Halt | ShardUnavailable) -> None:
        """Halts the partition of a `Halt`, and drops the partition of an unavailable shard."""
        if isinstance(error, Halt):
            with self.handle_partition_errors():
                self._set_halt(error.partition, str(error))
            return
        self.unavailable_shards[error.partition_id] = str(error)
        self._on_shard_failure(error)
        if error.partition_id is not None and error.partition_id in self.owned:
            self.reader.stop([error.partition_id])
            # Flush committed outcomes before the end offset of the outcomes topic is read again.
            self.publisher.drain(1)
            self._discard_partitions([error.partition_id])

    def read_time(self, partition_id: int) -> int:
        """Returns the database's time, from the node of `partition_id` at most once per second."""
        if (now := self._clock.get_time()) is None:
            with self._router.transaction(partition_id) as connection:
                self._clock.synchronize(now := read_server_time(connection))
        return now

    def read_restore_batch(self, limit: int) -> PartitionWork | None:
        """Returns the next restore batch. Restoring one partition at a time bounds memory."""
        while self._restore_queue:
            partition = self.owned[self._restore_queue[0]]
            if self._restorer is None:
                self._restorer = Restorer(self._cluster, partition)
                if not self._restorer.is_done:
                    self._begin_restore(partition)
            if not self._restorer.is_done:
                return self._restorer.read_next_batch(limit)
            shift = self._restorer.outcomes_end - partition.last_sequence
            with self._router.transaction(partition.kafka_partition) as connection:
                self._lease.shift_outcomes(connection, partition.kafka_partition, shift)
            partition.outcome_shift = max(partition.outcome_shift, shift)
            self._dequeue_restore(partition.kafka_partition)
            self._start_serving(partition)
        return None

    def _set_halt(self, partition_id: int, cause: str | None) -> None:
        with self._router.transaction(partition_id) as connection:
            self._lease.store_halt(connection, partition_id, cause)
        if cause:
            self._dequeue_restore(partition_id)
            self.reader.stop([partition_id])
            self.serving.discard(partition_id)
            self.owned[partition_id].lanes.clear()
            log.error("partition %d is halted. %s", partition_id, cause)

    def _register_partitions(self) -> None:
        """Adds the rows and shard schemas of partitions that were added to the decisions topic."""
        with self._database.transaction() as connection:
            check_schema_loaded(connection)
            self._registered_count = self._router.refresh_routes(connection)
        if self._registered_count:
            decisions, _ = self._cluster.get_topics()
            partition_count = decisions.partitions if decisions else 0
            self._is_registration_pending = partition_count > self._registered_count
            if not self._is_registration_pending:
                return
        # A schema is created on every node, so the added partitions wait for all nodes.
        if errors := self._router.poll_routes([None]):
            self.unavailable_shards |= errors
            return
        with self._router.transaction(None) as connection:
            partition_count = _add_partition_rows(connection, self._cluster)
        # Citus rejects DDL in a transaction that has read several shards.
        with self._router.transaction(None) as connection:
            create_shard_schemas(connection, range(partition_count))
            self._router.refresh_routes(connection)
        self._registered_count, self._is_registration_pending = partition_count, False

    def _acquire_partitions(self, partition_ids: set[int]) -> None:
        partitions = []
        for group in self._router.group_by_shard(partition_ids, int):
            with self.handle_partition_errors():
                with self._router.transaction(group[0]) as connection:
                    check_schema_loaded(connection)
                    acquired_partitions = self._lease.acquire(connection, group)
                partitions += acquired_partitions
        if partitions:
            # Only the coordinator stores the schema version, and a migration revokes every lease.
            with self._database.transaction() as connection:
                read_schema_version(connection)
            self.owned.update((partition.kafka_partition, partition) for partition in partitions)
            log.info("the worker owns partitions %s", sorted(self.owned))
            self._inspect_partitions(partitions)

    def _inspect_partitions(self, partitions: list[Partition]) -> None:
        sequences = {}
        for group in self._router.group_by_shard(partitions, attrgetter("kafka_partition")):
            with (
                self.handle_partition_errors(),
                self._router.transaction(group[0].kafka_partition) as connection,
            ):
                for partition in group:
                    sequence = read_last_published_sequence(connection, partition)
                    sequences[partition.kafka_partition] = sequence
        topic_snapshot = TopicSnapshot.read(self._cluster, partitions)
        for partition in partitions:
            if (partition_id := partition.kafka_partition) in self.owned:
                with self.handle_partition_errors():
                    self._inspect_partition(partition, topic_snapshot, sequences[partition_id])
        self._recheck_at = time.monotonic() + _RECHECK_SECONDS

    def _inspect_partition(
        self, partition: Partition, topic_snapshot: TopicSnapshot, published_sequence: int
    ) -> None:
        partition_id = partition.kafka_partition
        cause = topic_snapshot.find_halt_cause(partition, published_sequence)
        if cause != self._halt_causes.pop(partition_id, None):
            self._set_halt(partition_id, cause)
        expected_end = partition.last_sequence + partition.outcome_shift
        if cause:
            self._halt_causes[partition_id] = cause
        elif topic_snapshot.outcome_end_offsets[partition_id] > expected_end:
            self._restore_queue.append(partition_id)
        else:
            self._start_serving(partition)

    def _discard_partitions(self, partition_ids: Collection[int]) -> None:
        self.publisher.discard_partitions(partition_ids)
        for partition_id in partition_ids:
            self._dequeue_restore(partition_id)
            self.serving.discard(partition_id)
            self._halt_causes.pop(partition_id, None)
            del self.owned[partition_id]

    def _check_outcomes(self) -> None:
        """Raises if acknowledged outcomes are lost, which the producer does not always detect."""
        topic = self._cluster.settings.outcomes_topic
        for partition_id, end_offset in self._cluster.get_end_offsets(topic, self.serving).items():
            partition = self.owned[partition_id]
            acked_sequence = partition.last_sequence - self.publisher.count_in_flight(partition_id)
            if end_offset < (expected_end := acked_sequence + partition.outcome_shift):
                problem = f"topic {topic} partition {partition_id} ends at offset {end_offset}"
                raise UnavailableError(f"{problem}, expected {expected_end}")

    def _begin_restore(self, partition: Partition) -> None:
        partition_id = partition.kafka_partition
        log.info("partition %d is behind its published outcomes; starting restore", partition_id)
        # A later outcome is on the topic, so the stale outbox is already fully published.
        with self._router.transaction(partition_id) as connection:
            batches = read_outcome_batches(connection, partition_id)
        self.publisher.acknowledged.update((partition_id, batch.last_sequence) for batch in batches)

    def _start_serving(self, partition: Partition) -> None:
        partition_id = partition.kafka_partition
        with self._router.transaction(partition_id) as connection:
            self.publisher.publish(read_outcome_batches(connection, partition_id))
        self.reader.start(partition)
        self.serving.add(partition_id)

    def _dequeue_restore(self, partition_id: int) -> None:
        if partition_id in self._restore_queue:
            if partition_id == self._restore_queue[0]:
                self._close_restorer()
            self._restore_queue.remove(partition_id)

    def _close_restorer(self) -> None:
        if self._restorer:
            self._restorer.close()
        self._restorer = None


def _add_partition_rows(connection: Connection, cluster: Cluster) -> int:
    """Adds rows for new partitions of the decisions topic. Returns the partition count."""
    stored_partitions = read_partitions(connection)
    decisions, outcomes = cluster.get_topics()
    if not (decisions and outcomes) or decisions.partitions <= len(stored_partitions):
        return len(stored_partitions)
    if (decisions.id, outcomes.id) != get_topic_ids(stored_partitions[0]):
        return len(stored_partitions)
    create_missing_topics(cluster, decisions.partitions)
    identity = get_log_identity(cluster, decisions, outcomes)
    # Use the first configuration, as `init` and `rebuild` do, because later configurations are not
    # written to added partitions.
    configuration = read_configuration(cluster) or stored_partitions[0].configuration
    add_partitions(connection, decisions.partitions, identity, configuration)
    return decisions.partitions
