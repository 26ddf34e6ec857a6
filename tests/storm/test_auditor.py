"""The auditor accepts a correct run, and reports each corruption that is then introduced."""

import itertools
import subprocess
import sys

from tests.storm import journal
from tests.storm.audit.journals import read_entries
from tests.storm.audit.report import CHANGED, DUPLICATED, INCONSISTENT, LOST, OUT_OF_ORDER
from tests.storm.client import create_traffic
from tests.storm.processes import ROOT
from tests.storm.subscriber import create_recording_handler
from tests.support import reference_avro
from tests.support.fault_injection import publish_outcome_values
from tests.support.model_money import ORDER_ACTIONS, PARTY_ACTIONS


def test_the_auditor_imports_nothing_of_orderlane():
    code = "import sys, tests.storm.audit; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()

    assert "tests.storm.audit.state" in modules
    product_packages = {"orderlane", "schemas", "projector", "streams", "compose", "cli"}
    assert product_packages.isdisjoint(name.partition(".")[0] for name in modules)


def test_a_correct_run_has_no_findings_and_each_corruption_is_reported(harness):
    scope = {"tenants": ["ash"], "lanes": ["mitte", "soho"]}
    traffic = create_traffic(
        1, "client", **scope, open_order_count=30, wait_seconds=[1], party_action_rate=0.1
    )
    harness.submit_and_process(list(itertools.islice(traffic, 2000)))
    harness.run_subscriber()

    report = harness.run_audit()

    assert list(report.format_details()) == []
    assert report.counters["acknowledged"] == report.counters["received"] == 2000
    assert all(
        report.counters[counter_name]
        for counter_name in ("stale", "waiting", "duplicate", "operation_conflict", "payouts")
    )
    applied_actions = harness.ns.execute_sql(
        "SELECT action FROM operation_facts WHERE status = 'applied'"
    )
    assert {action for (action,) in applied_actions} >= {*ORDER_ACTIONS, *PARTY_ACTIONS}

    _corrupt_journals(harness.directory)
    _journal_historical_calls(harness)
    _corrupt_rows(harness.ns)
    _corrupt_outcomes(harness.ns)

    assert harness.run_audit().findings.keys() >= {
        (LOST, "an acknowledged decision is not on the log"),
        (LOST, "an acknowledged decision differs from its record"),
        (CHANGED, "a received outcome differs from the topic"),
        (DUPLICATED, "two submissions of one operation received duplicate=False"),
        (LOST, "a subscriber missed an applied outcome"),
        (DUPLICATED, "a subscriber received one operation with two sequences"),
        (DUPLICATED, "a subscriber received a historical outcome"),
        (CHANGED, "a fact differs from the outcomes"),
        (LOST, "a fact is missing"),
        (LOST, "an event is missing"),
        (DUPLICATED, "a ledger entry is wrong"),
        (INCONSISTENT, "a balance is wrong"),
        (INCONSISTENT, "a payout differs from the outcomes"),
        (INCONSISTENT, "an order differs from the outcomes"),
        (INCONSISTENT, "a count of slots in use is wrong"),
        (CHANGED, "one sequence has two different values"),
        (OUT_OF_ORDER, "a sequence was skipped"),
    }


def _corrupt_journals(directory):
    decision = next(read_entries(directory, "*.acknowledged"))
    outcome = next(read_entries(directory, "*.received"))
    unsent_decision = decision | {"metadata": {"submission_id": "none"}}
    altered_decision = decision | {"capacity": 1000}
    journal.append_entries(directory / "corrupt.acknowledged", [unsent_decision, altered_decision])
    journal.append_entries(
        directory / "corrupt.received", [outcome, [*outcome[:4], "rejected", *outcome[5:]]]
    )
    _, *calls = read_entries(directory, "*.calls")
    (directory / "g-member.calls").unlink()
    journal.append_entries(directory / "g-member.calls", [*calls, [0, 10**6, *calls[0][2:]]])


def _journal_historical_calls(harness):
    record_outcome = create_recording_handler(harness.directory, "g", "corrupt")
    for outcome in harness.ns.read_outcomes():
        if outcome.historical and outcome.status == "applied" and not outcome.duplicate:
            record_outcome(outcome)


def _corrupt_rows(ns):
    ns.execute_sql("UPDATE fact_rows SET status = 'rejected' WHERE status = 'stale'")
    ns.execute_sql("DELETE FROM fact_rows WHERE action = 'F-ARRIVE'")
    ns.execute_sql("DELETE FROM fact_rows WHERE action = 'PAYOUT-FAILED'")
    ns.execute_sql(
        "UPDATE fact_rows SET postings = json_build_array(postings -> 0, postings -> 0) "
        "WHERE action = 'F-SUBMIT' AND postings IS NOT NULL"
    )
    ns.execute_sql("UPDATE balance_rows SET balance = balance + 1")
    ns.execute_sql("UPDATE order_rows SET open_hold = open_hold + 1")
    ns.execute_sql("UPDATE resource_rows SET occupied = occupied + 100")


def _corrupt_outcomes(ns):
    first = reference_avro.read("outcome", ns.read_outcome_values(0)[0], version=2)
    changes = {"detail": "Something else."}, {"sequence": 10**4}
    publish_outcome_values(
        ns, 0, [reference_avro.write("outcome", first | change, version=2) for change in changes]
    )
