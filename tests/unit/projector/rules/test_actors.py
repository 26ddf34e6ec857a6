"""Tests the ownership and permission checks for a decision that has an `actor`."""

from datetime import timedelta

import pytest

from orderlane.projector.rules.integrity import EVIDENCE, make_parked_result
from orderlane.schemas.codecs.json_decision import parse_decision
from orderlane.schemas.lifecycle.parser import read_shipped_lifecycle
from orderlane.schemas.messages.digests import compute_content_digest, compute_digest
from tests.support.decisions import build_charge, build_decision, set_courier
from tests.support.delivery_orders import OFFERED, build_delivery_decisions
from tests.support.food import ACTORS, CUSTOMER_STATES, EDGES, ROOTS, STATES, TRANSITIONS
from tests.support.lifecycles import FOOD, apply_replacements, create_rules_with_lifecycles
from tests.support.rules import NOW, Rules, get_status_and_reason

MERCHANT = {"actor": "merchant", "merchant_id": "m"}
COURIER = {"actor": "courier", "courier_id": "c"}
CUSTOMER = {"actor": "customer", "customer_id": "u"}
OWNERS = {"merchant": MERCHANT, "courier": COURIER, "customer": CUSTOMER}
READY_AT = {"ready_at": "2027-01-04T12:10:00Z"}
WAIT = {"wait_seconds": 60}
CORRUPTION = make_parked_result(EVIDENCE, "The row is corrupt.")


def list_results(outcomes):
    return [(outcome.action, outcome.status, outcome.reason) for outcome in outcomes]


def park_order(rules):
    """Parks one operation of order `o`, whose rows are valid again afterwards."""
    rules.order.integrity_error = CORRUPTION
    assert rules.send_one(build_decision("F-ARRIVE")).status == "parked"
    rules.order.integrity_error = None


def create_delivery_rules(*replacements):
    text = apply_replacements(read_shipped_lifecycle("delivery"), *replacements)
    rules = create_rules_with_lifecycles(FOOD, text)
    rules.apply(set_courier(), set_courier(1, "d"), *build_delivery_decisions(OFFERED))
    return rules


@pytest.mark.parametrize("state", STATES)
def test_a_party_takes_only_its_own_edges_from_each_state(state):
    rules = Rules.create_with_order(state)
    for actor, owner in OWNERS.items():
        for action in (edge for edge in EDGES if edge not in ROOTS):
            if actor == "courier" and rules.order.courier_id is None:
                expected_reason = "wrong_courier"
            elif ACTORS.get(action) != actor:
                expected_reason = "not_allowed"
            elif (action, state) not in TRANSITIONS:
                expected_reason = "illegal_transition"
            elif actor == "customer" and state not in CUSTOMER_STATES:
                expected_reason = "not_allowed"
            else:
                expected_reason = None
            snapshot = rules.snapshot_state()

            outcome = rules.send_one(build_decision(action, **owner))

            assert outcome.reason == expected_reason, (actor, action)
            if expected_reason:
                assert rules.snapshot_state() == snapshot
            else:
                assert (outcome.status, outcome.state) == ("applied", TRANSITIONS[action, state])
                rules = Rules.create_with_order(state)


@pytest.mark.parametrize("actor", OWNERS)
@pytest.mark.parametrize(
    ("condition", "fields"),
    [
        ("valid", {}),
        ("valid", {"expected_version": 1}),
        ("valid", {"expected_version": 99}),
        ("valid", {"action": "F-PAYABLE"}),
        ("valid", {"attributes": {"door": "1"}}),
        ("blocked", {}),
        ("blocked", {"action": "F-CANCEL-S"}),
        ("corrupt", {}),
    ],
)
def test_a_non_owner_gets_one_rejection_whatever_the_orders_condition(actor, condition, fields):
    rules = Rules.create_with_order("courier_assigned")
    if condition == "blocked":
        park_order(rules)
    elif condition == "corrupt":
        rules.order.integrity_error = CORRUPTION
    # The guards on the other parties' ids must not confirm or refute those ids.
    party = {"merchant_id": "x", "courier_id": "x", "customer_id": "x", "actor": actor}

    outcome = rules.send_one(build_decision("F-CANCEL-C", **party, **WAIT) | fields)

    assert get_status_and_reason(outcome) == ("rejected", f"wrong_{actor}")
    subject = "the decision's customer" if actor == "customer" else f"{actor} 'x'"
    assert outcome.detail == f"Order 'o' does not belong to {subject}."


