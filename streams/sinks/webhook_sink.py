"""Delivers a subscription's outcomes to a webhook, one request at a time."""

import logging
import random
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from threading import Event

import msgspec

from ...schemas.errors import OrderlaneError
from ...schemas.outcome import Outcome
from ..consumer.subscription import RetryLater
from .cloud_events import EventEncoder
from .config import WebhookConfig
from .failed_event_store import FailedEvent, FailedEventStore
from .monitor import SinkMonitor
from .retry_policy import RetryPolicy
from .webhook_client import WebhookClient

log = logging.getLogger("orderlane")


class WebhookSink:
    is_buffered = False

    def __init__(
        self, config: WebhookConfig, store: FailedEventStore, monitor: SinkMonitor, stop: Event
    ) -> None:
        self.monitor = monitor
        self._name, self._store, self._stop = monitor.name, store, stop
        self._encoder, self._policy = EventEncoder(config), RetryPolicy(config)
        self._client = WebhookClient(self._name, config)

    def prepare_topic(self) -> None:
        """Creates the topic of failed events now, so that a missing ACL is reported at startup."""
        self._store.ensure_topic()

    def handle_batch(self, outcomes: Iterator[Outcome]) -> None:
        for outcome in outcomes:
            if body := self._encoder.encode_event(outcome):
                self._deliver_event(outcome.partition, outcome.idempotency_key, body)

    def close(self) -> None:
        self._client.close()

    def _deliver_event(self, partition: int, event_id: str, body: bytes) -> None:
        """Returns if the event was delivered or set aside, and otherwise raises `RetryLater`."""
        policy = self._policy
        if (pause_seconds := policy.paused_until - time.monotonic()) > 0:
            raise RetryLater(pause_seconds)
        failure = self._client.send_event(event_id, body, self._stop)
        now = time.monotonic()
        if failure is None:
            policy.record_delivery(partition, now)
            self.monitor.record_delivery(partition, 1)
            return None
        if self._stop.is_set():  # The shutdown may have cancelled the attempt.
            raise RetryLater(0)
        policy.record_failure(partition, event_id, failure, now)
        cause, level = failure.message, logging.WARNING
        self.monitor.record_failure(partition, failure.reason, cause)
        if policy.has_expired(partition):
            level = logging.ERROR
            if policy.has_reached_limit:
                cause += "; not set aside, because max_consecutive_set_aside is reached"
            else:
                try:
                    return self._set_aside_event(partition, event_id, body, cause)
                except OrderlaneError as error:
                    cause += f"; cannot set it aside: {error}"
        delay_seconds = policy.get_delay_seconds(partition, now, random.random())
        message = "sink %s: event %s of partition %d failed: %s; retrying in %.0f s"
        log.log(level, message, self._name, event_id, partition, cause, delay_seconds)
        raise RetryLater(delay_seconds)

    def _set_aside_event(self, partition: int, event_id: str, body: bytes, cause: str) -> None:
        event = FailedEvent(
            self._name, event_id, datetime.now(UTC), cause, msgspec.json.decode(body)
        )
        self._store.add_event(event, self._stop)
        self._policy.record_set_aside(partition)
        self.monitor.record_set_aside(partition)
        message = "sink %s: set aside event %s after %s; to send it again, use --resend %s"
        log.error(message, self._name, event_id, cause, event_id)
