"""Queries the Kafka admin API for the metadata and offsets of a namespace's topics."""

import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import wait
from typing import Any

from confluent_kafka import IsolationLevel, KafkaError, KafkaException, TopicCollection
from confluent_kafka.admin import AdminClient, OffsetSpec
from confluent_kafka.cimpl import OFFSET_INVALID, TopicPartition
from msgspec import Struct

from ...schemas.errors import AccessError, UnavailableError
from ..settings import Settings
from .clients import ConnectionErrorTracker, create_kafka_client, translate_kafka_errors

TIMEOUT_SECONDS = 6
_POLL_SECONDS = 0.1
_MAX_AGE_SECONDS = 365 * 86400
_LEADER_ELECTION_CODES = (
    KafkaError.LEADER_NOT_AVAILABLE,
    KafkaError.NOT_LEADER_FOR_PARTITION,
    KafkaError.FENCED_LEADER_EPOCH,
    KafkaError.UNKNOWN_LEADER_EPOCH,
    KafkaError.OFFSET_NOT_AVAILABLE,
    KafkaError._NOENT,  # "No leaders found", from metadata cached during the election.
)


class Topic(Struct, frozen=True):
    id: str
    """The id changes when a topic is deleted and recreated under the same name."""
    partitions: int
    replicas: int
    """The lowest replica count among the partitions."""


type Topics = tuple[Topic | None, Topic | None]
"""The decisions topic and the outcomes topic. A missing topic is None."""


