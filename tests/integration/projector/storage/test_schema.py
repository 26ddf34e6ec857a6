"""Tests the schema that the migrations build and the documented guarantees of its views."""

from pathlib import Path

import psycopg
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import CheckConstraint

from orderlane.projector.storage import migrations, tables
from orderlane.projector.storage.database import Database
from orderlane.schemas.errors import OrderlaneError
from tests.support.decisions import (
    HAPPY_PATH,
    build_decision,
    build_decisions,
    generate_decisions,
    set_courier,
)
from tests.support.deployment import Deployment
from tests.support.payouts import build_party_decision

ORDER_VIEW_COLUMNS = {
    "orders": "state version merchant_id courier_id customer_id currency total captured refunded "
    "payment_status open_hold created_at updated_at attributes ready_at delivery",
    "order_lines": "sku quantity unit_price fulfilled_quantity",
    "order_charges": "operation_id code payer payee amount",
    "order_events": "version edge from_state to_state operation_id at",
    "operation_facts": "operation_id action status reason winner error_class kafka_partition "
    "kafka_offset recorded_at",
    "pending_operations": "operation_id action status reason error_class",
    "ledger_entries": "operation_id ordinal account party currency amount at recorded_at",
    "capacity_entries": "operation_id kind resource_id delta",
    "deliveries": "attempt courier_id assignment trip leg pickup_stop dropoff_stop "
    "financial_outcome",
    "settlements": "currency merchant_amount courier_amount platform_amount at recorded_at",
}
COLUMNS = {
    **{view: f"order_id {names}" for view, names in ORDER_VIEW_COLUMNS.items()},
    "merchants": "merchant_id capacity in_use reserved occupied",
    "couriers": "courier_id capacity in_use proposed committed occupied availability",
    "overdue_orders": "order_id lifecycle state delivery entered_at overdue_at",
    "operation_conflicts": "operation_id order_id action kafka_offset sequence recorded_at",
    "balances": "account party currency balance",
    "party_entries": "account party currency order_id operation_id kind amount posted_at",
    "payouts": "operation_id account party currency amount status posted_at",
    "dead_letters": "kafka_partition kafka_offset reason key value",
}
ORDER_COUNT = 1500
ORDERS_PER_PARTY = 2
ACTIVE_ORDER_COUNT = 3


def build_settled_order(index):
    """Returns an order's decisions. Its merchant and courier each have `ORDERS_PER_PARTY`."""
    party_index = index // ORDERS_PER_PARTY
    references = {"customer_id": f"u-{index}", "payment_ref": f"p-{index}"}
    fields = {
        "F-SUBMIT": {"merchant_id": f"m-{party_index}", **references},
        "ALLOCATE": {"courier_id": f"c-{party_index}"},
    }
    return generate_decisions(
        HAPPY_PATH, f"o-{index}", "mitte", lambda _, action: fields.get(action, {})
    )


@pytest.fixture(scope="module")
def populated_ns(servers):
    """Yields a namespace with enough rows that the planner prefers index scans."""
    party_indexes = range(ORDER_COUNT // ORDERS_PER_PARTY)
    decisions = [set_courier(courier_id=f"c-{index}") for index in party_indexes]
    for index in range(ORDER_COUNT):
        decisions += build_settled_order(index)
        decisions.append(build_decision("F-READY", f"unknown-{index}"))
        decisions.append(build_decision("F-READY", f"early-{index}", wait_seconds=3600))
    for index in party_indexes:
        ids = {"merchant_id": f"m-{index}", "operation_id": f"payout-{index}"}
        decisions.append(build_party_decision("PAYOUT", 1, **ids))
    for index in range(ACTIVE_ORDER_COUNT):
        decisions += build_decisions(["F-SUBMIT"], f"active-{index}")
    with Deployment(servers) as ns:
        ns.init()
        ns.send(decisions)
        ns.process()
        ns.execute_sql(f"ANALYZE {', '.join(tables.metadata.tables)}")
        yield ns


def test_the_migrations_match_the_table_definitions(populated_ns):
    options = {"version_table": tables.VERSION_TABLE, "compare_server_default": True}
    with (
        Database(populated_ns.settings.database, populated_ns.name) as database,
        database.snapshot() as connection,
    ):
        connection.dialect.default_schema_name = populated_ns.name
        context = MigrationContext.configure(connection, opts=options)

        assert compare_metadata(context, tables.metadata) == []

    # Alembic compares neither check constraints nor column order.
    constraints_query = (
        "SELECT conname FROM pg_constraint WHERE connamespace = %s::regnamespace AND contype='c'"
    )
    assert {
        row.conname for row in populated_ns.execute_sql(constraints_query, populated_ns.name)
    } == {
        constraint.name
        for table in tables.metadata.tables.values()
        for constraint in table.constraints
        if isinstance(constraint, CheckConstraint)
    }
    for table in tables.metadata.tables.values():
        assert get_column_names(populated_ns, table.name) == table.columns.keys()
    views_query = "SELECT viewname FROM pg_views WHERE schemaname = current_schema()"
    assert {name for (name,) in populated_ns.execute_sql(views_query)} == set(tables.VIEW_NAMES)


def test_every_table_and_unique_index_includes_kafka_partition(populated_ns):
    relations = populated_ns.execute_sql(
        """
        SELECT relname, EXISTS (
            SELECT FROM pg_attribute WHERE attrelid = c.oid AND attname = 'kafka_partition'
                AND (indexrelid IS NULL OR attnum <= indnkeyatts)
        ) AS has_partition
        FROM pg_class c LEFT JOIN pg_index ON indexrelid = c.oid
        WHERE relnamespace = %s::regnamespace AND (relkind = 'r' OR indisunique)
        """,
        populated_ns.name,
    )

    assert {row.relname for row in relations} > {*tables.metadata.tables, "orders_by_id"}
    assert {row.relname for row in relations if not row.has_partition} == {
        tables.VERSION_TABLE,
        f"{tables.VERSION_TABLE}_pkc",
    }


def test_the_schema_version_is_the_latest_migration(populated_ns):
    heads = ScriptDirectory(Path(migrations.__file__).parent).get_heads()

    assert heads == [tables.SCHEMA_VERSION]
    assert populated_ns.execute_sql(f"TABLE {tables.VERSION_TABLE}") == [(tables.SCHEMA_VERSION,)]


def test_a_schema_older_than_the_baseline_is_rejected_unchanged(ns):
    ns.execute_sql(f"UPDATE {tables.VERSION_TABLE} SET version_num = '0003'")

    for command in ns.init, ns.get_status:
        with pytest.raises(OrderlaneError, match=r"version 0003.*with release 0\.1 first"):
            command()
    assert ns.execute_sql(f"TABLE {tables.VERSION_TABLE}") == [("0003",)]


@pytest.mark.parametrize("view", COLUMNS)
def test_a_view_has_its_documented_columns(populated_ns, view):
    columns = get_column_names(populated_ns, view)

    assert set(COLUMNS[view].split()) - set(columns) == set()
    assert view == "dead_letters" or columns[:2] == ["tenant", "lane"]


@pytest.mark.parametrize("view", COLUMNS)
def test_a_view_cannot_be_written_to(populated_ns, view):
    column = get_column_names(populated_ns, view)[0]

    for statement in (
        f"INSERT INTO {view} ({column}) VALUES (NULL)",
        f"UPDATE {view} SET {column} = {column}",
        f"DELETE FROM {view}",
    ):
        with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState):
            populated_ns.execute_sql(statement)


