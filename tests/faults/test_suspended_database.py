"""Each program reports an outage, with real timeouts, if PostgreSQL is suspended in a query."""

import signal
import subprocess

import pytest

from orderlane import streams
from tests.support.console import extract_text, run_console_server
from tests.support.decisions import build_decision
from tests.support.deployment import wait_until
from tests.support.policies.workers import Worker
from tests.support.postgres_faults import create_trigger, suspend_during_query, suspend_postgres
from tests.support.processors import Processor

pytestmark = pytest.mark.slow

TIMEOUT_MESSAGE = "PostgreSQL: no response from"
TIMEOUT_SECONDS = 45


def start_command(ns, name):
    return ns.start_process(name, stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize("name", ["verify", "rebuild"])
def test_a_command_exits_1(ns, name):
    with suspend_during_query(ns, "order_rows", lambda: start_command(ns, name)) as child:
        _, stderr = child.communicate(timeout=TIMEOUT_SECONDS)

    assert child.returncode == 1
    assert stderr.splitlines()[-1].startswith(f"orderlane: {TIMEOUT_MESSAGE}")
    assert "Traceback" not in stderr


def test_sigint_stops_a_rebuild_and_the_next_rebuild_drops_its_schema(ns):
    with suspend_during_query(ns, "order_rows", lambda: start_command(ns, "rebuild")) as child:
        child.send_signal(signal.SIGINT)
        # The timeout is below the response timeout, so only SIGINT can end the command.
        _, stderr = child.communicate(timeout=14)

    assert child.returncode in (130, -signal.SIGINT)
    assert "Traceback" not in stderr
    wait_until(lambda: not ns.execute_sql("SELECT 1 FROM pg_locks WHERE locktype = 'advisory'"))
    assert streams.rebuild(settings=ns.settings).passed
    assert (
        ns.execute_sql("SELECT 1 FROM pg_namespace WHERE nspname = %s", f"{ns.name}.rebuild") == []
    )


def test_a_single_worker_reports_the_timeout_during_copy_and_recovers(ns):
    create_trigger(ns, "order_rows", "PERFORM pg_sleep(2)")
    processor = Processor(ns, "--partitions", "0-1")
    ns.send([build_decision("F-SUBMIT")])
    wait_until(
        lambda: ns.execute_sql("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'")
    )

    with suspend_postgres(ns):
        wait_until(lambda: TIMEOUT_MESSAGE in processor.log, TIMEOUT_SECONDS)

    ns.wait_until_idle()
    assert processor.terminate() == 0
    assert [outcome.status for outcome in ns.read_outcomes()] == ["applied"]
    ns.assert_consistent()


def test_the_policies_report_the_timeout_and_recover(ns, tmp_path):
    worker = Worker(ns, tmp_path, "--timers")
    worker.wait_until(lambda: worker.partitions)

    with suspend_during_query(ns, "partitions"):
        wait_until(lambda: TIMEOUT_MESSAGE in worker.log, TIMEOUT_SECONDS)

    with ns.run_worker_thread():
        ns.send(
            [build_decision("F-SUBMIT", at="2020-01-01T00:00:00Z", deadline="2020-01-01T00:01:00Z")]
        )
        worker.wait_until(lambda: len(ns.read_outcomes()) > 1)
    assert worker.terminate() == 0


def test_the_console_reports_the_timeout_and_recovers(ns):
    with run_console_server(ns) as console:
        console.wait_for_text("No processor owns")
        with suspend_during_query(ns, "partitions"):
            wait_until(
                lambda: "PostgreSQL: " in extract_text(console.fetch_page("/")), TIMEOUT_SECONDS
            )
            assert console.get("/pending").status == 503

        console.wait_for_text("No processor owns")
        assert "No waiting or parked operations" in console.fetch_page("/pending")
