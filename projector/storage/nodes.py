"""Finds the Citus node of each shard, and reads the nodes independently of each other."""

from collections.abc import Callable, Collection

from sqlalchemy import Connection, text

from .database import Database, get_scope, monitor_shard
from .shards import is_distributed, list_shard_partitions
from .sqlstate import DatabaseOutage

NODE_TIMEOUT_SECONDS = 4
"""The response timeout of a node. A worker's leases on other nodes must outlast this wait."""

_SHARD_NODES = text("""
    SELECT id, nodename, nodeport FROM unnest(CAST(:partition_ids AS smallint[])) AS id
    JOIN pg_dist_shard s ON s.logicalrelid = CAST('partitions' AS regclass)
        AND hashint2(id) BETWEEN CAST(shardminvalue AS integer) AND CAST(shardmaxvalue AS integer)
    JOIN pg_dist_placement USING (shardid)
    JOIN pg_dist_node USING (groupid) WHERE noderole = 'primary' ORDER BY id
""")
_SET_CONNECT_TIMEOUT = text("""
    SELECT current_setting('citus.node_connection_timeout'),
        set_config('citus.node_connection_timeout', :timeout, true)
""")
_WORKER_RESULTS = text("""
    SELECT nodename, nodeport, result FROM run_command_on_workers(:query) WHERE success
    ORDER BY 1, 2
""")

type Address = tuple[str, int]


def format_address(address: Address) -> str:
    return "{}:{}".format(*address)


def read_shard_addresses(connection: Connection) -> dict[int, Address]:
    """Returns the node of each partition's shard. The result is empty on one server."""
    if not is_distributed(connection):
        return {}
    partition_ids = list_shard_partitions(connection, get_scope(connection).schema)
    rows = connection.execute(_SHARD_NODES, {"partition_ids": partition_ids})
    return {partition_id: (host, port) for partition_id, host, port in rows}


def list_partitions_by_node(connection: Connection) -> dict[Address, list[int]]:
    """Returns each node's partitions. The result is empty on one server."""
    partition_ids: dict[Address, list[int]] = {}
    for partition_id, address in read_shard_addresses(connection).items():
        partition_ids.setdefault(address, []).append(partition_id)
    return partition_ids


def read_each_node[Result](
    database: Database,
    read: Callable[[Connection, list[int] | None], Result],
    partition_ids: Collection[int] | None = None,
) -> tuple[list[Result], dict[int, str]]:
    """Calls `read` with a snapshot and the partitions of each node that has one of `partition_ids`.

    Returns the results, and the error of each partition whose node is unavailable. On one server,
    `read` receives None for all partitions. An outage of that server or of the coordinator raises.
    """
    with database.snapshot() as connection:
        if not (ids_by_node := list_partitions_by_node(connection)):
            return [read(connection, None)], {}
    results, errors = [], dict[int, str]()
    for address, node_ids in ids_by_node.items():
        if partition_ids is not None and set(node_ids).isdisjoint(partition_ids):
            continue
        try:
            with database.snapshot() as connection:
                monitor_shard(connection, node_ids[0], NODE_TIMEOUT_SECONDS)
                results.append(read(connection, node_ids))
        except DatabaseOutage as error:
            errors |= dict.fromkeys(node_ids, f"node {format_address(address)}: {error}")
    return results, errors


def query_worker_nodes(connection: Connection, query: str) -> dict[Address, str]:
    """Returns the single value of `query` from each worker node that responds, or '' for NULL."""
    if not is_distributed(connection):
        return {}
    previous_timeout = connection.scalar(
        _SET_CONNECT_TIMEOUT, {"timeout": f"{NODE_TIMEOUT_SECONDS}s"}
    )
    rows = connection.execute(_WORKER_RESULTS, {"query": query}).all()
    connection.execute(_SET_CONNECT_TIMEOUT, {"timeout": previous_timeout})
    return {(host, port): value for host, port, value in rows}
