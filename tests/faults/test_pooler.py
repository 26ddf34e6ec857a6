"""Every PostgreSQL client works through PgBouncer in transaction mode."""

import signal
from dataclasses import replace

import psycopg
import pytest
from sqlalchemy import create_engine

from orderlane import streams
from tests.support.baseline import assert_matches_fault_free_run
from tests.support.command_line import run_cli_commands
from tests.support.decisions import build_decision
from tests.support.fault_injection import (
    delete_records,
    drop_namespace_schema,
    read_projected_rows,
    recreate_topic,
)
from tests.support.history import LANES, run_first_phase, run_second_phase
from tests.support.outbox.helpers import deduplicate_ids, extract_operation_ids, read_logged_ids
from tests.support.pgbouncer import run_pgbouncer
from tests.support.processors import Processor
from tests.support.traffic import generate_mixed_traffic, take_decisions

pytestmark = pytest.mark.slow


@pytest.fixture
def pooled_ns(empty_ns, tmp_path):
    with run_pgbouncer(empty_ns.settings.database, tmp_path) as url:
        empty_ns.settings = replace(empty_ns.settings, database=url)
        yield empty_ns


def confirm_always(_):
    return True


def test_the_pooler_discards_session_state(pooled_ns):
    with psycopg.connect(pooled_ns.settings.database, autocommit=True) as connection:
        connection.execute("PREPARE kept AS SELECT 1")
        with pytest.raises(psycopg.errors.InvalidSqlStatementName):
            connection.execute("EXECUTE kept")


def test_concurrent_inits_beyond_the_pool_size_all_succeed(pooled_ns):
    results = run_cli_commands(pooled_ns, [("init", "--partitions", "2")] * 8)

    assert [(result.returncode, result.stderr) for result in results] == [(0, "")] * 8
    assert sum("is created" in result.stdout for result in results) == 1


def test_two_workers_apply_a_backlog_with_no_retry(pooled_ns):
    pooled_ns.init()
    pooled_ns.send(decisions := take_decisions(generate_mixed_traffic(), 5000))

    processor = Processor(pooled_ns, "--workers", "2", "--partitions", "0-1", lease_seconds=600)
    pooled_ns.wait_until_idle()

    assert processor.terminate() == 0
    assert "retrying" not in processor.log
    assert_matches_fault_free_run(pooled_ns, decisions)


@pytest.mark.parametrize(
    ("point", "signal_name"), [("inside_copy", "SIGSTOP"), ("before_commit", "SIGKILL")]
)
def test_an_owner_that_is_suspended_or_killed_in_a_transaction_is_replaced(
    pooled_ns, point, signal_name
):
    pooled_ns.init()
    pooled_ns.send(decisions := take_decisions(generate_mixed_traffic(), 1000))
    processor = Processor(
        pooled_ns, "--partitions", "0-1", lease_seconds=1, interrupt=(point, signal_name)
    )
    processor.wait_for_interruption()

    pooled_ns.process()

    if signal_name == "SIGSTOP":
        processor.child.send_signal(signal.SIGCONT)
        processor.wait_for_log("retrying")
        assert processor.terminate() == 0
    assert_matches_fault_free_run(pooled_ns, decisions)


def test_restore_repair_resume_resend_and_cleanup_work(pooled_ns):
    ns = pooled_ns
    ns.init()
    run_first_phase(ns)
    run_second_phase(ns)
    rows_before = read_projected_rows(ns)

    drop_namespace_schema(ns)
    ns.init()
    ns.process()
    assert read_projected_rows(ns) == rows_before

    ns.execute_sql("UPDATE order_rows SET open_hold = 1 WHERE order_id = 'partial'")
    assert len(streams.rebuild(repair=True, settings=ns.settings).repaired) == 2
    assert read_projected_rows(ns) == rows_before

    with ns.run_worker_thread():
        dead_letters = streams.dead_letters(resend=True, settings=ns.settings)
        assert "resent" in [dead_letter.standing for dead_letter in dead_letters]
        assert list(streams.pending(settings=ns.settings))
        assert streams.resume(all=True, settings=ns.settings)
        for tenant in "default", "other":
            assert streams.watermark(tenant, settings=ns.settings)
            cleanup_result = streams.cleanup(
                tenant, all=True, confirm=confirm_always, settings=ns.settings
            )
            assert cleanup_result.verification.passed
    ns.process()
    ns.assert_consistent(ready=True)


def test_skip_and_adopt_work(pooled_ns):
    ns, topic = pooled_ns, pooled_ns.settings.decisions_topic
    ns.init()
    ns.process()
    ns.send([build_decision("F-SUBMIT", name, LANES[0]) for name in ("lost", "kept")])
    delete_records(ns, topic, 0, 2)

    streams.skip(0, confirm=confirm_always, settings=ns.settings)
    ns.process()
    recreate_topic(ns, topic)
    streams.adopt(confirm=confirm_always, settings=ns.settings)
    ns.send([build_decision("F-SUBMIT", "new", LANES[0])])
    ns.process()

    assert ns.execute_sql("SELECT order_id FROM orders ORDER BY 1") == [("kept",), ("new",)]


def test_clients_share_an_outbox_and_send_only_committed_decisions(pooled_ns):
    ns, decisions = pooled_ns, take_decisions(generate_mixed_traffic(), 300)
    ns.init()
    settings = replace(ns.settings, outbox=ns.settings.database)
    url = settings.outbox.replace("postgresql:", "postgresql+psycopg:")
    engine = create_engine(url, connect_args={"prepare_threshold": None})

    with (
        ns.run_worker_thread(),
        streams.Client(settings) as first_client,
        streams.Client(settings) as second_client,
    ):
        receipts = [
            (first_client, second_client)[index % 2].submit(decision)
            for index, decision in enumerate(decisions[:200])
        ]
        with engine.connect() as connection:
            first_client.submit(build_decision("F-SUBMIT", "undone"), connection=connection)
            connection.rollback()
            receipts += second_client.submit_all(decisions[200:], connection=connection)
            connection.commit()
        assert [receipt.outcome(90).operation_id for receipt in receipts] == extract_operation_ids(
            decisions
        )
        ns.wait_until_idle()
    engine.dispose()

    assert sorted(deduplicate_ids(read_logged_ids(ns))) == sorted(
        deduplicate_ids(extract_operation_ids(decisions))
    )
    assert_matches_fault_free_run(ns, decisions)
