"""Restricts a page's reads to its lane's shard, so that the page needs no other node."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from sqlalchemy import Connection

from ...projector.storage.partitions import read_lane_partition_count
from ...projector.storage.shards import detect_shard_moves
from ...streams.kafka.clients import get_lane_partition
from ...streams.projection import enter_lane_shard


@contextmanager
def enter_requested_shard(connection: Connection, lane: str | None) -> Iterator[None]:
    """Enters the shard of the query parameter `lane`, unless trimming could change its value.

    Raises `ShardMoved` on exit if a move has invalidated the snapshot of `connection`.
    """
    stored_lane = lane if lane and lane == lane.strip() else None
    with enter_lane_shard(connection, stored_lane), detect_shard_moves(connection):
        yield


def read_partition_ids(connection: Connection, lane: str | None) -> Sequence[int]:
    """Returns the partition of `lane`, or the partitions of all lanes if `lane` is None."""
    partition_count = read_lane_partition_count(connection)
    return range(partition_count) if lane is None else [get_lane_partition(lane, partition_count)]
