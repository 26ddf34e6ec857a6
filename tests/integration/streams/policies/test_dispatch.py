"""The dispatch policy matches orders to couriers."""

from datetime import UTC, datetime, timedelta

import pytest

from orderlane.streams.policies import policy
from orderlane.streams.policies.dispatch import Dispatch
from orderlane.streams.policies.rounds import RoundRunner
from tests.support.decisions import (
    COURIER_ACTIONS,
    MERCHANT_ACTIONS,
    build_decision,
    build_decisions,
    find_lane_for_partition,
    set_courier,
)
from tests.support.lifecycles import apply_replacements, install_lifecycle_text
from tests.support.policies.driver import apply_decision_groups, get_order_states, get_policy_facts
from tests.support.policies.lifecycles import PARCEL

pytestmark = pytest.mark.usefixtures("processor")

REASSIGNMENT_ACTIONS = [*MERCHANT_ACTIONS, "ALLOCATE", "F-ASSIGN", "F-REASSIGN-P"]


def build_ready_orders(*names, **fields):
    """The orders become ready in the order of `names` and are created in reverse order."""
    preparation = [
        message
        for name in names[::-1]
        for message in build_decisions(MERCHANT_ACTIONS[:-1], name, **fields)
    ]
    start = datetime.now(UTC) + timedelta(minutes=4)
    return preparation + [
        build_decision("F-READY", name, at=start + timedelta(milliseconds=index), **fields)
        for index, name in enumerate(names)
    ]


def test_longest_waiting_order_is_assigned_when_courier_becomes_available(ns, create_driver):
    apply_decision_groups(
        ns, build_ready_orders("first", "second", "third"), [set_courier(0, "off")]
    )
    dispatch = create_driver(Dispatch(None))
    assert dispatch.run_and_get_assignments() == []

    apply_decision_groups(ns, [set_courier(1, "ana")])
    assert dispatch.run_and_get_assignments() == [("first", "ana")]
    assert dispatch.run_and_get_assignments() == []

    apply_decision_groups(ns, build_decisions(COURIER_ACTIONS[2:], "first"))
    assert dispatch.run_and_get_assignments() == [("second", "ana")]
    ns.wait_until_idle()
    ns.assert_consistent()


def test_assignments_are_balanced_and_within_courier_capacity(ns, create_driver):
    apply_decision_groups(
        ns, build_ready_orders(*"abcdef"), [set_courier(1, "ana"), set_courier(3, "bo")]
    )
    dispatch = create_driver(Dispatch(None))

    assert dispatch.run_and_get_assignments() == [
        ("a", "ana"),
        ("b", "bo"),
        ("c", "bo"),
        ("d", "bo"),
    ]
    assert dispatch.run_and_get_assignments() == []


def test_longest_idle_courier_is_selected_at_equal_load(ns, create_driver):
    apply_decision_groups(ns, [set_courier(1, "ana"), set_courier(1, "bo")])
    apply_decision_groups(
        ns,
        build_decisions(MERCHANT_ACTIONS),
        build_decisions(COURIER_ACTIONS, courier_id="ana"),
        build_ready_orders("next"),
    )

    assert create_driver(Dispatch(None)).run_and_get_assignments() == [("next", "bo")]


def test_dropped_order_keeps_queue_position_and_excludes_earlier_couriers(ns, create_driver, clock):
    apply_decision_groups(
        ns, [set_courier(1)], build_decisions(REASSIGNMENT_ACTIONS[:-1], "dropped")
    )
    apply_decision_groups(
        ns, build_decisions(MERCHANT_ACTIONS, "second"), build_decisions(MERCHANT_ACTIONS, "third")
    )
    apply_decision_groups(ns, [build_decision("F-REASSIGN-P", "dropped")])
    dispatch = create_driver(Dispatch(None))
    assert dispatch.run_and_get_assignments() == [("second", "c")]

    apply_decision_groups(ns, [set_courier(1, "ana")])
    assert dispatch.run_and_get_assignments() == [("dropped", "ana")]

    # Both free couriers have dropped the order, so the order waits for the backoff.
    apply_decision_groups(ns, [build_decision("F-REASSIGN-T", "dropped"), set_courier(2)])
    assert dispatch.run_and_get_assignments() == [("third", "ana")]
    clock.offset_seconds = 60
    assert dispatch.run_and_get_assignments() == [("dropped", "c")]


