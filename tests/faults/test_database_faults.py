"""A database that cannot accept a batch stalls the processor, and no record is marked failed."""

import secrets
import time
from contextlib import contextmanager
from dataclasses import replace

import pytest

from orderlane.streams.processor import ownership
from tests.support.baseline import assert_matches_fault_free_run
from tests.support.deployment import wait_until
from tests.support.monitoring import Endpoint
from tests.support.traffic import generate_mixed_traffic, take_decisions

pytestmark = pytest.mark.slow

POLL_SECONDS = 6
"""The minimum `max.poll.interval.ms` that the session timeout allows. The default is 5 minutes."""


@contextmanager
def stop_postgres(ns):
    ns.servers.postgres.stop()
    try:
        yield "PostgreSQL"
    finally:
        ns.servers.postgres.start()


@contextmanager
def set_read_only(ns):
    """Simulates a provider's response to a nearly full disk, in both open and new sessions."""
    ns.execute_sql("ALTER SYSTEM SET default_transaction_read_only = on")
    try:
        ns.execute_sql("SELECT pg_reload_conf()")
        wait_until(lambda: ns.execute_sql("SHOW transaction_read_only") == [("on",)])
        yield "read-only"
    finally:
        ns.execute_sql("ALTER SYSTEM RESET default_transaction_read_only")
        ns.execute_sql("SELECT pg_reload_conf()")
        wait_until(lambda: ns.execute_sql("SHOW transaction_read_only") == [("off",)])


def create_revocation(privilege, table):
    @contextmanager
    def revoke_privilege(ns):
        ns.execute_sql(f"REVOKE {privilege} ON {table} FROM {ns.name}")
        yield "permission denied"
        ns.execute_sql(f"GRANT {privilege} ON {table} TO {ns.name}")

    return revoke_privilege


@contextmanager
def lock_fact_rows(ns):
    with ns.connect() as connection, connection.transaction():
        connection.execute("LOCK fact_rows IN EXCLUSIVE MODE")
        yield "lock timeout"
        time.sleep(2 * POLL_SECONDS)


DATABASE_FAULTS = {
    "stopped": stop_postgres,
    "read-only": set_read_only,
    "no insert of facts": create_revocation("INSERT", "fact_rows"),
    "no update of orders": create_revocation("UPDATE", "order_rows"),
    "locked": lock_fact_rows,
}


@pytest.fixture
def settings(ns):
    """Returns settings for a non-superuser role, whose privileges can be revoked."""
    role, password = ns.name, secrets.token_hex(8)
    ns.execute_sql(f"""
        CREATE ROLE {role} LOGIN PASSWORD '{password}';
        GRANT USAGE ON SCHEMA {ns.name} TO {role};
        GRANT ALL ON ALL TABLES IN SCHEMA {ns.name} TO {role}
    """)
    server = ns.settings.database.partition("@")[2]
    return replace(ns.settings, database=f"postgresql://{role}:{password}@{server}")


@pytest.fixture(autouse=True)
def short_poll_interval(monkeypatch):
    create_consumer = ownership.create_group_consumer
    overrides = {"max.poll.interval.ms": POLL_SECONDS * 1000}
    monkeypatch.setattr(
        ownership,
        "create_group_consumer",
        lambda config, properties: create_consumer(config, properties | overrides),
    )


@pytest.mark.parametrize("inject_fault", DATABASE_FAULTS.values(), ids=DATABASE_FAULTS)
def test_the_processor_stalls_without_failing_a_record_and_recovers(
    ns, settings, inject_fault, tmp_path
):
    decisions, endpoint = (
        take_decisions(generate_mixed_traffic(), 1000),
        Endpoint(tmp_path / "port"),
    )

    with ns.run_worker_thread(partitions=None, settings=settings, metrics_port=endpoint.port):
        ns.send(decisions[:500])
        ns.wait_until_idle()
        with inject_fault(ns) as cause:
            ns.send(decisions[500:])
            endpoint.wait_for_health("stalled", cause)
            wait_until(lambda: endpoint.read_total("retries_total") >= 3)
        ns.wait_until_idle()
        endpoint.wait_for_health("idle")

    assert {outcome.status for outcome in ns.read_outcomes()}.isdisjoint({"parked", "dead_letter"})
    assert_matches_fault_free_run(ns, decisions)
