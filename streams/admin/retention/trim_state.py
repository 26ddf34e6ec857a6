"""Reads the live database's positions for `trim`, and rejects a log that does not match them."""

from msgspec import Struct

from ....projector.queries.dead_letters import DeadLetterId
from ....projector.storage.clock import read_server_time
from ....projector.storage.database import Database
from ....projector.storage.outbox import read_last_published_sequence
from ....projector.storage.partitions import Partition, read_partition_counts, read_partitions
from ....projector.storage.shards import detect_shard_moves
from ....schemas.errors import OrderlaneError
from ...kafka.cluster import Cluster
from ...processor.halts import TopicSnapshot
from .trim_rows import (
    PendingRecord,
    read_oldest_dead_letters,
    read_oldest_pending,
    read_unpublished_archives,
)


class LiveState(Struct, frozen=True):
    """One snapshot of each partition."""

    server_time: int
    partitions: list[Partition]
    published_sequences: list[int]
    pending_records: list[PendingRecord]
    dead_letter_ids: list[DeadLetterId]
    unpublished_archives: list[tuple[int, str]]

    @property
    def generations(self) -> list[int]:
        return [partition.generation for partition in self.partitions]


class LiveLog(Struct, frozen=True):
    cluster: Cluster
    database: Database

    def read_partitions(self) -> list[Partition]:
        with self.database.snapshot() as connection:
            return read_partitions(connection)

    def read_state(self) -> LiveState:
        """Raises `OrderlaneError` if a partition is halted, or does not match the topics."""
        with self.database.snapshot() as connection, detect_shard_moves(connection):
            partitions, counts = read_partitions(connection), read_partition_counts(connection)
            state = LiveState(
                read_server_time(connection),
                partitions,
                [read_last_published_sequence(connection, row) for row in partitions],
                read_oldest_pending(connection),
                read_oldest_dead_letters(connection),
                read_unpublished_archives(connection),
            )
        topics = TopicSnapshot.read(self.cluster, partitions)
        for partition, sequence in zip(partitions, state.published_sequences, strict=True):
            partition_id = partition.kafka_partition
            if cause := topics.find_halt_cause(partition, sequence) or counts[partition_id].halt:
                raise OrderlaneError(
                    f"cannot trim while partition {partition_id} is halted. {cause}"
                )
        return state
