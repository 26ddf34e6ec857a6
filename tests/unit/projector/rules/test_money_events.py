"""Tests AMEND, ADJUST and REFUND as events: versions, waiting, timeouts and posting times."""

from datetime import timedelta

import pytest

from orderlane.schemas.times import to_micros
from tests.support.decisions import build_charge, build_decision
from tests.support.rules import NOW, Rules, get_status_and_reason

MINUTE = timedelta(minutes=1)
FIELDS = {
    "AMEND": {"tip": 0},
    "ADJUST": {"charges": [build_charge("customer", "platform", 200)]},
    "REFUND": {},
}
LEGAL_CASES = [("AMEND", "submitted"), ("ADJUST", "completed"), ("REFUND", "completed")]


def build_money_decision(action, **fields):
    return build_decision(action, **FIELDS[action], **fields)


@pytest.mark.parametrize(("action", "state"), LEGAL_CASES)
def test_two_decisions_at_one_expected_version_have_one_winner(action, state):
    rules = Rules.create_with_order(state)
    version = rules.order.version

    winner, loser = rules.send(
        *(build_money_decision(action, expected_version=version) for _ in range(2))
    )

    assert (winner.status, winner.version) == ("applied", version + 1)
    assert (loser.status, loser.winner, loser.postings) == ("stale", winner.operation_id, [])


@pytest.mark.parametrize(("action", "state"), LEGAL_CASES)
def test_a_money_event_does_not_restart_the_states_timeout(action, state):
    rules = Rules.create_with_order(state)

    outcome = rules.send_one(build_money_decision(action), recorded_at=NOW + MINUTE)

    assert outcome.status == "applied"
    assert rules.order.entered_at == to_micros(NOW)
    assert rules.order.updated_at == to_micros(NOW + MINUTE)


@pytest.mark.parametrize(("action", "state"), LEGAL_CASES)
def test_a_money_event_is_never_dated_before_the_previous_event(action, state):
    decision = build_money_decision(action, at=(NOW - MINUTE).isoformat())

    assert Rules.create_with_order(state).send_one(decision).at == NOW


@pytest.mark.parametrize(
    ("action", "state", "reason", "enabling_action"),
    [
        ("AMEND", None, "unknown_order", "F-SUBMIT"),
        ("ADJUST", "payable", "illegal_transition", "F-PAY-OK"),
        ("ADJUST", "payable", "illegal_transition", "F-PAY-FAIL"),
        ("ADJUST", "submitted", "illegal_transition", "F-CANCEL-C"),
        ("REFUND", "payable", "illegal_transition", "F-PAY-PARTIAL"),
    ],
)
def test_an_early_decision_waits_and_is_posted_at_the_time_of_the_record_that_enables_it(
    action, state, reason, enabling_action
):
    rules = Rules.create_with_order(state)

    waiting = rules.send_one(build_money_decision(action, wait_seconds=120))
    enabling, applied = rules.send(build_decision(enabling_action), recorded_at=NOW + MINUTE)

    assert get_status_and_reason(waiting) == ("waiting", reason)
    assert (waiting.postings, waiting.posted_at) == ([], None)
    assert (applied.status, applied.version) == ("applied", enabling.version + 1)
    assert applied.posted_at == NOW + MINUTE


def test_an_amendment_after_the_capture_request_waits_until_the_order_ends():
    rules = Rules.create_with_order("payable")

    outcomes = rules.send(
        build_money_decision("AMEND", wait_seconds=60), build_decision("F-PAY-FAIL")
    )

    assert list(map(get_status_and_reason, outcomes)) == [
        ("waiting", "illegal_transition"),
        ("applied", None),
        ("rejected", "illegal_transition"),
    ]


@pytest.mark.parametrize(
    ("state", "action", "fields", "expected_reason"),
    [
        ("submitted", "AMEND", {"discount": 9999}, "negative_total"),
        ("submitted", "F-CANCEL-C", {"charges": [build_charge("tax", "courier", 1)]}, "no_courier"),
        ("completed", "REFUND", {"amount": 9999}, "exceeds_order"),
    ],
)
def test_a_decision_does_not_wait_for_other_amounts_or_for_a_courier(
    state, action, fields, expected_reason
):
    decision = build_decision(action, wait_seconds=60, **fields)

    outcome = Rules.create_with_order(state).send_one(decision)

    assert get_status_and_reason(outcome) == ("rejected", expected_reason)


def test_a_money_event_releases_a_decision_that_waits_for_its_version():
    accept = build_decision("F-MERCHANT-ACCEPT", expected_version=2, wait_seconds=60)

    *_, outcome = Rules.create_with_order("submitted").send(accept, build_money_decision("AMEND"))

    assert (outcome.status, outcome.state, outcome.version) == ("applied", "accepted", 3)


def test_posted_at_is_the_log_time_and_never_precedes_the_partitions_previous_entry():
    rules = Rules()
    steps = [
        (build_decision("F-SUBMIT", at="2020-01-01T00:00:00Z"), 2, 2),
        (build_decision("F-SUBMIT", lane="other"), 1, 2),
        (build_decision("F-MERCHANT-ACCEPT"), 9, None),
        (build_decision("F-SUBMIT"), 9, None),
        (build_decision("PAY-IN", None, courier_id="c", currency="EUR", amount=1), 3, 3),
    ]

    for decision, minutes, expected_minutes in [*steps, (steps[0][0], 9, 2)]:
        outcome = rules.send_one(decision, recorded_at=NOW + minutes * MINUTE)

        assert outcome.posted_at == (expected_minutes and NOW + expected_minutes * MINUTE)
