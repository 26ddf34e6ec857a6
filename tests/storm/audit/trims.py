"""Keeps the auditor's copy of both topics, and journals the start offsets after each trim.

A segment file has consecutive messages of one partition, and is named
`<topic>.<partition>.<end offset>`. It is created by an atomic rename, so it is never partial.
"""

import marshal
import time
from collections import defaultdict

from tests.storm.journal import append_entries

from .kafka import read_messages, read_start_offsets
from .report import LOST

COPY_DIRECTORY, TRIM_JOURNAL = "topic-copy", "trims"
_TOPICS = "decisions", "outcomes"
_MAX_SEGMENT_MESSAGES = 20_000


def copy_topics(kafka, namespace, directory):
    """Appends the messages that are not in the copy yet. Call it before each trim."""
    (directory / COPY_DIRECTORY).mkdir(exist_ok=True)
    for topic in _TOPICS:
        end_offsets = {partition: end for partition, end, _ in _list_segments(directory, topic)}
        segments = defaultdict(list)
        for message in read_messages(kafka, f"{namespace}.{topic}", end_offsets):
            partition = message[0]
            segments[partition].append(message)
            if len(segments[partition]) == _MAX_SEGMENT_MESSAGES:
                _write_segment(directory, topic, segments.pop(partition))
        for messages in segments.values():
            _write_segment(directory, topic, messages)


def journal_trim(kafka, namespace, directory):
    """Journals the time and the outcomes topic's start offsets. Returns the sum of the offsets."""
    trimmed_at = time.monotonic()
    start_offsets = read_start_offsets(kafka, f"{namespace}.outcomes")
    append_entries(directory / TRIM_JOURNAL, [(trimmed_at, start_offsets)])
    return sum(start_offsets)


def read_complete_topic(report, kafka, namespace, directory, topic):
    """Yields the copied messages below each start offset, and then the retained messages."""
    start_offsets = read_start_offsets(kafka, f"{namespace}.{topic}")
    copied_counts = [0] * len(start_offsets)
    for partition, _, path in _list_segments(directory, topic):
        for message in marshal.loads(path.read_bytes()):
            if message[1] < start_offsets[partition]:
                copied_counts[partition] += 1
                yield message
    # Orderlane uses no Kafka transactions, so every offset has a message.
    for partition, start_offset in enumerate(start_offsets):
        if (copied_count := copied_counts[partition]) != start_offset:
            example = f"{topic} partition {partition}: {start_offset=}, {copied_count=}"
            report.add_finding(LOST, "a trim deleted records that were not copied", example)
    report.counters["trimmed records"] += sum(start_offsets)
    yield from read_messages(kafka, f"{namespace}.{topic}", {})


def _list_segments(directory, topic):
    """Returns (partition, end offset, path) for each segment, in that order."""
    paths = (directory / COPY_DIRECTORY).glob(f"{topic}.*")
    return sorted((*map(int, path.name.split(".")[1:]), path) for path in paths)


def _write_segment(directory, topic, messages):
    partition, last_offset, *_ = messages[-1]
    path = directory / COPY_DIRECTORY / "incomplete"
    path.write_bytes(marshal.dumps(messages))
    path.rename(path.with_name(f"{topic}.{partition}.{last_offset + 1}"))
