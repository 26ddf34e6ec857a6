"""Tests decisions that arrive before their preconditions hold, and wait."""

from datetime import timedelta

import pytest

from tests.support.decisions import build_decision, build_decisions, set_courier, set_merchant
from tests.support.rules import NOW, Rules, get_status_and_reason

LIMIT = NOW + timedelta(seconds=10)
MICROSECOND = timedelta(microseconds=1)


@pytest.mark.parametrize(
    ("state", "action", "fields", "reason", "trigger"),
    [
        (None, "F-MERCHANT-ACCEPT", {}, "unknown_order", "F-SUBMIT"),
        ("submitted", "F-CANCEL-C", {"expected_version": 2}, "version_ahead", "F-MERCHANT-ACCEPT"),
        ("accepted", "F-READY", {}, "illegal_transition", "F-PREPARE"),
        ("payable", "REFUND", {}, "illegal_transition", "F-PAY-OK"),
        ("ready", "F-ASSIGN", {}, "no_allocation", "ALLOCATE"),
    ],
)
def test_an_early_decision_applies_after_its_predecessor(state, action, fields, reason, trigger):
    rules = Rules.create_with_order(state)

    outcomes = rules.send(
        build_decision(action, wait_seconds=10, **fields), build_decision(trigger)
    )

    assert [(outcome.action, *get_status_and_reason(outcome)) for outcome in outcomes] == [
        (action, "waiting", reason),
        (trigger, "applied", None),
        (action, "applied", None),
    ]
    assert outcomes[2].offset == outcomes[0].offset


def test_decisions_sent_in_reverse_apply_in_the_order_of_the_lifecycle():
    actions = ["F-MERCHANT-ACCEPT", "F-PREPARE", "F-READY"]

    outcomes = Rules().send(
        *build_decisions(actions[::-1], wait_seconds=10), build_decision("F-SUBMIT")
    )

    assert [(outcome.action, outcome.version) for outcome in outcomes[4:]] == list(
        zip(actions, (2, 3, 4), strict=True)
    )


def test_the_older_of_two_conflicting_waiting_operations_wins():
    competing_decisions = build_decisions(
        ["F-MERCHANT-REJECT", "F-MERCHANT-ACCEPT"], wait_seconds=10, expected_version=1
    )

    *_, old_outcome, newer_outcome = Rules().send(*competing_decisions, build_decision("F-SUBMIT"))

    assert (old_outcome.action, old_outcome.status) == ("F-MERCHANT-REJECT", "applied")
    assert (newer_outcome.status, newer_outcome.winner) == ("stale", old_outcome.operation_id)


def test_a_wait_ends_when_the_order_terminates():
    rules = Rules.create_with_order("submitted")
    early_decision, late_decision = build_decisions(["F-READY", "F-READY"], wait_seconds=10)

    _, _, *outcomes = rules.send(early_decision, build_decision("F-CANCEL-C"), late_decision)

    assert list(map(get_status_and_reason, outcomes)) == [("rejected", "illegal_transition")] * 2


def test_nothing_waits_for_a_resource():
    rules = Rules.create_with_order("submitted")

    _, outcome = rules.send(set_merchant(0), build_decision("F-MERCHANT-ACCEPT", wait_seconds=10))

    assert get_status_and_reason(outcome) == ("rejected", "merchant_full")


@pytest.mark.parametrize(
    ("time", "status"), [(LIMIT, "applied"), (LIMIT + MICROSECOND, "rejected")]
)
def test_a_wait_is_measured_in_log_time(time, status):
    rules = Rules()
    rules.send(build_decision("F-MERCHANT-ACCEPT", wait_seconds=10))

    outcomes = rules.send(build_decision("F-SUBMIT"), recorded_at=time)

    assert [outcome.status for outcome in outcomes if outcome.action != "F-SUBMIT"] == [status]


def test_a_wait_expires_by_the_clock_once_and_its_fact_is_written_at_expiry():
    rules = Rules()
    rules.send(build_decision("F-MERCHANT-ACCEPT", wait_seconds=10))
    assert (rules.run([], clock=LIMIT), rules.facts) == ([], [])

    [outcome] = rules.run([], clock=LIMIT + MICROSECOND)

    assert (get_status_and_reason(outcome), len(rules.facts)) == (("rejected", "unknown_order"), 1)
    assert len(rules.send(set_courier(), recorded_at=LIMIT + MICROSECOND)) == 1
