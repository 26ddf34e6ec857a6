"""Measures checkpoints, restores and archiving on one loaded namespace, against their targets."""

import json
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import duckdb
import psutil

from orderlane.streams import Settings

from .harness import ORDERLANE, Harness, encode_decisions
from .live_traffic import LiveTraffic
from .operations import PROCESS_ARGUMENTS, time_command
from .retention_growth import (
    MAX_EXCESS_RATIO,
    measure_growth,
    read_marker_size,
)
from .workload import STEPS, Workload

DEFAULT_ORDER_COUNT = 580_534
"""The standard workload has 7 million decisions with this many orders."""
PARTS = ("checkpoint", "restore", "live", "archive", "growth")

_MEGABYTE = 1e6
_MAX_TIME_RATIO, _MAX_MEGABYTES, _MIN_LIVE_RATIO, _MIN_RESTORE_SPEEDUP = 0.5, 500, 0.6, 3
_MAX_ARCHIVE_BYTES = _MAX_MARKER_BYTES = 100
_MAX_WINDOW_SECONDS = 30
_CANCEL_LONG_QUERIES = """
    SELECT pg_cancel_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND backend_type = 'client backend' AND state = 'active'
        AND xact_start < now() - make_interval(secs => 5)
"""
# The export follows `verify`, which takes minutes. This program reaches the export at once.
_EXPORT_PROGRAM = """
from unittest.mock import patch
from orderlane.cli.main import main

with patch("orderlane.streams.admin.retention.checkpoint.verify_snapshot", return_value=[]):
    main()
"""


@dataclass(frozen=True)
class CommandRun:
    result: dict
    """The command's JSON output."""
    seconds: float
    memory_samples: list[tuple[float, int]]
    """The seconds since launch, and the total RSS of the process tree in bytes."""

    def get_peak_megabytes(self, after_seconds: float = 0) -> float:
        sizes = (size for seconds, size in self.memory_samples if seconds >= after_seconds)
        return max(sizes, default=self.memory_samples[-1][1]) / _MEGABYTE


def generate_report(harness: Harness, workload: Workload, parts: Collection[str]) -> Iterator[str]:
    """Yields each result of `parts` as soon as it is measured."""
    if set(parts) - {"growth"}:
        yield f"loading {workload.decision_count:,} decisions"
        with harness.create_namespace(encode_decisions(workload.generate_decisions())) as settings:
            yield from _LoadedNamespace(harness, settings, workload).measure_parts(parts)
    if "growth" in parts:
        yield from _report_growth(harness, workload)


