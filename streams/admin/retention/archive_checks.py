"""The conditions under which `archive` rejects a namespace or a location."""

from collections.abc import Sequence

from sqlalchemy import Connection

from ....projector.retention.archive_files import OWNER_NAME, ArchiveFiles, Owner
from ....projector.retention.archive_queries import read_archive_rows
from ....projector.retention.manifest import has_checkpoints
from ....projector.storage.database import Database
from ....projector.storage.partitions import Partition
from ....schemas.errors import InputError, OrderlaneError, UnavailableError
from ....schemas.messages.control import LEDGER_RULES_VERSION
from ...kafka.cluster import Cluster
from ...processor.partition_status import read_partition_statuses
from ...processor.restore import find_unrestored_partitions


def check_namespace(cluster: Cluster, database: Database, partitions: Sequence[Partition]) -> None:
    """Raises unless the rows of `partitions` are current, and their outcomes have version 2."""
    partition_ids = [partition.kafka_partition for partition in partitions]
    for status in read_partition_statuses(cluster, database):
        if status.halt and status.partition in partition_ids:
            raise OrderlaneError(f"partition {status.partition} is halted. {status.halt}")
    if unrestored_ids := find_unrestored_partitions(cluster, database, partition_ids):
        raise UnavailableError(
            f"the database lags the published outcomes of partitions {unrestored_ids}; "
            "run `orderlane process` until they are restored"
        )
    for partition in partitions:
        if partition.configuration.rules_version < LEDGER_RULES_VERSION:
            raise OrderlaneError(
                f"partition {partition.kafka_partition} has outcome version 1, expected 2, because "
                "a subscriber of release 0.1 would deliver `order_archived`; upgrade the "
                "subscribers, and run `orderlane init --outcome-version 2` and the processor"
            )


def check_location(connection: Connection, files: ArchiveFiles, owner: Owner) -> None:
    """Raises unless the location is unused, or has only batches of `owner`'s history."""
    location, hint = files.location, "pass another location to --to"
    if has_checkpoints(location):
        raise InputError(f"{location} is a checkpoint location, and cannot hold an archive; {hint}")
    stored_owner = files.read_owner()
    if stored_owner and stored_owner.namespace != owner.namespace:
        raise OrderlaneError(
            f"{location} is the archive of namespace {stored_owner.namespace!r}, "
            f"expected {owner.namespace!r}; {hint}"
        )
    published_ids, staged_ids = files.list_published_ids(), files.list_staged_ids()
    applied_ids = read_archive_rows(connection, published_ids + staged_ids).keys()
    # An `adopt` changes the log id, and then only an applied batch proves the ownership.
    if stored_owner != owner and not applied_ids:
        if stored_owner:
            raise OrderlaneError(
                f"{location} is the archive of another deployment's namespace {owner.namespace!r}: "
                f"it has log id {stored_owner.log_id}, expected {owner.log_id}; {hint}"
            )
        if staged_ids:
            raise OrderlaneError(f"{location} has staged batches and no {OWNER_NAME}; {hint}")
    if unknown_ids := sorted(set(published_ids) - applied_ids):
        raise OrderlaneError(
            f"{location} has batch {unknown_ids[0]}, which this database has not applied, so its "
            "orders could be archived twice: the batch is another deployment's, or the database "
            f"and its outcomes were restored from an older backup; {hint}"
        )
