"""An emptied database is restored from Kafka without publishing any new outcome."""

import pytest

from orderlane import streams
from orderlane.projector.rules import capacity_guards, money_guards
from orderlane.streams.processor import restore
from tests.support.decisions import build_decision
from tests.support.deployment import wait_until
from tests.support.fault_injection import (
    drop_namespace_schema,
    load_sql_dump,
    read_outcome_end_offsets,
    read_projected_rows,
    read_stored_halts,
)
from tests.support.history import LANES, run_first_phase


def test_the_history_contains_every_kind_of_outcome(populated_ns):
    ns = populated_ns

    assert {
        (outcome.status, outcome.reason, outcome.duplicate) for outcome in ns.read_outcomes()
    } >= {
        ("applied", None, False),
        ("applied", None, True),
        ("stale", None, False),
        ("rejected", "operation_conflict", False),
        ("rejected", "expired", False),
        ("rejected", "merchant_full", False),
        ("waiting", "unknown_order", False),
        ("waiting", "unknown_order", True),
        ("parked", None, False),
        ("parked", "blocked", False),
        ("parked", "blocked", True),
        ("dead_letter", "wrong_partition", False),
    }
    assert ns.execute_sql(
        "SELECT DISTINCT order_id, status FROM operation_facts "
        "WHERE error_class = 'evidence' OR order_id = 'never' ORDER BY 1"
    ) == [("never", "rejected"), ("overtaken", "stale"), ("resumed", "applied")]
    ns.assert_consistent()


@pytest.mark.parametrize("batch", [restore.MAX_BATCH, pytest.param(1, marks=pytest.mark.slow), 7])
def test_an_empty_database_is_restored_to_the_same_rows(populated_ns, history, monkeypatch, batch):
    ns, rows_before = populated_ns, history.state
    monkeypatch.setattr(restore, "MAX_BATCH", batch)
    drop_namespace_schema(ns)

    ns.init()
    ns.process()

    assert (read_projected_rows(ns), read_outcome_end_offsets(ns)) == rows_before


def test_restore_preserves_a_rejection_that_the_current_rules_would_accept(
    populated_ns, history, monkeypatch
):
    ns, rows_before = populated_ns, history.state
    monkeypatch.setattr(capacity_guards, "check_merchant_capacity", lambda merchant: None)
    monkeypatch.setattr(money_guards, "check_money_action", lambda batch, decision, order: None)
    drop_namespace_schema(ns)

    ns.init()
    ns.process()

    assert (read_projected_rows(ns), read_outcome_end_offsets(ns)) == rows_before


def test_restore_preserves_effects_that_the_current_rules_would_reject(
    populated_ns, history, monkeypatch
):
    ns, rows_before = populated_ns, history.state
    monkeypatch.setattr(
        capacity_guards,
        "check_merchant_capacity",
        lambda merchant: capacity_guards.reject_at_capacity(merchant, 0),
    )
    drop_namespace_schema(ns)

    ns.init()
    ns.process()

    assert (read_projected_rows(ns), read_outcome_end_offsets(ns)) == rows_before


def test_a_running_processor_restores_a_dropped_schema(populated_ns, history):
    ns, rows_before = populated_ns, history.state
    with ns.run_worker_thread(lease_seconds=2):
        wait_until(lambda: all(partition.owner for partition in ns.get_status()))
        drop_namespace_schema(ns)
        ns.init()
        wait_until(lambda: read_projected_rows(ns) == rows_before[0] or read_stored_halts(ns))

    assert (read_projected_rows(ns), read_outcome_end_offsets(ns)) == rows_before


@pytest.mark.parametrize(("name", "outbox"), [("older", 0), ("older, with an outbox", 1)])
def test_an_older_dump_is_restored_to_the_same_rows(populated_ns, history, name, outbox):
    ns = populated_ns
    drop_namespace_schema(ns)
    load_sql_dump(ns, history.dumps[name])
    assert [(partition.outbox, partition.parked) for partition in ns.get_status()] == [
        (outbox, 6)
    ] * 2

    ns.process()

    assert (read_projected_rows(ns), read_outcome_end_offsets(ns)) == history.state


@pytest.mark.single_server
def test_a_running_processor_waits_until_a_dump_is_fully_loaded(populated_ns, history, caplog):
    ns, rows_before = populated_ns, history.state
    head, copy, tail = history.dumps["older"].partition(f"COPY {ns.name}.pending_rows")
    assert f"COPY {ns.name}.partitions" in head

    with ns.run_worker_thread(lease_seconds=2):
        wait_until(lambda: all(partition.owner for partition in ns.get_status()))
        drop_namespace_schema(ns)
        load_sql_dump(ns, head)
        caplog.clear()
        wait_until(lambda: caplog.text.count("is being loaded") > 1 or read_stored_halts(ns))
        assert read_stored_halts(ns) == {}
        load_sql_dump(ns, copy + tail.partition("\\unrestrict")[0])
        wait_until(lambda: read_projected_rows(ns) == rows_before[0] or read_stored_halts(ns))

    assert (read_projected_rows(ns), read_outcome_end_offsets(ns)) == rows_before


def test_restored_parked_and_waiting_operations_can_be_applied(ns):
    run_first_phase(ns)
    drop_namespace_schema(ns)
    ns.init()

    with ns.run_worker_thread():
        ns.wait_until_idle()
        streams.resume(all=True, settings=ns.settings)
        ns.send([build_decision("F-SUBMIT", "early", lane) for lane in LANES])
        ns.wait_until_idle()

    states = "SELECT DISTINCT order_id, state FROM orders WHERE order_id IN ('early', 'stuck')"
    assert sorted(ns.execute_sql(states)) == [("early", "ready"), ("stuck", "preparing")]
    ns.assert_consistent()
