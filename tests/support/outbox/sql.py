"""Runs SQL on an outbox's tables from outside the client, as an operator or a failover would."""

import sqlite3
from contextlib import closing

import psycopg
import pytest

on_both_databases = pytest.mark.parametrize("settings", ["sqlite", "postgresql"], indirect=True)
on_postgresql = pytest.mark.parametrize("settings", ["postgresql"], indirect=True)

_TABLES = "decisions", "rejected", "notices", "leader"


def is_sqlite(settings):
    return settings.outbox.startswith("sqlite:")


def execute_sql(settings, *statements):
    """Returns the last statement's rows. `{schema}` and `{decisions}` etc. become quoted names."""
    schema = f"{settings.namespace}.outbox"
    if is_sqlite(settings):
        names = {table: f'"{schema}.{table}"' for table in _TABLES}
        connection = sqlite3.connect(settings.outbox.removeprefix("sqlite:///"), timeout=60)
    else:
        names = {table: f'"{schema}".{table}' for table in _TABLES}
        connection = psycopg.connect(settings.outbox)
    with closing(connection), connection:
        for statement in statements:
            cursor = connection.execute(statement.format(schema=f'"{schema}"', **names))
        return cursor.fetchall() if cursor.description else []


def simulate_failover(settings):
    """Simulates a standby that received no decision: no rows, and the next sequence is 1."""
    reset_sequence = "ALTER TABLE {decisions} ALTER sequence RESTART"
    if is_sqlite(settings):
        reset_sequence = "DELETE FROM sqlite_sequence"
    execute_sql(settings, reset_sequence, "DELETE FROM {decisions}")


def create_trigger(settings, operation, table, *, raises):
    """Adds a trigger that raises "denied by policy", or else silently skips each row."""
    header = f"CREATE TRIGGER user_trigger BEFORE {operation} ON {{{table}}} FOR EACH ROW"
    if is_sqlite(settings):
        action = "ABORT, 'denied by policy'" if raises else "IGNORE"
        execute_sql(settings, f"{header} BEGIN SELECT RAISE({action}); END")
    else:
        action = "RAISE 'denied by policy' USING ERRCODE = '40001'" if raises else "RETURN NULL"
        execute_sql(
            settings,
            "CREATE FUNCTION {schema}.user_function() RETURNS trigger LANGUAGE plpgsql "
            f"AS $$ BEGIN {action}; END $$",
            f"{header} EXECUTE FUNCTION {{schema}}.user_function()",
        )
