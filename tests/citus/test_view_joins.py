"""A join of two public views does not crash the coordinator. See the header of v0005_views.sql."""

from collections import Counter
from itertools import product

import pytest

from orderlane.projector.storage.tables import VIEW_NAMES
from tests.support.traffic import generate_mixed_traffic, take_decisions

JOIN_COLUMNS = {
    *("tenant", "lane", "kafka_partition", "order_id", "operation_id"),
    *("account", "party", "code", "merchant_id", "courier_id"),
}


def read_join_columns(connection, view):
    description = connection.execute(f"SELECT * FROM {view} LIMIT 0").description
    return JOIN_COLUMNS.intersection(column.name for column in description)


@pytest.mark.parametrize("source", ["{}", "(SELECT * FROM {})"], ids=["view", "subquery"])
def test_the_coordinator_plans_a_join_of_each_pair_of_views(ns, source):
    """`count(*)` lets the planner remove every join that it can."""
    with ns.connect() as connection:
        columns = {view: read_join_columns(connection, view) for view in VIEW_NAMES}
        for left, right in product(VIEW_NAMES, repeat=2):
            if keys := ", ".join(sorted(columns[left] & columns[right])):
                join = f"{left} a JOIN {source.format(right)} b USING ({keys})"
                plan = connection.execute(f"EXPLAIN SELECT count(*) FROM {join}").fetchall()

                assert "Citus Adaptive" in str(plan), join


@pytest.mark.parametrize(
    "join",
    [
        "ledger_entries JOIN operation_facts f USING (tenant, lane, operation_id)",
        "ledger_entries JOIN party_entries f USING (tenant, lane, operation_id, account)",
        "party_entries JOIN operation_facts f USING (tenant, lane, operation_id, kafka_partition)",
        "orders JOIN (SELECT * FROM operation_facts) f USING (tenant, lane, order_id)",
    ],
)
def test_a_join_across_shards_equals_the_sum_of_each_partition(ns, join):
    ns.send(take_decisions(generate_mixed_traffic(), 300))
    ns.process()
    query = f"SELECT f.action FROM {join}"

    with ns.connect() as connection:
        rows = connection.execute(query).fetchall()
        expected_rows = []
        for (partition_id,) in connection.execute("SELECT kafka_partition FROM partitions"):
            connection.execute(f'SET search_path = "{ns.name}.{partition_id}"')
            expected_rows += connection.execute(query)

    assert expected_rows
    assert Counter(rows) == Counter(expected_rows)
