"""Checks for a processor before a command sends records that only a processor can apply."""

import time
from collections.abc import Collection

from ....projector.storage.database import Database
from ....projector.storage.partitions import read_partition_counts
from ....schemas.errors import UnavailableError
from ...runtime.timeouts import WaitTimeout

_MAX_WAIT_SECONDS = 5
"""A partition has no owner for a short time during a processor's startup or a rebalance."""


def check_processor(
    database: Database, partition_ids: Collection[int], timeout: float | None
) -> None:
    """Raises `UnavailableError` unless a processor owns each of `partition_ids`."""
    deadline = WaitTimeout(
        _MAX_WAIT_SECONDS if timeout is None else min(timeout, _MAX_WAIT_SECONDS)
    )
    while unowned_ids := _find_unowned_partitions(database, partition_ids):
        if deadline.has_expired():
            raise UnavailableError(
                f"no processor owns partitions {unowned_ids}, so no record was sent; start "
                "`orderlane process`, and run this command again"
            )
        time.sleep(0.1)


def _find_unowned_partitions(database: Database, partition_ids: Collection[int]) -> list[int]:
    with database.snapshot() as connection:
        counts = read_partition_counts(connection)
    return sorted(partition_id for partition_id in partition_ids if not counts[partition_id].owner)
