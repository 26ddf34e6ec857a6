"""Externally changed offsets cause no lost or duplicated effects."""

import pytest
from confluent_kafka import ConsumerGroupTopicPartitions, TopicPartition

from orderlane import streams
from tests.support.decisions import MERCHANT_ACTIONS, build_decision, build_decisions
from tests.support.deployment import wait_until
from tests.support.fault_injection import (
    PROJECTED_TABLES,
    read_decision_end_offsets,
    read_outcome_end_offsets,
    read_projected_rows,
)
from tests.support.history import LANES, run_first_phase, run_second_phase


def set_group_offsets(ns, offsets):
    topic_partitions = [
        TopicPartition(ns.settings.decisions_topic, *position) for position in offsets.items()
    ]
    request = ConsumerGroupTopicPartitions(f"{ns.name}.processor", topic_partitions)
    (future,) = ns.cluster.admin.alter_consumer_group_offsets([request]).values()
    assert not any(partition.error for partition in future.result().topic_partitions)


def delete_group(ns):
    (future,) = ns.cluster.admin.delete_consumer_groups([f"{ns.name}.processor"]).values()
    future.result()


@pytest.mark.slow
def test_processing_starts_at_the_stored_offset_regardless_of_the_group_offset(ns):
    faults = [
        lambda: set_group_offsets(ns, dict.fromkeys(ns.partitions, 0)),
        lambda: set_group_offsets(ns, read_decision_end_offsets(ns)),
        lambda: delete_group(ns),
    ]
    ns.send_and_process([build_decision("F-SUBMIT", lane=lane) for lane in LANES])

    for action, inject_fault in zip(MERCHANT_ACTIONS[1:], faults, strict=True):
        ns.send([build_decision(action, lane=lane) for lane in LANES])
        inject_fault()
        ns.process(partitions=None)

    assert [
        (outcome.action, outcome.status, outcome.duplicate) for outcome in ns.read_outcomes()
    ] == [(action, "applied", False) for action in MERCHANT_ACTIONS * 2]
    ns.assert_consistent()


def test_resetting_the_stored_offset_repeats_no_effect(ns):
    run_first_phase(ns)
    run_second_phase(ns)
    rows_before, published_outcomes = (
        read_projected_rows(ns),
        {(outcome.partition, outcome.sequence) for outcome in ns.read_outcomes()},
    )
    ns.execute_sql("UPDATE partitions SET next_offset = 0")

    ns.process()

    new_outcomes = [
        outcome
        for outcome in ns.read_outcomes()
        if (outcome.partition, outcome.sequence) not in published_outcomes
    ]
    assert {outcome.duplicate for outcome in new_outcomes} == {True}
    assert {"operation_conflict", "wrong_partition"} <= {outcome.reason for outcome in new_outcomes}
    rows_after = read_projected_rows(ns)
    assert [rows_after[table] for table in PROJECTED_TABLES] == [
        rows_before[table] for table in PROJECTED_TABLES
    ]
    ns.assert_consistent()
    assert streams.rebuild(settings=ns.settings).differences == []


@pytest.mark.slow
def test_resetting_offset_and_sequence_publishes_nothing_even_during_processing(
    populated_ns, history
):
    ns, rows_before = populated_ns, history.state
    rewind = "UPDATE partitions SET next_offset = 0, last_sequence = 0"

    ns.execute_sql(rewind)
    ns.process()
    assert (read_projected_rows(ns), read_outcome_end_offsets(ns)) == rows_before

    with ns.run_worker_thread(lease_seconds=2):
        wait_until(lambda: all(partition.owner for partition in ns.get_status()))
        ns.execute_sql(rewind)
        ns.wait_until_idle()
    assert (read_projected_rows(ns), read_outcome_end_offsets(ns)) == rows_before


def test_resending_all_input_produces_only_duplicate_outcomes(ns):
    decisions = [
        build_decision("F-PICKUP"),
        build_decision("F-PICKUP", wait_seconds=3600),
        *build_decisions(MERCHANT_ACTIONS),
    ]
    first = ns.send_and_process(decisions)
    rows_before = read_projected_rows(ns)

    repeat_outcomes = ns.send_and_process(decisions)

    assert [
        (outcome.operation_id, outcome.status, outcome.duplicate) for outcome in repeat_outcomes
    ] == [(outcome.operation_id, outcome.status, True) for outcome in first]
    rows_after = read_projected_rows(ns)
    assert [rows_after[table] for table in PROJECTED_TABLES] == [
        rows_before[table] for table in PROJECTED_TABLES
    ]
