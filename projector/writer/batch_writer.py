"""The writer's entry point: commits a batch, and bisects the batch if an operation fails."""

import traceback
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from contextlib import suppress

from msgspec.structs import replace
from sqlalchemy import Connection

from ...schemas.fault_points import FaultPoint
from ...schemas.messages.entries import Control, ends_transaction, get_entry_key
from ..rules.batch import PartitionWork
from ..rules.errors import Halt, RuleExecutionError
from ..rules.integrity import EVIDENCE, INTERNAL, STATE_VERSION, make_parked_result
from ..rules.model import RuleResult
from ..storage.bulk import ConcurrentUpdateError
from ..storage.database import get_driver_connection
from ..storage.leases import Lease
from ..storage.outbox import OutcomeBatch, OutcomeBatchId
from ..storage.partitions import Partition
from ..storage.pending import MAX_DUE, PendingLimitExceeded
from ..storage.routing import ShardRouter, ShardUnavailable
from ..storage.sqlstate import RejectedWrite
from . import cache
from .money_loader import TermsLimitExceeded
from .transaction import write_batches

LOADS_PER_EVICTION = 20_000

BEFORE_TRANSACTION = FaultPoint[[Sequence[PartitionWork]]]()
BEFORE_WRITE = FaultPoint[[Connection, Sequence[PartitionWork]]]()
BEFORE_COMMIT = FaultPoint[[list[OutcomeBatch]]]()
AFTER_COMMIT = FaultPoint[[list[OutcomeBatch]]]()

_BATCH_ERRORS = (
    *(ConcurrentUpdateError, RejectedWrite, RuleExecutionError),
    *(PendingLimitExceeded, TermsLimitExceeded),
)
"""The errors that splitting the batch or parking an operation can resolve."""

type Precondition = Callable[[Sequence[PartitionWork]], None]
type Commits = Iterator[list[OutcomeBatch]]
"""Yields the outcome batches of each committed transaction."""


