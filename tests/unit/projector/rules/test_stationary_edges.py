"""Tests stationary edges and the timeouts of delivery stages, on the `delivery` lifecycle."""

from datetime import timedelta

import pytest

from orderlane.projector.rules.batch import Batch, PartitionWork
from orderlane.projector.rules.integrity import INTERNAL, make_parked_result
from orderlane.projector.rules.polled_state import get_polled_state
from orderlane.schemas.lifecycle.catalog import get_cached_catalog
from orderlane.schemas.lifecycle.parser import read_shipped_lifecycle
from orderlane.schemas.messages.control import RESUME, Directive
from orderlane.schemas.messages.digests import compute_operation_key
from orderlane.schemas.times import to_micros
from tests.support.decisions import TERMS, build_charge, build_decision, set_courier
from tests.support.lifecycles import apply_replacements, create_rules_with_lifecycles
from tests.support.rules import NOW, get_status_and_reason

DELIVERY = read_shipped_lifecycle("delivery")
LATER = NOW + timedelta(seconds=30)
OFFERED = ("ALLOCATE",)
COMMITTED = (*OFFERED, "ACCEPT-OFFER")
ARRIVED = (*COMMITTED, "ARRIVE-AT-MERCHANT")
PICKED_UP = (*COMMITTED, "PICK-UP")
FAILURE = make_parked_result(INTERNAL, "The rules raised an exception.")


def create_accepted_order(actions=(), text=DELIVERY, **terms):
    """Returns rules with couriers `c` and `d`, and order `o` after acceptance and `actions`."""
    rules = create_rules_with_lifecycles(text)
    rules.apply(
        set_courier(1),
        set_courier(1, "d"),
        build_decision("PLACE-ORDER", **TERMS | terms, lifecycle="delivery"),
        *map(build_decision, ("ACCEPT-ORDER", *actions)),
    )
    return rules


def add_edge(name, keys):
    return f'{DELIVERY}\n[edges.{name}]\nfrom = ["accepted"]\n{keys}\n'


def park_decision(rules, decision):
    rules.order.integrity_error = FAILURE
    assert rules.send_one(decision).status == "parked"
    rules.order.integrity_error = None


def get_queue(rules):
    return get_polled_state(rules.order, get_cached_catalog((DELIVERY,)))[2:]


@pytest.mark.parametrize(
    ("actions", "action", "expected_stage", "expected_slots"),
    [
        ((), "UPDATE-READY-TIME", None, 0),
        (OFFERED, "ACCEPT-OFFER", "committed", 1),
        (OFFERED, "DECLINE-OFFER", None, 0),
        (OFFERED, "LAPSE-OFFER", None, 0),
        (COMMITTED, "ARRIVE-AT-MERCHANT", "arrived", 1),
        (ARRIVED, "DROP-DELIVERY", None, 0),
        (PICKED_UP, "MARK-READY", "picked_up", 1),
    ],
)
def test_a_stationary_edge_is_an_event_that_keeps_the_state_and_its_timeout(
    actions, action, expected_stage, expected_slots
):
    rules = create_accepted_order(actions)
    state, version = rules.order.state, rules.order.version

    outcome = rules.send_one(build_decision(action), LATER)

    assert (outcome.status, outcome.from_state, outcome.state) == ("applied", state, state)
    assert (outcome.version, rules.facts[-1].event_version) == (version + 1, version + 1)
    assert (rules.order.entered_at, rules.order.updated_at) == (to_micros(NOW), to_micros(LATER))
    assert rules.order.delivery == expected_stage
    assert rules.lane.couriers["c"].in_use == expected_slots


