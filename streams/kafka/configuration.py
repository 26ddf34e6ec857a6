"""Reads and writes the configuration record, which lets clients route lanes without a database."""

import zlib
from collections.abc import Iterable
from contextlib import closing, suppress
from itertools import chain

from msgspec.structs import replace

from ...schemas.codecs.records import decode_record, encode_control
from ...schemas.errors import AccessError, InputError, OrderlaneError, UnavailableError, Undecodable
from ...schemas.lifecycle.catalog import get_cached_catalog
from ...schemas.messages.control import RULES_VERSION, Configuration
from .cluster import Cluster
from .legacy_lifecycles import to_legacy_file
from .reader import Message, get_headers, scan_partition
from .topic_config import BATCH_BYTES
from .topics import create_auxiliary_topic, require_topics
from .writer import Headers, LogWriter

_RULES_VERSION_HEADER = "rules-version"
"""Producers of release 0.1 read only version 1 of the configuration schema, which has no field for
the rules version. The lifecycles topic and `trim` therefore use that version, and this header."""
_CONFIGURATION_HEADER = "configuration"
"""The header with the real configuration, if the record's value has stubs for release 0.1. It is
compressed, so that both copies of the largest configuration fit in Kafka's 1 MB record."""


def read_configuration(cluster: Cluster) -> Configuration | None:
    """Returns the decisions topic's first configuration, which fixes the partition count.

    If every partition has been trimmed, the result is a later configuration with the same count.
    """
    topic = cluster.settings.decisions_topic
    start_offsets = cluster.get_start_offsets(topic, [0])
    if start_offsets[0]:
        # The first records of partition 0 were deleted. Every complete partition has the same
        # first configuration.
        decisions, _ = cluster.get_topics()
        partition_count = decisions.partitions if decisions else 1
        start_offsets = cluster.get_start_offsets(topic, range(partition_count))
    candidates = sorted((start, partition) for partition, start in start_offsets.items())
    for start, partition in candidates:
        # A trimmed partition has its configuration at an arbitrary distance from its start.
        if start and start < cluster.get_end_offset(topic, partition):
            with suppress(AccessError):
                if configuration := read_lifecycles_record(cluster):
                    return configuration
        if configuration := _find_first_configuration(cluster, partition, start, topic):
            return configuration
    return None


def require_configuration(cluster: Cluster) -> Configuration:
    require_topics(cluster)
    if configuration := read_configuration(cluster):
        return configuration
    topic = cluster.topic_names[0]
    raise OrderlaneError(f"topic {topic} has no configuration record; run `orderlane init`")


def _find_first_configuration(
    cluster: Cluster, partition: int, start: int, topic: str
) -> Configuration | None:
    end = cluster.get_end_offset(topic, partition)
    with closing(scan_partition(cluster.settings, topic, partition, start, end)) as chunks:
        for message in chain.from_iterable(chunks):
            if message.key() is None and (record := _decode_configuration(message)):
                return record
    return None


def encode_compatible_record(configuration: Configuration) -> tuple[bytes, Headers]:
    """Returns a value that release 0.1 can parse, and headers with the rest of `configuration`."""
    headers: Headers = [(_RULES_VERSION_HEADER, str(configuration.rules_version))]
    v1_config = replace(configuration, rules_version=1)
    legacy_config = replace(v1_config, lifecycles=tuple(map(to_legacy_file, v1_config.lifecycles)))
    if legacy_config != v1_config:
        headers.append((_CONFIGURATION_HEADER, zlib.compress(encode_control(v1_config))))
    return encode_control(legacy_config), headers


def apply_configuration_headers(
    configuration: Configuration, headers: Headers | None
) -> Configuration:
    """Reverses `encode_compatible_record`, given the decoded value. Raises `Undecodable`."""
    rules_version = _get_rules_version(configuration, headers)
    if isinstance(compressed := dict(headers or ()).get(_CONFIGURATION_HEADER), bytes):
        record = None
        with suppress(zlib.error):
            record = decode_record(zlib.decompressobj().decompress(compressed, BATCH_BYTES))
        if not isinstance(record, Configuration):
            detail = f"The header {_CONFIGURATION_HEADER!r} is not a compressed configuration."
            raise Undecodable("invalid_configuration", detail)
        configuration = record
    return replace(configuration, rules_version=rules_version)


