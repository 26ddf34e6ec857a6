"""Sample data for every page of the console."""

from tests.support.decisions import (
    HAPPY_PATH,
    MERCHANT_ACTIONS,
    build_decision,
    build_decisions,
    set_courier,
)
from tests.support.history import JSON_HEADERS, LANES, park_decisions

LANE = LANES[0]
HTML_ID = "<img src=x onerror=alert(1)>\"'&amp;</title>\u202egpj.exe"
ESCAPED_HTML_ID = HTML_ID.replace("\u202e", "\\u202e")
LONG_ID = "w" * 120


def populate_namespace(ns):
    ns.init()
    ns.send(
        [
            *_create_full_order(),
            *_create_order_named(HTML_ID),
            *_create_order_named(LONG_ID),
            *_create_other_orders(),
        ]
    )
    ns.produce(1, [HTML_ID.encode(), b"x" * 500], headers=JSON_HEADERS)
    ns.process()
    park_decisions(
        ns, [build_decision("F-MERCHANT-ACCEPT", "parked-order", LANE, operation_id=f"{HTML_ID}!")]
    )


def _create_full_order():
    decisions = [
        build_decision(action, "full", LANE, operation_id=f"full-{action}") for action in HAPPY_PATH
    ]
    return [
        set_courier(lane=LANE),
        *decisions[:2],
        build_decision("F-CANCEL-C", "full", LANE, expected_version=1, operation_id="too-late"),
        *decisions[2:],
        build_decision("REFUND", "full", LANE, amount=10**6, operation_id="too-much"),
    ]


def _create_order_named(name):
    """Returns the decisions of an order that uses `name` in every identifier field."""
    lines = [{"sku": name, "quantity": 1, "unit_price": 1000, "name": name, "options": name}]
    parties = {"merchant_id": name, "customer_id": name, "payment_ref": name}
    decisions = build_decisions(HAPPY_PATH, name, name, tenant=name, metadata={name[:60]: name})
    decisions[0] |= {
        **parties,
        "lines": lines,
        "attributes": {name[:60]: name},
        "operation_id": name,
    }
    decisions[len(MERCHANT_ACTIONS)] |= {"courier_id": name}
    waiting_decision = build_decision("F-READY", f"{name}?", name, tenant=name, wait_seconds=3600)
    return [set_courier(1, name, name, tenant=name), *decisions, waiting_decision]


def _create_other_orders():
    return [
        build_decision("F-SUBMIT", "parked-order", LANE),
        *build_decisions(MERCHANT_ACTIONS[:3], "cooking", LANE),
        *build_decisions(["F-SUBMIT", "F-CANCEL-C"], "cancelled", LANE),
        build_decision(
            "F-READY", "early", "new-lane", wait_seconds=3600, operation_id="first-in-lane"
        ),
        build_decision("F-READY", "unknown", "other-lane", operation_id="rejected-in-lane"),
    ]
