"""Tests which orders cleanup selects, and that unrelated failures do not block it."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from threading import Event

import pytest
from confluent_kafka import TopicPartition
from confluent_kafka.admin import AdminClient

from orderlane import streams
from orderlane.schemas.errors import InputError
from orderlane.streams.admin import backlog
from tests.support.append_times import send_in_past
from tests.support.decisions import (
    COURIER_ACTIONS,
    MERCHANT_ACTIONS,
    build_decision,
    build_decisions,
    find_lane_for_partition,
    set_courier,
)
from tests.support.matrix.commands import (
    clean_up_and_verify,
    get_tenant_order_states,
    resume,
    run_tenant_cleanup,
    send_and_get_outcomes,
)
from tests.support.matrix.expected_rows import snapshot_tenant_rows
from tests.support.matrix.row_corruption import corrupt_lanes, repair_corruption

TWO_HOURS = timedelta(hours=2)


def format_time_from_now(hours):
    return (datetime.now(UTC) + timedelta(hours=hours)).isoformat()


def get_cancelled_orders(ns):
    rows = ns.execute_sql(
        "SELECT tenant, lane, order_id FROM orders WHERE state = 'cancelled_system'"
    )
    return {"/".join(row) for row in rows}


def test_cleanup_affects_only_the_selected_order_lane_or_tenant(ns):
    ns.send_and_process(
        request
        for tenant in ("a", "b")
        for lane in ("x", "y")
        for order_id in ("1", "2")
        for request in build_decisions(MERCHANT_ACTIONS[:2], order_id, lane, tenant=tenant)
    )
    other = snapshot_tenant_rows(ns, "b")

    with ns.run_worker_thread():
        with pytest.raises(InputError, match="is ambiguous"):
            run_tenant_cleanup(ns, "a", order_id="1")
        assert run_tenant_cleanup(ns, "a", lane="x", order_id="1").verification.passed
        assert get_cancelled_orders(ns) == {"a/x/1"}
        assert run_tenant_cleanup(ns, "a", lane="y", all=True).verification.passed
        assert get_cancelled_orders(ns) == {"a/x/1", "a/y/1", "a/y/2"}
        assert run_tenant_cleanup(ns, "a", all=True).applied == 1
        rerun = run_tenant_cleanup(ns, "a", all=True)

    assert (rerun.plan.orders, rerun.applied, rerun.verification.passed) == ({}, 0, True)
    assert snapshot_tenant_rows(ns, "b") == other
    clean_up_and_verify(ns, "b")


def test_idle_time_uses_log_time_and_only_all_selects_future_orders(ns):
    old_time = format_time_from_now(-3)
    three_hours_ago = [
        set_courier(),
        build_decision("F-SUBMIT", "idle", at=format_time_from_now(24)),
        build_decision("F-SCH-CREATE", "overdue", activate_at=old_time),
        build_decision("F-SCH-CREATE", "future", activate_at=format_time_from_now(24)),
        build_decision("F-SUBMIT", "moved"),
        *build_decisions(MERCHANT_ACTIONS, "allocated"),
    ]
    one_hour_ago = [
        build_decision("F-MERCHANT-ACCEPT", "moved", at=old_time),
        build_decision("ALLOCATE", "allocated", at=old_time),
    ]
    send_in_past(ns, (3 * 3600, three_hours_ago), (3600, one_hour_ago))

    with ns.run_worker_thread():
        assert run_tenant_cleanup(ns, idle_for=TWO_HOURS).verification.passed
        assert get_cancelled_orders(ns) == {"default/mitte/idle", "default/mitte/overdue"}
        assert run_tenant_cleanup(ns, all=True).applied == 3

    ns.assert_consistent(ready=True)


def test_an_idle_order_that_changes_before_confirmation_is_skipped(ns):
    submits = [build_decision("F-SUBMIT", name) for name in ("idle", "accepted")]
    send_in_past(
        ns, (3 * 3600, [set_courier(), *submits, *build_decisions(MERCHANT_ACTIONS, "allocated")])
    )

    def confirm(plan):
        return send_and_get_outcomes(
            ns,
            [
                build_decision("F-MERCHANT-ACCEPT", "accepted"),
                build_decision("ALLOCATE", "allocated"),
            ],
        )

    with ns.run_worker_thread():
        result = run_tenant_cleanup(ns, confirm=confirm, idle_for=TWO_HOURS)

    assert (result.verification.passed, result.at_rest) == (True, False)
    assert {order.order_id for order in result.changed_orders} == {"accepted", "allocated"}
    assert get_tenant_order_states(ns) == {
        "idle": "cancelled_system",
        "accepted": "accepted",
        "allocated": "ready",
    }
    clean_up_and_verify(ns)


@pytest.mark.parametrize("selection", [{"order_id": "o"}, {"all": True}], ids=["order", "all"])
def test_an_order_delivered_before_confirmation_keeps_its_payment(ns, selection):
    ns.send_and_process([set_courier(), *build_decisions(MERCHANT_ACTIONS[:2])])

    def confirm(plan):
        assert plan.orders == {"accepted": 1}
        return send_and_get_outcomes(ns, build_decisions([*MERCHANT_ACTIONS[2:], *COURIER_ACTIONS]))

    with ns.run_worker_thread():
        result = run_tenant_cleanup(ns, confirm=confirm, **selection)
        [payment] = send_and_get_outcomes(ns, [build_decision("F-PAY-OK")])

    assert (result.applied, payment.status) == (0, "applied")
    assert [(order.order_id, order.state) for order in result.changed_orders] == [("o", "payable")]
    assert (result.verification.passed, result.at_rest) == (False, False)


def test_an_order_resumed_before_confirmation_is_skipped(ns):
    ns.send_and_process(
        [set_courier(), *build_decisions([*MERCHANT_ACTIONS, *COURIER_ACTIONS[:3]])]
    )
    corrupt_lanes(ns, "evidence", ["mitte"])
    parked_decisions = build_decisions(COURIER_ACTIONS[3:])
    ns.send_and_process(parked_decisions)
    repair_corruption(ns, "evidence", ["mitte"])

    with ns.run_worker_thread():
        result = run_tenant_cleanup(
            ns, confirm=lambda _: resume(ns, parked_decisions[0]["operation_id"]), order_id="o"
        )

    assert (result.applied, [order.state for order in result.changed_orders]) == (0, ["payable"])


def test_the_command_does_not_report_at_rest_while_an_order_is_open(ns):
    ns.send_and_process([build_decision("F-SUBMIT", at=format_time_from_now(-3))])

    with ns.run_worker_thread():
        result = ns.run_command("cleanup", "--tenant", "default", "--idle-for", "2h", "--yes")

    assert (result.returncode, get_tenant_order_states(ns)) == (0, {"o": "submitted"})
    assert result.stdout.endswith("1 order and 1 fact are consistent\n")


def test_orders_created_after_the_start_are_skipped_even_with_a_waiting_decision(ns):
    ns.send_and_process(
        [
            build_decision("F-SUBMIT", "old"),
            build_decision("F-MERCHANT-ACCEPT", "awaited", wait_seconds=3600),
        ]
    )

    def confirm(plan):
        return send_and_get_outcomes(
            ns, [build_decision("F-SUBMIT", "new"), build_decision("F-SUBMIT", "awaited")]
        )

    with ns.run_worker_thread():
        assert run_tenant_cleanup(ns, confirm=confirm, all=True).verification.passed

    assert get_tenant_order_states(ns) == {
        "old": "cancelled_system",
        "new": "submitted",
        "awaited": "accepted",
    }
    clean_up_and_verify(ns)


def test_the_backlog_is_applied_before_planning(ns):
    ns.send(
        [
            *build_decisions(MERCHANT_ACTIONS, "open"),
            *build_decisions(["F-SUBMIT", "F-CANCEL-C"], "closed"),
        ]
    )
    waiting_event = Event()

    with backlog.BEFORE_WAIT.inject(waiting_event.set), ThreadPoolExecutor() as pool:
        cleanup_future = pool.submit(run_tenant_cleanup, ns, all=True)
        assert waiting_event.wait(90)
        ns.send([build_decision("F-SUBMIT", "late")])
        with ns.run_worker_thread():
            result = cleanup_future.result()

    assert (result.plan.orders, result.verification.passed) == ({"ready": 1}, True)
    assert get_tenant_order_states(ns) == {
        "open": "cancelled_system",
        "closed": "cancelled_customer",
        "late": "submitted",
    }
    clean_up_and_verify(ns)


def test_the_final_verification_covers_only_the_selected_order(ns):
    ns.send_and_process(
        [
            *build_decisions(["F-SUBMIT", "F-CANCEL-C"], "corrupt"),
            build_decision("F-SUBMIT", "valid"),
        ]
    )
    ns.execute_sql("UPDATE order_rows SET open_hold = 1 WHERE order_id = 'corrupt'")

    with ns.run_worker_thread():
        valid_decisions, corrupt_decisions = (
            run_tenant_cleanup(ns, order_id=name).verification for name in ("valid", "corrupt")
        )

    assert valid_decisions.findings + valid_decisions.readiness_findings == []
    assert [(finding.rule, finding.order_id) for finding in corrupt_decisions.findings] == [
        ("order_terms", "corrupt")
    ]
    assert corrupt_decisions.findings[0].problem.startswith("open_hold is 1,")
    ns.execute_sql("UPDATE order_rows SET open_hold = 0 WHERE order_id = 'corrupt'")
    ns.assert_consistent(ready=True)


@pytest.mark.parametrize("fault", ["backlog", "halt"])
@pytest.mark.slow
def test_a_backlog_or_halt_in_another_lane_or_tenant_does_not_block_cleanup(ns, fault):
    selected_lane, other_lane = find_lane_for_partition(0), find_lane_for_partition(1)
    ns.send_and_process(
        [build_decision("F-SUBMIT", lane=selected_lane, tenant=tenant) for tenant in ("a", "b")]
    )
    ns.send(build_decisions(MERCHANT_ACTIONS, lane=other_lane, tenant="a"))
    if fault == "halt":
        admin = AdminClient({"bootstrap.servers": ns.settings.kafka})
        position = TopicPartition(
            ns.settings.decisions_topic, 1, ns.get_status()[1].next_offset + 1
        )
        [deletion] = admin.delete_records([position]).values()
        deletion.result()

    with ns.run_worker_thread(partitions=[0, 1] if fault == "halt" else [0]):
        assert run_tenant_cleanup(ns, "a", lane=selected_lane, all=True).verification.passed
        assert run_tenant_cleanup(ns, "b", all=True).verification.passed
        assert ns.get_status()[1].lag == 4

    assert get_cancelled_orders(ns) == {f"a/{selected_lane}/o", f"b/{selected_lane}/o"}
    if fault == "halt":
        assert ns.get_status()[1].halt
        streams.skip(1, confirm=lambda plan: True, settings=ns.settings)
    clean_up_and_verify(ns, "a")
