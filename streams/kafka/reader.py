"""Reads a topic's committed records, from offsets that the caller chooses."""

import time
from collections import defaultdict
from collections.abc import Collection, Generator, Mapping
from typing import Any, Self

from confluent_kafka import KafkaError, TopicPartition
from msgspec import Struct

from ...schemas.errors import AccessError, UnavailableError
from ...schemas.times import LATEST
from ..settings import Settings
from . import clients
from .cluster import Cluster
from .topic_config import read_topic_config

Message = Any
"""A `confluent_kafka.Message` that holds a record, so its partition and offset are never None."""

MAX_RECORDS = 2000
MAX_BYTES = 5 * 1024 * 1024
_READ_TIMEOUT_SECONDS = 15
# A fetch decompresses to at most 64 MiB with lz4 (ratio 255), or 512 MiB with zstd (ratio 32,768).
_FETCH_BYTES, _ZSTD_FETCH_BYTES = 256 * 1024, 16 * 1024
_LOW_RATIO_CODECS = ("lz4", "snappy", "uncompressed")

compression_types: dict[tuple[str, str], str | None] = {}
"""The cached `compression.type`, by bootstrap servers and topic."""


class PositionLost(UnavailableError):
    """The log no longer contains the reader's next offset."""


class FetchedRecords(Struct):
    """The records that one read returned for one partition."""

    messages: list[Message] = []
    end: int | None = None
    """The end offset, if the read reached it. Transactions can leave offset gaps before `end`."""


class LogReader:
    def __init__(self, settings: Settings, topic: str, *, raise_unreadable: bool = True) -> None:
        """With `raise_unreadable=False`, the caller checks `unreadable_causes` itself."""
        self.topic = topic
        self.unreadable_causes: dict[int, str] = {}
        """The cause for each partition that has reached a batch that cannot be decompressed."""
        self._raise_unreadable = raise_unreadable
        fetch_bytes = _choose_fetch_bytes(settings, topic)
        self._connection_errors = clients.ConnectionErrorTracker()
        properties = {
            "error_cb": self._connection_errors.record_error,
            "enable.partition.eof": True,
            "fetch.wait.max.ms": 100,
            "fetch.queue.backoff.ms": 10,
            "fetch.error.backoff.ms": 100,
            "queued.min.messages": 10 * MAX_RECORDS,
            "queued.max.messages.kbytes": 2 * MAX_BYTES // 1024,
            "fetch.max.bytes": fetch_bytes,
            "message.max.bytes": fetch_bytes,
        }
        self.consumer = clients.create_kafka_consumer(settings, properties)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.consumer.close()

    def start(self, offsets: Mapping[int, int]) -> None:
        assignments = [TopicPartition(self.topic, *position) for position in offsets.items()]
        clients.prefetch_topic_metadata(self.consumer, self.topic)
        with clients.translate_kafka_errors(f"read topic {self.topic}"):
            self.consumer.incremental_assign(assignments)

    def stop(self, partitions: Collection[int]) -> None:
        for partition_id in partitions:
            self.unreadable_causes.pop(partition_id, None)
        with clients.translate_kafka_errors(f"read topic {self.topic}"):
            assignments = self.consumer.assignment()
            if entries := [entry for entry in assignments if entry.partition in partitions]:
                self.consumer.incremental_unassign(entries)

    def read(self, timeout: float, limit: int = MAX_RECORDS) -> dict[int, FetchedRecords]:
        """Waits up to `timeout` seconds for the first record, then reads the buffered records.

        Reading stops after `limit` records or `MAX_BYTES` bytes.
        """
        # Raise for an unreadable batch on the next call, so the preceding records are returned.
        if self.unreadable_causes and self._raise_unreadable:
            raise UnavailableError(f"Kafka: {next(iter(self.unreadable_causes.values()))}")
        fetched_by_partition: dict[int, FetchedRecords] = defaultdict(FetchedRecords)
        record_count = byte_count = 0
        with clients.translate_kafka_errors(f"read topic {self.topic}"):
            messages: list[Message] = self.consumer.consume(1, timeout)
            while messages:
                for message in messages:
                    if self.unreadable_causes and message.partition() in self.unreadable_causes:
                        continue
                    if message.error() is None:
                        fetched_by_partition[message.partition()].messages.append(message)
                    else:
                        self._handle_event(message, fetched_by_partition)
                record_count += len(messages)
                byte_count += sum(map(len, messages))
                if record_count >= limit or byte_count >= MAX_BYTES:
                    break
                messages = self.consumer.consume(min(limit - record_count, 50), 0)
        if not fetched_by_partition:
            self._connection_errors.raise_if_access_denied()
        return fetched_by_partition

    def _handle_event(self, message: Message, results: dict[int, FetchedRecords]) -> None:
        error, location = message.error(), f"topic {self.topic} partition {message.partition()}"
        if error.code() == KafkaError._PARTITION_EOF:
            results[message.partition()].end = message.offset()
        elif error.code() in (KafkaError._AUTO_OFFSET_RESET, KafkaError.OFFSET_OUT_OF_RANGE):
            raise PositionLost(f"{location} no longer contains the requested fetch offset")
        elif cause := clients.describe_unreadable_batch(message):
            self.unreadable_causes[message.partition()] = cause
        else:
            raise UnavailableError(f"Kafka: cannot read {location}: {error.str()}")


