"""Tests ADJUST, and REFUND with charges. A captured order's total is 3,399."""

import pytest

from tests.support.decisions import (
    COURIER_ACTIONS,
    build_charge,
    build_decision,
    build_decisions,
    set_courier,
)
from tests.support.rules import Rules, get_fact_transfers, get_status_and_reason, list_postings

LATE_TIP = build_charge("customer", "courier", 200)
CHARGEBACK = build_charge("merchant", "customer", 1000)


def build_adjustment(*charges, **fields):
    return build_decision("ADJUST", charges=list(charges), **fields)


def test_each_charge_moves_directly_from_its_payer_to_its_payee():
    rules = Rules.create_with_order("settled")
    fee = build_charge("merchant", "platform", 15)

    [outcome] = rules.apply(build_adjustment(LATE_TIP, fee, build_charge("tax", "platform", 0)))

    assert list_postings(outcome) == [
        *(("customer", "u", -200), ("courier", "c", 200)),
        *(("merchant", "m", -15), ("platform", None, 15)),
    ]
    assert (outcome.total, outcome.captured, outcome.refunded) == (3399, 3399, 0)


def test_adjusted_is_what_the_customer_paid_less_what_the_customer_got():
    charges = LATE_TIP, CHARGEBACK, build_charge("merchant", "platform", 15), LATE_TIP

    outcomes = Rules.create_with_order("settled").apply(*map(build_adjustment, charges))

    assert [outcome.adjusted for outcome in outcomes] == [200, -800, -800, -600]


def test_only_the_adjustments_outcome_carries_its_payment_ref_and_external():
    rules = Rules.create_with_order("settled", payment_ref="pay-1")

    outcomes = rules.apply(
        build_adjustment(CHARGEBACK, external=True, payment_ref="dispute-1"),
        build_adjustment(LATE_TIP),
    )

    assert [(outcome.external, outcome.payment_ref) for outcome in outcomes] == [
        (True, "dispute-1"),
        (False, "pay-1"),
    ]


@pytest.mark.parametrize(
    "decision",
    [
        build_decision("ADJUST"),
        build_adjustment(),
        build_adjustment(LATE_TIP, tip=1),
        build_adjustment(build_charge("merchant", "platform", rate_bps=1)),
        build_decision("REFUND", charges=[build_charge("merchant", "platform", rate_bps=1)]),
        build_decision("REFUND", courier_id="c"),
    ],
)
def test_an_adjustment_has_charges_with_amounts_only(decision):
    assert Rules.create_with_order("settled").send_one(decision).reason == "invalid"


@pytest.mark.parametrize(
    ("courier_id", "expected_party"), [(None, "d"), ("d", "d"), ("c", "c"), ("idle", None)]
)
def test_courier_id_selects_any_courier_who_had_an_attempt(courier_id, expected_party):
    rules = Rules.create_with_order("reassign_pending")
    rules.apply(set_courier(courier_id="d"), set_courier(courier_id="idle"))
    rules.apply(*build_decisions(COURIER_ACTIONS, courier_id="d"), build_decision("F-PAY-OK"))

    outcome = rules.send_one(build_adjustment(LATE_TIP, courier_id=courier_id))

    assert outcome.reason == (None if expected_party else "wrong_courier")
    assert list_postings(outcome)[1:] == [("courier", expected_party, 200)] * bool(expected_party)
    assert rules.order.courier_id == "d"


@pytest.mark.parametrize(
    ("decision", "expected_reason"),
    [
        (build_adjustment(LATE_TIP), "no_courier"),
        (build_adjustment(LATE_TIP, courier_id="c"), None),
        (build_adjustment(CHARGEBACK), None),
        (build_adjustment(build_charge("courier", "wallet", 1)), "no_courier"),
        (build_adjustment(build_charge("courier", "wallet", 1), courier_id="c"), "exceeds_order"),
        (build_adjustment(build_charge("courier", "wallet", 1), courier_id="d"), "wrong_courier"),
        (build_adjustment(LATE_TIP, courier_id="d", expected_version=99), "version_ahead"),
        (build_decision("REFUND", payer="courier"), "no_courier"),
        (build_decision("REFUND", amount=501, payer="courier"), "no_courier"),
        (build_decision("REFUND", amount=501, charges=[LATE_TIP]), "no_courier"),
        (build_decision("REFUND", amount=501), "exceeds_order"),
    ],
)
def test_the_courier_is_checked_before_the_amounts(decision, expected_reason):
    rules = Rules.create_with_order("courier_assigned")
    rules.apply(build_decision("F-CANCEL-C", charges=[build_charge("customer", "merchant", 500)]))

    assert rules.send_one(decision).reason == expected_reason


@pytest.mark.parametrize(("charge", "refundable_amount"), [(LATE_TIP, 3499), (CHARGEBACK, 2299)])
def test_a_refund_is_at_most_captured_plus_adjusted_less_refunded(charge, refundable_amount):
    rules = Rules.create_with_order("settled")
    rules.apply(build_adjustment(charge), build_decision("REFUND", amount=100))

    outcomes = rules.send(
        build_decision("REFUND", amount=refundable_amount + 1, charges=[LATE_TIP]),
        build_decision("REFUND", amount=refundable_amount),
    )

    assert [outcome.reason for outcome in outcomes] == ["exceeds_order", None]


def test_a_refund_reverses_only_the_charges_that_it_lists():
    commission = build_charge("merchant", "platform", rate_bps=2500)
    rules = Rules.create_with_order("settled", tax=175, charges=[commission])
    charges = [build_charge("platform", "merchant", 250), build_charge("tax", "merchant", 70)]

    rules.apply(
        build_decision("REFUND", amount=1000, payer="merchant"),
        build_decision("REFUND", amount=1000, payer="merchant", charges=charges),
    )

    assert [get_fact_transfers(fact) for fact in rules.facts[-2:]] == [
        [("merchant", "customer", 1000)],
        [("merchant", "customer", 1000), ("platform", "merchant", 250), ("tax", "merchant", 70)],
    ]


@pytest.mark.parametrize("action", ["ADJUST", "REFUND"])
@pytest.mark.parametrize("state", ["completed", "settled", "partial_completed"])
def test_the_wallet_gets_back_at_most_what_it_paid(action, state):
    rules = Rules.create_with_order(state, charges=[build_charge("wallet", "customer", 300)])

    outcomes = rules.send(
        *(
            build_decision(action, charges=[build_charge("platform", "wallet", amount)])
            for amount in (301, 100, 201, 200, 1)
        )
    )

    assert [outcome.reason for outcome in outcomes] == ["exceeds_order", None] * 2 + [
        "exceeds_order"
    ]


def test_the_wallet_of_a_released_order_has_paid_only_by_adjustments():
    credit = build_charge("wallet", "customer", 300)
    rules = Rules.create_with_order("cancelled_customer", charges=[credit])
    charges = [build_charge("platform", "wallet", 1), build_charge("wallet", "platform", 1)]

    outcomes = rules.send(*map(build_adjustment, [*charges, charges[0]]))

    assert [outcome.reason for outcome in outcomes] == ["exceeds_order", None, None]


@pytest.mark.parametrize("accounts", [("customer", "platform"), ("platform", "customer")])
def test_adjusted_stays_within_the_limit_of_an_amount(accounts):
    rules = Rules.create_with_order("settled")
    rules.apply(build_adjustment(build_charge(*accounts, 10**15)))

    outcome = rules.send_one(build_adjustment(build_charge(*accounts, 1)))

    assert get_status_and_reason(outcome) == ("rejected", "exceeds_order")
