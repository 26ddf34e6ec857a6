"""Selects the checkpoint for `--from`, and checks that the topics continue from it."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain

from sqlalchemy import Connection

from ....projector.retention.checkpoint_load import load_checkpoint
from ....projector.retention.location import Location
from ....projector.retention.manifest import Checkpoint, CheckpointError, select_checkpoint
from ....projector.retention.parquet import read_tables
from ....projector.rules.errors import Halt
from ....projector.storage.outbox import OutcomeBatch, decode_outbox_row
from ....projector.storage.partitions import Partition, read_partitions
from ....schemas.errors import Undecodable
from ....schemas.outcome import decode_outcome_prefix
from ...kafka.cluster import Cluster
from ...kafka.reader import scan_partition
from ...processor.halts import TopicSnapshot
from ...processor.restore import read_new_outcomes
from ...projection import open_snapshot
from ...runtime.logs import Progress
from ...settings import Settings


def select_live_checkpoint(settings: Settings, location: str | os.PathLike[str]) -> Checkpoint:
    """Returns the checkpoint for `rebuild` or `replay`.

    Raises `CheckpointError` unless it is an earlier state of the live database, and no later record
    has been deleted.
    """
    checkpoint = select_checkpoint(Location.parse(location), settings.namespace)
    with open_snapshot(settings) as connection:
        live_partitions = read_partitions(connection)
    if cause := checkpoint.find_history_mismatch(live_partitions):
        raise CheckpointError(cause)
    cluster = Cluster(settings)
    if cause := TopicSnapshot.read(cluster, []).find_id_mismatch(live_partitions[0]):
        raise CheckpointError(f"checkpoint {checkpoint} belongs to other topics. {cause}")
    check_topics_continue(cluster, checkpoint)
    return checkpoint


def check_topics_continue(cluster: Cluster, checkpoint: Checkpoint) -> None:
    """Raises unless both topics have the history of `checkpoint`, and every later record.

    Topics that were restored from a backup keep their ids, and can grow past the checkpoint again.
    """
    topics = TopicSnapshot.read(cluster, checkpoint.manifest.build_partitions())
    for partition, _ in _find_truncations(topics, checkpoint):
        raise CheckpointError(
            f"checkpoint {checkpoint} does not match partition {partition.kafka_partition}: "
            f"Kafka has lost records below offset {partition.next_offset}, or their outcomes"
        )
    _check_not_trimmed(cluster, checkpoint)
    _check_outbox_published(cluster, checkpoint)


def restore_checkpoint(
    connection: Connection,
    cluster: Cluster,
    location: str | os.PathLike[str],
    for_adopt: bool,
    distribute_tables: Callable[[int], object],
) -> tuple[Checkpoint, bool]:
    """Loads a checkpoint for `init`. Returns it, and whether the namespace needs `adopt`.

    `distribute_tables` receives the checkpoint's partition count.
    """
    namespace = cluster.settings.namespace
    checkpoint = select_checkpoint(Location.parse(location), namespace)
    partitions = checkpoint.manifest.build_partitions()
    logs = TopicSnapshot.read(cluster, partitions)
    id_mismatch = logs.find_id_mismatch(partitions[0])
    cause = id_mismatch or next((cause for _, cause in _find_truncations(logs, checkpoint)), None)
    if cause and not for_adopt:
        raise CheckpointError(
            f"checkpoint {checkpoint} does not match the topics, and may belong to another "
            f"deployment. {cause} `adopt` needs a database, so first repeat this command with "
            "--for-adopt"
        )
    if not id_mismatch:
        _check_not_trimmed(cluster, checkpoint)
    if not cause:
        _check_outbox_published(cluster, checkpoint)
    load_schema(connection, namespace, checkpoint, partial(distribute_tables, len(partitions)))
    return checkpoint, cause is not None


def load_schema(
    connection: Connection,
    schema: str,
    checkpoint: Checkpoint,
    distribute_tables: Callable[[], object],
) -> None:
    load_checkpoint(
        connection,
        schema,
        checkpoint,
        distribute_tables,
        lambda *phase: Progress(*phase).report_count,
    )


def _find_truncations(
    topics: TopicSnapshot, checkpoint: Checkpoint
) -> Iterator[tuple[Partition, str]]:
    """Yields each partition whose topics lack records that `checkpoint` covers, and the cause."""
    manifest = checkpoint.manifest
    for partition, position in zip(manifest.build_partitions(), manifest.positions, strict=True):
        if cause := topics.find_truncation(partition, position.last_published_sequence):
            yield partition, cause


def _find_trimmed_records(cluster: Cluster, partitions: Sequence[Partition]) -> str | None:
    """Describes the first deleted records that a restore from `partitions` needs, if any."""
    for name, topic in zip(cluster.topic_names, cluster.get_topics(), strict=True):
        starts = cluster.get_start_offsets(name, range(topic.partitions if topic else 0))
        for partition_id, start in sorted(starts.items()):
            if partition_id >= len(partitions):  # The partition was added later.
                needed_offset = 0
            elif name == cluster.settings.decisions_topic:
                needed_offset = partitions[partition_id].next_offset
            else:
                needed_offset = _find_needed_outcome_offset(
                    cluster, partitions[partition_id], start
                )
            if needed_offset < start:
                offsets = f"offsets {needed_offset} to {start - 1}"
                return f"{offsets} of topic {name}, partition {partition_id}, were deleted"
    return None


def _check_outbox_published(cluster: Cluster, checkpoint: Checkpoint) -> None:
    """Raises if the topic has other outcomes for the sequences in the checkpoint's outbox.

    That happens if the database lost unpublished outcomes, and their records were decided again.
    """
    topic = cluster.settings.outcomes_topic
    for position in checkpoint.manifest.positions:
        partition_id = position.kafka_partition
        if position.last_published_sequence == position.last_sequence:
            continue
        batches = _read_outbox(checkpoint, partition_id)
        outcomes = (
            decode_outcome_prefix(value) for batch in batches for _, value in batch.outcomes
        )
        expected_by_sequence = {outcome.sequence: outcome for outcome in outcomes}
        start = cluster.get_start_offset(topic, partition_id)
        end = cluster.get_end_offset(topic, partition_id)
        start = max(start, position.first_needed_outcome_offset)
        with closing(scan_partition(cluster.settings, topic, partition_id, start, end)) as chunks:
            for message in chain.from_iterable(chunks):
                try:
                    actual = decode_outcome_prefix(message.value() or b"")
                except Undecodable:
                    continue  # The restore reports such a record.
                if actual.sequence > position.last_sequence:
                    break
                if actual != expected_by_sequence.pop(actual.sequence, actual):
                    raise CheckpointError(
                        f"checkpoint {checkpoint} has an outcome {actual.sequence} of partition "
                        f"{partition_id} that differs from the published one, so the database was "
                        "restored to an earlier state after this checkpoint; use another one"
                    )


def _read_outbox(checkpoint: Checkpoint, partition_id: int) -> Iterator[OutcomeBatch]:
    for file in checkpoint.manifest.tables["outbox"]:
        for table in read_tables(checkpoint.directory, file.name):
            for row in table.to_pylist():
                if row["kafka_partition"] == partition_id:
                    records = bytes.fromhex(row["records"].removeprefix("\\x"))
                    yield decode_outbox_row(
                        partition_id, row["last_sequence"], row["size"], records
                    )


def _check_not_trimmed(cluster: Cluster, checkpoint: Checkpoint) -> None:
    if cause := _find_trimmed_records(cluster, checkpoint.manifest.build_partitions()):
        raise CheckpointError(
            f"checkpoint {checkpoint} is older than the trimmed topics: {cause}; use a newer one"
        )


def _find_needed_outcome_offset(cluster: Cluster, partition: Partition, start: int) -> int:
    """Returns a lower bound of the next outcome's offset. `start` is the topic's start offset."""
    offset = max(0, partition.last_sequence + partition.outcome_shift)
    if start <= offset:
        return offset
    # Republished outcomes can have moved the next outcome to `start` or later.
    end = cluster.get_end_offset(cluster.settings.outcomes_topic, partition.kafka_partition)
    try:
        with closing(read_new_outcomes(cluster, partition, end)) as outcomes:
            next(outcomes, None)
    except Halt:
        return offset
    return start if start < end else offset
