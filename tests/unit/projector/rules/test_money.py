"""Tests settlement, partial fulfilment and refunds. The subtotal is 3,100 and the total 3,399."""

import pytest

from tests.support.decisions import build_decision
from tests.support.rules import Rules, get_fact_transfers

NO_FEES = {"delivery_fee": 0, "tip": 0, "service_fee": 0, "discount": 0}


def build_fulfilled_items(**quantities):
    items = [{"sku": sku, "quantity": quantity} for sku, quantity in quantities.items()]
    return build_decision("F-PAY-PARTIAL", fulfilled=items)


def get_balances(rules):
    """Returns the nonzero account balances."""
    totals = {}
    for fact in rules.facts:
        for source, target, amount in get_fact_transfers(fact):
            totals[source] = totals.get(source, 0) - amount
            totals[target] = totals.get(target, 0) + amount
    return {account: total for account, total in totals.items() if total}


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ({}, {"customer": -3399, "merchant": 3100, "courier": 399, "platform": -100}),
        ({"discount": 0}, {"customer": -3549, "merchant": 3100, "courier": 399, "platform": 50}),
        ({"discount": 50}, {"customer": -3499, "merchant": 3100, "courier": 399}),
        (NO_FEES, {"customer": -3100, "merchant": 3100}),
        ({**NO_FEES, "discount": 3100}, {"merchant": 3100, "platform": -3100}),
        ({**NO_FEES, "lines": [{"sku": "water", "quantity": 1, "unit_price": 0}]}, {}),
    ],
)
def test_settlement_empties_hold_and_clearing(terms, expected):
    assert get_balances(Rules.create_with_order("settled", **terms)) == expected


@pytest.mark.parametrize(
    ("quantities", "discount", "capture", "merchant", "platform"),
    [
        ({"ramen": 2, "gyoza": 1}, 150, 3399, 3100, -100),
        ({"ramen": 1, "gyoza": 1}, 150, 2149, 1850, -100),
        ({"gyoza": 1}, 150, 899, 600, -100),
        ({"gyoza": 1, "ramen": 0, "tea": 0}, 150, 899, 600, -100),
        ({"gyoza": 1}, 1000, 449, 600, -550),
        ({}, 150, 449, 0, 50),
    ],
)
def test_a_partial_order_pays_for_the_fulfilled_lines(
    quantities, discount, capture, merchant, platform
):
    rules = Rules.create_with_order("payable", discount=discount)

    [outcome] = rules.apply(build_fulfilled_items(**quantities))

    assert (outcome.captured, outcome.total) == (capture, 3549 - discount)
    expected = {"customer": -capture, "merchant": merchant, "courier": 399, "platform": platform}
    assert get_balances(rules) == {account: total for account, total in expected.items() if total}


@pytest.mark.parametrize("quantities", [{"ramen": 3}, {"tea": 1}, {"ramen": 0, "gyoza": 2}])
def test_the_fulfilled_quantity_cannot_exceed_the_ordered_quantity(quantities):
    assert (
        Rules.create_with_order("payable").send_one(build_fulfilled_items(**quantities)).reason
        == "exceeds_order"
    )


@pytest.mark.parametrize("payer", [None, "platform", "merchant", "courier"])
def test_a_refund_is_transferred_from_its_payer_to_the_customer(payer):
    rules = Rules.create_with_order("completed")

    [outcome] = rules.apply(build_decision("REFUND", amount=70, payer=payer))

    assert get_fact_transfers(rules.facts[-1]) == [(payer or "platform", "customer", 70)]
    assert (outcome.amount, outcome.payer, outcome.refunded) == (70, payer or "platform", 70)
    assert rules.order.payment_status == "captured"


@pytest.mark.parametrize(("state", "capture"), [("settled", 3399), ("partial_completed", 1549)])
def test_the_refund_total_cannot_exceed_the_captured_amount(state, capture):
    rules = Rules.create_with_order(state)
    amounts = (capture + 1, 1000, capture - 999, capture - 1000, 1)

    outcomes = rules.send(*(build_decision("REFUND", amount=amount) for amount in amounts))

    rejection_reason = "exceeds_order"
    assert [outcome.reason for outcome in outcomes] == [
        rejection_reason,
        None,
        rejection_reason,
        None,
        rejection_reason,
    ]
    assert rules.order.refunded == capture
