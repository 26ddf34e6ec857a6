"""A shutdown that times out exits with status 1."""

import subprocess
import sys

from tests.support.policies.workers import Worker, build_patched_command

BLOCKED_PROGRAM = """
import logging, signal, time
from orderlane.streams.runtime import signals

signals.SHUTDOWN_TIMEOUT_SECONDS = 0.1
signals.configure_worker_process(logging.INFO)
signal.raise_signal(signal.SIGTERM)
time.sleep(600)
"""
BLOCKED_FAUST = """
import asyncio, faust
app.STOP_TIMEOUT_SECONDS = 0.1
faust.App.stop = lambda _: asyncio.sleep(600)
"""


def test_a_shutdown_that_times_out_exits_1():
    result = subprocess.run(
        [sys.executable, "-Pc", BLOCKED_PROGRAM], capture_output=True, text=True
    )

    assert result.returncode == 1 and "shutdown timed out" in result.stderr


def test_the_policies_exit_1_if_faust_does_not_stop(ns, tmp_path):
    worker = Worker(ns, tmp_path, "--timers", program=build_patched_command(BLOCKED_FAUST))
    worker.wait_until(lambda: worker.partitions)

    assert worker.terminate() == 1 and "shutdown timed out" in worker.log
