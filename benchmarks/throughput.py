"""Measures decisions per second on a preloaded decisions topic."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import median

import psutil

from orderlane.streams import Settings
from orderlane.streams.kafka.cluster import Cluster

from .harness import Harness, RunningSystem
from .workload import Workload

_STORAGE_SIZE_QUERY = """
    SELECT sum(pg_total_relation_size(oid))::bigint FROM pg_class
    WHERE relnamespace = '{ns}'::regnamespace AND relkind = 'r' AND relname <> 'outbox'
"""


@dataclass(frozen=True)
class Throughput:
    rate: float
    seconds: float
    """The elapsed time since the process was launched."""
    system_cpu_micros: float
    """The CPU time per decision since launch, as in the other `*_cpu_micros` fields."""
    postgres_cpu_micros: float
    kafka_cpu_micros: float
    peak_memory: int
    """The peak RSS of the largest process, in bytes."""
    stored_bytes: float


def measure_throughput(
    harness: Harness, system_name: str, settings: Settings, workload: Workload
) -> Throughput:
    servers = [
        psutil.Process(server.pid) for server in (harness.stack.postgres, harness.stack.kafka)
    ]
    initial_cpu_seconds = [get_cpu_seconds(server) for server in servers]
    launch_time = time.monotonic()
    with harness.run_system(system_name, settings) as system:
        rate, peak_memory = measure_rate(
            system, settings, workload.decision_count + system.configuration_count
        )
        seconds = time.monotonic() - launch_time
        cpu_seconds = [get_cpu_seconds(psutil.Process(system.process.pid))]
        cpu_seconds += [
            get_cpu_seconds(server) - start
            for server, start in zip(servers, initial_cpu_seconds, strict=True)
        ]
    check_result(harness, settings, workload)
    stored_bytes = read_storage_size(harness, settings) / workload.decision_count
    return Throughput(
        rate,
        seconds,
        *(cpu * 1e6 / workload.decision_count for cpu in cpu_seconds),
        peak_memory,
        stored_bytes,
    )


def format_ratio(rates: Sequence[float], peer_rates: Sequence[float]) -> str:
    """Formats the ratio of the medians, and the range of the ratios within each round."""
    ratios = [rate / peer_rate for rate, peer_rate in zip(rates, peer_rates, strict=True)]
    ratio_of_medians = median(rates) / median(peer_rates)
    return f"{ratio_of_medians:.2f}x (rounds {min(ratios):.2f}x to {max(ratios):.2f}x)"


def read_storage_size(harness: Harness, settings: Settings) -> int:
    """Returns the bytes of the namespace's tables and indexes, without the outbox."""
    return harness.run_query(settings, _STORAGE_SIZE_QUERY)[0][0]


def check_result(harness: Harness, settings: Settings, workload: Workload) -> None:
    balances = dict(
        harness.run_query(
            settings, "SELECT account, sum(amount) FROM {ns}.ledger_entries GROUP BY 1"
        )
    )
    states = dict(harness.run_query(settings, "SELECT state, count(*) FROM {ns}.orders GROUP BY 1"))
    check_totals(workload, states, balances)


def check_totals(workload: Workload, states: dict[str, int], balances: dict[str, int]) -> None:
    if balances != workload.compute_balances() or states != {"settled": workload.orders}:
        raise SystemExit(f"invalid run: unexpected final {states=} or {balances=}")


def measure_rate(
    system: RunningSystem, settings: Settings, total_count: int, initial_count: int = 0
) -> tuple[float, int]:
    """Returns the records per second and the peak RSS of the largest process.

    Timing starts when PostgreSQL or the outcomes topic has 10% of the records, and stops when both
    have `total_count`. `initial_count` records were processed before this run. The rate is 0 if the
    run is too short to measure.
    """
    cluster, process = Cluster(settings), psutil.Process(system.process.pid)
    start_time, peak_memory, partition_ids = None, 0, range(cluster.get_topics()[1].partitions)
    start_threshold = initial_count + (total_count - initial_count) / 10

    def count_published(committed: bool) -> int:
        return sum(
            cluster.get_end_offsets(
                settings.outcomes_topic, partition_ids, committed=committed
            ).values()
        )

    while system.process.poll() is None:
        stored_count, published_count = system.count_stored(), count_published(False)
        now = time.monotonic()
        if start_time is None and max(stored_count, published_count) >= start_threshold:
            # An outcome whose rows are not yet stored counts as half processed.
            start_time, start_count = now, stored_count + max(published_count - stored_count, 0) / 2
            processes = [process, *process.children()]
        if start_time is not None:
            peak_memory = max(peak_memory, *(member.memory_info().rss for member in processes))
            is_stored = stored_count >= total_count
            if is_stored and count_published(True) >= max(total_count, system.count_outcomes()):
                seconds = now - start_time
                return (total_count - start_count) / seconds if seconds else 0.0, peak_memory
        time.sleep(0.1)
    exit_status = system.process.returncode
    raise SystemExit(f"process exited with status {exit_status} before {total_count:,} records")


def get_cpu_seconds(process: psutil.Process) -> float:
    seconds = 0.0
    for member in process, *process.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            seconds += sum(member.cpu_times()[:4])
    return seconds
