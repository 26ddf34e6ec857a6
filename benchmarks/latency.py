"""Measures the time from sending a decision to reading its outcome, at a constant rate."""

import gc
import os
import statistics
import time
from statistics import median
from threading import Thread

from orderlane.streams import Settings
from orderlane.streams.kafka.clients import get_lane_partition
from orderlane.streams.kafka.cluster import Cluster
from orderlane.streams.kafka.reader import LogReader
from orderlane.streams.producer.sender import Sender
from orderlane.streams.runtime.timeouts import WaitTimeout

from .harness import ORDERLANE, Harness, Records, send_records
from .throughput import check_result
from .workload import PARTITIONS, Workload

RATE = 1000
WORKLOAD = Workload(orders=2500, open_orders=500, merchants=10, couriers=20)
_WARM_UP_FRACTION = 1 / 3
_PEER_COMMIT_INTERVAL_MS = 30

type ArrivalTimes = list[list[float]]
"""The time at which each outcome was read, by partition."""


def measure_latency(
    harness: Harness, system_name: str, workload: Workload, records: Records, rate: float
) -> tuple[float, float]:
    """Returns the median and the 99th percentile latency, in milliseconds."""
    if not rate:
        raise SystemExit("rate is 0, since the throughput run was too short; increase --orders")
    arrival_times: ArrivalTimes = [[] for _ in range(PARTITIONS)]
    partition_ids = [get_lane_partition(lane, PARTITIONS) for lane, _ in records]
    # Send an untimed prefix that covers every partition, to confirm that the system is ready.
    prefix_length = max(map(partition_ids.index, set(partition_ids))) + 1
    with harness.create_namespace() as settings:
        gc.freeze()  # Prevents garbage collection from traversing `records` during the run.
        os.sync()  # Flushes the dirty pages of previous runs.
        with harness.run_system(
            system_name, settings, commit_interval_ms=_PEER_COMMIT_INTERVAL_MS
        ) as system:
            total_count = len(records) + system.configuration_count
            listener = Thread(
                target=_record_arrival_times,
                args=(settings, arrival_times, total_count),
                daemon=True,
            )
            listener.start()
            send_records(settings, records[:prefix_length])
            while system.count_stored() < system.configuration_count + prefix_length:
                time.sleep(0.1)
            start_time = _send_at_rate(settings, records[prefix_length:], rate)
            listener.join(60)
            while system.count_stored() < total_count:
                time.sleep(0.1)
        check_result(harness, settings, workload)
        end_offsets = Cluster(settings).get_end_offsets(settings.outcomes_topic, range(PARTITIONS))
        outcome_count = sum(end_offsets.values())
        # Check only Orderlane. The peer publishes exactly once, and its end offsets include
        # transaction markers.
        if system_name == ORDERLANE and outcome_count != total_count:
            raise SystemExit(f"invalid run: {outcome_count} outcomes, expected {total_count}")
    # Each partition's outcomes are in record order, after the configuration records' outcomes.
    iterators = [iter(times[system.configuration_count // PARTITIONS :]) for times in arrival_times]
    read_times = [next(iterators[partition_id]) for partition_id in partition_ids][prefix_length:]
    # Measure from the scheduled send time, to avoid coordinated omission.
    latencies = [
        read_time - start_time - index / rate for index, read_time in enumerate(read_times)
    ]
    percentiles = statistics.quantiles(latencies[int(len(latencies) * _WARM_UP_FRACTION) :], n=100)
    return percentiles[49] * 1000, percentiles[98] * 1000


def _send_at_rate(settings: Settings, records: Records, rate: float) -> float:
    """Sends `records` at `rate` per second. Returns the first record's scheduled send time."""
    # Each tick is a broker request, and the sender shares the cores with the measured system.
    tick_seconds = 0.001 if rate <= RATE else 0.01
    with Sender(settings, WaitTimeout()) as sender:
        start_time = time.monotonic()
        while sender.sent_count < len(records):
            due_count = int((time.monotonic() - start_time) * rate) + 1
            sender.send(records[sender.sent_count : due_count])
            sender.flush()
            time.sleep(
                max(start_time + (due_count - 1) / rate + tick_seconds - time.monotonic(), 0)
            )
    return start_time


def _record_arrival_times(settings: Settings, arrival_times: ArrivalTimes, count: int) -> None:
    with LogReader(settings, settings.outcomes_topic) as reader:
        reader.start(dict.fromkeys(range(PARTITIONS), 0))
        while sum(map(len, arrival_times)) < count:
            batches, now = reader.read(0.1), time.monotonic()
            for partition_id, batch in batches.items():
                arrival_times[partition_id] += [now] * len(batch.messages)


def format_latency(name: str, rate: float, runs: list[tuple[float, float]]) -> str:
    p50, p99 = map(median, zip(*runs, strict=True))
    samples = ", ".join(f"{run[1]:.1f}" for run in runs)
    return f"{name} at {rate:,.0f}/s: p50 {p50:.1f} ms, p99 {p99:.1f} ms ({samples})"
