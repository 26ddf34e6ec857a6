"""Migrates a database of release 0.1 that has corrupt rows or is in a publication."""

import pytest

from orderlane import streams
from orderlane.projector.storage import tables
from tests.support.releases import assert_views_match, load_database, load_topics, read_fixture

pytestmark = pytest.mark.single_server

_CORRUPTIONS = (
    "UPDATE fact_rows SET attempt = 1 WHERE attempt = 2",
    "UPDATE fact_rows SET attempt = 9 WHERE action IN ('F-PREPARE', 'SET-COURIER')",
    """UPDATE fact_rows SET details = '{"payer": "\\""}' WHERE refunded > 0""",
    "UPDATE fact_rows SET held = -held, details = '0' WHERE action = 'F-SCH-CREATE'",
    "DELETE FROM order_rows WHERE payment_status = 'settled' AND captured < total",
    "UPDATE order_rows SET version = 99 WHERE active",
    "UPDATE pending_rows SET decision = ''",
)


@pytest.fixture
def old_ns(empty_ns):
    load_topics(empty_ns, "v0.1")
    load_database(empty_ns, "v0.1")
    return empty_ns


def test_corrupt_rows_are_migrated_and_can_then_be_repaired(old_ns):
    with old_ns.connect() as connection:
        for statement in _CORRUPTIONS:
            assert connection.execute(statement).rowcount > 0, statement

    assert streams.init(settings=old_ns.settings).migrated

    assert streams.rebuild(repair=True, settings=old_ns.settings).repaired
    assert_views_match(old_ns, read_fixture("v0.1", "views", old_ns.name))
    assert streams.verify(settings=old_ns.settings).findings == []


def test_the_migration_publishes_no_scratch_table_and_analyzes_the_new_columns(old_ns):
    name = old_ns.name
    old_ns.execute_sql(f"""
        CREATE PUBLICATION {name} FOR TABLES IN SCHEMA {name};
        CREATE UNLOGGED TABLE published_tables (name text PRIMARY KEY);
        CREATE FUNCTION record_published_tables() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO {name}.published_tables
            SELECT tablename FROM pg_publication_tables WHERE pubname = '{name}'
            ON CONFLICT DO NOTHING;
        END $$;
        CREATE EVENT TRIGGER {name} ON ddl_command_end
            WHEN TAG IN ('CREATE TABLE', 'CREATE TABLE AS')
            EXECUTE FUNCTION record_published_tables()
    """)
    try:
        assert streams.init(settings=old_ns.settings).migrated
        old_ns.process()
    finally:
        old_ns.execute_sql(f"DROP EVENT TRIGGER {name}; DROP PUBLICATION {name}")

    published_tables = {row.name for row in old_ns.execute_sql("TABLE published_tables")}
    assert published_tables == {*tables.metadata.tables, tables.VERSION_TABLE}
    statistics_query = "SELECT tablename, attname FROM pg_stats WHERE schemaname = %s"
    assert {("fact_rows", "posted_merchant"), ("order_rows", "kafka_partition")} <= set(
        old_ns.execute_sql(statistics_query, name)
    )