@pytest.mark.parametrize(
    ("actions", "action", "cause"),
    [
        ((), "ACCEPT-OFFER", "delivery status is none, expected proposed"),
        ((), "DECLINE-OFFER", "delivery status is none, expected proposed"),
        (OFFERED, "ARRIVE-AT-MERCHANT", "delivery status is proposed, expected committed"),
        (OFFERED, "PICK-UP", "delivery status is proposed, expected arrived or committed"),
        (COMMITTED, "ACCEPT-OFFER", "delivery status is committed, expected proposed"),
        (COMMITTED, "LAPSE-OFFER", "delivery status is committed, expected proposed"),
        (COMMITTED, "ALLOCATE", "delivery committed"),
        (ARRIVED, "ALLOCATE", "delivery arrived"),
    ],
)
def test_an_action_that_lacks_its_resources_is_illegal_and_changes_nothing(actions, action, cause):
    rules = create_accepted_order(actions)
    state_before = rules.snapshot_state()

    outcome = rules.send_one(build_decision(action), LATER)

    assert get_status_and_reason(outcome) == ("rejected", "illegal_transition")
    assert cause in outcome.detail
    assert rules.snapshot_state() == state_before


def test_courier_steps_that_come_early_wait_for_the_offer():
    rules = create_accepted_order()
    actions = "PICK-UP", "ACCEPT-OFFER"
    early_outcomes = rules.send(*(build_decision(action, wait_seconds=60) for action in actions))

    outcomes = rules.send(build_decision("ALLOCATE"), recorded_at=LATER)

    assert {*map(get_status_and_reason, early_outcomes)} == {("waiting", "illegal_transition")}
    assert [(outcome.action, outcome.status) for outcome in outcomes] == [
        (action, "applied") for action in PICKED_UP
    ]


def test_a_courier_cannot_accept_an_offer_that_moved_to_another_courier():
    rules = create_accepted_order(OFFERED)
    rules.apply(build_decision("ALLOCATE", courier_id="d"))

    assert rules.send_one(build_decision("ACCEPT-OFFER", courier_id="c")).reason == "wrong_courier"


def test_each_offer_has_its_own_timeout_which_the_kitchen_does_not_restart():
    rules = create_accepted_order(OFFERED)

    rules.send_one(build_decision("START-COOKING"), LATER)
    assert get_queue(rules) == ("proposed", to_micros(NOW))

    rules.send_one(build_decision("ALLOCATE", courier_id="d"), LATER)
    assert get_queue(rules) == ("proposed", to_micros(LATER))

    rules.send_one(build_decision("ACCEPT-OFFER"), LATER)
    assert (rules.order.stage_entered_at, *get_queue(rules)) == (None, None, None)


def test_a_resume_restarts_the_timeout_of_an_offer():
    rules = create_accepted_order(OFFERED)
    directive = Directive(tenant="default", lane="mitte", operation_id="parked", action=RESUME)
    batch = Batch(PartitionWork(partition=rules.partition), {})
    batch.resumed_orders[compute_operation_key(directive)] = "o"

    batch.restart_timeout(directive, None, to_micros(LATER))

    assert get_queue(rules) == ("proposed", to_micros(LATER))
    assert batch.revised_orders == {rules.order}


def test_a_stationary_edge_overtakes_a_parked_operation_only_if_the_edge_applies():
    text = add_edge("RECALL", 'delivery = ["proposed"]\novertakes = true')
    results = []
    for actions in (), OFFERED:
        rules = create_accepted_order(actions, text)
        park_decision(rules, build_decision("START-COOKING"))

        outcomes = rules.send(build_decision("RECALL"))

        results.append([outcome.reason or outcome.status for outcome in outcomes])
    assert results == [["illegal_transition"], ["applied", "stale"]]


@pytest.mark.parametrize(("method", "reason"), [("card", None), ("cash", "illegal_transition")])
def test_a_stationary_edge_cannot_capture_cash_before_delivery(method, reason):
    text = add_edge("PREPAY", 'effects = ["capture"]')
    rules = create_accepted_order(COMMITTED, text, payment_method=method)

    outcomes = rules.send(build_decision("PREPAY"), build_decision("PREPAY"))

    assert [outcome.reason for outcome in outcomes] == [reason, "illegal_transition"]


def test_a_stationary_edge_named_amend_reports_its_own_charges():
    text = apply_replacements(add_edge("WAIVE", 'effects = ["release_hold"]'), ("WAIVE", "AMEND"))
    decision = build_decision("AMEND", charges=[build_charge("customer", "merchant", 5, "fee")])

    outcomes = create_accepted_order(text=text).apply(decision, decision)

    for outcome in outcomes:
        assert (outcome.lines, [charge.code for charge in outcome.charges]) == (None, ["fee"])
