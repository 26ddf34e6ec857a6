"""Tracks the metrics and the health of one subscriber."""

import time
from collections.abc import Iterator

from ..runtime import metrics
from ..runtime.metrics import GaugeSample, Health, Metrics


class SubscriberMonitor:
    """Holds state that the subscriber's thread writes and the metrics server's threads read."""

    def __init__(self, namespace: str, group: str) -> None:
        self.metrics = Metrics(namespace, self._get_health, self._get_gauges)
        self._group = group
        self._returned_calls = self.metrics.get_series("subscriber_calls_total", group, "returned")
        self._raised_calls = self.metrics.get_series("subscriber_calls_total", group, "raised")
        self._polled_at: float | None = None
        self._called_at = float("-inf")
        self._blocked_since: dict[int, float] = {}
        """The start time of the first attempt at each partition's current outcome."""
        self._partitions: list[int] = []
        self.error: str | None = None
        """The cause of the current Kafka outage, if any."""
        self.offsets: dict[int, int] = {}
        """The next offset to handle in each assigned partition."""

    @property
    def has_started(self) -> bool:
        return self._polled_at is not None

    def record_poll(self, partitions: list[int], error: Exception | None = None) -> None:
        self._polled_at, self._partitions = time.monotonic(), partitions
        self.error = str(error) if error else None
        for partition in self._blocked_since.keys() - partitions:
            del self._blocked_since[partition]

    def start_call(self, partition: int) -> None:
        self._called_at = time.monotonic()
        self._blocked_since.setdefault(partition, self._called_at)

    def end_call(self, partition: int, *, has_raised: bool) -> None:
        (self._raised_calls if has_raised else self._returned_calls).inc()
        if not has_raised:
            del self._blocked_since[partition]

    def _get_blocked_seconds(self) -> dict[int, float]:
        now, start_times = time.monotonic(), self._blocked_since.copy()
        partitions = {*self._partitions, *start_times}
        return {partition: now - start_times.get(partition, now) for partition in partitions}

    def _get_gauges(self) -> Iterator[GaugeSample]:
        for partition, seconds in self._get_blocked_seconds().items():
            yield "subscriber_blocked_seconds", (self._group, partition), seconds

    def _get_health(self) -> Health:
        if self.error:
            return Health(metrics.STALLED, self.error)
        for partition, seconds in self._get_blocked_seconds().items():
            if seconds > metrics.STALL_SECONDS:
                cause = f"the handler has not completed an outcome of partition {partition}"
                return Health(metrics.STALLED, f"{cause} for {seconds:.0f} s")
        if not self.has_started:
            return Health(metrics.STARTING)
        is_busy = time.monotonic() - self._called_at < metrics.BUSY_SECONDS
        return Health(metrics.WORKING if is_busy else metrics.IDLE)
