"""Compares Orderlane's throughput on workload variations with the standard workload."""

import itertools
import random
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from orderlane.compose.ports import choose_ports
from orderlane.streams import Settings

from .guards import add_attributes, build_guarded_lifecycle
from .harness import ORDERLANE, Harness, Records, encode_decisions, send_records
from .operations import PROCESS_ARGUMENTS, time_command
from .throughput import check_result, measure_rate
from .workload import Decision, Workload

type RunResult = tuple[float, int]
"""The records per second, and the peak RSS of the largest process."""

_ROUND_TRIP_SECONDS = 0.005
_COLD_START_ORDER_COUNT = 500_000
_MAX_RECENT_DECISIONS = 50_000


def compare_variations(
    harness: Harness, workload: Workload, names: Sequence[str], run_count: int
) -> dict[str, list[tuple[float, float, int]]]:
    """Returns each run's rate, its ratio to the same round's standard run, and its peak RSS."""
    results = {name: [] for name in ("standard", *names)}
    for _ in range(run_count):
        baselines = {2: run_standard(harness, workload)}
        if "hot-lane" in names:
            baselines[1] = run_standard(harness, workload, workers=1)
        for name, samples in results.items():
            rate, peak_memory = (
                baselines[2] if name == "standard" else VARIATIONS[name](harness, workload)
            )
            baseline_rate, _ = baselines[1 if name == "hot-lane" else 2]
            if not (rate and baseline_rate):
                raise SystemExit(f"{name}: a run was too short to measure; increase --orders")
            samples.append((rate, rate / baseline_rate, peak_memory))
            print(f"{name}: {rate:,.0f}/s", file=sys.stderr, flush=True)
    return results


def run_standard(harness: Harness, workload: Workload, workers: int = 2) -> RunResult:
    records = _encode_transformed(workload, iter)
    with harness.create_namespace(records, workload.partitions) as settings:
        return _run_and_check(harness, settings, workload, len(records), workers)


def run_with_duplicates(harness: Harness, workload: Workload) -> RunResult:
    records = _encode_transformed(workload, add_duplicates_and_rejections)
    with harness.create_namespace(records) as settings:
        result = _run_and_check(harness, settings, workload, len(records))
        rejection_count = (len(records) - workload.decision_count) // 2
        _check_row_count(harness, settings, "fact_rows WHERE status <> 'applied'", rejection_count)
    return result


def run_with_waits(harness: Harness, workload: Workload) -> RunResult:
    wait_count = sum(
        "wait_seconds" in decision for decision in add_waits(workload.generate_decisions())
    )
    with harness.create_namespace(_encode_transformed(workload, add_waits)) as settings:
        result = _run_and_check(harness, settings, workload, workload.decision_count)
        # Each waiting decision has two outcomes.
        extra_outcomes = "partitions, generate_series(1, last_sequence - next_offset)"
        _check_row_count(harness, settings, extra_outcomes, wait_count)
    return result


def run_large_workload(harness: Harness, workload: Workload) -> RunResult:
    workload = replace(workload, orders=10 * workload.orders)
    with harness.create_namespace(encode_decisions(workload.generate_decisions())) as settings:
        return _run_and_check(harness, settings, workload, workload.decision_count)


def run_with_partitions(partitions: int, harness: Harness, workload: Workload) -> RunResult:
    return run_standard(harness, replace(workload, partitions=partitions))


def run_with_charges(harness: Harness, workload: Workload) -> RunResult:
    return run_standard(harness, replace(workload, has_charges=True))


def run_with_guards(harness: Harness, workload: Workload) -> RunResult:
    lifecycle_path = harness.work_directory / "guarded.toml"
    lifecycle_path.write_text(build_guarded_lifecycle())
    records = _encode_transformed(workload, add_attributes)
    with harness.create_namespace(records, lifecycle=lifecycle_path) as settings:
        return _run_and_check(harness, settings, workload, len(records))


def run_hot_lane(harness: Harness, workload: Workload) -> RunResult:
    resource_counts = {
        name: vars(workload)[name] * workload.lanes for name in ("merchants", "couriers")
    }
    return run_standard(harness, replace(workload, lanes=1, **resource_counts), workers=1)


def run_with_remote_database(harness: Harness, workload: Workload) -> RunResult:
    with (
        harness.create_namespace(_encode_transformed(workload, iter)) as settings,
        _run_delay_proxy(harness, settings) as proxy_settings,
    ):
        return _run_and_check(harness, proxy_settings, workload, workload.decision_count)


def run_with_json(harness: Harness, workload: Workload) -> RunResult:
    with harness.create_namespace() as settings:
        records = (
            (decision["lane"], msgspec.json.encode(decision))
            for decision in workload.generate_decisions()
        )
        send_records(settings, records, is_json=True)
        return _run_and_check(harness, settings, workload, workload.decision_count)


def run_cold_start(harness: Harness, workload: Workload) -> RunResult:
    """Starts workers with empty caches on `_COLD_START_ORDER_COUNT` stored open orders."""
    open_workload = replace(
        workload, orders=_COLD_START_ORDER_COUNT, open_orders=_COLD_START_ORDER_COUNT
    )
    records = _encode_prefix(open_workload, workload.decision_count)
    initial_count = _count_setup_decisions(open_workload)
    with harness.create_namespace(records[:initial_count]) as settings:
        result = _run_after_restart(harness, settings, records, initial_count)
        _check_row_count(harness, settings, "fact_rows WHERE status = 'applied'", len(records))
    return result


