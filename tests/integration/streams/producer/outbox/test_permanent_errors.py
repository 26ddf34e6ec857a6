"""An outbox database error that is not an outage stops the client, which reports the cause."""

import pytest
from sqlalchemy import create_engine

from orderlane.schemas.errors import StorageError
from orderlane.streams.producer.outbox import leader
from orderlane.streams.producer.outbox.storage import Storage
from orderlane.streams.producer.outbox.transport import Destination
from tests.support.deployment import wait_until
from tests.support.outbox.helpers import build_unique_orders, extract_operation_ids, read_logged_ids
from tests.support.outbox.sql import create_trigger, execute_sql, on_both_databases, on_postgresql

pytestmark = pytest.mark.single_server


@on_both_databases
@pytest.mark.parametrize(
    ("operation", "table", "raises"),
    [
        ("UPDATE", "leader", True),
        ("UPDATE OF cluster", "leader", True),
        ("UPDATE", "leader", False),
        ("UPDATE OF cluster", "leader", False),
        ("UPDATE", "decisions", False),
        ("DELETE", "decisions", False),
    ],
)
def test_a_trigger_stops_the_client_and_the_row_stays(
    settings, create_client, outbox, lane, caplog, operation, table, raises
):
    client = create_client(should_retry=lambda *_: False)
    create_trigger(settings, operation, table, raises=raises)

    client.submit_all(build_unique_orders(1, lane))

    wait_until(lambda: "the client stopped" in caplog.text, 20)
    assert ("denied by policy" if raises else "skipped rows") in str(client.failure)
    assert table in str(client.failure)
    assert (outbox.count(), outbox.count(rejected=True)) == (1, 0)


@on_both_databases
def test_submit_raises_if_a_trigger_skips_the_insert(settings, create_client, lane):
    client, [decision] = create_client(), build_unique_orders(1, lane)
    create_trigger(settings, "INSERT", "decisions", raises=False)
    engine = create_engine(settings.outbox.replace("postgresql:", "postgresql+psycopg:"))

    with pytest.raises(StorageError, match="skipped rows in INSERT"):
        client.submit(decision)
    with engine.connect() as connection, pytest.raises(StorageError, match="skipped rows"):
        client.submit(decision, connection=connection)
    engine.dispose()


@on_both_databases
@pytest.mark.parametrize(("table", "column"), [("decisions", "size"), ("notices", "removed")])
def test_invalid_sql_is_reported_with_its_statement(settings, create_client, table, column):
    client = create_client()

    execute_sql(settings, f"ALTER TABLE {{{table}}} RENAME {column} TO renamed")

    message = str(wait_until(lambda: client.failure, 20))
    assert column in message and "in statement: SELECT" in message


@on_postgresql
def test_a_terminated_connection_is_retried(shared_ns, settings, create_client, lane, caplog):
    client, decisions = create_client(), build_unique_orders(1, lane)
    execute_sql(
        settings,
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
        "WHERE application_name = 'orderlane'",
    )
    wait_until(lambda: "outbox database error" in caplog.text, 20)

    client.submit(decisions[0]).sent()

    assert (client.failure, read_logged_ids(shared_ns, lane)) == (
        None,
        extract_operation_ids(decisions),
    )


@pytest.mark.parametrize(
    ("owner", "method_name"), [(Storage, "poll_status"), (Destination, "check_cluster_id")]
)
def test_a_persistent_outage_is_logged_repeatedly_and_rejects_no_row(
    create_client, outbox, lane, monkeypatch, caplog, owner, method_name
):
    def raise_injected_error(*_):
        raise StorageError("connection refused")

    monkeypatch.setattr(leader, "WARNING_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(leader, "IDLE_POLL_SECONDS", 0.01)
    monkeypatch.setattr(owner, method_name, raise_injected_error)
    client = create_client(should_retry=lambda *_: False)
    client.submit_all(build_unique_orders(1, lane))

    wait_until(lambda: caplog.text.count("connection refused") >= 3, 20)
    assert (client.failure, outbox.count()) == (None, 1)
