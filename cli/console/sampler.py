"""Caches the overview's metrics, so that open pages add no load to the servers."""

import time
from collections import Counter, deque
from functools import partial
from threading import Event, Thread

from ...projector.queries.archived_orders import count_archived_orders
from ...projector.queries.order_counts import (
    OrderCounts,
    count_overdue_orders_by_state,
    read_order_counts,
)
from ...projector.storage.database import Database
from ...projector.storage.partitions import count_outcomes, read_current_catalogs, read_partitions
from ...projector.storage.selection import Selection
from ...schemas.lifecycle.model import Lifecycle
from ...streams.admin.services import ServiceReader, ServiceReport
from ...streams.kafka.cluster import Cluster
from ...streams.policies.due_work import DueWork, read_due_work
from ...streams.processor import partition_status
from ...streams.settings import Settings
from .periodic_check import PeriodicCheck

SAMPLE_INTERVAL_SECONDS = 2
HISTORY_SECONDS = 600
LAG_WARNING_SECONDS = 30
COUNT_PAUSE_FACTOR = 100
"""The pause after an order count, as a multiple of the count's duration."""
PROBE_TIMEOUT_SECONDS = 5
CHECK_TIMEOUT_SECONDS = 10
RECOVERY_SECONDS = 30
"""The time after an outage in which a running processor may not have renewed its leases."""

type Samples = deque[tuple[float, float | None]]
"""Pairs of a monotonic time and a value. None marks a gap."""


