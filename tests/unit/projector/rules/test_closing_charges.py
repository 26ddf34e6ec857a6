"""Tests the charges of an edge that ends a hold. The goods are 3,100 and the hold is 3,399."""

import pytest

from tests.support.decisions import build_charge, build_decision, build_decisions, set_courier
from tests.support.food import RELEASES, TRANSITIONS
from tests.support.lifecycles import (
    FOOD,
    PICKUP,
    LifecycleGraph,
    apply_replacements,
    create_rules_with_lifecycles,
)
from tests.support.rules import (
    Rules,
    get_actions_to_state,
    get_fact_transfers,
    get_status_and_reason,
    list_postings,
    sum_postings,
)

FEE = build_charge("customer", "merchant", 500)
COURIER_PAY = build_charge("platform", "courier", 200)
CLOSING_TRANSITIONS = [pair for pair in TRANSITIONS if pair[0] in (*RELEASES, "F-PAY-FAIL")]


@pytest.mark.parametrize(("edge", "source"), CLOSING_TRANSITIONS)
def test_closing_charges_replace_the_orders_own_and_settle_at_once(edge, source):
    rules = Rules.create_with_order(source, charges=[build_charge("merchant", "platform", 9)])

    [outcome] = rules.apply(build_decision(edge, charges=[FEE]))

    assert get_fact_transfers(rules.facts[-1]) == [
        ("hold", "clearing", 500),
        ("clearing", "merchant", 500),
        ("hold", "customer", 2899),
    ]
    assert (outcome.state, outcome.captured, outcome.total) == (
        TRANSITIONS[edge, source],
        500,
        3399,
    )
    assert (rules.order.payment_status, rules.order.open_hold) == ("settled", 0)


def test_a_closing_rate_counts_from_the_amended_goods():
    rules = Rules.create_with_order("preparing")
    rules.apply(build_decision("AMEND", lines=[{"sku": "udon", "quantity": 1, "unit_price": 999}]))
    fee = build_charge("customer", "merchant", rate_bps=5000)

    [outcome] = rules.apply(build_decision("F-CANCEL-C", charges=[fee]))

    assert outcome.captured == outcome.charges[0].amount == 500


@pytest.mark.parametrize(
    ("state", "edge", "expected_status"),
    [("partner_arrived", "F-NOSHOW", "released"), ("payable", "F-PAY-FAIL", "reversed_terminal")],
)
def test_the_payment_is_not_settled_if_nothing_is_captured(state, edge, expected_status):
    rules = Rules.create_with_order(state)

    [outcome] = rules.apply(build_decision(edge, charges=[COURIER_PAY]))

    assert sum_postings(outcome) == {
        "hold": -3399,
        "customer": 3399,
        "courier": 200,
        "platform": -200,
    }
    assert ("courier", "c", 200) in list_postings(outcome)
    assert rules.order.payment_status == expected_status


@pytest.mark.parametrize(
    "effects",
    [
        '"release_hold", "free_merchant", "release_courier"',
        '"release_courier", "free_merchant", "release_hold"',
    ],
)
def test_the_courier_is_the_one_before_the_edge_in_any_order_of_effects(effects):
    text = apply_replacements(FOOD, ('"release_hold", "free_merchant", "release_courier"', effects))
    rules = create_rules_with_lifecycles(text)
    rules.apply(set_courier(), *build_decisions(get_actions_to_state("courier_assigned")))

    [outcome] = rules.apply(build_decision("F-CANCEL-C", charges=[FEE, COURIER_PAY]))

    assert ("courier", "c", 200) in list_postings(outcome)
    assert (rules.order.courier_id, rules.lane.couriers["c"].in_use) == (None, 0)


@pytest.mark.parametrize(
    ("state", "charges", "expected_reason"),
    [
        ("preparing", [FEE | {"amount": 3399}], None),
        ("preparing", [FEE | {"amount": 3400}], "exceeds_order"),
        ("preparing", [FEE | {"amount": 3400}, build_charge("platform", "customer", 1)], None),
        ("preparing", [FEE, build_charge("platform", "customer", 500)], None),
        ("preparing", [FEE, build_charge("platform", "customer", 501)], "negative_total"),
        ("preparing", [build_charge("wallet", "merchant", 100)], None),
        ("preparing", [build_charge("platform", "wallet", 1)], "exceeds_order"),
        ("preparing", [COURIER_PAY], "no_courier"),
        ("preparing", [COURIER_PAY | {"amount": 0}], "no_courier"),
        ("preparing", [build_charge("customer", "courier", 3400)], "no_courier"),
        ("preparing", [build_charge("courier", "customer", 1)], "no_courier"),
        ("reassign_pending", [COURIER_PAY], "no_courier"),
        ("picked_up", [FEE | {"amount": 3400}], "illegal_transition"),
    ],
)
def test_closing_charges_need_a_courier_and_then_a_total_within_the_hold(
    state, charges, expected_reason
):
    rules = Rules.create_with_order(state)
    state_before = rules.snapshot_state()

    outcome = rules.send_one(build_decision("F-CANCEL-C", charges=charges))

    assert outcome.reason == expected_reason
    assert (rules.snapshot_state() == state_before) == bool(expected_reason)


def test_an_edge_that_keeps_the_hold_accepts_no_charges():
    rules = Rules.create_with_order("submitted")

    assert rules.send_one(build_decision("F-MERCHANT-ACCEPT", charges=[FEE])).reason == "invalid"


def test_a_captured_closing_fee_is_refundable():
    rules = Rules.create_with_order("preparing")
    rules.apply(build_decision("F-CANCEL-C", charges=[FEE]))

    outcomes = rules.send(*(build_decision("REFUND", amount=amount) for amount in (501, 500)))

    assert [outcome.reason for outcome in outcomes] == ["exceeds_order", None]


def test_a_pickup_order_can_close_with_a_fee_but_not_with_courier_pay():
    rules, graph = create_rules_with_lifecycles(PICKUP), LifecycleGraph(PICKUP)
    rules.apply(*graph.build_decisions(graph.find_routes()["at_counter"]))

    rejected, applied = rules.send(
        *(build_decision("F-NOSHOW", charges=[charge]) for charge in (COURIER_PAY, FEE))
    )

    assert get_status_and_reason(rejected) == ("rejected", "no_courier")
    assert sum_postings(applied) == {"hold": -3399, "customer": 2899, "merchant": 500}


def test_a_closing_charge_cannot_pay_a_courier_who_is_only_proposed():
    rules = Rules.create_with_order("ready")
    rules.apply(build_decision("ALLOCATE"))

    outcome = rules.send_one(build_decision("F-CANCEL-C", charges=[COURIER_PAY]))

    assert get_status_and_reason(outcome) == ("rejected", "no_courier")
