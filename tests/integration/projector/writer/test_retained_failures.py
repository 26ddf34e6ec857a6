"""Each retained error class parks an operation in each active state.

The operation stays parked while `resume` lacks proof of a repair, and is then closed.
"""

import sys
from contextlib import ExitStack
from typing import NamedTuple

import pytest

from tests.support.decisions import build_decision
from tests.support.matrix import rule_failure
from tests.support.matrix.commands import (
    assert_ready,
    clean_up_and_verify,
    resume,
    run_tenant_cleanup,
    send_and_get_outcomes,
)
from tests.support.matrix.commit_interrupter import FactCommitInterrupter
from tests.support.matrix.expected_rows import assert_view_rows, snapshot_tenant_rows
from tests.support.matrix.paths import (
    BEFORE_PICKUP,
    PATHS_TO_STATE,
    build_lane_setup,
    build_path_decisions,
    build_step_id,
    extend_to_completion,
    extend_with_cleanup,
    filter_edges,
)
from tests.support.matrix.row_corruption import STORED_CLASSES, corrupt_lanes, repair_corruption

EFFECT_TABLES = ("order_rows", "resource_rows", "fact_rows")


class Case(NamedTuple):
    error_class: str
    state: str

    @property
    def lane(self):
        return f"{self.error_class} in {self.state}"

    @property
    def path(self):
        return PATHS_TO_STATE[self.state]

    @property
    def resumed_path(self):
        """The path to `state`, then the failing action, then one more queued action."""
        return [*extend_to_completion(self.path), "REFUND"][: len(self.path) + 2]

    @property
    def failing_id(self):
        return build_step_id(self.lane, len(self.path))

    @property
    def blocked_id(self):
        return build_step_id(self.lane, len(self.path) + 1)

    def build_failing_decisions(self, **fields):
        failing_decision, blocked_decision = build_path_decisions(
            self.lane, self.resumed_path, len(self.path), **fields
        )
        return self._add_failure_trigger(failing_decision), blocked_decision

    def build_cancellation(self):
        version = len(filter_edges(self.path))
        return self._add_failure_trigger(
            build_decision(
                "F-CANCEL-S", "o", self.lane, operation_id="cancel", expected_version=version
            )
        )

    def _add_failure_trigger(self, step):
        return step | rule_failure.FAILURE_TRIGGER if self.error_class == "internal" else step


CASES = [Case(name, state) for name in (*STORED_CLASSES, "internal") for state in PATHS_TO_STATE]


@pytest.fixture
def failing_tenants(monkeypatch):
    """Returns the mutable set of tenants for which the rules raise."""
    tenants = {"default", "second"}
    rule_failure.inject_rule_failure(monkeypatch.setattr, tenants)
    return tenants


@pytest.mark.parametrize(
    ("closed_by", "commit_reply"),
    [
        ("running owner", "received"),
        ("running owner", "lost"),
        ("resume", "lost"),
        ("successor", "lost"),
    ],
)
@pytest.mark.slow
def test_a_retained_failure_parks_until_there_is_proof_and_stays_on_the_fact(
    ns, failing_tenants, closed_by, commit_reply, pytestconfig
):
    with FactCommitInterrupter(ns) as proxy, ExitStack() as owner:
        if closed_by == "successor":
            predecessor = ns.start_process(
                *("process", "--partitions", "0-1", "--lease-seconds", "2"),
                program=[sys.executable, "-m", rule_failure.__name__],
                cwd=pytestconfig.rootpath,
            )
        else:
            owner.enter_context(ns.run_worker_thread(settings=proxy.settings))
        for tenant in "default", "second":
            send_and_get_outcomes(
                ns, build_lane_setup({case.lane: case.path for case in CASES}, tenant=tenant)
            )
            apply_to_each_class(corrupt_lanes, ns, tenant)
        if closed_by == "resume":  # A new owner has an empty cache, so it reads the corrupt rows.
            owner.close()
            owner.enter_context(ns.run_worker_thread(settings=proxy.settings))
        rows_before = snapshot_tenant_rows(ns, "default", EFFECT_TABLES)
        park_operations(ns, "second")
        other_snapshot = snapshot_tenant_rows(ns, "second")
        park_operations(ns, "default")
        if closed_by == "successor":
            predecessor.kill()
            predecessor.wait()
            assert ns.execute_sql("SELECT count(lease_token) FROM partitions") == [(2,)]
            owner.enter_context(ns.run_worker_thread(settings=proxy.settings))

        try_to_close_without_proof(ns)
        assert snapshot_tenant_rows(ns, "default", EFFECT_TABLES) == rows_before
        apply_to_each_class(repair_corruption, ns, "default")
        failing_tenants.remove("default")
        resend_parked_operations(ns)

        if commit_reply == "lost":
            proxy.interrupt_commits("after", [case.failing_id for case in CASES])
        (close_by_resume if closed_by == "resume" else close_by_cleanup)(ns)
        assert (proxy.remaining_ids, proxy.published_early) == (set(), set())
        assert_ready(ns, "default")
        assert snapshot_tenant_rows(ns, "second") == other_snapshot

    apply_to_each_class(repair_corruption, ns, "second")
    failing_tenants.clear()
    clean_up_and_verify(ns, "second")


