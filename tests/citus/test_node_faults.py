"""Nodes are added, killed and suspended under load. `make faults-citus` runs these tests."""

import os
import time
from collections import Counter

import pytest

from tests.support import citus
from tests.support.citus_load import LEASE_SECONDS, run_under_load, wait_for_outcomes
from tests.support.citus_nodes import (
    Node,
    kill_node,
    read_coordinator_node,
    read_shards,
    read_worker_nodes,
    run_node_control,
    suspend_node,
)
from tests.support.fault_injection import read_decision_end_offsets, read_outcome_end_offsets

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

OUTAGE_SECONDS = 2 * LEASE_SECONDS
"""Exceeds the lease, so that the worker has to acquire the stalled partitions again."""


@pytest.fixture
def spare_node():
    """Yields a running node that is not in the cluster, and removes it from the cluster on exit."""
    host, _, port = os.environ["TEST_SPARE_NODE"].rpartition(":")
    node = Node(host, int(port))
    run_node_control("start", node)
    yield node
    if node in read_worker_nodes():
        with citus.connect() as connection:
            connection.execute("SELECT citus_drain_node(%s, %s, 'block_writes')", node)
            connection.execute("CALL citus_cleanup_orphaned_resources()")
            connection.execute("SELECT citus_remove_node(%s, %s)", node)
    run_node_control("kill", node)


def test_a_node_is_added_and_the_shards_are_rebalanced(spare_node, empty_ns):
    ns, nodes = empty_ns, [*read_worker_nodes(), spare_node]
    ns.init(2 * len(nodes))

    with run_under_load(ns):
        ns.execute_sql("SELECT citus_add_node(%s, %s)", *spare_node)
        ns.execute_sql("SELECT citus_rebalance_start(rebalance_strategy => 'by_shard_count')")
        ns.execute_sql("SELECT citus_rebalance_wait()")

        shard_counts = Counter(shard.node for shard in read_shards(ns).values())
        assert shard_counts == dict.fromkeys(nodes, 2)


@pytest.mark.parametrize("inject_fault", [kill_node, suspend_node])
def test_an_unavailable_worker_node_stalls_only_its_own_partitions(empty_ns, inject_fault):
    ns = empty_ns
    ns.init(4)
    shards = read_shards(ns)
    failed_node = shards[0].node
    available_ids = [key for key, shard in shards.items() if shard.node != failed_node]
    assert available_ids, "the cluster must have at least two worker nodes"

    with run_under_load(ns), inject_fault(failed_node):
        end_time = time.monotonic() + OUTAGE_SECONDS
        while time.monotonic() < end_time:
            wait_for_outcomes(ns, available_ids)
        sent_count = read_decision_end_offsets(ns)[0]
        wait_for_outcomes(ns, available_ids)
        assert read_outcome_end_offsets(ns)[0] < sent_count


def test_the_coordinator_is_killed(empty_ns):
    ns = empty_ns
    ns.init(4)

    with run_under_load(ns), kill_node(read_coordinator_node()):
        time.sleep(OUTAGE_SECONDS)
