"""Together, `verify` and `replay` detect a change to any stored column and name the row.

The cases come from the table definitions. Each has its own lane, so one run checks many changes.
"""

import itertools

import pytest
from sqlalchemy import Integer

from orderlane import streams
from orderlane.projector.storage import tables
from orderlane.schemas.errors import OrderlaneError
from tests.support.corruption import (
    LEDGER_ROW_NAMES,
    ROW_KINDS,
    collect_findings,
    get_id,
    get_other_value,
    get_row_condition,
    populate_lanes,
    populate_ledger_lanes,
    restore_tables_on_exit,
    try_update,
)
from tests.support.decisions import (
    COURIER_ACTIONS,
    HAPPY_PATH,
    MERCHANT_ACTIONS,
    build_decisions,
    find_lane_for_partition,
)
from tests.support.deployment import Deployment
from tests.support.fault_injection import read_projected_rows

pytestmark = pytest.mark.slow

CELLS = [
    (table, name, column)
    for table, (_, names) in ROW_KINDS.items()
    for column in table.columns
    for name in names
]
LANES = [f"lane-{index}" for index in range(len(CELLS))]
# `replay` compares these columns in the same way for every action, so `CELLS` covers them.
GENERIC_COLUMNS = {
    *("operation_key", "operation_id", "content", "kafka_offset", "sequence", "recorded_at", "at"),
    *("generation", "status", "reason", "detail", "winner", "error_class", "metadata"),
    *("tenant", "lane", "from_state", "state", "version"),
}
LEDGER_CELLS = [
    (table, name, column)
    for table, names in LEDGER_ROW_NAMES.items()
    for column in table.columns
    for name in names
    if table is not tables.facts or column.name not in GENERIC_COLUMNS
]
LEDGER_LANES = [f"ledger-{index}" for index in range(len(LEDGER_CELLS))]
POSTING_COLUMNS = ("postings", "posted_at", "posted_merchant", "posted_courier")
MONEY_COLUMNS = ("is_capture", "is_settlement", "terms")
COUNTER_COLUMNS = ("merchant_delta", "courier_delta", "attempt")
# The logs do not record partition ownership, so the lease columns cannot be checked.
LEASE_COLUMNS = {"lease_token", "lease_owner", "lease_expires", "halt"}
# The processor checks the last-record columns against the log.
LAST_RECORD_COLUMNS = {"last_record_offset", "last_record_time"}


@pytest.fixture(scope="module")
def all_rows_ns(servers):
    with Deployment(servers) as ns:
        ns.init()
        streams.init(lifecycle="delivery", settings=ns.settings)
        populate_lanes(ns, LANES)
        populate_ledger_lanes(ns, LEDGER_LANES)
        # The test finds rows by columns that have no index.
        for table, (id_column, _) in ROW_KINDS.items():
            ns.execute_sql(f"CREATE INDEX ON {table} ({id_column})")
        ns.execute_sql("ANALYZE " + ", ".join(table.name for table in ROW_KINDS))
        yield ns


@pytest.fixture(scope="module")
def single_order_ns(servers):
    with Deployment(servers) as ns:
        ns.init()
        ns.send_and_process(build_decisions(MERCHANT_ACTIONS, lane=find_lane_for_partition(1)))
        yield ns


