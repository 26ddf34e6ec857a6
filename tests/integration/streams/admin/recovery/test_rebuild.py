"""`rebuild` reports the rows that differ from the logs, and `--repair` replaces them."""

import json
import signal

import pytest

from orderlane import streams
from orderlane.projector.storage import tables
from orderlane.schemas.errors import OrderlaneError
from orderlane.streams.admin import parallel, rebuild
from tests.support.corruption import get_other_value
from tests.support.fault_injection import (
    PROJECTED_TABLES,
    build_crashing_command,
    read_outcome_end_offsets,
    read_projected_rows,
)
from tests.support.history import LANES

# Maps each table to a column that is safe to change, and to the assignments that give a copied row
# a new key.
_TABLES = {
    "fact_rows": ("at", "operation_key = gen_random_uuid(), order_key = NULL"),
    "order_rows": ("created_at", "order_key = order_key + 9999, order_id = 'extra'"),
    "open_order_rows": ("deadline", "order_key = order_key + 9999"),
    "allocation_rows": ("courier_id", "attempt = 99"),
    "balance_rows": ("balance", "party = 'extra'"),
    "resource_rows": ("reserved", "resource_key = resource_key + 9999, resource_id = 'extra'"),
    "pending_rows": ("place", "operation_key = gen_random_uuid()"),
    "dead_letter_rows": ("recorded_at", "kafka_offset = 9999"),
    "configurations": ("partitions", "kafka_partition = 9"),
}


def list_shadow_schemas(ns):
    rows = ns.execute_sql(
        "SELECT nspname FROM pg_namespace WHERE starts_with(nspname, %s)", f"{ns.name}.rebuild"
    )
    return sorted(name for (name,) in rows)


def corrupt_table(ns, table):
    """Inserts one row, updates another, and deletes a third, except in `configurations`."""
    column, key_assignments = _TABLES[table]
    new_value = get_other_value(tables.metadata.tables[table].columns[column])
    key_names = tables.metadata.tables[table].primary_key.columns.keys()
    key = ", ".join(key_names)
    first, last = (
        f"({key}) IN (SELECT {key} FROM {table} ORDER BY {sort_key} LIMIT 1)"
        for sort_key in (key, ", ".join(f"{name} DESC" for name in key_names))
    )
    ns.execute_sql(f"""
        CREATE TEMPORARY TABLE extra AS TABLE {table} LIMIT 1;
        UPDATE extra SET {key_assignments};
        DELETE FROM {table} WHERE {last} AND {table != "configurations"};
        UPDATE {table} SET {column} = {new_value} WHERE {first};
        INSERT INTO {table} TABLE extra
    """)


def test_a_consistent_namespace_passes_and_is_unchanged(populated_ns):
    snapshot = read_projected_rows(populated_ns), read_outcome_end_offsets(populated_ns)

    result = populated_ns.run_command("rebuild", "--json")

    outcomes = len(populated_ns.read_outcomes(control=True))
    assert result.returncode == 0
    assert json.loads(result.stdout) == (
        {
            "passed": True,
            "outcomes": outcomes,
            "differences": [],
            "repaired": [],
            "unrestored": [],
            "checkpoint": None,
        }
    )
    assert (read_projected_rows(populated_ns), read_outcome_end_offsets(populated_ns)) == snapshot
    assert list_shadow_schemas(populated_ns) == []


def test_changed_missing_and_extra_rows_of_every_table_are_reported_then_replaced(populated_ns):
    ns = populated_ns
    state_before = read_projected_rows(ns), read_outcome_end_offsets(ns)
    for table in PROJECTED_TABLES:
        corrupt_table(ns, table)
    corrupt_rows = read_projected_rows(ns)

    report_result = ns.run_command("rebuild", "--json")

    assert (report_result.returncode, bool(report_result.stdout)) == (1, True), report_result.stderr
    rows = json.loads(report_result.stdout)["differences"]
    assert sorted((row["table"], row["kind"], row["columns"]) for row in rows) == [
        (table, kind, [_TABLES[table][0]] if kind == "changed" else [])
        for table in sorted(PROJECTED_TABLES)
        for kind in ("changed", "extra", "missing")
        if (table, kind) != ("configurations", "missing")
    ]
    assert read_projected_rows(ns) == corrupt_rows

    repair_result = ns.run_command("rebuild", "--repair")

    assert repair_result.returncode == 0, repair_result.stderr
    assert "repaired 26 rows" in repair_result.stdout
    assert (read_projected_rows(ns), read_outcome_end_offsets(ns)) == state_before
    for table in PROJECTED_TABLES:
        replaced_rows = ns.execute_sql(
            f"SELECT json_populate_record(NULL::{table}, content)::text FROM replaced_rows "
            "WHERE table_name = %s",
            table,
        )
        assert set(replaced_rows) == set(corrupt_rows[table]) - set(state_before[0][table])


