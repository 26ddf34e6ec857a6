"""Tests decisions with an `actor` against parked and corrupt orders, and their recovery."""

from orderlane import streams
from tests.support.decisions import HAPPY_PATH, build_decision, build_decisions, set_courier
from tests.support.fault_injection import drop_namespace_schema, read_projected_rows
from tests.support.matrix.commands import get_id_status_reasons, resume
from tests.support.matrix.row_corruption import corrupt_lanes, repair_corruption


def build_transition(operation_id, action, actor, party_id, order_id="o", **fields):
    return streams.Transition(
        operation_id=operation_id,
        lane="mitte",
        order_id=order_id,
        action=action,
        actor=actor,
        **{f"{actor}_id": party_id},
        **fields,
    )


def test_ownership_precedes_parking_and_survives_a_restore(ns):
    ns.send_and_process([set_courier(), *build_decisions(HAPPY_PATH[:6])])
    corrupt_lanes(ns, "state_version", ["mitte"])

    outcomes = ns.send_and_process(
        [
            build_transition("before", "F-ARRIVE", "courier", "x", wait_seconds=3600),
            build_transition("head", "F-REASSIGN-P", "courier", "c"),
            build_transition("after", "F-CANCEL-M", "merchant", "x"),
            build_transition("absent", "F-READY", "merchant", "m", "absent", wait_seconds=3600),
            build_transition("released", "F-ARRIVE", "courier", "c"),
            build_transition("late", "F-CANCEL-C", "customer", "u"),
        ]
    )
    repair_corruption(ns, "state_version", ["mitte"])
    with ns.run_worker_thread():
        resume(ns, "head")
        ns.wait_until_idle()

    assert get_id_status_reasons(outcomes + ns.read_outcomes()[-3:]) == [
        ("before", "rejected", "wrong_courier"),
        ("head", "parked", None),
        ("after", "rejected", "wrong_merchant"),
        ("absent", "rejected", "unknown_order"),
        ("released", "parked", "blocked"),
        ("late", "parked", "blocked"),
        ("head", "applied", None),
        ("released", "rejected", "wrong_courier"),
        ("late", "rejected", "not_allowed"),
    ]
    ns.assert_consistent()
    assert streams.rebuild(settings=ns.settings).differences == []
    expected_rows = read_projected_rows(ns)
    drop_namespace_schema(ns)
    ns.init()
    ns.process()
    assert read_projected_rows(ns) == expected_rows


def test_a_lost_order_is_unknown_to_a_party_and_can_be_repaired(ns):
    ns.send_and_process([build_decision("F-SUBMIT")])
    ns.execute_sql("DELETE FROM order_rows")

    outcomes = ns.send_and_process([build_transition("lost", "F-CANCEL-M", "merchant", "m")])

    assert get_id_status_reasons(outcomes) == [("lost", "rejected", "unknown_order")]
    assert streams.rebuild(repair=True, settings=ns.settings).passed
    ns.assert_consistent()


def test_a_rejection_that_cannot_be_stored_does_not_halt_the_partition(ns):
    ns.execute_sql("ALTER TABLE fact_rows ADD CONSTRAINT mine CHECK (action <> 'F-PREPARE')")
    decisions = [
        build_transition("unstorable", "F-PREPARE", "merchant", "m", "absent"),
        build_decision("F-SUBMIT", operation_id="next"),
    ]

    assert get_id_status_reasons(ns.send_and_process(decisions)) == [
        ("unstorable", "parked", None),
        ("next", "applied", None),
    ]
