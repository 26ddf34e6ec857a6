"""`verify` and `replay` accept archiving and erasure, and still report corruption."""

import re

import pytest

from orderlane import streams
from orderlane.projector.audit.verifier import run_check
from orderlane.projector.storage import tables
from orderlane.projector.storage.selection import Selection
from orderlane.schemas.errors import InputError
from orderlane.streams.projection import create_database_handle
from tests.support.corruption import (
    RETENTION_CHECKS,
    RETENTION_TABLES,
    collect_findings,
    get_other_value,
    list_check_messages,
    restore_tables_on_exit,
    try_update,
)
from tests.support.deployment import Deployment
from tests.support.retained_history import ARCHIVED_LANE, LANE, write_history

# These values derive from archived facts, so only `rebuild` can compute them.
REBUILD_ONLY_COLUMNS = {
    *("archived_balance_rows.first_posted_at", "archived_balance_rows.last_posted_at"),
    *("archived_lane_rows.watermark", "archived_lane_rows.last_entry_at"),
    *("archived_lane_rows.actions", "archive_rows.location"),
}


@pytest.fixture(scope="module")
def history_ns(servers, tmp_path_factory):
    with Deployment(servers) as ns:
        ns.init()
        write_history(ns, tmp_path_factory.mktemp("archive"))
        yield ns


def list_problems(ns):
    return [finding.problem for findings in collect_findings(ns) for finding in findings]


def test_archived_and_erased_rows_have_no_findings(history_ns):
    settings = history_ns.settings
    result = streams.replay(settings=settings)

    assert (result.findings, result.unchecked) == ([], [])
    assert streams.verify(settings=settings).findings == []
    assert streams.verify(lane=LANE, settings=settings).findings == []
    closed = streams.verify(tenant="closed", lane=ARCHIVED_LANE, settings=settings)
    assert (closed.passed, closed.facts) == (True, 0)
    with pytest.raises(InputError, match="no rows are stored for tenant 'typo'"):
        streams.verify(tenant="typo", settings=settings)


CHECK_CORRUPTIONS = (
    "DELETE FROM marker_rows",
    "DELETE FROM archived_lane_rows",
    "UPDATE marker_rows SET order_digest = order_digest || 'x'::bytea",
    "UPDATE archive_rows SET sequence = 99999",
    "UPDATE archived_balance_rows SET entry_count = 0",
    "UPDATE archived_balance_rows SET first_posted_at = 0",
    "UPDATE partitions SET last_posted_at = 0",
    "DELETE FROM fact_rows",
    "UPDATE erased_fact_rows SET order_key = 99999",
    """UPDATE fact_rows SET metadata = '{"phone":"555"}'""",
    "DELETE FROM dead_letter_rows",
    "UPDATE dead_letter_rows SET value = 'x'",
)


def test_every_retention_check_reports_some_corruption(history_ns):
    problems = []
    with (
        create_database_handle(history_ns.settings) as database,
        database.transaction() as connection,
    ):
        for statement in CHECK_CORRUPTIONS:
            with connection.begin_nested() as savepoint:
                connection.exec_driver_sql(statement)
                findings = [
                    finding
                    for check in RETENTION_CHECKS
                    for finding in run_check(connection, check, Selection())
                ]
                savepoint.rollback()
            assert findings, statement
            problems += [finding.problem for finding in findings]

    messages = list_check_messages(RETENTION_CHECKS)
    patterns = [re.sub("%[sL]", ".*", re.escape(message)) for message in messages]
    assert len(patterns) > 10
    assert [pattern for pattern in patterns if not re.search(pattern, "\n".join(problems))] == []


