"""Stores a subscriber group's position in each partition: an offset and the preceding sequence.

Positions are committed as group offsets, and backed up to a compacted topic. Kafka expires the
offsets of a group that has been empty for a week. Without the backup, that group would be treated
as new, and would skip unhandled outcomes or repeat all handled outcomes.
"""

import logging
import re
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

import msgspec
from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition
from msgspec import Struct

from ...schemas.errors import InputError, OrderlaneError, SendError, UnavailableError
from ..kafka.clients import translate_kafka_errors
from ..kafka.cluster import TIMEOUT_SECONDS, Cluster
from ..kafka.continuity import RecordId, find_replaced_partitions
from ..kafka.groups import COORDINATOR_ERROR_CODES, COORDINATOR_RETRY_SECONDS
from ..kafka.reader import find_time_offsets, scan_partition
from ..kafka.topics import create_auxiliary_topic, require_topics
from ..kafka.writer import LogWriter
from ..settings import Settings
from .start_offsets import Start, read_previous_records, read_sequence_before, resolve_start_offsets

_TOPIC_CONFIG = {"cleanup.policy": "compact", "segment.bytes": str(50 * 1024 * 1024)}
"""The active segment is never compacted, and a lookup reads the whole segment. Some providers
reject a smaller `segment.bytes`."""
RESET_HINT = "Reset the group's offsets with Kafka's tools, or use a new group"

_GROUP_NAME_PATTERN = re.compile("[A-Za-z0-9._-]{1,100}")
_METADATA_PATTERN = re.compile(r"(\d+)@([^@]+)(?:@(\d+)@(\d+))?")
_DEFAULT_METADATA = "0", "", "0", "0"

log = logging.getLogger("orderlane")


class GroupPosition(Struct):
    offset: int
    sequence: int = 0
    """The highest sequence before `offset`, or 0 if unknown. No outcome up to it is redelivered."""
    append_time: int = 0
    """The append time of the outcome just before `offset`, or 0 if unknown."""
    lost_sequence: int = 0
    """The highest sequence that was handled and then lost from the topic."""


type Positions = dict[int, GroupPosition]
"""A group's positions, by partition."""


def get_last_records(positions: Positions) -> dict[int, RecordId]:
    """Returns the id of the record before each position that has a known `append_time`."""
    return {
        partition: RecordId(position.offset - 1, position.append_time)
        for partition, position in positions.items()
        if position.append_time
    }


def get_subscribers_topic(settings: Settings) -> str:
    return f"{settings.namespace}.subscribers"


class BackupReader:
    """Reads the position backup of every group. Each call fetches only the new records."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._topic = cluster, get_subscribers_topic(cluster.settings)
        self._topic_id, self._next_offset = "", 0
        self._values: dict[bytes, bytes | None] = {}

    def read_positions(self, outcomes_topic_id: str) -> dict[str, Positions]:
        """Returns each group's positions in the outcomes topic that has `outcomes_topic_id`."""
        cluster, name = self._cluster, self._topic
        if not (topic := cluster.find_topic(name)):
            return {}
        start, end = cluster.get_start_offset(name, 0), cluster.get_end_offset(name, 0)
        if topic.id != self._topic_id or not start <= self._next_offset <= end:
            self._topic_id, self._next_offset, self._values = topic.id, start, {}
        for chunk in scan_partition(cluster.settings, name, 0, self._next_offset, end):
            self._values.update((message.key(), message.value()) for message in chunk)
        self._next_offset = end
        key_pattern = re.compile(rb"([\w.-]+)/%s/(\d+)" % re.escape(outcomes_topic_id.encode()))
        decode = msgspec.json.Decoder(GroupPosition).decode
        positions: dict[str, Positions] = {}
        for key, value in self._values.items():
            if value and (match := key_pattern.fullmatch(key or b"")):
                positions.setdefault(match[1].decode(), {})[int(match[2])] = decode(value)
        return positions


