"""Configures every librdkafka client, and translates its errors into Orderlane exceptions."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, Producer, murmur2

from ...schemas.errors import AccessError, InputError, UnavailableError
from ..settings import Settings
from .oauth import CALLBACK_PROPERTY, get_token_provider
lazy from .properties import redact_secrets

SESSION_SECONDS = 6
MAX_DECOMPRESSED_BYTES = 256 * 1024 * 1024
"""The limit for a decompressed zstd batch, equal to the maximum expansion of 1 MiB of lz4."""
_LOOKUP_SECONDS = 0.5
_ACCESS_CODES = (KafkaError._AUTHENTICATION, KafkaError._SSL)
_GROUP_REJECTION_CODES = (
    KafkaError.GROUP_AUTHORIZATION_FAILED,
    KafkaError.GROUP_MAX_SIZE_REACHED,
    KafkaError.INCONSISTENT_GROUP_PROTOCOL,
    KafkaError.INVALID_GROUP_ID,
    KafkaError.INVALID_SESSION_TIMEOUT,
    KafkaError._FATAL,
)


def build_client_properties(settings: Settings) -> dict[str, Any]:
    properties: dict[str, Any] = settings.read_kafka_properties()
    if provider := get_token_provider(settings, properties):
        # Request the first token here: confluent-kafka would report a failure as a 10 s timeout.
        # Later refreshes run on librdkafka's background thread, and need no `poll` call.
        provider.get_token()
        properties[CALLBACK_PROPERTY] = lambda _: provider.get_token()
    return {
        "client.id": "orderlane",
        "allow.auto.create.topics": False,
        "reconnect.backoff.max.ms": 1000,
        "socket.keepalive.enable": True,
        "socket.nagle.disable": True,
        "receive.message.max.bytes": MAX_DECOMPRESSED_BYTES,
        # Disable librdkafka's log, because each failure is already raised as an exception.
        "log_level": 0,
        # The log queue is never read. Without `log.queue`, fatal errors print at any `log_level`.
        "log.queue": True,
        **properties,
        "bootstrap.servers": settings.get_bootstrap_servers(),
    }


def create_kafka_client[Client](
    client_class: Callable[..., Client], settings: Settings, properties: dict[str, Any]
) -> Client:
    try:
        return client_class({**build_client_properties(settings), **properties})
    except KafkaException as error:
        cause = redact_secrets(error.args[0].str(), settings.read_kafka_properties())
        raise InputError(f"{settings.kafka_config or 'Kafka'}: {cause}") from None


class ConnectionErrorTracker:
    """Records connection errors, which librdkafka reports only to `error_cb` while it retries."""

    def __init__(self) -> None:
        self.last_error = ""
        self._access_error: str | None = None

    def record_error(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self.last_error = error.str()
        # librdkafka reports `_AUTHENTICATION` for a connection that drops during the SASL
        # handshake. An OAuth client repeats the handshake before each token expires.
        if "handshake failed: Local: Broker transport failure" in error.str():
            return
        # In TLS 1.3 the broker rejects a client's certificate only after the handshake.
        if error.code() in _ACCESS_CODES or "SSL alert number" in error.str():
            self._access_error = error.str()

    def raise_if_access_denied(self) -> None:
        access_error, self._access_error = self._access_error, None
        if access_error:
            raise AccessError(f"Kafka: {access_error}; check the ORDERLANE_KAFKA_CONFIG file")


def create_kafka_consumer(settings: Settings, properties: dict[str, Any]) -> Consumer:
    """Creates a consumer that never commits or resets its offsets automatically."""
    defaults = {
        "group.id": f"{settings.namespace}.processor",
        "group.protocol": "classic",
        "enable.auto.commit": False,
        "enable.auto.offset.store": False,
        "auto.offset.reset": "error",
        "isolation.level": "read_committed",
        "check.crcs": True,  # Brokers do not verify the data that they read from disk.
    }
    return create_kafka_client(Consumer, settings, defaults | properties)


def create_group_consumer(settings: Settings, properties: dict[str, Any]) -> Consumer:
    """Creates a group consumer with a session timeout of `SESSION_SECONDS`."""
    defaults = {
        "partition.assignment.strategy": "roundrobin",
        "session.timeout.ms": SESSION_SECONDS * 1000,
        "heartbeat.interval.ms": 500,
        "topic.metadata.refresh.interval.ms": 5000,
    }
    return create_kafka_consumer(settings, defaults | properties)


def poll_group_events(member: Consumer, action: str) -> None:
    """Runs `member`'s rebalance callbacks, and raises if `poll` returns a join rejection."""
    with translate_kafka_errors(action):
        rejection = None
        while (event := member.poll(0)) is not None:
            if (error := event.error()) and error.code() in _GROUP_REJECTION_CODES:
                rejection = error
        if rejection:
            raise KafkaException(rejection)


def describe_unreadable_batch(event: Message) -> str | None:
    """Returns the cause if `event` is an error for a batch that librdkafka cannot decompress.

    librdkafka fetches such a batch repeatedly, and reports the same error each time.
    """
    error = event.error()
    if error is None or error.code() != KafkaError._BAD_COMPRESSION:
        return None
    return (
        f"The batch at offset {event.offset()} of {event.topic()} partition {event.partition()} "
        "is corrupt, or decompresses to more than receive.message.max.bytes (default "
        f"{MAX_DECOMPRESSED_BYTES}). Raise that property in ORDERLANE_KAFKA_CONFIG if there is "
        "enough memory, and restart."
    )


def prefetch_topic_metadata(client: Consumer | Producer, topic: str) -> None:
    """Prefetches `topic`'s metadata, which a new client would request up to a second later."""
    with suppress(KafkaException):
        client.list_topics(topic, _LOOKUP_SECONDS)


def get_lane_partition(lane: str, partition_count: int) -> int:
    """Returns the partition that Java's default partitioner assigns to `lane`."""
    return murmur2(lane.encode(), partition_count)


@contextmanager
def translate_kafka_errors(action: str) -> Iterator[None]:
    try:
        yield
    except KafkaException as error:
        raise UnavailableError(f"Kafka: cannot {action}: {error.args[0].str()}") from None
