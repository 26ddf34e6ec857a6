"""Tests cash orders, whose total is 3,399."""

import pytest

from tests.support.decisions import (
    HAPPY_PATH,
    MERCHANT_ACTIONS,
    build_charge,
    build_decision,
    set_courier,
)
from tests.support.lifecycles import (
    HIRE,
    PICKUP,
    LifecycleGraph,
    apply_replacements,
    create_rules_with_lifecycles,
)
from tests.support.rules import FOOD, Rules, list_postings, sum_postings

HIRE_ACTIONS = ["ASK", "BOOK", "PAY", "ALLOCATE", "FETCH"]


def send_cash_order(lifecycle_text, actions):
    submit, *steps = LifecycleGraph(lifecycle_text).build_decisions(actions)
    rules = create_rules_with_lifecycles(lifecycle_text)
    return rules.send(set_courier(), submit | {"payment_method": "cash"}, *steps)[1:]


@pytest.mark.parametrize(
    ("payment_method", "expected_reason", "expected_method"),
    [
        (None, None, "card"),
        ("card", None, "card"),
        ("cash", None, "cash"),
        ("iou", "invalid", None),
    ],
)
def test_the_payment_method_is_cash_or_by_default_card(
    payment_method, expected_reason, expected_method
):
    outcome = Rules().send_one(build_decision("F-SUBMIT", payment_method=payment_method))

    assert (outcome.reason, outcome.payment_method) == (expected_reason, expected_method)


@pytest.mark.parametrize(
    "actions",
    [["F-SUBMIT", "F-CANCEL-C"], [*HAPPY_PATH[:-2], "F-PAY-RETRY", "F-PAY-FAIL"]],
)
def test_nothing_is_held_or_released(actions):
    outcomes = send_cash_order(*FOOD, actions)

    assert {(outcome.status, *outcome.postings) for outcome in outcomes} == {("applied",)}


def test_an_amendment_changes_the_total_and_holds_nothing():
    rules = Rules.create_with_order("submitted", payment_method="cash")

    [outcome] = rules.apply(build_decision("AMEND", tip=200))

    assert (outcome.total, outcome.postings, rules.order.open_hold) == (3499, [], 0)


def test_the_courier_who_took_the_cash_owes_it():
    *_, captured, settled = outcomes = send_cash_order(*FOOD, HAPPY_PATH)

    assert list_postings(captured) == [("courier", "c", -3399), ("clearing", None, 3399)]
    assert sum_postings(*outcomes) == {"merchant": 3100, "courier": -3000, "platform": -100}
    assert settled.captured == 3399


def test_a_partial_capture_takes_only_the_fulfilled_total_from_the_courier():
    outcomes = send_cash_order(*FOOD, [*HAPPY_PATH[:-2], "F-PAY-PARTIAL"])

    assert sum_postings(*outcomes) == {"merchant": 1250, "courier": 399 - 1549, "platform": -100}


def test_with_no_courier_the_merchant_owes_the_cash_and_gets_the_couriers_net():
    actions = [*MERCHANT_ACTIONS, "P-COLLECT", "F-PAY-OK", "F-SETTLE"]

    *_, captured, settled = send_cash_order(PICKUP, actions)

    assert list_postings(captured) == [("merchant", "m", -3399), ("clearing", None, 3399)]
    assert sum_postings(settled) == {"clearing": -3399, "merchant": 3499, "platform": -100}


def test_in_a_lifecycle_with_couriers_cash_cannot_be_captured_before_delivery():
    outcomes = send_cash_order(HIRE, HIRE_ACTIONS)

    assert [outcome.reason for outcome in outcomes] == [*[None] * 4, "illegal_transition"]


def test_the_edge_that_delivers_can_capture_cash():
    lifecycle_text = apply_replacements(
        HIRE,
        ('"commit_courier", "capture"', '"commit_courier"'),
        ('"deliver", "settle"', '"deliver", "capture", "settle"'),
    )

    *_, outcome = send_cash_order(lifecycle_text, [*HIRE_ACTIONS, "RESUME", "HAND-OVER"])

    assert sum_postings(outcome) == {"merchant": 3100, "courier": -3000, "platform": -100}


@pytest.mark.parametrize(
    ("payer", "expected_reason"), [("customer", "exceeds_order"), ("platform", None)]
)
def test_closing_charges_cannot_bill_a_cash_customer(payer, expected_reason):
    rules = Rules.create_with_order("preparing", payment_method="cash")

    cancel = build_decision("F-CANCEL-C", charges=[build_charge(payer, "merchant", 1)])

    assert rules.send_one(cancel).reason == expected_reason
