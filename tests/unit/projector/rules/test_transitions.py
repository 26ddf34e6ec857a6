"""Tests the exact effects of each food transition, and that every other pair is rejected."""

import pytest

from orderlane.schemas.lifecycle.parser import parse_lifecycle
from tests.support.decisions import build_charge, build_decision, set_courier
from tests.support.food import ACTIVE, EDGES, RELEASES, ROOTS, STATES, TRANSITIONS
from tests.support.rules import FOOD, Rules, get_fact_transfers, get_status_and_reason

TOTAL = 3399
HOLD_RELEASE_TRANSFERS = [("hold", "customer", TOTAL)]
MONEY = {
    **dict.fromkeys(ROOTS, ("authorized", [("customer", "hold", TOTAL)])),
    **dict.fromkeys(RELEASES, ("released", HOLD_RELEASE_TRANSFERS)),
    "F-PAYABLE": ("capture_pending", []),
    "F-PAY-RETRY": ("retryable", []),
    "F-PAY-FAIL": ("reversed_terminal", HOLD_RELEASE_TRANSFERS),
    "F-PAY-OK": ("captured", [("hold", "clearing", TOTAL)]),
    "F-SETTLE": (
        "settled",
        [
            ("clearing", "merchant", 3100),
            ("clearing", "courier", 399),
            ("platform", "clearing", 100),
        ],
    ),
    "F-PAY-PARTIAL": (
        "settled",
        [
            ("hold", "clearing", 1549),
            ("clearing", "merchant", 1250),
            ("clearing", "courier", 399),
            ("platform", "clearing", 100),
            ("hold", "customer", 1850),
        ],
    ),
}
# Slots held in each state: (reserved, occupied) and (proposed, committed, occupied).
MERCHANT = {"accepted": (1, 0), "preparing": (0, 1)}
COURIER = {
    **dict.fromkeys(("courier_assigned", "partner_arrived"), (0, 1, 0)),
    **dict.fromkeys(("picked_up", "in_delivery"), (0, 0, 1)),
}
ILLEGAL_TRANSITION = ("rejected", "illegal_transition")


def test_the_registry_is_27_edges_and_59_transitions_over_13_active_and_12_terminal_states():
    food = parse_lifecycle(FOOD[0])

    assert (len(EDGES), len(TRANSITIONS), len(ACTIVE), len(STATES)) == (27, 59, 13, 25)
    assert set(food.get_transitions()) == {(*pair, target) for pair, target in TRANSITIONS.items()}
    assert {name: not state.terminal for name, state in food.states.items()} == {
        state: state in ACTIVE for state in STATES
    }


@pytest.mark.parametrize(("edge", "source"), TRANSITIONS)
def test_a_transition_has_exactly_its_effects(edge, source):
    rules, target = Rules.create_with_order(source), TRANSITIONS[edge, source]
    if source in ("ready", "reassign_pending"):
        rules.apply(build_decision("ALLOCATE"))
    version = rules.order.version if source else 0

    outcome = rules.send_one(build_decision(edge))

    assert get_status_and_reason(outcome) == ("applied", None)
    assert (outcome.from_state, outcome.state, outcome.version) == (source, target, version + 1)
    fact, order = rules.facts[-1], rules.order
    assert (order.state, order.active) == (target, target in ACTIVE)
    assert order.version == fact.event_version == version + 1
    assert (order.payment_status, get_fact_transfers(fact)) == MONEY.get(edge, ("authorized", []))
    assert order.open_hold == (TOTAL if target in ACTIVE and target != "completed" else 0)
    merchant, courier = rules.lane.merchants["m"], rules.lane.couriers["c"]
    assert (merchant.reserved, merchant.occupied) == MERCHANT.get(target, (0, 0))
    assert (courier.reserved, courier.committed, courier.occupied) == COURIER.get(target, (0, 0, 0))
    assert (fact.merchant_delta or 0) == (target in MERCHANT) - (source in MERCHANT)
    assert (fact.courier_delta or 0) == (target in COURIER) - (source in COURIER)


@pytest.mark.parametrize("state", STATES)
def test_every_undeclared_transition_is_rejected_and_changes_nothing(state):
    rules = Rules.create_with_order(state)
    state_before = rules.snapshot_state()
    edges = [edge for edge in EDGES if (edge, state) not in TRANSITIONS]

    outcomes = rules.send(*map(build_decision, edges))

    assert {outcome.action: get_status_and_reason(outcome) for outcome in outcomes} == {
        edge: ("rejected", "order_exists") if edge in ROOTS else ILLEGAL_TRANSITION
        for edge in edges
    }
    assert rules.snapshot_state() == state_before


def test_only_a_root_edge_creates_an_order():
    actions = [*(edge for edge in EDGES if edge not in ROOTS), "ALLOCATE", "REFUND"]

    outcomes = Rules().send(set_courier(), *map(build_decision, actions))

    assert list(map(get_status_and_reason, outcomes[1:])) == [("rejected", "unknown_order")] * 27


_CAPTURED_STATES = {"completed", "settled", "partial_completed"}
_REQUESTED_STATES = {"payable", "payment_failed_retryable"}


@pytest.mark.parametrize("state", STATES)
def test_an_allocation_is_legal_in_its_states_and_creates_no_event(state):
    rules = Rules.create_with_order(state)
    version = rules.order.version

    outcome = rules.send_one(build_decision("ALLOCATE"))

    assert get_status_and_reason(outcome) == (
        ("applied", None) if state in ("ready", "reassign_pending") else ILLEGAL_TRANSITION
    )
    assert (outcome.state, outcome.version, rules.facts[-1].event_version) == (state, version, None)


@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize(
    ("action", "fields", "legal_states"),
    [
        ("AMEND", {"tip": 1}, {*ACTIVE} - _REQUESTED_STATES - _CAPTURED_STATES),
        (
            "ADJUST",
            {"charges": [build_charge("merchant", "platform", 1)]},
            {*STATES} - {*ACTIVE} | _CAPTURED_STATES,
        ),
        ("REFUND", {}, _CAPTURED_STATES),
    ],
    ids=["AMEND", "ADJUST", "REFUND"],
)
def test_a_money_action_is_legal_in_its_states_and_is_an_event_that_keeps_the_state(
    action, fields, legal_states, state
):
    rules = Rules.create_with_order(state)
    version, is_legal = rules.order.version, state in legal_states

    outcome = rules.send_one(build_decision(action, **fields))

    assert get_status_and_reason(outcome) == (("applied", None) if is_legal else ILLEGAL_TRANSITION)
    assert (outcome.from_state, outcome.state, outcome.version) == (
        state,
        state,
        version + is_legal,
    )
    assert rules.facts[-1].event_version == (version + 1 if is_legal else None)
