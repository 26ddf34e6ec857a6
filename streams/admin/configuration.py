"""Finds a namespace's latest configuration, and raises its rules version."""

import logging
from collections.abc import Iterator, Sequence

from msgspec.structs import replace
from sqlalchemy import Connection

from ...projector.storage.partitions import Partition, read_lane_partitions
from ...schemas.lifecycle.catalog import add_lifecycle_file, get_cached_catalog
from ...schemas.lifecycle.parser import get_shipped_replacement
from ...schemas.messages.control import RULES_VERSION, Configuration
from ...schemas.messages.entries import Control
from ..kafka.cluster import Cluster
from ..kafka.configuration import (
    publish_producer_configuration,
    read_lifecycles_record,
    read_producer_configuration,
    replace_configuration,
)
from ..kafka.reader import Message, scan_partition
from ..processor.record_decoder import EntryDecoder

log = logging.getLogger("orderlane")


def upgrade_configuration(
    connection: Connection, cluster: Cluster, initial: Configuration, min_rules_version: int
) -> int:
    """Raises the rules version to at least `min_rules_version`, and returns the resulting version.

    `initial` is the log's first configuration. An interrupted upgrade is also completed.
    """
    partitions = read_lane_partitions(connection)
    is_applied = all(row.configuration.rules_version >= RULES_VERSION for row in partitions)
    if is_applied and initial.rules_version >= RULES_VERSION:
        return RULES_VERSION
    producer_config = read_producer_configuration(cluster, initial)
    if is_applied and producer_config.rules_version >= RULES_VERSION:
        return RULES_VERSION
    configurations = [read_latest_configuration(cluster, partition) for partition in partitions]
    old_config = configurations[0]
    # Update the files once per upgrade, so that a user can revert to an earlier release's file.
    is_first_upgrade = old_config.rules_version == 1
    files = old_config.lifecycles
    files = _update_shipped_lifecycles(files) if is_first_upgrade else files
    versions = (config.rules_version for config in (producer_config, *configurations))
    new_config = Configuration(old_config.partitions, files, max(min_rules_version, *versions))
    if set(configurations) != {new_config}:
        replace_configuration(cluster, new_config)
    elif producer_config != new_config:
        publish_producer_configuration(cluster, new_config)
    return new_config.rules_version


def recover_configuration(cluster: Cluster, partitions: Sequence[Partition]) -> Configuration:
    """Returns the configuration to rewrite to a decisions topic that has lost records.

    The rules version is the highest that any partition has applied or that producers have seen.
    """
    versions = [partition.configuration.rules_version for partition in partitions]
    if producer_config := read_lifecycles_record(cluster):
        versions.append(producer_config.rules_version)
    return replace(partitions[0].configuration, rules_version=max(versions))


def read_latest_configuration(cluster: Cluster, partition: Partition) -> Configuration:
    """Returns the configuration that will be active once `partition` is processed to its end."""
    configuration, decoder = partition.configuration, EntryDecoder(partition, None)
    for messages in scan_unprocessed_records(cluster, partition):
        # `init` writes configurations without a key, so records with a key are not decoded.
        for entry in decoder.decode(message for message in messages if message.key() is None):
            if isinstance(entry, Control) and isinstance(entry.record, Configuration):
                rules_version = max(configuration.rules_version, entry.record.rules_version)
                configuration = replace(entry.record, rules_version=rules_version)
    return configuration


def scan_unprocessed_records(cluster: Cluster, partition: Partition) -> Iterator[list[Message]]:
    topic, partition_id = cluster.settings.decisions_topic, partition.kafka_partition
    start = max(partition.next_offset, cluster.get_start_offset(topic, partition_id))
    end = cluster.get_end_offset(topic, partition_id)
    return scan_partition(cluster.settings, topic, partition_id, start, end)


def get_files_by_name(files: tuple[str, ...]) -> dict[str, str]:
    versions = get_cached_catalog(files).versions
    return {version.name: file for version, file in zip(versions, files, strict=True)}


def _update_shipped_lifecycles(files: tuple[str, ...]) -> tuple[str, ...]:
    for name, file in get_files_by_name(files).items():
        if replacement := get_shipped_replacement(name, file):
            files = add_lifecycle_file(files, replacement)
            log.info("updated the unmodified shipped lifecycle %s", name)
    return files
