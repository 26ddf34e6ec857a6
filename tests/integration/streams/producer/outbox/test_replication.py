"""A PostgreSQL outbox works in a database whose tables are all published."""

import psycopg
import pytest

from orderlane.streams import Outbox
from orderlane.streams.producer import session
from tests.support.deployment import wait_until
from tests.support.outbox.helpers import build_unique_orders, extract_operation_ids, read_logged_ids
from tests.support.outbox.sql import execute_sql, on_postgresql
from tests.support.releases import read_fixture

pytestmark = [pytest.mark.single_server, on_postgresql]


@pytest.fixture
def publication(settings):
    execute_sql(settings, "CREATE PUBLICATION p FOR ALL TABLES")
    yield
    execute_sql(settings, "DROP PUBLICATION p")


def load_released_outbox(shared_ns):
    shared_ns.execute_sql(read_fixture("v0.1", "postgresql_outbox", shared_ns.name)["script"])


def list_tables_without_replica_identity(settings):
    return execute_sql(
        settings,
        """SELECT relname FROM pg_class
        WHERE relnamespace = '{schema}'::regnamespace AND relkind = 'r' AND relreplident <> 'f'
            AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = pg_class.oid AND indisprimary)""",
    )


@pytest.mark.parametrize("is_released", [False, True])
def test_clients_send_and_notify_each_other_under_a_publication(
    sessions, shared_ns, settings, publication, create_client, lane, is_released
):
    if is_released:
        load_released_outbox(shared_ns)
    with Outbox(settings) as outbox:
        outbox.adopt()
    follower, decisions = create_client(), build_unique_orders(2, lane)
    sessions[0].storage.acquire_lease = lambda: False
    leader = create_client()

    for receipt in follower.submit_all(decisions):
        receipt.sent()

    assert (leader.failure, read_logged_ids(shared_ns, lane)) == (
        None,
        extract_operation_ids(decisions),
    )
    assert list_tables_without_replica_identity(settings) == []
    assert execute_sql(settings, "SELECT format FROM {leader}") == [(2,)], "0.1 must still open it"


def test_an_upgrade_that_cannot_get_its_lock_is_logged_and_retried(
    shared_ns, settings, create_client, monkeypatch, caplog
):
    monkeypatch.setattr(session, "UPGRADE_RETRY_SECONDS", 0)
    load_released_outbox(shared_ns)
    with Outbox(settings) as outbox:
        outbox.adopt()

    with psycopg.connect(settings.outbox) as backup:
        backup.execute(f'SELECT FROM "{shared_ns.name}.outbox".notices')
        create_client()
        assert "REPLICA IDENTITY FULL" in caplog.text

    wait_until(lambda: not list_tables_without_replica_identity(settings))
