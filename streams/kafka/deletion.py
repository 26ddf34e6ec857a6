"""Deletes the first records of a topic's partitions."""

from collections.abc import Mapping

from confluent_kafka import KafkaError, TopicPartition

from ...schemas.errors import AccessError
from .cluster import Cluster

_TIMEOUT_SECONDS = 30
"""The leader responds after every live replica has raised its start offset."""


def delete_records(cluster: Cluster, topic: str, offsets: Mapping[int, int]) -> None:
    """Deletes the records below each partition's offset. A repeated call has no effect."""
    # Kafka interprets -1 as the end offset, which would delete every record.
    request = [TopicPartition(topic, key, offset) for key, offset in offsets.items() if offset > 0]
    if not request:
        return
    futures = cluster.admin.delete_records(
        request, request_timeout=_TIMEOUT_SECONDS + 5, operation_timeout=_TIMEOUT_SECONDS
    )
    for entry, future in futures.items():
        if cluster.get_error_code(future) == KafkaError.TOPIC_AUTHORIZATION_FAILED:
            hint = "grant this principal Delete on the topic"
            raise AccessError(f"Kafka denies the deletion of records from topic {topic}; {hint}")
        cluster.get_result(future, f"delete records from topic {topic} partition {entry.partition}")
