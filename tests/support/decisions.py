"""Order scripts, and builders for decisions in their JSON representation."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from confluent_kafka import murmur2

MERCHANT_ACTIONS = ["F-SUBMIT", "F-MERCHANT-ACCEPT", "F-PREPARE", "F-READY"]
COURIER_ACTIONS = ["ALLOCATE", "F-ASSIGN", "F-ARRIVE", "F-PICKUP", "F-DELIVERING", "F-PAYABLE"]
HAPPY_PATH = [*MERCHANT_ACTIONS, *COURIER_ACTIONS, "F-PAY-OK", "F-SETTLE"]


class OrderScript(NamedTuple):
    """The actions of one order, in sending order."""

    actions: Iterable[str]
    lifecycle: str | None = None
    first_waiting_index: int | None = None
    """The steps from this index on have `wait_seconds`, because they depend on a policy."""


_DELIVERY_ACTIONS = [*MERCHANT_ACTIONS, *COURIER_ACTIONS]
ORDER_SCRIPTS = (
    OrderScript(HAPPY_PATH),
    OrderScript([*HAPPY_PATH, "REFUND", "ADJUST", "REFUND"]),
    OrderScript(["F-SUBMIT", "AMEND", *HAPPY_PATH[1:8], "AMEND", *HAPPY_PATH[8:], "ADJUST"]),
    OrderScript([*_DELIVERY_ACTIONS, "F-PAY-PARTIAL"]),
    OrderScript([*_DELIVERY_ACTIONS, "F-PAY-RETRY", "F-PAY-FAIL"]),
    OrderScript([*_DELIVERY_ACTIONS[:6], "F-REASSIGN-P", *COURIER_ACTIONS, "F-PAY-OK", "F-SETTLE"]),
    OrderScript([*_DELIVERY_ACTIONS, "F-PAY-OK"]),
    OrderScript([*MERCHANT_ACTIONS, "ALLOCATE"]),
    OrderScript([*MERCHANT_ACTIONS, "ALLOCATE", "F-CANCEL-M", "ADJUST"]),
    OrderScript(["F-SUBMIT", "F-CANCEL-C", "F-MERCHANT-ACCEPT"]),
    OrderScript(["F-SUBMIT"]),
)
# The dispatch policy assigns this order's courier, and the settlement policy settles it.
DISPATCHED_SCRIPT = OrderScript(
    [*MERCHANT_ACTIONS, *COURIER_ACTIONS[2:], "F-PAY-OK"], first_waiting_index=len(MERCHANT_ACTIONS)
)

# The subtotal is 3,100 and the total is 3,399.
TERMS = {
    "merchant_id": "m",
    "customer_id": "u",
    "currency": "EUR",
    "lines": [
        {"sku": "ramen", "quantity": 2, "unit_price": 1250},
        {"sku": "gyoza", "quantity": 1, "unit_price": 600},
    ],
    "delivery_fee": 299,
    "tip": 100,
    "service_fee": 50,
    "discount": 150,
}
_REQUIRED_FIELDS = {
    "F-SUBMIT": TERMS,
    "F-SCH-CREATE": {**TERMS, "activate_at": "2020-01-01T00:00:00Z"},
    "ALLOCATE": {"courier_id": "c"},
    "F-PAY-PARTIAL": {"fulfilled": [{"sku": "ramen", "quantity": 1}]},
    "REFUND": {"amount": 100},
}
_operation_counter = itertools.count(1)


def build_decision(action, order_id="o", lane="mitte", **fields):
    """Returns a decision with a unique operation id and the fields that `action` requires."""
    names = {"operation_id": f"op-{next(_operation_counter)}", "lane": lane, "action": action}
    return {**names, "order_id": order_id, **_REQUIRED_FIELDS.get(action, {}), **fields}


def build_charge(payer, payee, amount=None, code=None, rate_bps=None):
    """Returns a charge of `amount` or `rate_bps`. `code` defaults to `PAYER_to_PAYEE`."""
    price = {"amount": amount} if rate_bps is None else {"rate_bps": rate_bps}
    return {"code": code or f"{payer}_to_{payee}", "payer": payer, "payee": payee, **price}


def set_courier(capacity=1000, courier_id="c", lane="mitte", **fields):
    return build_decision(
        "SET-COURIER", None, lane, courier_id=courier_id, capacity=capacity, **fields
    )


def set_merchant(capacity, merchant_id="m", lane="mitte", **fields):
    return build_decision(
        "SET-MERCHANT", None, lane, merchant_id=merchant_id, capacity=capacity, **fields
    )


def generate_decisions(actions, order_id, lane, build_step_fields):
    """Yields one order's decisions, each with the fields of `build_step_fields(index, action)`."""
    for index, action in enumerate(actions):
        yield build_decision(action, order_id, lane, **build_step_fields(index, action))


def build_decisions(actions, order_id="o", lane="mitte", **fields):
    """Returns one order's decisions, all with the same `fields`."""
    return list(generate_decisions(actions, order_id, lane, lambda *_: fields))


def find_lane_for_partition(partition, partitions=2, prefix="lane"):
    """Returns a lane name that hashes to `partition`."""
    names = (f"{prefix}-{index}" for index in itertools.count())
    return next(name for name in names if murmur2(name.encode(), partitions) == partition)
