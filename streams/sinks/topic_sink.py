"""Writes a subscription's outcomes to a Kafka topic, one batch at a time."""

import logging
import random
from collections import defaultdict
from collections.abc import Iterator
from threading import Event

from ...schemas.errors import OrderlaneError
from ...schemas.outcome import Outcome
from ..consumer.subscription import RetryLater
from ..kafka.clients import get_lane_partition
from ..kafka.cluster import Cluster
from ..kafka.topic_config import read_topic_config
from ..kafka.topics import create_auxiliary_topic, require_topics
from ..kafka.writer import Headers, LogWriter, Record
from ..runtime.timeouts import get_backoff_seconds
from .cloud_events import CONTENT_TYPE, EventEncoder
from .config import TopicConfig
from .deadlines import wait_for_acknowledgements
from .monitor import SinkMonitor

_COMPRESSION = "gzip"
"""Every client decodes gzip. KafkaJS needs a plugin for lz4, snappy and zstd."""
_PORTABLE_COMPRESSION_TYPES = (_COMPRESSION, "uncompressed", "producer")
_HEADERS: Headers = [("content-type", CONTENT_TYPE.encode())]
_DAY_MS = 86_400_000

log = logging.getLogger("orderlane")


class TopicSink:
    is_buffered = True

    def __init__(
        self, config: TopicConfig, cluster: Cluster, monitor: SinkMonitor, stop: Event
    ) -> None:
        self.monitor = monitor
        self._config, self._cluster, self._stop = config, cluster, stop
        self._encoder = EventEncoder(config)
        self._writer: LogWriter | None = None
        self._partition_count = self._failure_count = 0

    def prepare_topic(self) -> None:
        """Creates the topic if it is missing, and rejects a topic that would erase events."""
        cluster, name = self._cluster, self._config.topic
        if topic := cluster.find_topic(name):
            self._check_topic_config()
            self._partition_count = topic.partitions
            return
        topic_config = {
            "cleanup.policy": "delete",
            "retention.ms": str(round(self._config.retention_days * _DAY_MS)),
            "compression.type": _COMPRESSION,
        }
        partition_count = self._config.partitions or require_topics(cluster)[1].partitions
        create_auxiliary_topic(cluster, name, topic_config, partition_count)
        # Another sink or process can have created the topic first, with another partition count.
        topic = cluster.find_topic(name)
        self._partition_count = topic.partitions if topic else partition_count

    def handle_batch(self, outcomes: Iterator[Outcome]) -> None:
        """Returns only after Kafka has acknowledged every event of the batch."""
        records_by_lane: dict[str, list[Record]] = defaultdict(list)
        for outcome in outcomes:
            if body := self._encoder.encode_event(outcome):
                records_by_lane[outcome.lane or ""].append((outcome.lane, body))
        if not records_by_lane:
            return
        try:
            self._write_records(records_by_lane)
        except OrderlaneError as error:
            self.close()
            self._failure_count += 1
            delay_seconds = get_backoff_seconds(self._failure_count, random.random())
            self.monitor.record_failure(outcome.partition, "kafka", str(error))
            log.warning("sink %s: %s; retrying in %.0f s", self.monitor.name, error, delay_seconds)
            raise RetryLater(delay_seconds) from None
        self._failure_count = 0
        self.monitor.record_delivery(outcome.partition, sum(map(len, records_by_lane.values())))

    def close(self) -> None:
        if self._writer:
            self._writer.abandon()
        self._writer = None

    def _write_records(self, records_by_lane: dict[str, list[Record]]) -> None:
        if self._writer is None:
            if self._failure_count:  # The topic may have been deleted or recreated.
                self.prepare_topic()
            settings, topic = self._cluster.settings, self._config.topic
            self._writer = LogWriter(settings, topic, compression=_COMPRESSION)
        for lane, records in records_by_lane.items():
            self._writer.write(get_lane_partition(lane, self._partition_count), records, _HEADERS)
        wait_for_acknowledgements(self._writer, self._stop)

    def _check_topic_config(self) -> None:
        name = self._config.topic
        values = read_topic_config(self._cluster, name).values
        if "compact" in values.get("cleanup.policy", ""):
            raise OrderlaneError(
                f"topic {name} is compacted, which would erase all but each lane's last event; "
                "set cleanup.policy=delete, or use another topic"
            )
        if (codec := values.get("compression.type", "producer")) not in _PORTABLE_COMPRESSION_TYPES:
            log.warning("topic %s has compression.type=%s, which some clients lack", name, codec)
