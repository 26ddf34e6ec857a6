"""Tests PAYOUT, PAYOUT-FAILED and PAY-IN. A settled order leaves `m` 3,100 and `c` 399 EUR."""

import pytest

from tests.support.decisions import build_charge, build_decision
from tests.support.rules import Rules, get_status_and_reason, list_postings

MERCHANT, COURIER = {"merchant_id": "m"}, {"courier_id": "c"}


def build_payment(amount, party=MERCHANT, action="PAYOUT", **fields):
    return build_decision(action, None, **{"currency": "EUR", "amount": amount} | party | fields)


def build_failure(payout_id, **fields):
    return build_decision("PAYOUT-FAILED", None, payout_id=payout_id, **fields)


def assert_balance(rules, expected_balance, party=MERCHANT):
    """Pays out the party's balance, and asserts that it is `expected_balance`."""
    assert rules.send_one(build_payment(expected_balance + 1, party)).reason == "exceeds_balance"
    if expected_balance:
        rules.apply(build_payment(expected_balance, party))


@pytest.mark.parametrize(
    ("party", "account", "name", "balance"),
    [(MERCHANT, "merchant", "m", 3100), (COURIER, "courier", "c", 399)],
)
def test_a_payout_moves_at_most_the_balance_from_the_party_to_payout(party, account, name, balance):
    rules = Rules.create_with_order("settled")

    [outcome] = rules.apply(build_payment(100, party))

    assert list_postings(outcome) == [(account, name, -100), ("payout", None, 100)]
    assert (getattr(outcome, f"{account}_id"), outcome.currency, outcome.amount) == (
        name,
        "EUR",
        100,
    )
    assert (outcome.order_id, outcome.state, outcome.version) == (None, None, None)
    assert_balance(rules, balance - 100, party)


@pytest.mark.parametrize(
    "fields",
    [
        {"currency": "JPY"},
        {"tenant": "other"},
        {"lane": "other"},
        {"merchant_id": "other"},
        {"merchant_id": None, "courier_id": "m"},
    ],
)
def test_a_balance_belongs_to_one_party_currency_tenant_and_lane(fields):
    outcome = Rules.create_with_order("settled").send_one(build_payment(1, **fields))

    assert get_status_and_reason(outcome) == ("rejected", "exceeds_balance")


@pytest.mark.parametrize(("state", "terms"), [("completed", {}), ("settled", {"historical": True})])
def test_a_balance_leaves_out_unsettled_and_historical_orders(state, terms):
    assert_balance(Rules.create_with_order(state, **terms), 0)


@pytest.mark.parametrize(("is_historical", "expected_balance"), [(False, 3140), (True, 0)])
def test_refunds_and_adjustments_count_unless_the_order_is_historical(
    is_historical, expected_balance
):
    rules = Rules.create_with_order("settled", historical=is_historical)

    rules.apply(
        build_decision("REFUND", amount=10, payer="merchant"),
        build_decision("ADJUST", charges=[build_charge("platform", "merchant", 50)]),
    )

    assert_balance(rules, expected_balance)


def test_a_negative_balance_carries_forward_until_the_courier_hands_in_the_cash():
    rules = Rules.create_with_order("settled", payment_method="cash")

    [outcome] = rules.apply(build_payment(3005, COURIER, "PAY-IN"))

    assert list_postings(outcome) == [("payout", None, -3005), ("courier", "c", 3005)]
    assert_balance(rules, 5, COURIER)


def test_a_duplicate_payout_pays_once():
    rules, payout = Rules.create_with_order("settled"), build_payment(3000)

    first, duplicate = rules.apply(payout, payout)

    assert (duplicate.duplicate, duplicate.postings) == (True, first.postings)
    assert_balance(rules, 100)


def test_a_historical_payout_reduces_the_balance_and_its_outcome_says_historical():
    rules = Rules.create_with_order("settled")

    outcomes = rules.apply(build_payment(3000, historical=True), build_payment(1))

    assert [outcome.historical for outcome in outcomes] == [True, False]
    assert_balance(rules, 99)


@pytest.mark.parametrize(
    ("amount", "fields", "expected_reason"),
    [
        (3101, {"historical": True}, "exceeds_balance"),
        (3101, {"external": True}, "exceeds_balance"),
        (3101, {"historical": True, "external": True}, None),
        (0, {"historical": True}, None),
        (0, {}, "invalid"),
    ],
)
def test_only_a_payout_that_was_made_elsewhere_can_be_zero_or_exceed_the_balance(
    amount, fields, expected_reason
):
    outcome = Rules.create_with_order("settled").send_one(build_payment(amount, **fields))

    assert outcome.reason == expected_reason


@pytest.mark.parametrize(("party", "balance"), [(MERCHANT, 3100), (COURIER, 399)])
def test_a_failed_payout_moves_back_once(party, balance):
    rules = Rules.create_with_order("settled")
    [payout] = rules.apply(build_payment(300, party, operation_id="p"))

    failure, second_failure = rules.send(build_failure("p"), build_failure("p"))

    assert list_postings(failure) == [
        (account, name, -amount) for account, name, amount in reversed(list_postings(payout))
    ]
    assert (failure.payout_id, failure.amount, failure.currency) == ("p", 300, "EUR")
    assert (failure.merchant_id, failure.courier_id) == (payout.merchant_id, payout.courier_id)
    assert get_status_and_reason(second_failure) == ("rejected", "already_failed")
    assert_balance(rules, balance, party)


@pytest.mark.parametrize(
    ("decision", "failure_fields"),
    [
        (build_payment(3101), {}),
        (build_payment(0, historical=True), {}),
        (build_payment(1, action="PAY-IN"), {}),
        (build_decision("REFUND"), {}),
        (build_payment(1), {"payout_id": "other"}),
        (build_payment(1), {"tenant": "other"}),
        (build_payment(1), {"lane": "other"}),
    ],
)
def test_only_an_applied_payout_of_the_same_tenant_and_lane_can_fail(decision, failure_fields):
    failure = build_failure(decision["operation_id"]) | failure_fields

    _, outcome = Rules.create_with_order("settled").send(decision, failure)

    assert get_status_and_reason(outcome) == ("rejected", "unknown_payout")


@pytest.mark.parametrize(
    "decision",
    [
        *(
            build_payment(1, action=action) | fields
            for action in ("PAYOUT", "PAY-IN")
            for fields in (
                COURIER,
                *({name: None} for name in ("merchant_id", "currency", "amount")),
                {"order_id": "o"},
                {"wait_seconds": 1},
                {"amount": -1},
            )
        ),
        build_payment(1, action="PAY-IN", historical=True),
        build_failure(None),
        build_failure("p", **MERCHANT),
        build_failure("p", amount=1),
    ],
)
def test_a_party_action_has_exactly_its_fields_and_no_order(decision):
    assert Rules.create_with_order("settled").send_one(decision).reason == "invalid"