class OverviewSampler:
    """Runs each check on its own thread, so a hung server delays only the checks that use it."""

    def __init__(self, settings: Settings, database: Database) -> None:
        self._database = database
        # A `Cluster` is not thread-safe, so each check has its own.
        self._probe_cluster, self._cluster = Cluster(settings), Cluster(settings)
        self._service_reader = ServiceReader(Cluster(settings))
        self.partitions: list[partition_status.PartitionStatus] = []
        self.stalled_partition_ids: list[int] = []
        self.lagging_partition_ids: list[int] = []
        """Partitions that have not reached the end offset sampled `LAG_WARNING_SECONDS` ago."""
        self.has_complete_logs = True
        """False after a skip, an adopt or a trim, when `rebuild` needs a checkpoint."""
        self.lifecycles: dict[str, Lifecycle] = {}
        sample_count = int(HISTORY_SECONDS / SAMPLE_INTERVAL_SECONDS)
        self.rate_samples: Samples = deque(maxlen=sample_count)
        """Outcomes per second."""
        self.lag_samples: Samples = deque(maxlen=sample_count)
        self.overdue_counts: Counter[tuple[str, str]] = Counter()
        self.archived_count = 0
        self.service_report: ServiceReport | None = None
        self.due_work = DueWork()
        self._order_counts = dict.fromkeys((True, False), OrderCounts(Counter(), frozenset()))
        self._last_outcome_count: tuple[float, int] | None = None
        self._stall_detector = partition_status.StallDetector(database)
        self._target_offsets: dict[int, tuple[int, float]] = {}
        """Each partition's sampled end offset and sample time, kept until the offset is reached."""

        create_check = partial(PeriodicCheck, interval_seconds=SAMPLE_INTERVAL_SECONDS)
        create_probe = partial(create_check, timeout_seconds=PROBE_TIMEOUT_SECONDS)
        create_read = partial(create_check, timeout_seconds=CHECK_TIMEOUT_SECONDS)
        create_count = partial(create_read, pause_factor=COUNT_PAUSE_FACTOR)
        self.database_probe = create_probe("PostgreSQL", self._probe_database)
        self.kafka_probe = create_probe("Kafka", self._probe_kafka)
        self.server_probes = self.database_probe, self.kafka_probe
        self.partition_check = create_read("the partition statuses", self._read_partitions)
        # This check's duration grows with the number of groups.
        self.service_check = create_read("the services", self._read_services, pause_factor=1)
        self.open_count_check = create_count("the open order counts", self._count_open_orders)
        self.finished_count_check = create_count(
            "the finished order counts", self._count_finished_orders
        )
        self.due_work_check = create_count("the due orders", self._read_due_work)
        self.checks = (
            *(*self.server_probes, self.partition_check, self.service_check),
            *(self.open_count_check, self.finished_count_check),
            self.due_work_check,
        )

    @property
    def order_counts(self) -> Counter[tuple[str, str]]:
        return self._order_counts[True].orders + self._order_counts[False].orders

    @property
    def lanes(self) -> frozenset[tuple[str, str]]:
        return self._order_counts[True].lanes | self._order_counts[False].lanes

    @property
    def counted_at(self) -> dict[bool, float]:
        """The time of each current count: of active orders (True) and finished orders (False)."""
        checks = {True: self.open_count_check, False: self.finished_count_check}
        return {
            active: check.read_at
            for active, check in checks.items()
            if check.read_at is not None and not check.has_failed
        }

    @property
    def has_current_partitions(self) -> bool:
        has_outage = any(probe.has_failed for probe in self.server_probes)
        return self.partition_check.is_current and not has_outage

    @property
    def has_current_services(self) -> bool:
        return self.service_check.is_current and not self.kafka_probe.has_failed

    @property
    def has_current_counts(self) -> bool:
        checks = self.database_probe, self.open_count_check, self.finished_count_check
        return not any(check.has_failed for check in checks)

    @property
    def is_recovering(self) -> bool:
        recovered_at = max(probe.recovered_at for probe in self.server_probes)
        return time.monotonic() - recovered_at < RECOVERY_SECONDS

    def start(self, stop_event: Event) -> None:
        for check in self.checks:
            Thread(target=check.run, args=(stop_event,), daemon=True).start()

    def _probe_database(self) -> None:
        with self._database.snapshot() as connection:
            now, outcome_count = time.monotonic(), count_outcomes(connection)
            catalogs = read_current_catalogs(connection).values()
        self.lifecycles = {**catalog.lifecycles for catalog in catalogs}
        if previous_count := self._last_outcome_count:
            rate = max(outcome_count - previous_count[1], 0) / (now - previous_count[0])
            _append_sample(self.rate_samples, rate, self.database_probe)
        self._last_outcome_count = now, outcome_count

    def _probe_kafka(self) -> None:
        self._probe_cluster.get_topics()

    def _read_partitions(self) -> None:
        statuses = partition_status.read_partition_statuses(self._cluster, self._database)
        self.partitions = statuses
        self.stalled_partition_ids = self._stall_detector.find_stalled_partitions(statuses)
        lagging_statuses = filter(self._is_lagging, statuses)
        self.lagging_partition_ids = [status.partition for status in lagging_statuses]
        lag = sum(status.lag for status in statuses)
        _append_sample(self.lag_samples, lag, self.partition_check)
        if not any(status.halt for status in statuses):  # A halt can mean that a topic is missing.
            self.has_complete_logs = self._are_logs_complete()

    def _are_logs_complete(self) -> bool:
        with self._database.snapshot() as connection:
            partitions = read_partitions(connection)
        partition_ids = [partition.kafka_partition for partition in partitions]
        return not any(partition.generation for partition in partitions) and not any(
            any(self._cluster.get_start_offsets(topic, partition_ids).values())
            for topic in self._cluster.topic_names
        )

    def _is_lagging(self, status: partition_status.PartitionStatus) -> bool:
        now = time.monotonic()
        target_offset, sampled_at = self._target_offsets.get(status.partition, (0, now))
        if status.lag and status.next_offset < target_offset:
            return now - sampled_at > LAG_WARNING_SECONDS
        self._target_offsets[status.partition] = status.next_offset + status.lag, now
        return False

    def _read_services(self) -> None:
        self.service_report = self._service_reader.read_report()

    def _read_due_work(self) -> None:
        with self._database.snapshot(by_key=True) as connection:
            self.due_work = read_due_work(connection)

    def _count_open_orders(self) -> None:
        with self._database.snapshot() as connection:
            self._order_counts[True] = read_order_counts(connection, active=True)
            self.overdue_counts = count_overdue_orders_by_state(connection)

    def _count_finished_orders(self) -> None:
        with self._database.snapshot() as connection:
            self._order_counts[False] = read_order_counts(connection, active=False)
            self.archived_count = count_archived_orders(connection, Selection())


def _append_sample(samples: Samples, value: float, check: PeriodicCheck) -> None:
    if check.has_failed:
        samples.append((time.monotonic(), None))
    samples.append((time.monotonic(), value))
