"""Tests line ids, and what a partial capture bills. The goods are 3,100 and the fees 449."""

import pytest

from tests.support.decisions import build_charge, build_decision
from tests.support.rules import Rules, get_status_and_reason, sum_postings

GYOZA = [{"sku": "gyoza", "quantity": 1}]
COMMISSION = build_charge("merchant", "platform", code="commission", rate_bps=2500)
REPEATED_LINES = [
    {"sku": "ramen", "quantity": 1, "unit_price": 1000, "name": "Ramen", "options": "no egg"},
    {"sku": "tea", "quantity": 1, "unit_price": 1},
    {"sku": "ramen", "quantity": 2, "unit_price": 100},
    {"sku": "ramen", "quantity": 1, "unit_price": 10},
    {"sku": "gyoza", "quantity": 1, "unit_price": 5, "line_id": "side"},
]


def capture_partially(terms, fulfilled=GYOZA, **fields):
    rules = Rules.create_with_order("payable", **terms)
    return rules.send_one(build_decision("F-PAY-PARTIAL", fulfilled=fulfilled, **fields))


def test_a_rate_follows_the_fulfilled_goods_and_an_amount_does_not():
    charges = [COMMISSION, build_charge("platform", "courier", 40)]

    outcome = capture_partially({"charges": charges, "tax": 30})

    assert (outcome.captured, outcome.total, outcome.goods) == (929, 3429, 3100)
    assert sum_postings(outcome) == {
        "hold": -3429,
        "customer": 2500,
        "merchant": 450,
        "courier": 439,
        "platform": 10,
        "tax": 30,
    }


@pytest.mark.parametrize(
    ("discount", "fulfilled", "expected_capture"),
    [
        (599, GYOZA, 450),
        (3100, GYOZA, 449),
        (3100, [], 449),
        (3300, GYOZA, 249),
        (3300, [], 249),
        (3549, GYOZA, 0),
    ],
)
def test_the_discount_is_capped_at_the_fulfilled_goods_plus_what_it_covered_of_the_fees(
    discount, fulfilled, expected_capture
):
    outcome = capture_partially({"discount": discount}, fulfilled)

    assert (outcome.status, outcome.captured) == ("applied", expected_capture)


@pytest.mark.parametrize(
    ("fields", "expected_capture", "expected_platform_net"),
    [
        ({}, 549, -400),
        ({"discount": 0}, 1149, 200),
        ({"discount": 700}, 449, -500),
        ({"tax": 0}, 449, -400),
        ({"tax": 20}, 469, -400),
        ({"charges": [build_charge("merchant", "platform", 0, "commission")]}, 549, -550),
        ({"charges": [COMMISSION | {"rate_bps": 5000}]}, 549, -250),
        ({"charges": [build_charge("customer", "platform", 7)]}, 556, -393),
    ],
)
def test_its_own_discount_tax_and_charges_act_as_an_amendment_after_the_cap(
    fields, expected_capture, expected_platform_net
):
    outcome = capture_partially({"discount": 1000, "tax": 100, "charges": [COMMISSION]}, **fields)

    assert outcome.captured == expected_capture
    assert sum_postings(outcome)["platform"] == expected_platform_net


@pytest.mark.parametrize(
    ("terms", "fields", "expected_reason"),
    [
        ({}, {"discount": 1049}, None),
        ({}, {"discount": 1050}, "negative_total"),
        ({"charges": [build_charge("wallet", "customer", 900)]}, {}, "negative_total"),
        ({}, {"tax": 2500}, None),
        ({}, {"tax": 2501}, "exceeds_order"),
        ({"payment_method": "cash"}, {"tax": 2500}, None),
        ({"payment_method": "cash"}, {"tax": 2501}, "exceeds_order"),
    ],
)
def test_the_captured_total_is_between_zero_and_the_orders_total(terms, fields, expected_reason):
    assert capture_partially(terms, **fields).reason == expected_reason


def test_a_line_id_defaults_to_the_sku_and_numbers_its_repeats():
    outcome = Rules().send_one(build_decision("F-SUBMIT", lines=REPEATED_LINES))

    assert [(line.line_id, line.name, line.options) for line in outcome.lines] == [
        ("ramen", "Ramen", "no egg"),
        *((line_id, None, None) for line_id in ("tea", "ramen#2", "ramen#3", "side")),
    ]


@pytest.mark.parametrize("line_id", ["side", "tea", "ramen#2"])
def test_two_lines_cannot_have_the_same_id(line_id):
    lines = [*REPEATED_LINES, {"sku": "rice", "quantity": 1, "unit_price": 1, "line_id": line_id}]

    assert Rules().send_one(build_decision("F-SUBMIT", lines=lines)).reason == "invalid"


@pytest.mark.parametrize(
    ("names", "expected_goods"),
    [
        ([{"line_id": "ramen"}], 1000),
        ([{"line_id": "ramen#2", "quantity": 2}, {"line_id": "ramen#3"}], 210),
        ([{"sku": "tea"}, {"sku": "gyoza"}], 6),
        ([{"line_id": "side", "sku": "gyoza"}], 5),
    ],
)
def test_a_fulfilled_entry_names_a_line_id_or_a_sku_that_appears_once(names, expected_goods):
    fulfilled = [{"quantity": 1} | name for name in names]

    outcome = capture_partially({"lines": REPEATED_LINES}, fulfilled)

    assert sum_postings(outcome)["merchant"] == expected_goods


@pytest.mark.parametrize(
    ("names", "expected_reason"),
    [
        ([{"sku": "ramen"}], "invalid"),
        ([{"sku": "gyoza"}, {"line_id": "side"}], "invalid"),
        ([{"sku": "tea", "line_id": "side"}], "invalid"),
        ([{"line_id": "ramen#4"}], "exceeds_order"),
        ([{"line_id": "gyoza"}], "exceeds_order"),
        ([{"line_id": "ramen#3", "quantity": 2}], "exceeds_order"),
        ([{"line_id": "ramen#4"}, {"sku": "ramen"}], "invalid"),
    ],
)
def test_a_fulfilled_entry_that_fits_no_single_line_is_rejected(names, expected_reason):
    fulfilled = [{"quantity": 1} | name for name in names]

    outcome = capture_partially({"lines": REPEATED_LINES}, fulfilled)

    assert get_status_and_reason(outcome) == ("rejected", expected_reason)
