"""Tests blocking and overtaking at a parked operation, and parking on a constraint violation."""

import re

import pytest

from tests.support.decisions import (
    HAPPY_PATH,
    build_decision,
    build_decisions,
    set_courier,
    set_merchant,
)
from tests.support.matrix.commands import (
    clean_up_and_verify,
    get_id_status_reasons,
    get_pending_ids,
    get_tenant_order_states,
    resume,
    send_and_get_outcomes,
)
from tests.support.matrix.row_corruption import corrupt_lanes, repair_corruption


def build_named_decision(action, order_id="o", **fields):
    return build_decision(action, order_id, **{"operation_id": action, **fields})


@pytest.fixture
def parked_namespace(ns):
    """Creates a submitted order with a parked acceptance, then repairs the cause."""
    ns.send_and_process([set_courier(), build_decision("F-SUBMIT")])
    corrupt_lanes(ns, "evidence", ["mitte"])
    ns.send_and_process([build_named_decision("F-MERCHANT-ACCEPT")])
    repair_corruption(ns, "evidence", ["mitte"])
    return ns


def test_blocked_operations_resume_in_order_each_with_its_own_outcome(parked_namespace):
    ns = parked_namespace
    queued_decisions = [
        build_named_decision("F-READY", wait_seconds=3600),
        build_named_decision("F-PICKUP"),
        build_named_decision("F-CANCEL-C", expected_version=1),
        build_named_decision("F-PREPARE"),
        build_named_decision("F-CANCEL-M"),
    ]
    outcomes = ns.send_and_process(queued_decisions[:2]) + ns.send_and_process(queued_decisions[2:])
    assert get_id_status_reasons(outcomes) == [
        (request["action"], "parked", "blocked") for request in queued_decisions
    ]

    with ns.run_worker_thread():
        resume(ns, "F-MERCHANT-ACCEPT")

    assert get_id_status_reasons(ns.read_outcomes()[-7:]) == [
        ("F-MERCHANT-ACCEPT", "applied", None),
        ("F-READY", "waiting", "illegal_transition"),
        ("F-PICKUP", "rejected", "illegal_transition"),
        ("F-CANCEL-C", "stale", None),
        ("F-PREPARE", "applied", None),
        ("F-READY", "applied", None),
        ("F-CANCEL-M", "applied", None),
    ]
    ns.assert_consistent(ready=True)


def test_only_a_committed_system_cancellation_overtakes(parked_namespace):
    ns = parked_namespace
    non_overtaking_outcomes = ns.send_and_process(
        [
            build_named_decision("F-CANCEL-C"),
            build_named_decision("F-CANCEL-S", operation_id="ahead", expected_version=7),
            build_named_decision(
                "F-CANCEL-S", operation_id="expired", expires_at="2020-01-01T00:00:00Z"
            ),
        ]
    )
    assert get_id_status_reasons(non_overtaking_outcomes) == [
        ("F-CANCEL-C", "parked", "blocked"),
        ("ahead", "rejected", "version_ahead"),
        ("expired", "rejected", "expired"),
    ]

    cancel_outcomes = ns.send_and_process([build_named_decision("F-CANCEL-S")])

    assert [
        (outcome.operation_id, outcome.status, outcome.winner, outcome.error_class)
        for outcome in cancel_outcomes
    ] == [
        ("F-CANCEL-S", "applied", None, None),
        ("F-MERCHANT-ACCEPT", "stale", "F-CANCEL-S", "evidence"),
        ("F-CANCEL-C", "stale", "F-CANCEL-S", None),
    ]
    ns.assert_consistent(ready=True)


