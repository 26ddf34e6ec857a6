"""Early decisions wait. Each `run` starts a new worker, so these tests span restarts."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.decisions import (
    HAPPY_PATH,
    MERCHANT_ACTIONS,
    build_decision,
    build_decisions,
    set_courier,
)
from tests.support.deployment import wait_until
from tests.support.matrix.commands import (
    clean_up_and_verify,
    get_id_status_reasons,
    get_pending_ids,
    get_tenant_order_states,
    send_and_get_outcomes,
)


def build_waiting_decision(action, operation_id, order_id="o", **fields):
    return build_decision(action, order_id, operation_id=operation_id, wait_seconds=3600, **fields)


@pytest.mark.parametrize("restart", [False, True])
def test_decisions_that_arrive_in_reverse_are_applied_in_lifecycle_order(ns, restart):

    ns.send(
        [
            set_courier(),
            *(build_waiting_decision(action, action) for action in reversed(HAPPY_PATH[1:])),
        ]
    )
    if restart:
        ns.process()
        assert ns.execute_sql("SELECT count(*) FROM operation_facts WHERE order_id = 'o'") == [(0,)]

    ns.send_and_process([build_decision("F-SUBMIT", operation_id="F-SUBMIT")])

    assert get_id_status_reasons(ns.read_outcomes()[1:]) == [
        *((action, "waiting", "unknown_order") for action in reversed(HAPPY_PATH[1:])),
        *((action, "applied", None) for action in HAPPY_PATH),
    ]
    ns.assert_consistent(ready=True)


def test_the_older_of_two_conflicting_waiting_operations_wins(ns):
    ns.send_and_process(
        [
            build_waiting_decision("F-MERCHANT-REJECT", "z-first"),
            build_waiting_decision("F-CANCEL-C", "a-second"),
        ]
    )

    outcomes = ns.send_and_process([build_decision("F-SUBMIT")])

    assert get_id_status_reasons(outcomes[1:]) == [
        ("z-first", "applied", None),
        ("a-second", "rejected", "illegal_transition"),
    ]
    ns.assert_consistent(ready=True)


def test_only_a_transient_rejection_waits_and_it_blocks_no_other_operation(ns):
    ns.send_and_process(
        [
            set_courier(),
            *build_decisions(MERCHANT_ACTIONS),
            *build_decisions(["F-SUBMIT", "F-CANCEL-C"], "over"),
        ]
    )

    early_outcomes = ns.send_and_process(
        [
            build_waiting_decision("F-ARRIVE", "ahead", expected_version=5),
            build_waiting_decision("F-PICKUP", "illegal"),
            build_waiting_decision("F-ASSIGN", "unallocated"),
            build_waiting_decision("ALLOCATE", "stranger", courier_id="nobody"),
            build_waiting_decision("F-CANCEL-C", "behind", expected_version=1),
            build_waiting_decision("F-PREPARE", "finished", "over"),
        ]
    )
    released_outcomes = ns.send_and_process([build_decision("ALLOCATE", operation_id="allocate")])

    assert get_id_status_reasons(early_outcomes) == [
        ("ahead", "waiting", "version_ahead"),
        ("illegal", "waiting", "illegal_transition"),
        ("unallocated", "waiting", "no_allocation"),
        ("stranger", "rejected", "unknown_courier"),
        ("behind", "stale", None),
        ("finished", "rejected", "illegal_transition"),
    ]
    assert get_id_status_reasons(released_outcomes) == [
        (name, "applied", None) for name in ("allocate", "unallocated", "ahead", "illegal")
    ]
    clean_up_and_verify(ns)


def test_a_waiting_operation_keeps_its_id_against_duplicates_and_conflicts(ns):
    first = build_waiting_decision("F-CANCEL-C", "w")
    duplicates = [first | {"wait_seconds": 1}, build_waiting_decision("F-CANCEL-M", "w")]

    ns.send_and_process([first, *duplicates])
    ns.send_and_process(duplicates)
    ns.send_and_process([build_decision("F-SUBMIT"), *duplicates])

    conflict = ("rejected", "operation_conflict", False)
    actual_results = [
        (outcome.status, outcome.reason, outcome.duplicate)
        for outcome in ns.read_outcomes()
        if outcome.operation_id == "w"
    ]
    assert actual_results == [
        ("waiting", "unknown_order", False),
        *[("waiting", "unknown_order", True), conflict] * 2,
        ("applied", None, False),
        *[("applied", None, True), conflict],
    ]
    assert get_tenant_order_states(ns) == {"o": "cancelled_customer"}
    ns.assert_consistent(ready=True)


def test_send_awaits_the_final_outcome_of_a_waiting_operation_and_its_duplicate(ns):
    waiting_decision = build_waiting_decision("F-CANCEL-C", "w")

    with ThreadPoolExecutor() as pool, ns.run_worker_thread():
        first = pool.submit(send_and_get_outcomes, ns, [waiting_decision])
        wait_until(lambda: get_pending_ids(ns))
        second = pool.submit(send_and_get_outcomes, ns, [waiting_decision])
        wait_until(lambda: any(outcome.duplicate for outcome in ns.read_outcomes()))
        # The senders must ignore a conflict, and another tenant's operation with that id.
        unrelated_decisions = [
            build_waiting_decision("F-CANCEL-M", "w"),
            build_decision("F-READY", operation_id="w", tenant="second"),
        ]
        send_and_get_outcomes(ns, [*unrelated_decisions, build_decision("F-SUBMIT")])
        outcomes = first.result() + second.result()

    assert [(outcome.status, outcome.state) for outcome in outcomes] == [
        ("applied", "cancelled_customer")
    ] * 2
    ns.assert_consistent(ready=True)


def test_send_reports_a_repeated_waiting_decision_as_a_duplicate(ns):
    decision = build_decision("F-MERCHANT-ACCEPT", wait_seconds=3600)

    with ns.run_worker_thread():
        outcomes = ns.send([decision, decision, build_decision("F-SUBMIT")], wait=True).outcomes

    assert [outcome.status for outcome in outcomes] == ["applied"] * 3
    assert [outcome.duplicate for outcome in outcomes] == [False, True, False]
