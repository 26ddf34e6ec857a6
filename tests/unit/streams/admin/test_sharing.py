"""The child processes of `replay` and `rebuild` exit when the call that started them ends."""

import os
import pickle
import signal
import subprocess
import sys
import time
from functools import partial

import pytest

from orderlane.projector.rules.errors import Halt
from orderlane.schemas.errors import NotKnownYet, OrderlaneError, SendError, Undecodable
from orderlane.streams.admin import parallel
from orderlane.streams.admin.parallel import run_in_parallel

RECORD_COUNT = 10**9
KILL_PARENT_PROGRAM = f"""
import os, signal, time
from functools import partial
from orderlane.streams.admin.parallel import run_in_parallel
tasks = [partial(os.kill, os.getpid(), signal.SIGKILL), partial(time.sleep, 600)]
run_in_parallel(tasks, {RECORD_COUNT})
"""


def raise_halt():
    raise Halt(3, "The outbox row is corrupt.")


def get_pid_slowly():
    time.sleep(0.3)
    return os.getpid()


@pytest.fixture
def importable_tasks(monkeypatch, pytestconfig):
    """Lets a child process import the tasks of this module."""
    monkeypatch.syspath_prepend(pytestconfig.rootpath)


def test_a_failure_does_not_wait_for_the_other_tasks():
    with pytest.raises(ValueError, match="nothing"):
        run_in_parallel([partial(int, "nothing"), partial(time.sleep, 10**6)], RECORD_COUNT)


def test_child_processes_exit_with_a_killed_command():
    # The pipes close only once every process that inherited them has exited.
    command = [sys.executable, "-P", "-c", KILL_PARENT_PROGRAM]
    assert subprocess.run(command, capture_output=True, timeout=120).returncode == -9


def test_a_halt_in_a_task_reaches_the_caller(importable_tasks):
    with pytest.raises(Halt, match="outbox row is corrupt"):
        run_in_parallel([raise_halt], RECORD_COUNT)


@pytest.mark.parametrize(
    "error", [Halt(3, "a"), Undecodable("why", "b"), SendError("c", 10), NotKnownYet("d")], ids=repr
)
def test_an_error_is_preserved_by_pickling(error):
    copy = pickle.loads(pickle.dumps(error))

    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))


def test_a_killed_child_raises_orderlane_error():
    with pytest.raises(OrderlaneError, match="memory"):
        run_in_parallel([partial(signal.raise_signal, signal.SIGKILL)], RECORD_COUNT)


def test_the_process_count_does_not_exceed_the_usable_cores(importable_tasks):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        assert len(set(run_in_parallel([get_pid_slowly] * 4, RECORD_COUNT))) == 1
    finally:
        os.sched_setaffinity(0, cores)


def test_a_script_without_a_main_guard_gets_the_results_in_task_order(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "from functools import partial\n"
        "from orderlane.streams.admin.parallel import run_in_parallel\n"
        f"print(run_in_parallel([partial(abs, -index) for index in range(20)], {RECORD_COUNT}))\n"
    )

    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)

    assert (result.stdout, result.stderr) == (f"{list(range(20))}\n", "")


@pytest.mark.parametrize(
    ("files", "expected_count"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "150000 100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
    ],
)
def test_a_cgroup_quota_limits_the_cpu_count(tmp_path, monkeypatch, files, expected_count):
    (tmp_path / "cpu").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(parallel, "CGROUP_DIRECTORY", tmp_path)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)

    assert parallel.count_usable_cpus() == expected_count
