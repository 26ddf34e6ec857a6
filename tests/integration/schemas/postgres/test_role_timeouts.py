"""The timeouts that an administrator sets on a role do not abort long-running operations."""

import time

import pytest
from sqlalchemy import text

from orderlane import streams
from orderlane.projector.storage.database import Database
from orderlane.streams.admin import rebuild
from tests.support.decisions import build_decision
from tests.support.deployment import wait_until
from tests.support.postgres_faults import create_role, create_trigger

pytestmark = pytest.mark.single_server

TIMEOUT_SECONDS = 1
TIMEOUTS = (
    "statement_timeout",
    "idle_in_transaction_session_timeout",
    "idle_session_timeout",
    "transaction_timeout",
)
DELAY_SECONDS = 1.2 * TIMEOUT_SECONDS


@pytest.fixture
def settings(ns):
    """Provides settings for a role that has every timeout that this server version supports."""
    settings = create_role(ns, "IN ROLE orderlane")
    for (name,) in ns.execute_sql(
        "SELECT name FROM pg_settings WHERE name = ANY(%s)", list(TIMEOUTS)
    ):
        ns.execute_sql(f"ALTER ROLE {ns.name} SET {name} = '{TIMEOUT_SECONDS}s'")
    return settings


def test_a_transaction_disables_each_timeout_and_restores_it(ns, settings):
    with Database(settings.database, ns.name) as database, database.snapshot() as connection:
        connection.execute(text(f"SELECT pg_sleep({DELAY_SECONDS})"))
        time.sleep(DELAY_SECONDS)
        # A pooler would leak a session-level setting to another client.
        driver = connection.connection.driver_connection
        driver.commit()
        assert driver.execute("SHOW statement_timeout").fetchone() == (f"{TIMEOUT_SECONDS}s",)


def test_a_long_rebuild_finishes(ns, settings, monkeypatch):
    ns.send_and_process([build_decision("F-SUBMIT")])
    run_in_parallel = rebuild.run_in_parallel
    monkeypatch.setattr(
        rebuild,
        "run_in_parallel",
        lambda *args: time.sleep(DELAY_SECONDS) or run_in_parallel(*args),
    )

    assert streams.rebuild(settings=settings).passed


@pytest.mark.slow
def test_a_long_batch_commits(ns, settings, caplog):
    create_trigger(ns, "order_rows", f"PERFORM pg_sleep({DELAY_SECONDS})")
    ns.send([build_decision("F-SUBMIT")])

    with ns.run_worker_thread(settings=settings):
        wait_until(lambda: ns.read_outcomes() or "timeout" in caplog.text)

    assert [outcome.status for outcome in ns.read_outcomes()] == ["applied"]


@pytest.mark.slow
@pytest.mark.parametrize("command", ["init", "verify", "replay"])
def test_a_command_with_a_long_statement_finishes(ns, settings, command):
    ns.send_and_process([build_decision("F-SUBMIT")])
    environment = ns.environment | {"ORDERLANE_DATABASE": settings.database}

    with ns.connect() as connection, connection.transaction():
        connection.execute("LOCK partitions, fact_rows")
        child = ns.start_process(command, env=environment)
        wait_until(lambda: ns.execute_sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
        time.sleep(DELAY_SECONDS)

    assert child.wait(90) == 0
