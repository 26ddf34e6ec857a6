"""Only outages are retried. A trigger error parks the operation; a programming error is raised."""

import pytest
from sqlalchemy import text

from orderlane import streams
from orderlane.projector.storage.database import Database, run_prepared
from orderlane.projector.storage.tables import VERSION_TABLE
from orderlane.schemas.errors import OrderlaneError, UnavailableError
from tests.support.decisions import build_decision, find_lane_for_partition
from tests.support.deployment import Deployment, wait_until
from tests.support.policies.workers import Worker
from tests.support.postgres_faults import create_trigger
from tests.support.processors import Processor

LANE = find_lane_for_partition(0)


@pytest.fixture(scope="module")
def database(servers):
    """Provides the database of a shared namespace. Tests must not commit to this database."""
    with Deployment(servers) as ns:
        ns.init(1)
        with Database(ns.settings.database, ns.name) as database:
            yield database


def capture_error(database, *statements):
    with pytest.raises(OrderlaneError) as exc_info, database.transaction() as connection:
        for statement in statements:
            connection.exec_driver_sql(statement)
    return exc_info.value


@pytest.mark.parametrize(
    ("table", "body", "is_deferred"),
    [
        ("order_rows", "RAISE 'blocked'", False),
        ("order_rows", "RAISE 'blocked' USING ERRCODE = '40001'", True),
        ("fact_rows", "RAISE 'blocked' USING ERRCODE = '42501'", False),
        ("order_rows", "PERFORM blocked.audit()", False),
        pytest.param("order_rows", "INSERT INTO blocked VALUES (1)", False, marks=pytest.mark.slow),
    ],
)
@pytest.mark.single_server
def test_a_trigger_that_raises_parks_only_its_operation(ns, caplog, table, body, is_deferred):
    create_trigger(ns, table, body, "NEW.order_id = 'bad'", is_deferred)
    ns.send([build_decision("F-SUBMIT", order_id, LANE) for order_id in ("first", "bad", "last")])

    with ns.run_worker_thread():
        wait_until(
            lambda: (
                len(ns.read_outcomes()) == 3 or "retrying" in caplog.text or ns.get_status()[0].halt
            )
        )

    outcomes = ns.read_outcomes()
    assert [outcome.status for outcome in outcomes] == ["applied", "parked", "applied"]
    assert "blocked" in outcomes[1].detail
    ns.execute_sql(f"DROP TRIGGER user_trigger ON {table}")
    with ns.run_worker_thread():
        streams.resume(all=True, settings=ns.settings)
    assert ns.execute_sql("SELECT state FROM orders WHERE order_id = 'bad'") == [("submitted",)]


@pytest.mark.parametrize(
    "sqlstate", ["P0001", "08006", "42P01", "53100", "57014", "XX000", "U0001"]
)
def test_raise_is_a_rejection_with_any_sqlstate(database, sqlstate):
    error = capture_error(database, f"DO $$ BEGIN RAISE SQLSTATE '{sqlstate}'; END $$")

    assert type(error).__name__ == "RejectedWrite"


@pytest.mark.parametrize(
    "statements",
    [
        ["SET TRANSACTION READ ONLY", "DELETE FROM outbox"],
        ["SET TRANSACTION READ ONLY", "DO $$ BEGIN DELETE FROM outbox; END $$"],
        ["SET LOCAL statement_timeout = 1", "DO $$ BEGIN PERFORM pg_sleep(60); END $$"],
        ["SET LOCAL ROLE pg_read_all_data", "DELETE FROM outbox"],
        [
            "SET LOCAL temp_file_limit = 0",
            "SET LOCAL work_mem = 64",
            "SELECT count(*) FROM generate_series(1, 99999)",
        ],
        ["SELECT pg_terminate_backend(pg_backend_pid())"],
        ["DROP TABLE outbox CASCADE", "TABLE outbox"],
        ["DROP TABLE outbox CASCADE", "COPY outbox FROM '/dev/null'"],
        ["PREPARE p AS TABLE outbox; ALTER TABLE outbox ADD extra int; EXECUTE p"],
    ],
    ids=lambda statements: statements[-1],
)
def test_an_outage_is_retriable_also_inside_a_function(database, statements):
    assert isinstance(capture_error(database, *statements), UnavailableError)


