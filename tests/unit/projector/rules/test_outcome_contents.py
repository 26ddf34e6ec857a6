"""Tests the fields that a subscriber can read from an outcome without a query."""

from datetime import timedelta

import pytest

from tests.support.decisions import HAPPY_PATH, build_decision, build_decisions, set_courier
from tests.support.rules import NOW, Rules

HOUR = timedelta(hours=1)


def test_each_outcome_of_an_order_contains_its_terms():
    submit, *remaining_decisions = build_decisions(HAPPY_PATH)
    submit |= {"payment_ref": "pay-1", "historical": True}

    _, *outcomes = Rules().send(
        set_courier(), submit, *remaining_decisions, build_decision("F-READY"), submit
    )

    assert {
        (
            outcome.merchant_id,
            outcome.customer_id,
            outcome.payment_ref,
            outcome.currency,
            outcome.historical,
        )
        for outcome in outcomes
    } == {("m", "u", "pay-1", "EUR", True)}
    assert {
        (
            outcome.goods,
            outcome.discount,
            outcome.delivery_fee,
            outcome.tip,
            outcome.service_fee,
            outcome.total,
        )
        for outcome in outcomes
    } == {(3100, 150, 299, 100, 50, 3399)}
    assert [outcome.courier_id for outcome in outcomes] == [None] * 4 + ["c"] * 9 + [None]
    assert [outcome.captured for outcome in outcomes] == [0] * 10 + [3399] * 3 + [0]


def test_a_release_names_the_courier_who_was_released():
    assert (
        Rules.create_with_order("courier_assigned")
        .send_one(build_decision("F-CANCEL-C"))
        .courier_id
        == "c"
    )


def test_a_duplicate_has_its_own_position_and_metadata_and_the_first_result():
    submit = build_decision("F-SUBMIT", metadata={"trace": "1"})

    first, _, duplicate = Rules().send(
        submit, build_decision("F-CANCEL-C"), submit | {"metadata": {"trace": "2"}}
    )

    assert (first.offset, first.sequence, first.metadata) == (0, 1, {"trace": "1"})
    assert (duplicate.offset, duplicate.sequence, duplicate.metadata) == (2, 3, {"trace": "2"})
    assert (duplicate.state, duplicate.version, duplicate.duplicate) == ("submitted", 1, True)


@pytest.mark.parametrize(
    ("input_time", "expected"),
    [(None, NOW + 2 * HOUR), (NOW + HOUR, NOW + HOUR), (NOW - HOUR, NOW)],
)
def test_an_events_time_is_never_before_the_previous_one(input_time, expected):
    rules = Rules.create_with_order("submitted")
    accept = build_decision("F-MERCHANT-ACCEPT", at=input_time and input_time.isoformat())

    assert rules.send_one(accept, recorded_at=NOW + 2 * HOUR).at == expected