class Cluster:
    """Sends admin requests. A request raises `UnavailableError` after `TIMEOUT_SECONDS`."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.topic_names = [settings.decisions_topic, settings.outcomes_topic]
        self._address = settings.get_bootstrap_servers()
        self._has_responded = self._has_ever_responded = False
        self._connection_errors = ConnectionErrorTracker()
        self.admin = self._create_admin_client()

    def get_cluster_id(self) -> str:
        return str(self._describe_cluster().cluster_id)

    def get_broker_hosts(self) -> list[str]:
        return [node.host for node in self._describe_cluster().nodes]

    def get_topics(self) -> Topics:
        return self.request_topics()()

    def request_topics(self) -> Callable[[], Topics]:
        """Sends the request without blocking, and returns a function that waits for the result."""
        futures = self._describe_topics(self.topic_names, TIMEOUT_SECONDS)
        decisions, outcomes = (futures[name] for name in self.topic_names)
        return lambda: (self._resolve_topic(decisions), self._resolve_topic(outcomes))

    def is_serving_topics(self, timeout: float) -> bool:
        """Returns whether a broker responds within `timeout` seconds and both topics exist."""
        futures = self._describe_topics(self.topic_names, timeout)
        return all(self.get_error_code(future) is None for future in futures.values())

    def has_topic(self, name: str) -> bool:
        return self.find_topic(name) is not None

    def find_topic(self, name: str) -> Topic | None:
        """Returns None for a missing topic. Raises `AccessError` if an ACL denies access."""
        future = self._describe_topics([name], TIMEOUT_SECONDS)[name]
        if self.get_error_code(future) == KafkaError.TOPIC_AUTHORIZATION_FAILED:
            raise AccessError(f"Kafka denies access to topic {name}; grant this principal Read")
        return self._resolve_topic(future)

    def get_start_offset(self, topic: str, partition: int) -> int:
        return self.get_start_offsets(topic, [partition])[partition]

    def get_end_offset(self, topic: str, partition: int) -> int:
        return self.get_end_offsets(topic, [partition])[partition]

    def get_start_offsets(self, topic: str, partitions: Iterable[int]) -> dict[int, int]:
        return self._list_offsets(topic, dict.fromkeys(partitions, OffsetSpec.earliest()), False)

    def get_end_offsets(
        self, topic: str, partitions: Iterable[int], *, committed: bool = True
    ) -> dict[int, int]:
        """Returns the last stable offsets, or the high watermarks if `committed` is false."""
        return self._list_offsets(topic, dict.fromkeys(partitions, OffsetSpec.latest()), committed)

    def find_offsets(self, topic: str, times: Mapping[int, int]) -> dict[int, int]:
        """Returns each partition's first offset appended at or after its timestamp in `times`.

        A partition with no such record is omitted.
        """
        times_ms = {partition: max(micros // 1000, 0) for partition, micros in times.items()}
        specs = {partition: OffsetSpec.for_timestamp(times_ms[partition]) for partition in times}
        offsets = self._list_offsets(topic, specs, False)
        return {partition: offset for partition, offset in offsets.items() if offset >= 0}

    def get_result(self, future: Any, action: str) -> Any:
        with translate_kafka_errors(action):
            if self.get_error_code(future) == KafkaError._TIMED_OUT:
                raise self._handle_timeout()
            self._has_responded = self._has_ever_responded = True
            return future.result()

    def get_error_code(self, future: Any) -> int | None:
        """Waits for `future`, and returns its Kafka error code, or None without a Kafka error."""
        while not (future.done() or wait([future], _POLL_SECONDS).done):
            self.admin.poll(0)
            self._connection_errors.raise_if_access_denied()
        error = future.exception()
        return error.args[0].code() if isinstance(error, KafkaException) else None

    def _describe_topics(self, names: list[str], timeout: float) -> Mapping[str, Any]:
        return self.admin.describe_topics(TopicCollection(names), request_timeout=timeout)

    def _describe_cluster(self) -> Any:
        future = self.admin.describe_cluster(request_timeout=TIMEOUT_SECONDS)
        return self.get_result(future, "describe the cluster")

    def _handle_timeout(self) -> UnavailableError:
        cause = self._connection_errors.last_error or "timed out"
        if not self._has_ever_responded and "Connection refused" not in cause:
            # A broker that requires TLS or SASL disconnects, and librdkafka reports no error.
            cause += "; if the broker requires TLS or SASL, check ORDERLANE_KAFKA_CONFIG"
        # Replace the client, which would keep using a failed broker even if other brokers run.
        self.admin, self._has_responded = self._create_admin_client(), False
        return UnavailableError(f"Kafka at {self._address} does not respond: {cause}")

    def _create_admin_client(self) -> AdminClient:
        properties = {"error_cb": self._connection_errors.record_error}
        return create_kafka_client(AdminClient, self.settings, properties)

    def _resolve_topic(self, future: Any) -> Topic | None:
        if self.get_error_code(future) == KafkaError.UNKNOWN_TOPIC_OR_PART:
            return None
        description = self.get_result(future, "describe the topics")
        replicas = min((len(partition.replicas) for partition in description.partitions), default=0)
        return Topic(str(description.topic_id), len(description.partitions), replicas)

    def _list_offsets(self, topic: str, specs: dict[int, Any], committed: bool) -> dict[int, int]:
        request = {TopicPartition(topic, partition): spec for partition, spec in specs.items()}
        if not request:
            return {}
        if not self._has_responded:
            # As a client's first request, `list_offsets` sometimes stalls for half its timeout.
            self.get_topics()
        level = IsolationLevel.READ_COMMITTED if committed else IsolationLevel.READ_UNCOMMITTED
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while True:
            futures = self.admin.list_offsets(
                request, isolation_level=level, request_timeout=TIMEOUT_SECONDS
            )
            error_codes = map(self.get_error_code, futures.values())
            is_electing = any(code in _LEADER_ELECTION_CODES for code in error_codes)
            if not is_electing or time.monotonic() > deadline:
                break
            time.sleep(0.1)
            # Replace the client, which would keep its cached leader epoch for minutes.
            self.admin = self._create_admin_client()
            self.get_topics()
        action = f"list the offsets of topic {topic}"
        offsets = {key.partition: self.get_result(futures[key], action).offset for key in futures}
        # If the broker hangs, librdkafka reports success with `OFFSET_INVALID` as the offset.
        if OFFSET_INVALID in offsets.values():
            raise self._handle_timeout()
        return offsets


def read_record_ages(
    cluster: Cluster, topic: str, offsets: Mapping[int, int], now_micros: int
) -> dict[int, int]:
    """Returns the age, in whole seconds, of the record at each partition's offset.

    The age is found by exponential search on the time index. Unlike a fetch, the search finds
    uncommitted records and needs no Read ACL, which the console lacks. A record under 1 s old
    takes one request.
    """
    min_ages, max_ages = dict.fromkeys(offsets, 0), dict.fromkeys(offsets, _MAX_AGE_SECONDS)
    while ages := {
        partition: min(2 * age or 1, (age + max_ages[partition]) // 2)
        for partition, age in min_ages.items()
        if max_ages[partition] - age > 1
    }:
        times = {partition: now_micros - age * 10**6 for partition, age in ages.items()}
        # `first_offsets` omits a partition whose records are all older than `times[partition]`.
        first_offsets = cluster.find_offsets(topic, times)
        for partition, age in ages.items():
            is_younger = 0 <= first_offsets.get(partition, -1) <= offsets[partition]
            (max_ages if is_younger else min_ages)[partition] = age
    return min_ages
