"""Fault injection for a test's own PostgreSQL: SIGSTOP, triggers, roles and a standby."""

import secrets
import shutil
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

import psutil
import psycopg

from orderlane.compose.postgres import Postgres
from tests.support.deployment import wait_until


def suspend_postgres(ns):
    return suspend_server(ns.servers.postgres)


@contextmanager
def suspend_server(server):
    """Sends SIGSTOP to every process of `server`, and SIGCONT on exit."""
    postmaster = psutil.Process(server.pid)
    postmaster.suspend()
    processes = [postmaster, *postmaster.children()]
    try:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        yield
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()


@contextmanager
def suspend_during_query(ns, table, start=lambda: None):
    """Suspends PostgreSQL while a query on `table` is running. Yields the result of `start`."""
    blocked_query = "SELECT 1 FROM pg_locks WHERE relation = %s::regclass AND NOT granted"
    with ns.connect() as connection, connection.transaction():
        connection.execute(f"LOCK {table}")
        result = start()
        wait_until(lambda: ns.execute_sql(blocked_query, table))
        with suspend_postgres(ns):
            yield result


def create_trigger(ns, table, body, condition="true", deferred=False):
    """Creates a trigger that runs the PL/pgSQL `body` for inserted rows that meet `condition`."""
    timing = "DEFERRABLE INITIALLY DEFERRED" if deferred else ""
    ns.execute_sql(f"""
        CREATE OR REPLACE FUNCTION user_trigger() RETURNS trigger LANGUAGE plpgsql
            AS $$ BEGIN {body}; RETURN NEW; END $$;
        DROP TRIGGER IF EXISTS user_trigger ON {table};
        CREATE CONSTRAINT TRIGGER user_trigger AFTER INSERT ON {table} {timing}
            FOR EACH ROW WHEN ({condition}) EXECUTE FUNCTION user_trigger()
    """)


def create_role(ns, attributes):
    """Creates a role named after the namespace, and returns settings that log in as the role."""
    password = secrets.token_hex(8)
    ns.execute_sql(f"CREATE ROLE {ns.name} LOGIN PASSWORD '{password}' {attributes}")
    address = ns.settings.database.partition("@")[2]
    return replace(ns.settings, database=f"postgresql://{ns.name}:{password}@{address}")


class ReplicatedPostgres(ExitStack):
    """A primary and its synchronous streaming standby, which are stopped on exit."""

    def __init__(self, directory):
        super().__init__()
        self._directory = directory

    def __enter__(self):
        settings = {"shared_buffers": "16MB", "synchronous_standby_names": "*"}
        self.primary = Postgres(self._directory / "primary", settings)
        with ExitStack() as stack:
            stack.callback(self.primary.kill)
            self.primary_url = self.primary.start()
            self.primary.stop()
            settings = {"shared_buffers": "16MB", "primary_conninfo": self.primary_url}
            self.standby = Postgres(self._directory / "standby", settings)
            stack.callback(self.standby.kill)
            self.standby.directory.mkdir(parents=True)
            subprocess.run(
                ["cp", "-a", self.primary.data_directory, self.standby.data_directory], check=True
            )
            shutil.copy(self.primary.directory / "password", self.standby.directory)
            (self.standby.data_directory / "standby.signal").touch()
            assert self.primary.start() == self.primary_url
            self.standby_url = self.standby.start()
            self.push(stack.pop_all())
        return self

    def promote_standby(self):
        with psycopg.connect(self.standby_url, autocommit=True) as connection:
            assert connection.execute("SELECT pg_promote()").fetchone() == (True,)


def join_hosts(first_url, second_url):
    """Returns libpq's multi-host URL for two servers with the same credentials and database."""
    return f"{first_url.rpartition('/')[0]},{second_url.partition('@')[2]}"