def test_a_parked_operation_permanently_retains_its_id_and_error_class(parked_namespace):
    ns = parked_namespace
    duplicates = [
        build_named_decision("F-MERCHANT-ACCEPT"),
        build_named_decision("F-CANCEL-S", operation_id="F-MERCHANT-ACCEPT"),
    ]
    with ns.run_worker_thread():
        outcomes_before = send_and_get_outcomes(ns, [*duplicates, set_merchant(0)])
        [result] = resume(ns, "F-MERCHANT-ACCEPT")
        outcomes_after = send_and_get_outcomes(ns, duplicates)

    assert (result.status, result.reason) == ("rejected", "merchant_full")
    assert [
        (outcome.status, outcome.reason, outcome.duplicate, outcome.error_class)
        for outcome in outcomes_before[:2] + outcomes_after
    ] == [
        ("parked", None, True, "evidence"),
        ("rejected", "operation_conflict", False, None),
        ("rejected", "merchant_full", True, "evidence"),
        ("rejected", "operation_conflict", False, None),
    ]
    clean_up_and_verify(ns)


def test_resume_fails_with_no_proof_while_a_resource_counter_is_inconsistent(ns):
    ns.send_and_process(build_decisions(["F-SUBMIT", "F-MERCHANT-ACCEPT"]))
    ns.execute_sql("UPDATE resource_rows SET reserved = 0")
    with ns.run_worker_thread():
        [outcome] = send_and_get_outcomes(ns, [build_named_decision("F-PREPARE")])
        unproven_results = resume(ns, "F-PREPARE")
        ns.execute_sql("UPDATE resource_rows SET reserved = 1")
        resume_results = resume(ns, "F-PREPARE")

    assert outcome.error_class == "evidence"
    assert get_id_status_reasons(unproven_results + resume_results) == [
        ("F-PREPARE", "parked", "no_proof"),
        ("F-PREPARE", "applied", None),
    ]
    clean_up_and_verify(ns)


def test_a_rejected_write_parks_the_released_operation_and_not_its_predecessor(ns):
    ns.execute_sql("ALTER TABLE fact_rows ADD CONSTRAINT mine CHECK (action <> 'F-PREPARE')")
    early_decisions = [
        build_decision(action, operation_id=action, wait_seconds=3600)
        for action in ("F-MERCHANT-ACCEPT", "F-PREPARE", "F-READY")
    ]

    outcomes = ns.send_and_process([*early_decisions, build_decision("F-SUBMIT")])

    assert [(outcome.action, outcome.status, outcome.error_class) for outcome in outcomes[3:]] == [
        ("F-SUBMIT", "applied", None),
        ("F-MERCHANT-ACCEPT", "applied", None),
        ("F-PREPARE", "parked", "evidence"),
    ]
    assert sorted(get_pending_ids(ns)) == ["F-PREPARE", "F-READY"]
    ns.assert_consistent()


def test_a_user_defined_constraint_parks_one_operation_of_a_large_batch(ns):
    ns.execute_sql(
        "ALTER TABLE fact_rows ADD CONSTRAINT mine CHECK (operation_id <> 'o123 F-PAY-OK')"
    )
    batch = [
        build_decision(action, f"o{index}", operation_id=f"o{index} {action}")
        for action in HAPPY_PATH
        for index in range(200)
    ]

    outcomes = ns.send_and_process([set_courier(), *batch])

    assert [outcome.operation_id for outcome in outcomes[1:]] == [
        request["operation_id"] for request in batch
    ]
    head, successor = [outcome for outcome in outcomes if outcome.status != "applied"]
    assert (head.status, head.error_class, successor.reason) == ("parked", "evidence", "blocked")
    assert get_pending_ids(ns) == ["o123 F-PAY-OK", "o123 F-SETTLE"]
    assert re.search(r'"mine(_[0-9]+)?"', head.detail)  # Citus appends the shard's id.
    with ns.run_worker_thread():
        assert resume(ns, all=True)[0].reason == "no_proof"
        ns.execute_sql("ALTER TABLE fact_rows DROP CONSTRAINT mine")
        assert resume(ns, all=True)[0].status == "applied"
    assert set(get_tenant_order_states(ns).values()) == {"settled"}
    ns.assert_consistent(ready=True)
