"""A connection distinguishes a busy server from an unresponsive server, with short timeouts."""

import os
import signal
import time
from collections import deque
from contextlib import contextmanager
from itertools import takewhile
from threading import Thread, main_thread

import psutil
import pytest
import trustme
from sqlalchemy import text

from orderlane.compose.postgres import Postgres
from orderlane.projector.storage.bulk import WritePipeline
from orderlane.projector.storage.database import Database, get_driver_connection
from orderlane.schemas.errors import UnavailableError
from orderlane.schemas.postgres import connection as database_connection
from tests.support.deployment import wait_until
from tests.support.pgbouncer import run_pgbouncer
from tests.support.postgres_faults import create_role, suspend_postgres
from tests.support.proxy import Proxy, receive_chunks

pytestmark = pytest.mark.single_server

TIMEOUT_SECONDS = 2
LONG_QUERY = text(f"SELECT pg_sleep({1.5 * TIMEOUT_SECONDS})")


@pytest.fixture(autouse=True)
def shorten_timeouts(monkeypatch):
    monkeypatch.setattr(database_connection, "RESPONSE_TIMEOUT_SECONDS", TIMEOUT_SECONDS)
    monkeypatch.setattr(database_connection, "POOLER_TIMEOUT_SECONDS", 3 * TIMEOUT_SECONDS)
    monkeypatch.setattr(database_connection, "PROBE_INTERVAL_SECONDS", 0.2)


@contextmanager
def open_transaction(url):
    with Database(url, "public") as database, database.transaction() as connection:
        yield connection


def test_a_suspended_server_is_reported_and_the_next_transaction_succeeds(empty_ns):
    with Database(empty_ns.settings.database, "public") as database:
        with (
            pytest.raises(UnavailableError, match=r"no response from 127\.0\.0\.1:\d+ for 2 s"),
            database.transaction() as connection,
            suspend_postgres(empty_ns),
        ):
            connection.execute(text("SELECT 1"))

        with database.transaction() as connection:
            assert connection.scalar(text("SELECT 1")) == 1


def test_a_long_query_is_not_interrupted(empty_ns):
    with open_transaction(empty_ns.settings.database) as connection:
        connection.execute(LONG_QUERY)


@pytest.mark.slow
def test_a_long_query_is_not_interrupted_at_the_connection_limit(empty_ns):
    with open_transaction(create_role(empty_ns, "CONNECTION LIMIT 1").database) as connection:
        connection.execute(LONG_QUERY)


@pytest.mark.slow
def test_the_connection_and_its_probe_use_the_tls_parameters_of_the_url(tmp_path, request):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    trustme.CA().cert_pem.write_to_path(tmp_path / "other.pem")
    settings = {"ssl": "on", "ssl_cert_file": "server.pem", "ssl_key_file": "server.pem"}
    plain_server = Postgres(tmp_path / "home", {})
    request.addfinalizer(plain_server.kill)
    plain_server.start()
    plain_server.stop()
    key_file, data = plain_server.data_directory / "server.pem", plain_server.data_directory.stat()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(key_file)
    key_file.chmod(0o600)
    os.chown(key_file, data.st_uid, data.st_gid)
    url = Postgres(tmp_path / "home", settings).start() + "?sslmode=verify-full&sslrootcert="

    with open_transaction(f"{url}{tmp_path}/ca.pem") as connection:
        assert "sslmode=verify-full" in get_driver_connection(connection).probe_conninfo
        connection.execute(LONG_QUERY)
    with (
        pytest.raises(UnavailableError, match="certificate verify failed"),
        open_transaction(f"{url}{tmp_path}/other.pem"),
    ):
        pass


@pytest.mark.slow
def test_a_backend_that_never_reads_its_query_is_reported(empty_ns):
    with (
        pytest.raises(UnavailableError, match="no response"),
        open_transaction(empty_ns.settings.database) as connection,
    ):
        backend = psutil.Process(get_driver_connection(connection).info.backend_pid)
        time.sleep(0.5)  # Let the backend block on reading from its client.
        backend.suspend()
        try:
            connection.execute(text("SELECT 1"))
        finally:
            backend.resume()


