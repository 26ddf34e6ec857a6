"""Test orders that are pending a policy action."""

from tests.support.decisions import (
    HAPPY_PATH,
    MERCHANT_ACTIONS,
    build_decision,
    build_decisions,
    set_courier,
)


def build_policy_workload(name, lane="mitte", **fields):
    """Returns decisions for one order per policy: `<name> due`, `<name> ready`, `<name> paid`."""
    return [
        set_courier(10**6, lane=lane, **fields),
        build_decision("F-SCH-CREATE", f"{name} due", lane, **fields),
        *build_decisions(MERCHANT_ACTIONS, f"{name} ready", lane, **fields),
        *build_decisions(HAPPY_PATH[:-1], f"{name} paid", lane, **fields),
    ]


def get_pending_policy_states(ns):
    """Returns the distinct states of the orders that a policy has yet to advance."""
    rows = ns.execute_sql("""
        SELECT DISTINCT state FROM order_rows WHERE state IN ('scheduled', 'ready', 'completed')
    """)
    return {row.state for row in rows}


def is_workload_complete(ns, order_count):
    return ns.execute_sql("SELECT count(*) FROM order_rows") == [(order_count,)] and not (
        any(status.lag for status in ns.get_status()) or get_pending_policy_states(ns)
    )


def assert_actions_applied_once(ns, group_count):
    """Checks `group_count` policy workloads. Also fails on a rejected retry with a new id."""
    ns.wait_until_idle()
    facts = ns.execute_sql("""
        SELECT action, status, count(*), count(DISTINCT order_key) AS orders FROM fact_rows
        WHERE starts_with(operation_id, 'policy:') GROUP BY 1, 2 ORDER BY 1, 2
    """)
    actions = "ALLOCATE", "F-ASSIGN", "F-SCH-ACT", "F-SETTLE"
    assert facts == [(action, "applied", group_count, group_count) for action in actions]
    ns.assert_consistent()
