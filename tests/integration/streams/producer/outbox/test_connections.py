"""An insert takes one round trip, and does not wait for the leader's batch on PostgreSQL."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace

import psycopg
import pytest

from orderlane.schemas.errors import StorageError
from orderlane.schemas.postgres.pipeline import Pipeline
from orderlane.streams.producer.outbox import batch_connection, pacing
from orderlane.streams.producer.outbox.connection import PermanentStorageError
from orderlane.streams.producer.outbox.storage import Storage
from orderlane.streams.producer.outbox.tables import NewRow
from orderlane.streams.producer.sender import Position
from tests.support.deployment import wait_until
from tests.support.outbox.helpers import build_unique_orders, extract_operation_ids, read_logged_ids
from tests.support.outbox.sql import execute_sql, on_both_databases, on_postgresql
from tests.support.pgbouncer import run_pgbouncer
from tests.support.proxy import Proxy, receive_chunks

pytestmark = pytest.mark.single_server

ROWS = [NewRow(1, "lane", 1, b"x")]
READY_FOR_QUERY = b"Z\0\0\0\x05"


class RecordingProxy(Proxy):
    replies = b""

    def _pass_replies(self, server, client):
        with suppress(OSError):
            for data in receive_chunks(server):
                self.replies += data
                client.sendall(data)


@pytest.fixture(params=["direct", pytest.param("pooled", marks=pytest.mark.slow)])
def outbox_url(request, settings, tmp_path):
    if request.param == "direct":
        yield settings.outbox
    else:
        with run_pgbouncer(settings.outbox, tmp_path) as url:
            yield url


@pytest.fixture
def open_storage(request, settings):
    def open_and_track(url):
        storage = Storage(replace(settings, outbox=url))
        request.addfinalizer(storage.database.close)
        return storage

    return open_and_track


def create_commit_trigger(settings, body):
    """Runs the PL/pgSQL `body` during the commit of each inserted row."""
    execute_sql(
        settings,
        "CREATE FUNCTION {schema}.on_commit() RETURNS trigger LANGUAGE plpgsql "
        f"AS $$ BEGIN {body}; END $$",
        "CREATE CONSTRAINT TRIGGER on_commit AFTER INSERT ON {decisions} INITIALLY DEFERRED "
        "FOR EACH ROW EXECUTE FUNCTION {schema}.on_commit()",
    )


@on_postgresql
def test_an_insert_takes_one_round_trip(outbox_url, open_storage, outbox):
    with RecordingProxy(outbox_url) as proxy:
        storage = open_storage(proxy.url)
        storage.insert_rows(ROWS)
        proxy.replies = b""

        storage.insert_rows(ROWS)

        assert (proxy.replies.count(READY_FOR_QUERY), outbox.count()) == (1, 2)


@on_postgresql
def test_an_insert_overrides_unsafe_session_defaults(settings, storage, open_storage):
    options = "-csynchronous_commit=off -cdefault_transaction_isolation=serializable"
    create_commit_trigger(
        settings,
        "RAISE '%, %, %', current_setting('synchronous_commit'), "
        "current_setting('transaction_isolation'), current_setting('lock_timeout')",
    )

    with pytest.raises(StorageError, match="error: on, read committed, 15s"):
        open_storage(f"{settings.outbox}?options={options}").insert_rows(ROWS)


@on_postgresql
def test_a_failed_commit_raises_and_the_next_insert_succeeds(
    settings, outbox_url, open_storage, outbox
):
    storage = open_storage(outbox_url)
    create_commit_trigger(settings, "RAISE 'lock_timeout is %', current_setting('lock_timeout')")

    with pytest.raises(PermanentStorageError, match="lock_timeout is 15s, in statement: INSERT"):
        storage.insert_rows(ROWS)
    execute_sql(settings, "DROP TRIGGER on_commit ON {decisions}")
    storage.insert_rows(ROWS)

    assert outbox.count() == 1


@on_postgresql
def test_an_insert_after_an_interrupted_insert_succeeds(storage, monkeypatch):
    def raise_interrupt(_):
        raise KeyboardInterrupt

    storage.insert_rows(ROWS)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Pipeline, "_receive_results", raise_interrupt)
        storage.insert_rows(ROWS)

    storage.insert_rows([NewRow(2, "lane", 1, b"x")])

    assert storage.has_row(2, min_sequence=0)


@on_postgresql
def test_no_row_is_stored_if_a_trigger_skips_one_of_them(settings, storage, outbox):
    execute_sql(
        settings,
        "CREATE FUNCTION {schema}.skip_row() RETURNS trigger LANGUAGE plpgsql "
        "AS $$ BEGIN RETURN CASE WHEN NEW.lane <> 'skipped' THEN NEW END; END $$",
        "CREATE TRIGGER skip_row BEFORE INSERT ON {decisions} "
        "FOR EACH ROW EXECUTE FUNCTION {schema}.skip_row()",
    )

    with pytest.raises(PermanentStorageError):
        storage.insert_rows([*ROWS, NewRow(2, "skipped", 1, b"x")])

    assert outbox.count() == 0


@on_both_databases
def test_an_insert_cannot_join_the_threads_open_transaction(storage):
    with storage.database.transaction(), pytest.raises(StorageError, match="open transaction"):
        storage.insert_rows(ROWS)


@on_postgresql
def test_an_insert_does_not_wait_for_a_batch_on_the_dedicated_connection(
    settings, storage, outbox, monkeypatch
):
    monkeypatch.setattr(batch_connection, "RESERVATION_SECONDS", 600)
    storage.insert_rows(ROWS)
    storage.acquire_lease()
    storage.batch_connection.reserve_dedicated()
    [row] = storage.read_batch([])

    with closing(storage.batch_connection), ThreadPoolExecutor(1) as pool:
        with psycopg.connect(settings.outbox) as lock_holder:
            lock_holder.execute(f'SELECT FROM "{settings.namespace}.outbox".leader FOR UPDATE')
            marking = pool.submit(storage.mark_rows, [(row, Position(0, 0, 0))])
            wait_until(lambda: execute_sql(settings, "SELECT 1 FROM pg_locks WHERE NOT granted"))

            storage.insert_rows(ROWS)

            assert (marking.done(), outbox.count()) == (False, 2)
        assert marking.result(60)


@on_postgresql
def test_the_shared_connection_is_used_if_the_server_rejects_a_second_one(settings, open_storage):
    with Proxy(settings.outbox) as proxy:
        storage = open_storage(proxy.url)
        storage.insert_rows(ROWS)

    storage.batch_connection.reserve_dedicated()

    assert len(storage.read_batch([])) == 1


@on_postgresql
def test_a_client_has_a_second_connection_only_while_saturated(
    shared_ns, settings, create_client, lane, monkeypatch
):
    name, decisions = secrets.token_hex(4), build_unique_orders(50, lane)
    query = f"SELECT 1 FROM pg_stat_activity WHERE application_name = '{name}'"
    monkeypatch.setattr(pacing, "MAX_SATURATED_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(batch_connection, "RESERVATION_SECONDS", 600)
    client = create_client(outbox=f"{settings.outbox}?application_name={name}")

    client.submit(decisions[0]).sent()
    wait_until(lambda: len(execute_sql(settings, query)) == 2)
    for receipt in [client.submit(decision) for decision in decisions[1:-1]]:
        receipt.sent()
    monkeypatch.setattr(batch_connection, "RESERVATION_SECONDS", 0)
    client.submit(decisions[-1]).sent()

    wait_until(lambda: len(execute_sql(settings, query)) == 1)
    assert read_logged_ids(shared_ns, lane) == extract_operation_ids(decisions)