def find_unreported_changes(ns, changes):
    """Applies `changes`, each of which is a list of (table, lane, row name, assignments).

    Returns the changes for which no finding names a changed row, and the count of changes that took
    effect.
    """
    applied_changes = []
    with restore_tables_on_exit(ns, *ROW_KINDS), ns.connect() as connection:
        connection.execute("SET synchronous_commit = off")
        for change in changes:
            row_ids = set()
            for table, lane, name, assignments in change:
                condition = get_row_condition(table, lane, name)
                row_id = get_id(lane, name)
                if table is tables.dead_letters:
                    query = f"SELECT kafka_partition, kafka_offset FROM {table} WHERE {condition}"
                    row_id = tuple(connection.execute(query).fetchone())
                if try_update(connection, table, assignments, condition):
                    row_ids.add(row_id)
            if row_ids:
                applied_changes.append((row_ids, change))
        verify_findings, replay_findings = collect_findings(ns)
    reported_offsets = {(finding.partition, finding.offset) for finding in replay_findings}
    text = "\n".join(
        [f"{finding.name} {finding.order_id}" for finding in verify_findings]
        + [f"{finding.operation_id} {finding.problem}" for finding in replay_findings]
    )
    unreported_changes = [
        [f"{table} {name}: {assignments}" for table, _, name, assignments in change]
        for row_ids, change in applied_changes
        if not any(
            row in text if isinstance(row, str) else row in reported_offsets for row in row_ids
        )
    ]
    return unreported_changes, len(applied_changes)


def get_sibling_value(table, lane, name, column):
    """Returns SQL that selects a different value of `column` from another row of `lane`."""
    id_column, names = ROW_KINDS[table]
    names = [*names, *LEDGER_ROW_NAMES.get(table, ())]
    siblings = " OR ".join(get_row_condition(table, lane, sibling_name) for sibling_name in names)
    return f"""coalesce((
        SELECT s.{column.name} FROM {table} s WHERE ({siblings})
            AND s.{column.name}::text IS DISTINCT FROM t.{column.name}::text
        ORDER BY s.{column.name} IS NULL, md5(s.{id_column}::text || '{name}') LIMIT 1
    ), {column.name})"""


NEW_VALUES = {
    "other value": lambda table, lane, name, column: get_other_value(column),
    "null": lambda table, lane, name, column: column.nullable and "NULL",
    "zero": lambda table, lane, name, column: isinstance(column.type, Integer) and "0",
    # Skip the id column: a finding would name the sibling row instead of the changed row.
    "sibling's value": lambda table, lane, name, column: (
        column.name != ROW_KINDS[table][0] and get_sibling_value(table, lane, name, column)
    ),
}


def test_every_kind_of_row_exists_and_has_no_finding(all_rows_ns):
    counts = all_rows_ns.execute_sql("""
        SELECT status, error_class IS NOT NULL, count(*) FROM fact_rows
        WHERE (status <> 'applied' OR error_class IS NOT NULL) AND lane LIKE 'lane-%' GROUP BY 1, 2
        UNION ALL
        SELECT status, error_class IS NOT NULL, count(*) FROM pending_rows GROUP BY 1, 2
    """)

    assert {(status, has_error): count / len(LANES) for status, has_error, count in counts} == {
        ("applied", True): 1,
        ("rejected", False): 2,
        ("stale", False): 1,
        ("waiting", False): 1,
        ("parked", True): 1,
        ("parked", False): 1,
    }
    assert all_rows_ns.execute_sql(
        "SELECT operation_id FROM fact_rows WHERE lane = %s AND status <> 'applied'",
        LEDGER_LANES[0],
    ) == [(get_id(LEDGER_LANES[0], "amended.rejected"),)]
    assert collect_findings(all_rows_ns) == ([], [])


def list_cell_changes(get_value):
    cells = zip(LANES + LEDGER_LANES, CELLS + LEDGER_CELLS, strict=True)
    return [
        [(table, lane, name, f"{column.name} = {value}")]
        for lane, (table, name, column) in cells
        if (value := get_value(table, lane, name, column))
    ]


@pytest.mark.parametrize(
    "get_value",
    [pytest.param(get_value, id=name) for name, get_value in NEW_VALUES.items()],
)
def test_a_change_to_any_column_of_any_kind_of_row_is_reported(all_rows_ns, get_value):
    changes = list_cell_changes(get_value)

    unreported_changes, applied_count = find_unreported_changes(all_rows_ns, changes)

    assert unreported_changes == []
    assert applied_count > len(changes) / 4


