"""Tests an order's charges: their validation, rates, totals and settlement."""

import pytest

from tests.support.decisions import (
    HAPPY_PATH,
    build_charge,
    build_decision,
    build_decisions,
    set_courier,
)
from tests.support.rules import Rules, get_status_and_reason, list_postings, sum_postings

NO_FEES = {"delivery_fee": 0, "tip": 0, "service_fee": 0, "discount": 0}
FEE = build_charge("customer", "platform", 1, "fee")


def build_line(unit_price, quantity=1):
    return {"sku": "ramen", "quantity": quantity, "unit_price": unit_price}


def settle_order(**terms):
    """Returns the outcomes of a settled order with `terms`, by default 1,000 of goods alone."""
    submit, *steps = build_decisions(HAPPY_PATH)
    submit |= NO_FEES | {"lines": [build_line(1000)]} | terms
    return Rules().apply(set_courier(), submit, *steps)[1:]


def test_settlement_moves_each_net_out_of_clearing():
    charges = [
        build_charge("merchant", "platform", code="commission", rate_bps=2500),
        build_charge("merchant", "customer", code="promo", rate_bps=1000),
        build_charge("customer", "platform", 299, "delivery"),
        build_charge("platform", "courier", 450, "courier_pay"),
    ]

    submitted, *_, captured, settled = settle_order(
        lines=[build_line(1250, 2)], tip=100, tax=175, charges=charges
    )

    assert (submitted.goods, submitted.tax, submitted.total) == (2500, 175, 2824)
    assert [charge.amount for charge in submitted.charges] == [625, 250, 299, 450]
    assert list_postings(submitted) == [("customer", "u", -2824), ("hold", None, 2824)]
    assert list_postings(captured) == [("hold", None, -2824), ("clearing", None, 2824)]
    assert list_postings(settled) == [
        *(("clearing", None, -1625), ("merchant", "m", 1625)),
        *(("clearing", None, -550), ("courier", "c", 550)),
        *(("clearing", None, -474), ("platform", None, 474)),
        *(("clearing", None, -175), ("tax", None, 175)),
    ]


def test_a_negative_net_moves_into_clearing_and_the_wallets_party_is_the_customer():
    *_, settled = settle_order(charges=[build_charge("wallet", "customer", 300)])

    assert settled.captured == 700
    assert list_postings(settled) == [
        *(("clearing", None, -1000), ("merchant", "m", 1000)),
        *(("wallet", "u", -300), ("clearing", None, 300)),
    ]


@pytest.mark.parametrize(
    ("field", "payer", "payee"),
    [
        ("delivery_fee", "customer", "courier"),
        ("tip", "customer", "courier"),
        ("service_fee", "customer", "platform"),
        ("tax", "customer", "tax"),
        ("discount", "platform", "customer"),
    ],
)
def test_a_plain_field_is_shorthand_for_a_charge(field, payer, payee):
    shorthand_outcomes = settle_order(**{field: 70})
    charge_outcomes = settle_order(charges=[build_charge(payer, payee, 70)])

    assert [*map(list_postings, shorthand_outcomes)] == [*map(list_postings, charge_outcomes)]
    assert sum_postings(*shorthand_outcomes) != sum_postings(*settle_order())


@pytest.mark.parametrize(
    ("goods", "rate_bps", "expected_amount"),
    [
        (1000, 0, 0),
        (1000, 10_000, 1000),
        (4999, 1, 0),
        (5000, 1, 1),
        (1, 5000, 1),
        (5, 5000, 3),  # Rounding half to even would give 2.
        (999, 2500, 250),
        (997, 2500, 249),
        (0, 2500, 0),
        (10**15 - 1, 5000, 5 * 10**14),
    ],
)
def test_a_rate_applies_to_the_goods_and_rounds_half_up(goods, rate_bps, expected_amount):
    commission = build_charge("merchant", "platform", rate_bps=rate_bps)

    sums = sum_postings(*settle_order(lines=[build_line(goods)], charges=[commission]))

    assert sums.get("platform", 0) == expected_amount
    assert sums.get("merchant", 0) == goods - expected_amount


def test_a_rate_does_not_apply_to_fees_tax_or_discount():
    commission = build_charge("merchant", "platform", rate_bps=1000)

    submitted, *_ = settle_order(tip=500, tax=300, discount=200, charges=[commission])

    assert submitted.charges[0].amount == 100


@pytest.mark.parametrize(
    ("terms", "expected_total"),
    [
        ({"discount": 1200, "delivery_fee": 299}, 99),
        ({"discount": 1299, "delivery_fee": 299}, 0),
        ({"discount": 1300, "delivery_fee": 299}, None),
        ({"charges": [build_charge("wallet", "customer", 1000)]}, 0),
        ({"charges": [build_charge("wallet", "customer", 1001)]}, None),
    ],
)
def test_the_only_bound_on_a_discount_is_that_the_total_is_not_negative(terms, expected_total):
    submit = build_decision("F-SUBMIT", **NO_FEES | terms, lines=[build_line(1000)])

    outcome = Rules().send_one(submit)

    assert outcome.total == expected_total
    assert outcome.reason == ("invalid" if expected_total is None else None)


@pytest.mark.parametrize(
    ("charges", "expected_detail"),
    [
        ([FEE | {"payee": "customer"}], "payee"),
        ([FEE | {"payee": "clearing"}], "payee"),
        ([FEE | {"payer": "payout"}], "payer"),
        ([FEE | {"amount": None}], "amount"),
        ([FEE | {"rate_bps": 1}], "rate_bps"),
        ([FEE | {"amount": -1}], "amount"),
        ([FEE | {"amount": None, "rate_bps": -1}], "rate_bps"),
        ([FEE | {"amount": None, "rate_bps": 10_001}], "rate_bps"),
        *(([FEE | {"code": code}], "code") for code in ("", "x" * 61, "Fee", "late-fee", "fee\n")),
        *(
            ([FEE | {"code": code}], "reserved")
            for code in ("goods", "delivery_fee", "tip", "service_fee", "tax", "discount")
        ),
        ([FEE, FEE | {"payee": "tax"}], "duplicate code"),
        ([FEE | {"code": f"fee_{index}"} for index in range(51)], "limit is 50"),
    ],
)
def test_a_malformed_charge_is_invalid(charges, expected_detail):
    outcome = Rules().send_one(build_decision("F-SUBMIT", charges=charges))

    assert get_status_and_reason(outcome) == ("rejected", "invalid")
    assert expected_detail in outcome.detail


def test_an_order_can_have_50_charges_with_codes_of_60_characters():
    charges = [FEE | {"code": f"{index:_>60}"} for index in range(50)]

    assert sum_postings(*settle_order(charges=charges))["platform"] == 50


def test_a_retry_may_reorder_its_charges_but_not_change_one():
    charges = [FEE, build_charge("merchant", "platform", 5)]
    submit = build_decision("F-SUBMIT", charges=charges)

    first, retry, conflict = Rules().send(
        submit, submit | {"charges": charges[::-1]}, submit | {"charges": [FEE]}
    )

    assert (retry.duplicate, retry.postings) == (True, first.postings)
    assert (conflict.reason, conflict.postings) == ("operation_conflict", [])
