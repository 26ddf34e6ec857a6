"""Test wrappers for the recovery commands, and related assertions."""

from contextlib import contextmanager

from orderlane import streams
from tests.support.matrix.expected_rows import snapshot_tenant_rows
from tests.support.matrix.paths import (
    build_lane_setup,
    build_path_decisions,
    build_step_id,
    extend_to_completion,
)
from tests.support.matrix.row_corruption import corrupt_lanes, repair_corruption


def run_tenant_cleanup(ns, tenant="default", confirm=lambda plan: True, **selection):
    return streams.cleanup(tenant, confirm=confirm, settings=ns.settings, **selection)


def resume(ns, operation_id=None, **selection):
    return streams.resume(operation_id, settings=ns.settings, **selection)


def send_and_get_outcomes(ns, decisions):
    """Sends `decisions` and returns their outcomes. Requires a running processor."""
    return list(ns.send(decisions, wait=True).outcomes)


def get_tenant_order_states(ns, tenant="default"):
    return dict(ns.execute_sql("SELECT order_id, state FROM orders WHERE tenant = %s", tenant))


def get_pending_ids(ns):
    return [operation.operation_id for operation in streams.pending(settings=ns.settings)]


def get_id_status_reasons(outcomes):
    return [(outcome.operation_id, outcome.status, outcome.reason) for outcome in outcomes]


def assert_ready(ns, tenant):
    ns.wait_until_idle()
    verification = streams.verify(tenant=tenant, ready=True, settings=ns.settings)
    assert verification.findings + verification.readiness_findings == []


def clean_up_and_verify(ns, *tenants):
    """Cleans up all open orders, then asserts that verification passes with `ready=True`."""
    with ns.run_worker_thread():
        for tenant in tenants or ["default"]:
            assert run_tenant_cleanup(ns, tenant, all=True).verification.passed
    ns.process()
    ns.assert_consistent(ready=True)


@contextmanager
def assert_other_tenant_unchanged(ns, paths):
    """Asserts that a second tenant, with the same ids and parked operations, is unchanged."""
    ns.send(build_lane_setup(paths, tenant="second"))
    ns.process()
    corrupt_lanes(ns, "evidence", paths, "second")
    decisions_to_park = [
        build_path_decisions(lane, extend_to_completion(actions), len(actions), tenant="second")[0]
        for lane, actions in paths.items()
    ]
    ns.send(decisions_to_park)
    ns.process()
    assert set(get_pending_ids(ns)) == {
        build_step_id(lane, len(path)) for lane, path in paths.items()
    }
    rows_before = snapshot_tenant_rows(ns, "second")

    yield

    assert_ready(ns, "default")
    assert snapshot_tenant_rows(ns, "second") == rows_before
    repair_corruption(ns, "evidence", paths, "second")
    clean_up_and_verify(ns, "second")