def test_a_parallel_rebuild_produces_the_same_rows(populated_ns, monkeypatch):
    rows_before = read_projected_rows(populated_ns)
    populated_ns.execute_sql("UPDATE order_rows SET tip = 0 WHERE order_id = 'partial'")
    monkeypatch.setattr(parallel, "MIN_PARALLEL_RECORDS", 1)

    result = streams.rebuild(repair=True, settings=populated_ns.settings)

    assert (result.passed, len(result.repaired)) == (True, len(LANES))
    assert read_projected_rows(populated_ns) == rows_before


def test_a_partition_without_a_configuration_row_raises_and_keeps_its_rows(populated_ns, history):
    ns = populated_ns
    ns.execute_sql("DELETE FROM configurations WHERE kafka_partition = 1")

    with pytest.raises(OrderlaneError, match=r"partition 1 has no row.*orderlane init"):
        streams.rebuild(repair=True, settings=ns.settings)
    with pytest.raises(OrderlaneError, match="partition 1 has no row"):
        streams.replay(settings=ns.settings)
    ns.init()

    assert read_projected_rows(ns) == history.state[0]


def test_a_repair_preserves_user_views_and_grants(populated_ns):
    ns, role = populated_ns, f"{populated_ns.name}_reader"
    ns.execute_sql(f"""
        CREATE ROLE {role};
        GRANT SELECT ON orders, order_rows TO {role};
        CREATE VIEW tip_totals AS SELECT sum(tip) FROM orders
    """)
    tip_total = ns.execute_sql("TABLE tip_totals")
    ns.execute_sql("UPDATE order_rows SET tip = 0 WHERE order_id = 'partial'")

    result = streams.rebuild(repair=True, settings=ns.settings)

    assert sorted((row.lane, row.name, row.columns) for row in result.repaired) == [
        (lane, "partial", ["tip"]) for lane in sorted(LANES)
    ]
    assert ns.execute_sql("TABLE tip_totals") == tip_total
    for relation in "orders", "order_rows":
        assert ns.execute_sql("SELECT has_table_privilege(%s, %s, 'SELECT')", role, relation) == [
            (True,)
        ]


@pytest.mark.parametrize(
    ("function", "call_number"),
    [
        ("streams.processor.restore.Restorer.read_next_batch", 5),
        ("streams.admin.rebuild.replace_rows", 1),
    ],
    ids=["restoring", "replacing"],
)
@pytest.mark.slow
def test_a_killed_repair_changes_nothing_and_completes_when_rerun(
    populated_ns, function, call_number
):
    ns = populated_ns
    rows_before = read_projected_rows(ns)
    ns.execute_sql("UPDATE order_rows SET tip = 0")
    corrupt_rows = read_projected_rows(ns)

    child = ns.start_process(
        "rebuild", "--repair", program=build_crashing_command(function, call_number)
    )

    assert child.wait() == -signal.SIGKILL
    assert read_projected_rows(ns) == corrupt_rows
    assert streams.rebuild(repair=True, settings=ns.settings).passed
    assert read_projected_rows(ns) == rows_before
    assert list_shadow_schemas(ns) == []


def test_a_concurrent_rebuild_is_rejected_and_the_first_passes(populated_ns, monkeypatch):
    compare, errors = rebuild.find_row_differences, []

    def compare_after_concurrent_rebuild(*arguments):
        with pytest.raises(OrderlaneError, match="another rebuild") as exc_info:
            streams.rebuild(settings=populated_ns.settings)
        errors.append(exc_info)
        return compare(*arguments)

    monkeypatch.setattr(rebuild, "find_row_differences", compare_after_concurrent_rebuild)

    assert streams.rebuild(settings=populated_ns.settings).passed
    assert len(errors) == 1