class _LoadedNamespace:
    def __init__(self, harness: Harness, settings: Settings, workload: Workload) -> None:
        self._harness, self._settings, self._workload = harness, settings, workload
        self._directory = harness.work_directory / settings.namespace
        self._checkpoint_location = str(self._directory / "checkpoints")
        self._archive_directory = self._directory / "archive"
        self._archive_arguments = (
            *("archive", "--to", str(self._archive_directory)),
            *("--older-than", "0s", "--yes"),
        )
        self._expected_balances = workload.compute_balances()
        self._process_seconds = 0.0

    def measure_parts(self, parts: Collection[str]) -> Iterator[str]:
        self._process_seconds = seconds = self._time_command(*PROCESS_ARGUMENTS)
        rate = self._workload.decision_count / seconds
        yield f"process: {seconds:.1f} s, {rate:,.0f} decisions/s"
        self._check_database()
        if "checkpoint" in parts or "restore" in parts:
            yield from self._measure_checkpoint()
        if "restore" in parts:
            yield from self._measure_restores()
        if "live" in parts or "archive" in parts:
            with self._harness.run_system(ORDERLANE, self._settings):
                self._harness.wait_for_owners(self._settings)
                # The complete archive is last, because the live measurement needs orders to move.
                if "live" in parts:
                    yield from self._measure_live_traffic()
                if "archive" in parts:
                    yield from self._measure_archive()

    def _measure_checkpoint(self) -> Iterator[str]:
        run = self._run_command("checkpoint", "--to", self._checkpoint_location)
        if run.result["rows"] < self._workload.decision_count:
            raise SystemExit(f"invalid run: the checkpoint has too few rows: {run.result}")
        verify_seconds = run.result["verify_seconds"]
        seconds = run.seconds - verify_seconds
        yield (
            f"checkpoint: {seconds:.1f} s, and {verify_seconds:.1f} s for verify; "
            f"{run.result['size'] / _MEGABYTE:,.1f} MB of files"
        )
        ratio = seconds / self._process_seconds
        yield _format_maximum("checkpoint without verify, x process", ratio, _MAX_TIME_RATIO)
        export_megabytes = run.get_peak_megabytes(run.seconds - run.result["export_seconds"])
        yield _format_maximum(
            "checkpoint memory without verify, MB", export_megabytes, _MAX_MEGABYTES
        )
        yield _format_maximum("checkpoint memory, MB", run.get_peak_megabytes(), _MAX_MEGABYTES)

    def _measure_restores(self) -> Iterator[str]:
        """Restores from the log last, so that later parts use rows that a processor wrote."""
        self._drop_database()
        checkpoint_seconds = self._time_command("init", "--from", self._checkpoint_location)
        checkpoint_seconds += self._time_command(*PROCESS_ARGUMENTS)
        yield f"restore from the checkpoint: {checkpoint_seconds:.1f} s"
        self._check_database()
        self._drop_database()
        log_seconds = self._time_command("init") + self._time_command(*PROCESS_ARGUMENTS)
        yield f"restore from the log: {log_seconds:.1f} s"
        speedup = log_seconds / checkpoint_seconds
        yield _format_minimum("restore speed-up from the checkpoint", speedup, _MIN_RESTORE_SPEEDUP)
        self._check_database()

    def _measure_live_traffic(self) -> Iterator[str]:
        """Measures a window of each command, and then kills the command."""
        harness, settings = self._harness, self._settings
        seconds = min(max(self._process_seconds / 10, 1), _MAX_WINDOW_SECONDS)
        traffic = LiveTraffic(harness, settings, seconds)
        baseline_rate = (traffic.measure_rate() + traffic.measure_rate()) / 2
        yield f"live traffic alone: {baseline_rate:,.0f} decisions/s"
        verify_directory, export_directory = self._directory / "verify", self._directory / "export"
        verify_arguments = "checkpoint", "--to", str(verify_directory)
        export_arguments = "checkpoint", "--to", str(export_directory)
        export_options = {"program": ("-c", _EXPORT_PROGRAM)}
        # A checkpoint creates its directory after start-up, and an archive after its first batch.
        for name, directory, arguments, options in (
            ("a checkpoint's verify", verify_directory, verify_arguments, {}),
            ("a checkpoint's export", export_directory, export_arguments, export_options),
            ("an archive", self._archive_directory / "manifests", self._archive_arguments, {}),
        ):
            traffic.encode_records()
            command = harness.start_command(settings, *arguments, **options)
            try:
                while command.poll() is None and not directory.exists():
                    time.sleep(0.02)
                rate = traffic.measure_rate(until=lambda c=command: c.poll() is not None)
                command.poll()
                harness.check_exit_status(command, arguments[0])
            finally:
                command.kill()
                command.wait()
            # PostgreSQL would continue the killed command's query during the next window.
            harness.connection.execute(_CANCEL_LONG_QUERIES)
            ratio = rate / baseline_rate
            label = f"live traffic during {name}, x alone"
            if directory == verify_directory:  # The target excludes `verify`, which is not paced.
                yield f"{label}: {ratio:.2f}"
            else:
                yield _format_minimum(label, ratio, _MIN_LIVE_RATIO)
            harness.wait_until_applied(settings)
        traffic.check_no_rejections()
        yield f"archived during the live window: {read_marker_size(harness, settings)[0]:,} orders"

    def _measure_archive(self) -> Iterator[str]:
        run = self._run_command(*self._archive_arguments)
        order_count, fact_count = run.result["orders"], run.result["facts"]
        if not order_count:
            yield "archive: no order is left after the live part; select this part alone"
            return
        yield f"archive: {run.seconds:.1f} s for {order_count:,} orders with {fact_count:,} facts"
        # The live part adds some orders and archives others, so scale to the processed orders.
        ratio = run.seconds * self._workload.orders / order_count / self._process_seconds
        yield _format_maximum("archive, x process", ratio, _MAX_TIME_RATIO)
        yield _format_maximum("archive memory, MB", run.get_peak_megabytes(), _MAX_MEGABYTES)
        marker_count, marker_size = read_marker_size(self._harness, self._settings)
        paths = (path for path in self._archive_directory.rglob("*") if path.is_file())
        size = sum(path.stat().st_size for path in paths) / (marker_count * (1 + len(STEPS)))
        yield _format_maximum("archive bytes per decision", size, _MAX_ARCHIVE_BYTES)
        yield _format_maximum("marker bytes", marker_size / marker_count, _MAX_MARKER_BYTES)
        self._check_archive()
        self._time_command("verify")

    def _check_database(self) -> None:
        """Compares the order count and the parties' balances, which need no scan of the facts."""
        query = "SELECT account, sum(balance) FROM {ns}.balances GROUP BY 1"
        balances = dict(self._harness.run_query(self._settings, query))
        query = "SELECT state, count(*) FROM {ns}.orders GROUP BY 1"
        states = dict(self._harness.run_query(self._settings, query))
        self._check_totals(states, balances, ("merchant", "courier"))

    def _check_archive(self) -> None:
        def sum_groups(view: str, columns: str) -> dict[str, int]:
            source = f"read_parquet('{self._archive_directory}/{view}/*.parquet')"
            query = f"SELECT {columns} FROM {source} WHERE tenant = 'default' GROUP BY 1"
            return dict(connection.execute(query).fetchall())

        with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
            states = sum_groups("orders", "state, count(*)")
            balances = sum_groups("ledger_entries", "account, sum(amount)")
        self._check_totals(states, balances, self._expected_balances)

    def _check_totals(
        self, states: dict[str, int], balances: dict[str, int], accounts: Collection[str]
    ) -> None:
        expected_balances = {account: self._expected_balances[account] for account in accounts}
        if balances != expected_balances or states != {"settled": self._workload.orders}:
            raise SystemExit(f"invalid run: unexpected {states=} or {balances=}")

    def _drop_database(self) -> None:
        self._harness.drop_schema(self._settings)
        self._harness.connection.execute("CHECKPOINT")

    def _time_command(self, *arguments: str) -> float:
        return time_command(self._harness, self._settings, *arguments).seconds

    def _run_command(self, *arguments: str) -> CommandRun:
        log_path, start_time = self._harness.log_path, time.monotonic()
        command = self._harness.start_command(self._settings, *arguments, "--json")
        process, samples = psutil.Process(command.pid), []
        while command.poll() is None:
            with suppress(psutil.NoSuchProcess):
                members = process, *process.children(recursive=True)
                size = sum(member.memory_info().rss for member in members)
                samples.append((time.monotonic() - start_time, size))
            time.sleep(0.1)
        seconds = time.monotonic() - start_time
        self._harness.check_exit_status(command, arguments[0])
        return CommandRun(_read_last_json_line(log_path), seconds, samples)


