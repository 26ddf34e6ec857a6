"""Measures the throughput and the latency of decisions over HTTP, and checks each result."""

import itertools
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from statistics import quantiles

import psutil

from ..throughput import get_cpu_seconds
from ..workload import Decision, Workload
from .generator import SCRIPT_LENGTH, LoadGenerator
from .system import HttpSystem

# With one open order, each order's decisions are consecutive. There are fewer parties than in the
# standard workload, because a peer needs a request to set each capacity.
WORKLOAD = Workload(orders=10**9, open_orders=1, merchants=10, couriers=20)
_CAPACITY = 1_000_000
_INITIAL_DECISION_RATE = 5000
_ENCODING_MARGIN = 1.5


@dataclass(frozen=True)
class Throughput:
    rate: float
    """Decisions per second."""
    cpu_micros: dict[str, float]
    """The CPU time per decision, by process."""


def split_workload(workload: Workload) -> tuple[list[Decision], Iterator[tuple[Decision, ...]]]:
    """Returns the decisions that set capacities, and the decisions of each order."""
    # Without `at`, each system takes the time from its own clock.
    decisions = (
        {name: value for name, value in decision.items() if name != "at"}
        for decision in workload.generate_decisions()
    )
    party_count = workload.lanes * (workload.merchants + workload.couriers)
    capacities = [
        decision | {"capacity": _CAPACITY} for decision in itertools.islice(decisions, party_count)
    ]
    return capacities, itertools.batched(decisions, SCRIPT_LENGTH, strict=True)


class Session:
    """The load on one running system. With `batch_size`, a request is one step of many orders."""

    def __init__(
        self, system: HttpSystem, workload: Workload, client_count: int, batch_size: int = 0
    ) -> None:
        self.system, self._workload, self._orders_per_script = system, workload, batch_size or 1
        self._expected_rate = _INITIAL_DECISION_RATE
        capacities, orders = split_workload(workload)
        if batch_size:
            setup = map(
                system.encode_batch, itertools.batched(capacities, batch_size, strict=False)
            )
            scripts = (
                [system.encode_batch(step) for step in zip(*group, strict=True)]
                for group in itertools.batched(orders, batch_size, strict=True)
            )
        else:
            setup = map(system.encode_decision, capacities)
            scripts = ([system.encode_decision(step) for step in order] for order in orders)
        self._generator = LoadGenerator(system.port, scripts, client_count)
        self._generator.send_all(list(setup))
        self._generator.stagger_clients()

    def measure_throughput(
        self, warm_up_seconds: float, seconds: float, idle_process_ids: frozenset[int] = frozenset()
    ) -> Throughput:
        generator, samples = self._generator, []

        def take_sample() -> None:
            cpu_seconds = _read_cpu_seconds(self.system.process_ids, idle_process_ids)
            samples.append((time.perf_counter(), generator.response_count, cpu_seconds))

        decision_count = self._expected_rate * _ENCODING_MARGIN * (warm_up_seconds + seconds)
        generator.encode_ahead(decision_count / self._orders_per_script)
        generator.run_closed_loop(warm_up_seconds, seconds, take_sample)
        (start_time, start_count, start_cpu), (end_time, end_count, end_cpu) = samples
        count = (end_count - start_count) * self._orders_per_script
        self._expected_rate = count / (end_time - start_time)
        cpu_micros = {
            name: (end_cpu[name] - start_cpu[name]) * 1e6 / max(count, 1) for name in end_cpu
        }
        return Throughput(self._expected_rate, cpu_micros)

    def measure_latency(
        self, rate: float, warm_up_seconds: float, seconds: float
    ) -> tuple[float, float]:
        """Returns the median and the 99th percentile, in ms."""
        self._generator.encode_ahead(rate * (warm_up_seconds + seconds))
        latencies = self._generator.run_open_loop(rate, warm_up_seconds, seconds)
        percentiles = quantiles(latencies, n=100, method="inclusive")
        return percentiles[49] * 1000, percentiles[98] * 1000

    def check_result(self) -> None:
        """Settles the open orders, repeats an order's requests, and checks the stored totals."""
        generator, system = self._generator, self.system
        generator.finish_scripts()
        # Without deduplication, each repeated request would get 409 or change the balances.
        for request in generator.first_script:
            system.send_request(request).check_status()
        first_order = next(split_workload(self._workload)[1])
        stale_decision = first_order[-1] | {"operation_id": "stale-settlement"}
        system.send_request(system.encode_decision(stale_decision)).check_status(409)
        order_count = generator.started_count * self._orders_per_script
        system.check_result(replace(self._workload, orders=order_count))


def _read_cpu_seconds(
    process_ids: Mapping[str, int], idle_process_ids: frozenset[int]
) -> dict[str, float]:
    seconds = {name: get_cpu_seconds(psutil.Process(pid)) for name, pid in process_ids.items()}
    seconds["generator"] = time.process_time()
    if idle_process_ids:
        seconds["idle systems"] = sum(map(get_cpu_seconds, map(psutil.Process, idle_process_ids)))
    return seconds
