"""Reads a policy's partitions shard by shard, and skips the Citus nodes that are unavailable."""

import logging
import time
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from sqlalchemy import Connection

from ...projector.storage.database import Database, monitor_shard
from ...projector.storage.nodes import NODE_TIMEOUT_SECONDS, Address, read_shard_addresses
from ...projector.storage.shards import detect_shard_moves, iterate_shards
from ...schemas.errors import UnavailableError
from ..runtime.threads import start_thread

_PROBE_DELAY_SECONDS = 1

log = logging.getLogger("orderlane")

type _Read[Item] = Callable[[Connection], Iterable[Item]]


class _Node:
    """Reads through the first working route. A failed route is used again after a probe succeeds.

    A probe has its own thread, because a node that does not respond would delay every round.
    """

    def __init__(self, *routes: Database) -> None:
        self.routes = self._working_routes = routes
        self._probe: Future[tuple[Database, ...]] | None = None
        self._last_error = ""

    def read_shards[Item](self, partition_ids: list[int], read: _Read[Item]) -> list[Item]:
        if self._probe and self._probe.done():
            self._working_routes, self._probe = self._probe.result(), None
        if self._working_routes != self.routes and not self._probe:
            probe = partial(self._find_working_routes, partition_ids)
            self._probe = start_thread("orderlane-node", probe)
        while self._working_routes:
            try:
                return _read_route(self._working_routes[0], partition_ids, read)
            except UnavailableError as error:
                self._working_routes, self._last_error = self._working_routes[1:], str(error)
        raise UnavailableError(self._last_error)

    def _find_working_routes(self, partition_ids: list[int]) -> tuple[Database, ...]:
        time.sleep(_PROBE_DELAY_SECONDS)
        for index, route in enumerate(self.routes):
            with suppress(UnavailableError):
                _read_route(route, partition_ids, lambda _: ())
                return self.routes[index:]
        return ()


class ShardReader:
    """Connects to each shard's node, or else reads through the coordinator.

    One server is a single node with a single shard.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._addresses: dict[int, Address] = {}
        self._nodes: dict[Address | None, _Node] = {None: _Node(database)}
        self.errors: dict[Address | None, UnavailableError] = {}
        """The error of each node that the last call to `read_shards` skipped."""

    def close(self) -> None:
        for node in self._nodes.values():
            node.routes[0].disconnect()

    def refresh_routes(self) -> None:
        """Reads each shard's node. Raises unless the schema is at the current version."""
        with self._database.snapshot() as connection:
            self._addresses = read_shard_addresses(connection)
        for address in set(self._addresses.values()).difference(self._nodes):
            direct_route = self._database.create_node_handle(*address, NODE_TIMEOUT_SECONDS)
            self._nodes[address] = _Node(direct_route, self._database)

    def read_shards[Item](self, partition_ids: Collection[int], read: _Read[Item]) -> list[Item]:
        """Returns the items that `read` finds in a snapshot of each shard of `partition_ids`.

        Raises `UnavailableError` only if none of their nodes is available.
        """
        ids_by_node: dict[Address | None, list[int]] = {}
        for partition_id in sorted(partition_ids):
            ids_by_node.setdefault(self._addresses.get(partition_id), []).append(partition_id)
        items: list[Item] = []
        previous_errors, self.errors = self.errors, {}
        for address, node_ids in ids_by_node.items():
            try:
                items += self._nodes[address].read_shards(node_ids, read)
            except UnavailableError as error:
                if len(self.errors) + 1 == len(ids_by_node):
                    raise
                message = f"partitions {node_ids} are unavailable: {error}"
                self.errors[address] = UnavailableError(message)
                if address not in previous_errors:
                    log.warning("%s; retrying", message)
        return items


def _read_route[Item](route: Database, partition_ids: list[int], read: _Read[Item]) -> list[Item]:
    items: list[Item] = []
    with route.transaction(by_key=True, isolation_level="REPEATABLE READ") as connection:
        for shard in iterate_shards(connection, partition_ids):
            if shard is not None:
                monitor_shard(connection, shard, NODE_TIMEOUT_SECONDS)
            # After a move, an order's due time and its version could come from two snapshots.
            with detect_shard_moves(connection):
                items += read(connection)
    return items