class BatchWriter:
    """Commits the batches of one lease holder, and maintains the lease holder's cache.

    `partitions` is a live view of the leased partitions. `acknowledged_ids` holds the ids of the
    outbox rows that can be deleted. The writer removes each id after deleting its row.
    `idle_task` runs while PostgreSQL works, for as long as it returns True.
    """

    def __init__(
        self,
        router: ShardRouter,
        lease: Lease,
        partitions: Collection[Partition],
        acknowledged_ids: set[OutcomeBatchId],
        idle_task: Callable[[], bool],
    ) -> None:
        self._router, self._lease, self._idle_task = router, lease, idle_task
        self._partitions, self._acknowledged_ids = partitions, acknowledged_ids
        self._load_count = 0

    def commit_batches(
        self, batches: Sequence[PartitionWork], precondition: Precondition
    ) -> Iterator[list[OutcomeBatch] | Halt | ShardUnavailable]:
        """Commits `batches`, and yields the outcome batches of each transaction after its COMMIT.

        There is one transaction per shard, unless a record `ends_transaction` or an operation
        fails. After a failure, each partition's work is bisected until that operation can be
        parked, and a partition that cannot continue yields a `Halt`. Yielding per transaction
        bounds memory, because a record can release any number of outcomes.

        `precondition` runs just before each COMMIT, and raises to roll back. After any exception,
        reload the partitions: the last transaction may or may not have committed. A yielded
        `ShardUnavailable` means the same for its partition only, and the other shards continue.
        """
        for group in self._router.group_by_shard(batches, _get_partition_id):
            try:
                yield from self._commit_shard_batches(group, precondition)
            except ShardUnavailable as error:
                yield error
        # Expiring waiting operations also loads their orders into the cache.
        for batch in batches:
            self._load_count += len(batch.entries) + MAX_DUE * bool(batch.clock)
        if self._load_count >= LOADS_PER_EVICTION:
            cache.evict_excess(self._partitions)
            self._load_count = 0

    def _commit_shard_batches(
        self, batches: Sequence[PartitionWork], precondition: Precondition
    ) -> Iterator[list[OutcomeBatch] | Halt]:
        segments = list(map(_split_work, batches))
        if len(batches) > 1 and all(len(parts) == 1 for parts in segments):
            with suppress(Halt):
                if not (yield from self._try_commit(batches, precondition, {})):
                    return
        for parts in segments:
            try:
                for part in parts:
                    yield from self._commit_with_bisection(part, precondition)
            except Halt as halt:
                yield halt

    def _try_commit(
        self,
        batches: Sequence[PartitionWork],
        precondition: Precondition,
        failures: Mapping[bytes, RuleResult],
        lock_first: bool = False,
    ) -> Generator[list[OutcomeBatch], None, Exception | None]:
        """Runs one transaction. Yields its outcomes, or returns the error that rolled it back.

        The numbered comments give the commit order. A crash between two steps neither loses nor
        duplicates a write.
        """
        snapshots = {batch.partition.kafka_partition: replace(batch.partition) for batch in batches}
        deleted_ids = {batch_id for batch_id in self._acknowledged_ids if batch_id[0] in snapshots}
        BEFORE_TRANSACTION.trigger(batches)
        try:
            with self._router.transaction(min(snapshots), by_key=True) as connection:
                get_driver_connection(connection).idle_task = self._idle_task
                BEFORE_WRITE.trigger(connection, batches)
                if lock_first:
                    self._lease.renew(connection, (batch.partition for batch in batches))
                # 1. Write facts, effects, outbox and offset under the lease, and advance the cache.
                outcomes = write_batches(connection, self._lease, batches, failures, deleted_ids)
                # 2. Check that the records came from the topic that the stored offsets refer to.
                precondition(batches)
                BEFORE_COMMIT.trigger(outcomes)
            # 3. COMMIT has returned.
        except (*_BATCH_ERRORS, Halt) as error:
            for batch in batches:
                cache.restore_snapshot(batch.partition, snapshots[batch.partition.kafka_partition])
            if isinstance(error, Halt):
                raise
            # The traceback's frames would retain the failed batch until a garbage collection.
            traceback.clear_frames(error.__traceback__)
            return error
        AFTER_COMMIT.trigger(outcomes)
        self._acknowledged_ids -= deleted_ids
        # 4. The caller publishes `outcomes`. A later transaction deletes the acknowledged rows.
        yield outcomes
        return None

    def _commit_with_bisection(self, batch: PartitionWork, precondition: Precondition) -> Commits:
        if not (yield from self._try_commit([batch], precondition, {})):
            return
        if not batch.is_divisible:
            yield from self._commit_with_parking(batch, precondition)
            return
        midpoint = len(batch.entries) // 2
        first_half = PartitionWork(partition=batch.partition, entries=batch.entries[:midpoint])
        for half in first_half, replace(batch, entries=batch.entries[midpoint:]):
            yield from self._commit_with_bisection(half, precondition)

    def _commit_with_parking(self, batch: PartitionWork, precondition: Precondition) -> Commits:
        """Commits indivisible work, parking the operations that fail.

        The first attempt parks nothing, because a stale cache may have caused the previous failure.
        Moving a shard changes every `xmin`, so each attempt starts with an empty cache, and with a
        write, which blocks a move until the transaction ends.
        """
        failures: dict[bytes, RuleResult] = {}
        while error := (
            yield from self._try_commit([batch], precondition, failures, lock_first=True)
        ):
            if isinstance(error, PendingLimitExceeded):
                clock = batch.entries[0].recorded_at
                expiry = PartitionWork(partition=batch.partition, clock=clock)
                yield from self._commit_with_bisection(expiry, precondition)
                batch.partition.lanes.clear()
                continue
            key, result = _attribute_failure(error, batch)
            if key is None or key in failures:
                cause = f"Parking an operation does not resolve this error: {error}."
                hint = "Fix the cause, and restart the processor."
                raise Halt(batch.partition.kafka_partition, f"{cause} {hint}")
            failures[key] = result


def _get_partition_id(batch: PartitionWork[Partition]) -> int:
    return batch.partition.kafka_partition


def _split_work(batch: PartitionWork) -> list[PartitionWork]:
    """Splits `batch` after each entry that ends a transaction. A restore splits its own batches."""
    entries, parts, start = batch.entries, [], 0
    if batch.published is not None or Control not in map(type, entries):
        return [batch]
    for end, entry in enumerate(entries, 1):
        if ends_transaction(entry):
            parts.append(PartitionWork(partition=batch.partition, entries=entries[start:end]))
            start = end
    if start < len(entries) or batch.clock is not None:
        parts.append(replace(batch, entries=entries[start:]))
    return parts


def _attribute_failure(error: Exception, batch: PartitionWork) -> tuple[bytes | None, RuleResult]:
    """Returns the key of the operation to park for `error`, or None, and its parked result."""
    if isinstance(error, RuleExecutionError):
        return error.key, make_parked_result(INTERNAL, str(error))
    error_class = STATE_VERSION if isinstance(error, ConcurrentUpdateError) else EVIDENCE
    result = make_parked_result(error_class, str(error))
    if batch.published is not None:
        return None, result
    if batch.last_applied:
        # One record can release other operations. Parking the released operations in reverse order
        # finds the first operation that fails.
        return batch.last_applied, result
    return get_entry_key(batch.entries[0]) if batch.entries else None, result