def run_with_parked_orders(harness: Harness, workload: Workload) -> RunResult:
    """Corrupts the rows of 1% of the orders, so that their decisions are parked."""
    records, count = _encode_transformed(workload, iter), workload.orders // 100
    corruption_statement = f"""
        UPDATE {{ns}}.order_rows SET tip = tip + 1
        WHERE order_id IN (SELECT order_id FROM {{ns}}.orders ORDER BY 1 LIMIT {count})
    """
    with harness.create_namespace(records[: _count_setup_decisions(workload)]) as settings:
        result = _run_after_restart(
            harness, settings, records, _count_setup_decisions(workload), corruption_statement
        )
        _check_row_count(
            harness, settings, "orders WHERE state = 'settled'", workload.orders - count
        )
        _check_row_count(
            harness, settings, "pending_operations WHERE error_class IS NOT NULL", count
        )
    return result


VARIATIONS: dict[str, Callable[[Harness, Workload], RunResult]] = {
    "12-partitions": partial(run_with_partitions, 12),
    "48-partitions": partial(run_with_partitions, 48),
    "charges": run_with_charges,
    "guards": run_with_guards,
    "hot-lane": run_hot_lane,
    "duplicates": run_with_duplicates,
    "cold-start": run_cold_start,
    "remote-database": run_with_remote_database,
    "json": run_with_json,
    "waiting": run_with_waits,
    "parked": run_with_parked_orders,
    "large": run_large_workload,
}


@cache
def _encode_transformed(
    workload: Workload, transform: Callable[..., Iterator[Decision]]
) -> Records:
    return list(encode_decisions(transform(workload.generate_decisions())))


@cache
def _encode_prefix(workload: Workload, extra_count: int) -> Records:
    count = _count_setup_decisions(workload) + extra_count
    return list(encode_decisions(itertools.islice(workload.generate_decisions(), count)))


def _count_setup_decisions(workload: Workload) -> int:
    """Returns the number of decisions that set capacities and create the initial orders."""
    return workload.lanes * (workload.merchants + workload.couriers) + workload.open_orders


def _run_and_check(
    harness: Harness, settings: Settings, workload: Workload, count: int, workers: int = 2
) -> RunResult:
    with harness.run_system(ORDERLANE, settings, workers) as system:
        result = measure_rate(system, settings, count + system.configuration_count)
    check_result(harness, settings, workload)
    return result


def _run_after_restart(
    harness: Harness, settings: Settings, records: Records, initial_count: int, *statements: str
) -> RunResult:
    time_command(harness, settings, *PROCESS_ARGUMENTS)
    send_records(settings, records[initial_count:])
    for statement in *statements, "CHECKPOINT":
        harness.run_query(settings, statement)
    with harness.run_system(ORDERLANE, settings) as system:
        return measure_rate(
            system,
            settings,
            len(records) + system.configuration_count,
            initial_count + system.configuration_count,
        )


def _check_row_count(
    harness: Harness, settings: Settings, from_clause: str, expected_count: int
) -> None:
    [(actual_count,)] = harness.run_query(settings, f"SELECT count(*) FROM {{ns}}.{from_clause}")
    if actual_count != expected_count:
        raise SystemExit(
            f"invalid run: {actual_count:,} rows in {from_clause}, expected {expected_count:,}"
        )


@contextmanager
def _run_delay_proxy(harness: Harness, settings: Settings) -> Iterator[Settings]:
    [port] = choose_ports(harness.work_directory / "delay.ports", 1)
    target_port = urlsplit(settings.database).port
    arguments = Path(__file__).with_name("delay_proxy.py"), port, target_port, _ROUND_TRIP_SECONDS
    with subprocess.Popen(
        [sys.executable, "-P", *map(str, arguments)], stdout=subprocess.PIPE
    ) as proxy:
        try:
            proxy.stdout.readline()
            yield replace(
                settings, database=settings.database.replace(f":{target_port}/", f":{port}/")
            )
        finally:
            proxy.kill()


def add_duplicates_and_rejections(decisions: Iterable[Decision]) -> Iterator[Decision]:
    """Adds duplicates and rejected variants of recent decisions, each 20% of the output."""
    rng, recent_decisions = random.Random(1), []
    for index, decision in enumerate(decisions):
        yield decision
        if "order_id" in decision:
            if len(recent_decisions) < _MAX_RECENT_DECISIONS:
                recent_decisions.append(decision)
            else:
                recent_decisions[index % _MAX_RECENT_DECISIONS] = decision
        if index % 3 == 2 and recent_decisions:
            yield rng.choice(recent_decisions)
            yield _build_rejected_decision(rng.choice(recent_decisions), rng) | {
                "operation_id": f"rejected-{index}"
            }


def _build_rejected_decision(decision: Decision, rng: random.Random) -> Decision:
    order = {name: decision[name] for name in ("lane", "order_id", "at")}
    rejections = [
        order | {"action": "F-SCH-ACT"},  # An illegal transition.
        order | {"action": "F-READY", "order_id": f"unknown-{rng.getrandbits(64)}"},
    ]
    if decision["action"] != "ALLOCATE":
        # With a new operation id, `decision` is stale or rejected as order_exists.
        rejections.append(decision)
    return rng.choice(rejections)


def add_waits(decisions: Iterable[Decision]) -> Iterator[Decision]:
    """Moves 1% of the decisions before their predecessor, with `wait_seconds` set."""
    rng, deferred_decisions = random.Random(1), {}
    for decision in decisions:
        order_id = decision.get("order_id")
        if decision["action"] == "F-ARRIVE" and rng.random() < 0.125:
            deferred_decisions[order_id] = decision
        elif order_id not in deferred_decisions:
            yield decision
        elif decision["action"] == "F-PICKUP":
            yield decision | {"wait_seconds": 3600}
        else:
            yield deferred_decisions.pop(order_id)
            yield decision
