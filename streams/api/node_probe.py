"""Detects the Citus worker nodes that the coordinator cannot read.

A read of an unresponsive node occupies a query thread until its timeout, so a few such reads would
block every other lane. The API therefore rejects them without starting a query.
"""

import logging
import time
from concurrent.futures import Future
from functools import partial

from sqlalchemy import Connection, text

from ...projector.storage.database import Database
from ...projector.storage.nodes import NODE_TIMEOUT_SECONDS, Address, list_partitions_by_node
from ..runtime.threads import start_thread

log = logging.getLogger("orderlane")


class NodeProbe:
    """Each probe runs on its own thread, so a hung node delays no other. One server has no node."""

    def __init__(self, database: Database) -> None:
        """`database` must be a dedicated handle, because each failed probe closes its pool."""
        self._database = database
        self._probes: dict[Address, tuple[float, Future[None]]] = {}
        self._failed_nodes: set[Address] = set()
        self.failed_partition_ids: frozenset[int] = frozenset()

    def poll_nodes(self, connection: Connection) -> None:
        """Collects the finished probes and starts the next. `connection` is the coordinator's."""
        partitions_by_node = list_partitions_by_node(connection)
        for address, partition_ids in partitions_by_node.items():
            if address not in self._probes or self._collect_probe(address):
                probe = partial(self._read_shard, partition_ids[0])
                self._probes[address] = time.monotonic(), start_thread("orderlane-node", probe)
        self.failed_partition_ids = frozenset(
            partition_id
            for address in self._failed_nodes
            for partition_id in partitions_by_node.get(address, ())
        )

    def disconnect(self) -> None:
        self._database.disconnect()

    def _collect_probe(self, address: Address) -> bool:
        """Records the state of the node at `address`. Returns whether its probe has finished."""
        started_at, probe = self._probes[address]
        if probe.done():
            self._record_result(address, probe.exception())
            return True
        if time.monotonic() - started_at > NODE_TIMEOUT_SECONDS:
            self._record_result(address, TimeoutError(f"no response in {NODE_TIMEOUT_SECONDS} s"))
        return False

    def _record_result(self, address: Address, error: BaseException | None) -> None:
        if error and address not in self._failed_nodes:
            log.warning("PostgreSQL node %s:%d is unavailable: %s", *address, error)
            self._failed_nodes.add(address)
        elif not error and address in self._failed_nodes:
            log.info("PostgreSQL node %s:%d is available again", *address)
            self._failed_nodes.remove(address)

    def _read_shard(self, partition_id: int) -> None:
        with self._database.transaction(
            timeout_seconds=NODE_TIMEOUT_SECONDS, partition_id=partition_id
        ) as connection:
            connection.execute(text("SELECT kafka_partition FROM partitions"))
