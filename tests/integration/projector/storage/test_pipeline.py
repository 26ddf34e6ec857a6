"""A pipeline reports its first failing statement, and a lost lease stops its writes."""

import pytest
from sqlalchemy import text

from orderlane.projector.rules.batch import PartitionWork
from orderlane.projector.storage.bulk import WritePipeline
from orderlane.projector.storage.database import Database, run_prepared
from orderlane.projector.storage.leases import Lease, LeaseLost
from orderlane.projector.storage.sqlstate import RejectedWrite
from orderlane.projector.writer.transaction import write_batches
from orderlane.schemas.codecs.entry_decoder import decode_entry
from orderlane.schemas.codecs.json_decision import parse_decision
from orderlane.schemas.codecs.records import encode_decision
from orderlane.schemas.errors import OrderlaneError, SqlProgrammingError
from orderlane.schemas.postgres.pipeline import Expectation
from tests.support.decisions import build_decision

ONE_ROW, INVALID, LAST = text("SELECT 1"), text("SELECT missing_column"), text("SELECT 2")


@pytest.fixture
def database(ns):
    with Database(ns.settings.database, ns.name) as database:
        yield database


def test_the_error_names_the_failing_statement_and_the_connection_is_reusable(database):
    with (
        pytest.raises(SqlProgrammingError, match=r"in statement: SELECT missing_column$"),
        database.transaction() as connection,
        WritePipeline(connection) as pipeline,
    ):
        for statement in ONE_ROW, INVALID, LAST:
            pipeline.execute(statement, {})

    with database.transaction() as connection:
        assert list(run_prepared(connection, LAST, {})) == [(2,)]


def test_an_unexpected_row_count_precedes_the_failure_of_a_later_statement(database):
    with (
        pytest.raises(LookupError, match="second"),
        database.transaction() as connection,
        WritePipeline(connection) as pipeline,
    ):
        pipeline.execute(ONE_ROW, {}, Expectation(1, LookupError("first")))
        pipeline.execute(ONE_ROW, {}, Expectation(2, LookupError("second")))
        pipeline.execute(INVALID, {})


def test_a_parameter_with_a_nul_character_is_rejected_and_not_truncated(database):
    with pytest.raises(RejectedWrite, match="NUL"), database.transaction() as connection:
        run_prepared(connection, text("SELECT CAST(:name AS text)"), {"name": "a\0b"})


def test_a_statement_is_prepared_again_after_its_result_type_changed(ns, database):
    def read_probe_rows():
        with database.transaction() as connection:
            return list(run_prepared(connection, query, {}))

    query = text("TABLE probe")
    ns.execute_sql("CREATE VIEW probe AS SELECT 1")
    try:
        assert read_probe_rows() == [(1,)]
        ns.execute_sql("DROP VIEW probe; CREATE VIEW probe AS SELECT 'a'")
        with pytest.raises(OrderlaneError, match="result type"):
            read_probe_rows()
        assert read_probe_rows() == [("a",)]
    finally:
        ns.execute_sql("DROP VIEW probe")


def test_a_former_owner_locks_no_row_even_before_it_rolls_back(ns, database):
    ns.send_and_process([build_decision("F-SUBMIT")])
    [(partition_id,)] = ns.execute_sql("SELECT kafka_partition FROM order_rows")
    old_lease, value = Lease(60), encode_decision(parse_decision(build_decision("F-CANCEL-C")))
    with database.transaction() as connection:
        partition = old_lease.force_acquire(connection, partition_id)
        Lease(60).force_acquire(connection, partition_id)
    entry, _ = decode_entry(value, False, partition.next_offset, 0)
    work = PartitionWork(partition=partition, entries=[entry])

    with database.transaction(by_key=True) as connection:
        with pytest.raises(LeaseLost, match="has a new owner"):
            write_batches(connection, old_lease, [work], {}, ())
        lock_query = "SELECT version FROM order_rows WHERE kafka_partition = %s FOR UPDATE NOWAIT"
        assert ns.execute_sql(lock_query, partition_id) == [(1,)]
