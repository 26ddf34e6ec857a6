"""Compares a run with faults against a fault-free baseline."""

from msgspec.structs import replace

from tests.support.deployment import Deployment

VIEWS = [
    *("orders", "order_lines", "order_events", "operation_facts", "pending_operations"),
    *("ledger_entries", "capacity_entries", "merchants", "couriers", "deliveries", "settlements"),
    *("order_charges", "party_entries", "balances", "payouts", "dead_letters"),
]


def read_all_view_rows(ns):
    """Returns the rows of each of `VIEWS`, without the columns that hold broker timestamps."""
    with ns.connect() as connection:
        return {view: _read_view_rows(connection, view) for view in VIEWS}


def _read_view_rows(connection, view):
    # The rows are sorted here, because two servers can have different collations.
    rows = [row._asdict() for row in connection.execute(f"SELECT * FROM {view}")]
    for row in rows:
        row.pop("recorded_at", None)
        row.pop("posted_at", None)
    return sorted(rows, key=repr)


def assert_matches_fault_free_run(ns, decisions):
    ns.assert_consistent()
    with Deployment(ns.servers, is_local=True) as baseline:
        baseline.init(len(ns.partitions))
        baseline.send(decisions)
        baseline.process()
        expected, outcomes = read_all_view_rows(baseline), baseline.read_outcomes()
    assert len(outcomes) == len(decisions)
    assert len(expected["operation_facts"]) == len(
        {decision["operation_id"] for decision in decisions}
    )
    for view, rows in read_all_view_rows(ns).items():
        assert rows == expected[view], view
    assert normalize_outcomes(ns.read_outcomes()) == normalize_outcomes(outcomes)


def normalize_outcomes(outcomes):
    """Removes what differs between two namespaces: the name, and the value of `posted_at`."""
    return [
        replace(outcome, namespace="", posted_at=outcome.posted_at is not None)
        for outcome in outcomes
    ]
