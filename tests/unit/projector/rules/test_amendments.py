"""Tests AMEND. The order's goods are 3,100 and its total is 3,399."""

import pytest

from tests.support.decisions import HAPPY_PATH, build_charge, build_decision, build_decisions
from tests.support.lifecycles import HIRE, LifecycleGraph, create_rules_with_lifecycles
from tests.support.rules import Rules, get_fact_transfers, get_status_and_reason, sum_postings

UDON = [{"sku": "udon", "quantity": 2, "unit_price": 1000}]
COMMISSION = build_charge("merchant", "platform", code="commission", rate_bps=2500)
BAG = build_charge("customer", "merchant", 20, "bag")


@pytest.mark.parametrize(
    ("fields", "expected_change"),
    [
        ({"lines": UDON}, -1100),
        ({"tip": 500}, 400),
        ({"tip": 100}, 0),
        ({"tip": 0}, -100),
        ({"delivery_fee": 0}, -299),
        ({"service_fee": 0}, -50),
        ({"tax": 0}, -30),
        ({"tax": 70}, 40),
        ({"discount": 0}, 150),
        ({"discount": 3579}, -3429),
        ({"charges": [BAG]}, 20),
        ({"charges": [COMMISSION]}, 0),
        ({"attributes": {"table": "7"}}, 0),
        ({"lines": UDON, "tip": 0, "charges": [BAG]}, -1180),
    ],
)
def test_each_given_field_replaces_the_orders_and_the_hold_moves_by_the_difference(
    fields, expected_change
):
    rules = Rules.create_with_order("preparing", tax=30)

    [outcome] = rules.apply(build_decision("AMEND", **fields))

    assert outcome.total == rules.order.open_hold == 3429 + expected_change
    assert sum_postings(outcome) == (
        {"customer": -expected_change, "hold": expected_change} if expected_change else {}
    )
    amounts = {"delivery_fee": 299, "tip": 100, "service_fee": 50, "tax": 30, "discount": 150}
    assert [getattr(outcome, name) for name in amounts] == [
        fields.get(name, amount) for name, amount in amounts.items()
    ]


@pytest.mark.parametrize(
    ("charges", "expected_charges"),
    [
        ([BAG | {"amount": 30}], {"commission": 775, "bag": 30}),
        ([BAG | {"code": "box"}], {"commission": 775, "bag": 20, "box": 20}),
        ([BAG | {"amount": 0}], {"commission": 775}),
        ([BAG | {"code": "commission", "amount": 0}], {"bag": 20}),
        ([BAG | {"code": "absent", "amount": 0}], {"commission": 775, "bag": 20}),
        ([COMMISSION | {"rate_bps": 0}], {"commission": 0, "bag": 20}),
    ],
)
def test_charges_merge_by_code_and_an_amount_of_zero_removes_one(charges, expected_charges):
    rules = Rules.create_with_order("submitted", charges=[COMMISSION, BAG])

    [outcome] = rules.apply(build_decision("AMEND", charges=charges))

    assert {charge.code: charge.amount for charge in outcome.charges} == expected_charges


def test_attributes_merge_by_name():
    rules = Rules.create_with_order("submitted", attributes={"table": "7", "floor": "1"})

    [outcome] = rules.apply(build_decision("AMEND", attributes={"table": "8", "note": "x"}))

    assert rules.order.attributes == {"table": "8", "floor": "1", "note": "x"}
    assert outcome.attributes == {"table": "8", "note": "x"}


def test_the_amended_terms_are_captured_and_settled_and_rates_follow_the_goods():
    rules = Rules.create_with_order("in_delivery", charges=[COMMISSION])

    outcomes = rules.apply(build_decision("AMEND", lines=UDON), *build_decisions(HAPPY_PATH[-3:]))

    assert ([line.sku for line in outcomes[0].lines], outcomes[0].goods) == (["udon"], 2000)
    assert outcomes[-1].captured == 2299
    assert get_fact_transfers(rules.facts[-1]) == [
        ("clearing", "merchant", 1500),
        ("clearing", "courier", 399),
        ("clearing", "platform", 400),
    ]


@pytest.mark.parametrize(("sku", "expected_reason"), [("udon", None), ("ramen", "exceeds_order")])
def test_a_partial_capture_is_checked_against_the_amended_lines(sku, expected_reason):
    rules = Rules.create_with_order("in_delivery")
    rules.apply(build_decision("AMEND", lines=UDON), build_decision("F-PAYABLE"))

    capture = build_decision("F-PAY-PARTIAL", fulfilled=[{"sku": sku, "quantity": 1}])

    assert rules.send_one(capture).reason == expected_reason


@pytest.mark.parametrize(
    ("fields", "expected_reason"),
    [
        ({}, "invalid"),
        ({"lines": []}, "invalid"),
        ({"tip": 1, "currency": "JPY"}, "invalid"),
        ({"tip": 1, "payment_method": "cash"}, "invalid"),
        ({"charges": [BAG | {"code": f"bag_{index}"} for index in range(50)]}, "invalid"),
        ({"attributes": {f"name-{index}": "" for index in range(50)}}, "invalid"),
        ({"discount": 3550}, "negative_total"),
        ({"charges": [build_charge("wallet", "customer", 3400)]}, "negative_total"),
        ({"tip": 10**15}, "exceeds_order"),
    ],
)
def test_a_rejected_amendment_changes_nothing(fields, expected_reason):
    rules = Rules.create_with_order("submitted", charges=[COMMISSION], attributes={"table": "7"})
    state_before = rules.snapshot_state()

    outcome = rules.send_one(build_decision("AMEND", **fields))

    assert get_status_and_reason(outcome) == ("rejected", expected_reason)
    assert (outcome.postings, rules.snapshot_state()) == ([], state_before)


def test_a_merchant_cannot_accept_a_basket_that_has_changed():
    rules, amend = Rules.create_with_order("submitted"), build_decision("AMEND", lines=UDON)

    _, outcome = rules.send(amend, build_decision("F-MERCHANT-ACCEPT", expected_version=1))

    assert (outcome.status, outcome.winner) == ("stale", amend["operation_id"])


def test_each_outcome_in_a_batch_and_each_duplicate_has_the_terms_of_its_own_version():
    submit = build_decision("F-SUBMIT")
    first, second = build_decision("AMEND", lines=UDON), build_decision("AMEND", tip=0)

    outcomes = Rules().apply(submit, first, second, first, submit)

    assert [(outcome.total, outcome.tip, outcome.lines[0].sku) for outcome in outcomes] == [
        (3399, 100, "ramen"),
        (2299, 100, "udon"),
        (2199, 0, "udon"),
        (2299, 100, "udon"),
        (3399, 100, "ramen"),
    ]
    assert outcomes[3].postings == outcomes[1].postings != []


def test_an_amendment_waits_for_a_hold_that_its_lifecycle_places_late():
    ask, book = LifecycleGraph(HIRE).build_decisions(["ASK", "BOOK"])
    amend = build_decision("AMEND", tip=0, wait_seconds=60)

    outcomes = create_rules_with_lifecycles(HIRE).send(amend, ask, book)

    assert [(outcome.action, outcome.status, sum_postings(outcome)) for outcome in outcomes] == [
        ("AMEND", "waiting", {}),
        ("ASK", "applied", {}),
        ("BOOK", "applied", {"customer": -3399, "hold": 3399}),
        ("AMEND", "applied", {"customer": 100, "hold": -100}),
    ]
