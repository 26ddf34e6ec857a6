"""Tests cleanup with cash orders, amendments and adjustments."""

from datetime import timedelta

from tests.support.append_times import send_in_past
from tests.support.decisions import HAPPY_PATH, build_decision, build_decisions, set_courier
from tests.support.history import park_decisions
from tests.support.matrix.commands import (
    clean_up_and_verify,
    get_pending_ids,
    get_tenant_order_states,
    resume,
    run_tenant_cleanup,
    send_and_get_outcomes,
)

HOUR = 3600
TWO_HOURS = timedelta(hours=2)
FEE = [{"code": "fee", "payer": "merchant", "payee": "platform", "amount": 100}]


def build_order(order_id, last_action, **terms):
    decisions = build_decisions(HAPPY_PATH[: HAPPY_PATH.index(last_action) + 1], order_id)
    decisions[0] |= terms
    return decisions


def test_cleanup_names_and_leaves_each_order_whose_cash_may_have_been_collected(ns):
    last_actions = {
        "arrived": "F-ARRIVE",
        "pickup parked": "F-ARRIVE",
        "picked up\x1b": "F-PICKUP",
        "delivered": "F-PAYABLE",
        "captured": "F-PAY-OK",
    }
    decisions = [set_courier(), *build_order("card", "F-PICKUP")]
    for order_id, action in last_actions.items():
        decisions += build_order(order_id, action, payment_method="cash")
    ns.send_and_process(decisions)
    park_decisions(ns, [build_decision("F-PICKUP", "pickup parked", operation_id="parked")])
    open_orders = {
        "delivered": "payable",
        "picked up\x1b": "picked_up",
        "pickup parked": "partner_arrived",
    }

    with ns.run_worker_thread():
        result = run_tenant_cleanup(ns, all=True)
        rerun = ns.run_command("cleanup", "--tenant", "default", "--idle-for", "0.001s")

        assert result.plan.orders == {"picked_up": 1, "partner_arrived": 1, "completed": 1}
        assert (result.plan.released, result.plan.reversed) == ({}, {"EUR": 3399})
        assert (result.plan.parked, result.applied, result.changed_orders) == (0, 5, [])
        assert result.cash_orders == result.plan.cash_orders
        assert {order.order_id: order.state for order in result.cash_orders} == open_orders
        assert (result.at_rest, result.verification.findings) == (False, [])
        findings = result.verification.readiness_findings
        assert {finding.order_id for finding in findings} == set(open_orders)
        assert get_tenant_order_states(ns) == open_orders | {
            "card": "payment_failed_terminal",
            "arrived": "cancelled_system",
            "captured": "settled",
        }
        assert get_pending_ids(ns) == ["parked"]
        assert (rerun.returncode, rerun.stderr) == (1, "")
        assert r"stays open: cash order picked up\x1b in lane mitte, in picked_up" in rerun.stdout
        assert "skipped: order delivered in lane mitte is payable and its cash" in rerun.stdout
        assert "0 decisions applied" in rerun.stdout
        assert "3 active_order" in rerun.stdout

        resume(ns, "parked")
        steps = [build_decision("F-PAY-FAIL", "delivered")]
        for order_id in "picked up\x1b", "pickup parked":
            steps += build_decisions(["F-DELIVERING", "F-PAYABLE", "F-PAY-OK"], order_id)
        assert {outcome.status for outcome in send_and_get_outcomes(ns, steps)} == {"applied"}
    clean_up_and_verify(ns)


def test_money_actions_count_as_activity_and_pending_ones_are_resolved(ns):
    old_decisions = [
        set_courier(),
        *(build_decision("F-SUBMIT", name) for name in ("amended", "idle", "raced", "waiting")),
        *build_order("refunded", "F-PAY-OK"),
        *build_order("adjusted", "F-PAY-OK"),
        *build_decisions(["F-SUBMIT", "F-CANCEL-C"], "cancelled"),
        build_decision("AMEND", "idle", tip=0),
        # If this ADJUST were still waiting, the cancellation would make it legal.
        build_decision("ADJUST", "idle", charges=FEE, wait_seconds=4 * HOUR, operation_id="early"),
    ]
    recent_decisions = [
        build_decision("AMEND", "amended", tip=0),
        build_decision("REFUND", "refunded"),
        build_decision("ADJUST", "adjusted", charges=FEE),
        build_decision("ADJUST", "waiting", charges=FEE, wait_seconds=4 * HOUR),
    ]
    send_in_past(ns, (3 * HOUR, old_decisions), (HOUR, recent_decisions))
    ns.process()
    park_decisions(ns, [build_decision("ADJUST", "cancelled", charges=FEE, operation_id="parked")])

    def amend_during_confirmation(plan):
        return send_and_get_outcomes(ns, [build_decision("AMEND", "raced", tip=0)])

    with ns.run_worker_thread():
        result = run_tenant_cleanup(ns, confirm=amend_during_confirmation, idle_for=TWO_HOURS)

    assert (result.plan.orders, result.plan.waiting) == ({"submitted": 2}, 1)
    assert result.plan.released == {"EUR": 3299 + 3399}
    assert [order.order_id for order in result.changed_orders] == ["raced"]
    assert (result.applied, result.verification.passed) == (1, True)
    assert get_tenant_order_states(ns)["idle"] == "cancelled_system"
    clean_up_and_verify(ns)
    assert ns.execute_sql(
        "SELECT operation_id, status FROM operation_facts WHERE operation_id IN ('early', 'parked')"
        " ORDER BY 1"
    ) == [("early", "rejected"), ("parked", "applied")]
