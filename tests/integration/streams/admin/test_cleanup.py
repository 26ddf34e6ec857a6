"""Cleanup takes each active state to a terminal state, and completes when rerun after a kill."""

import subprocess
from datetime import timedelta

import pytest

from tests.support.append_times import send_in_past
from tests.support.decisions import build_decision
from tests.support.deployment import wait_until
from tests.support.matrix.commands import (
    assert_other_tenant_unchanged,
    clean_up_and_verify,
    get_pending_ids,
    run_tenant_cleanup,
    send_and_get_outcomes,
)
from tests.support.matrix.commit_interrupter import FactCommitInterrupter
from tests.support.matrix.expected_rows import assert_view_rows, snapshot_tenant_rows
from tests.support.matrix.paths import (
    PATHS_TO_STATE,
    build_lane_setup,
    build_path_decisions,
    extend_with_cleanup,
)
from tests.support.matrix.row_corruption import corrupt_lanes, repair_corruption

CLEANED_UP_PATHS = {lane: extend_with_cleanup(path) for lane, path in PATHS_TO_STATE.items()}
ONE_DAY = 24 * 3600


@pytest.mark.parametrize(
    "interruption_point", [None, pytest.param("after", marks=pytest.mark.slow)]
)
def test_each_active_state_is_cleaned_up_with_the_expected_released_amount(ns, interruption_point):
    with (
        assert_other_tenant_unchanged(ns, PATHS_TO_STATE),
        FactCommitInterrupter(ns) as proxy,
        ns.run_worker_thread(settings=proxy.settings),
    ):
        send_and_get_outcomes(ns, build_lane_setup(PATHS_TO_STATE))
        assert_view_rows(ns, PATHS_TO_STATE)
        proxy.interrupt_commits(interruption_point, ["cleanup:"] if interruption_point else [])

        result = run_tenant_cleanup(ns, all=True)

        assert proxy.remaining_ids == set()
        assert_view_rows(ns, CLEANED_UP_PATHS)
        assert (result.applied, result.verification.passed) == (18, True)
        assert result.plan.orders == {
            **{state.removesuffix("+"): 1 for state in PATHS_TO_STATE},
            "ready": 2,
            "reassign_pending": 2,
        }
        assert (result.plan.released, result.plan.reversed) == ({"EUR": 33990}, {"EUR": 13596})


@pytest.mark.parametrize("selection", [["--all"], ["--idle-for", "2h"]])
@pytest.mark.slow
def test_a_killed_cleanup_completes_when_rerun(ns, selection):
    send_in_past(ns, (ONE_DAY, build_lane_setup(PATHS_TO_STATE)))
    ns.process()
    command = ["cleanup", "--tenant", "default", "--yes", *selection]
    # Without a processor, cleanup blocks in its first round.
    first = ns.start_process(*command, stdout=subprocess.DEVNULL)
    wait_until(lambda: sum(status.lag for status in ns.get_status()) == len(PATHS_TO_STATE))
    first.kill()
    first.wait()

    with ns.run_worker_thread():
        second = ns.run_command(*command)

    assert second.returncode == 0, second.stderr
    assert "3 decisions applied" in second.stdout
    assert_view_rows(ns, CLEANED_UP_PATHS)
    ns.assert_consistent(ready=True)


@pytest.mark.slow
def test_cleanup_rejects_the_waiting_operations_of_its_selection(ns):
    def build_waiting_decision(action, order_id, lane="mitte"):
        return build_decision(
            action, order_id, lane, operation_id=f"{lane} {order_id}", wait_seconds=3600
        )

    ns.send_and_process(build_lane_setup({"mitte": PATHS_TO_STATE["in_delivery"]}))
    # If this capture were still waiting, cleanup's F-PAYABLE would release it.
    ns.send_and_process(
        [
            build_waiting_decision("F-PAY-OK", "o"),
            build_waiting_decision("F-READY", "missing"),
            build_waiting_decision("F-READY", "o", "nord"),
        ]
    )

    with ns.run_worker_thread():
        result = run_tenant_cleanup(ns, lane="mitte", all=True)

    assert (result.plan.waiting, result.verification.passed) == (2, True)
    assert ns.execute_sql(
        "SELECT operation_id, reason FROM operation_facts WHERE status = 'rejected' ORDER BY 1"
    ) == [("mitte missing", "unknown_order"), ("mitte o", "illegal_transition")]
    assert_view_rows(ns, {"mitte": CLEANED_UP_PATHS["in_delivery"]})
    assert get_pending_ids(ns) == ["nord o"]
    clean_up_and_verify(ns)


@pytest.mark.slow
def test_cleanup_leaves_corrupt_orders_unchanged_and_succeeds_after_repair(ns):
    ns.send_and_process(build_lane_setup(PATHS_TO_STATE))
    corrupt_lanes(ns, "evidence", PATHS_TO_STATE)
    effect_tables = ("order_rows", "resource_rows", "fact_rows")
    rows_before = snapshot_tenant_rows(ns, "default", effect_tables)

    with ns.run_worker_thread():
        failed_run = ns.run_command("cleanup", "--tenant", "default", "--all", "--yes")
        assert (failed_run.returncode, snapshot_tenant_rows(ns, "default", effect_tables)) == (
            1,
            rows_before,
        )
        assert "verify failed" in failed_run.stdout
        repair_corruption(ns, "evidence", PATHS_TO_STATE)
        assert run_tenant_cleanup(ns, all=True).verification.passed

    assert_view_rows(ns, CLEANED_UP_PATHS)
    ns.assert_consistent(ready=True)


@pytest.mark.slow
def test_an_order_with_a_recent_pending_operation_is_not_idle(ns):
    """Cleanup must not resume the order.

    A resumed order is not idle, so a rerun of a killed cleanup would leave the order open.
    """
    path = PATHS_TO_STATE["picked_up"]
    send_in_past(ns, (ONE_DAY, build_lane_setup({"old": path, "recent": path})))
    ns.process()
    corrupt_lanes(ns, "evidence", ["old", "recent"])
    extended_path = [*path, "F-DELIVERING"]
    send_in_past(ns, (ONE_DAY, build_path_decisions("old", extended_path)[-1:]))
    ns.send_and_process(build_path_decisions("recent", extended_path)[-1:])
    repair_corruption(ns, "evidence", ["old", "recent"])

    with ns.run_worker_thread():
        assert run_tenant_cleanup(ns, idle_for=timedelta(hours=2)).verification.passed

    assert_view_rows(ns, {"old": CLEANED_UP_PATHS["picked_up"], "recent": path})
    clean_up_and_verify(ns)