@pytest.mark.parametrize(
    "lane", ["", "AND lane = 'mitte'", "AND (tenant, lane) = ('default', 'mitte')"]
)
@pytest.mark.parametrize("view", ORDER_VIEW_COLUMNS)
@pytest.mark.single_server
def test_a_lookup_by_order_id_reads_only_that_order_through_an_index(populated_ns, view, lane):
    order_id = "early-7" if view == "pending_operations" else "o-7"
    query = f"SELECT * FROM {view} WHERE order_id = '{order_id}' {lane}"

    row_count, scans = explain_query(populated_ns, query)

    assert row_count > 0
    assert scans
    for scan in scans:
        assert is_index_lookup(scan) or is_active_order_scan(scan), scan
        assert count_rows_per_loop(scan) <= len(HAPPY_PATH), scan
    _, index_scans = explain_query(populated_ns, query, enable_seqscan=False)
    assert all(map(is_index_lookup, index_scans))


@pytest.mark.parametrize("lane", ["", "AND (tenant, lane) = ('default', 'mitte')"])
@pytest.mark.parametrize(
    ("view", "condition", "expected_count"),
    [
        ("orders", "customer_id = 'u-7'", 1),
        ("orders", "payment_ref = 'p-7'", 1),
        ("orders", "merchant_id = 'm-7'", ORDERS_PER_PARTY),
        ("orders", "courier_id = 'c-7'", ORDERS_PER_PARTY),
        ("orders", "active", ACTIVE_ORDER_COUNT),
        ("balances", "party = 'm-7'", 1),
        ("balances", "account = 'courier' AND party = 'c-7'", 1),
        ("party_entries", "account = 'merchant' AND party = 'm-7'", ORDERS_PER_PARTY + 1),
        ("party_entries", "party = 'c-7' AND posted_at < now()", ORDERS_PER_PARTY),
        ("payouts", "operation_id = 'payout-7'", 1),
    ],
)
@pytest.mark.single_server
def test_a_lookup_by_another_key_reads_only_the_matching_rows(
    populated_ns, view, condition, expected_count, lane
):
    row_count, scans = explain_query(populated_ns, f"SELECT * FROM {view} WHERE {condition} {lane}")

    assert row_count == expected_count
    assert scans
    for scan in scans:
        assert is_index_lookup(scan) or is_active_order_scan(scan), scan
        assert count_rows_per_loop(scan) * scan["Actual Loops"] <= len(HAPPY_PATH), scan


def explain_query(ns, query, enable_seqscan=True):
    """Runs `query`, and returns its row count and the plan nodes that read a table."""
    with ns.connect() as connection:
        connection.execute(f"SET enable_seqscan = {enable_seqscan}")
        [([result],)] = connection.execute(f"EXPLAIN (ANALYZE, FORMAT JSON) {query}")
    plan = result["Plan"]
    return plan["Actual Rows"], [node for node in walk_plan(plan) if "Relation Name" in node]


def is_index_lookup(scan):
    return "Index Cond" in scan or "Recheck Cond" in scan


def is_active_order_scan(scan):
    """`open_order_rows` has only `ACTIVE_ORDER_COUNT` rows, so a sequential scan is cheapest."""
    return scan["Relation Name"] == "open_order_rows"


def count_rows_per_loop(scan):
    return scan["Actual Rows"] + scan.get("Rows Removed by Filter", 0)


def get_column_names(ns, relation):
    with ns.connect() as connection:
        return [
            column.name for column in connection.execute(f"TABLE {relation} LIMIT 0").description
        ]


def walk_plan(plan):
    yield plan
    for child in plan.get("Plans", ()):
        yield from walk_plan(child)