def test_an_order_with_no_customer_belongs_to_no_customer():
    rules = Rules.create_with_order("submitted", customer_id=None)

    assert rules.send_one(build_decision("F-CANCEL-C", **CUSTOMER)).reason == "wrong_customer"


@pytest.mark.parametrize(
    ("action", "fields", "expected"),
    [
        ("F-MERCHANT-ACCEPT", {"order_id": "absent", **MERCHANT}, ("rejected", "unknown_order")),
        ("F-MERCHANT-ACCEPT", {"order_id": "absent"}, ("waiting", "unknown_order")),
        ("F-READY", MERCHANT, ("waiting", "illegal_transition")),
        ("F-PREPARE", {"expected_version": 9, **MERCHANT}, ("waiting", "version_ahead")),
        ("F-PREPARE", {"expected_version": 1, **MERCHANT}, ("stale", None)),
        ("F-PREPARE", MERCHANT | READY_AT, ("applied", None)),
        ("F-PREPARE", MERCHANT | {"customer_id": "x"}, ("rejected", "wrong_customer")),
        ("F-PAY-OK", {"expected_version": 9, **MERCHANT}, ("rejected", "not_allowed")),
        ("F-READY", {"attributes": {"a": "1"}, **MERCHANT}, ("rejected", "not_allowed")),
        ("F-CANCEL-C", CUSTOMER, ("rejected", "not_allowed")),
        ("F-CANCEL-C", {"expected_version": 1, **CUSTOMER}, ("stale", None)),
        ("F-CANCEL-C", {"customer_id": "u"}, ("applied", None)),
    ],
)
def test_an_owner_waits_only_for_what_it_could_be_allowed(action, fields, expected):
    rules = Rules.create_with_order("accepted")

    outcome = rules.send_one(build_decision(action, **WAIT) | fields)

    assert get_status_and_reason(outcome) == expected


@pytest.mark.parametrize(
    ("action", "fields", "expected_detail"),
    [
        ("CANCEL-BY-PLATFORM", MERCHANT, "A merchant may not send action CANCEL-BY-PLATFORM."),
        (
            "CANCEL-BY-CUSTOMER",
            CUSTOMER,
            "A customer may not send action CANCEL-BY-CUSTOMER in state accepted.",
        ),
        (
            "CANCEL-BY-MERCHANT",
            MERCHANT | {"charges": [build_charge("customer", "merchant", amount=1)]},
            "A merchant may not set charges.",
        ),
        ("CAPTURE-PARTIAL", MERCHANT | {"fulfilled": []}, "A merchant may not set fulfilled."),
        ("ACCEPT-OFFER", COURIER | READY_AT, "A courier may not set ready_at."),
        (
            "ACCEPT-OFFER",
            COURIER | {"attributes": {"vehicle": "bike", "door": "9"}},
            "A courier may not set attribute 'door' with action ACCEPT-OFFER.",
        ),
        ("ACCEPT-OFFER", COURIER | {"attributes": {"vehicle": "bike"}}, None),
    ],
)
def test_a_party_sets_only_the_fields_that_its_edge_allows(action, fields, expected_detail):
    rules = create_delivery_rules(
        ("[edges.ACCEPT-OFFER]\n", '[edges.ACCEPT-OFFER]\nactor_attributes = ["vehicle"]\n'),
        ("[edges.CAPTURE-PARTIAL]\n", '[edges.CAPTURE-PARTIAL]\nactors = ["merchant"]\n'),
    )

    outcome = rules.send_one(build_decision(action, **fields))

    if expected_detail:
        assert (outcome.reason, outcome.detail) == ("not_allowed", expected_detail)
    else:
        assert (outcome.status, rules.order.attributes["vehicle"]) == ("applied", "bike")


