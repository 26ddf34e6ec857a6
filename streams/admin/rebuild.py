"""The `rebuild` command restores outcomes into a shadow schema and compares both schemas."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from functools import partial
from threading import Event, Thread

from msgspec import Struct
from sqlalchemy import Connection, exc

from ...projector.audit.schema_diff import (
    Difference,
    check_columns,
    find_row_differences,
    replace_rows,
)
from ...projector.storage import database
from ...projector.storage.database import Database
from ...projector.storage.distribution import colocate_with_namespace, drop_namespace_schemas
from ...projector.storage.leases import Lease
from ...projector.storage.locks import acquire_command_lock
from ...projector.storage.migrations import migrate
from ...projector.storage.outbox import OutcomeBatch, read_outcome_batches
from ...projector.storage.partitions import Partition, add_partitions, read_partitions
from ...projector.storage.shards import detect_shard_moves
from ...projector.writer import cache
from ...projector.writer.transaction import write_batches
from ...schemas.errors import OrderlaneError, UnavailableError
from ...schemas.postgres.connection import CLEANUP_TIMEOUT_SECONDS, RESPONSE_TIMEOUT_SECONDS
from ..kafka.cluster import Cluster
from ..kafka.configuration import read_configuration
from ..kafka.topics import require_topics
from ..processor.halts import TopicSnapshot, get_log_identity
from ..processor.restore import Restorer, find_unrestored_partitions
from ..projection import create_database_handle
from ..settings import LEASE_SECONDS, Settings
from .parallel import run_in_parallel
from .stable_snapshot import retry_after_shard_move
lazy from ...projector.retention.manifest import Checkpoint
lazy from .retention import checkpoint_source

_REPAIR_ROUNDS = 3
_CHECKPOINT_HINT = "Start from a checkpoint with `orderlane rebuild --from LOCATION`."

type Target = tuple[int, Sequence[OutcomeBatch]]
"""A live partition's last sequence and outbox."""
type TransactionFactory = Callable[[], AbstractContextManager[Connection]]


class RebuildResult(Struct, frozen=True):
    outcomes: int
    """The number of outcomes that the rebuilt rows reflect, including those of a checkpoint."""
    differences: list[Difference]
    """The differences that remain after any repair."""
    repaired: list[Difference]
    unrestored: list[int]
    """The partitions that lag their published outcomes. Only the stored part was compared."""
    checkpoint: str | None = None
    """The directory of the checkpoint that the rebuild started from, if any."""

    @property
    def passed(self) -> bool:
        return not (self.differences or self.unrestored)


def rebuild(
    *,
    repair: bool = False,
    from_location: str | os.PathLike[str] | None = None,
    settings: Settings | None = None,
) -> RebuildResult:
    """Rebuilds the projection from the outcomes, and compares the result with the live schema.

    The rebuild is safe while processors run, and needs disk space for a second copy of the
    namespace. A long log is restored in multiple processes.

    `from_location` is a checkpoint, or a location whose latest checkpoint is used. The rebuild then
    takes the checkpoint's rows as correct, and restores only the later outcomes.
    """
    settings = settings or Settings()
    schema = f"{settings.namespace}.rebuild"
    with (
        create_database_handle(settings) as live_database,
        Database(settings.get_database_url(), schema) as shadow_database,
        live_database.transaction() as lock_connection,
    ):
        # The lock has the same name as `schema`, which `erase` relies on.
        acquire_command_lock(lock_connection, settings.namespace, "rebuild")
        cluster, checkpoint = Cluster(settings), None
        if from_location is not None:
            checkpoint = checkpoint_source.select_live_checkpoint(settings, from_location)
        with _drop_schema_on_exit(lock_connection, schema):
            shadow = _ShadowSchema(cluster, live_database, shadow_database, checkpoint)
            differences, repairs = shadow.find_differences(), []
            # A processor can derive rows from a corrupt row before that row is repaired, so compare
            # again after each repair.
            for _ in range(_REPAIR_ROUNDS if repair else 0):
                if differences:
                    shadow.repair_rows(differences)
                    repairs += differences
                    differences = shadow.find_differences()
            partition_ids = range(len(shadow.partitions))
            lagging_ids = find_unrestored_partitions(cluster, live_database, partition_ids)
            outcome_count = sum(partition.last_sequence for partition in shadow.partitions)
            label = None if checkpoint is None else str(checkpoint)
            return RebuildResult(outcome_count, differences, repairs, lagging_ids, label)


