"""Tests merchant and courier capacity."""

import pytest

from tests.support.decisions import (
    MERCHANT_ACTIONS,
    build_decision,
    build_decisions,
    set_courier,
    set_merchant,
)
from tests.support.rules import Rules


@pytest.mark.parametrize(
    ("state", "reason"),
    [
        ("scheduled", None),
        ("submitted", None),
        ("accepted", "merchant_full"),
        ("preparing", "merchant_full"),
        ("ready", None),
    ],
)
def test_an_order_uses_a_merchant_slot_from_acceptance_until_it_is_ready(state, reason):
    rules = Rules.create_with_order(state)

    *_, accept = rules.send(set_merchant(1), *build_decisions(MERCHANT_ACTIONS[:2], "next"))

    assert accept.reason == reason


def test_lowering_a_capacity_releases_no_slot():
    rules = Rules.create_with_order("accepted")
    rules.apply(set_merchant(0), *build_decisions(["F-PREPARE", "F-READY", "ALLOCATE"]))

    rules.apply(set_courier(0), *build_decisions(["F-ASSIGN", "F-ARRIVE", "F-PICKUP"]))

    assert (rules.order.state, rules.lane.couriers["c"].occupied) == ("picked_up", 1)


def test_a_proposal_uses_a_courier_slot():
    rules = Rules.create_with_order("ready")
    rules.apply(
        set_courier(1), build_decision("ALLOCATE"), *build_decisions(MERCHANT_ACTIONS, "next")
    )

    assert rules.send_one(build_decision("ALLOCATE", "next")).reason == "courier_full"


@pytest.mark.parametrize(
    ("second_courier_id", "reason", "expected_courier_id", "attempt"),
    [
        ("c", None, "c", 2),
        ("free", None, "free", 2),
        ("off", "courier_full", "c", 1),
        ("ghost", "unknown_courier", "c", 1),
    ],
)
def test_a_second_allocation_replaces_the_proposal_unless_it_is_rejected(
    second_courier_id, reason, expected_courier_id, attempt
):
    rules = Rules.create_with_order("ready")
    rules.apply(
        set_courier(1), set_courier(1, "free"), set_courier(0, "off"), build_decision("ALLOCATE")
    )

    outcome = rules.send_one(build_decision("ALLOCATE", courier_id=second_courier_id))

    assert (outcome.reason, outcome.courier_id, rules.order.attempt) == (
        reason,
        expected_courier_id,
        attempt,
    )
    in_use = {
        name: courier.in_use for name, courier in rules.lane.couriers.items() if courier.in_use
    }
    assert in_use == {expected_courier_id: 1}
    assert not any(fact.courier_delta for fact in rules.facts)


@pytest.mark.parametrize(
    ("state", "edge", "reason"),
    [
        ("ready", "F-CANCEL-C", "wrong_courier"),
        ("courier_assigned", "F-ARRIVE", None),
        ("reassign_pending", "F-CANCEL-C", "wrong_courier"),
        ("payable", "F-PAY-OK", None),
        ("completed", "F-SETTLE", None),
    ],
)
def test_an_order_keeps_its_courier_until_release_and_permanently_after_delivery(
    state, edge, reason
):
    assert (
        Rules.create_with_order(state).send_one(build_decision(edge, courier_id="c")).reason
        == reason
    )
