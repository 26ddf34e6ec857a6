"""The transaction of an ARCHIVE or ERASE record opens no connection to another node."""

from orderlane.projector.writer.batch_writer import BEFORE_COMMIT
from orderlane.schemas.messages.control import (
    ARCHIVE,
    ERASE,
    DeadLetterKey,
    Maintenance,
    OrderVersion,
)
from orderlane.streams.admin.maintenance import send_maintenance
from tests.support.citus import NAMESPACE_LOCKS
from tests.support.citus_nodes import read_coordinator_node, read_shards, read_worker_nodes
from tests.support.erasure import send_customer_data

FINISHED_ORDERS = """
    SELECT order_key, max(sequence)
    FROM order_rows JOIN fact_rows USING (order_key, kafka_partition)
    WHERE kafka_partition = %s AND NOT active GROUP BY 1
"""
DEAD_LETTERS = "SELECT generation, kafka_offset FROM dead_letter_rows WHERE kafka_partition = %s"
FORWARDED_SESSIONS = """
    SELECT query FROM pg_stat_activity
    WHERE application_name = 'citus_internal gpid=' || %s AND xact_start IS NOT NULL
"""


def read_forwarded_queries(ns, node):
    """Returns the last query of each session that `node`'s writer in `ns` has on other nodes."""
    with node.connect() as connection:
        [(global_pid,)] = connection.execute(f"""
            SELECT DISTINCT citus_calculate_gpid(citus_nodeid_for_gpid(citus_backend_gpid()), pid)
            FROM {NAMESPACE_LOCKS.format(name=ns.name)} AND mode = 'RowExclusiveLock'
        """)
    queries = []
    for other_node in read_coordinator_node(), *read_worker_nodes():
        with other_node.connect() as connection:
            queries += connection.execute(FORWARDED_SESSIONS, [str(global_pid)])
    return queries


def test_archive_and_erase_records_are_applied_on_the_node_of_their_shard(ns):
    send_customer_data(ns, "alice")
    ns.process()
    shards, records, observations = read_shards(ns), [], []
    with shards[0].node.connect() as connection, connection.transaction(force_rollback=True):
        connection.execute(f"UPDATE {ns.name}.partitions SET halt = NULL")
        assert read_forwarded_queries(ns, shards[0].node) != []
    for partition_id in ns.partitions:
        orders = tuple(OrderVersion(*row) for row in ns.execute_sql(FINISHED_ORDERS, partition_id))
        letters = tuple(DeadLetterKey(*row) for row in ns.execute_sql(DEAD_LETTERS, partition_id))
        records += [
            (partition_id, Maintenance(ERASE, orders=orders, dead_letters=letters)),
            (partition_id, Maintenance(ARCHIVE, orders=orders, archive_id=f"a{partition_id}")),
        ]

    def record_queries(batches):
        for batch in batches:
            observations.append(read_forwarded_queries(ns, shards[batch.kafka_partition].node))

    send_maintenance(ns.settings, records, None, wait=False)
    with BEFORE_COMMIT.inject(record_queries):
        ns.process()

    assert observations == [[]] * len(records)
    assert ns.execute_sql("SELECT count(*) FROM marker_rows") == [(2,)]
    assert ns.execute_sql("SELECT count(*) FROM erased_dead_letter_rows") == [(4,)]
