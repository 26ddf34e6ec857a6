"""What each party sees of an outcome."""

from datetime import UTC, datetime
from typing import get_args

import pytest
from msgspec.structs import replace

from orderlane.schemas.messages.decision import Charge, Line
from orderlane.schemas.outcome import Outcome, Posting, Reason
from orderlane.streams.api.callers import PARTY_ROLES, Caller
from orderlane.streams.api.visibility import (
    HIDDEN_OUTCOME_FIELDS,
    NOT_OWNED_REASONS,
    can_see_event,
    select_outcome_fields,
)

CALLERS = {role: Caller("t", role, "l", "own", 0) for role in PARTY_ROLES}
OUTCOME = Outcome(
    tenant="t",
    lane="l",
    order_id="o",
    action="ADJUST",
    status="applied",
    partition=0,
    offset=0,
    sequence=1,
    version=3,
    state="settled",
    **{caller.party_field: "own" for caller in CALLERS.values()},
    detail="ADJUST took effect; the order is settled.",
    at=datetime(2027, 1, 4, tzinfo=UTC),
    total=1234,
    lines=[Line("ramen", 1, 1000)],
    charges=[Charge("bonus", "platform", "courier", 50, 500)],
    postings=[Posting(role, "own", 50) for role in PARTY_ROLES],
)


def test_every_outcome_field_is_selected_or_hidden():
    """For a new field of `Outcome`, decide in visibility.py which parties may see it."""
    selected_fields = set()
    for caller in CALLERS.values():
        own_outcome = replace(OUTCOME, operation_id=caller.to_stored_id("1"))
        selected_fields |= select_outcome_fields(caller, own_outcome).keys()
    assert sorted([*selected_fields, *HIDDEN_OUTCOME_FIELDS]) == sorted(Outcome.__struct_fields__)


def test_courier_cannot_derive_the_price_unless_it_collects_cash():
    fields = select_outcome_fields(CALLERS["courier"], OUTCOME)
    assert (fields["lines"][0]["unit_price"], fields["charges"][0].rate_bps) == (None, None)
    assert fields.keys().isdisjoint({"goods", "total", "captured"})
    cash_outcome = replace(OUTCOME, payment_method="cash")
    assert select_outcome_fields(CALLERS["courier"], cash_outcome)["total"] == 1234


def test_merchant_sees_the_total_only_of_cash_that_it_has_collected():
    outcome = replace(OUTCOME, payment_method="cash", courier_id=None, captured=1234)
    assert select_outcome_fields(CALLERS["merchant"], outcome)["total"] == 1234
    for fields in {"payment_method": "card"}, {"courier_id": "c"}, {"captured": 0}:
        assert "total" not in select_outcome_fields(CALLERS["merchant"], replace(outcome, **fields))


def test_adjustment_for_an_earlier_courier_is_seen_only_by_that_courier():
    outcome = replace(OUTCOME, postings=[Posting("courier", "earlier", 50)])
    current_fields = select_outcome_fields(CALLERS["courier"], outcome)
    assert (current_fields["charges"], current_fields.get("postings")) == ([], None)
    earlier_courier = replace(CALLERS["courier"], party_id="earlier")
    assert can_see_event(earlier_courier, outcome)
    earlier_fields = select_outcome_fields(earlier_courier, outcome)
    assert earlier_fields["postings"] == outcome.postings
    assert "settled" not in str(earlier_fields)
    assert "own" not in str(earlier_fields)


@pytest.mark.parametrize("role", PARTY_ROLES)
def test_event_is_hidden_outside_the_callers_scope(role):
    caller = CALLERS[role]
    assert can_see_event(caller, OUTCOME)
    for name in "tenant", "lane", "party_id":
        assert not can_see_event(replace(caller, **{name: "other"}), OUTCOME)


@pytest.mark.parametrize("role", PARTY_ROLES)
def test_detail_that_can_describe_another_party_is_replaced(role):
    def is_detail_shown(status, reason):
        outcome = replace(OUTCOME, status=status, reason=reason)
        return select_outcome_fields(CALLERS[role], outcome)["detail"] == OUTCOME.detail

    reasons = {reason for reason in get_args(Reason) if is_detail_shown("rejected", reason)}
    assert {"illegal_transition", "guard_failed", "not_allowed"} <= reasons
    assert reasons.isdisjoint({*NOT_OWNED_REASONS, "exceeds_order", "exceeds_balance"})
    assert reasons & {"merchant_full", "courier_full"} == {f"{role}_full"} - {"customer_full"}
    assert not is_detail_shown("parked", None)
