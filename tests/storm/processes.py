"""Starts and supervises the processes under test."""

import re
import subprocess
import sys
from pathlib import Path
from threading import Lock

from tests.storm import client, subscriber
from tests.storm.audit.report import OTHER
from tests.support.deployment import ORDERLANE

WORKERS = "worker-0", "worker-1", "worker-2"
POLICIES = ("policies",)
GROUPS = {"subscriber-0": "billing", "subscriber-1": "billing", "subscriber-2": "kitchens"}
OUTBOXES = {"client-0": "first", "client-1": "second", "client-2": "shared", "client-3": "shared"}
LEASE_SECONDS = 4
ROOT = Path(__file__).parents[2]


def build_module_command(name):
    return [sys.executable, "-m", f"tests.storm.{name}"]


class SupervisedProcess:
    """A restartable child process. It is ready once its log matches `ready_pattern`."""

    def __init__(self, ns, log_directory, name, command, environment, ready_pattern):
        self.name, self.incarnation = name, 0
        self._ns, self._log_directory, self._command = ns, log_directory, command
        self._environment, self._ready_pattern = environment, re.compile(ready_pattern)
        self._lock = Lock()
        self._spawn_child()

    @property
    def pid(self):
        """The process id, or None unless the process is running and ready."""
        is_running = self._child.poll() is None
        return (
            self._child.pid
            if is_running and self._ready_pattern.search(self._log.read_text())
            else None
        )

    def kill(self):
        self.stop_supervising()
        self._child.kill()
        self._child.wait()

    def start(self):
        with self._lock:
            self._spawn_child()

    def restart_if_exited(self, report):
        """Restarts the process if it exited.

        Reports the exit as a finding, unless the process failed to start during an outage.
        """
        with self._lock:
            if not self._is_supervised or self._child.poll() is None:
                return
            log, status = self._log.read_text(), self._child.returncode
            if status == 1 and not self._ready_pattern.search(log) and _is_outage_error(log):
                report.counters["starts that failed in an outage"] += 1
            else:
                report.add_finding(
                    OTHER, "a process exited unexpectedly", self._describe_exit(status)
                )
            self._spawn_child()

    def stop_supervising(self):
        """Stops treating an exit of the process as a finding."""
        with self._lock:
            self._is_supervised = False

    def wait_for_exit(self, report, seconds, terminate=True):
        self.stop_supervising()
        child = self._child
        if terminate:
            child.terminate()
        try:
            if status := child.wait(seconds):
                report.add_finding(
                    OTHER, "a process exited with a nonzero status", self._describe_exit(status)
                )
        except subprocess.TimeoutExpired:
            report.add_finding(
                OTHER, f"a process did not exit within {seconds} s", self._describe_exit(None)
            )
            child.kill()

    def _spawn_child(self):
        self.incarnation, self._is_supervised = self.incarnation + 1, True
        self._log = self._log_directory / f"{self.name}.{self.incarnation}.log"
        command = [
            argument.replace("{incarnation}", str(self.incarnation)) for argument in self._command
        ]
        # Linux schedules CPU per session, so a separate session prevents the clients from starving
        # a worker.
        options = {"cwd": ROOT, "start_new_session": self.name in WORKERS}
        with self._log.open("w") as log:
            self._child = self._ns.start_process(
                program=command, env=self._environment, stdout=log, stderr=log, **options
            )

    def _describe_exit(self, status):
        return f"{self._log.name}, status {status}: {self._log.read_text().splitlines()[-1:]}"


def _is_outage_error(log):
    """Returns whether `log` ends in `UnavailableError`, or in a CLI error with no traceback."""
    last_line = log.rstrip().rpartition("\n")[2]
    return "UnavailableError" in last_line or (bool(last_line) and "Traceback" not in log)


def start_processes(ns, directory, seed, decision_count, fault_count, seconds):
    """Starts the workers, policies, subscribers and clients, and returns them by name."""
    environment = (
        ns.environment | ns.servers.proxy_environment | {"ORDERLANE_HOME": str(directory / "home")}
    )
    journal_directory, processes = str(directory / "journals"), {}

    def add_process(name, command, ready_pattern, **variables):
        processes[name] = SupervisedProcess(
            ns, directory / "logs", name, command, environment | variables, ready_pattern
        )

    for name in WORKERS:
        command = [*ORDERLANE, "process", "--lease-seconds", str(LEASE_SECONDS)]
        add_process(name, command, "owns partitions|retrying")
    for name in POLICIES:
        add_process(
            name, [*ORDERLANE, "policies", "--timers", "--dispatch", "--settle"], "are assigned"
        )
    for name, group in GROUPS.items():
        command = [
            *build_module_command("subscriber"),
            journal_directory,
            group,
            name,
            "{incarnation}",
        ]
        add_process(name, command, f"{subscriber.READY_MESSAGE}|retrying")
    quota = decision_count / len(OUTBOXES)
    rate_arguments = [str(value) for value in (seed, quota, fault_count, quota / seconds)]
    for name, outbox in OUTBOXES.items():
        command = [
            *build_module_command("client"),
            journal_directory,
            *rate_arguments,
            name,
            "{incarnation}",
        ]
        add_process(
            name,
            command,
            client.READY_MESSAGE,
            ORDERLANE_OUTBOX=f"sqlite:///{directory / outbox}.sqlite",
        )
    return processes
