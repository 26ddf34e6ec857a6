"""Each partition has its own shard, and its transactions stay on that shard's node."""

from collections import Counter

from orderlane.projector.storage import tables
from orderlane.projector.writer.batch_writer import BEFORE_COMMIT
from tests.support.citus import NAMESPACE_LOCKS
from tests.support.citus_nodes import read_coordinator_node, read_shards, read_worker_nodes
from tests.support.traffic import generate_mixed_traffic, take_decisions

DISTRIBUTED_TABLES = """
    SELECT logicalrelid::text AS name, colocationid,
        column_to_column_name(logicalrelid, partkey) AS distribution_column,
        (SELECT count(*) FROM pg_dist_shard s WHERE s.logicalrelid = p.logicalrelid) AS shard_count
    FROM pg_dist_partition p JOIN pg_class c ON c.oid = logicalrelid
    WHERE relnamespace = current_schema()::regnamespace
"""


def read_write_sessions(ns):
    """Returns (node, is_forwarded) for each session that has uncommitted writes in `ns`."""
    query = f"""
        SELECT DISTINCT pid, starts_with(application_name, 'citus_internal')
        FROM {NAMESPACE_LOCKS.format(name=ns.name)} AND mode = 'RowExclusiveLock'
    """
    sessions = []
    for node in read_coordinator_node(), *read_worker_nodes():
        with node.connect() as connection:
            sessions += [(node, is_forwarded) for _, is_forwarded in connection.execute(query)]
    return sessions


def test_init_colocates_the_tables_and_spreads_the_partitions_evenly(empty_ns):
    empty_ns.init(12)

    rows = empty_ns.execute_sql(DISTRIBUTED_TABLES)
    assert {row.name for row in rows} == set(tables.metadata.tables)
    assert {row[1:] for row in rows} == {(rows[0].colocationid, "kafka_partition", 12)}
    shards = read_shards(empty_ns).values()
    assert len({shard.shard_id for shard in shards}) == 12
    shard_counts = Counter(shard.node for shard in shards)
    assert set(shard_counts) == set(read_worker_nodes()[:12])
    assert max(shard_counts.values()) - min(shard_counts.values()) <= 1


def test_a_batch_is_written_by_one_direct_session_on_the_node_of_its_shard(ns):
    """Citus prepares a transaction only on a forwarded session, so this excludes 2PC."""
    shards, observations = read_shards(ns), []
    with ns.connect() as connection, connection.transaction(force_rollback=True):
        connection.execute("UPDATE partitions SET halt = NULL")
        assert set(read_write_sessions(ns)) == {
            (read_coordinator_node(), False),
            *((shard.node, True) for shard in shards.values()),
        }

    def record_sessions(batches):
        observations.extend((batch.kafka_partition, read_write_sessions(ns)) for batch in batches)

    ns.send(take_decisions(generate_mixed_traffic(), 500))
    with BEFORE_COMMIT.inject(record_sessions):
        ns.process()

    assert {partition_id for partition_id, _ in observations} == set(ns.partitions)
    for partition_id, sessions in observations:
        assert sessions == [(shards[partition_id].node, False)]
    ns.assert_consistent()
