"""Reads the outcomes published beyond a partition's stored sequence, with their records."""

from collections import deque
from collections.abc import Collection, Generator, Sequence
from contextlib import closing
from itertools import chain

from ...projector.rules.batch import PartitionWork
from ...projector.rules.errors import Halt, IrreproducibleOutcome
from ...projector.storage.database import Database
from ...projector.storage.outbox import OutcomeBatch
from ...projector.storage.partitions import Partition, read_partitions
from ...schemas.errors import Undecodable
from ...schemas.messages.entries import Entry, ends_transaction
from ...schemas.outcome import DEAD_LETTER, OutcomePrefix, decode_outcome_prefix
from ..kafka.cluster import Cluster
from ..kafka.deduplication import filter_first_appearances
from ..kafka.reader import MAX_BYTES, Message, scan_partition
from ..kafka.registry import get_schema_registry
from ..runtime.logs import Progress
from .halts import CHECKPOINT_HINT
from .record_decoder import EntryDecoder, create_dead_letter

MAX_BATCH = 60_000


def read_new_outcomes(
    cluster: Cluster,
    partition: Partition,
    end: int,
    outbox: Sequence[OutcomeBatch] = (),
    until: int | None = None,
) -> Generator[tuple[OutcomePrefix, int]]:
    """Yields each new outcome before offset `end` once, in sequence, with its size in bytes."""
    partition_id, sequence = partition.kafka_partition, partition.last_sequence
    topic = cluster.settings.outcomes_topic
    log_start = cluster.get_start_offset(topic, partition_id)
    # Each outcome occupies an offset, so the next outcome is at or after offset
    # `sequence + outcome_shift`. If the stored position was edited, rescan from `log_start`.
    for start in dict.fromkeys((max(log_start, sequence + partition.outcome_shift), log_start)):
        if sequence == until:
            return
        with closing(_read_outcomes(cluster, partition_id, start, end, outbox)) as outcomes:
            for outcome, size, gap_size in filter_first_appearances(outcomes, sequence):
                if gap_size:
                    break
                sequence += 1
                yield outcome, size
                if sequence == until:
                    return
            else:
                if until is None:
                    return
    hint = CHECKPOINT_HINT if log_start else "Restore a newer backup."
    raise Halt(partition_id, f"Outcome {sequence + 1} is missing from topic {topic}. {hint}")


def find_unrestored_partitions(
    cluster: Cluster, database: Database, partition_ids: Collection[int]
) -> list[int]:
    """Returns the partitions that need a restore: more outcomes are published than stored."""
    # Read the end offsets first, so the snapshot includes every outcome below those offsets.
    end_offsets = cluster.get_end_offsets(cluster.settings.outcomes_topic, partition_ids)
    with database.snapshot() as connection:
        partitions = read_partitions(connection, partition_ids)
    unrestored_rows = [row for row in partitions if _is_behind(cluster, row, end_offsets)]
    return [row.kafka_partition for row in unrestored_rows]


def _is_behind(cluster: Cluster, partition: Partition, end_offsets: dict[int, int]) -> bool:
    end = end_offsets[partition.kafka_partition]
    try:
        with closing(read_new_outcomes(cluster, partition, end)) as outcomes:
            return next(outcomes, None) is not None
    except Halt:
        return True


def _read_outcomes(
    cluster: Cluster, partition_id: int, start: int, end: int, outbox: Sequence[OutcomeBatch]
) -> Generator[tuple[OutcomePrefix, int]]:
    """Yields each outcome of the topic and then of `outbox`, with its size in bytes."""
    topic = cluster.settings.outcomes_topic
    with closing(scan_partition(cluster.settings, topic, partition_id, start, end)) as chunks:
        values = chain(
            ((message.offset(), message.value() or b"") for chunk in chunks for message in chunk),
            ((-1, value) for batch in outbox for _, value in batch.outcomes),
        )
        for offset, value in values:
            try:
                yield decode_outcome_prefix(value), len(value)
            except Undecodable as error:
                raise Halt(partition_id, f"At offset {offset}, {error}.") from None


class Restorer:
    """Builds the batches that restore one partition from its published outcomes.

    Commit each batch before requesting the next batch, and call `close` at the end.
    """

    def __init__(
        self,
        cluster: Cluster,
        partition: Partition,
        outbox: Sequence[OutcomeBatch] = (),
        until: int | None = None,
    ) -> None:
        """A rebuild also passes the live `outbox` and `until`, the last sequence to restore."""
        self.partition = partition
        settings = cluster.settings
        self._partition_id = partition_id = partition.kafka_partition
        self._until = until
        self.outcomes_end = cluster.get_end_offset(settings.outcomes_topic, partition_id)
        self._outcomes = read_new_outcomes(cluster, partition, self.outcomes_end, outbox, until)
        self._next_outcome = next(self._outcomes, None)
        topic = settings.decisions_topic
        end = cluster.get_end_offset(topic, partition_id)
        self._chunks = scan_partition(settings, topic, partition_id, partition.next_offset, end)
        self._progress = Progress(f"restoring offsets of partition {partition_id}", end)
        self._decoder = EntryDecoder(partition, get_schema_registry(settings))
        self._records: deque[Message] = deque()
        self._byte_count = 0

    @property
    def is_done(self) -> bool:
        return self._next_outcome is None

    def close(self) -> None:
        self._outcomes.close()
        self._chunks.close()

    def read_next_batch(self, limit: int | None = None) -> PartitionWork:
        limit = min(limit or MAX_BATCH, MAX_BATCH)
        outcomes: list[OutcomePrefix] = []
        entries: list[Entry] = []
        next_offset = self.partition.next_offset
        self._progress.report_count(next_offset)
        self._byte_count = 0
        while self._next_outcome and len(outcomes) < limit and self._byte_count < 3 * MAX_BYTES:
            outcome, size = self._next_outcome
            if outcome.offset >= next_offset and not self._is_carried_over(outcome):
                entries.append(self._read_entry(outcome))
                next_offset = outcome.offset + 1
            outcomes.append(outcome)
            self._byte_count += size
            self._next_outcome = next(self._outcomes, None)
            if entries and ends_transaction(entries[-1]):
                break
        is_last = self.is_done and self._until is None
        work = PartitionWork(
            partition=self.partition, entries=entries, published=outcomes, is_end_of_log=is_last
        )
        if any(outcome.error_class for outcome in outcomes) and self._peek_record():
            work.next_entry = self._decoder.decode([self._records[0]])[0]
        return work

    def _peek_record(self) -> bool:
        """Returns whether the log has an unread record, which is then first in `_records`."""
        if not self._records:
            self._records.extend(next(self._chunks, ()))
        return bool(self._records)

    def _is_carried_over(self, outcome: OutcomePrefix) -> bool:
        key = outcome.offset, outcome.operation_id
        return key in self.partition.earlier_generation_pending and outcome.sets_status

    def _read_entry(self, outcome: OutcomePrefix) -> Entry:
        while True:
            message = self._records.popleft() if self._peek_record() else None
            if message is None or message.offset() > outcome.offset:
                cause = "the record is missing from the log"
                raise IrreproducibleOutcome(self._partition_id, outcome, cause)
            if message.offset() == outcome.offset:
                break
        self._byte_count += len(message)
        if outcome.status == DEAD_LETTER:
            return create_dead_letter(message, outcome.reason or "", outcome.detail)
        return self._decoder.decode([message])[0]