def apply_to_each_class(change, ns, tenant):
    for name in STORED_CLASSES:
        change(ns, name, [case.lane for case in CASES if case.error_class == name], tenant)


def park_operations(ns, tenant):
    outcomes = send_and_get_outcomes(
        ns, [request for case in CASES for request in case.build_failing_decisions(tenant=tenant)]
    )
    for case, head, tail in zip(CASES, outcomes[::2], outcomes[1::2], strict=True):
        assert (head.status, head.error_class) == ("parked", case.error_class), case
        assert (tail.status, tail.reason, tail.error_class) == ("parked", "blocked", None)


def try_to_close_without_proof(ns):
    queues = snapshot_tenant_rows(ns, "default", ["pending_rows"])
    results = resume(ns, all=True, tenant="default")
    assert sorted(
        (outcome.operation_id, outcome.status, outcome.reason) for outcome in results
    ) == sorted((case.failing_id, "parked", "no_proof") for case in CASES)
    assert snapshot_tenant_rows(ns, "default", ["pending_rows"]) == queues

    # A cancellation that cannot be committed does not become the winner.
    outcomes = send_and_get_outcomes(ns, [case.build_cancellation() for case in CASES])
    assert [(outcome.status, outcome.error_class) for outcome in outcomes] == [
        ("parked", case.error_class if case.state in BEFORE_PICKUP else None) for case in CASES
    ]


def resend_parked_operations(ns):
    """Asserts that resending does not retry a parked operation, even after the repair."""
    outcomes = send_and_get_outcomes(ns, [case.build_failing_decisions()[0] for case in CASES])
    assert [(outcome.status, outcome.duplicate, outcome.error_class) for outcome in outcomes] == [
        ("parked", True, case.error_class) for case in CASES
    ]
    assert_view_rows(ns, {case.lane: case.path for case in CASES})


def close_by_resume(ns):
    results = resume(ns, all=True, tenant="default")
    assert [outcome.status for outcome in results] == ["applied"] * len(CASES)
    assert_view_rows(ns, {case.lane: case.resumed_path for case in CASES})
    assert_closed(ns, dict.fromkeys(CASES, ("applied", None)))

    full_paths = {case.lane: extend_to_completion(case.resumed_path) for case in CASES}
    send_and_get_outcomes(
        ns,
        [
            request
            for case in CASES
            for request in build_path_decisions(
                case.lane, full_paths[case.lane], len(case.resumed_path)
            )
        ],
    )
    assert_view_rows(ns, full_paths)


def close_by_cleanup(ns):
    """Cleanup overtakes the parked operation before pickup, and resumes it after pickup."""
    assert run_tenant_cleanup(ns, all=True).verification.passed
    assert_view_rows(
        ns,
        {
            case.lane: extend_with_cleanup(
                case.path if case.state in BEFORE_PICKUP else case.resumed_path
            )
            for case in CASES
        },
    )
    winners = dict(
        ns.execute_sql("SELECT lane, operation_id FROM order_events WHERE edge = 'F-CANCEL-S'")
    )
    assert_closed(
        ns,
        {
            case: ("stale", winners[case.lane])
            if case.state in BEFORE_PICKUP
            else ("applied", None)
            for case in CASES
        },
    )


def assert_closed(ns, expected_results):
    """Asserts that each operation has one final outcome and one fact.

    Only the failed operation has an `error_class`.
    """
    expected = sorted(
        (operation_id, *result, error_class)
        for case, result in expected_results.items()
        for operation_id, error_class in (
            (case.failing_id, case.error_class),
            (case.blocked_id, None),
        )
    )
    operation_ids = {row[0] for row in expected}
    facts = ns.execute_sql(
        "SELECT operation_id, status, winner, error_class FROM operation_facts "
        "WHERE tenant = 'default' AND operation_id = ANY(%s)",
        list(operation_ids),
    )
    assert sorted(facts) == expected
    final_outcomes = [
        (outcome.operation_id, outcome.status, outcome.winner, outcome.error_class)
        for outcome in ns.read_outcomes()
        if outcome.operation_id in operation_ids and outcome.status != "parked"
    ]
    assert sorted(final_outcomes) == expected
