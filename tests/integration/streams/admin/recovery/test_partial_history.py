"""`verify` and `replay` on histories that the current rows or logs do not fully describe."""

import pytest

from orderlane import streams
from tests.support.corruption import collect_findings, restore_tables_on_exit
from tests.support.decisions import build_decision, build_decisions
from tests.support.fault_injection import delete_records, recreate_topic
from tests.support.history import LANES, park_decisions, run_first_phase, run_second_phase
from tests.support.lifecycles import apply_replacements, install_lifecycle_text

LANE = LANES[0]
# SEND's effects have no net result, so a replacement without those effects removes this file from
# the catalog.
ERRAND = """
name = "errand"

[states]
open = { cleanup = "DROP" }
sent = { cleanup = "DROP" }
done = { terminal = true }

[edges]
OPEN = { to = "open", effects = ["hold", "reserve_merchant"] }
SEND = { from = ["open"], to = "sent", effects = ["free_merchant", "reserve_merchant"] }

[edges.DROP]
from = ["open", "sent"]
to = "done"
effects = ["release_hold", "free_merchant"]
overtakes = true
"""


@pytest.mark.slow
def test_effects_are_checked_against_every_previously_active_lifecycle(ns, tmp_path):
    install_lifecycle_text(ns, ERRAND, tmp_path)
    root_decision = build_decision("F-SUBMIT", lane=LANE, lifecycle="errand") | {"action": "OPEN"}
    ns.send_and_process([root_decision, *build_decisions(["SEND"], lane=LANE)])
    install_lifecycle_text(
        ns, apply_replacements(ERRAND, ('["free_merchant", "reserve_merchant"]', "[]")), tmp_path
    )
    ns.send_and_process([build_decision("DROP", lane=LANE, operation_id="drop")])

    assert ns.execute_sql("SELECT merchant_delta FROM fact_rows WHERE action = 'SEND'") == [(0,)]
    assert ns.execute_sql("SELECT DISTINCT cardinality(lifecycles) FROM configurations") == [(2,)]
    assert collect_findings(ns) == ([], [])

    ns.execute_sql("UPDATE fact_rows SET courier_delta = 0 WHERE action = 'DROP'")
    assert [finding.operation_id for finding in collect_findings(ns)[1]] == ["drop"]


@pytest.mark.slow
def test_only_an_executed_resume_changes_the_expected_entered_at(ns):
    ns.send_and_process([build_decision("F-SUBMIT", lane=LANE)])
    park_decisions(ns, [build_decision("F-MERCHANT-ACCEPT", lane=LANE, operation_id="parked")])
    with ns.run_worker_thread():
        ns.execute_sql("UPDATE order_rows SET open_hold = open_hold + 1")
        streams.resume("parked", settings=ns.settings)
        ns.execute_sql("UPDATE order_rows SET open_hold = open_hold - 1")
        assert [outcome.reason for outcome in ns.read_outcomes(control=True) if outcome.reason] == [
            "no_proof"
        ]
        assert collect_findings(ns) == ([], [])
        streams.resume("parked", settings=ns.settings)
    assert collect_findings(ns) == ([], [])

    with restore_tables_on_exit(ns, "order_rows"):
        ns.execute_sql(
            "UPDATE order_rows SET entered_at = (SELECT max(recorded_at) FROM fact_rows)"
        )
        [finding] = collect_findings(ns)[1]
        assert finding.problem.startswith("order 'o' in tenant 'default'")

    topic = ns.settings.decisions_topic
    delete_records(ns, topic, 0, ns.cluster.get_end_offset(topic, 0))
    assert collect_findings(ns) == ([], [])


@pytest.mark.slow
def test_an_offset_reset_in_a_later_generation_produces_no_finding(ns):
    run_first_phase(ns)
    recreate_topic(ns, ns.settings.outcomes_topic)
    streams.adopt(confirm=lambda plan: True, settings=ns.settings)
    run_second_phase(ns)
    assert collect_findings(ns) == ([], [])

    ns.execute_sql("UPDATE partitions SET next_offset = 0")
    ns.process()

    assert collect_findings(ns) == ([], [])
    assert streams.replay(from_offset=30, settings=ns.settings).findings == []