def _read_last_json_line(path: Path) -> dict:
    lines = reversed(path.read_text().splitlines())
    return json.loads(next(line for line in lines if line.startswith("{")))


def _report_growth(harness: Harness, workload: Workload) -> Iterator[str]:
    rounds = []
    for sizes in measure_growth(harness, workload):
        rounds.append(sizes)
        yield (
            f"round {len(rounds)}: {sizes.total / _MEGABYTE:.2f} MB, with "
            f"{sizes.markers / _MEGABYTE:.2f} MB of markers and "
            f"{sizes.orderless_facts / _MEGABYTE:.2f} MB of facts that have no order"
        )
    # A B-tree reuses a deleted page only after a later VACUUM, so the first rounds reach no limit.
    first, last = rounds[2], rounds[-1]
    expected_growth = last.markers + last.orderless_facts - first.markers - first.orderless_facts
    growth = last.total - first.total
    yield (
        f"growth from round 3 to {len(rounds)}: {growth / _MEGABYTE:.2f} MB, of which markers and "
        f"facts that have no order take {expected_growth / _MEGABYTE:.2f} MB"
    )
    ratio = (growth - expected_growth) / (rounds[0].total * (len(rounds) - 3))
    yield _format_maximum("other growth, x growth without archiving", ratio, MAX_EXCESS_RATIO)


def _format_maximum(name: str, value: float, maximum: float) -> str:
    result = "met" if value <= maximum else "MISSED"
    return f"{name}: {value:,.2f}; target at most {maximum}: {result}"


def _format_minimum(name: str, value: float, minimum: float) -> str:
    result = "met" if value >= minimum else "MISSED"
    return f"{name}: {value:,.2f}; target at least {minimum}: {result}"
