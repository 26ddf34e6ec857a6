"""Tracks the metrics and the health of `forward`."""

import time
from collections.abc import Iterator
from contextlib import suppress
from threading import Event

from ...schemas.errors import UnavailableError
from ..consumer.monitor import SubscriberMonitor
from ..kafka.cluster import Cluster
from ..kafka.groups import SINK_PREFIX
from ..kafka.reader import read_append_times
from ..runtime import metrics
from ..runtime.metrics import GaugeSample, Health, Metrics

LAG_INTERVAL_SECONDS = 2


class SinkMonitor:
    """Holds state that one sink's thread writes and the metrics server's threads read."""

    def __init__(self, namespace: str, name: str, registry: Metrics) -> None:
        self.name, self.group = name, SINK_PREFIX + name
        self.subscriber = SubscriberMonitor(namespace, self.group)
        self.stop_cause: str | None = None
        """The error that stopped the sink."""
        self.delivered_at = float("-inf")
        self._metrics = registry
        self._delivered_events = registry.get_series("sink_events_total", name, "delivered")
        self._set_aside_events = registry.get_series("sink_events_total", name, "set_aside")
        self._failures: dict[int, tuple[float, str]] = {}
        """The time of the first failure, and the last cause, for each blocked partition."""

    def record_delivery(self, partition: int, event_count: int) -> None:
        self._delivered_events.inc(event_count)
        self._failures.pop(partition, None)
        self.delivered_at = time.monotonic()

    def record_set_aside(self, partition: int) -> None:
        self._set_aside_events.inc()
        self._failures.pop(partition, None)

    def record_failure(self, partition: int, reason: str, cause: str) -> None:
        self._metrics.get_series("sink_failures_total", self.name, reason).inc()
        first_failure_at, _ = self._failures.get(partition, (time.monotonic(), None))
        self._failures[partition] = first_failure_at, cause

    def get_oldest_failure(self) -> tuple[float, str | None]:
        """Returns the duration in seconds and the cause, or `(0, None)` if no event is failing."""
        for partition in self._failures.copy().keys() - self.subscriber.offsets.keys():
            self._failures.pop(partition, None)  # Another member now owns the partition.
        now = time.monotonic()
        first_failure_at, cause = min(self._failures.copy().values(), default=(now, None))
        return now - first_failure_at, cause


class ForwardMonitor:
    def __init__(self, namespace: str, names: list[str]) -> None:
        self.metrics = Metrics(namespace, self._get_health, self._get_gauges)
        self.sinks = {name: SinkMonitor(namespace, name, self.metrics) for name in names}
        self._end_offsets: dict[int, int] = {}
        self._oldest_records: dict[str, dict[int, tuple[int, int]]] = {name: {} for name in names}
        """The offset and append time of each lagging partition's next outcome, by sink."""

    def sample_lag(self, cluster: Cluster, stop: Event) -> None:
        """Reads the end offsets until `stop` is set. A blocked sink cannot read its own lag."""
        topic = cluster.settings.outcomes_topic
        while not stop.is_set():
            # Each sink's subscription reports an outage.
            with suppress(UnavailableError):
                for sink in self.sinks.values():
                    self._read_oldest_records(cluster, sink)
                partitions = {
                    key for sink in self.sinks.values() for key in sink.subscriber.offsets
                }
                self._end_offsets = cluster.get_end_offsets(topic, partitions)
            stop.wait(LAG_INTERVAL_SECONDS)

    def _read_oldest_records(self, cluster: Cluster, sink: SinkMonitor) -> None:
        """Reads a record only where `sink` is behind the previous sample and has moved since."""
        records, unread_offsets = {}, {}
        for partition, offset in sink.subscriber.offsets.items():
            record = self._oldest_records[sink.name].get(partition)
            if record and record[0] == offset:
                records[partition] = record
            elif offset < self._end_offsets.get(partition, 0):
                unread_offsets[partition] = offset
        settings = cluster.settings
        times = read_append_times(settings, settings.outcomes_topic, unread_offsets)
        records |= {partition: (unread_offsets[partition], at) for partition, at in times.items()}
        self._oldest_records[sink.name] = records

    def _get_gauges(self) -> Iterator[GaugeSample]:
        for name, sink in self.sinks.items():
            yield "sink_failing_seconds", (name,), sink.get_oldest_failure()[0]
            for partition, offset in sink.subscriber.offsets.items():
                record_count = max(self._end_offsets.get(partition, 0) - offset, 0)
                record = self._oldest_records[name].get(partition)
                age = time.time() - record[1] / 1e6 if record and record_count else 0
                yield "sink_lag_records", (name, partition), record_count
                yield "sink_lag_seconds", (name, partition), max(age, 0)

    def _get_health(self) -> Health:
        sinks = self.sinks.values()
        for sink in sinks:
            if cause := sink.stop_cause or sink.subscriber.error:
                return Health(metrics.STALLED, f"sink {sink.name}: {cause}")
        # A failing receiver is not a stall: a restart cannot fix it, and interrupts other sinks.
        failures = {sink.name: sink.get_oldest_failure()[1] for sink in sinks}
        if causes := [f"sink {name}: {cause}" for name, cause in failures.items() if cause]:
            return Health(metrics.DEGRADED, "; ".join(causes))
        if not all(sink.subscriber.has_started for sink in sinks):
            return Health(metrics.STARTING)
        idle_seconds = time.monotonic() - max(sink.delivered_at for sink in sinks)
        return Health(metrics.WORKING if idle_seconds < metrics.BUSY_SECONDS else metrics.IDLE)