def test_a_repair_reverts_a_change_to_any_column_of_any_kind_of_row(all_rows_ns):
    ns = all_rows_ns
    rows_before = read_projected_rows(ns)
    with restore_tables_on_exit(ns, *ROW_KINDS), ns.connect() as connection:
        connection.execute("SET synchronous_commit = off")
        for [(table, lane, name, assignments)] in list_cell_changes(NEW_VALUES["other value"]):
            try_update(connection, table, assignments, get_row_condition(table, lane, name))
        corrupt_rows = read_projected_rows(ns)
        assert all(corrupt_rows[table.name] != rows_before[table.name] for table in ROW_KINDS)

        assert streams.rebuild(repair=True, settings=ns.settings).passed
        assert read_projected_rows(ns) == rows_before


def test_an_effect_moved_to_another_fact_of_its_order_is_reported(all_rows_ns):
    orders = {
        "settled": [*HAPPY_PATH, "REFUND"],
        "partial": [*MERCHANT_ACTIONS, *COURIER_ACTIONS, "F-PAY-PARTIAL"],
        "cancelled": ["F-SUBMIT", "F-CANCEL-C"],
    }
    rows = all_rows_ns.execute_sql("SELECT * FROM fact_rows WHERE lane = %s", LANES[0])
    facts = {row.operation_id: row._asdict() for row in rows}
    lanes, changes = iter(LANES), []
    for order, actions in orders.items():
        for source, target in itertools.permutations(
            [f"{order}.{action}" for action in actions], 2
        ):
            fact = facts[get_id(LANES[0], source)]
            single_columns = ((column,) for column in (*MONEY_COLUMNS, *COUNTER_COLUMNS))
            for columns in POSTING_COLUMNS, POSTING_COLUMNS + MONEY_COLUMNS, *single_columns:
                if fact[columns[0]] is not None:
                    lane = next(lanes)
                    source_row = get_row_condition(tables.facts, lane, source)
                    remove_assignments = ", ".join(f"{column} = NULL" for column in columns)
                    add_assignments = ", ".join(
                        f"{name} = coalesce({name}, 0) + {fact[name]}"
                        if name in COUNTER_COLUMNS
                        else f"{name} = (SELECT {name} FROM fact_rows WHERE {source_row})"
                        for name in columns
                    )
                    changes.append(
                        [
                            (tables.facts, lane, target, add_assignments),
                            (tables.facts, lane, source, remove_assignments),
                        ]
                    )

    assert find_unreported_changes(all_rows_ns, changes) == ([], len(changes))
    assert len(changes) > 200


@pytest.mark.parametrize(
    "column",
    [
        column
        for table in (tables.configurations, tables.partitions)
        for column in table.columns
        if column.name not in LEASE_COLUMNS | LAST_RECORD_COLUMNS
    ],
    ids=str,
)
def test_a_changed_configuration_or_position_is_reported_with_its_partition(
    single_order_ns, column
):
    values = [get_other_value(column)]
    if column.name == "lifecycles":
        values += ["'{invalid}'", "ARRAY[replace(lifecycles[1], '300', '301')]"]
    elif column.name in ("next_offset", "answered_to", "last_sequence", "partitions"):
        values += [f"{column.name} - 1", "0"]
    elif column.name == "rules_offsets":
        values += ["'{}'", "'{1}'"]

    for value in values:
        with restore_tables_on_exit(single_order_ns, column.table):
            single_order_ns.execute_sql(
                f"UPDATE {column.table} SET {column.name} = {value} WHERE kafka_partition = 1"
            )
            try:
                verify_findings, findings = collect_findings(single_order_ns)
            except OrderlaneError as error:
                assert "partition 1 has no row" in str(error)
                continue
            if column.name == "overdue_limits":
                assert [finding.name for finding in verify_findings] == ["partition 1"]
            else:
                assert {finding.partition for finding in findings} == {1}, value