@contextmanager
def _drop_schema_on_exit(lock_connection: Connection, schema: str) -> Iterator[None]:
    """Drops `schema` on exit, under the lock, so that another rebuild's schema is not dropped."""
    try:
        yield
    except BaseException as error:
        # The server may be unresponsive, so use a short timeout: dropping `schema` must not delay
        # an `UnavailableError` or the process exit.
        is_urgent = isinstance(error, UnavailableError | KeyboardInterrupt | SystemExit)
        timeout = CLEANUP_TIMEOUT_SECONDS if is_urgent else RESPONSE_TIMEOUT_SECONDS
        try:
            with database.get_driver_connection(lock_connection).limit_response_time(timeout):
                drop_namespace_schemas(lock_connection, schema)
                lock_connection.commit()
        except exc.DBAPIError:
            log = logging.getLogger("orderlane")
            log.warning('schema "%s" may still exist; the next rebuild drops it', schema)
        raise
    drop_namespace_schemas(lock_connection, schema)


class _ShadowSchema:
    def __init__(
        self,
        cluster: Cluster,
        live_database: Database,
        shadow_database: Database,
        checkpoint: Checkpoint | None,
    ) -> None:
        self._live_database, self._shadow_database = live_database, shadow_database
        self._cluster, self._lease = cluster, Lease(LEASE_SECONDS)
        with live_database.snapshot() as connection:
            stored_partitions = read_partitions(connection)
        _check_logs_complete(cluster, stored_partitions, checkpoint is not None)
        decisions, outcomes = require_topics(cluster)
        # An unregistered partition would not be restored, so a repair would delete its rows.
        stored_count = len(stored_partitions)
        if decisions.partitions > stored_count:
            message = f"partition {stored_count} has no row yet; run `orderlane init` first"
            raise OrderlaneError(message)
        identity = get_log_identity(cluster, decisions, outcomes)
        configuration = read_configuration(cluster) or stored_partitions[0].configuration
        with shadow_database.transaction() as connection:
            drop_namespace_schemas(connection, shadow_database.schema)
        with shadow_database.transaction() as connection:
            # A shadow shard must be on its live shard's node, where both are compared.
            colocate = partial(colocate_with_namespace, connection, live_database.schema)
            if checkpoint is None:
                migrate(connection, shadow_database.schema)
                colocate()
            else:
                checkpoint_source.load_schema(
                    connection, shadow_database.schema, checkpoint, colocate
                )
            add_partitions(connection, stored_count, identity, configuration)
            self.partitions = [
                self._lease.force_acquire(connection, partition_id)
                for partition_id in range(stored_count)
            ]
        with live_database.transaction() as connection:
            check_columns(connection, live_database.schema, shadow_database.schema)

    def find_differences(self) -> list[Difference]:
        # Most outcomes are restored in separate transactions. Only the remainder is restored
        # inside the comparison snapshot.
        with self._live_database.snapshot() as connection:
            targets = [_read_target(connection, partition) for partition in self.partitions]
        settings, schema = self._cluster.settings, self._shadow_database.schema
        advance = partial(_advance_partition, settings, schema, self._lease)
        tasks, total_lag = [], 0
        for partition_id, target in enumerate(targets):
            if lag := target[0] - self.partitions[partition_id].last_sequence:
                tasks.append(partial(advance, partition_id, target))
                total_lag += lag
        run_in_parallel(tasks, total_lag)
        return retry_after_shard_move(self._compare_snapshot)

    def _compare_snapshot(self) -> list[Difference]:
        with self._shadow_database.transaction() as connection:
            self.partitions = read_partitions(connection)
        with (
            self._live_database.snapshot(read_only=False) as connection,
            detect_shard_moves(connection),
        ):
            for partition_id in range(len(self.partitions)):
                self._catch_up(connection, partition_id)
            return list(find_row_differences(connection, self._shadow_database.schema))

    def repair_rows(self, differences: list[Difference]) -> None:
        groups = defaultdict(list)
        for difference in differences:
            is_known = 0 <= difference.partition < len(self.partitions)
            groups[difference.partition if is_known else 0].append(difference)
        for partition_id, group in groups.items():
            self._repair_partition(partition_id, group)

    def _repair_partition(self, partition_id: int, differences: list[Difference]) -> None:
        with self._live_database.transaction() as connection:
            partition = self._lease.force_acquire(connection, partition_id)
        with self._keep_lease_renewed(partition), self._live_database.transaction() as connection:
            self._catch_up(connection, partition_id)
            replace_rows(connection, self._shadow_database.schema, differences, partition_id)
            self._lease.renew(connection, [partition])
            self._lease.release(connection, [partition_id])

    def _catch_up(self, connection: Connection, partition_id: int) -> None:
        """Advances the shadow partition to the live state that `connection` sees.

        The writes are part of the transaction on `connection`.
        """
        partition = self.partitions[partition_id]
        target = _read_target(connection, partition)
        begin = partial(self._use_shadow_schema, connection)
        _restore_from_outcomes(self._cluster, self._lease, partition, target, begin)

    @contextmanager
    def _use_shadow_schema(self, connection: Connection) -> Iterator[Connection]:
        database.enter_schema(connection, self._shadow_database.schema, by_key=True)
        yield connection
        database.enter_schema(connection, self._live_database.schema)

    @contextmanager
    def _keep_lease_renewed(self, partition: Partition) -> Iterator[None]:
        """Renews the lease in a thread, because a repair can take longer than the lease duration.

        The repair's final statements check that the lease is still held.
        """
        stop_event = Event()

        def renew_lease() -> None:
            while not stop_event.wait(self._lease.seconds / 4):
                with suppress(OrderlaneError), self._live_database.transaction() as connection:
                    self._lease.renew(connection, [partition])

        thread = Thread(target=renew_lease, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            # A renewal may be blocked on an unresponsive server.
            thread.join(CLEANUP_TIMEOUT_SECONDS)


def _advance_partition(
    settings: Settings, schema: str, lease: Lease, partition_id: int, target: Target
) -> None:
    """Advances one shadow partition to `target`. This function can run in a child process."""
    with Database(settings.get_database_url(), schema) as shadow_database:
        with shadow_database.transaction() as connection:
            (partition,) = read_partitions(connection, [partition_id])
        begin = partial(shadow_database.transaction, by_key=True)
        _restore_from_outcomes(Cluster(settings), lease, partition, target, begin)


def _restore_from_outcomes(
    cluster: Cluster, lease: Lease, partition: Partition, target: Target, begin: TransactionFactory
) -> None:
    target_sequence, outbox = target
    if target_sequence < partition.last_sequence:
        raise OrderlaneError(
            f"last_sequence of partition {partition.kafka_partition} decreased from "
            f"{partition.last_sequence} to {target_sequence} during the rebuild; rerun the rebuild"
        )
    if target_sequence == partition.last_sequence:
        return
    with closing(Restorer(cluster, partition, outbox, target_sequence)) as restorer:
        while not restorer.is_done:
            batch = restorer.read_next_batch()
            with begin() as connection:
                write_batches(connection, lease, [batch], {}, ())
            cache.evict_excess([partition])
    partition.lanes.clear()


def _read_target(connection: Connection, shadow_partition: Partition) -> Target:
    partition_id = shadow_partition.kafka_partition
    (partition,) = read_partitions(connection, [partition_id])
    if partition.generation != shadow_partition.generation:
        problem = f"partition {partition_id} was moved by `skip` or `adopt` during the rebuild"
        raise OrderlaneError(f"{problem}; take a new checkpoint, and rebuild from it")
    return partition.last_sequence, read_outcome_batches(connection, partition_id)


def _check_logs_complete(
    cluster: Cluster, stored_partitions: list[Partition], has_checkpoint: bool
) -> None:
    logs = TopicSnapshot.read(cluster, stored_partitions)
    for partition in stored_partitions:
        cause = logs.find_id_mismatch(partition) or logs.find_truncation(partition, None)
        if not cause and not has_checkpoint and (cause := _find_missing_start(cluster, partition)):
            cause = f"{cause} {_CHECKPOINT_HINT}"
        if cause:
            raise OrderlaneError(f"cannot rebuild: the logs are incomplete. {cause}")


def _find_missing_start(cluster: Cluster, partition: Partition) -> str | None:
    """Returns why `partition` cannot be restored from offset 0, or None."""
    partition_id = partition.kafka_partition
    if partition.generation:
        return f"Partition {partition_id} was moved by `skip` or `adopt`."
    for topic in cluster.topic_names:
        if start := cluster.get_start_offset(topic, partition_id):
            return (
                f"Offsets 0 to {start - 1} of partition {partition_id} were deleted from {topic}."
            )
    return None
