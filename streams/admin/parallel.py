"""Runs long log scans in a pool of child processes."""

import math
import os
import signal
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast
lazy from multiprocessing.connection import Connection, wait

from ...schemas.errors import OrderlaneError
from ..processor.child_process import start_children
from ..runtime.logs import log_to_stderr
from ..runtime.signals import tune_garbage_collector

type Task[Result] = Callable[[], Result]

MIN_PARALLEL_RECORDS = 100_000
CGROUP_DIRECTORY = Path("/sys/fs/cgroup")
_MAX_PROCESSES = 8
_CPU_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])
"""The files that hold the CPU quota and its period, in cgroup v2 and v1."""


def run_in_parallel[Result](
    tasks: Sequence[Task[Result]],
    record_count: int,
    *,
    max_processes: int = _MAX_PROCESSES,
    on_progress: Callable[[int], object] = bool,
) -> list[Result]:
    """Runs the picklable `tasks` and returns their results in order, or raises the first error.

    If `record_count` is below `MIN_PARALLEL_RECORDS`, `tasks` run in the calling process.
    No task outlives this call or this process. `on_progress` receives the completed task count.
    """
    results = {}
    if record_count < MIN_PARALLEL_RECORDS:
        for index, task in enumerate(tasks):
            results[index] = task()
            on_progress(len(results))
        return list(results.values())
    process_count = min(len(tasks), count_usable_cpus(), max_processes)
    with start_children([_serve_tasks] * process_count) as children:
        try:
            for index, result, error_trace in _dispatch_tasks(tasks, list(children.values())):
                if error_trace:
                    raise result from ChildProcessError(error_trace)
                results[index] = result
                on_progress(len(results))
        finally:
            for child in children:
                child.kill()
    return [results[index] for index in range(len(tasks))]


def count_usable_cpus() -> int:
    """Returns the CPU count that the affinity mask and a container's quota allow."""
    cpu_count = os.process_cpu_count() or 1
    for names in _CPU_QUOTA_FILES:
        with suppress(OSError, ValueError):  # An unlimited quota is "max" in v2, and -1 in v1.
            content = " ".join((CGROUP_DIRECTORY / name).read_text() for name in names)
            quota, period = map(int, content.split())
            if quota > 0:
                return min(cpu_count, math.ceil(quota / period))
    return cpu_count


def _dispatch_tasks(
    tasks: Sequence[Task[object]], idle_connections: list[Connection]
) -> Iterator[tuple[int, Any, str | None]]:
    """Sends each task to an idle connection. Yields (index, result or error, error trace)."""
    queue = enumerate(tasks)
    task_indexes: dict[Connection, int] = {}
    try:
        while True:
            for connection, (index, task) in zip(idle_connections, queue, strict=False):
                connection.send(task)
                task_indexes[connection] = index
            if not task_indexes:
                return
            idle_connections = cast(list[Connection], wait(task_indexes))
            for connection in idle_connections:
                result, error_trace = connection.recv()
                yield task_indexes.pop(connection), result, error_trace
    except (EOFError, OSError) as error:
        problem = "a child process exited before it returned its result, possibly out of memory"
        raise OrderlaneError(f"{problem}; retry with more memory or fewer cores") from error


def _serve_tasks(connection: Connection, log_level: int) -> None:
    # Ctrl-C sends SIGINT to the whole process group. The parent handles SIGINT and kills this
    # process.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    log_to_stderr(log_level)
    tune_garbage_collector()
    with suppress(EOFError, ConnectionError):  # The parent has exited.
        while True:
            task = connection.recv()
            try:
                reply = task(), None
            except Exception as error:
                connection.send((error, traceback.format_exc()))
            else:
                connection.send(reply)
