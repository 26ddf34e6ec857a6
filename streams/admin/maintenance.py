"""Sends maintenance records to their partitions, and waits for their outcomes."""

from collections.abc import Sequence

from msgspec.structs import replace

from ...projector.storage.partitions import read_partitions
from ...schemas.codecs.records import encode_control
from ...schemas.errors import OrderlaneError
from ...schemas.messages.control import (
    MAINTENANCE_RULES_VERSION,
    Configuration,
    ControlRecord,
    Maintenance,
)
from ...schemas.outcome import CONTROL, Outcome
from ..kafka.cluster import Cluster
from ..producer.sender import Sender
from ..projection import open_snapshot
from ..runtime.timeouts import WaitTimeout
from ..settings import Settings
from .configuration import read_latest_configuration


def send_maintenance(
    settings: Settings,
    records: Sequence[tuple[int, Maintenance]],
    timeout: float | None,
    *,
    wait: bool = True,
) -> Sequence[Outcome]:
    """Sends each (partition, record) pair, and returns the outcomes in the same order.

    A processor must be running. Raises `OrderlaneError` if a record cannot be applied. Without
    `wait`, the call returns no outcomes, as soon as Kafka has acknowledged the records.
    """
    if not records:
        return []
    upgrades = _plan_upgrades(settings, {partition_id for partition_id, _ in records})
    control_records: list[tuple[int, ControlRecord]] = [*upgrades.items(), *records]
    with Sender(settings, WaitTimeout(timeout), track_offsets=wait) as sender:
        for partition_id, record in control_records:
            sender.send_to_partition(partition_id, encode_control(record))
        if not wait:
            return []
        outcomes = sender.wait_for_outcomes()[len(upgrades) :]
    for (_, record), outcome in zip(records, outcomes, strict=True):
        check_control_outcome(outcome, record.action)
    return outcomes


def check_control_outcome(outcome: Outcome, record_name: str) -> None:
    """Raises `OrderlaneError` if the control record of `outcome` became a dead letter."""
    if outcome.status != CONTROL:
        location = f"partition {outcome.partition}, offset {outcome.offset}"
        cause = f"became a dead letter ({outcome.reason}): {outcome.detail}"
        raise OrderlaneError(f"the {record_name} record at {location} {cause}")


def _plan_upgrades(settings: Settings, partition_ids: set[int]) -> dict[int, Configuration]:
    """Returns a configuration for each partition that needs one to decode maintenance records.

    `init` upgrades only the partitions that lanes map to. Raises if it has not done so.
    """
    with open_snapshot(settings) as connection:
        partitions = read_partitions(connection)
    upgrades = {}
    for partition in partitions:
        partition_id, configuration = partition.kafka_partition, partition.configuration
        has_lanes = partition_id < configuration.partitions
        if configuration.rules_version >= MAINTENANCE_RULES_VERSION or not (
            has_lanes or partition_id in partition_ids
        ):
            continue
        configuration = read_latest_configuration(Cluster(settings), partition)
        if (version := configuration.rules_version) >= MAINTENANCE_RULES_VERSION:
            continue
        if has_lanes:
            raise OrderlaneError(
                f"partition {partition_id} has rules version {version}, expected at least "
                f"{MAINTENANCE_RULES_VERSION}; run `orderlane init` first"
            )
        upgrades[partition_id] = replace(configuration, rules_version=MAINTENANCE_RULES_VERSION)
    return upgrades
