"""Reports each worker's activity, and aggregates it into the metrics and health of `process`."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from threading import Event, Lock, Thread

from msgspec import Struct

from ...projector.queries.order_counts import count_overdue_orders
from ...projector.storage.clock import read_server_time
from ...projector.storage.database import Database
from ...projector.storage.outbox import OutcomeBatch, OutcomeKind
from ...schemas.errors import OrderlaneError
from ...schemas.outcome import APPLIED, CONTROL
from ..kafka.cluster import Cluster
from ..kafka.reader import read_append_times
from ..projection import create_database_handle
from ..runtime import metrics
from ..runtime.metrics import STALL_SECONDS, GaugeSample, Health, Metrics
from ..settings import Settings
from .partition_status import PartitionStatus, StallDetector, read_partition_statuses
lazy from ...projector.queries.due_orders import read_overdue_timers

REPORT_INTERVAL_SECONDS = 0.5
STATUS_POLL_SECONDS = 2
ERROR_EXPIRY_SECONDS = 10
"""The maximum time between a failing worker's errors: the maximum backoff plus one timeout."""
MAX_OVERDUE_ORDERS = 50_000
"""The count reads one row for each overdue order, so this limit bounds the query's duration."""
OVERDUE_PAUSE_FACTOR = 100
"""The pause after a count of overdue orders, as a multiple of the count's duration."""
MAX_OVERDUE_PAUSE_SECONDS = 60


class WorkerReport(Struct, frozen=True):
    owner: str
    batches: list[tuple[int, float]]
    """The record count and duration in seconds of each batch since the last report."""
    outcomes: list[tuple[OutcomeKind, int]]
    errors: list[str]
    shard_error: str | None = None
    """The cause, for as long as the shard of an assigned partition is unavailable."""


type ReportCallback = Callable[[WorkerReport], None]
type GaugeReader = Callable[[], Iterable[GaugeSample]]


class Heartbeat:
    """Accumulates one worker's activity, and reports it every `REPORT_INTERVAL_SECONDS`."""

    def __init__(self, owner: str, on_report: ReportCallback | None) -> None:
        self._owner, self._on_report = owner, on_report
        self.batches: list[tuple[int, float]] = []
        self.errors: list[str] = []
        self.shard_error: str | None = None
        self._outcomes: Counter[OutcomeKind] = Counter()
        self._report_at = 0.0

    def count_outcomes(self, outcome_batches: Iterable[OutcomeBatch]) -> None:
        for batch in outcome_batches:
            self._outcomes.update(batch.kinds)

    def report_if_due(self) -> None:
        if time.monotonic() > self._report_at or self.errors:
            self._report_at = time.monotonic() + REPORT_INTERVAL_SECONDS
            if self._on_report:
                outcomes = list(self._outcomes.items())
                self._on_report(
                    WorkerReport(self._owner, self.batches, outcomes, self.errors, self.shard_error)
                )
            self.batches, self.errors, self._outcomes = [], [], Counter()