def test_a_backend_that_receives_only_part_of_a_pipeline_is_reported(empty_ns):
    class TruncatingProxy(Proxy):
        def _pass_requests(self, client, server, replies):
            chunks = receive_chunks(client)
            for data in takewhile(lambda data: b"dropped" not in data, chunks):
                server.sendall(data)
            deque(chunks, maxlen=0)

    with (
        TruncatingProxy(empty_ns.settings.database) as proxy,
        pytest.raises(UnavailableError, match="no response"),
        open_transaction(proxy.url) as connection,
        WritePipeline(connection) as pipeline,
    ):
        pipeline.execute(text("SELECT 7 AS forwarded, :padding"), {"padding": "x" * 100_000})
        query = "SELECT 1 FROM pg_stat_activity WHERE starts_with(query, 'SELECT 7 AS')"
        wait_until(lambda: empty_ns.execute_sql(query))
        pipeline.execute(text("SELECT 8 AS dropped"), {})


@pytest.mark.slow
def test_a_busy_server_and_a_suspended_server_are_distinguished_behind_a_pooler(empty_ns, tmp_path):
    with (
        run_pgbouncer(empty_ns.settings.database, tmp_path) as url,
        pytest.raises(UnavailableError, match=r"no response .* for 6 s"),
        open_transaction(url) as connection,
    ):
        try:
            connection.execute(text(f"SELECT pg_sleep({4 * TIMEOUT_SECONDS})"))
        except Exception as error:
            pytest.fail(f"the long query failed: {error}")
        with suspend_postgres(empty_ns):
            connection.execute(text("SELECT 1"))


@pytest.mark.slow
@pytest.mark.parametrize("expected", [UnavailableError, KeyboardInterrupt])
def test_copy_to_a_suspended_server_raises_the_original_cause(empty_ns, expected):
    def send_interrupt():
        time.sleep(TIMEOUT_SECONDS / 2)
        signal.pthread_kill(main_thread().ident, signal.SIGINT)

    with (
        pytest.raises(expected) as exc_info,
        open_transaction(empty_ns.settings.database) as connection,
    ):
        connection.execute(text("CREATE TEMPORARY TABLE target (line text)"))
        cursor = get_driver_connection(connection).cursor()
        with cursor.copy("COPY target FROM STDIN") as copy, suspend_postgres(empty_ns):
            if expected is KeyboardInterrupt:
                Thread(target=send_interrupt).start()
            while True:
                copy.write_row(["x" * 100_000])

    assert expected is KeyboardInterrupt or "no response" in str(exc_info.value)


def test_an_active_backend_with_a_client_wait_event_is_not_interrupted(ns):
    # The view reports the wait event of a Citus coordinator that waits for its workers.
    ns.execute_sql("""
        CREATE VIEW pg_stat_activity AS
        SELECT pid, state, query, 'Client' AS wait_event_type, 'ClientRead' AS wait_event
        FROM pg_catalog.pg_stat_activity
    """)
    url = f"{ns.settings.database}?options=-csearch_path%3D{ns.name},pg_catalog"

    with open_transaction(url) as connection:
        connection.execute(LONG_QUERY)


def test_a_backend_that_never_reads_its_copy_data_is_reported(empty_ns):
    with (
        pytest.raises(UnavailableError, match="no response"),
        open_transaction(empty_ns.settings.database) as connection,
    ):
        connection.execute(text("CREATE TEMPORARY TABLE target (line text)"))
        backend = psutil.Process(get_driver_connection(connection).info.backend_pid)
        wait_event_query = f"SELECT wait_event FROM pg_stat_activity WHERE pid = {backend.pid}"
        try:
            with get_driver_connection(connection).cursor().copy("COPY target FROM STDIN") as copy:
                wait_until(lambda: empty_ns.execute_sql(wait_event_query) == [("ClientRead",)])
                backend.suspend()
                copy.write_row(["x"])
        finally:
            backend.resume()
