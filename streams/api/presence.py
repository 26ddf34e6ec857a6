"""Reports an API worker's liveness and lag, as a member of the consumer group `<ns>.api`."""

import logging
import time
from contextlib import closing, suppress
from threading import Event

from confluent_kafka import Consumer, KafkaException, TopicPartition

from ...schemas.errors import OrderlaneError
from ..kafka.clients import create_group_consumer, poll_group_events
from ..kafka.groups import API_GROUP, build_group_id
from ..settings import Settings
from .feed import OutcomeFeed

COMMIT_INTERVAL_SECONDS = 2
RETRY_SECONDS = 30
_POLL_SECONDS = 0.1

log = logging.getLogger("orderlane")


class PresenceReporter:
    """Commits the feed's offsets for the assigned partitions. The API never reads them back."""

    def __init__(self, settings: Settings, feed: OutcomeFeed) -> None:
        self._settings, self._feed = settings, feed
        self._group_id = build_group_id(settings.namespace, API_GROUP)
        self._partition_ids: list[int] = []
        self._commit_at = 0.0

    def run(self, stop: Event) -> None:
        """Runs until `stop` is set. A failure, such as a missing ACL, is logged and retried."""
        logged_error = None
        while not stop.is_set():
            try:
                self._run_member(stop)
            except (OrderlaneError, KafkaException) as error:
                if str(error) != logged_error:
                    logged_error = str(error)
                    log.warning("the console cannot show this API's state: %s", error)
                stop.wait(RETRY_SECONDS)

    def _run_member(self, stop: Event) -> None:
        settings, self._partition_ids = self._settings, []
        with closing(create_group_consumer(settings, {"group.id": self._group_id})) as consumer:
            consumer.subscribe(
                [settings.outcomes_topic], on_assign=self._on_assign, on_revoke=self._on_revoke
            )
            while not stop.wait(_POLL_SECONDS):
                poll_group_events(consumer, f"join group {self._group_id}")
                if time.monotonic() > self._commit_at:
                    self._commit_offsets(consumer)

    def _commit_offsets(self, consumer: Consumer) -> None:
        self._commit_at = time.monotonic() + COMMIT_INTERVAL_SECONDS
        offsets = [
            TopicPartition(self._settings.outcomes_topic, partition_id, position.offset)
            for partition_id, position in self._feed.positions.copy().items()
            if partition_id in self._partition_ids
        ]
        if offsets:
            with suppress(KafkaException):  # The next commit replaces a failed commit.
                consumer.commit(offsets=offsets, asynchronous=True)

    def _on_assign(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        self._partition_ids, self._commit_at = [entry.partition for entry in partitions], 0.0
        consumer.assign([])  # The feed fetches the records.

    def _on_revoke(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        self._partition_ids = []