def test_an_edge_of_another_lifecycle_is_an_illegal_transition():
    rules = create_delivery_rules()

    assert rules.send_one(build_decision("F-READY", **MERCHANT)).reason == "illegal_transition"


def test_a_waiting_courier_is_rejected_as_soon_as_it_is_replaced():
    rules = create_delivery_rules()
    assert rules.send_one(build_decision("PICK-UP", **COURIER, **WAIT)).status == "waiting"

    outcomes = rules.send(build_decision("ALLOCATE", courier_id="d"))

    assert list_results(outcomes) == [
        ("ALLOCATE", "applied", None),
        ("PICK-UP", "rejected", "wrong_courier"),
    ]
    assert outcomes[1].detail == "Order 'o' does not belong to courier 'c'."


@pytest.mark.parametrize("integrity_error", [None, CORRUPTION])
def test_ownership_is_checked_when_a_wait_ends(integrity_error):
    rules = Rules.create_with_order("courier_assigned")
    rules.send_one(build_decision("F-PAYABLE", **COURIER, **WAIT))
    rules.order.courier_id, rules.order.integrity_error = "d", integrity_error

    outcomes = rules.run([], clock=NOW + timedelta(minutes=2))

    assert list_results(outcomes) == [("F-PAYABLE", "rejected", "wrong_courier")]


def test_a_superseded_operation_is_stale_only_for_a_party_that_still_owns_the_order():
    rules = Rules.create_with_order("courier_assigned")
    park_order(rules)
    decisions = build_decision("F-PICKUP", **COURIER), build_decision("F-CANCEL-C", **CUSTOMER)
    assert [outcome.reason for outcome in rules.send(*decisions)] == ["blocked"] * 2

    outcomes = rules.send(build_decision("F-CANCEL-S"))

    assert list_results(outcomes) == [
        ("F-CANCEL-S", "applied", None),
        ("F-ARRIVE", "stale", None),
        ("F-PICKUP", "rejected", "wrong_courier"),
        ("F-CANCEL-C", "stale", None),
    ]


@pytest.mark.parametrize(
    ("action", "fields", "expected_detail"),
    [
        ("F-READY", {"actor": "service"}, "actor must be merchant, courier or customer"),
        ("F-READY", {"actor": "merchant"}, "merchant_id is missing; actor merchant requires"),
        ("F-READY", {"actor": "courier", "merchant_id": "m"}, "courier_id is missing; actor"),
        ("F-READY", {"actor": "customer", "courier_id": "c"}, "customer_id is missing; actor"),
        ("F-READY", {"actor": "customer", "customer_id": ""}, "customer_id is empty"),
        *(
            (action, fields, f"actor is invalid for action {action}")
            for action, fields in {
                "F-SUBMIT": CUSTOMER,
                "ALLOCATE": COURIER,
                "REFUND": MERCHANT,
                "AMEND": MERCHANT | {"tip": 1},
                "SET-MERCHANT": MERCHANT | {"order_id": None, "capacity": 1},
            }.items()
        ),
    ],
)
def test_actor_is_valid_only_on_an_edge_and_with_its_id(action, fields, expected_detail):
    outcome = Rules.create_with_order("preparing").send_one(build_decision(action) | fields)

    assert outcome.reason == "invalid"
    assert outcome.detail.startswith(expected_detail)


def test_actor_is_part_of_the_content_only_if_set():
    def compute_with_actor(actor):
        decision = build_decision("F-READY", merchant_id="m", actor=actor)
        return compute_content_digest(parse_decision(decision))

    expected_digest = compute_digest(b'["F-READY","o",null,null,{"merchant_id":"m"}]')

    assert compute_with_actor(None) == compute_with_actor("") == expected_digest
    assert compute_with_actor("MERCHANT") == compute_with_actor("merchant") != expected_digest
