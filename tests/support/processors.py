"""Runs `orderlane process` as a subprocess that a test can monitor and signal."""

import json
import subprocess
import sys
from pathlib import Path
from threading import Thread

import psutil

from .deployment import ORDERLANE, wait_until

_INTERRUPTED_COMMAND = [sys.executable, "-P", str(Path(__file__).with_name("interrupted.py"))]


class Processor:
    def __init__(self, ns, *arguments, lease_seconds=2, interrupt=()):
        """`interrupt` is the (point, signal name) pair that is passed to interrupted.py."""
        self._lines = []
        self.child = ns.start_process(
            *("process", "--lease-seconds", str(lease_seconds), *arguments),
            program=[*_INTERRUPTED_COMMAND, *interrupt] if interrupt else ORDERLANE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.pid = self.child.pid
        # Detach stderr from the child, so that `communicate()` at teardown does not also read it.
        log, self.child.stderr = self.child.stderr, None
        self._log_reader = Thread(target=self._read_log, args=(log,), daemon=True)
        self._log_reader.start()

    @property
    def log(self):
        return "".join(self._lines)

    def wait_for_log(self, text):
        wait_until(lambda: text in self.log or self.child.poll() is not None)
        assert text in self.log

    def wait_for_interruption(self):
        """Waits for the signal. Returns the interrupted batch's last sequence by partition."""
        line = self.child.stdout.readline()
        assert line, self.log
        wait_until(lambda: self.child.poll() is not None or _is_stopped(self.pid))
        return dict(json.loads(line))

    def wait_for_exit(self):
        status = self.child.wait(90)
        self._log_reader.join(90)
        assert "Traceback" not in self.log
        return status

    def terminate(self):
        """Asserts that the process is running, sends SIGTERM and returns the exit status."""
        assert self.child.poll() is None, self.log
        self.child.terminate()
        return self.wait_for_exit()

    def _read_log(self, log):
        with log:
            for line in log:
                self._lines.append(line)
                print(line, end="", file=sys.stderr)


def read_lease_owner_pids(ns):
    """Returns the pid that holds each partition's lease, or None."""
    rows = ns.execute_sql("""
        SELECT CASE WHEN lease_expires > now() THEN split_part(lease_owner, ':', -1)::int END AS pid
        FROM partitions ORDER BY kafka_partition
    """)
    return [row.pid for row in rows]


def read_committed_sequences(ns):
    """Returns the last committed sequence of each partition."""
    return dict(ns.execute_sql("SELECT kafka_partition, last_sequence FROM partitions"))


def wait_for_progress(ns):
    sequences_before = read_committed_sequences(ns)
    wait_until(
        lambda: all(
            sequence > sequences_before[partition]
            for partition, sequence in read_committed_sequences(ns).items()
        )
    )


def _is_stopped(pid):
    return psutil.Process(pid).status() == psutil.STATUS_STOPPED
