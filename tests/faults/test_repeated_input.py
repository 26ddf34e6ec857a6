"""Tests what subscribers receive when a log with every kind of outcome is reread or resent."""

from confluent_kafka import Producer

from orderlane.schemas.outcome import STATUSES
from orderlane.streams.kafka.reader import scan_partition
from tests.support.fault_injection import (
    PROJECTED_TABLES,
    read_decision_end_offsets,
    read_projected_rows,
)
from tests.support.history import run_first_phase
from tests.support.subscribers import Subscriber, sort_by_partition

_EFFECTS = set(PROJECTED_TABLES) - {"dead_letter_rows"}


def resend_log(ns):
    """Resends every record unchanged, except the configuration record at offset 0."""
    topic = ns.settings.decisions_topic
    producer = Producer({"bootstrap.servers": ns.settings.kafka, "enable.idempotence": True})
    for partition, end in read_decision_end_offsets(ns).items():
        for chunk in scan_partition(ns.settings, topic, partition, 1, end):
            for message in chunk:
                producer.produce(
                    topic, message.value(), message.key(), partition, headers=message.headers()
                )
    assert producer.flush(60) == 0


def read_effects(ns):
    return {
        name: table_rows for name, table_rows in read_projected_rows(ns).items() if name in _EFFECTS
    }


def summarize_outcomes(outcomes):
    return [
        (outcome.status, outcome.reason, outcome.operation_id)
        for outcome in sort_by_partition(outcomes)
    ]


def test_rereading_emits_no_outcome_and_resending_emits_only_per_record_errors(ns):
    run_first_phase(ns)
    effects_before = read_effects(ns)

    with Subscriber(ns, statuses=STATUSES) as subscriber:
        first_outcomes = list(subscriber.wait_until_caught_up())
        ns.execute_sql("UPDATE partitions SET next_offset = 0")
        ns.process()
        assert subscriber.wait_until_caught_up()[len(first_outcomes) :] == []

        resend_log(ns)
        ns.process()
        new_outcomes = subscriber.wait_until_caught_up()[len(first_outcomes) :]

    # Dead letters and conflicts are reported per record, not per operation, so each resent record
    # gets a new outcome.
    errors = [
        outcome
        for outcome in first_outcomes
        if outcome.status == "dead_letter" or outcome.reason == "operation_conflict"
    ]
    assert {outcome.status for outcome in errors} == {"dead_letter", "rejected"}
    assert summarize_outcomes(new_outcomes) == summarize_outcomes(errors)
    assert read_effects(ns) == effects_before
    ns.assert_consistent()
