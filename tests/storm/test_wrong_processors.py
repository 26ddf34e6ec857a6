"""Mutation tests: the storm's auditor must detect each faulty processor."""

from contextlib import suppress

import pytest
from sqlalchemy import text

from orderlane.projector.rules import capacity_guards, ledger, money_guards, operations
from orderlane.projector.writer import batch_writer
from orderlane.schemas.messages import terms
from orderlane.streams.kafka.writer import LogWriter
from orderlane.streams.processor import restore
from tests.integration.projector.writer import test_wrong_processors as matrix
from tests.storm.audit.report import CHANGED, DUPLICATED, INCONSISTENT, LOST
from tests.support.decisions import (
    HAPPY_PATH,
    MERCHANT_ACTIONS,
    build_charge,
    build_decision,
    build_decisions,
    set_courier,
    set_merchant,
)
from tests.support.fault_injection import drop_namespace_schema

TENANT = {"tenant": "default"}


def test_a_skipped_record_is_detected(harness):
    def skip_record(_, batches):
        for batch in batches:
            batch.next_offset = max(
                [batch.next_offset, *(entry.offset + 1 for entry in batch.entries)]
            )
            batch.entries = [entry for entry in batch.entries if entry.offset != 2]

    with batch_writer.BEFORE_WRITE.inject(skip_record):
        harness.submit_and_process(build_decisions(MERCHANT_ACTIONS, **TENANT), wait=False)

    assert "a record has no outcome" in harness.run_audit().get_problems(LOST)


def test_a_duplicated_refund_is_detected(harness):
    def delete_refund(connection, _):
        connection.execute(text("DELETE FROM fact_rows WHERE action = 'REFUND'"))
        connection.execute(text("UPDATE order_rows SET refunded = 0, version = 11"))

    refund = build_decision("REFUND", **TENANT)
    harness.submit_and_process(
        [set_courier(**TENANT), *build_decisions(HAPPY_PATH, **TENANT), refund]
    )

    with batch_writer.BEFORE_WRITE.inject(delete_refund):
        harness.submit_and_process([refund])
    harness.run_subscriber()

    assert harness.run_audit().get_problems(DUPLICATED) >= {
        "an operation was decided twice",
        "two submissions of one operation received duplicate=False",
        "a subscriber received one operation with two sequences",
    }


def test_an_outcome_that_changes_after_a_restore_is_detected(harness, monkeypatch):
    harness.submit_and_process(
        [set_merchant(0, **TENANT), *build_decisions(MERCHANT_ACTIONS[:2], **TENANT)]
    )
    drop_namespace_schema(harness.ns)
    harness.ns.init()
    monkeypatch.setattr(capacity_guards, "check_merchant_capacity", lambda merchant: None)
    monkeypatch.setattr(restore.Restorer, "is_done", True)

    harness.ns.process()

    assert harness.run_audit().get_problems(CHANGED) == {
        "one sequence has two different values",
        "a fact differs from the outcomes",
    }


def test_exceeded_capacity_is_detected_although_facts_and_outcomes_match(harness, monkeypatch):
    monkeypatch.setattr(capacity_guards, "check_merchant_capacity", lambda merchant: None)

    harness.submit_and_process(
        [set_merchant(0, **TENANT), *build_decisions(MERCHANT_ACTIONS[:2], **TENANT)], wait=False
    )

    assert harness.run_audit().findings == {
        (INCONSISTENT, "a reservation exceeded the capacity"): 1
    }


def test_wrong_money_rules_are_detected_although_facts_and_outcomes_match(harness, monkeypatch):
    def round_down(charge, goods):
        return charge.amount or goods * charge.rate_bps // 10_000

    def post_late(batch, lane, fact, *parties):
        ledger.post_transfers(batch, lane, fact, *parties)
        fact.posted_at += 1

    monkeypatch.setattr(terms, "compute_charge_amount", round_down)
    monkeypatch.setattr(money_guards, "check_party_action", lambda *_: None)
    monkeypatch.setattr(money_guards, "check_money_action", lambda *_: None)
    monkeypatch.setattr(operations, "post_transfers", post_late)
    submit, *steps = build_decisions(HAPPY_PATH, **TENANT)
    commission = build_charge("merchant", "platform", rate_bps=2502)
    decisions = [
        set_courier(**TENANT),
        submit | {"charges": [commission]},
        *steps,
        build_decision("REFUND", amount=3400, **TENANT),
        build_decision("PAYOUT", None, courier_id="c", currency="EUR", amount=400, **TENANT),
    ]

    harness.submit_and_process(decisions, wait=False)

    assert harness.run_audit().get_problems(INCONSISTENT) >= {
        "an outcome has the wrong postings",
        "an outcome has the wrong posted_at",
        "an illegal amount was applied",
        "an illegal payout was applied",
        "a balance is wrong",
    }


def test_outcomes_published_without_a_commit_are_detected(harness):
    """The audit must run before a correct processor restores from the uncommitted outcomes."""
    writer = LogWriter(harness.ns.settings, harness.ns.settings.outcomes_topic)

    def publish_and_exit(outcome_batches):
        for batch in outcome_batches:
            writer.write(batch.kafka_partition, batch.outcomes)
        assert writer.drain(60) == 0
        if any(batch.last_sequence > 1 for batch in outcome_batches):
            raise SystemExit

    with batch_writer.BEFORE_COMMIT.inject(publish_and_exit), suppress(SystemExit):
        harness.submit_and_process(build_decisions(MERCHANT_ACTIONS, **TENANT), wait=False)

    assert "a fact is missing" in harness.run_audit().get_problems(LOST)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mutation", "finding"),
    [
        ("storing_the_offset_outside_the_transaction", (LOST, "a record has no outcome")),
        ("committing_without_a_fence", (CHANGED, "one sequence has two different values")),
        ("a_capacity_entry_for_a_proposal", (INCONSISTENT, "a capacity entry is wrong")),
    ],
)
def test_the_auditor_detects_the_mutations_of_the_transition_matrix(
    harness, monkeypatch, mutation, finding
):
    getattr(matrix, f"test_{mutation}_is_detected")(harness.ns, monkeypatch)

    assert finding in harness.run_audit().findings
