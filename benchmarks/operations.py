"""Times operational commands as subprocesses, from launch to exit."""

import json
import os
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil

from orderlane.streams import Settings, init, status

from .harness import ORDERLANE, Harness, Records
from .throughput import check_result
from .workload import Workload

PROCESS_ARGUMENTS = ("process", "--workers", "2", "--partitions", "0-1", "--until-idle")


@dataclass(frozen=True)
class Timing:
    seconds: float
    peak_memory: int
    """The peak RSS of the largest process, in bytes."""


def time_command(
    harness: Harness, settings: Settings, *arguments: str, cores: set[int] | None = None
) -> Timing:
    start_time, peak_memory = time.monotonic(), 0
    command = harness.start_command(settings, *arguments)
    if cores:
        os.sched_setaffinity(command.pid, cores)
    process, poll_count = psutil.Process(command.pid), 0
    while command.poll() is None:
        if (poll_count := poll_count + 1) % 20 == 0:
            with suppress(psutil.NoSuchProcess):
                peak_memory = max(
                    peak_memory,
                    *(member.memory_info().rss for member in (process, *process.children())),
                )
        time.sleep(0.01)
    harness.check_exit_status(command, arguments[0])
    return Timing(time.monotonic() - start_time, peak_memory)


def measure_send(harness: Harness, workload: Workload) -> Timing:
    """Times `send` of a JSON Lines file, pinned to one core."""
    path = harness.work_directory / "decisions.jsonl"
    if not path.exists():
        with path.open("w") as file:
            file.writelines(
                json.dumps(decision) + "\n" for decision in workload.generate_decisions()
            )
    with harness.create_namespace() as settings:
        return time_command(
            harness, settings, "send", str(path), cores={min(os.sched_getaffinity(0))}
        )


def measure_recovery(harness: Harness, workload: Workload, records: Records) -> dict[str, Timing]:
    with harness.create_namespace(records) as settings:
        timings = {"process": time_command(harness, settings, *PROCESS_ARGUMENTS)}
        for command in "verify", "replay", "rebuild":
            timings[command] = time_command(harness, settings, command)
        harness.drop_schema(settings)
        init(settings=settings)
        timings["restore"] = time_command(harness, settings, *PROCESS_ARGUMENTS)
        check_result(harness, settings, workload)
    return timings


def measure_cleanup(harness: Harness, workload: Workload, records: Records) -> tuple[int, Timing]:
    """Times `cleanup --all` just after the workload has created its last order."""
    last_submit_index = max(
        index
        for index, decision in enumerate(workload.generate_decisions())
        if decision["action"] == "F-SUBMIT"
    )
    with harness.create_namespace(records[: last_submit_index + 1]) as settings:
        time_command(harness, settings, *PROCESS_ARGUMENTS)
        [(open_order_count,)] = harness.run_query(
            settings, "SELECT count(*) FROM {ns}.orders WHERE active"
        )
        with harness.run_system(ORDERLANE, settings):
            timing = time_command(
                harness, settings, "cleanup", "--tenant", "default", "--all", "--yes"
            )
    return open_order_count, timing


def measure_failover(harness: Harness) -> float:
    """Returns the seconds from a worker's SIGKILL until the other worker owns both partitions."""

    def wait_for_owners(count: int, excluded_pid: int = 0) -> None:
        while True:
            owners = {partition.owner for partition in status(settings=settings)}
            if (
                None not in owners
                and len(owners) == count
                and not any(owner.endswith(f":{excluded_pid}") for owner in owners)
            ):
                return
            time.sleep(0.1)

    with harness.create_namespace() as settings:
        workers = [harness.start_command(settings, "process") for _ in range(2)]
        try:
            wait_for_owners(2)
            workers[0].kill()
            kill_time = time.monotonic()
            wait_for_owners(1, excluded_pid=workers[0].pid)
            return time.monotonic() - kill_time
        finally:
            for worker in workers:
                worker.terminate()
                worker.wait()
