"""A sweep reads only the due orders, regardless of the total order count."""

import time

import pytest
from sqlalchemy import text

from orderlane.projector.queries.due_orders import SqlPolicyView
from orderlane.projector.queries.policy_view import Scope
from orderlane.projector.storage.database import Database
from orderlane.projector.storage.partitions import read_current_catalogs
from orderlane.streams.policies.dispatch import Dispatch
from orderlane.streams.policies.timers import Settle, Timers
from tests.support.decisions import HAPPY_PATH, build_decision, build_decisions, set_courier
from tests.support.policies.driver import apply_decision_groups
from tests.support.policies.workload import build_policy_workload

FUTURE = "2100-01-01T00:00:00Z"
OTHER_ORDER_COUNT = 1500
COURIER_HISTORY_COUNT = 300
TUPLES_READ_QUERY = text("""
    SELECT sum(pg_stat_get_xact_tuples_returned(oid) + pg_stat_get_xact_tuples_fetched(oid))
    FROM pg_class WHERE relnamespace = CAST(current_schema() AS regnamespace)
""")


def choose_only_courier(_, couriers):
    [courier] = couriers
    assert [order.order_id for order in courier.orders] == ["carried"]
    return courier.courier_id


def measure_sweep(ns):
    """Returns one sweep's decision count and the number of rows and index entries read."""
    scope = Scope(dict.fromkeys(ns.partitions, time.time_ns() // 1000), None)
    with (
        Database(ns.settings.database, ns.name) as database,
        database.transaction(by_key=True) as connection,
    ):
        catalog, initial_reads = (
            read_current_catalogs(connection)[0],
            connection.scalar(TUPLES_READ_QUERY),
        )
        policies = Timers(), Dispatch(choose_only_courier), Settle()
        count = sum(
            len(policy.decide(SqlPolicyView(connection), scope, catalog)) for policy in policies
        )
        return count, connection.scalar(TUPLES_READ_QUERY) - initial_reads


@pytest.mark.slow
@pytest.mark.single_server
def test_sweep_reads_do_not_grow_with_orders_that_are_not_due(ns):
    courier_history = [
        build_decisions([*HAPPY_PATH[:5], "F-CANCEL-C"], f"past {index}")
        for index in range(COURIER_HISTORY_COUNT)
    ]
    carried_order = build_decisions(HAPPY_PATH[:6], "carried")
    apply_decision_groups(ns, build_policy_workload("due"), *courier_history, carried_order)
    decision_count, baseline_reads = measure_sweep(ns)
    assert decision_count == 4 and 0 < baseline_reads < COURIER_HISTORY_COUNT

    builders = [
        lambda index: build_decisions(["F-SUBMIT", "F-CANCEL-C"], f"finished {index}"),
        lambda index: [
            build_decision("F-SCH-CREATE", f"later {index}", activate_at=FUTURE, deadline=FUTURE)
        ],
        lambda index: [build_decision("F-SUBMIT", f"fresh {index}")],
        lambda index: [build_decision("F-SCH-CREATE", f"old {index}", historical=True)],
        lambda index: [set_courier(1, f"far {index}", "elsewhere")],
    ]
    apply_decision_groups(
        ns, *(build(index) for build in builders for index in range(OTHER_ORDER_COUNT))
    )

    # The query plan must be efficient both before and after autovacuum runs.
    tables = "order_rows, open_order_rows, fact_rows, resource_rows"
    for statement in "SELECT", f"VACUUM ANALYZE {tables}":
        ns.execute_sql(statement)
        decision_count, actual_reads = measure_sweep(ns)
        assert decision_count == 4
        assert actual_reads < baseline_reads + OTHER_ORDER_COUNT // 30
