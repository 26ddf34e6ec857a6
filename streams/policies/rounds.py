"""Runs a policy in rounds: find the applied offsets, read the projection, send decisions."""

import logging
import time
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterator
from contextlib import closing
from functools import partial
from threading import Event
from typing import NamedTuple

from sqlalchemy import Connection

from ...projector.queries.due_orders import SqlPolicyView
from ...projector.queries.policy_view import Scope
from ...projector.storage.clock import DatabaseClock, ServerClock
from ...projector.storage.partitions import read_partitions, read_positions_and_catalogs
from ...projector.storage.sqlstate import RejectedWrite
from ...schemas.codecs.records import encode_decision
from ...schemas.errors import OrderlaneError, SqlProgrammingError
from ...schemas.lifecycle.catalog import Catalog
from ...schemas.messages.decision import Decision
from ..kafka.clients import get_lane_partition
from ..kafka.continuity import CHECK_SECONDS
from ..kafka.reader import get_append_time
from ..processor.halts import TopicSnapshot
from ..producer.sender import Sender
from ..projection import create_database_handle
from ..runtime.timeouts import WaitTimeout
from ..settings import Settings
from .monitor import PolicyMonitor
from .policy import Policy
from .shard_reader import ShardReader

_MAX_SAMPLES = 1000
_SEND_TIMEOUT_SECONDS = 5
_BROKER_CLOCK_TTL_SECONDS = 60
_MAX_CLOCK_SKEW_MICROS = 1_000_000
_MIN_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 0.005, 0.1

log = logging.getLogger("orderlane")


class _OffsetSample(NamedTuple):
    end_offset: int
    server_time: int
    monotonic_time: float


class _AppliedTimeTracker:
    """Uses timestamped end offsets to derive the time up to which a partition is applied."""

    def __init__(self) -> None:
        self._samples: deque[_OffsetSample] = deque()
        self.view_time = self.last_send_time = time.monotonic()
        """A sample taken before `last_send_time` does not include the policy's latest decisions."""

    def add_sample(self, sample: _OffsetSample) -> None:
        while self._samples and self._samples[-1].end_offset >= sample.end_offset:
            self._samples.pop()
        if len(self._samples) == _MAX_SAMPLES:
            self._samples.pop()
        self._samples.append(sample)

    def get_applied_time(self, next_offset: int) -> int | None:
        while len(self._samples) > 1 and self._samples[1].end_offset <= next_offset:
            self._samples.popleft()
        sample = self._samples[0]
        if sample.end_offset > next_offset or sample.monotonic_time < self.last_send_time:
            return None
        self.view_time = sample.monotonic_time
        return sample.server_time


