"""Stores the events that webhooks have set aside, in a compacted topic."""

from collections.abc import Collection, Iterable
from datetime import datetime
from threading import Event
from typing import Any, cast

import msgspec
from msgspec import Struct

from ..kafka.cluster import Cluster
from ..kafka.reader import scan_partition
from ..kafka.topics import create_auxiliary_topic, require_topics
from ..kafka.writer import LogWriter, Record
from ..settings import Settings
from .deadlines import wait_for_acknowledgements

_TOPIC_CONFIG = {"cleanup.policy": "compact", "segment.bytes": str(50 * 1024 * 1024)}
_TOMBSTONE = cast(bytes, None)


class FailedEvent(Struct, frozen=True):
    """An event that a webhook's receiver kept rejecting."""

    sink: str
    id: str
    """The event's `webhook-id`."""
    set_aside_at: datetime
    error: str
    """The result of the last attempt."""
    event: dict[str, Any]
    """The CloudEvent, as it was sent."""


class FailedEventStore:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._topic = settings, f"{settings.namespace}.failed-events"
        self._cluster = Cluster(settings)

    def ensure_topic(self) -> None:
        if not self._cluster.has_topic(self._topic):
            create_auxiliary_topic(self._cluster, self._topic, _TOPIC_CONFIG)

    def read_events(self, sinks: Collection[str]) -> list[FailedEvent]:
        """Returns the events of `sinks`, in the order in which they were set aside."""
        cluster, topic = self._cluster, self._topic
        require_topics(cluster)
        if not cluster.has_topic(topic):
            return []
        start, end = cluster.get_start_offset(topic, 0), cluster.get_end_offset(topic, 0)
        latest_values = {
            message.key(): message.value()
            for chunk in scan_partition(self._settings, topic, 0, start, end)
            for message in chunk
        }
        events = map(msgspec.json.Decoder(FailedEvent).decode, filter(None, latest_values.values()))
        return [event for event in events if event.sink in sinks]

    def add_event(self, event: FailedEvent, stop: Event) -> None:
        """Returns after Kafka's acknowledgement, or raises `OrderlaneError`."""
        self.ensure_topic()  # A Kafka restore can remove the topic.
        self._write_records([(_build_key(event), msgspec.json.encode(event))], stop)

    def remove_events(self, events: Iterable[FailedEvent]) -> None:
        if records := [(_build_key(event), _TOMBSTONE) for event in events]:
            self._write_records([*records], Event())

    def _write_records(self, records: list[Record], stop: Event) -> None:
        writer = LogWriter(self._settings, self._topic)
        try:
            writer.write(0, records)
            wait_for_acknowledgements(writer, stop)
        finally:
            writer.abandon()


def _build_key(event: FailedEvent) -> str:
    return f"{event.sink}/{event.id}"
