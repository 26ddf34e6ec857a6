"""Routes a worker's transactions to the node that has the partition's shard.

A direct connection takes the coordinator out of the write path, and avoids two-phase commit. A
stale route is only slower, because every node forwards statements to the shard's node.

A route is used only after a background probe has succeeded, and is removed by its first failure.
An unavailable node therefore blocks the worker's thread for at most one response timeout.
"""

import logging
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from threading import Thread

from msgspec import Struct
from sqlalchemy import Connection, text

from ...schemas.errors import OrderlaneError, UnavailableError
from .database import Database, monitor_shard
from .leases import LeaseLost
from .nodes import NODE_TIMEOUT_SECONDS, Address, format_address, read_shard_addresses
from .shards import enter_shard
from .sqlstate import DatabaseOutage

REFRESH_SECONDS = 5
"""The interval between reads of the shards' nodes, and between probes of an unreachable address."""
_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.05, 4.0
_BACKOFF_RESET_SECONDS = 30

# This statement changes no row, but waits like any write while a move blocks the shard.
_PROBE_SHARD = text(
    "UPDATE partitions SET halt = NULL WHERE kafka_partition = :partition_id AND next_offset < 0"
)
# A new node lacks the grants on the shard's views, until `init` runs again.
_PROBE_VIEWS = text("SELECT kafka_partition FROM partitions")

type ShardId = int | None
"""A partition's shard, or None for all shards."""

log = logging.getLogger("orderlane")


class ShardUnavailable(UnavailableError):
    """A transaction on one shard failed, and may have committed. Other shards are unaffected."""

    def __init__(self, partition_id: ShardId, cause: object) -> None:
        subject = "a shard" if partition_id is None else f"partition {partition_id}"
        super().__init__(f"{subject} is unavailable: {cause}")
        self.partition_id = partition_id


class _Node:
    def __init__(self, name: str, database: Database) -> None:
        self.name, self.database = name, database
        self.is_reachable = True
        self.last_error: str | None = None
        self.probe: Thread | None = None
        self.probe_at = 0.0
        self._backoff_seconds, self._failed_at = 0.0, float("-inf")

    def record_failure(self, error: OrderlaneError) -> None:
        now = time.monotonic()
        if now - self._failed_at > _BACKOFF_RESET_SECONDS:
            self._backoff_seconds = _MIN_BACKOFF_SECONDS
        self._failed_at, self.probe_at = now, now + self._backoff_seconds
        self._backoff_seconds = min(self._backoff_seconds * 2, _MAX_BACKOFF_SECONDS)
        self.last_error = f"{self.name}: {error}"


class _Route(Struct, frozen=True):
    node: _Node
    database: Database
    """The node's own handle, or the coordinator's if the node's address is unreachable."""


