"""A restore and a rebuild derive the published postings and posting times, or halt."""

import pytest

from orderlane import streams
from orderlane.schemas.codecs.records import encode_control
from orderlane.schemas.errors import OrderlaneError
from orderlane.schemas.messages import terms
from orderlane.schemas.messages.control import RESUME, Directive
from orderlane.schemas.outcome import CONTROL
from orderlane.streams.processor import restore
from tests.support.decisions import HAPPY_PATH, build_decision, build_decisions, set_courier
from tests.support.fault_injection import (
    drop_namespace_schema,
    read_outcome_end_offsets,
    read_projected_rows,
)
from tests.support.history import COMMISSION, park_decisions


def round_down(charge, goods):
    return charge.amount or goods * charge.rate_bps // 10_000


def send_commissioned_order(ns):
    """Sends an order whose commission is 12.5% of 3,100, which is 387.5 before rounding."""
    ns.send(
        [
            set_courier(),
            build_decision("F-SUBMIT", charges=[COMMISSION]),
            *build_decisions(HAPPY_PATH[1:-1]),
            build_decision("F-SETTLE", operation_id="settlement"),
        ]
    )


def test_a_changed_rounding_rule_halts_a_rebuild_and_a_restore(empty_ns, monkeypatch):
    ns = empty_ns
    ns.init(1)
    send_commissioned_order(ns)
    ns.process()
    state_before = read_projected_rows(ns), read_outcome_end_offsets(ns)
    message = (
        r"operation 'settlement'.* cannot be reproduced: derived the postings "
        r"\[.*merchant m 2713, .*platform 287\], expected \[.*merchant m 2712, .*platform 288\]"
    )

    with monkeypatch.context() as patches:
        patches.setattr(terms, "compute_charge_amount", round_down)
        with pytest.raises(OrderlaneError, match=message):
            streams.rebuild(repair=True, settings=ns.settings)
        assert (read_projected_rows(ns), read_outcome_end_offsets(ns)) == state_before
        assert ns.execute_sql("TABLE replaced_rows") == []

        drop_namespace_schema(ns)
        ns.init(1)
        empty_rows = read_projected_rows(ns)
        with pytest.raises(OrderlaneError, match=message):
            ns.process()
        assert read_projected_rows(ns) == empty_rows
        assert read_outcome_end_offsets(ns) == state_before[1]

    ns.process()
    assert (read_projected_rows(ns), read_outcome_end_offsets(ns)) == state_before


def test_verify_reports_postings_that_a_changed_rounding_rule_wrote(empty_ns, monkeypatch):
    ns = empty_ns
    ns.init(1)
    send_commissioned_order(ns)
    # The patch remains active, so a `verify` that shared the arithmetic would pass.
    monkeypatch.setattr(terms, "compute_charge_amount", round_down)
    ns.process()

    findings = streams.verify(settings=ns.settings).findings

    assert {(finding.rule, finding.name) for finding in findings} == {
        ("ledger", "settlement"),
        ("balance", "m"),
        ("balance", "platform"),
    }
    actual, expected = findings[0].problem.split(", expected ")
    assert ('"merchant",2713' in actual, '"merchant",2712' in expected) == (True, True)
    assert streams.replay(settings=ns.settings).passed


@pytest.mark.parametrize("outcome_version", [1, 2])
@pytest.mark.slow
def test_a_resumed_operation_is_posted_at_the_log_time_of_the_resume(
    empty_ns, monkeypatch, outcome_version
):
    ns = empty_ns
    streams.init(1, outcome_version=outcome_version, settings=ns.settings)
    ns.partitions = range(1)
    ns.send_and_process([set_courier(), *build_decisions(HAPPY_PATH[:-2])])
    park_decisions(ns, [build_decision(action, operation_id=action) for action in HAPPY_PATH[-2:]])
    ns.produce(0, [encode_control(Directive("default", "mitte", "F-PAY-OK", RESUME))])
    ns.process()

    *_, capture, settlement, resume = ns.read_outcomes(control=True)
    assert (resume.status, resume.action, resume.reason) == (CONTROL, RESUME, None)
    assert ns.execute_sql("""
        SELECT DISTINCT operation_id, posted_at, recorded_at < posted_at FROM ledger_entries
        WHERE kind <> 'hold' ORDER BY 1
    """) == [("F-PAY-OK", resume.at, True), ("F-SETTLE", resume.at, True)]
    published_time = resume.at if outcome_version == 2 else None
    assert (capture.posted_at, settlement.posted_at) == (published_time, published_time)
    ns.assert_consistent()
    # With a batch size of 1, the RESUME is not in the batch of the outcomes that it caused.
    for batch_size in restore.MAX_BATCH, 1:
        monkeypatch.setattr(restore, "MAX_BATCH", batch_size)
        assert streams.rebuild(settings=ns.settings).differences == []

    ns.execute_sql("UPDATE fact_rows SET posted_at = posted_at + 1 WHERE action = 'F-SETTLE'")
    ns.execute_sql("UPDATE partitions SET last_posted_at = last_posted_at + 1")
    findings = streams.replay(settings=ns.settings).findings
    assert [(finding.operation_id, "posted_at" in finding.problem) for finding in findings] == [
        ("F-SETTLE", True)
    ]
