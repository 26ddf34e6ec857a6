"""The `init` and `status` commands, which create and inspect a namespace."""

import logging
from typing import Annotated

import typer
from typer import Option

from ... import streams
from ...schemas.messages.control import OUTCOME_UPGRADE_HINT
from ...streams.settings import Settings
from ..options import Json
from ..render import format_count, format_plain_text, print_json, print_table
lazy from ...streams.kafka.cluster import Cluster
lazy from ...streams.processor import partition_status
lazy from ...streams.processor.config_checks import find_durability_warnings
lazy from ...streams.projection import create_database_handle

_PARTITIONS_HELP = "Default: 12. Cannot be changed later."
_LIFECYCLE_HELP = "Lifecycle to install: a file, or pickup."
_OUTCOME_VERSION_HELP = "Outcome schema to publish: 1 or 2. Cannot be lowered."
_FROM_HELP = "Load this checkpoint, or the latest one here, into an empty database."
_FOR_ADOPT_HELP = "With --from: accept replaced or truncated topics, so that `adopt` can follow."

_logger = logging.getLogger("orderlane")


def init(
    settings: Settings,
    partitions: Annotated[int | None, Option(metavar="N", help=_PARTITIONS_HELP)] = None,
    lifecycle: Annotated[str | None, Option(metavar="FILE", help=_LIFECYCLE_HELP)] = None,
    outcome_version: Annotated[int | None, Option(metavar="N", help=_OUTCOME_VERSION_HELP)] = None,
    from_location: Annotated[
        str | None, Option("--from", metavar="LOCATION", help=_FROM_HELP)
    ] = None,
    for_adopt: Annotated[bool, Option("--for-adopt", help=_FOR_ADOPT_HELP)] = False,
    json: Json = False,
) -> None:
    """Create or migrate the topics and the schema. Idempotent."""
    namespace = streams.init(
        partitions,
        lifecycle=lifecycle,
        outcome_version=outcome_version,
        from_location=from_location,
        for_adopt=for_adopt,
        settings=settings,
    )
    if json:
        print_json([namespace])
        return
    state = "created" if namespace.created else "migrated" if namespace.migrated else "up to date"
    partition_text = format_count(namespace.partitions, "partition")
    print(f"namespace {namespace.name} is {state}, with {partition_text}")
    if namespace.checkpoint:
        next_command = "adopt" if namespace.needs_adopt else "process"
        checkpoint = format_plain_text(namespace.checkpoint)
        print(f"loaded checkpoint {checkpoint}; next, run `orderlane {next_command}`")
    if lifecycle is not None and namespace.lifecycle:
        print(f"lifecycle {namespace.lifecycle} is now in force")
    elif lifecycle is not None:
        print(f"lifecycle {format_plain_text(lifecycle)} is already in force")
    if namespace.outcome_version == 1:
        print(f"outcome version is 1; to use charges and payouts, {OUTCOME_UPGRADE_HINT}")
    elif outcome_version is not None:
        print(f"outcome version is {namespace.outcome_version}")


def status(settings: Settings, json: Json = False) -> None:
    """Show each partition's owner, lag, outbox and pending operations.

    Exits 1 if a partition is halted or unavailable, or if a topic's settings can lose records.
    """
    with create_database_handle(settings) as database:
        cluster = Cluster(settings)
        partitions = partition_status.read_partition_statuses(
            cluster, database, allow_unavailable=True
        )
        if json:
            print_json([partitions])
        else:
            _print_partitions(partitions)
        with database.snapshot() as connection:
            for warning in find_durability_warnings(cluster, connection):
                _logger.warning("%s", warning)
    topic_errors = partition_status.get_topic_errors(partitions)
    if topic_errors is None:
        _logger.warning("%s", partition_status.TOPIC_CONFIG_DENIED)
    for message in topic_errors or ():
        _logger.error("%s", message)
    if topic_errors or any(partition.halt or partition.unavailable for partition in partitions):
        raise typer.Exit(1)


def _print_partitions(partitions: list[partition_status.PartitionStatus]) -> None:
    columns = "partition owner next_offset lag outbox waiting parked dead_letters"
    print_table([row for row in partitions if not row.unavailable], columns, limit=None)
    if not any(row.owner or row.unavailable for row in partitions):
        print("no processor is running; start one with `orderlane process`")
    for row in partitions:
        if row.unavailable:
            print(f"partition {row.partition} is unavailable: {format_plain_text(row.unavailable)}")
        if row.halt:
            print(f"partition {row.partition} is halted. {format_plain_text(row.halt)}")
        if row.held_back:
            offset_text = format_count(row.held_back, "offset")
            message = f"a producer's open transaction blocks {offset_text}"
            print(f"partition {row.partition}: {message} (open for {row.held_back_seconds:,} s)")
