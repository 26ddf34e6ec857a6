"""Writes records in order and without gaps, retrying until Kafka accepts or rejects each record."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from confluent_kafka import KafkaError, KafkaException, Producer

from ...schemas.codecs.framing import HEADER_BYTES
from ...schemas.codecs.records import DECISION_HEADERS
from ...schemas.errors import SendError
from ..settings import Settings
from .clients import create_kafka_client, prefetch_topic_metadata
from .reader import Message
from .registry import Registry, get_schema_registry
from .topic_config import BATCH_BYTES

type Record = tuple[str | bytes | None, bytes]
"""The elements are the key and the value."""
type Headers = list[tuple[str, str | bytes | None]]

_SECONDARY_ERROR_CODES = (KafkaError._PURGE_QUEUE, KafkaError._PURGE_INFLIGHT, KafkaError._FATAL)
_PRODUCER_ID_TTL_SECONDS = 60
"""The TTL is far below a broker's `producer.id.expiration.ms`, which is one day by default."""
DEFAULT_LINGER_MS = 500
"""`linger.ms` is high because librdkafka busy-waits while a batch whose linger has expired is
queued behind another. `drain` flushes explicitly."""
JSON_HEADERS: Headers = [("content-type", b"application/json")]


class LogWriter:
    """The caller limits in-flight records with `drain`. After an error, create a new writer."""

    def __init__(
        self,
        settings: Settings,
        topic: str,
        on_acknowledged: Callable[[Message], None] | None = None,
        linger_ms: int = DEFAULT_LINGER_MS,
        compression: str = "lz4",
    ) -> None:
        self.topic = topic
        registry = get_schema_registry(settings) if topic == settings.decisions_topic else None
        self._framer = registry and _RegistryFramer(registry, topic)
        failures: list[KafkaError] = []
        acknowledged_partitions: set[int] = set()
        self._failures, self._acknowledged_partitions = failures, acknowledged_partitions
        self._deferred_batches: dict[int, list[tuple[Sequence[Record], Headers | None]]] = {}
        self._producer_id_expiry: dict[int, float] = {}

        def handle_delivery(error: KafkaError | None, message: Message) -> None:
            if error:
                failures.append(error)
            elif on_acknowledged:
                acknowledged_partitions.add(message.partition())
                on_acknowledged(message)

        properties = {
            "acks": "all",
            "enable.idempotence": True,
            "enable.gapless.guarantee": True,
            "message.timeout.ms": 0,
            "message.max.bytes": BATCH_BYTES,
            "queue.buffering.max.messages": 0,
            "linger.ms": linger_ms,
            "compression.type": compression,
            "on_delivery": handle_delivery,
            "delivery.report.only.error": on_acknowledged is None,
        }
        self._producer = create_kafka_client(Producer, settings, properties)
        prefetch_topic_metadata(self._producer, topic)

    @property
    def has_deferred_records(self) -> bool:
        """Returns whether any records are deferred, and will be produced only by `drain`."""
        return any(self._deferred_batches.values())

    def write(
        self, partition: int, records: Sequence[Record], headers: Headers | None = None
    ) -> None:
        """Queues `records` without blocking. Raises `SendError` after any rejected record."""
        if self._framer:
            records = self._framer.frame_records(records)
        now = time.monotonic()
        # A broker with no state for this producer id accepts any batch, even after a rejected
        # batch. So send the first record alone, and defer the others until its acknowledgement.
        may_have_expired = now > self._producer_id_expiry.get(partition, 0)
        if records and may_have_expired and partition not in self._deferred_batches:
            self._acknowledged_partitions.discard(partition)
            self._produce_records(partition, records[:1], headers)
            records, self._deferred_batches[partition] = records[1:], []
        if partition not in self._deferred_batches:
            self._produce_records(partition, records, headers)
        elif records:
            self._deferred_batches[partition].append((records, headers))
        if records or partition in self._deferred_batches:
            self._producer_id_expiry[partition] = now + _PRODUCER_ID_TTL_SECONDS

    def drain(self, timeout: float, max_pending: int = 0) -> int:
        """Waits until at most `max_pending` records are unacknowledged, and returns their count.

        With `max_pending=0` the producer is flushed, which overrides `linger.ms`.
        """
        wait = self._producer.poll if max_pending else self._producer.flush
        deadline, poll_seconds = time.monotonic() + timeout, 0.0
        while True:
            with self._translate_errors():
                wait(poll_seconds)
            pending_count = self._produce_deferred_records() + len(self._producer)
            remaining_seconds = deadline - time.monotonic()
            is_drained = pending_count <= max_pending and not self.has_deferred_records
            if remaining_seconds <= 0 or is_drained:
                return pending_count
            # librdkafka truncates a timeout to milliseconds, so a shorter one would busy-wait.
            poll_seconds = min(remaining_seconds, 0.05) + 0.001

    def abandon(self) -> None:
        """Discards the records that have not been sent."""
        self._deferred_batches.clear()
        self._producer.purge(blocking=False)

    def _produce_records(
        self, partition: int, records: Sequence[Record], headers: Headers | None
    ) -> None:
        produce, topic = self._producer.produce, self.topic
        with self._translate_errors():
            for key, value in records:
                if headers:
                    produce(topic, value, key, partition, headers=headers)
                else:
                    produce(topic, value, key, partition)

    def _produce_deferred_records(self) -> int:
        """Produces the deferred records of acknowledged partitions. Returns the remaining count."""
        deferred_batches = self._deferred_batches
        if not deferred_batches:
            return 0
        ready_ids = self._acknowledged_partitions if len(self._producer) else deferred_batches
        for partition in deferred_batches.keys() & ready_ids:
            for records, headers in deferred_batches.pop(partition):
                self._produce_records(partition, records, headers)
        return sum(len(records) for batches in deferred_batches.values() for records, _ in batches)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (KafkaException, SystemError) as error:
            # A rejection is fatal to the producer. The delivery report with the cause comes later.
            with suppress(KafkaException):
                self._producer.poll(0.1)
            # `flush` turns a fatal error into a SystemError.
            is_kafka_error = isinstance(error, KafkaException)
            failure = error.args[0] if is_kafka_error else KafkaError(KafkaError._FATAL)
            self._failures.append(failure)
        if self._failures:
            cause = min(self._failures, key=lambda entry: entry.code() in _SECONDARY_ERROR_CODES)
            message = f"Kafka rejected a record for topic {self.topic}: {cause.str()}"
            raise SendError(message, cause.code())


class _RegistryFramer:
    """Replaces each decision's single-object header with the registry's id for the same schema."""

    def __init__(self, registry: Registry, topic: str) -> None:
        self._registry, self._topic = registry, topic
        # Later versions are fetched on first use: a producer can be upgraded before `init` has
        # registered them.
        self._prefixes = {DECISION_HEADERS[0]: registry.fetch_header(topic)}

    def frame_records(self, records: Sequence[Record]) -> list[Record]:
        framed_records: list[Record] = []
        for key, value in records:
            if (header := value[:HEADER_BYTES]) in DECISION_HEADERS:
                prefix = self._prefixes.get(header) or self._fetch_prefix(header)
                value = prefix + value[HEADER_BYTES:]
            framed_records.append((key, value))
        return framed_records

    def _fetch_prefix(self, header: bytes) -> bytes:
        version = DECISION_HEADERS.index(header) + 1
        prefix = self._prefixes[header] = self._registry.fetch_header(self._topic, version)
        return prefix
