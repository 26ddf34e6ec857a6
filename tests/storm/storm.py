"""Runs one storm: server startup, fault injection, recovery and audit."""

import time
import traceback
from collections import Counter
from contextlib import closing, contextmanager, suppress
from threading import Event, Lock, Thread

import psycopg

from tests.storm import client, journal
from tests.storm.audit import run_audit
from tests.storm.audit.report import OTHER, Report
from tests.storm.faults import FaultInjector
from tests.storm.interventions import CHECKPOINT_COUNTER, RESTORE_COUNTER
from tests.storm.processes import GROUPS, start_processes
from tests.storm.recovery import wait_for_convergence
from tests.storm.schedule import KINDS, MEAN_INTERVAL_SECONDS, generate_schedule
from tests.storm.servers import run_servers
from tests.support.deployment import Deployment, wait_until

PARTITIONS = 6
RETENTION_COUNTERS = CHECKPOINT_COUNTER, "trimmed records", "archived orders", RESTORE_COUNTER
_SKIP_DETECTION_SECONDS = 0.1
_MAX_BACKLOG, _MAX_PAUSE_SECONDS = 40_000, 4
_MAX_EXTENDED_FAULTS = 60


class Storm:
    def __init__(self, directory, seed, fault_count, decision_count):
        self.seed = seed
        self.report = Report()
        self.injected_counts = Counter()
        self.skipped_count = 0
        self.phase_seconds = {}
        self._directory = directory
        self._fault_count = fault_count
        self._decision_count = decision_count
        self._journal_directory, self._lock = directory / "journals", Lock()
        self._start_time, self._processed_count = time.monotonic(), 0

    def run(self):
        for path in self._journal_directory, self._directory / "logs":
            path.mkdir()
        with run_servers(self._directory / "servers") as servers, Deployment(servers) as ns:
            ns.init(PARTITIONS)
            seconds = self._fault_count * MEAN_INTERVAL_SECONDS
            processes = start_processes(
                ns, self._directory, self.seed, self._decision_count, self._fault_count, seconds
            )
            with self._supervise_processes(processes):
                wait_until(lambda: all(process.pid for process in processes.values()), 180)
                with (
                    self._time_phase("injection"),
                    closing(
                        FaultInjector(ns, processes, self.report, self._journal_directory)
                    ) as injector,
                ):
                    self._inject_faults(ns, injector)
                with self._time_phase("recovery"):
                    wait_for_convergence(ns, processes, self._journal_directory, self.report)
            with self._time_phase("audit"):
                addresses = ns.settings.kafka, ns.settings.database, ns.name
                run_audit(*addresses, self._journal_directory, set(GROUPS.values()), self.report)
        for name in RETENTION_COUNTERS:
            if not self.report.counters[name]:
                self.report.add_finding(OTHER, "a counter is 0, expected at least 1", name)

    def _inject_faults(self, ns, injector):
        threads = []
        for fault in generate_schedule(self.seed):
            if self._has_reached_targets() and self._has_covered_retention(fault.number):
                break
            threads.append(Thread(target=self._inject_fault, args=(injector, fault), daemon=True))
            skipped_count = self.skipped_count
            threads[-1].start()
            time.sleep(_SKIP_DETECTION_SECONDS)
            if self.skipped_count == skipped_count:
                time.sleep(max(fault.interval_seconds - _SKIP_DETECTION_SECONDS, 0))
                self._wait_for_backlog(ns)
            if fault.number % 20 == 0:
                self._log_progress()
        self.report.counters["records processed before the last fault"] = self._processed_count
        for thread in threads:
            thread.join()

    def _has_reached_targets(self):
        has_enough_decisions = (
            client.count_acknowledged(self._journal_directory) >= self._decision_count
        )
        return has_enough_decisions and self.injected_counts.total() >= self._fault_count

    def _has_covered_retention(self, fault_number):
        """Extends a short storm, so that its trim and its restore run beside other faults."""
        has_restored = self.report.counters[RESTORE_COUNTER] > 0
        return fault_number > (len(KINDS) if has_restored else _MAX_EXTENDED_FAULTS)

    def _inject_fault(self, injector, fault):
        start_time, is_injected = time.monotonic() - self._start_time, False
        try:
            is_injected = injector.inject_fault(fault)
        except Exception:
            self.report.add_finding(
                OTHER, "a fault handler raised an exception", traceback.format_exc()
            )
        with self._lock:
            self.injected_counts[str(fault.kind)] += is_injected
            self.skipped_count += not is_injected
            journal.increment_counter(self._journal_directory, client.INJECTED_COUNTER, is_injected)
            self._log_message(
                f"{fault}: {f'injected at {start_time:.1f}' if is_injected else 'skipped'}"
            )

    def _wait_for_backlog(self, ns):
        """Delays the next fault while the backlog is large, so that workers keep progressing."""
        for _ in range(_MAX_PAUSE_SECONDS):
            self._processed_count = _count_processed_records(ns) or self._processed_count
            acknowledged_count = client.count_acknowledged(self._journal_directory)
            if acknowledged_count - self._processed_count < _MAX_BACKLOG:
                return
            time.sleep(1)

    def _log_progress(self):
        self._log_message(
            f"{self.injected_counts.total()} faults, "
            f"{client.count_acknowledged(self._journal_directory):,} acknowledged, "
            f"{self._processed_count:,} processed, {self.report.findings.total()} findings"
        )

    @contextmanager
    def _supervise_processes(self, processes):
        stop = Event()

        def poll_processes():
            while not stop.wait(0.5):
                for process in processes.values():
                    process.restart_if_exited(self.report)

        thread = Thread(target=poll_processes, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    @contextmanager
    def _time_phase(self, name):
        self._log_message(f"starting the {name} phase")
        start_time = time.monotonic()
        yield
        self.phase_seconds[name] = round(time.monotonic() - start_time)

    def _log_message(self, text):
        print(
            f"{time.monotonic() - self._start_time:7.1f} {time.strftime('%X')} {text}", flush=True
        )


def _count_processed_records(ns):
    """Returns the sum of the offsets, or None while the database is down or being restored."""
    query = f"SELECT sum(next_offset)::bigint FROM {ns.name}.partitions"
    with (
        suppress(psycopg.Error),
        psycopg.connect(ns.settings.database, options="-c statement_timeout=500") as connection,
    ):
        return connection.execute(query).fetchone()[0]
    return None
