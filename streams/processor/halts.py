"""Compares the Kafka logs with a partition's stored position to find the cause of a halt."""

from collections.abc import Collection
from typing import Self

from msgspec import Struct

from ...projector.storage.partitions import Partition
from ..kafka.cluster import Cluster, Topic, Topics
from ..kafka.continuity import RecordId, find_replaced_partitions

_ADOPT_HINT = "If this is intended, run `orderlane adopt`."
CHECKPOINT_HINT = (
    "Restore a newer backup, or load a checkpoint into an empty database with "
    "`orderlane init --from LOCATION`."
)


class TopicSnapshot(Struct, frozen=True):
    """A snapshot of the topics' ids and offsets.

    Read the snapshot after the stored positions, so that an intact log never ends before them.
    """

    names: list[str]
    cluster_id: str
    topics: Topics
    start_offsets: dict[int, int]
    end_offsets: dict[int, int]
    outcome_end_offsets: dict[int, int]
    overwritten_partitions: set[int]
    """The partitions of the decisions topic that no longer contain their last applied record."""
    is_trimmed: bool = False
    """Whether outcomes were deleted too. It is read only if unapplied records were deleted."""

    @classmethod
    def read(cls, cluster: Cluster, partitions: Collection[Partition]) -> Self:
        partition_ids = [partition.kafka_partition for partition in partitions]
        topics = cluster.get_topics()
        decisions, outcomes = (_filter_existing_ids(partition_ids, topic) for topic in topics)
        last_records = zip(partition_ids, map(get_last_record, partitions), strict=True)
        records = {key: record for key, record in last_records if record and key in decisions}
        start_offsets = cluster.get_start_offsets(cluster.topic_names[0], decisions)
        is_trimmed = any(
            start_offsets.get(row.kafka_partition, 0) > row.next_offset for row in partitions
        ) and any(cluster.get_start_offsets(cluster.topic_names[1], outcomes).values())
        return cls(
            cluster.topic_names,
            cluster.get_cluster_id(),
            topics,
            start_offsets,
            cluster.get_end_offsets(cluster.topic_names[0], decisions, committed=False),
            cluster.get_end_offsets(cluster.topic_names[1], outcomes),
            find_replaced_partitions(cluster, cluster.topic_names[0], records),
            is_trimmed,
        )

    def find_halt_cause(self, partition: Partition, last_published: int | None) -> str | None:
        """Returns the reason to halt `partition`, or None.

        `last_published` is the last sequence removed from the outbox. None skips the check for lost
        outcomes.
        """
        cause = self.find_id_mismatch(partition) or self.find_truncation(partition, last_published)
        return cause or self.find_deleted_offsets(partition)

    def find_id_mismatch(self, partition: Partition) -> str | None:
        """Returns a halt cause if the cluster id or a topic id differs from the stored id."""
        if self.cluster_id != partition.cluster_id:
            actual_text = f"The Kafka cluster id is {self.cluster_id}"
            expected_text = f"the database belongs to cluster {partition.cluster_id}"
            return f"{actual_text}, but {expected_text}. Check the addresses. {_ADOPT_HINT}"
        replaced_flags = self._get_replaced_flags(partition)
        for name, topic, is_replaced in zip(self.names, self.topics, replaced_flags, strict=True):
            if is_replaced:
                return f"Topic {name} was deleted{' and recreated' if topic else ''}. {_ADOPT_HINT}"
        return None

    def find_truncation(self, partition: Partition, last_published: int | None) -> str | None:
        if self.has_lost_decisions(partition):
            symptom = (
                f"the log ends before the next offset to apply, {partition.next_offset}"
                if self.end_offsets.get(partition.kafka_partition, 0) < partition.next_offset
                else f"offset {partition.last_record_offset} holds a different record from the "
                "applied record, so the log was truncated and refilled"
            )
            return f"Topic {self.names[0]} has lost records: {symptom}. {_ADOPT_HINT}"
        if last_published is not None and self.has_lost_outcomes(partition, last_published):
            cause = f"has lost outcomes: the last acknowledged sequence is {last_published}"
            return f"Topic {self.names[1]} {cause}. {_ADOPT_HINT}"
        return None

    def is_same_decisions_topic(self, partition: Partition) -> bool:
        return not self._get_replaced_flags(partition)[0]

    def has_lost_decisions(self, partition: Partition) -> bool:
        partition_id = partition.kafka_partition
        is_truncated = self.end_offsets.get(partition_id, 0) < partition.next_offset
        is_overwritten = partition_id in self.overwritten_partitions
        return self._get_replaced_flags(partition)[0] or is_truncated or is_overwritten

    def has_lost_outcomes(self, partition: Partition, last_published: int) -> bool:
        end = self.outcome_end_offsets.get(partition.kafka_partition, 0)
        is_truncated = end < last_published + partition.outcome_shift
        return self._get_replaced_flags(partition)[1] or is_truncated

    def find_deleted_offsets(self, partition: Partition) -> str | None:
        partition_id = partition.kafka_partition
        if (start := self.start_offsets[partition_id]) <= partition.next_offset:
            return None
        offsets = f"Offsets {partition.next_offset} to {start - 1}"
        hint = f"To continue without them, run `orderlane skip --partition {partition_id}`."
        if self.is_trimmed:
            hint = f"The database may be older than the last trim. {CHECKPOINT_HINT} {hint}"
        return f"{offsets} were deleted before they were applied here. {hint}"

    def _get_replaced_flags(self, partition: Partition) -> list[bool]:
        return [
            topic is None or (self.cluster_id, topic.id) != (partition.cluster_id, stored_id)
            for topic, stored_id in zip(self.topics, get_topic_ids(partition), strict=True)
        ]


def _filter_existing_ids(partition_ids: list[int], topic: Topic | None) -> list[int]:
    partition_count = topic.partitions if topic else 0
    return [partition_id for partition_id in partition_ids if partition_id < partition_count]


def get_topic_ids(partition: Partition) -> tuple[str, str]:
    return partition.decisions_topic_id, partition.outcomes_topic_id


def get_last_record(partition: Partition) -> RecordId | None:
    offset, append_time = partition.last_record_offset, partition.last_record_time
    return None if offset is None or append_time is None else RecordId(offset, append_time)


def get_log_identity(cluster: Cluster, decisions: Topic, outcomes: Topic) -> dict[str, str]:
    topic_ids = {"decisions_topic_id": decisions.id, "outcomes_topic_id": outcomes.id}
    return {"cluster_id": cluster.get_cluster_id(), **topic_ids}