def _get_rules_version(configuration: Configuration, headers: Headers | None) -> int:
    header = dict(headers or ()).get(_RULES_VERSION_HEADER) or b""
    return int(header) if header.isdigit() and len(header) < 10 else configuration.rules_version


def _decode_configuration(message: Message) -> Configuration | None:
    """Returns None unless `message` has a configuration whose files this release can parse."""
    try:
        if not isinstance(record := decode_record(message.value() or b""), Configuration):
            return None
        get_cached_catalog(record.lifecycles)  # The processor applies the same validation.
    except Undecodable, InputError:
        return None
    headers = get_headers(message)
    # A producer can be older than the namespace, and then uses the stubs and its newest rules.
    rules_version = min(_get_rules_version(record, headers), RULES_VERSION)
    with suppress(Undecodable, InputError):
        full_record = apply_configuration_headers(record, headers)
        get_cached_catalog(full_record.lifecycles)
        record = full_record
    return replace(record, rules_version=rules_version)


def read_producer_configuration(
    cluster: Cluster, initial: Configuration | None = None
) -> Configuration:
    """Returns the latest configuration that every partition of the decisions topic has.

    It is read from the lifecycles topic, because finding it on the decisions topic would require a
    full scan. The default is `initial`, the first configuration, which is read if it is None.
    """
    initial = initial or require_configuration(cluster)
    latest = read_lifecycles_record(cluster) or initial
    rules_version = max(initial.rules_version, latest.rules_version)
    return Configuration(initial.partitions, latest.lifecycles, rules_version)


def publish_producer_configuration(cluster: Cluster, configuration: Configuration) -> None:
    if read_lifecycles_record(cluster) == configuration:
        return
    topic = cluster.settings.lifecycles_topic
    create_auxiliary_topic(cluster, topic)
    _write_to_partitions(cluster, topic, [[0]], *encode_compatible_record(configuration))


def read_lifecycles_record(cluster: Cluster) -> Configuration | None:
    """Returns the last configuration on the lifecycles topic, with its header's rules version."""
    topic = cluster.settings.lifecycles_topic
    if not cluster.has_topic(topic):
        return None
    last_offset = max(cluster.get_end_offset(topic, 0) - 1, cluster.get_start_offset(topic, 0))
    return _find_first_configuration(cluster, 0, last_offset, topic)


def write_configuration(cluster: Cluster, configuration: Configuration) -> None:
    # Write partition 0 last, so that every partition has the record if partition 0 has it.
    phases = range(1, configuration.partitions), [0]
    _write_to_partitions(
        cluster, cluster.settings.decisions_topic, phases, encode_control(configuration)
    )


def replace_configuration(cluster: Cluster, configuration: Configuration) -> None:
    # Write partition 0 first, so that its latest configuration contains every lifecycle file in
    # use, even if the write is interrupted.
    phases = [0], range(1, configuration.partitions)
    _write_to_partitions(
        cluster, cluster.settings.decisions_topic, phases, encode_control(configuration)
    )
    # Publish last, so that no decision which needs the configuration precedes it on a partition.
    publish_producer_configuration(cluster, configuration)


def _write_to_partitions(
    cluster: Cluster,
    topic: str,
    phases: Iterable[Iterable[int]],
    value: bytes,
    headers: Headers | None = None,
) -> None:
    writer = LogWriter(cluster.settings, topic)
    for partitions in phases:
        for partition in partitions:
            writer.write(partition, [(None, value)], headers)
        if writer.drain(30):
            writer.abandon()
            message = f"Kafka did not acknowledge the configuration on topic {topic} in 30 s"
            raise UnavailableError(message)
