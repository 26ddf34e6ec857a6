"""Creates topics, and rejects a decisions or outcomes topic that could lose records."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from ipaddress import ip_address
from itertools import combinations
from typing import Any

from confluent_kafka import KafkaError
from confluent_kafka.cimpl import NewPartitions, NewTopic

from ...schemas.errors import OrderlaneError, UnavailableError
from .cluster import Cluster, Topic
from .topic_config import MIN_IN_SYNC_REPLICAS, REPLICAS, REQUIRED_CONFIG, read_topic_config

DEFAULT_TOPIC_CONFIG = REQUIRED_CONFIG | {
    "max.message.bytes": "1048588",
    # A reader decompresses a whole batch. A 1 MiB zstd batch could expand to gigabytes.
    "compression.type": "lz4",
}
_CONFIG_REJECTIONS = (
    KafkaError.POLICY_VIOLATION,
    KafkaError.INVALID_CONFIG,
    KafkaError.INVALID_REQUEST,
)

log = logging.getLogger("orderlane")


def require_topics(cluster: Cluster) -> tuple[Topic, Topic]:
    decisions, outcomes = cluster.get_topics()
    if decisions and outcomes:
        return decisions, outcomes
    hint = "check the namespace, or create it with `orderlane init`"
    raise OrderlaneError(f"Kafka has no topic {cluster.topic_names[bool(decisions)]}; {hint}")


def check_topics(cluster: Cluster) -> None:
    """Raises `OrderlaneError` if an existing topic's settings could lose or reorder records."""
    for name, topic in zip(cluster.topic_names, cluster.get_topics(), strict=True):
        if topic is None:
            continue
        config = read_topic_config(cluster, name)
        problems = [*config.find_errors()]
        # An override on the topic itself is the operator's choice, and only causes a warning.
        candidates = config.find_replication_problems(topic.replicas)
        problems += [problem for problem in candidates if problem.setting not in config.overrides]
        if problems:
            raise OrderlaneError(problems[0].message)


def create_missing_topics(cluster: Cluster, default_partition_count: int) -> tuple[Topic, Topic]:
    """Creates missing topics, and matches the outcomes topic's partition count to the
    decisions topic's partition count.
    """
    decisions, outcomes = cluster.get_topics()
    partition_count = decisions.partitions if decisions else default_partition_count
    named_topics = zip(cluster.topic_names, (decisions, outcomes), strict=True)
    missing_names = [name for name, topic in named_topics if not topic]
    if missing_names:
        replica_count = _choose_replica_count(cluster, missing_names[-1])
        for name in missing_names:
            _create_topic(cluster, name, partition_count, replica_count, DEFAULT_TOPIC_CONFIG)
    if outcomes and outcomes.partitions < partition_count:
        name = cluster.topic_names[1]
        future = cluster.admin.create_partitions([NewPartitions(name, partition_count)])[name]
        # `INVALID_PARTITIONS` means that another process has already added the partitions.
        if cluster.get_error_code(future) != KafkaError.INVALID_PARTITIONS:
            cluster.get_result(future, f"add partitions to topic {name}")
    topics = _wait_until_available(cluster, cluster.topic_names, partition_count)
    if missing_names:
        check_topics(cluster)  # A provider may accept a setting and ignore it.
    return topics


def create_auxiliary_topic(
    cluster: Cluster,
    name: str,
    config: dict[str, str] = DEFAULT_TOPIC_CONFIG,
    partition_count: int = 1,
) -> None:
    """Creates a topic with at least as many replicas as the decisions topic."""
    decisions, _ = require_topics(cluster)
    replica_count = max(decisions.replicas, cluster.settings.replicas or 1)
    _create_topic(cluster, name, partition_count, replica_count, config)
    _wait_until_available(cluster, [name], partition_count)