def test_orders_that_exclude_the_only_free_courier_cause_no_starvation(ns, create_driver):
    """The dropped orders outnumber the orders that a round reads from one lane at a time."""
    drop_decisions = [
        message
        for index in range(policy.MAX_ORDERS // 4 + 50)
        for message in build_decisions(REASSIGNMENT_ACTIONS, f"o{index}")
    ]
    apply_decision_groups(ns, [set_courier(1)], drop_decisions, build_ready_orders("last"))

    assert create_driver(Dispatch(None)).run_and_get_assignments() == [("last", "c")]


def test_existing_proposal_is_assigned_unchanged(ns, create_driver):
    apply_decision_groups(
        ns,
        [set_courier(1), set_courier(9, "idle")],
        build_decisions([*MERCHANT_ACTIONS, "ALLOCATE"]),
    )
    apply_decision_groups(
        ns,
        [set_courier(1, lane="full")],
        build_decisions([*MERCHANT_ACTIONS, "ALLOCATE"], "p", "full"),
    )

    facts = create_driver(Dispatch(None)).run_and_get_facts()

    assert [(fact.action, fact.status, fact.courier_id) for fact in facts] == [
        ("F-ASSIGN", "applied", "c")
    ] * 2


def create_racing_chooser(ns):
    """Returns a `choose` function that sets the courier's capacity to 0 while it runs."""

    def choose(_, couriers):
        ns.send([set_courier(0)])
        return couriers[0].courier_id

    return choose


def test_rejected_allocation_is_retried_with_new_id_and_backoff(ns, create_driver, monkeypatch):
    apply_decision_groups(ns, build_ready_orders("o"), [set_courier(1)])
    racing_driver, dispatch = (
        create_driver(Dispatch(create_racing_chooser(ns))),
        create_driver(Dispatch(None)),
    )
    for _ in range(3):
        assert [fact.reason for fact in racing_driver.run_and_get_facts()] == [
            "courier_full",
            "no_allocation",
        ]
        apply_decision_groups(ns, [set_courier(1)])
    rejected_at = get_policy_facts(ns)[-1].recorded_at

    monkeypatch.setattr(RoundRunner, "get_time", lambda _: rejected_at + 900_000)
    assert dispatch.run_and_get_assignments() == []
    monkeypatch.setattr(RoundRunner, "get_time", lambda _: rejected_at + 1_100_000)
    assert dispatch.run_and_get_assignments() == [("o", "c")]

    ids = [fact.operation_id.split(":", 2)[2] for fact in get_policy_facts(ns)]
    assert ids == [
        f"4:{action}:{index}" for index in range(1, 5) for action in ("ALLOCATE", "F-ASSIGN")
    ]


def test_couriers_are_isolated_by_tenant_and_lane(ns, create_driver):
    first_lane, second_lane = find_lane_for_partition(0), find_lane_for_partition(0, prefix="far")
    apply_decision_groups(
        ns,
        [
            set_courier(9, "ana", first_lane, tenant="a"),
            set_courier(9, "bo", second_lane, tenant="b"),
        ],
        *(
            build_ready_orders(f"{tenant} {lane}", lane=lane, tenant=tenant)
            for tenant in "ab"
            for lane in (first_lane, second_lane)
        ),
    )

    assignments = create_driver(Dispatch(None)).run_and_get_assignments()

    assert sorted(assignments) == [(f"a {first_lane}", "ana"), (f"b {second_lane}", "bo")]


def test_choose_receives_order_and_only_eligible_couriers(ns, create_driver):
    calls = []

    def choose(order, couriers):
        calls.append(
            (
                order,
                [(courier.courier_id, courier.capacity, courier.in_use) for courier in couriers],
            )
        )
        return couriers.pop().courier_id

    apply_decision_groups(
        ns,
        [set_courier(1), set_courier(0, "off"), set_courier(1, "ana"), set_courier(2, "bo")],
        build_decisions(REASSIGNMENT_ACTIONS, "dropped"),
        next_order := build_ready_orders("next"),
    )

    assert create_driver(Dispatch(choose)).run_and_get_assignments() == [
        ("dropped", "bo"),
        ("next", "bo"),
    ]
    assert [couriers for _, couriers in calls] == [
        [("ana", 1, 0), ("bo", 2, 0)],
        [("ana", 1, 0), ("c", 1, 0), ("bo", 2, 1)],
    ]
    order = calls[1][0]
    names = order.tenant, order.lane, order.order_id, order.merchant_id, order.customer_id
    assert names == ("default", "mitte", "next", "m", "u")
    assert order.waiting_since == next_order[-1]["at"]


def test_choose_failure_affects_only_its_order_and_is_retried(ns, create_driver, caplog):
    first_attempts = {
        "raises": lambda _: 1 / 0,
        "none": lambda _: None,
        "unknown id": lambda _: "nobody",
        "no id": lambda couriers: couriers,
        "mutates": lambda couriers: setattr(couriers[0], "courier_id", "nobody"),
    }

    def choose(order, couriers):
        return first_attempts.pop(order.order_id, lambda _: "c")(couriers)

    names = list(first_attempts)
    apply_decision_groups(ns, [set_courier()], build_ready_orders(*names, "fine"))
    dispatch = create_driver(Dispatch(choose))

    assert dispatch.run_and_get_assignments() == [("fine", "c")]
    assert "ZeroDivisionError" in caplog.text
    assert dispatch.run_and_get_assignments() == [(name, "c") for name in names]
    assert set(get_order_states(ns).values()) == {"courier_assigned"}


def test_allocating_state_of_another_lifecycle_does_not_set_waiting_since(
    ns, create_driver, tmp_path
):
    install_lifecycle_text(ns, apply_replacements(PARCEL, ("boxed", "accepted")), tmp_path)
    apply_decision_groups(
        ns,
        [set_courier(1)],
        build_ready_orders("first", "dropped"),
        build_decisions(REASSIGNMENT_ACTIONS[-3:], "dropped"),
    )
    apply_decision_groups(ns, [set_courier(0), set_courier(1, "ana")])

    assert create_driver(Dispatch(None)).run_and_get_assignments() == [("first", "ana")]