class PositionBackup:
    def __init__(self, cluster: Cluster, group: str) -> None:
        self.cluster, self.group = cluster, group
        self._topic = get_subscribers_topic(cluster.settings)
        self.outcomes_topic, self.outcomes = cluster.topic_names[1], require_topics(cluster)[1]
        # The key includes the topic id, because positions are invalid in a recreated topic.
        self._prefix = f"{group}/{self.outcomes.id}/".encode()
        self._writer: LogWriter | None = None
        self._written_values: dict[int, bytes] = {}
        self._ensure_topic()

    def read_positions(self, partitions: Collection[int]) -> Positions:
        self._ensure_topic()
        backups = BackupReader(self.cluster).read_positions(self.outcomes.id)
        return {
            key: entry for key, entry in backups.get(self.group, {}).items() if key in partitions
        }

    def write_positions(self, positions: Positions, timeout: float) -> bool:
        """Writes the changed positions. Returns whether the write completed within `timeout`."""
        changed_records = []
        # Write partition 0 last, so that its entry implies a complete backup of a new group.
        for partition in sorted(positions, reverse=True):
            value = msgspec.json.encode(positions[partition])
            if self._written_values.get(partition) != value:
                self._written_values[partition] = value
                changed_records.append((self._build_key(partition), value))
        writer = self._writer = self._writer or LogWriter(self.cluster.settings, self._topic)
        try:
            writer.write(0, changed_records)
            return not writer.drain(timeout)
        except SendError:
            self.close()
            raise

    def delete_positions(self) -> None:
        """Writes a tombstone for each partition. Raises unless Kafka acknowledges them all."""
        writer = self._writer = self._writer or LogWriter(self.cluster.settings, self._topic)
        tombstones: list[Any] = [
            (self._build_key(key), None) for key in range(self.outcomes.partitions)
        ]
        writer.write(0, tombstones)
        if writer.drain(2 * TIMEOUT_SECONDS):
            message = (
                f"Kafka did not acknowledge the deletion of the backup of group {self.group!r}"
            )
            raise UnavailableError(message)

    def check_topic(self) -> None:
        """Raises if the outcomes topic was recreated: a consumer would skip its first records."""
        if (topic := self.cluster.get_topics()[1]) and topic.id != self.outcomes.id:
            raise OrderlaneError(
                f"topic {self.outcomes_topic} has id {topic.id}, expected {self.outcomes.id}: "
                "it was recreated, so the group's positions are invalid; restart with `start` set"
            )
        self._ensure_topic()

    def close(self) -> None:
        if self._writer:
            self._writer.abandon()
        self._writer, self._written_values = None, {}

    def _ensure_topic(self) -> None:
        """Creates the topic if it is missing, as after a Kafka restore from an older backup."""
        if not self.cluster.has_topic(self._topic):
            self.close()
            create_auxiliary_topic(self.cluster, self._topic, _TOPIC_CONFIG)

    def _build_key(self, partition: int) -> bytes:
        return b"%s%d" % (self._prefix, partition)


def check_group_name(group: str) -> str:
    if not (isinstance(group, str) and _GROUP_NAME_PATTERN.fullmatch(group)):
        hint = "use up to 100 characters of A-Z, a-z, 0-9, ., _ and -"
        raise InputError(f"invalid group name {group!r}: {hint}")
    return group


def read_committed_positions(
    consumer: Consumer, backup: PositionBackup, partitions: Collection[int]
) -> Positions:
    assignment = [TopicPartition(backup.outcomes_topic, partition) for partition in partitions]

    def fetch_offsets(timeout: float) -> list[TopicPartition]:
        entries = consumer.committed(assignment, timeout)
        _raise_first_error(entries)
        return entries

    with translate_kafka_errors("read the group's committed offsets"):
        committed_entries = _retry_coordinator_errors(fetch_offsets)
    return parse_committed_positions(committed_entries, backup.outcomes.id)


def parse_committed_positions(entries: list[TopicPartition], outcomes_topic_id: str) -> Positions:
    positions = {}
    for entry in entries:
        # Resetting offsets with Kafka's tools clears the sequence, so outcomes are redelivered.
        match = _METADATA_PATTERN.fullmatch(entry.metadata or "")
        fields = match.groups("0") if match else _DEFAULT_METADATA
        sequence, topic_id, append_time, lost_sequence = fields
        # Kafka keys commits by topic name, so ignore commits made before a topic recreation.
        if entry.offset >= 0 and topic_id in ("", outcomes_topic_id):
            positions[entry.partition] = GroupPosition(
                entry.offset, int(sequence), int(append_time), int(lost_sequence)
            )
    return positions


def commit_group_positions(
    consumer: Consumer, backup: PositionBackup, positions: Positions, *, wait: bool
) -> None:
    """Commits `positions` as the group's offsets. Raises `KafkaException` on failure."""
    topic_id, offsets = backup.outcomes.id, []
    for partition, position in positions.items():
        metadata = f"{position.sequence}@{topic_id}@{position.append_time}@{position.lost_sequence}"
        offsets.append(TopicPartition(backup.outcomes_topic, partition, position.offset, metadata))
    if wait:
        _raise_first_error(consumer.commit(offsets=offsets, asynchronous=False))
    else:
        consumer.commit(offsets=offsets, asynchronous=True)


