"""Repeats a transaction whose snapshot a shard move has invalidated."""

import logging
from collections.abc import Callable

from sqlalchemy import Connection

from ...projector.storage.database import Database
from ...projector.storage.shards import ShardMoved, detect_shard_moves
from ..projection import create_database_handle, enter_lane_shard
from ..settings import Settings

MAX_SNAPSHOT_RETRIES = 3


def read_stable_snapshot[Result](
    settings: Settings,
    read: Callable[[Connection], Result],
    partition_id: int | None = None,
    *,
    lane: str | None = None,
) -> Result:
    """Calls `run_in_stable_snapshot` on a dedicated connection."""
    with create_database_handle(settings) as database:
        return run_in_stable_snapshot(database, read, partition_id, lane=lane)


def run_in_stable_snapshot[Result](
    database: Database,
    read: Callable[[Connection], Result],
    partition_id: int | None = None,
    *,
    lane: str | None = None,
    by_key: bool = False,
    timeout_seconds: float = 0,
) -> Result:
    """Returns the result of `read` on the shard of `partition_id` or `lane`, or on every shard.

    `read` is called again after `ShardMoved`, so it must be idempotent.
    """

    def read_snapshot() -> Result:
        snapshot = database.snapshot(
            by_key=by_key, timeout_seconds=timeout_seconds, partition_id=partition_id
        )
        with (
            snapshot as connection,
            enter_lane_shard(connection, lane),
            detect_shard_moves(connection),
        ):
            return read(connection)

    return retry_after_shard_move(read_snapshot)


def retry_after_shard_move[Result](run_transaction: Callable[[], Result]) -> Result:
    for _ in range(MAX_SNAPSHOT_RETRIES):
        try:
            return run_transaction()
        except ShardMoved as error:
            logging.getLogger("orderlane").info("%s; retrying with a new snapshot", error)
    return run_transaction()
