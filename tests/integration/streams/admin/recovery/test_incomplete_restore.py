"""Tests a restore that has incomplete outcomes, is killed, or cannot reproduce an outcome."""

import signal

import pytest

from orderlane import streams
from orderlane.projector.rules import operations
from orderlane.schemas.codecs.records import encode_control
from orderlane.schemas.errors import OrderlaneError
from orderlane.schemas.messages.control import RESUME, Directive
from tests.support.decisions import (
    HAPPY_PATH,
    MERCHANT_ACTIONS,
    build_decision,
    build_decisions,
    find_lane_for_partition,
    set_courier,
)
from tests.support.fault_injection import (
    build_crashing_command,
    commit_without_publishing,
    delete_records,
    drop_namespace_schema,
    publish_outcome_values,
    read_outbox_values,
    read_outcome_end_offsets,
    read_projected_rows,
)
from tests.support.history import HOUR, LANES, park_decisions


@pytest.mark.slow
def test_a_partially_published_cascade_is_completed_to_the_same_rows(empty_ns):
    """Each partition has ten outcomes in its outbox, and partition n publishes the first n."""
    ns = empty_ns
    ns.init(10)
    lanes = [find_lane_for_partition(partition, 10) for partition in ns.partitions]
    orders = [(order, lane) for lane in lanes for order in ("overtaken", "resumed")]
    ns.send([build_decision("F-SUBMIT", *order_and_lane) for order_and_lane in orders])
    ns.send(
        [
            decision
            for lane in lanes
            for decision in build_decisions(MERCHANT_ACTIONS[:0:-1], "o", lane, wait_seconds=HOUR)
        ]
    )
    ns.process()
    park_decisions(
        ns,
        [
            build_decision(action, order, lane, operation_id=f"{order}-{action}")
            for order, lane in orders
            for action in MERCHANT_ACTIONS[1:3]
        ],
    )
    ns.send([build_decision("F-SUBMIT", "o", lane) for lane in lanes])
    ns.send([build_decision("F-CANCEL-S", "overtaken", lane) for lane in lanes])
    for partition, lane in enumerate(lanes):
        resume = Directive("default", lane, "resumed-F-MERCHANT-ACCEPT", RESUME)
        ns.produce(partition, [encode_control(resume)], lane)
    commit_without_publishing(ns)
    rows_before = read_projected_rows(ns) | {"outbox": []}
    outbox_values = [read_outbox_values(ns, partition) for partition in ns.partitions]
    assert {len(values) for values in outbox_values} == {10}
    for partition in ns.partitions:
        publish_outcome_values(ns, partition, outbox_values[partition][:partition])
    drop_namespace_schema(ns)

    ns.init(10)
    ns.process()

    assert read_projected_rows(ns) == rows_before
    for partition in ns.partitions:
        # The tenth outcome is for the resume, whose operation may already be applied.
        assert set(outbox_values[partition][:9]) <= set(ns.read_outcome_values(partition))
    ns.assert_consistent()


@pytest.mark.parametrize(
    "restored_count", [2, 6], ids=["between records", "inside the last cascade"]
)
@pytest.mark.slow
def test_a_killed_restore_completes_when_rerun(empty_ns, restored_count):
    ns = empty_ns
    ns.init(1)
    ns.send_and_process(
        [*build_decisions(MERCHANT_ACTIONS[:0:-1], wait_seconds=HOUR), build_decision("F-SUBMIT")]
    )
    state_before = read_projected_rows(ns), read_outcome_end_offsets(ns)
    drop_namespace_schema(ns)
    ns.init(1)
    program = build_crashing_command(
        "streams.processor.restore.Restorer.read_next_batch", restored_count + 1
    )
    child = ns.start_process(
        "process", "--partitions", "0", "--lease-seconds", "2", program=program
    )
    assert child.wait() == -signal.SIGKILL
    assert ns.execute_sql("SELECT last_sequence FROM partitions") == [(restored_count,)]

    ns.process()

    assert (read_projected_rows(ns), read_outcome_end_offsets(ns)) == state_before


def test_an_applied_outcome_that_cannot_be_reproduced_halts_only_its_partition(ns, monkeypatch):
    decisions = build_decisions(HAPPY_PATH, lane=LANES[0])
    ns.send_and_process(
        [set_courier(lane=LANES[0]), *decisions, *build_decisions(MERCHANT_ACTIONS, lane=LANES[1])]
    )
    before = read_projected_rows(ns), read_outcome_end_offsets(ns)
    drop_namespace_schema(ns)
    ns.init()

    with monkeypatch.context() as patches:
        patches.setitem(operations.HANDLERS, "capture", None)
        with pytest.raises(OrderlaneError, match=r"partition 0 is halted.*cannot be reproduced"):
            ns.process()

    halted_status, healthy_status = ns.get_status()
    assert repr(decisions[-2]["operation_id"]) in halted_status.halt
    assert (healthy_status.halt, healthy_status.lag) == (None, 0)
    assert ns.execute_sql("SELECT lane, state FROM orders") == [(LANES[1], "ready")]
    assert read_outcome_end_offsets(ns) == before[1]

    ns.process()  # The original rules reproduce the outcome.
    assert (read_projected_rows(ns), read_outcome_end_offsets(ns)) == before
    assert [partition.halt for partition in ns.get_status()] == [None, None]


def test_missing_or_undecodable_outcomes_halt_a_restore_without_new_outcomes(ns):
    ns.send_and_process(
        [decision for lane in LANES for decision in build_decisions(MERCHANT_ACTIONS, lane=lane)]
    )
    drop_namespace_schema(ns)
    ns.init()
    delete_records(ns, ns.settings.outcomes_topic, 0, 2)
    publish_outcome_values(ns, 1, [b"not an outcome"])
    end_offsets = read_outcome_end_offsets(ns)

    with pytest.raises(OrderlaneError, match="is halted"):
        ns.process()

    gap_halt, decode_halt = (partition.halt for partition in streams.status(settings=ns.settings))
    assert "Outcome 1 is missing" in gap_halt
    assert "At offset 5" in decode_halt
    assert read_outcome_end_offsets(ns) == end_offsets