def ensure_group(consumer: Consumer, backup: PositionBackup, start: Start | None) -> None:
    """Stores a new group's position in every partition, before any member calls the handler."""
    group, partitions = backup.group, range(backup.outcomes.partitions)
    if read_committed_positions(consumer, backup, partitions):
        return
    if 0 in (positions := backup.read_positions(partitions)):
        log.warning("group %r has no committed offsets; resuming from its position backup", group)
    else:
        positions = _read_initial_positions(backup.cluster, group, start)
        if not backup.write_positions(positions, 2 * TIMEOUT_SECONDS):
            message = f"Kafka did not acknowledge the initial positions of group {group!r}"
            raise UnavailableError(message)
    with translate_kafka_errors(f"commit the initial offsets of group {group!r}"):
        try:
            # `Consumer.commit` has no timeout parameter.
            _retry_coordinator_errors(
                lambda _: commit_group_positions(consumer, backup, positions, wait=True)
            )
        except KafkaException as error:
            # Kafka accepts this commit only for an empty group. A non-empty group has offsets.
            if error.args[0].code() != KafkaError.UNKNOWN_MEMBER_ID:
                raise


def _read_initial_positions(cluster: Cluster, group: str, start: Start | None) -> Positions:
    if start is None:
        raise InputError(
            f"group {group!r} has no stored position. Pass start='earliest' to handle every "
            "past outcome, start='latest' to skip them, or a datetime"
        )
    log.warning("group %r has no stored position; using start=%s", group, start)
    return _read_positions_at(cluster, resolve_start_offsets(cluster, start))


def _read_positions_at(cluster: Cluster, offsets: Mapping[int, int]) -> Positions:
    """Returns the position of a group that has handled every outcome before `offsets`."""
    records = read_previous_records(cluster, offsets)
    positions = {}
    for partition, offset in offsets.items():
        sequence = read_sequence_before(cluster, partition, offset)
        append_time = records[partition].append_time if partition in records else 0
        positions[partition] = GroupPosition(offset, sequence, append_time)
    return positions


def repair_positions(cluster: Cluster, positions: Positions) -> Positions:
    """Returns a new position for each partition whose log was truncated below its position.

    Raises `OrderlaneError` if the group cannot continue without missing outcomes.
    """
    topic = cluster.settings.outcomes_topic
    earliest_offsets = cluster.get_start_offsets(topic, positions)
    end_offsets = cluster.get_end_offsets(topic, positions)
    for partition, position in positions.items():
        if position.offset < earliest_offsets[partition]:
            problem = "outcomes were deleted before this group handled them"
        elif position.offset > end_offsets[partition] and not position.append_time:
            problem = f"the log ends at offset {end_offsets[partition]}, so it was truncated"
        else:
            continue
        raise OrderlaneError(
            f"topic {topic} partition {partition} no longer contains offset {position.offset}: "
            f"{problem}. {RESET_HINT}"
        )
    new_positions = _read_positions_at(cluster, find_rewind_offsets(cluster, positions))
    for partition, position in new_positions.items():
        old_position = positions[partition]
        position.lost_sequence = max(old_position.sequence, old_position.lost_sequence)
        message = "topic %s partition %d was truncated below offset %d; resuming at offset %d"
        log.warning(message, topic, partition, old_position.offset, position.offset)
    return new_positions


def find_rewind_offsets(cluster: Cluster, positions: Positions) -> dict[int, int]:
    """Returns the resume offset of each partition whose log was truncated below its position.

    That is the offset of the first record that was appended after the last handled outcome.
    """
    topic, records = cluster.settings.outcomes_topic, get_last_records(positions)
    replaced_ids = find_replaced_partitions(cluster, topic, records)
    times = {partition: records[partition].append_time + 1000 for partition in replaced_ids}
    return find_time_offsets(cluster, topic, times) if times else {}


def _retry_coordinator_errors[Result](request: Callable[[float], Result]) -> Result:
    """Calls `request` with the remaining seconds, and retries after a coordinator error.

    A new broker creates and loads `__consumer_offsets` on the first group request, and returns
    these errors until loading ends. The last error is raised after `2 * TIMEOUT_SECONDS`.
    """
    timeout: float = 2 * TIMEOUT_SECONDS
    deadline = time.monotonic() + timeout
    while True:
        try:
            return request(timeout)
        except KafkaException as error:
            timeout = deadline - time.monotonic() - COORDINATOR_RETRY_SECONDS
            if error.args[0].code() not in COORDINATOR_ERROR_CODES or timeout <= 0:
                raise
        time.sleep(COORDINATOR_RETRY_SECONDS)


def _raise_first_error(entries: list[Any]) -> None:
    for entry in entries:
        if entry.error:
            raise KafkaException(entry.error)
