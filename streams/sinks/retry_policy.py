"""Decides when a webhook's failed event is retried, and when it is set aside."""

from msgspec import Struct

from ..runtime.timeouts import get_backoff_seconds
from .config import WebhookConfig
from .webhook_client import Failure

_RETRY_AFTER_MARGIN_SECONDS = 1
"""Delays a failed event beyond the sink's pause, so that it cannot starve other partitions."""


class _FailingEvent(Struct):
    event_id: str
    failure_count: int = 0
    rejected_seconds: float = 0
    """The time for which the receiver has rejected the event, excluding its outages."""
    last_failure: Failure | None = None
    last_attempt_at: float = 0
    earlier_pause_seconds: float = 0
    """The policy's total pause duration before the event's last attempt."""


class RetryPolicy:
    """Tracks the failing event of each partition. The caller passes the monotonic time as `now`.

    A receiver that rejects every event has an outage. So only a limited number of events is set
    aside without a delivery between them, and the backlog then waits in order.
    """

    def __init__(self, config: WebhookConfig) -> None:
        self.paused_until = float("-inf")
        """The end of the receiver's Retry-After, which applies to all partitions."""
        self._config = config
        self._events: dict[int, _FailingEvent] = {}
        self._consecutive_set_aside_count = 0
        self._delivered_at = float("-inf")
        self._total_pause_seconds: float = 0
        """The sum of the Retry-After delays in the receiver's 429 and 503 responses."""

    @property
    def has_reached_limit(self) -> bool:
        return self._consecutive_set_aside_count >= self._config.max_consecutive_set_aside

    def record_delivery(self, partition: int, now: float) -> None:
        self._events.pop(partition, None)
        self._consecutive_set_aside_count, self._delivered_at = 0, now

    def record_failure(self, partition: int, event_id: str, failure: Failure, now: float) -> None:
        event = self._events.get(partition)
        if event is None or event.event_id != event_id:
            event = self._events[partition] = _FailingEvent(event_id)
        elif self._is_rejection(event):
            # A pause applies to all partitions, so another event's response can have caused it.
            pause_seconds = self._total_pause_seconds - event.earlier_pause_seconds
            event.rejected_seconds += max(now - event.last_attempt_at - pause_seconds, 0)
        event.failure_count += 1
        event.last_failure, event.last_attempt_at = failure, now
        event.earlier_pause_seconds = self._total_pause_seconds
        if failure.is_unavailable:
            self._total_pause_seconds += failure.retry_after_seconds
        self.paused_until = now + failure.retry_after_seconds

    def record_set_aside(self, partition: int) -> None:
        del self._events[partition]
        self._consecutive_set_aside_count += 1

    def has_expired(self, partition: int) -> bool:
        """Returns whether the failing event has been rejected for `set_aside_seconds`."""
        event = self._events[partition]
        is_rejected = event.rejected_seconds > 0 or self._is_rejection(event)
        return is_rejected and event.rejected_seconds >= self._config.set_aside_seconds

    def get_delay_seconds(self, partition: int, now: float, jitter: float) -> float:
        backoff_seconds = get_backoff_seconds(self._events[partition].failure_count, jitter)
        if self.paused_until <= now:
            return backoff_seconds
        return max(backoff_seconds, self.paused_until - now + _RETRY_AFTER_MARGIN_SECONDS)

    def _is_rejection(self, event: _FailingEvent) -> bool:
        """Returns whether the event, and not an outage, caused the event's last failure."""
        is_unavailable = event.last_failure is not None and event.last_failure.is_unavailable
        return not is_unavailable or self._delivered_at > event.last_attempt_at