class ShardRouter:
    """On one server, every shard is always available, and errors are raised unchanged."""

    def __init__(self, coordinator: Database) -> None:
        self._coordinator = coordinator
        self._coordinator_node = _Node("the coordinator", coordinator)
        self._addresses: dict[int, Address] = {}
        self._nodes: dict[Address, _Node] = {}
        self._routes: dict[ShardId, _Route] = {}
        self._refresh: Thread | None = None
        self._refresh_at = 0.0
        self._is_closed = False

    def refresh_routes(self, connection: Connection) -> int:
        """Reads each shard's node from the coordinator. Returns their count, 0 on one server."""
        self._addresses = self._addresses | read_shard_addresses(connection)
        return len(self._addresses)

    def poll_routes(self, shard_ids: Iterable[ShardId]) -> dict[ShardId, str | None]:
        """Starts the probes that are due, and returns the shards that have no route yet.

        Each shard maps to its node's last error, which is None until a probe has failed.
        """
        if not self._addresses:
            return {}
        now = time.monotonic()
        if now > self._refresh_at and not _is_running(self._refresh):
            self._refresh_at = now + REFRESH_SECONDS
            self._refresh = self._start_thread(self._refresh_in_background)
        errors, outdated_ids = {}, dict[_Node, list[ShardId]]()
        for shard_id in shard_ids:
            node, route = self._get_node(shard_id), self._routes.get(shard_id)
            if route is None:
                errors[shard_id] = node.last_error
            if route is None or route.database is not node.database:
                outdated_ids.setdefault(node, []).append(shard_id)
        for node, node_ids in outdated_ids.items():
            if now > node.probe_at and not _is_running(node.probe):
                node.probe = self._start_thread(partial(self._probe_node, node, node_ids))
        return errors

    def group_by_shard[Item](
        self, items: Iterable[Item], get_partition_id: Callable[[Item], int]
    ) -> list[list[Item]]:
        """Returns the groups of `items` that can share a transaction."""
        groups: dict[int | None, list[Item]] = {}
        for item in items:
            groups.setdefault(get_partition_id(item) if self._addresses else None, []).append(item)
        return list(groups.values())

    @contextmanager
    def transaction(self, shard_id: ShardId, *, by_key: bool = False) -> Iterator[Connection]:
        """Opens a transaction on the shard's node. An outage raises `ShardUnavailable`."""
        if not self._addresses:
            with self._coordinator.transaction(by_key=by_key) as connection:
                yield connection
            return
        if (route := self._routes.get(shard_id)) is None:
            raise ShardUnavailable(shard_id, self._get_node(shard_id).last_error)
        try:
            with _open_transaction(route.database, shard_id, by_key) as connection:
                yield connection
        except (DatabaseOutage, LeaseLost) as error:
            route.node.record_failure(error)
            is_node_lost = isinstance(error, DatabaseOutage) and error.is_connection_failure
            for key, other_route in self._routes.copy().items():
                if key == shard_id or (is_node_lost and other_route.node is route.node):
                    del self._routes[key]
            raise ShardUnavailable(shard_id, route.node.last_error) from None

    def disconnect(self) -> None:
        self._is_closed = True
        for node in list(self._nodes.values()):
            node.database.disconnect()

    def _get_node(self, shard_id: ShardId) -> _Node:
        if shard_id is None or (address := self._addresses.get(shard_id)) is None:
            return self._coordinator_node
        if address not in self._nodes:
            database = self._coordinator.create_node_handle(*address, NODE_TIMEOUT_SECONDS)
            self._nodes[address] = _Node(f"node {format_address(address)}", database)
        return self._nodes[address]

    def _start_thread(self, function: Callable[[], None]) -> Thread:
        def run_function() -> None:
            function()
            if self._is_closed:  # `function` may have connected after `disconnect`.
                self.disconnect()
                self._coordinator.disconnect()

        thread = Thread(target=run_function, name="shard-router", daemon=True)
        thread.start()
        return thread

    def _refresh_in_background(self) -> None:
        # The known routes stay valid during an outage of the coordinator.
        with suppress(OrderlaneError), self._coordinator.transaction() as connection:
            self.refresh_routes(connection)

    def _probe_node(self, node: _Node, shard_ids: Collection[ShardId]) -> None:
        try:
            route = _Route(node, self._select_database(node, next(iter(shard_ids))))
            for shard_id in shard_ids:
                if self._routes.get(shard_id) != route:
                    _probe_shard(route.database, shard_id)
                    self._routes[shard_id] = route
        except OrderlaneError as error:
            node.record_failure(error)
        else:
            node.last_error = None

    def _select_database(self, node: _Node, shard_id: ShardId) -> Database:
        """Returns the node's handle, or the coordinator's if only the coordinator reaches it."""
        try:
            _probe_shard(node.database, shard_id)
        except UnavailableError as error:
            try:
                _probe_shard(self._coordinator, shard_id)
            except UnavailableError:
                raise error from None
            try:
                # The node may have recovered between the two probes.
                _probe_shard(node.database, shard_id)
            except UnavailableError:
                if node.is_reachable:
                    fallback = "its partitions are written through the coordinator, which is slower"
                    hint = "after adding a node, run `orderlane init`"
                    message = "cannot use %s directly: %s; %s; %s"
                    log.warning(message, node.name, error, fallback, hint)
                node.is_reachable, node.probe_at = False, time.monotonic() + REFRESH_SECONDS
                return self._coordinator
        node.is_reachable = True
        return node.database


@contextmanager
def _open_transaction(database: Database, shard_id: ShardId, by_key: bool) -> Iterator[Connection]:
    with database.transaction(by_key=by_key) as connection:
        monitor_shard(connection, shard_id, NODE_TIMEOUT_SECONDS)
        yield connection


def _probe_shard(database: Database, shard_id: ShardId) -> None:
    with _open_transaction(database, shard_id, by_key=False) as connection:
        if shard_id is not None:
            connection.execute(_PROBE_SHARD, {"partition_id": shard_id})
        with enter_shard(connection, shard_id):
            connection.execute(_PROBE_VIEWS)


def _is_running(thread: Thread | None) -> bool:
    return thread is not None and thread.is_alive()
