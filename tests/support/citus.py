"""Runs the tests against the Citus cluster at TEST_DATABASE, instead of a local PostgreSQL."""

import os
import secrets
from contextlib import contextmanager
from urllib.parse import urlsplit

import psycopg

from orderlane.projector.storage import tables

DATABASE = os.environ.get("TEST_DATABASE")

# Any DDL replaces a catalog row, and so changes this value. VACUUM and ANALYZE update in place.
_CATALOG_VERSION = """
    WITH schemas AS (SELECT oid, xmin FROM pg_namespace WHERE split_part(nspname, '.', 1) = %s),
    relations AS (SELECT c.oid, c.xmin FROM pg_class c JOIN schemas s ON s.oid = relnamespace)
    SELECT count(*), sum(xmin::text::bigint) FROM (
        SELECT xmin FROM schemas
        UNION ALL SELECT xmin FROM relations
        UNION ALL SELECT a.xmin FROM pg_attribute a JOIN relations ON oid = attrelid
        UNION ALL SELECT t.xmin FROM pg_trigger t JOIN relations r ON r.oid = tgrelid
        UNION ALL SELECT c.xmin FROM pg_constraint c JOIN relations r ON r.oid = conrelid
        UNION ALL SELECT w.xmin FROM pg_rewrite w JOIN relations r ON r.oid = ev_class
        UNION ALL SELECT p.xmin FROM pg_proc p JOIN schemas s ON s.oid = pronamespace
        UNION ALL SELECT d.xmin FROM pg_default_acl d JOIN schemas s ON s.oid = defaclnamespace
    ) versions
"""
_SCHEMA_NAMES = "SELECT nspname FROM pg_namespace WHERE split_part(nspname, '.', 1) = %s"
_ROLE_NAMES = "SELECT rolname FROM pg_roles WHERE starts_with(rolname, %s)"
# Citus hides shards from `pg_class`, but not from `pg_identify_object`.
NAMESPACE_LOCKS = """
    pg_locks JOIN pg_stat_activity USING (pid)
    WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()
        AND datname = current_database() AND split_part(
            btrim((pg_identify_object('pg_class'::regclass, relation, 0)).schema, '"'), '.', 1
        ) = '{name}'
"""
"""The FROM and WHERE clauses that select other sessions' locks in the namespace `name`."""


class SchemaPool:
    """Passes a test's distributed tables on to the next test, since creating them takes seconds."""

    def __init__(self):
        self._free_name = None

    @contextmanager
    def init_namespace(self, ns):
        if self._free_name:
            _rename_schemas(self._free_name, ns.name)
            self._free_name = None
        ns.init()
        name, catalog_version = ns.name, ns.execute_sql(_CATALOG_VERSION, ns.name)
        yield
        ns.kill_children()
        if _is_reusable(name, catalog_version):
            deletions = (f'DELETE FROM "{name}".{table}' for table in tables.metadata.tables)
            _execute_exclusively(name, ";".join(deletions))
            _rename_schemas(name, f"{name}-free")
            self._free_name = f"{name}-free"

    def close(self):
        if self._free_name:
            drop_namespace(self._free_name)


def connect(**options):
    return psycopg.connect(DATABASE, autocommit=True, **options)


def create_role(ns, suffix, privileges):
    """Grants what docs/how-to/production.md does before `init`. Returns the role's address."""
    role, password = f"{ns.name}_{suffix}", secrets.token_hex()
    for statement in (
        f"CREATE ROLE {role} LOGIN PASSWORD '{password}'",
        f"CREATE SCHEMA {ns.name}",
        f"GRANT USAGE ON SCHEMA {ns.name} TO {role}",
        f"ALTER DEFAULT PRIVILEGES IN SCHEMA {ns.name} GRANT {privileges} ON TABLES TO {role}",
    ):
        ns.execute_sql(statement)
    url = urlsplit(ns.settings.database)
    return url._replace(netloc=f"{role}:{password}@{url.hostname}:{url.port}").geturl()


def drop_namespace(name):
    """Drops the schemas and roles that are named after `name`, as the cluster outlives the run."""
    if schemas := _read_quoted_names(_SCHEMA_NAMES, name):
        _execute_exclusively(name, f"DROP SCHEMA {schemas} CASCADE")
    if roles := _read_quoted_names(_ROLE_NAMES, name):
        _execute_exclusively(name, f"DROP OWNED BY {roles}; DROP ROLE {roles}")


def _is_reusable(name, catalog_version):
    with connect() as connection:
        if connection.execute(_CATALOG_VERSION, [name]).fetchall() != catalog_version:
            return False
    versions = _execute_exclusively(name, f'TABLE "{name}".{tables.VERSION_TABLE}')
    return versions == [(tables.SCHEMA_VERSION,)]


def _read_quoted_names(query, name):
    with connect() as connection:
        return ", ".join(f'"{value}"' for (value,) in connection.execute(query, [name]))


def _rename_schemas(old_name, new_name):
    suffixes = "", ".0", ".1"
    statements = (f'ALTER SCHEMA "{old_name}{end}" RENAME TO "{new_name}{end}"' for end in suffixes)
    _execute_exclusively(old_name, ";".join(statements))


def _execute_exclusively(name, statement):
    """Executes `statement`. Terminates a test's leftover sessions in `name` if they block it."""

    def execute_statement(timeout):
        # Unlike `lock_timeout`, this also limits a wait for a lock on a worker node.
        connection.execute(f"SET statement_timeout = '{timeout}'")
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else []

    with connect() as connection:
        try:
            return execute_statement("15s")
        except psycopg.errors.QueryCanceled:
            locks = NAMESPACE_LOCKS.format(name=name)
            termination = f"SELECT count(pg_terminate_backend(pid)) FROM {locks}"
            connection.execute("SELECT run_command_on_all_nodes(%s)", [termination])
            return execute_statement("60s")
