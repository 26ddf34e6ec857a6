"""The queries of the API and the console read index ranges on Citus, and copy no table."""

from itertools import combinations

from sqlalchemy import event

from orderlane.projector.queries import order_counts, order_list, pending_list, search
from orderlane.projector.queries.order_list import OrderFilter, read_order_page
from orderlane.projector.storage.database import get_driver_connection
from orderlane.projector.storage.shards import enter_shard
from tests.integration.streams.api import test_order_list
from tests.integration.streams.api.test_order_list import FILTER_VALUES, get_start_positions
from tests.support.citus_nodes import read_shards

api, connection = test_order_list.api, test_order_list.connection

_RELATION_IDS = "SELECT array_agg(oid) FROM pg_class WHERE relnamespace = %s::regnamespace"
# The reference to `partitions` routes the statement to the transaction's backend on that node.
_ROWS_READ = """
    SELECT sum(pg_stat_get_xact_tuples_returned(relation_id))
    FROM partitions, unnest(CAST(%s AS oid[])) AS relation_id
"""


def read_relation_ids(ns):
    """Returns one partition of each node, with the oids of that node's shards and indexes."""
    relation_ids = {}
    for node, partition_id in {shard.node: key for key, shard in read_shards(ns).items()}.items():
        with node.connect() as node_connection:
            node_connection.execute("SET citus.show_shards_for_app_name_prefixes = '*'")
            node_connection.execute("SET citus.override_table_visibility = off")
            [(relation_ids[partition_id],)] = node_connection.execute(_RELATION_IDS, [ns.name])
    return relation_ids


def test_every_filter_reads_a_bounded_number_of_rows(api, connection, monkeypatch):
    monkeypatch.setattr(order_list, "MAX_SCANNED_ORDERS", 12)
    relation_ids = read_relation_ids(api.ns)

    def count_rows_read():
        row_count = 0
        for partition_id, ids in relation_ids.items():
            with enter_shard(connection, partition_id):
                row_count += connection.exec_driver_sql(_ROWS_READ, (ids,)).scalar()
        return row_count

    for size in range(3):
        for names in combinations(FILTER_VALUES, size):
            conditions = {name: FILTER_VALUES[name] for name in names}
            initial_count, positions = count_rows_read(), get_start_positions(conditions)
            read_order_page(connection, OrderFilter(**conditions), positions, 2)
            # Each party has about 100 index entries or more in each lane.
            assert len(relation_ids) < count_rows_read() - initial_count < 75, names


def test_no_query_copies_rows_to_the_coordinator_for_a_join(connection):
    plans, driver = [], get_driver_connection(connection)

    def explain_statement(_connection, _cursor, statement, parameters, *_):
        if "_rows" in statement or "operation_conflicts" in statement:
            plans.append(str(driver.execute(f"EXPLAIN {statement}", parameters).fetchall()))

    event.listen(connection, "before_cursor_execute", explain_statement)
    for active in True, False:
        assert order_counts.read_order_counts(connection, active=active).orders
    assert list(order_counts.count_active_orders_by_state(connection, "food"))
    assert search.search_by_id(connection, "m0", []).related_orders
    assert pending_list.count_pending_operations(connection) == {}
    assert pending_list.read_pending_page(connection, None, 1) == []

    assert len(plans) > 20
    assert [plan for plan in plans if "Distributed Subplan" in plan] == []
