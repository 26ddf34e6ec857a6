"""Computes the offset below which `trim` may delete, for each partition of both topics."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from operator import attrgetter
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from ....schemas.times import to_datetime
from ...consumer.positions import BackupReader, find_rewind_offsets
from ...kafka.cluster import Cluster
from ...kafka.groups import SUBSCRIBER_GROUP, build_group_id
from ...kafka.reader import find_time_offsets
from ..services import read_subscriber_groups
from .trim_checkpoints import CheckpointSelection
from .trim_offsets import read_first_outcomes
from .trim_rows import PendingRecord
from .trim_state import LiveState

type LimitKind = Literal[
    "checkpoint", "processor", "subscriber", "sink", "pending_operation", "dead_letter", "archive"
]

_CHECKPOINT_HINT = "take a newer checkpoint with `orderlane checkpoint`"
_PROCESSOR_HINT = "run `orderlane process` until `orderlane status` shows no lag and no outbox"
_PENDING_HINT = "see `orderlane pending`, then `orderlane resume` or `orderlane cleanup`"


class TrimLimit(Struct, frozen=True):
    """Something that needs the records of one partition from `offset` on."""

    topic: str
    partition: int
    offset: int
    kind: LimitKind
    name: str
    hint: str


class PartitionCut(Struct, frozen=True):
    """The records from `start_offset` up to `cut_offset`, exclusive, are deleted."""

    topic: str
    partition: int
    start_offset: int
    cut_offset: int
    keep_offset: int
    """The first offset that is not older than `keep`."""
    limits: list[TrimLimit]
    """The limits that retain records older than `keep`, lowest offset first."""

    @property
    def offset_count(self) -> int:
        return self.cut_offset - self.start_offset


class TrimPlan(Struct, frozen=True):
    cutoff_time: datetime
    """Records that were appended at or after this time are kept."""
    checkpoints: list[str]
    """The two checkpoints that cover every deleted record, newest first."""
    ignored_checkpoints: list[str]
    """The reason for which each newer or incomplete checkpoint is not counted."""
    cuts: list[PartitionCut]

    @property
    def offset_count(self) -> int:
        return sum(cut.offset_count for cut in self.cuts)


def build_plan(
    cluster: Cluster, state: LiveState, selection: CheckpointSelection, cutoff_time: int
) -> TrimPlan:
    """Returns the plan that keeps the records from `cutoff_time`, in microseconds, on."""
    partition_ids = range(len(state.partitions))
    ranges: dict[tuple[str, int], tuple[int, int]] = {}
    for topic in cluster.topic_names:
        start_offsets = cluster.get_start_offsets(topic, partition_ids)
        keep_offsets = find_time_offsets(cluster, topic, dict.fromkeys(partition_ids, cutoff_time))
        ranges |= {(topic, key): (start_offsets[key], keep_offsets[key]) for key in partition_ids}
    limits = [
        *_generate_checkpoint_limits(cluster, selection, partition_ids),
        *_generate_live_limits(cluster, state),
        # Read the subscribers last, so that a new group has the least time to go unnoticed.
        *_generate_subscriber_limits(cluster, state.partitions[0].outcomes_topic_id),
    ]
    limits_by_key: dict[tuple[str, int], list[TrimLimit]] = {}
    for limit in limits:
        limits_by_key.setdefault((limit.topic, limit.partition), []).append(limit)
    cuts = [compute_cut(*key, *offsets, limits_by_key[key]) for key, offsets in ranges.items()]
    cuts = require_outcome_cut(cuts, cluster.settings.outcomes_topic)
    names = list(map(str, selection.checkpoints))
    return TrimPlan(to_datetime(cutoff_time), names, selection.rejections, cuts)


def compute_cut(
    topic: str, partition: int, start_offset: int, keep_offset: int, limits: Iterable[TrimLimit]
) -> PartitionCut:
    keep_offset = max(start_offset, keep_offset)
    active_limits = [limit for limit in limits if max(start_offset, limit.offset) < keep_offset]
    active_limits.sort(key=attrgetter("offset"))
    cut_offset = max(start_offset, active_limits[0].offset) if active_limits else keep_offset
    return PartitionCut(topic, partition, start_offset, cut_offset, keep_offset, active_limits)


def require_outcome_cut(cuts: list[PartitionCut], outcomes_topic: str) -> list[PartitionCut]:
    """Cancels every cut if the outcomes topic would still start at offset 0 in every partition.

    `init` recognizes a trimmed namespace by a deleted outcome.
    """
    outcome_cuts = {cut.partition: cut for cut in cuts if cut.topic == outcomes_topic}
    if any(cut.cut_offset for cut in outcome_cuts.values()):
        return cuts
    limits = {
        key: [row for row in cut.limits if row.offset <= 0] for key, cut in outcome_cuts.items()
    }
    return [
        replace(cut, cut_offset=cut.start_offset, limits=limits[cut.partition])
        if cut.offset_count > 0
        else cut
        for cut in cuts
    ]


def _generate_checkpoint_limits(
    cluster: Cluster, selection: CheckpointSelection, partition_ids: range
) -> Iterator[TrimLimit]:
    for checkpoint, records in zip(selection.checkpoints, selection.pending_records, strict=True):
        name = str(checkpoint).rpartition("/")[2]
        offsets = {
            position.kafka_partition: (position.next_offset, position.first_needed_outcome_offset)
            for position in checkpoint.manifest.positions
        }
        for key in partition_ids:
            # A checkpoint covers nothing of a partition that was added after it.
            for topic, offset in zip(cluster.topic_names, offsets.get(key, (0, 0)), strict=True):
                yield TrimLimit(topic, key, offset, "checkpoint", name, _CHECKPOINT_HINT)
        # `replay` compares an operation that ends after the checkpoint with its record.
        suffix = f" in checkpoint {name}"
        yield from _generate_pending_limits(cluster, records, suffix, _CHECKPOINT_HINT)


def _generate_live_limits(cluster: Cluster, state: LiveState) -> Iterator[TrimLimit]:
    decisions_topic, outcomes_topic = cluster.topic_names
    for partition, sequence in zip(state.partitions, state.published_sequences, strict=True):
        for topic, offset, name in (
            (decisions_topic, partition.next_offset, "unapplied records"),
            (outcomes_topic, sequence + partition.outcome_shift, "unconfirmed outcomes"),
        ):
            yield TrimLimit(
                topic, partition.kafka_partition, offset, "processor", name, _PROCESSOR_HINT
            )
    yield from _generate_pending_limits(cluster, state.pending_records, "", _PENDING_HINT)
    for letter_id in state.dead_letter_ids:
        hint = f"run `orderlane dead-letters {letter_id}` with --resend or --dismiss"
        position = decisions_topic, letter_id.partition, letter_id.offset
        yield TrimLimit(*position, "dead_letter", str(letter_id), hint)
    # If the staged files of such a batch are lost, the log has the only copy of its orders.
    for key, location in state.unpublished_archives:
        hint = "finish it by running `orderlane archive` again"
        for topic in cluster.topic_names:
            yield TrimLimit(topic, key, 0, "archive", location, hint)


def _generate_pending_limits(
    cluster: Cluster, records: list[PendingRecord], name_suffix: str, hint: str
) -> Iterator[TrimLimit]:
    decisions_topic, outcomes_topic = cluster.topic_names
    first_outcomes = read_first_outcomes(cluster, {record.kafka_partition for record in records})
    for record in records:
        key, name = record.kafka_partition, f"{record.operation_id} ({record.status}){name_suffix}"
        # The time is inexact if the brokers' clocks differ, and the sequence if outcomes were lost.
        offset = find_time_offsets(cluster, outcomes_topic, {key: record.recorded_at})[key]
        if first_outcome := first_outcomes.get(key):
            offset = min(offset, first_outcome.get_min_offset(record.place))
        yield TrimLimit(outcomes_topic, key, offset, "pending_operation", name, hint)
        yield TrimLimit(decisions_topic, key, record.kafka_offset, "pending_operation", name, hint)


def _generate_subscriber_limits(cluster: Cluster, outcomes_topic_id: str) -> Iterator[TrimLimit]:
    """A group resumes from its backup if its offsets expire, so the lower position counts."""
    topic = cluster.settings.outcomes_topic
    prefix = build_group_id(cluster.settings.namespace, SUBSCRIBER_GROUP, "")
    backups = BackupReader(cluster).read_positions(outcomes_topic_id)
    for group in read_subscriber_groups(cluster):
        kind: LimitKind = "sink" if group.kind == "sink" else "subscriber"
        hint = f"let it catch up, or run `orderlane services --retire {group.group_id}`"
        backup = backups.get(group.group_id.removeprefix(prefix), {})
        resume_offsets = {key: position.offset for key, position in backup.items()}
        # A group that has been stopped since a truncation resumes below its stored offset.
        for key, offset in find_rewind_offsets(cluster, backup).items():
            resume_offsets[key] = min(offset, resume_offsets[key])
        for key, offset in group.offsets.items():
            min_offset = min(offset, resume_offsets.get(key, offset))
            yield TrimLimit(topic, key, min_offset, kind, group.name, hint)
