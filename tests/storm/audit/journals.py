"""Checks the journals of the clients and the subscribers against the topics.

Each submission has a unique id in its metadata, so a retry cannot mask a lost first attempt.
"""

import json
import math

from .history import ARCHIVED, CONFLICT, get_operation_key, hash_content
from .report import CHANGED, DUPLICATED, LOST
from .trims import TRIM_JOURNAL


def read_entries(directory, pattern):
    for path in sorted(directory.glob(pattern)):
        with path.open() as lines:
            for line in lines:
                # A line is incomplete if the writer was killed during the write.
                if line.endswith("\n"):
                    yield from json.loads(line)


def check_clients(report, history, directory):
    for decision in read_entries(directory, "*.acknowledged"):
        report.counters["acknowledged"] += 1
        record = history.records_by_submission_id.get(decision["metadata"]["submission_id"])
        if not record:
            report.add_finding(LOST, "an acknowledged decision is not on the log", decision)
        elif (record.key, record.content) != (get_operation_key(decision), hash_content(decision)):
            report.add_finding(LOST, "an acknowledged decision differs from its record", decision)
    non_duplicate_keys = set()
    for received_outcome in read_entries(directory, "*.received"):
        report.counters["received"] += 1
        _check_received_outcome(report, history, received_outcome, non_duplicate_keys)


def _check_received_outcome(report, history, entry, non_duplicate_keys):
    submission_id, partition, sequence, duplicate, *result = entry
    record = history.records_by_submission_id.get(submission_id)
    outcome = history.get_outcome(partition, sequence)
    if not (record and outcome):
        report.add_finding(LOST, "a received outcome is not on the topics", entry)
    elif (outcome.key, outcome.result) != (record.key, tuple(result)):
        report.add_finding(CHANGED, "a received outcome differs from the topic", (entry, outcome))
    elif history.records[outcome.position].content != record.content:
        report.add_finding(
            CHANGED, "a client received the outcome of different content", (entry, outcome)
        )
    elif not duplicate and result[1] not in (CONFLICT, ARCHIVED):
        if record.key in non_duplicate_keys:
            report.add_finding(
                DUPLICATED, "two submissions of one operation received duplicate=False", entry
            )
        non_duplicate_keys.add(record.key)


def check_subscribers(report, history, directory, group):
    keys, historical_operations = {}, history.expected_state.historical_operations
    trims = list(read_entries(directory, TRIM_JOURNAL))
    # A group can receive an outcome again, so only the earliest call has to precede a trim.
    first_call_times = {}
    for call in read_entries(directory, f"{group}-*.calls"):
        report.counters["subscriber calls"] += 1
        key, operation_key = tuple(call[:2]), tuple(call[3:])
        first_call_times[operation_key] = min(call[2], first_call_times.get(operation_key, call[2]))
        report.counters["subscriber calls repeated with the same key"] += (
            keys.get(operation_key) == key
        )
        entry = history.final_outcomes.get(operation_key)
        if keys.setdefault(operation_key, key) != key:
            report.add_finding(
                DUPLICATED, "a subscriber received one operation with two sequences", (group, call)
            )
        elif not entry or (entry.position[0], entry.sequence, entry.result[0]) != (*key, "applied"):
            report.add_finding(CHANGED, "a subscriber call differs from the topic", (group, call))
    for operation_key, entry in history.final_outcomes.items():
        if operation_key in historical_operations:
            if operation_key in keys:
                report.add_finding(
                    DUPLICATED, "a subscriber received a historical outcome", (group, entry)
                )
        elif entry.result[0] == "applied" and operation_key not in keys:
            report.add_finding(LOST, "a subscriber missed an applied outcome", (group, entry))
        if entry.result[0] == "applied" and operation_key not in historical_operations:
            handled_at = first_call_times.get(operation_key, math.inf)
            if _is_trimmed_before(trims, entry, handled_at):
                problem = "a trim deleted an outcome that a subscriber had not handled"
                report.add_finding(LOST, problem, (group, entry))


def _is_trimmed_before(trims, outcome, handled_at):
    return any(
        trimmed_at < handled_at and outcome.topic_offset < start_offsets[outcome.position[0]]
        for trimmed_at, start_offsets in trims
    )
