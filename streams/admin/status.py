"""The `status` command reports the state of each partition."""

from ..kafka.cluster import Cluster
from ..processor.partition_status import PartitionStatus, read_partition_statuses
from ..projection import create_database_handle
from ..settings import Settings


def status(*, settings: Settings | None = None) -> list[PartitionStatus]:
    """Returns each partition's owner, lag, outbox, pending work, dead letters and halt."""
    settings = settings or Settings()
    with create_database_handle(settings) as database:
        return read_partition_statuses(Cluster(settings), database, allow_unavailable=True)
