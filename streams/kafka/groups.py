"""Names a namespace's consumer groups, and lists, describes and deletes groups."""

import time
from collections.abc import Callable
from typing import Any

from confluent_kafka import (
    ConsumerGroupState,
    ConsumerGroupTopicPartitions,
    KafkaError,
    TopicPartition,
)

from ...schemas.errors import AccessError, OrderlaneError, UnavailableError
from .cluster import TIMEOUT_SECONDS, Cluster

API_GROUP, POLICIES_GROUP, PROCESSOR_GROUP = "api", "policies", "processor"
SUBSCRIBER_GROUP = "subscriber"
SINK_PREFIX = "sink."
"""The prefix of a sink's subscriber group name."""
COORDINATOR_ERROR_CODES = (
    KafkaError.NOT_COORDINATOR,
    KafkaError.COORDINATOR_LOAD_IN_PROGRESS,
    KafkaError.COORDINATOR_NOT_AVAILABLE,
    KafkaError._WAIT_COORD,  # librdkafka's own code for a coordinator that it has not yet found.
)
COORDINATOR_RETRY_SECONDS = 0.1


class GroupAccessError(AccessError):
    """An ACL denies access to a consumer group."""


def build_group_id(namespace: str, *parts: str) -> str:
    return ".".join((namespace, *parts))


def list_group_ids(cluster: Cluster) -> set[str]:
    """Returns the cluster's group ids. Kafka omits groups that the principal may not describe."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while True:
        future = cluster.admin.list_consumer_groups(request_timeout=TIMEOUT_SECONDS)
        result = cluster.get_result(future, "list the consumer groups")
        if not result.errors:
            return {group.group_id for group in result.valid}
        # Each broker lists only the groups that it coordinates, so this result is incomplete.
        if time.monotonic() > deadline:
            raise UnavailableError(f"Kafka: cannot list the consumer groups: {result.errors[0]}")
        time.sleep(COORDINATOR_RETRY_SECONDS)


def count_group_members(cluster: Cluster, group_id: str) -> int | None:
    """Returns None if the group does not exist. Raises `GroupAccessError`."""
    description = _request_group(
        cluster, group_id, "Describe", cluster.admin.describe_consumer_groups, group_id
    )
    if description is None or description.state == ConsumerGroupState.DEAD:
        return None
    return len(description.members)


def read_group_offsets(cluster: Cluster, group_id: str, topic: str) -> list[TopicPartition]:
    request = ConsumerGroupTopicPartitions(group_id)
    result = _request_group(
        cluster, group_id, "Describe", cluster.admin.list_consumer_group_offsets, request
    )
    entries = [entry for entry in result.topic_partitions if entry.topic == topic] if result else []
    for entry in entries:
        if entry.error:
            message = f"cannot read the offsets of group {group_id}: {entry.error.str()}"
            raise UnavailableError(f"Kafka: {message}")
    return entries


def delete_group(cluster: Cluster, group_id: str) -> None:
    """Deletes the group and its offsets, if it exists. Raises if the group has a member."""
    _request_group(cluster, group_id, "Delete", cluster.admin.delete_consumer_groups, group_id)


def _request_group(
    cluster: Cluster, group_id: str, operation: str, send: Callable[..., Any], request: object
) -> Any:
    """Returns the result of an admin request, or None if the group does not exist."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while True:
        future = send([request], request_timeout=TIMEOUT_SECONDS)[group_id]
        error_code = cluster.get_error_code(future)
        if error_code not in COORDINATOR_ERROR_CODES or time.monotonic() > deadline:
            break
        time.sleep(COORDINATOR_RETRY_SECONDS)
    if error_code == KafkaError.GROUP_ID_NOT_FOUND:
        return None
    if error_code == KafkaError.GROUP_AUTHORIZATION_FAILED:
        raise GroupAccessError(
            f"Kafka denies access to group {group_id}; grant this principal {operation}"
        )
    if error_code == KafkaError.NON_EMPTY_GROUP:
        raise OrderlaneError(f"group {group_id} has a running member; stop the service first")
    return cluster.get_result(future, f"{operation.lower()} group {group_id}")
