"""Covers the orders that all three policies select, and concurrent policy workers."""

import pytest

from orderlane import streams
from orderlane.streams.policies.dispatch import Dispatch
from orderlane.streams.policies.timers import Settle, Timers
from tests.support.decisions import (
    HAPPY_PATH,
    MERCHANT_ACTIONS,
    build_decision,
    build_decisions,
    find_lane_for_partition,
    set_courier,
)
from tests.support.lifecycles import (
    HIRE,
    LAUNDRY,
    LifecycleGraph,
    apply_replacements,
    install_lifecycle_text,
)
from tests.support.matrix.row_corruption import corrupt_lanes, repair_corruption
from tests.support.policies.driver import (
    apply_decision_groups,
    get_order_states,
    get_policy_facts,
    process_backlog,
)
from tests.support.policies.lifecycles import PARCEL, build_booking
from tests.support.policies.workload import build_policy_workload


@pytest.fixture
def create_all_drivers(create_driver):
    return lambda tenant=None: [
        create_driver(policy, tenant) for policy in (Timers(), Dispatch(None), Settle())
    ]


def build_expected_actions(name):
    return [
        {f"{name} due": "F-SCH-ACT"},
        {f"{name} ready": "F-ASSIGN"},
        {f"{name} paid": "F-SETTLE"},
    ]


def test_only_captured_orders_are_settled_regardless_of_timestamps(ns, create_driver):
    apply_decision_groups(
        ns,
        [set_courier()],
        build_decisions(HAPPY_PATH[:-2], "payable"),
        build_decisions([*HAPPY_PATH[:-2], "F-PAY-PARTIAL"], "partial"),
        build_decisions([*HAPPY_PATH[:-1], "REFUND"], "refunded"),
        build_decisions(HAPPY_PATH[:-1], "postdated", at="2100-01-01T00:00:00Z"),
    )
    settle = create_driver(Settle())

    assert settle.run_and_get_actions() == {"refunded": "F-SETTLE", "postdated": "F-SETTLE"}
    assert settle.run_and_get_actions() == {}
    ns.assert_consistent()


def test_settlement_skips_edges_with_other_effects_or_timeouts(ns, create_driver, tmp_path):
    timed_state = 'paid = { timeout = { edge = "X-PAYOUT", seconds = 86400 },'
    escrow = apply_replacements(PARCEL, ("paid = {", timed_state))
    paths = {
        LAUNDRY: ["L-DROP", "L-WASH"],
        HIRE: LifecycleGraph(HIRE).find_routes()["on-the-van"],
        escrow: LifecycleGraph(escrow).find_routes()["paid"],
    }
    for text in paths:
        install_lifecycle_text(ns, text, tmp_path)
    orders = (LifecycleGraph(text).build_decisions(path, path[0]) for text, path in paths.items())
    apply_decision_groups(ns, [set_courier()], *orders)

    assert create_driver(Settle()).run_and_get_actions() == {}


def test_dispatch_skips_edges_with_capture_effect(ns, create_driver, tmp_path):
    install_lifecycle_text(ns, HIRE, tmp_path)
    apply_decision_groups(
        ns,
        [set_courier()],
        LifecycleGraph(HIRE).build_decisions(
            LifecycleGraph(HIRE).find_routes()["state"], "waiting"
        ),
    )

    assert get_order_states(ns) == {"waiting": "state"}
    assert create_driver(Dispatch(None)).run_and_get_actions() == {}


@pytest.mark.usefixtures("processor")
def test_policies_select_edges_by_effect(ns, create_all_drivers, tmp_path):
    install_lifecycle_text(ns, PARCEL, tmp_path)
    apply_decision_groups(
        ns, [set_courier(), build_booking("parcel")], build_decisions(MERCHANT_ACTIONS, "food")
    )
    timers, dispatch, settle = create_all_drivers()

    assert timers.run_and_get_actions() == {"parcel": "X-BOX"}
    assert dispatch.run_and_get_actions() == {"parcel": "X-HAND", "food": "F-ASSIGN"}
    apply_decision_groups(ns, [build_decision("X-DROP", "parcel")])
    assert settle.run_and_get_actions() == {"parcel": "X-PAYOUT"}


