"""Statistics from an empty or small table must not cause slow plans for a batch's lookups."""

from itertools import count
from types import SimpleNamespace

import pytest
from sqlalchemy import text

from orderlane.projector.rules.batch import PartitionWork
from orderlane.projector.storage.bulk import WritePipeline
from orderlane.projector.storage.database import Database
from orderlane.projector.storage.leases import Lease
from orderlane.projector.storage.outbox import delete_outcome_batches
from orderlane.projector.storage.pending import read_pending_by_order
from orderlane.projector.writer import order_loader
from orderlane.projector.writer.transaction import write_batches
from orderlane.schemas.codecs.entry_decoder import decode_entry
from orderlane.schemas.codecs.json_decision import parse_decision
from orderlane.schemas.codecs.records import encode_decision
from tests.support.decisions import build_decision, set_courier
from tests.support.fault_injection import PROJECTED_TABLES

pytestmark = pytest.mark.single_server

ROWS = 10_000
_PAGES = text("""
    SELECT sum(pg_stat_get_xact_blocks_fetched(oid)) FROM pg_class
    WHERE relnamespace = to_regnamespace(current_schema) AND starts_with(relname, :table)
""")
_ROWS_READ = text("""
    SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class
    WHERE relnamespace = to_regnamespace(current_schema)
""")
_GENERIC_PLANS = text("SELECT statement FROM pg_prepared_statements WHERE generic_plans > 0")
_INSERT_STATEMENTS = {
    "outbox": "INSERT INTO outbox SELECT 0, n, 1, '' FROM generate_series(1, %s) n",
    "pending_rows": """
        INSERT INTO pending_rows SELECT copy.*
        FROM pending_rows one, generate_series(1, %s) n, jsonb_populate_record(
            one, jsonb_build_object('operation_key', md5(n::text), 'order_id', n::text)
        ) copy
    """,
}


def delete_two_batches(connection):
    with WritePipeline(connection) as pipeline:
        delete_outcome_batches(pipeline, [(0, 1), (0, 2)])


_LOOKUPS = {
    "outbox": delete_two_batches,
    "pending_rows": lambda connection: read_pending_by_order(
        connection, {("t", "l", "o"): True}, True
    ),
}


@pytest.mark.parametrize("table", _INSERT_STATEMENTS)
def test_a_lookup_does_not_read_dead_rows_retained_by_an_old_snapshot(ns, table):
    ns.send_and_process([build_decision("F-READY", wait_seconds=3600)])

    with (
        ns.connect() as old_connection,
        old_connection.transaction(),
        Database(ns.settings.database, ns.name) as database,
    ):
        old_connection.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        old_connection.execute("TABLE partitions")
        ns.execute_sql(_INSERT_STATEMENTS[table], ROWS)
        ns.execute_sql(f"DELETE FROM {table}")
        ns.execute_sql(f"ANALYZE {table}")
        with database.transaction(by_key=True) as connection:
            _LOOKUPS[table](connection)
            pages = connection.scalar(_PAGES, {"table": table})

    assert 0 < pages < 30


def test_a_lookup_of_new_orders_reads_no_existing_facts(ns):
    ns.execute_sql("ALTER TABLE fact_rows SET (autovacuum_enabled = off)")
    ns.send_and_process([set_courier(1, f"c{index}") for index in range(1000)])
    ns.execute_sql("ANALYZE fact_rows")
    ns.send_and_process([build_decision("F-SUBMIT", f"o{index}") for index in range(500)])
    missing_orders = {("default", "mitte", "new"): (None, SimpleNamespace(orders={}))}

    with (
        Database(ns.settings.database, ns.name) as database,
        database.transaction(by_key=True) as connection,
    ):
        order_loader.find_lost_orders(connection, missing_orders)
        rows_read = connection.scalar(
            text("""
            SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class
            WHERE relnamespace = to_regnamespace(current_schema) AND starts_with(relname, 'fact')
        """)
        )

    assert rows_read == 0


def test_cached_plans_remain_efficient_after_the_tables_grow(ns):
    for table in *PROJECTED_TABLES, "outbox":
        ns.execute_sql(f"ALTER TABLE {table} SET (autovacuum_enabled = off)")
        ns.execute_sql(f"VACUUM ANALYZE {table}")
    lease, offsets = Lease(60), count(1)

    def commit_batch(*decisions):
        """Applies `decisions` and returns the number of rows and index entries read."""
        partition.lanes.clear()
        values = [encode_decision(parse_decision(decision)) for decision in decisions]
        entries = [decode_entry(value, False, next(offsets), 0)[0] for value in values]
        with database.transaction(by_key=True) as connection:
            initial_count = connection.scalar(_ROWS_READ)
            write_batches(
                connection,
                lease,
                [PartitionWork(partition=partition, entries=entries)],
                {},
                [(0, 1)],
            )
            return connection.scalar(_ROWS_READ) - initial_count

    def advance_order(name):
        submit_result = commit_batch(build_decision("F-SUBMIT", name))
        return submit_result + commit_batch(
            build_decision("F-MERCHANT-ACCEPT", name),
            build_decision("F-CANCEL-C", name, expected_version=1),
        )

    with Database(ns.settings.database, ns.name) as database:
        with database.transaction() as connection:
            (partition,) = lease.acquire(connection, [0])
        for index in range(10):
            advance_order(f"early{index}")
        commit_batch(
            *(
                build_decision("F-SUBMIT", f"o{index}", merchant_id=f"m{index}")
                for index in range(1000)
            )
        )
        rows_read = advance_order("late")
        with database.transaction() as connection:
            cached_plans = connection.scalars(_GENERIC_PLANS).all()

    assert 0 < rows_read < 100
    assert any("UPDATE order_rows" in statement for statement in cached_plans)
