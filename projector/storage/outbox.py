"""Stores committed outcomes until the broker acknowledges them, in one row per batch."""

from collections import Counter
from collections.abc import Collection, Mapping
from compression import zstd

import msgspec
from msgspec import Struct
from sqlalchemy import Connection, func, select, text

from ...schemas.outcome import APPLIED
from ..rules.batch import Batch
from ..rules.errors import Halt
from . import tables
from .bulk import WritePipeline, build_input_relation, build_key_condition, encode_column_arrays
from .outcome_encoder import encode_outcome
from .partitions import Partition
from .shards import IN_SHARD, bind_shard

Records = list[tuple[str | None, bytes]]
type OutcomeBatchId = tuple[int, int]
type OutcomeKind = tuple[str, str | None, bool]
"""An outcome's status, reason and duplicate flag."""

_ZSTD_OPTIONS: dict[int, int] = {
    zstd.CompressionParameter.compression_level: -1,
    zstd.CompressionParameter.checksum_flag: 1,
}
_decode_records = msgspec.msgpack.Decoder(Records).decode
_KEY_COLUMNS = {"kafka_partition": "smallint", "last_sequence": "bigint"}
_INSERT = text("""
    INSERT INTO outbox (kafka_partition, last_sequence, size, records) VALUES (
        CAST(:partition_id AS smallint), CAST(:sequence AS bigint), CAST(:size AS integer), :records
    )
""")
_DELETE = text(
    f"DELETE FROM outbox stored USING {build_input_relation(_KEY_COLUMNS)} "
    f"WHERE {build_key_condition(_KEY_COLUMNS)} AND {IN_SHARD}"
)


class OutcomeBatch(Struct):
    kafka_partition: int
    last_sequence: int
    size: int
    records: bytes
    """The outcomes as MessagePack in a Zstandard frame, which avoids most of the WAL volume."""
    outcomes: Records
    """The Kafka key and value of each outcome."""
    kinds: Mapping[OutcomeKind, int] = {}
    """The outcome count for each kind. It is empty for a batch that was read from the outbox."""

    @property
    def uncompressed_bytes(self) -> int:
        return zstd.get_frame_info(self.records).decompressed_size or 0


def encode_outcome_batch(batch: Batch) -> OutcomeBatch:
    last_v1_sequence = batch.sequence if batch.last_v1_sequence is None else batch.last_v1_sequence
    outcomes, kinds = [], Counter[OutcomeKind]()
    for fact in batch.outcomes:
        outcomes.append(encode_outcome(fact, fact.sequence <= last_v1_sequence))
        if fact.status != APPLIED or fact.duplicate:
            kinds[fact.status, fact.reason, fact.duplicate] += 1
    if applied_count := len(outcomes) - kinds.total():
        kinds[APPLIED, None, False] = applied_count
    records = zstd.compress(msgspec.msgpack.encode(outcomes), options=_ZSTD_OPTIONS)
    return OutcomeBatch(batch.partition_id, batch.sequence, len(outcomes), records, outcomes, kinds)


def store_outcome_batch(pipeline: WritePipeline, batch: OutcomeBatch) -> None:
    key = {"partition_id": batch.kafka_partition, "sequence": batch.last_sequence}
    pipeline.execute(_INSERT, {**key, "size": batch.size, "records": batch.records})


def delete_outcome_batches(pipeline: WritePipeline, batch_ids: Collection[OutcomeBatchId]) -> None:
    if batch_ids:
        arrays = encode_column_arrays(_KEY_COLUMNS, batch_ids)
        pipeline.execute(_DELETE, bind_shard(pipeline.connection, min(batch_ids)[0], arrays))


def read_last_published_sequence(connection: Connection, partition: Partition) -> int:
    """Returns the sequence up to which the broker has acknowledged every outcome."""
    table = tables.outbox
    query = select(func.min(table.c.last_sequence - table.c.size))
    query = query.where(table.c.kafka_partition == partition.kafka_partition)
    published_sequence = connection.scalar(query)
    return partition.last_sequence if published_sequence is None else int(published_sequence)


def read_oldest_batch_ids(
    connection: Connection, partition_ids: Collection[int]
) -> list[OutcomeBatchId]:
    """Returns the key of the oldest outbox row of each of `partition_ids` that has one."""
    query = text("""
        SELECT kafka_partition, min(last_sequence) FROM outbox
        WHERE kafka_partition = ANY(:partition_ids) GROUP BY 1
    """)
    rows = connection.execute(query, {"partition_ids": list(partition_ids)})
    return [(partition_id, sequence) for partition_id, sequence in rows]


def read_outcome_batches(connection: Connection, partition_id: int) -> list[OutcomeBatch]:
    table = tables.outbox
    query = select(table).filter_by(kafka_partition=partition_id).order_by(table.c.last_sequence)
    return [decode_outbox_row(*row) for row in connection.execute(query)]


def decode_outbox_row(partition_id: int, sequence: int, size: int, records: bytes) -> OutcomeBatch:
    try:
        outcomes = _decode_records(zstd.decompress(records))
    except zstd.ZstdError, msgspec.DecodeError:
        cause = f"The outbox row that ends at outcome {sequence} is corrupt. Restore the database."
        raise Halt(partition_id, cause) from None
    return OutcomeBatch(partition_id, sequence, size, records, outcomes)