class RoundRunner:
    """Runs a policy's rounds. After any error, close and recreate the runner; no state is lost."""

    def __init__(self, settings: Settings, policy: Policy, tenant: str | None) -> None:
        self._policy, self._tenant = policy, tenant
        self._broker_clock = broker_clock = ServerClock(_BROKER_CLOCK_TTL_SECONDS)
        self._sender = Sender(
            settings,
            WaitTimeout(seconds=_SEND_TIMEOUT_SECONDS),
            on_acknowledged=lambda message: broker_clock.synchronize(get_append_time(message)),
        )
        self._cluster = self._sender.cluster
        database = create_database_handle(settings)
        self._database_clock = DatabaseClock(database)
        self.shard_reader = ShardReader(database)
        self._trackers: dict[int, _AppliedTimeTracker] = {}
        self._next_log_check_time = 0.0
        self._lost_partitions: set[int] = set()
        self._unchecked_partitions: set[int] = set()
        self.trigger_actions: set[str] = set()
        self.sent_counts: Counter[str] = Counter()
        """The number of decisions sent in the last round, by action."""

    def get_view_times(self) -> dict[int, float]:
        return {partition_id: tracker.view_time for partition_id, tracker in self._trackers.items()}

    def close(self) -> None:
        self._sender.abandon()
        self.shard_reader.close()

    def run(self, partitions: Collection[int]) -> bool:
        """Runs one round. Returns True if a partition was skipped because its processor lags."""
        trackers = self._trackers = {
            partition_id: self._trackers.get(partition_id) or _AppliedTimeTracker()
            for partition_id in partitions
        }
        self.sent_counts = Counter()
        if not trackers:
            return False
        if time.monotonic() > self._next_log_check_time:
            self._check_logs(partitions)
        # Read the clock first, so the end offsets include every record appended before `now`.
        monotonic_time, now = time.monotonic(), self.get_time()
        topic = self._cluster.topic_names[0]
        end_offsets = self._cluster.get_end_offsets(topic, trackers, committed=False)
        for partition_id, end_offset in end_offsets.items():
            trackers[partition_id].add_sample(_OffsetSample(end_offset, now, monotonic_time))
        results = self.shard_reader.read_shards(trackers, self._decide_on_shard)
        if decisions := [decision for _, decisions in results for decision in decisions]:
            self._send_decisions(decisions)
        return sum(len(scope.applied_until) for scope, _ in results) < len(trackers)

    def _decide_on_shard(self, connection: Connection) -> Iterator[tuple[Scope, list[Decision]]]:
        """Reads a partition's offset and its orders in one snapshot, as `applied_until` needs."""
        partition_ids = self._trackers.keys() - self._lost_partitions - self._unchecked_partitions
        times_by_catalog: dict[Catalog, dict[int, int]] = defaultdict(dict)
        for partition_id, (offset, catalog) in read_positions_and_catalogs(connection).items():
            if partition_id not in partition_ids:
                continue
            if applied_time := self._trackers[partition_id].get_applied_time(offset):
                times_by_catalog[catalog][partition_id] = applied_time
        for catalog, times in times_by_catalog.items():
            self.trigger_actions |= self._policy.get_trigger_actions(catalog)
            scope = Scope(times, self._tenant)
            yield scope, self._policy.decide(SqlPolicyView(connection), scope, catalog)

    def _check_logs(self, partition_ids: Collection[int]) -> None:
        """Finds the partitions whose stored offset refers to a log that Kafka no longer has."""
        self.shard_reader.refresh_routes()
        read_rows = partial(read_partitions, partition_ids=partition_ids)
        rows = self.shard_reader.read_shards(partition_ids, read_rows)
        self._unchecked_partitions = set(partition_ids) - {row.kafka_partition for row in rows}
        logs = TopicSnapshot.read(self._cluster, rows)
        lost_rows = {row.kafka_partition: row for row in rows if logs.has_lost_decisions(row)}
        for partition_id in lost_rows.keys() - self._lost_partitions:
            cause = logs.find_halt_cause(lost_rows[partition_id], None)
            log.error(
                "policy %s: partition %d is halted. %s", self._policy.name, partition_id, cause
            )
        self._lost_partitions = set(lost_rows)
        self._next_log_check_time = time.monotonic() + CHECK_SECONDS

    def get_time(self) -> int:
        """Returns the database time, or the broker time if the database clock is over 1 s ahead.

        The rules reject a timer that is early by the broker's clock, so using the broker time
        avoids retries of that timer.
        """
        now, broker_time = self._database_clock.get_time(), self._broker_clock.get_time()
        return broker_time if broker_time and now > broker_time + _MAX_CLOCK_SKEW_MICROS else now

    def _send_decisions(self, decisions: list[Decision]) -> None:
        self._sender.send((decision.lane, encode_decision(decision)) for decision in decisions)
        self._sender.flush()
        self.sent_counts.update(decision.action for decision in decisions)
        now, partition_count = time.monotonic(), self._sender.configuration.partitions
        for lane in {decision.lane for decision in decisions}:
            self._trackers[get_lane_partition(lane, partition_count)].last_send_time = now


class PolicyWorker:
    """Runs one policy on a dedicated thread, which Faust and the other policies cannot block."""

    def __init__(
        self, settings: Settings, policy: Policy, tenant: str | None, monitor: PolicyMonitor
    ) -> None:
        self.policy, self._monitor = policy, monitor
        self._settings, self._tenant = settings, tenant
        self._trigger_actions: set[str] = set()
        self.partitions: frozenset[int] = frozenset()
        self.wake_event = Event()

    def notify(self, action: str | None) -> None:
        if action in self._trigger_actions and not self.wake_event.is_set():
            self.wake_event.set()

    def run(self, stop: Event) -> None:
        """Runs rounds until `stop` is set. Outages are retried; other errors end the process."""
        while not stop.is_set():
            try:
                with closing(RoundRunner(self._settings, self.policy, self._tenant)) as runner:
                    self._run_rounds(runner, stop)
            except SqlProgrammingError, RejectedWrite:
                raise  # The same query would fail again.
            except OrderlaneError as error:
                log.warning("a round of policy %s failed: %s; retrying", self.policy.name, error)
                self._monitor.record_failure(self.policy.name, error)
                stop.wait(1)

    def _run_rounds(self, runner: RoundRunner, stop: Event) -> None:
        self._trigger_actions = runner.trigger_actions  # Each round updates this set in place.
        retry_delay = _MIN_PAUSE_SECONDS
        while not stop.is_set():
            self.wake_event.clear()
            start_time = time.monotonic()
            is_lagging = runner.run(self.partitions)
            seconds = time.monotonic() - start_time
            self._monitor.record_round(
                self.policy.name,
                seconds,
                runner.sent_counts,
                runner.get_view_times(),
                list(runner.shard_reader.errors.values()),
            )
            # Pause for the round's duration, to leave server capacity to the processor and to batch
            # more work into the next round.
            pause = min(max(seconds, _MIN_PAUSE_SECONDS), _MAX_PAUSE_SECONDS)
            stop.wait(pause)
            retry_delay = 2 * retry_delay if is_lagging else _MIN_PAUSE_SECONDS
            retry_delay = min(retry_delay, self.policy.sweep_seconds)
            self.wake_event.wait(retry_delay if is_lagging else self.policy.sweep_seconds - pause)