def get_append_time(message: Message) -> int:
    """Returns the time at which the broker appended the record, in microseconds since 1970."""
    micros: int = message.timestamp()[1] * 1000
    # A record appended before the topic used `LogAppendTime` can have any timestamp.
    return micros if 0 <= micros <= LATEST else 0


def get_headers(message: Message) -> list[tuple[str, Any]] | None:
    try:
        headers: list[tuple[str, Any]] | None = message.headers()
    except UnicodeDecodeError, SystemError:
        # confluent_kafka raises on a header whose name is not UTF-8.
        return None
    return headers


def scan_partition(
    settings: Settings, topic: str, partition: int, start: int, end: int
) -> Generator[list[Message]]:
    """Yields the committed records from offset `start` up to `end`, in bounded chunks."""
    if start >= end:
        return
    with LogReader(settings, topic) as reader:
        reader.start({partition: start})
        last_received_at = time.monotonic()
        while True:
            if fetched := reader.read(0.2).get(partition):
                messages = fetched.messages
                is_at_end = fetched.end is not None and fetched.end >= end
                if is_at_end or (messages and messages[-1].offset() >= end - 1):
                    if messages := [message for message in messages if message.offset() < end]:
                        yield messages
                    return
                if messages:
                    yield messages
                last_received_at = time.monotonic()
            elif time.monotonic() - last_received_at > _READ_TIMEOUT_SECONDS:
                raise _create_timeout_error(topic, partition)


def read_append_times(settings: Settings, topic: str, offsets: Mapping[int, int]) -> dict[int, int]:
    """Returns the append time of the first record at or after each offset, if any."""
    messages = read_first_messages(settings, topic, offsets)
    return {partition: get_append_time(message) for partition, message in messages.items()}


def find_time_offsets(cluster: Cluster, topic: str, times: Mapping[int, int]) -> dict[int, int]:
    """Returns each partition's first offset at or after its time, or else its end offset."""
    end_offsets = cluster.get_end_offsets(topic, times)
    offsets = cluster.find_offsets(topic, times)
    # The broker finds no offset for a time in a trimmed segment that it has not yet removed.
    start_offsets = cluster.get_start_offsets(topic, times.keys() - offsets.keys())
    trimmed_starts = {key: start for key, start in start_offsets.items() if start}
    for partition, first_time in read_append_times(cluster.settings, topic, trimmed_starts).items():
        if first_time // 1000 >= times[partition] // 1000:
            offsets[partition] = start_offsets[partition]
    return end_offsets | offsets


def read_first_messages(
    settings: Settings, topic: str, offsets: Mapping[int, int]
) -> dict[int, Message]:
    """Returns the first record at or after each offset, if any."""
    messages: dict[int, Message] = {}
    if not offsets:
        return messages
    with LogReader(settings, topic) as reader:
        reader.start(offsets)
        unread_ids, deadline = set(offsets), time.monotonic() + _READ_TIMEOUT_SECONDS
        while unread_ids:
            if time.monotonic() > deadline:
                raise _create_timeout_error(topic, min(unread_ids))
            fetched_by_partition = reader.read(0.1, 1)
            for partition, fetched in fetched_by_partition.items():
                if fetched.messages and partition in unread_ids:
                    messages[partition] = fetched.messages[0]
            unread_ids -= fetched_by_partition.keys()
            reader.stop(fetched_by_partition)
    return messages


def _create_timeout_error(topic: str, partition: int) -> UnavailableError:
    location = f"topic {topic} partition {partition}"
    return UnavailableError(f"Kafka: reading {location} timed out after {_READ_TIMEOUT_SECONDS} s")


def _choose_fetch_bytes(settings: Settings, topic: str) -> int:
    """Returns `fetch.max.bytes`. The limit is low because each fetch is fully decompressed."""
    if topic != settings.decisions_topic:  # Only Orderlane writes the other topics, as lz4.
        return _FETCH_BYTES
    key = settings.get_bootstrap_servers(), topic
    if key not in compression_types:
        try:
            if config := read_topic_config(Cluster(settings), topic).values:
                compression_types[key] = config.get("compression.type")
        except AccessError:
            compression_types[key] = None
        except UnavailableError:
            pass  # The read itself reports the outage, and the next reader retries.
    return _FETCH_BYTES if compression_types.get(key) in _LOW_RATIO_CODECS else _ZSTD_FETCH_BYTES