@pytest.mark.parametrize(
    "statement",
    [
        "SELEC 1",
        "SELECT misspelled FROM order_rows",
        "SELECT 1 FROM misspelled",
        "SELECT order_rows.state FROM outbox",
        "SELECT misspelled()",
        "SELECT count(*) FROM order_rows FOR UPDATE",
    ],
)
def test_a_programming_error_is_not_retriable_and_names_its_statement(database, statement):
    error = capture_error(database, statement)

    assert not isinstance(error, UnavailableError)
    assert statement in str(error)


@pytest.mark.parametrize(
    "execute", [run_prepared, lambda connection, *arguments: connection.execute(*arguments)]
)
@pytest.mark.parametrize("invalid_expression", ["misspelled", ":unbound"])
def test_a_programming_error_omits_parameter_values(database, execute, invalid_expression):
    with pytest.raises(OrderlaneError) as exc_info, database.transaction() as connection:
        execute(
            connection,
            text(f"SELECT CAST(:name AS text), {invalid_expression}"),
            {"name": "secret"},
        )

    assert "SELECT CAST(" in str(exc_info.value)
    assert "secret" not in str(exc_info.value)


@pytest.mark.parametrize(
    "change",
    [
        "ALTER TABLE order_rows DROP CONSTRAINT order_rows_pkey",
        "UPDATE {} SET version_num = '0004'",
    ],
)
def test_a_missing_column_is_retriable_during_a_restore_or_before_a_migration(ns, change):
    ns.execute_sql(change.format(VERSION_TABLE))
    with Database(ns.settings.database, ns.name) as database:
        error = capture_error(database, "SELECT added_later FROM order_rows")

    assert isinstance(error, UnavailableError)


def test_a_worker_exits_1_with_the_statement_of_a_programming_error(ns):
    ns.execute_sql("ALTER TABLE fact_rows RENAME metadata TO renamed")
    ns.send([build_decision("F-SUBMIT", "secret-order", LANE)])

    processor = Processor(ns, "--partitions", "0-1")
    wait_until(lambda: processor.child.poll() is not None or "retrying" in processor.log)

    assert "retrying" not in processor.log
    assert processor.wait_for_exit() == 1
    assert "in statement: " in processor.log
    assert "secret-order" not in processor.log


@pytest.mark.slow
def test_the_policies_exit_1_with_the_statement_of_a_programming_error(ns, tmp_path):
    ns.send_and_process([build_decision("F-SUBMIT", "o", LANE)])
    ns.execute_sql("ALTER TABLE order_rows RENAME tenant TO renamed")

    worker = Worker(ns, tmp_path, "--timers")
    wait_until(lambda: worker.child.poll() is not None or "retrying" in worker.log)

    assert "retrying" not in worker.log
    assert worker.child.wait() == 1
    assert "in statement: " in worker.log


@pytest.mark.parametrize(
    "body",
    [
        "PERFORM missing_schema.audit()",
        "PERFORM pg_database_size('missing_database')",
        "INSERT INTO audit_log VALUES (1)",
        "INSERT INTO missing_schema.outbox VALUES (1)",
    ],
)
def test_a_missing_or_denied_object_in_a_user_function_is_a_rejection(database, body):
    error = capture_error(
        database,
        "CREATE TABLE audit_log (id int)",
        "SET LOCAL ROLE pg_read_all_data",
        f"DO $$ BEGIN {body}; END $$",
    )

    assert type(error).__name__ == "RejectedWrite"