GONE_DIGEST = f"order_digest('default', '{LANE}', 'gone')"
CORRUPTION_CASES = {
    "a lost marker": (
        "marker_rows",
        f"DELETE FROM marker_rows WHERE order_digest = {GONE_DIGEST}",
        ["order_count sums to", "the record has no fact", "order_archived, but has no marker"],
    ),
    "a marker of a stored order": (
        "marker_rows",
        f"UPDATE marker_rows SET order_digest = order_digest('default', '{LANE}', 'kept') "
        f"WHERE order_digest = {GONE_DIGEST}",
        ["both a marker and a row", "has no conflict row"],
    ),
    "a lost fact of a stored order": (
        "fact_rows",
        "DELETE FROM fact_rows WHERE action = 'REFUND'",
        ["the record has no fact"],
    ),
    "a lost fact that names an archived order": (
        "fact_rows",
        "DELETE FROM fact_rows WHERE operation_id = 'early'",
        ["outcome 2 has no fact"],
    ),
    "a lost conflict with an archived fact": (
        "conflict_rows",
        "DELETE FROM conflict_rows WHERE operation_id = 'orphaned'",
        ["the record has no fact", "has no conflict row"],
    ),
    "an unbalanced archive": (
        "archived_balance_rows",
        "DELETE FROM archived_balance_rows WHERE account = 'tax'",
        ["archived_balance_rows sums to", "for account tax"],
    ),
    "a resource key after the last ARCHIVE record": (
        "resource_rows",
        "UPDATE resource_rows SET resource_key = 99999 WHERE resource_id = 'shop'",
        ["has resource_key 99999"],
    ),
    "a posting time after the archived postings": (
        "partitions",
        "UPDATE partitions SET last_posted_at = last_posted_at + 1 WHERE kafka_partition = 1",
        ["partitions.last_posted_at is"],
    ),
    "personal data in an erased fact": (
        "fact_rows",
        """UPDATE fact_rows SET metadata = '{"phone":"555"}' WHERE operation_id = 'erased-root'""",
        ["erased, but has personal data", "differs from its record in metadata"],
    ),
    "personal data in an erased order": (
        "order_rows",
        "UPDATE order_rows SET customer_id = 'erased-customer' WHERE order_id = 'erased'",
        ["customer_id is 'erased-customer', expected None", "in postings"],
    ),
    "personal data in an erased dead letter": (
        "dead_letter_rows",
        "UPDATE dead_letter_rows SET value = 'x' WHERE value IS NULL",
        ["is erased, but has a key, a value", "differs from its record in value"],
    ),
    "an erasure without a record": (
        "erased_fact_rows",
        "INSERT INTO erased_fact_rows SELECT operation_key, order_key, kafka_partition "
        "FROM fact_rows WHERE action = 'PAY-IN'",
        ["the fact is erased, but no ERASE record"],
    ),
    "a record without its erasure": (
        "erased_fact_rows",
        "DELETE FROM erased_fact_rows",
        ["the fact is not erased, despite the ERASE record"],
    ),
    "a record without its erased dead letter": (
        "erased_dead_letter_rows",
        "DELETE FROM erased_dead_letter_rows",
        ["the dead letter is not erased, but an ERASE record"],
    ),
}


@pytest.mark.parametrize(
    ("table", "statement", "expected_texts"), CORRUPTION_CASES.values(), ids=CORRUPTION_CASES
)
@pytest.mark.slow
def test_corruption_is_reported(history_ns, table, statement, expected_texts):
    with restore_tables_on_exit(history_ns, table):
        history_ns.execute_sql(statement)
        problems = "\n".join(list_problems(history_ns))

    assert [text for text in expected_texts if text not in problems] == [], problems


@pytest.mark.parametrize("table", [*RETENTION_TABLES, tables.conflicts], ids=str)
@pytest.mark.slow
def test_a_change_to_any_column_is_reported(history_ns, table):
    ns, unreported_columns = history_ns, []
    for column in table.columns:
        value = "'{1}'" if column.name == "skipped_keys" else get_other_value(column)
        with restore_tables_on_exit(ns, table), ns.connect() as connection:
            query = f"SELECT max(ctid)::text AS id FROM {table} WHERE kafka_partition = 0"
            [(row_id,)] = connection.execute(query)
            condition = f"ctid = '{row_id}' AND kafka_partition = 0"
            assert try_update(connection, table, f"{column.name} = {value}", condition)
            if str(column) in REBUILD_ONLY_COLUMNS:
                differences = streams.rebuild(settings=ns.settings).differences
                assert [(row.table, row.columns) for row in differences] == [
                    (table.name, [column.name])
                ]
            elif all(
                check(settings=ns.settings).passed for check in (streams.verify, streams.replay)
            ):
                unreported_columns.append(column.name)

    assert unreported_columns == []
