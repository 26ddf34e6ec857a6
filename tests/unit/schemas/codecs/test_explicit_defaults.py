"""JSON that spells out every default gives the decision that omits them, or names the ambiguity."""

import pytest

from orderlane.schemas.codecs.json_decision import parse_decision
from orderlane.schemas.errors import InvalidDecision
from orderlane.schemas.messages.digests import compute_content_digest
from orderlane.schemas.messages.validation import check_limits
from tests.support.decisions import build_decision
from tests.support.fuzz.records import spell_out_defaults
from tests.support.ledger_decisions import LEDGER_DECISIONS

AMOUNTS = ("delivery_fee", "tip", "service_fee", "tax", "discount")
ZEROS, NULLS = dict.fromkeys(AMOUNTS, 0), dict.fromkeys(AMOUNTS)
V1_DEFAULTS = {"delivery_fee": 0, "tip": 0, "service_fee": 0, "discount": 0, "historical": False}


def get_zeroed_fields(action, fields, rules_version=3):
    details = parse_decision(build_decision(action, **fields), rules_version).details
    return sorted(details.zeroed_fields or ())


def test_explicit_defaults_change_no_decision():
    for decision in LEDGER_DECISIONS:
        actual, expected = map(parse_decision, (spell_out_defaults(decision), decision))

        assert compute_content_digest(actual) == compute_content_digest(expected), decision


@pytest.mark.parametrize(
    ("action", "fields", "expected_fields"),
    [
        ("AMEND", {"tip": 0}, ["tip"]),
        ("AMEND", {"tip": "0", "charges": [], "attributes": {}, "currency": None}, ["tip"]),
        ("AMEND", ZEROS | {"delivery_fee": 1, "tip": 2, "tax": 3}, ["discount", "service_fee"]),
        ("AMEND", {"tip": 0, "zeroed_fields": ["tax"]}, ["tax", "tip"]),
        ("AMEND", NULLS | {"tip": 0, "external": False, "zeroed_fields": []}, ["tip"]),
        ("AMEND", ZEROS | {"zeroed_fields": ["tax"]}, ["tax"]),
        ("AMEND", ZEROS | {"tip": 5, "zeroed_fields": []}, []),
        ("AMEND", ZEROS | {"tip": 5, "zeroed_fields": None, "external": False}, []),
        ("F-PAY-PARTIAL", {"discount": 0, "tax": 0}, ["discount", "tax"]),
        ("F-PAY-PARTIAL", NULLS | {"discount": 0, "historical": False}, ["discount"]),
        ("F-PAY-PARTIAL", ZEROS | {"zeroed_fields": []}, []),
        ("F-PAY-PARTIAL", V1_DEFAULTS, []),
        ("F-PAY-PARTIAL", {"discount": 0, "delivery_fee": 0, "tip": None}, []),
        ("F-SUBMIT", ZEROS, []),
    ],
    ids=str,
)
def test_an_unambiguous_zero_is_read_as_intended(action, fields, expected_fields):
    assert get_zeroed_fields(action, fields) == expected_fields


@pytest.mark.parametrize(
    ("action", "fields", "zero_field", "default_field"),
    [
        ("AMEND", ZEROS | {"tip": 5, "external": False}, "delivery_fee", "external"),
        ("AMEND", V1_DEFAULTS | {"delivery_fee": 5}, "tip", "historical"),
        ("AMEND", {"tip": 0, "payment_method": ""}, "tip", "payment_method"),
        ("AMEND", {"tip": 0, "zeroed_fields": []}, "tip", "zeroed_fields"),
        ("AMEND", {"tax": 0, "lines": [], "fulfilled": []}, "tax", "lines"),
        ("F-PAY-PARTIAL", ZEROS | {"discount": 5}, "tax", "delivery_fee"),
    ],
    ids=str,
)
def test_a_zero_that_could_mean_unset_is_invalid(action, fields, zero_field, default_field):
    message = f"^{zero_field} is 0, .* because {default_field} holds its default.* zeroed_fields$"

    with pytest.raises(InvalidDecision, match=message):
        get_zeroed_fields(action, fields)


def test_a_partial_capture_keeps_the_discount_until_the_outcome_version_is_2():
    assert get_zeroed_fields("F-PAY-PARTIAL", {"discount": 0}, rules_version=2) == []


@pytest.mark.parametrize(
    ("amount", "rate_bps", "expected_price"),
    [(0, 2500, (None, 2500)), ("450", 0, (450, None)), (0, 0, (0, None)), (None, 0, (None, 0))],
)
def test_a_zero_beside_a_charges_other_number_is_absent(amount, rate_bps, expected_price):
    fields = {
        "code": "a",
        "payer": "tax",
        "payee": "wallet",
        "amount": amount,
        "rate_bps": rate_bps,
    }

    [charge] = parse_decision(build_decision("F-SUBMIT", charges=[fields])).details.charges

    assert (charge.amount, charge.rate_bps) == expected_price


@pytest.mark.parametrize("action", ["AMEND", "F-PAY-PARTIAL"])
def test_a_zero_amount_beside_a_rate_is_invalid_where_zero_removes_a_charge(action):
    charge = {"code": "a", "payer": "merchant", "payee": "platform", "amount": 0, "rate_bps": 2500}

    with pytest.raises(InvalidDecision, match="set exactly one of amount and rate_bps"):
        check_limits(parse_decision(build_decision(action, charges=[charge])))


def test_an_edge_named_amend_accepts_explicit_defaults_until_the_outcome_version_is_2():
    assert get_zeroed_fields("AMEND", V1_DEFAULTS, rules_version=2) == []


def test_an_empty_fulfilled_list_without_lines_means_that_nothing_was_fulfilled():
    assert parse_decision(build_decision("F-PAY-PARTIAL", fulfilled=[])).details.fulfilled == []
