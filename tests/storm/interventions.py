"""Operator actions that run during the storm: restores, repair, cleanup and retention."""

import time
from collections import Counter
from contextlib import suppress
from random import Random
from threading import Lock

from tests.storm.audit.archive import ARCHIVE_DIRECTORY
from tests.storm.audit.report import OTHER
from tests.storm.runner import MAX_ATTEMPTS, CommandInterruptedError, skip_if_running
from tests.support import fault_injection

CHECKPOINT_COUNTER, RESTORE_COUNTER = "checkpoints", "restores from a checkpoint"
# The rules never read `created_at`. A corrupt amount would park a late decision for the order.
_CORRUPT_ORDER_STATEMENT = """
    UPDATE order_rows SET created_at = created_at + 1 WHERE order_key = (
        SELECT order_key FROM order_rows WHERE NOT active AND captured = 0
        ORDER BY updated_at LIMIT 1
    ) RETURNING order_id
"""
# The approximate number of fault points that one run of each command passes.
_FAULT_POINT_COUNTS = {"checkpoint": 30, "trim": 4, "archive": 40, "init": 15}
# A trim does not wait for a client's receipts, so `keep` must exceed a client's longest outage.
_MIN_KEEP_SECONDS, _MAX_KEEP_SECONDS = 20, 120


class Interventions:
    def __init__(self, ns, report, runner, journal_directory):
        self._ns, self._report, self._runner = ns, report, runner
        self._journal_directory = journal_directory
        self._checkpoint_location = journal_directory / "checkpoints"
        # Prevents a dump or a checkpoint from capturing the row that a repair is about to fix, and
        # a trim from deleting records that an earlier dump or a running rebuild needs.
        self._history_lock = Lock()
        # An archive runs beside every other action, except while the schema is being replaced.
        self._schema_lock = Lock()
        self._run_counts, self._trimmed_count = Counter(), 0
        self._start_time = time.monotonic()

    @skip_if_running
    def restore_dump(self, fault):
        def load_dump():
            self._drop_schema()
            fault_injection.load_sql_dump(self._ns, dump)

        runner = self._runner
        with self._history_lock:
            dump = runner.run_with_retries(lambda: fault_injection.dump_namespace_schema(self._ns))
            dumped_count = runner.run_with_retries(self._count_committed_outcomes)
            time.sleep(fault.seconds)
            runner.wait_until(lambda: self._count_committed_outcomes() > dumped_count)
            with self._schema_lock:
                runner.run_with_retries(load_dump)
        return True

    @skip_if_running
    def restore_checkpoint(self, fault):
        """Drops the schema of a trimmed namespace, and loads the latest checkpoint."""

        def load_checkpoint():
            # An interrupted `init` may have committed, and `--from` requires an empty database.
            self._drop_schema()
            self._run_with_kill(fault, "init", location=self._checkpoint_location)

        with self._history_lock:
            if not self._trimmed_count:
                self._trim_topics(fault)
            with self._schema_lock:
                self._runner.run_with_retries(load_checkpoint)
            self._report.counters[RESTORE_COUNTER] += 1
        return True

    @skip_if_running
    def repair_rows(self, _):
        """Corrupts one ended order and runs a repair. Any other differing row is a finding."""
        runner = self._runner
        with self._history_lock:
            [(corrupted_id,)] = runner.wait_until(
                lambda: self._ns.execute_sql(_CORRUPT_ORDER_STATEMENT)
            )
            location = self._checkpoint_location if self._trimmed_count else None
            result = runner.run_with_retries(
                lambda: runner.run_command("rebuild", location=location)
            )
            row_diffs = runner.run_with_retries(
                lambda: self._ns.execute_sql("DELETE FROM replaced_rows RETURNING *")
            )
        unexpected_rows = [row for row in result["repaired"] if repr(corrupted_id) not in row]
        unexpected_rows += [row for row in row_diffs if row.content.get("order_id") != corrupted_id]
        for row in unexpected_rows + result["differences"]:
            self._report.add_finding(OTHER, "a rebuild reported a row that was not corrupted", row)
        return True

    @skip_if_running
    def clean_up_tenant(self, fault):
        for _ in range(MAX_ATTEMPTS):
            with suppress(CommandInterruptedError):
                return self._runner.run_command("cleanup", tenant=fault.target)["applied"] > 0
        return False

    @skip_if_running
    def take_checkpoint(self, fault):
        with self._history_lock:
            self._write_checkpoint(fault)
        return True

    @skip_if_running
    def trim_topics(self, fault):
        with self._history_lock:
            return self._trim_topics(fault)

    @skip_if_running
    def archive_orders(self, fault):
        location = self._journal_directory / ARCHIVE_DIRECTORY

        def run_archive():
            self._run_with_kill(fault, "archive", location=location, seconds=fault.seconds)
            return self._ns.execute_sql("SELECT 1 FROM marker_rows LIMIT 1")

        # The first call repeats until an order is old enough.
        with self._schema_lock:
            self._runner.wait_until(run_archive, needs_processor=True)
        return True

    def _write_checkpoint(self, fault):
        self._runner.run_with_retries(
            lambda: self._run_with_kill(fault, "checkpoint", location=self._checkpoint_location)
        )
        self._report.counters[CHECKPOINT_COUNTER] += 1

    def _trim_topics(self, fault):
        """Returns whether outcomes were deleted. The first call repeats until some are."""

        def run_trim():
            age = (time.monotonic() - self._start_time) / 4
            result = self._run_with_kill(
                fault,
                "trim",
                location=self._checkpoint_location,
                journal_directory=self._journal_directory,
                seconds=min(max(age, _MIN_KEEP_SECONDS), _MAX_KEEP_SECONDS),
            )
            return result["trimmed_outcomes"]

        previous_count, deadline = self._trimmed_count, time.monotonic() + 600
        while self._report.counters[CHECKPOINT_COUNTER] < 2:
            self._write_checkpoint(fault)
        while not (count := self._runner.run_with_retries(run_trim, needs_processor=True)):
            if time.monotonic() > deadline:
                raise TimeoutError("no trim deleted an outcome in 600 s")
            self._write_checkpoint(fault)
        self._trimmed_count = count
        return count > previous_count

    def _run_with_kill(self, fault, name, **parameters):
        """Runs command `name`. Every second call first kills one run at a seeded fault point."""
        self._run_counts[name] += 1
        if self._run_counts[name] % 2:
            rng = Random(f"{fault} {self._run_counts[name]}")
            kill_index = rng.randrange(_FAULT_POINT_COUNTS[name])
            if result := self._runner.run_command(name, kill_index=kill_index, **parameters):
                return result
        return self._runner.run_command(name, **parameters)

    def _drop_schema(self):
        self._ns.execute_sql(f"DROP SCHEMA IF EXISTS {self._ns.name} CASCADE")

    def _count_committed_outcomes(self):
        return self._ns.execute_sql("SELECT sum(last_sequence) FROM partitions")[0][0]