class Monitor:
    """Reports per-partition metrics only for the partitions that this process owns."""

    def __init__(
        self, settings: Settings, worker_count: int, read_config_gauges: GaugeReader = tuple
    ) -> None:
        self._read_config_gauges = read_config_gauges
        self._settings, self._worker_count = settings, worker_count
        self._lock = Lock()
        self._report_times: dict[str, float] = {}
        self._errors: dict[str, tuple[float, str]] = {}
        self._start_time, self._last_batch_time = time.monotonic(), float("-inf")
        self._last_poll_time = self._start_time
        self._partition_count = 0
        self._owned_statuses: list[tuple[PartitionStatus, float]] = []
        """The status of each owned partition, with its lag in seconds."""
        self._timer_delays: dict[int, float] = {}
        self._overdue_counts: Counter[int] = Counter()
        self._next_overdue_count_at = 0.0
        self._last_error: str | None = None
        self._metrics = Metrics(settings.namespace, self._get_health, self._read_gauges)
        for name in "retries_total", "batch_records", "batch_seconds":
            self._metrics.get_series(name)
        self._metrics.get_series("outcomes_total", APPLIED, "", "false")

    @contextmanager
    def serve_metrics(self, host: str, port: int) -> Iterator[None]:
        stop = Event()
        with self._metrics.serve_http(host, port):
            Thread(target=self._run_poll_loop, args=(stop,), daemon=True).start()
            try:
                yield
            finally:
                stop.set()

    def record_report(self, report: WorkerReport) -> None:
        get_series = self._metrics.get_series
        with self._lock:
            now = self._report_times[report.owner] = time.monotonic()
            for (status, reason, duplicate), count in report.outcomes:
                if status != CONTROL:
                    labels = status, reason or "", str(duplicate).lower()
                    get_series("outcomes_total", *labels).inc(count)
            for record_count, seconds in report.batches:
                get_series("batch_records").observe(record_count)
                get_series("batch_seconds").observe(seconds)
            get_series("retries_total").inc(len(report.errors))
            if report.batches:
                self._last_batch_time = now
                self._errors.pop(report.owner, None)
            if cause := report.errors[-1] if report.errors else report.shard_error:
                self._errors[report.owner] = now, cause

    def _get_health(self) -> Health:
        now = time.monotonic()
        with self._lock:
            errors = list(self._errors.values())
            report_times = list(self._report_times.values())
        causes = (cause for error_time, cause in errors if now - error_time < ERROR_EXPIRY_SECONDS)
        if cause := next(causes, self._last_error):
            return Health(metrics.STALLED, cause)
        have_all_started = len(report_times) == self._worker_count
        oldest_report_time = min(report_times) if have_all_started else self._start_time
        if now - min(oldest_report_time, self._last_poll_time) > STALL_SECONDS:
            cause = f"a worker or a server has not responded for {STALL_SECONDS} s"
            return Health(metrics.STALLED, cause)
        if not (have_all_started and self._partition_count):
            return Health(metrics.STARTING)
        has_lag = any(status.lag for status, _ in self._owned_statuses)
        has_recent_batch = now - self._last_batch_time < STATUS_POLL_SECONDS
        return Health(metrics.WORKING if has_lag or has_recent_batch else metrics.IDLE)

    def _read_gauges(self) -> Iterator[GaugeSample]:
        yield from self._read_config_gauges()
        if self._partition_count:
            yield "partitions", (), self._partition_count
        if time.monotonic() - self._last_poll_time > STALL_SECONDS:
            return  # The status poll is blocked, and ownership may have changed since.
        for status, seconds in self._owned_statuses:
            labels = (status.partition,)
            yield "lag_records", labels, status.lag
            if not status.halt:  # A halted partition's next record may be deleted.
                yield "lag_seconds", labels, seconds
            yield "held_back_records", labels, status.held_back
            yield "held_back_seconds", labels, status.held_back_seconds
            yield "timer_overdue_seconds", labels, self._timer_delays.get(status.partition, 0)
            yield "overdue_orders", labels, self._overdue_counts[status.partition]
            yield "outbox_outcomes", labels, status.outbox
            yield "pending_operations", (*labels, "waiting"), status.waiting
            yield "pending_operations", (*labels, "parked"), status.parked
            yield "dead_letters", labels, status.dead_letters
            yield "halted", labels, status.halt is not None

    def _run_poll_loop(self, stop: Event) -> None:
        cluster = Cluster(self._settings)
        with create_database_handle(self._settings) as database:
            stall_detector = StallDetector(database)
            while not stop.is_set():
                try:
                    self._poll_statuses(cluster, database, stall_detector)
                except OrderlaneError as error:
                    self._owned_statuses, self._last_error = [], str(error)
                stop.wait(STATUS_POLL_SECONDS)

    def _count_overdue_orders_if_due(self, database: Database, partition_ids: list[int]) -> None:
        if time.monotonic() < self._next_overdue_count_at:
            return
        with database.snapshot() as connection:
            started_at = time.monotonic()
            # If the query fails, this pause lets the next polls refresh the other gauges.
            self._next_overdue_count_at = started_at + MAX_OVERDUE_PAUSE_SECONDS
            self._overdue_counts = count_overdue_orders(
                connection, MAX_OVERDUE_ORDERS, partition_ids
            )
            pause_seconds = OVERDUE_PAUSE_FACTOR * (time.monotonic() - started_at)
        self._next_overdue_count_at = started_at + min(pause_seconds, MAX_OVERDUE_PAUSE_SECONDS)

    def _poll_statuses(self, cluster: Cluster, database: Database, detector: StallDetector) -> None:
        partitions = read_partition_statuses(cluster, database, allow_unavailable=True)
        owned_statuses = [status for status in partitions if status.owner in self._report_times]
        partition_ids = [status.partition for status in owned_statuses]
        with database.snapshot() as connection:
            now = read_server_time(connection)
            self._timer_delays = read_overdue_timers(connection, partition_ids)
        if owned_statuses:
            self._count_overdue_orders_if_due(database, partition_ids)
        lagging_statuses = [status for status in owned_statuses if status.lag and not status.halt]
        offsets = {status.partition: status.next_offset for status in lagging_statuses}
        append_times = read_append_times(self._settings, self._settings.decisions_topic, offsets)
        ages = {key: max(now - append_time, 0) / 1e6 for key, append_time in append_times.items()}
        self._owned_statuses = [(row, ages.get(row.partition, 0.0)) for row in owned_statuses]
        halted_statuses = [status for status in owned_statuses if status.halt]
        causes = [f"partition {row.partition} is halted. {row.halt}" for row in halted_statuses]
        # A worker that cannot join its group gets no error, so also monitor unowned partitions.
        monitored_statuses = owned_statuses or [status for status in partitions if not status.owner]
        symptom = "makes no progress" if owned_statuses else "has no owner"
        for partition_id in detector.find_stalled_partitions(monitored_statuses):
            causes.append(f"partition {partition_id} has a backlog and {symptom}")
        self._last_error = next(iter(causes), None)
        self._partition_count, self._last_poll_time = len(partitions), time.monotonic()
