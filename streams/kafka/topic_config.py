"""Reads a topic's configuration, and finds the settings under which it could lose records."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from confluent_kafka import KafkaError
from confluent_kafka.admin import ConfigResource, ConfigSource, ResourceType

from ...schemas.errors import AccessError
from .cluster import TIMEOUT_SECONDS, Cluster

BATCH_BYTES = 1_000_000
REPLICAS, MIN_IN_SYNC_REPLICAS = 3, 2

# Maps each setting to its required value and the consequence of any other value.
_REQUIREMENTS = {
    "cleanup.policy": ("delete", "is compacted, which would erase a lane's earlier records"),
    "retention.ms": ("-1", "expires records by age"),
    "retention.bytes": ("-1", "expires records by size"),
    "message.timestamp.type": ("LogAppendTime", "lacks the broker's timestamps"),
}
REQUIRED_CONFIG = {setting: value for setting, (value, _) in _REQUIREMENTS.items()}
# confluent-kafka declares `source` as an enum, but returns its integer value.
_TOPIC_SOURCES = ConfigSource.DYNAMIC_TOPIC_CONFIG, ConfigSource.DYNAMIC_TOPIC_CONFIG.value


class ConfigProblem(NamedTuple):
    resource: str
    """The topic or the server that has the setting."""
    setting: str
    message: str
    """The consequence and the fix."""


class TopicConfig(NamedTuple):
    name: str
    values: Mapping[str, str]
    """The effective settings. A setting that the broker does not report does not apply."""
    overrides: frozenset[str] = frozenset()
    """The settings that are set on the topic itself, as opposed to the brokers' defaults."""

    def find_errors(self) -> Iterator[ConfigProblem]:
        """Yields the settings that make the topic unsafe as a system of record."""
        for setting, (expected, consequence) in _REQUIREMENTS.items():
            if (actual := self.values.get(setting, expected)) != expected:
                yield self._create_problem(setting, f"{consequence} ({setting}={actual})", expected)
        if int(self.values.get("max.message.bytes", BATCH_BYTES)) < BATCH_BYTES:
            consequence = f"would reject batches of {BATCH_BYTES} bytes"
            yield self._create_problem("max.message.bytes", consequence, f"{BATCH_BYTES} or more")

    def find_retention_problems(self) -> Iterator[ConfigProblem]:
        """Yields the retention limits in effect. No limit applies to a compact-only topic."""
        if self.values.get("cleanup.policy") != "compact":
            yield from (error for error in self.find_errors() if "retention" in error.setting)

    def find_replication_problems(self, replica_count: int) -> Iterator[ConfigProblem]:
        """Yields the settings under which a replicated topic can still lose a record."""
        setting, minimum = "min.insync.replicas", MIN_IN_SYNC_REPLICAS
        if replica_count > 1 and int(self.values.get(setting, minimum)) < minimum:
            consequence = "can acknowledge a record that only one broker has"
            yield self._create_problem(setting, consequence, str(minimum))
        if self.values.get("unclean.leader.election.enable") == "true":
            consequence = "can elect a leader that lacks acknowledged records"
            yield self._create_problem("unclean.leader.election.enable", consequence, "false")

    def _create_problem(self, setting: str, consequence: str, expected: str) -> ConfigProblem:
        message = f"topic {self.name} {consequence}; set {setting}={expected}"
        return ConfigProblem(self.name, setting, message)


def read_topic_config(cluster: Cluster, name: str) -> TopicConfig:
    """Returns no settings for a missing topic. Raises `AccessError` if an ACL denies access."""
    resource = ConfigResource(ResourceType.TOPIC, name)
    future = cluster.admin.describe_configs([resource], request_timeout=TIMEOUT_SECONDS)[resource]
    match cluster.get_error_code(future):
        case KafkaError.UNKNOWN_TOPIC_OR_PART:
            return TopicConfig(name, {})
        case KafkaError.TOPIC_AUTHORIZATION_FAILED:
            hint = "grant this principal DescribeConfigs on the topic"
            raise AccessError(f"Kafka denies access to the settings of topic {name}; {hint}")
    entries = cluster.get_result(future, f"read the settings of topic {name}").values()
    values = {entry.name: entry.value for entry in entries if entry.value is not None}
    overrides = frozenset(entry.name for entry in entries if entry.source in _TOPIC_SOURCES)
    return TopicConfig(name, values, overrides)


def find_topic_errors(cluster: Cluster) -> list[ConfigProblem]:
    """Returns the errors in the configuration of the decisions topic and the outcomes topic."""
    configs = [read_topic_config(cluster, name) for name in cluster.topic_names]
    return [error for config in configs for error in config.find_errors()]


def read_replica_count(cluster: Cluster, name: str) -> int:
    """Returns the lowest replication factor among the partitions, or 0 for a missing topic."""
    return topic.replicas if (topic := cluster.find_topic(name)) else 0