@pytest.mark.usefixtures("processor")
def test_policies_skip_historical_orders_and_parked_orders_until_resumed(ns, create_all_drivers):
    historical_decisions = [
        message | {"historical": True} if "lines" in message else message
        for message in build_policy_workload("old")
    ]
    apply_decision_groups(
        ns,
        historical_decisions,
        build_policy_workload("live"),
        build_policy_workload("parked", "damaged"),
    )
    corrupt_lanes(ns, "evidence", ["damaged"])
    parked_actions = {
        "parked due": "F-SCH-ACT",
        "parked ready": "ALLOCATE",
        "parked paid": "REFUND",
    }
    ns.send(
        [build_decision(action, order_id, "damaged") for order_id, action in parked_actions.items()]
    )
    process_backlog(ns)
    repair_corruption(ns, "evidence", ["damaged"])
    policies = create_all_drivers()

    assert [policy.run_and_get_actions() for policy in policies] == build_expected_actions("live")

    streams.resume(all=True, settings=ns.settings)
    assert [policy.run_and_get_actions() for policy in policies] == [
        {},
        *build_expected_actions("parked")[1:],
    ]


@pytest.mark.usefixtures("processor")
def test_tenant_filter_applies_to_each_policy(ns, create_all_drivers):
    apply_decision_groups(
        ns, build_policy_workload("a", tenant="a"), build_policy_workload("b", tenant="b")
    )

    assert [
        policy.run_and_get_actions() for policy in create_all_drivers("b")
    ] == build_expected_actions("b")


@pytest.mark.usefixtures("processor")
def test_round_reads_only_assigned_partitions(ns, create_all_drivers):
    apply_decision_groups(
        ns,
        build_policy_workload("a", find_lane_for_partition(0)),
        build_policy_workload("b", find_lane_for_partition(1)),
    )

    for policy in create_all_drivers():
        policy.run_round([1])
        process_backlog(ns)

    assert {fact.order_id for fact in get_policy_facts(ns)} == {"b due", "b ready", "b paid"}


def test_decisions_are_not_resent_before_they_are_processed(ns, create_all_drivers):
    apply_decision_groups(ns, build_policy_workload("o"))

    for policy, record_count in zip(create_all_drivers(), (1, 2, 1), strict=True):
        assert [policy.run_round(), policy.run_round(), policy.run_round()] == [record_count, 0, 0]
        ns.process()


def test_concurrent_workers_choosing_different_couriers_assign_once(ns, create_driver):
    other = create_driver(Dispatch(lambda *_: "ana"))

    def choose_during_race(*_):
        assert other.run_round() == 2
        return "bo"

    apply_decision_groups(
        ns, [set_courier(1, "ana"), set_courier(1, "bo")], build_decisions(MERCHANT_ACTIONS)
    )

    assert create_driver(Dispatch(choose_during_race)).run_and_get_assignments() == [("o", "ana")]
    assert [
        (outcome.action, outcome.reason, outcome.duplicate) for outcome in ns.read_outcomes()[-2:]
    ] == [
        ("ALLOCATE", "operation_conflict", False),
        ("F-ASSIGN", None, True),
    ]
    ns.assert_consistent()


@pytest.mark.usefixtures("processor")
def test_decision_for_outdated_version_is_stale(ns, create_driver):
    def choose_during_race(*_):
        ns.send([build_decision("F-CANCEL-C")])
        return "c"

    apply_decision_groups(ns, [set_courier()], build_decisions(MERCHANT_ACTIONS))

    assert [
        fact.status for fact in create_driver(Dispatch(choose_during_race)).run_and_get_facts()
    ] == ["stale", "stale"]
    assert get_order_states(ns) == {"o": "cancelled_customer"}
