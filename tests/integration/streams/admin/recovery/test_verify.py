"""Tests `verify` with tenant and lane filters and in-flight records, and its exit codes."""

import json

import pytest

from orderlane import streams
from orderlane.schemas.errors import InputError
from orderlane.streams.admin import parallel
from tests.support.decisions import TERMS, build_decision, build_decisions, set_courier
from tests.support.fault_injection import commit_without_publishing, read_projected_rows
from tests.support.history import COMMISSION, LANES

CANCELLATION_ACTIONS = ["F-SUBMIT", "F-CANCEL-C"]
# The hold is not on the root edge, and the settling edge first releases the courier.
SHADOWING_LIFECYCLE = """
name = "shadowing"

[states]
open = { cleanup = "ABORT" }
held = { cleanup = "PAY-IN", allocate = true }
assigned = { cleanup = "PAY-IN" }
done = { terminal = true }

[edges]
CREATE = { to = "open" }
ABORT = { from = ["open"], to = "done" }
ADJUST = { from = ["open"], to = "held", effects = ["hold"] }
AMEND = { from = ["held"], to = "held" }
PAYOUT = { from = ["held"], to = "done", effects = ["release_courier", "capture", "settle"] }
ASSIGN = { from = ["held"], to = "assigned", effects = ["commit_courier"] }
PAY-IN = { from = ["held", "assigned"], to = "done", effects = ["release_courier", "release_hold"] }
"""


@pytest.fixture
def finished_namespace(ns):
    scopes = [{"lane": lane, "tenant": tenant} for lane in LANES for tenant in ("a", "b")]
    ns.send_and_process(
        [
            decision
            for scope in scopes
            for decision in build_decisions(CANCELLATION_ACTIONS, **scope)
        ]
    )
    return ns


def get_readiness_findings(ns, **selection):
    result = streams.verify(ready=True, settings=ns.settings, **selection)
    assert result.findings == []
    return [(finding.rule, finding.name) for finding in result.readiness_findings]


def test_a_record_fails_readiness_in_its_selection_until_its_outcome_is_published(
    finished_namespace,
):
    ns = finished_namespace
    ns.send([build_decision("F-READY", lane=LANES[0], tenant="a", operation_id="late")])

    for rule, advance in (
        ("unapplied_record", lambda: commit_without_publishing(ns)),
        ("unpublished_outcome", ns.process),
    ):
        assert (
            get_readiness_findings(ns)
            == get_readiness_findings(ns, tenant="a", lane=LANES[0])
            == [(rule, "late")]
        )
        assert (
            get_readiness_findings(ns, tenant="b")
            == get_readiness_findings(ns, lane=LANES[1])
            == []
        )
        assert streams.verify(settings=ns.settings).passed
        advance()

    assert get_readiness_findings(ns) == []


def test_an_unknown_tenant_or_lane_is_an_error(finished_namespace):
    ns = finished_namespace
    for selection in {"tenant": "A"}, {"lane": "nowhere"}, {"tenant": "a", "lane": ""}:
        with pytest.raises(InputError):
            streams.verify(settings=ns.settings, **selection)

    mistyped_run = ns.run_command("verify", "--tenant", "c", "--json")
    assert (mistyped_run.returncode, mistyped_run.stdout) == (2, "")
    assert "tenant 'c'" in mistyped_run.stderr


def test_a_parallel_verification_returns_the_findings_of_both_processes(
    finished_namespace, monkeypatch
):
    ns = finished_namespace
    ns.execute_sql("UPDATE order_rows SET version = 7, tip = 1 WHERE tenant = 'a'")
    sequential_result = streams.verify(ready=True, settings=ns.settings)
    monkeypatch.setattr(parallel, "MIN_PARALLEL_RECORDS", 0)

    assert streams.verify(ready=True, settings=ns.settings) == sequential_result
    assert {finding.rule for finding in sequential_result.findings} == {"order_row", "order_terms"}


def test_edges_with_the_names_of_ledger_actions_are_consistent(ns, tmp_path):
    (path := tmp_path / "shadowing.toml").write_text(SHADOWING_LIFECYCLE)
    streams.init(lifecycle=path, settings=ns.settings)
    decisions = [set_courier()]
    for order_id, action, fields in (
        ("settled", "PAYOUT", {}),
        ("released", "PAY-IN", {}),
        ("closed", "PAY-IN", {"charges": [{**COMMISSION, "payee": "courier"}]}),
    ):
        decisions += [
            build_decision("CREATE", order_id, lifecycle="shadowing", **TERMS),
            *build_decisions(["ADJUST", "ALLOCATE", "AMEND"], order_id),
            *build_decisions(["ASSIGN"] if fields else [], order_id),
            build_decision(action, order_id, **fields),
        ]

    ns.send_and_process(decisions)

    assert ns.execute_sql("SELECT DISTINCT status FROM fact_rows") == [("applied",)]
    assert ns.execute_sql("SELECT party, balance FROM balances ORDER BY 1") == [
        ("c", 388),
        ("m", 3499 - 388),
    ]
    ns.assert_consistent()


def test_the_command_reports_a_corrupt_row_without_modifying_it(finished_namespace):
    ns = finished_namespace
    ns.execute_sql("UPDATE order_rows SET version = 7 WHERE tenant = 'a' AND lane = %s", LANES[1])
    rows_before = read_projected_rows(ns)

    failed_run = ns.run_command("verify", "--json")
    passed_run = ns.run_command("verify", "--tenant", "b", "--ready")

    report = json.loads(failed_run.stdout)
    assert (failed_run.returncode, report["passed"], report["orders"]) == (1, False, 4)
    assert [
        (finding["tenant"], finding["lane"], finding["name"]) for finding in report["findings"]
    ] == [("a", LANES[1], "o")]
    assert passed_run.returncode == 0
    assert "2 orders and 4 facts are consistent and at rest" in passed_run.stdout
    assert read_projected_rows(ns) == rows_before
