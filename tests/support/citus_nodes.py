"""Inspects and controls the nodes of the Citus cluster at TEST_DATABASE."""

import os
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace
from typing import NamedTuple

from tests.support import citus
from tests.support.postgres_faults import suspend_server

_SHARD_NODES = """
    SELECT id, shardid, nodename, nodeport FROM generate_series(0, %s - 1) AS id
    JOIN pg_dist_shard_placement
        ON shardid = get_shard_id_for_distribution_column('partitions', id::smallint)
"""
_WORKER_NODES = """
    SELECT nodename, nodeport FROM pg_dist_node
    WHERE groupid <> 0 AND shouldhaveshards AND noderole = 'primary' ORDER BY nodeid
"""


class Node(NamedTuple):
    host: str
    port: int

    def connect(self):
        return citus.connect(host=self.host, port=self.port)


class Shard(NamedTuple):
    shard_id: int
    node: Node


def read_coordinator_node():
    with citus.connect() as connection:
        return Node(connection.info.host, connection.info.port)


def read_worker_nodes():
    with citus.connect() as connection:
        return [Node(*row) for row in connection.execute(_WORKER_NODES)]


def read_shards(ns):
    """Returns the shard of the `partitions` table that holds each partition."""
    return {
        row.id: Shard(row.shardid, Node(row.nodename, row.nodeport))
        for row in ns.execute_sql(_SHARD_NODES, len(ns.partitions))
    }


def move_shard(ns, partition_id, mode="block_writes"):
    """Moves the shard of `partition_id` to another worker node, and returns that node."""
    shard_id, source = read_shards(ns)[partition_id]
    target = next(node for node in read_worker_nodes() if node != source)
    statement = "SELECT citus_move_shard_placement(%s, %s, %s, %s, %s, %s)"
    ns.execute_sql(statement, shard_id, *source, *target, mode)
    return target


def run_node_control(action, node):
    """Runs the program TEST_NODE_CONTROL with `action` and the node's port. Returns its stdout."""
    command = [os.environ["TEST_NODE_CONTROL"], action, str(node.port)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


@contextmanager
def kill_node(node):
    """Kills `node`, and starts it again on exit."""
    run_node_control("kill", node)
    try:
        yield
    finally:
        run_node_control("start", node)


def suspend_node(node):
    return suspend_server(SimpleNamespace(pid=int(run_node_control("pid", node))))
