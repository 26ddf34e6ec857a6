"""Tests each rejection in the outcome table, and its precedence over each later rejection."""

from datetime import timedelta
from itertools import combinations

import pytest

from tests.support.decisions import build_decision, build_decisions, set_courier, set_merchant
from tests.support.rules import NOW, Rules, get_status_and_reason

MICROSECOND = timedelta(microseconds=1)
PRECEDENCE = (
    *("duplicate", "operation_conflict", "invalid", "unknown_action", "expired", "order_exists"),
    *("unknown_order", "stale", "version_ahead", "illegal_transition", "too_early"),
    *("no_allocation", "wrong_courier", "merchant_full", "unknown_courier", "courier_full"),
    "exceeds_order",
)
# Rejections that need setup: (order state, action, fields).
SETUPS = {
    "order_exists": ("submitted", "F-SUBMIT", {}),
    "too_early": ("scheduled", "F-SCH-ACT", {"at": "2019-12-31T23:59:59.999999Z"}),
    "no_allocation": ("ready", "F-ASSIGN", {}),
    "merchant_full": ("submitted", "F-MERCHANT-ACCEPT", {}),
    "unknown_courier": ("ready", "ALLOCATE", {"courier_id": "ghost"}),
    "courier_full": ("ready", "ALLOCATE", {"courier_id": "off"}),
    "exceeds_order": ("payable", "F-PAY-PARTIAL", {"fulfilled": [{"sku": "tea", "quantity": 1}]}),
}
# Rejections that a field value causes.
FIELDS = {
    "invalid": {"metadata": {"note": "\0"}},
    "unknown_action": {"action": "F-TELEPORT"},
    "expired": {"expires_at": (NOW - MICROSECOND).isoformat()},
    "unknown_order": {"order_id": "nobody"},
    "stale": {"expected_version": 0},
    "version_ahead": {"expected_version": 99},
    "wrong_courier": {"courier_id": "stranger"},
}
_EXISTING_ORDER_REASONS = set(PRECEDENCE[PRECEDENCE.index("unknown_order") :])


def can_apply_together(first, second):
    return not (
        {first, second} <= SETUPS.keys()
        or (first, second) in (("stale", "version_ahead"), ("duplicate", "operation_conflict"))
        or (first == "order_exists" and second in _EXISTING_ORDER_REASONS)
        or (first == "wrong_courier" and second in ("unknown_courier", "courier_full"))
    )


def build_rejected_request(*causes):
    """Returns the rules and a decision that meets every condition in `causes`."""
    setups = [SETUPS[cause] for cause in causes if cause in SETUPS]
    state, action, fields = setups[0] if setups else ("submitted", "F-CANCEL-C", {})
    rules = Rules.create_with_order(state)
    rules.apply(set_merchant(0), set_courier(0, "off"))
    if "illegal_transition" in causes:
        rules.apply(build_decision("F-PAY-FAIL" if state == "payable" else "F-CANCEL-S"))
    request = build_decision(action, **fields)
    for cause in causes:
        request |= FIELDS.get(cause, {})
    if "operation_conflict" in causes:
        rules.apply(set_courier(1, "other", operation_id=request["operation_id"]))
    if "duplicate" in causes:
        rules.send(request)
    return rules, request


def get_expected_result(cause):
    return ("stale", None) if cause == "stale" else ("rejected", cause)


@pytest.mark.parametrize("cause", PRECEDENCE[1:])
def test_a_rejection_has_a_reason_and_no_effect(cause):
    rules, request = build_rejected_request(cause)
    state_before = rules.snapshot_state()

    outcome = rules.send_one(request)

    assert (get_status_and_reason(outcome), outcome.duplicate) == (
        get_expected_result(cause),
        False,
    )
    assert outcome.detail.endswith(".")
    assert rules.snapshot_state() == state_before


@pytest.mark.parametrize(
    ("first", "second"), [pair for pair in combinations(PRECEDENCE, 2) if can_apply_together(*pair)]
)
def test_the_first_matching_guard_determines_the_reason(first, second):
    rules, request = build_rejected_request(first, second)

    outcome = rules.send_one(request)

    assert get_status_and_reason(outcome) == get_expected_result(
        second if first == "duplicate" else first
    )
    assert outcome.duplicate == (first == "duplicate")


def test_a_stale_decision_names_the_operation_that_left_its_version():
    rules, events = (
        Rules(),
        build_decisions(["F-SUBMIT", "F-MERCHANT-ACCEPT", "F-PREPARE", "F-READY"]),
    )
    rules.apply(set_courier(), *events, build_decision("ALLOCATE"))

    outcomes = rules.send(
        *(build_decision("F-CANCEL-C", expected_version=version) for version in (1, 2, 3, 4))
    )

    assert [outcome.winner for outcome in outcomes[:3]] == [
        request["operation_id"] for request in events[1:]
    ]
    assert (outcomes[3].status, outcomes[3].winner) == ("applied", None)


def test_a_rejection_is_final_even_after_its_cause_is_removed():
    rules, accept = Rules(), build_decision("F-MERCHANT-ACCEPT")

    *_, retry = rules.send(accept, build_decision("F-SUBMIT"), accept)

    assert (get_status_and_reason(retry), retry.duplicate) == (("rejected", "unknown_order"), True)
    assert rules.order.state == "submitted"


def test_a_conflict_does_not_change_the_first_fact():
    rules, submit = Rules(), build_decision("F-SUBMIT")

    _, conflict, retry = rules.send(submit, submit | {"tip": 1}, submit)

    assert get_status_and_reason(conflict) == ("rejected", "operation_conflict")
    assert (retry.status, retry.duplicate, retry.tip) == ("applied", True, 100)
    assert len(rules.facts) == 1


def test_a_retry_after_its_expiry_is_still_a_duplicate():
    rules, submit = Rules(), build_decision("F-SUBMIT", expires_at=NOW.isoformat())

    first, retry = rules.send_one(submit), rules.send_one(submit, recorded_at=NOW + MICROSECOND)

    assert (first.status, retry.status, retry.duplicate) == ("applied", "applied", True)


def test_an_order_can_be_activated_exactly_at_activate_at():
    rules = Rules.create_with_order("scheduled", activate_at=NOW.isoformat())

    early_outcome = rules.send_one(build_decision("F-SCH-ACT"), recorded_at=NOW - MICROSECOND)

    assert (early_outcome.reason, rules.send_one(build_decision("F-SCH-ACT")).status) == (
        "too_early",
        "applied",
    )


@pytest.mark.parametrize("other_scope", [{"tenant": "other"}, {"lane": "other"}])
def test_ids_are_scoped_to_their_tenant_and_lane(other_scope):
    rules, submit = Rules(), build_decision("F-SUBMIT")
    rules.apply(set_courier(), set_merchant(0), submit)
    cancel, allocate = build_decision("F-CANCEL-C"), build_decision("ALLOCATE")
    merchant_steps = build_decisions(["F-MERCHANT-ACCEPT", "F-PREPARE", "F-READY"])

    outcomes = rules.send(
        *(request | other_scope for request in (cancel, submit, *merchant_steps, allocate))
    )

    assert [outcome.reason for outcome in outcomes] == [
        "unknown_order",
        *[None] * 4,
        "unknown_courier",
    ]
    assert not any(outcome.duplicate for outcome in outcomes)
    assert rules.order.state == "submitted"