def _wait_until_available(
    cluster: Cluster, names: list[str], partition_count: int
) -> tuple[Topic, Topic]:
    """Waits until the metadata of `names` has propagated, and returns `require_topics`' result."""
    deadline, cause = time.monotonic() + 30, "the topic is absent from the cluster metadata"
    while time.monotonic() < deadline:
        try:
            if all(
                cluster.has_topic(name) and cluster.get_end_offsets(name, range(partition_count))
                for name in names
            ):
                return require_topics(cluster)
        except OrderlaneError as error:
            cause = str(error)
        time.sleep(0.02)
    raise UnavailableError(f"new topic {names[0]} is unavailable after 30 s: {cause}")


def is_single_local_broker(cluster: Cluster) -> bool:
    """Returns whether exactly one broker is running, and advertises a loopback address."""
    hosts = cluster.get_broker_hosts()
    if len(hosts) != 1:
        return False
    with suppress(ValueError):
        return ip_address(hosts[0]).is_loopback
    return hosts[0].lower() == "localhost"


def _choose_replica_count(cluster: Cluster, name: str) -> int:
    """Returns the replication factor for a new decisions topic or outcomes topic.

    The factor must not depend on the running broker count, which is lower during an outage.
    """
    if cluster.settings.replicas:
        return cluster.settings.replicas
    if is_single_local_broker(cluster):
        # Metadata omits stopped brokers. Replica assignment includes them, so validate a request.
        request = NewTopic(name, 1, REPLICAS)
        future = cluster.admin.create_topics([request], validate_only=True)[name]
        if cluster.get_error_code(future) == KafkaError.INVALID_REPLICATION_FACTOR:
            return 1
    return max([REPLICAS, *(topic.replicas for topic in cluster.get_topics() if topic)])


def _create_topic(
    cluster: Cluster, name: str, partition_count: int, replica_count: int, config: Mapping[str, str]
) -> None:
    """Creates the topic unless it exists, and omits any optional setting that Kafka rejects."""
    config = {**config, "min.insync.replicas": str(min(replica_count, MIN_IN_SYNC_REPLICAS))}
    config["unclean.leader.election.enable"] = "false"
    if replica_count < REPLICAS:
        # Kafka acknowledges from memory, and relies on other replicas to survive a power failure.
        config["flush.messages"] = "1"
    first_rejection: Any = None
    # A policy's error text has no standard format, so the rejected settings are found by trial.
    for omitted_keys in _iterate_subsets([key for key in config if key not in REQUIRED_CONFIG]):
        trial_config = {key: value for key, value in config.items() if key not in omitted_keys}
        request = NewTopic(name, partition_count, replica_count, config=trial_config)
        future = cluster.admin.create_topics([request])[name]
        error_code = cluster.get_error_code(future)
        if error_code == KafkaError.TOPIC_ALREADY_EXISTS:
            return
        if error_code == KafkaError.INVALID_REPLICATION_FACTOR:
            raise OrderlaneError(_describe_replica_shortage(cluster, name, replica_count, future))
        if error_code not in _CONFIG_REJECTIONS:
            cluster.get_result(future, f"create topic {name}")
            if omitted_keys:
                settings = ", ".join(f"{key}={config[key]}" for key in omitted_keys)
                cause = _get_error_text(first_rejection)
                message = "created topic %s without %s, which Kafka rejects: %s"
                log.warning(message, name, settings, cause)
            return
        first_rejection = first_rejection or future
    raise OrderlaneError(
        f"Kafka rejects topic {name} with {replica_count} replicas, even with only the required "
        f"settings: {_get_error_text(future)}"
    )


def _iterate_subsets(keys: list[str]) -> Iterator[tuple[str, ...]]:
    """Yields all subsets of `keys` in ascending size, beginning with the empty subset."""
    for size in range(len(keys) + 1):
        yield from combinations(keys, size)


def _describe_replica_shortage(cluster: Cluster, name: str, replica_count: int, future: Any) -> str:
    hint = (
        "or accept fewer replicas with --replicas N (ORDERLANE_REPLICAS)"
        if name in cluster.topic_names
        else f"because the topic needs at least as many replicas as {cluster.topic_names[0]}"
    )
    problem = f"Kafka cannot create topic {name} with {replica_count} replicas"
    return f"{problem} ({_get_error_text(future).rstrip('.')}); start the missing brokers, {hint}"


def _get_error_text(future: Any) -> str:
    return str(future.exception().args[0].str())
