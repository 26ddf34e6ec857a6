"""Tests pickup orders, which have no courier, together with delivery orders."""

import json

from orderlane import streams
from tests.support.decisions import (
    HAPPY_PATH,
    MERCHANT_ACTIONS,
    build_decision,
    build_decisions,
    set_courier,
    set_merchant,
)
from tests.support.lifecycles import PICKUP, LifecycleGraph, install_lifecycle_text
from tests.support.matrix.commands import get_tenant_order_states
from tests.support.rules import get_status_and_reason

SHOP = LifecycleGraph(PICKUP)
PICKUP_ACTIONS = [*MERCHANT_ACTIONS, "P-COLLECT"]


def test_pickup_and_food_share_merchant_capacity_but_not_edges(ns, tmp_path):
    install_lifecycle_text(ns, PICKUP, tmp_path)
    steps = [
        ("F-MERCHANT-ACCEPT", "pickup", None),
        ("F-MERCHANT-ACCEPT", "food", "merchant_full"),
        ("F-PREPARE", "pickup", None),
        ("F-READY", "pickup", None),
        ("F-MERCHANT-ACCEPT", "food", None),
        ("F-MERCHANT-ACCEPT", "next", "merchant_full"),
        ("F-PREPARE", "food", None),
        ("F-READY", "food", None),
        ("F-MERCHANT-ACCEPT", "next", None),
        ("ALLOCATE", "pickup", "illegal_transition"),
        ("P-COLLECT", "food", "illegal_transition"),
    ]
    submissions = [SHOP.build_decision("F-SUBMIT", name) for name in ("pickup", "next")]
    ns.send([set_merchant(1), set_courier(), *submissions, build_decision("F-SUBMIT", "food")])

    outcomes = ns.send_and_process(
        [build_decision(action, order_id) for action, order_id, _ in steps]
    )

    assert [(outcome.action, outcome.order_id, outcome.reason) for outcome in outcomes[5:]] == steps
    assert get_tenant_order_states(ns) == {
        "pickup": "at_counter",
        "food": "ready",
        "next": "accepted",
    }
    assert ns.execute_sql("SELECT in_use FROM merchants") == [(1,)]
    ns.assert_consistent()


def test_with_no_courier_the_merchant_is_paid_the_fee_and_the_tip(ns, tmp_path):
    install_lifecycle_text(ns, PICKUP, tmp_path)

    outcomes = ns.send_and_process(
        [
            set_courier(),
            *build_decisions(HAPPY_PATH, "delivered"),
            *SHOP.build_decisions([*PICKUP_ACTIONS, "F-PAY-PARTIAL"], "part"),
            *SHOP.build_decisions([*PICKUP_ACTIONS, "F-PAY-OK", "F-SETTLE"], "whole"),
        ]
    )

    assert set(map(get_status_and_reason, outcomes)) == {("applied", None)}
    amounts = "order_id, merchant_amount, courier_id, courier_amount, platform_amount"
    assert ns.execute_sql(f"SELECT {amounts} FROM settlements ORDER BY 1") == [
        ("delivered", 3100, "c", 399, -100),
        ("part", 1649, None, 0, -100),
        ("whole", 3499, None, 0, -100),
    ]
    assert ns.execute_sql("SELECT order_id FROM ledger_entries WHERE account = 'courier'") == [
        ("delivered",)
    ]
    ns.assert_consistent(ready=True)


def test_verify_checks_a_pickup_order_against_its_own_lifecycle(ns, tmp_path):
    facts = "fact_rows SET {} WHERE lane = %s AND action = '{}'".format
    food_settlement = [
        ["settlement", "clearing", "merchant", 3100],
        ["settlement", "clearing", "courier", 399],
        ["settlement", "platform", "clearing", 100],
    ]
    corruptions = {
        "ledger": facts(f"postings = '{json.dumps(food_settlement)}'", "F-SETTLE"),
        # Each of these values would be valid in the food lifecycle.
        "event_chain": facts("action = 'F-PAYABLE'", "P-COLLECT"),
        "delivery": "order_rows SET delivery = 'delivered' WHERE lane = %s",
    }
    install_lifecycle_text(ns, PICKUP, tmp_path)
    full_path = [*PICKUP_ACTIONS, "F-PAY-OK", "F-SETTLE"]
    ns.send_and_process(
        [
            step
            for lane in (*corruptions, "valid")
            for step in SHOP.build_decisions(full_path, lane=lane)
        ]
    )

    for lane, statement in corruptions.items():
        ns.execute_sql(f"UPDATE {statement}", lane)

    findings = streams.verify(settings=ns.settings).findings
    assert sorted((finding.lane, finding.rule) for finding in findings) == sorted(
        (lane, lane) for lane in corruptions
    )
