"""Builds a log with every kind of outcome, in two phases.

A test can dump the database between the phases.
"""

import json

from orderlane import streams
from tests.support.decisions import (
    COURIER_ACTIONS,
    HAPPY_PATH,
    MERCHANT_ACTIONS,
    build_decision,
    build_decisions,
    find_lane_for_partition,
    set_courier,
    set_merchant,
)

LANES = [find_lane_for_partition(0), find_lane_for_partition(1)]
JSON_HEADERS = {"content-type": "application/json"}
HOUR = 3600
COMMISSION = {"code": "commission", "payer": "merchant", "payee": "platform", "rate_bps": 1250}


def encode_as_json(*decisions):
    return [json.dumps(decision).encode() for decision in decisions]


def park_decisions(ns, decisions):
    """Parks `decisions` by corrupting their order rows during processing, then repairs the rows."""
    corrupt_statement = "UPDATE order_rows SET open_hold = open_hold + %s WHERE order_id = ANY(%s)"
    orders = [decision["order_id"] for decision in decisions]
    ns.execute_sql(corrupt_statement, 1, orders)
    ns.send(decisions)
    ns.process()
    ns.execute_sql(corrupt_statement, -1, orders)


def create_ledger_decisions(lane, format_id=str, **scope):
    """Returns decisions that use every ledger action, and leave no order active.

    `format_id` maps each name, such as the operation name "<order>.<action>", to an id.
    """
    shop, rider, standby = map(format_id, ("shop", "rider", "standby"))

    def create(order, action, name=None, **fields):
        operation_id = format_id(name or (f"{order}.{action}" if order else action))
        if action == "F-SUBMIT":
            fields["merchant_id"] = shop
        elif action == "ALLOCATE":
            fields.setdefault("courier_id", rider)
        order_id = order and format_id(order)
        return build_decision(action, order_id, lane, operation_id=operation_id, **scope, **fields)

    line = {"sku": "ramen", "quantity": 2, "unit_price": 1251}
    credit = {"code": "credit", "payer": "wallet", "payee": "customer", "amount": 200}
    returned_credit = {"code": "credit", "payer": "platform", "payee": "wallet", "amount": 20}
    promotion = {"code": "promo", "payer": "merchant", "payee": "customer", "amount": 90}
    late_tip = {"code": "late_tip", "payer": "customer", "payee": "courier", "amount": 70}
    fee = {"code": "fee", "payer": "customer", "payee": "merchant", "rate_bps": 1250}
    return [
        create(None, "SET-COURIER", "set-rider", courier_id=rider, capacity=9),
        create(None, "SET-COURIER", "set-standby", courier_id=standby, capacity=9),
        create("amended", "F-SUBMIT", tax=175, charges=[COMMISSION, promotion]),
        create(
            "amended",
            "AMEND",
            lines=[line],
            tip=0,
            charges=[credit, {**promotion, "amount": 0}],
            attributes={"table": "4"},
        ),
        *(create("amended", action) for action in MERCHANT_ACTIONS[1:]),
        create("amended", "ALLOCATE", "amended.standby", courier_id=standby),
        *(create("amended", action) for action in HAPPY_PATH[4:]),
        create("amended", "ADJUST", charges=[late_tip], courier_id=standby),
        create("amended", "REFUND", charges=[returned_credit]),
        create("amended", "F-READY", "amended.rejected"),
        create("closed", "F-SUBMIT"),
        create("closed", "F-CANCEL-C", charges=[fee]),
        create("cash", "F-SUBMIT", payment_method="cash", lines=[line, line], charges=[COMMISSION]),
        *(create("cash", action) for action in HAPPY_PATH[1:-2]),
        create("cash", "F-PAY-PARTIAL", fulfilled=[{"line_id": "ramen#2", "quantity": 1}], tax=9),
        create(None, "PAYOUT", merchant_id=shop, currency="EUR", amount=500),
        create(None, "PAYOUT-FAILED", payout_id=format_id("PAYOUT")),
        create(None, "PAY-IN", courier_id=rider, currency="EUR", amount=300),
    ]


def run_first_phase(ns):
    """Runs the first phase, which leaves operations waiting and parked."""
    ns.send([decision for lane in LANES for decision in _create_first_phase_decisions(lane)])
    ns.produce(
        1, [b"invalid", None, *encode_as_json(set_courier(lane=LANES[0]))], headers=JSON_HEADERS
    )
    ns.process()
    park_decisions(
        ns,
        [
            build_decision(action, order, lane, operation_id=f"{order}-{action}")
            for lane in LANES
            for order in ("resumed", "overtaken", "stuck")
            for action in MERCHANT_ACTIONS[1:3]
        ],
    )


def run_second_phase(ns):
    """Resolves pending operations in every possible way, except those of `stuck` and `awaited`."""
    ns.send([decision for lane in LANES for decision in _create_second_phase_decisions(lane)])
    ns.produce(0, [b""])
    with ns.run_worker_thread():
        for lane in LANES:
            streams.resume("resumed-F-MERCHANT-ACCEPT", lane=lane, settings=ns.settings)
        # These waits expire on a timer, with no later record to trigger the expiry.
        ns.send(
            [build_decision("F-READY", "never", lane, wait_seconds=1) for lane in LANES], wait=True
        )
        ns.wait_until_idle()


def _create_first_phase_decisions(lane):
    settled_decisions = build_decisions(HAPPY_PATH, "settled", lane, metadata={"trace": "t"})
    return [
        set_courier(lane=lane),
        set_merchant(0, "closed", lane),
        *settled_decisions,
        settled_decisions[3],
        {**settled_decisions[0], "tip": 1},
        build_decision("F-CANCEL-C", "settled", lane, expected_version=1),
        build_decision("F-SUBMIT", "rejected", lane, merchant_id="closed"),
        build_decision("F-MERCHANT-ACCEPT", "rejected", lane),
        build_decision("F-SUBMIT", "expired", lane, expires_at="2020-01-01T00:00:00Z"),
        build_decision("ALLOCATE", "unknown", lane),
        *build_decisions([*MERCHANT_ACTIONS, *COURIER_ACTIONS[:2]], "partial", lane),
        *build_decisions(MERCHANT_ACTIONS[:2], "settled", lane, tenant="other"),
        *(build_decision("F-SUBMIT", order, lane) for order in ("resumed", "overtaken", "stuck")),
        *build_decisions(MERCHANT_ACTIONS[:0:-1], "early", lane, wait_seconds=HOUR),
        build_decision("F-READY", "awaited", lane, wait_seconds=HOUR, operation_id="awaited"),
        build_decision("F-PICKUP", "overtaken", lane, wait_seconds=HOUR),
    ]


def _create_second_phase_decisions(lane):
    return [
        build_decision("F-SUBMIT", "early", lane),
        *build_decisions([*COURIER_ACTIONS[2:], "F-PAY-PARTIAL"], "partial", lane),
        build_decision("REFUND", "settled", lane),
        build_decision("REFUND", "settled", lane, amount=10**6),
        build_decision("F-CANCEL-S", "overtaken", lane),
        build_decision("F-READY", "awaited", lane, wait_seconds=HOUR, operation_id="awaited"),
        build_decision("F-PREPARE", "stuck", lane, operation_id="stuck-F-PREPARE"),
        build_decision("F-READY", "stuck", lane, operation_id="stuck-F-PREPARE"),
        set_courier(7, lane=lane),
        *create_ledger_decisions(lane),
    ]
