"""Tests the behaviour of the `delivery` lifecycle, and the actors of every shipped lifecycle."""

from datetime import timedelta

import pytest

from orderlane.schemas.lifecycle.parser import SHIPPED_LIFECYCLES, read_shipped_lifecycle
from orderlane.schemas.lifecycle_check import check_lifecycle
from orderlane.streams.testing import Engine
from tests.support import food
from tests.support.decisions import set_courier
from tests.support.lifecycles import DELIVERY, FOOD, LifecycleGraph

GRAPH = LifecycleGraph(DELIVERY)
ACCEPTED = "PLACE-ORDER ACCEPT-ORDER"
COMMITTED = f"{ACCEPTED} ALLOCATE ACCEPT-OFFER"
DELIVERED = f"{COMMITTED} PICK-UP HAND-OVER"
KITCHEN_PROGRESS = ["", "START-COOKING", "START-COOKING MARK-READY"]
COURIER_PROGRESS = ["ALLOCATE", "ACCEPT-OFFER", "ARRIVE-AT-MERCHANT", "PICK-UP"]


@pytest.fixture
def engine():
    engine = Engine(lifecycles=["delivery"], timers=True)
    engine.submit(set_courier(capacity=1))
    return engine


def apply_actions(engine, actions, **fields):
    for action in actions.split():
        receipt = engine.submit(GRAPH.build_decision(action, **fields))
        assert receipt.status == "applied", (action, receipt.detail)


def get_progress(engine):
    order = engine.get_order("o", lane="mitte")
    return order.state, order.delivery


@pytest.mark.parametrize(
    ("actions", "expected_state", "expected_payment_status"),
    [
        ("PLACE-ORDER REJECT-ORDER", "rejected_by_merchant", "released"),
        (f"{COMMITTED} CANCEL-BY-MERCHANT", "cancelled_by_merchant", "released"),
        (f"{COMMITTED} PICK-UP FAIL-DELIVERY", "delivery_failed", "released"),
        (f"{DELIVERED} RETRY-CAPTURE CAPTURE-PAYMENT SETTLE-ORDER", "settled", "settled"),
        (f"{DELIVERED} CAPTURE-PARTIAL", "partially_settled", "settled"),
        (f"{DELIVERED} RETRY-CAPTURE FAIL-PAYMENT", "payment_failed", "reversed_terminal"),
    ],
    ids=lambda text: text.split()[-1],
)
def test_each_ending_closes_the_hold_and_frees_the_courier(
    engine, actions, expected_state, expected_payment_status
):
    apply_actions(engine, actions)

    order = engine.get_order("o", lane="mitte")
    assert (order.state, order.payment_status) == (expected_state, expected_payment_status)
    assert order.open_hold == 0
    apply_actions(engine, COMMITTED, order_id="next")


def test_a_scheduled_order_activates_and_then_expires_without_acceptance(engine):
    apply_actions(
        engine, "SCHEDULE-ORDER", activate_at=(engine.now + timedelta(hours=1)).isoformat()
    )

    for minutes, expected_state in (59, "scheduled"), (2, "placed"), (3, "placed"), (2, "expired"):
        engine.advance(minutes=minutes)
        assert get_progress(engine) == (expected_state, None)


@pytest.mark.parametrize("kitchen_actions", KITCHEN_PROGRESS)
def test_an_offer_is_declined_lapses_or_is_accepted_in_any_kitchen_state(engine, kitchen_actions):
    apply_actions(engine, f"{ACCEPTED} {kitchen_actions}")
    state, _ = get_progress(engine)

    apply_actions(engine, "ALLOCATE DECLINE-OFFER ALLOCATE")
    engine.advance(seconds=59)
    assert get_progress(engine) == (state, "proposed")
    engine.advance(seconds=3)
    assert get_progress(engine) == (state, None)
    assert engine.submit(GRAPH.build_decision("ACCEPT-OFFER")).status == "rejected"
    apply_actions(engine, "ALLOCATE ACCEPT-OFFER DROP-DELIVERY ALLOCATE ACCEPT-OFFER")
    assert get_progress(engine) == (state, "committed")


@pytest.mark.parametrize("arrival", ["", "ARRIVE-AT-MERCHANT"])
@pytest.mark.parametrize("kitchen_actions", KITCHEN_PROGRESS)
def test_pickup_needs_no_report_of_arrival_or_readiness(engine, kitchen_actions, arrival):
    apply_actions(engine, f"{COMMITTED} {kitchen_actions} {arrival} PICK-UP")

    assert get_progress(engine) == ("picked_up", "picked_up")


@pytest.mark.parametrize("step_count", range(len(COURIER_PROGRESS) + 1))
def test_the_kitchen_sends_the_same_edges_at_every_delivery_stage(engine, step_count):
    apply_actions(engine, " ".join([ACCEPTED, *COURIER_PROGRESS[:step_count]]))
    _, stage = get_progress(engine)

    apply_actions(engine, "START-COOKING UPDATE-READY-TIME MARK-READY")

    assert get_progress(engine) == ("picked_up" if stage == "picked_up" else "ready", stage)


def test_no_timer_changes_an_order_that_a_courier_has_accepted(engine):
    apply_actions(engine, "PLACE-ORDER", deadline=(engine.now + timedelta(minutes=1)).isoformat())
    apply_actions(engine, "ACCEPT-ORDER ALLOCATE")

    for action in [
        "ACCEPT-OFFER",
        "START-COOKING",
        "ARRIVE-AT-MERCHANT",
        "MARK-READY",
        "PICK-UP",
        "HAND-OVER",
    ]:
        apply_actions(engine, action)
        outcome_count = len(engine.outcomes)
        engine.advance(days=2)
        assert len(engine.outcomes) == outcome_count, action
        assert len(engine.list_overdue_orders()) == 1


@pytest.mark.parametrize("actions", ["CANCEL-BY-CUSTOMER", "PICK-UP FAIL-DELIVERY"])
def test_closing_charges_pay_the_courier(engine, actions):
    *earlier_actions, last_action = actions.split()
    apply_actions(engine, " ".join([COMMITTED, *earlier_actions]))

    charge = {"code": "fee", "payer": "customer", "payee": "courier", "amount": 300}
    apply_actions(engine, last_action, charges=[charge])

    assert engine.get_balance("courier", "c", lane="mitte", currency="EUR") == 300


@pytest.mark.parametrize("name", SHIPPED_LIFECYCLES)
def test_a_customer_acts_only_before_acceptance_and_no_actor_captures(name):
    lifecycle = check_lifecycle(read_shipped_lifecycle(name))
    customer_states = {
        source
        for edge in lifecycle.edges.values()
        for source in edge.sources
        if "customer" in edge.get_actors(source)
    }

    assert customer_states == {"scheduled", "placed" if name == "delivery" else "submitted"}
    for edge in lifecycle.edges.values():
        assert not edge.actors or {"capture", "capture_fulfilled", "settle"}.isdisjoint(
            edge.effects
        )
        assert "courier" not in edge.actors or "release_hold" not in edge.effects
    assert all(item.description for item in (*lifecycle.states.values(), *lifecycle.edges.values()))


def test_food_has_the_reference_transitions_and_no_conditions():
    lifecycle = check_lifecycle(FOOD)

    assert {
        (edge, source): to for edge, source, to in lifecycle.get_transitions()
    } == food.TRANSITIONS
    assert (len(lifecycle.edges), len(food.TRANSITIONS)) == (27, 59)
    assert not any(edge.when or edge.delivery or edge.stay_in for edge in lifecycle.edges.values())
    assert not lifecycle.is_offer_edge("F-ASSIGN")
