"""Sample data with long ids, large amounts and joined emoji, and the URL of each page."""

import uuid

from orderlane import streams
from tests.support.decisions import (
    HAPPY_PATH,
    MERCHANT_ACTIONS,
    TERMS,
    build_decision,
    build_decisions,
    set_courier,
    set_merchant,
)
from tests.support.history import JSON_HEADERS, LANES, create_ledger_decisions, park_decisions


def create_uuid(name):
    return str(uuid.uuid5(uuid.NAMESPACE_OID, name))


LANE = "berlin-prenzlauer-berg"
LONG_ID = "w" * 120
ORDER_ID, PARKED_ORDER_ID = create_uuid("large"), create_uuid("parked")
MERCHANT_ID, COURIER_ID, CUSTOMER_ID = map(create_uuid, ("shop", "rider", "customer"))
_COOKING_ACTIONS = "PLACE-ORDER", "ACCEPT-ORDER", "START-COOKING"
_ALL_TIME = {"from": "2020-01-01", "to": "2999-01-01"}
_SCOPE = {"tenant": "default", "lane": LANE}
PAGES = {
    "overview": ("/", {}),
    "services": ("/services", {}),
    "orders": ("/orders", {}),
    "overdue": ("/overdue", {}),
    "pending": ("/pending", {}),
    "dead-letters": ("/dead-letters", {}),
    "balances": ("/balances", _ALL_TIME),
    "search": ("/search", {"q": CUSTOMER_ID}),
    "search-merchant": ("/search", {"q": MERCHANT_ID}),
    "order": ("/order", {**_SCOPE, "id": ORDER_ID}),
    "order-parked": ("/order", {**_SCOPE, "id": PARKED_ORDER_ID}),
    "order-long-ids": ("/order", {"id": LONG_ID}),
    "merchant": ("/party", {"kind": "merchant", **_SCOPE, "id": MERCHANT_ID}),
    "courier": ("/party", {"kind": "courier", **_SCOPE, "id": COURIER_ID}),
    "customer": ("/party", {"kind": "customer", **_SCOPE, "id": CUSTOMER_ID}),
    "statement": ("/statement", {"kind": "merchant", **_SCOPE, "id": MERCHANT_ID, **_ALL_TIME}),
    "party-choice": ("/party", {"kind": "merchant", "id": MERCHANT_ID}),
    "not-found": ("/missing", {}),
}


def populate_layout_data(ns):
    ns.init()
    streams.init(lifecycle="delivery", settings=ns.settings)
    delivery_terms = TERMS | {"lifecycle": "delivery", "merchant_id": MERCHANT_ID}
    ns.send(
        [
            *create_ledger_decisions(LANE, create_uuid),
            set_merchant(20, MERCHANT_ID, LANE),
            *_create_large_order(),
            *_create_order(MERCHANT_ACTIONS[:1], PARKED_ORDER_ID, LANE),
            *_create_order(_COOKING_ACTIONS, create_uuid("cooking"), LANES[0], **delivery_terms),
            *_create_order(MERCHANT_ACTIONS, create_uuid("ready"), LANES[1]),
            *_create_order(MERCHANT_ACTIONS[:1], LONG_ID, LONG_ID, merchant_id=LONG_ID),
            build_decision("F-READY", create_uuid("early"), LANE, wait_seconds=3600),
        ]
    )
    ns.produce(1, [b"junk", b"x" * 5000, b'{"action": "F-READY"}'], headers=JSON_HEADERS)
    ns.process()
    park_decisions(ns, [build_decision("F-MERCHANT-ACCEPT", PARKED_ORDER_ID, LANE)])
    # Three hours exceed the `overdue_seconds` of every open `delivery` order here.
    for table in "order_rows", "open_order_rows":
        ns.execute_sql(f"""
            UPDATE {table} SET entered_at = entered_at - 3 * 3600e6
            WHERE order_key IN (SELECT order_key FROM order_rows WHERE lifecycle = 'delivery')
        """)


def _create_order(actions, order_id, lane, **terms):
    decisions = build_decisions(actions, order_id, lane)
    decisions[0] |= {"merchant_id": MERCHANT_ID, "customer_id": CUSTOMER_ID, **terms}
    return decisions


def _create_large_order():
    name = "Family menu \N{MAN}\N{ZERO WIDTH JOINER}\N{WOMAN}\N{ZERO WIDTH JOINER}\N{GIRL}"
    lines = [{"sku": create_uuid("sku"), "name": name, "quantity": 1, "unit_price": 10**14 - 1}]
    decisions = _create_order(
        HAPPY_PATH, ORDER_ID, LANE, lines=lines, payment_ref=f"pi_{create_uuid('payment')}"
    )
    decisions[len(MERCHANT_ACTIONS)] |= {"courier_id": COURIER_ID}
    return [
        set_courier(3, COURIER_ID, LANE),
        *decisions[:2],
        build_decision("F-CANCEL-C", ORDER_ID, LANE, expected_version=1),
        *decisions[2:],
        build_decision("REFUND", ORDER_ID, LANE, amount=123_456_789),
        build_decision("REFUND", ORDER_ID, LANE, amount=10**15),
    ]
