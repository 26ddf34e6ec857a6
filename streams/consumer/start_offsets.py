"""Validates and resolves the `start` and `statuses` arguments of `subscribe` and `tail`."""

import logging
from collections.abc import Mapping
from datetime import datetime
from typing import Literal

from ...schemas.codecs.json_decision import read_time
from ...schemas.errors import InputError
from ...schemas.outcome import decode_outcome_prefix
from ..kafka.cluster import Cluster
from ..kafka.continuity import RecordId
from ..kafka.reader import find_time_offsets, read_append_times, scan_partition
from ..kafka.topics import require_topics

Start = Literal["earliest", "latest"] | datetime

log = logging.getLogger("orderlane")


def check_start(start: object) -> None:
    if isinstance(start, datetime):
        read_time("start", start)
    elif start not in ("earliest", "latest"):
        expected_values = "'earliest', 'latest' or a datetime with a time zone"
        raise InputError(f"start is {start!r}; expected {expected_values}")


def resolve_start_offsets(cluster: Cluster, start: Start) -> dict[int, int]:
    topic = cluster.settings.outcomes_topic
    partitions = range(require_topics(cluster)[1].partitions)
    if start == "latest":
        return cluster.get_end_offsets(topic, partitions)
    offsets = start_offsets = cluster.get_start_offsets(topic, partitions)
    if isinstance(start, datetime):
        times = dict.fromkeys(partitions, read_time("start", start))
        offsets = find_time_offsets(cluster, topic, times)
    if trimmed_ids := [key for key in partitions if 0 < offsets[key] == start_offsets[key]]:
        message = "topic %s was trimmed, so partitions %s start at their oldest retained outcome"
        log.warning(message, topic, trimmed_ids)
    return offsets


def read_previous_records(cluster: Cluster, offsets: Mapping[int, int]) -> dict[int, RecordId]:
    """Returns the id of the record before each offset, if the outcomes topic has that record."""
    topic = cluster.settings.outcomes_topic
    last_offsets = {partition: offset - 1 for partition, offset in offsets.items() if offset}
    start_offsets = cluster.get_start_offsets(topic, last_offsets)
    end_offsets = cluster.get_end_offsets(topic, last_offsets)
    last_offsets = {
        partition: offset
        for partition, offset in last_offsets.items()
        if start_offsets[partition] <= offset < end_offsets[partition]
    }
    times = read_append_times(cluster.settings, topic, last_offsets)
    return {partition: RecordId(last_offsets[partition], time) for partition, time in times.items()}


def read_sequence_before(cluster: Cluster, partition: int, offset: int) -> int:
    """Returns the highest sequence before `offset`, or 0 if no outcome precedes `offset`.

    After a crash, a processor can republish an earlier outcome, which the reader must then skip.
    """
    topic = cluster.settings.outcomes_topic
    earliest_offset = cluster.get_start_offset(topic, partition)

    def read_max_sequence(first_offset: int) -> int:
        start = max(first_offset, earliest_offset)
        chunks = scan_partition(cluster.settings, topic, partition, start, offset)
        values = (message.value() for chunk in chunks for message in chunk)
        return max((decode_outcome_prefix(value).sequence for value in values), default=0)

    # The last record can be a republished outcome. Any higher sequence has an offset of
    # at least `last_sequence`, so scan from that offset.
    last_sequence = read_max_sequence(offset - 1)
    return max(last_sequence, read_max_sequence(last_sequence))
