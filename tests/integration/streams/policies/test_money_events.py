"""An AMEND, an ADJUST or a REFUND raises an order's version, and does not delay any policy."""

import pytest

from orderlane.streams.policies.dispatch import Dispatch
from orderlane.streams.policies.timers import Timers
from tests.support.decisions import (
    MERCHANT_ACTIONS,
    build_charge,
    build_decision,
    build_decisions,
    set_courier,
)
from tests.support.lifecycles import apply_replacements, install_lifecycle_text
from tests.support.policies.driver import apply_decision_groups
from tests.support.policies.lifecycles import PARCEL, build_booking

pytestmark = pytest.mark.usefixtures("processor")

# The payment is captured before dispatch, so a waiting order can be refunded and adjusted.
PREPAID_PARCEL = """
name = "parcel"

[states]
boxed = { cleanup = "X-VOID", allocate = true }
riding = { cleanup = "X-VOID" }
booked = { cleanup = "X-BOX" }
closed = { terminal = true }

[edges]
X-BOOK = { to = "booked", effects = ["schedule", "hold"] }
X-BOX = { from = ["booked"], to = "boxed", effects = ["capture"] }
X-HAND = { from = ["boxed"], to = "riding", effects = ["commit_courier"] }
X-VOID = { from = ["boxed", "riding"], to = "closed", effects = ["release_courier", "settle"] }
"""


def test_an_amendment_does_not_restart_a_timeout(ns, create_driver, clock):
    apply_decision_groups(ns, [build_decision("F-SUBMIT")])
    apply_decision_groups(ns, [build_decision("AMEND", tip=500)])
    clock.offset_seconds = 800

    [timeout] = create_driver(Timers()).run_and_get_facts()

    submitted_at, amended_at, _ = (
        row.recorded_at for row in ns.execute_sql("SELECT * FROM fact_rows ORDER BY sequence")
    )
    assert amended_at > submitted_at
    assert (timeout.action, timeout.status) == ("F-MERCHANT-TIMEOUT", "applied")
    assert timeout.at == submitted_at + 300 * 10**6


def test_a_money_event_keeps_the_orders_position_in_the_dispatch_queue(ns, create_driver, tmp_path):
    install_lifecycle_text(ns, PREPAID_PARCEL, tmp_path)
    order_ids = ["amended", "refunded", "adjusted", "unchanged"]
    fee = build_charge("customer", "platform", 50)
    apply_decision_groups(
        ns,
        build_decisions(MERCHANT_ACTIONS, "amended"),
        *([build_booking(name), build_decision("X-BOX", name)] for name in order_ids[1:]),
    )
    apply_decision_groups(
        ns,
        [
            build_decision("AMEND", "amended", tip=500),
            build_decision("REFUND", "refunded"),
            build_decision("ADJUST", "adjusted", charges=[fee]),
            set_courier(),
        ],
    )

    assignments = create_driver(Dispatch(None)).run_and_get_assignments()

    assert assignments == [(order_id, "c") for order_id in order_ids]


@pytest.mark.slow
def test_a_timeout_that_a_replacement_adds_applies_to_open_orders(
    ns, create_driver, clock, tmp_path
):
    install_lifecycle_text(ns, PARCEL, tmp_path)
    apply_decision_groups(ns, [set_courier()])
    for order_id in "idle", "amended":
        steps = build_decisions(["X-BOX", "ALLOCATE", "X-HAND"], order_id)
        apply_decision_groups(ns, [build_booking(order_id), *steps])
    timers = create_driver(Timers())
    clock.offset_seconds = 100
    assert timers.run_and_get_actions() == {}

    timeout = 'riding = { timeout = { edge = "X-VOID", seconds = 60 },'
    install_lifecycle_text(ns, apply_replacements(PARCEL, ("riding = {", timeout)), tmp_path)
    apply_decision_groups(ns, [build_decision("AMEND", "amended", tip=500)])

    assert timers.run_and_get_actions() == {"idle": "X-VOID", "amended": "X-VOID"}
    assert ns.execute_sql("TABLE open_order_rows") == []
