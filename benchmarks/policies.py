"""Benchmarks dispatch latency, a dispatch round with a cost function, and the policies' sweep."""

import math
import random
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product, starmap
from statistics import median
from threading import Thread

from orderlane.projector.queries.due_orders import SqlPolicyView
from orderlane.projector.queries.policy_view import Scope
from orderlane.projector.storage.database import Database
from orderlane.schemas.lifecycle.catalog import get_cached_catalog
from orderlane.schemas.lifecycle.parser import read_shipped_lifecycle
from orderlane.streams import Client, Settings, send, tail
from orderlane.streams.policies.dispatch import Dispatch
from orderlane.streams.policies.matching import Cost
from orderlane.streams.policies.timers import Settle, Timers

from .harness import ORDERLANE, Harness
from .operations import PROCESS_ARGUMENTS, time_command
from .workload import PARTITIONS

RATE = 1000
ROUND_SIZE = 2000
_DURATION_SECONDS = 20
_LANE_COUNT, _COURIERS_PER_LANE = 48, 500
_TERMS = {
    "merchant_id": "m",
    "currency": "EUR",
    "lines": [{"sku": "s", "quantity": 1, "unit_price": 9}],
}
_MERCHANT_ACTIONS = ("F-SUBMIT", "F-MERCHANT-ACCEPT", "F-PREPARE")


def _build_decision(
    action: str, index: int, prefix: str = "o", **fields: object
) -> dict[str, object]:
    identity = {
        "lane": f"lane-{index % _LANE_COUNT}",
        "order_id": f"{prefix}-{index}",
        "action": action,
    }
    terms = _TERMS if action in ("F-SUBMIT", "F-SCH-CREATE") else {}
    return {"operation_id": f"{prefix}-{index}-{action}", **identity, **terms, **fields}


def _build_couriers() -> Iterator[dict[str, object]]:
    for index in range(_LANE_COUNT * _COURIERS_PER_LANE):
        yield _build_decision(
            "SET-COURIER", index, order_id=None, courier_id=f"c-{index}", capacity=4
        )


def measure_dispatch(harness: Harness) -> dict[str, float]:
    """Measures F-READY to F-ASSIGN latency when idle, at a constant rate and in a burst."""
    steady_count = RATE * _DURATION_SECONDS
    idle_indexes, steady_indexes, burst_indexes = (
        range(100),
        range(100, 100 + steady_count),
        range(100 + steady_count, 100 + 2 * steady_count),
    )
    with harness.create_namespace() as settings:
        send(_build_couriers(), settings=settings)
        send(
            (
                _build_decision(action, index)
                for index in range(burst_indexes.stop)
                for action in _MERCHANT_ACTIONS
            ),
            settings=settings,
        )
        time_command(harness, settings, *PROCESS_ARGUMENTS)
        with _run_with_policies(harness, settings) as client:
            _measure_assignments(client, range(1), None)
            idle_latencies = _measure_assignments(client, idle_indexes[1:], 5)
            latencies = sorted(_measure_assignments(client, steady_indexes, RATE))
            burst_latencies = _measure_assignments(client, burst_indexes, None)
    return {
        "idle, median ms": median(idle_latencies) * 1000,
        f"at {RATE:,}/s, median ms": median(latencies) * 1000,
        "p99 ms": latencies[len(latencies) * 99 // 100] * 1000,
        "burst, orders/s": len(burst_indexes) / max(burst_latencies),
    }


@contextmanager
def _run_with_policies(harness: Harness, settings: Settings) -> Iterator[Client]:
    policies = harness.start_command(settings, "policies", "--timers", "--dispatch", "--settle")
    outbox = f"sqlite:///{harness.work_directory / settings.namespace}.sqlite"
    try:
        with harness.run_system(ORDERLANE, settings), Client(settings, outbox=outbox) as client:
            yield client
    finally:
        policies.terminate()
        policies.wait()


def _measure_assignments(client: Client, indexes: range, rate: int | None) -> list[float]:
    """Returns each order's latency from the scheduled send time of its F-READY."""
    outcomes, start_time = tail(settings=client.settings), time.monotonic() + 0.3

    def get_send_time(index: int) -> float:
        return start_time + (index - indexes.start) / rate if rate else start_time

    def submit_orders() -> None:
        batch_size = max(rate // 100, 1) if rate else 1000
        for start in indexes[::batch_size]:
            batch = range(start, min(start + batch_size, indexes.stop))
            time.sleep(max(get_send_time(batch[-1]) - time.monotonic(), 0))
            client.submit_all([_build_decision("F-READY", index) for index in batch])

    Thread(target=submit_orders, daemon=True).start()
    latencies = []
    for outcome in outcomes:
        if (outcome.action, outcome.status, outcome.duplicate) == ("F-ASSIGN", "applied", False):
            latencies.append(
                time.monotonic() - get_send_time(int(outcome.order_id.removeprefix("o-")))
            )
            if len(latencies) == len(indexes):
                break
    return latencies


def measure_sweep(harness: Harness) -> dict[str, float]:
    """Returns the ms per sweep of all policies, with 100 due orders, as the table grows."""
    past_time, future_time = "2020-01-01T00:00:00Z", "2100-01-01T00:00:00Z"
    stages = {
        "due orders only": (
            _build_decision("F-SCH-CREATE", index, "due", activate_at=past_time)
            for index in range(100)
        ),
        "with 100,000 scheduled": (
            _build_decision(
                "F-SCH-CREATE", index, "later", activate_at=future_time, deadline=future_time
            )
            for index in range(100_000)
        ),
        "and 1,000,000 finished": (
            _build_decision(action, index, "over")
            for start in range(0, 1_000_000, 50_000)
            for action in ("F-SUBMIT", "F-CANCEL-C")
            for index in range(start, start + 50_000)
        ),
    }
    results = {}
    with harness.create_namespace() as settings:
        for name, decisions in stages.items():
            send(decisions, settings=settings)
            time_command(harness, settings, *PROCESS_ARGUMENTS)
            # In production, autovacuum would vacuum and analyze these tables within a minute.
            harness.run_query(settings, "VACUUM ANALYZE {ns}.order_rows, {ns}.open_order_rows")
            results[name] = median(_time_sweep(settings) for _ in range(3))
    return results


def _time_sweep(settings: Settings) -> float:
    catalog, durations = get_cached_catalog((read_shipped_lifecycle("food"),)), []
    scope = Scope(dict.fromkeys(range(PARTITIONS), time.time_ns() // 1000), None)
    with Database(settings.database, settings.namespace) as database:
        for _ in range(20):
            start_time = time.perf_counter()
            with database.transaction(by_key=True) as connection:
                policies = Timers(), Dispatch(None), Settle()
                decisions = [
                    decision
                    for policy in policies
                    for decision in policy.decide(SqlPolicyView(connection), scope, catalog)
                ]
            durations.append(time.perf_counter() - start_time)
            if len(decisions) != 100:
                raise SystemExit(f"the sweep found {len(decisions)} due orders, expected 100")
    return median(durations) * 1000


def measure_dispatch_rounds(harness: Harness, size: int, run_count: int) -> list[dict[str, float]]:
    """Returns the ms of each round that matches `size` orders and `size` couriers in one lane."""
    rng = random.Random(1)
    positions = {
        f"{prefix}-{index}": (rng.uniform(0, 10_000), rng.uniform(0, 10_000))
        for prefix in "oc"
        for index in range(size)
    }
    orders, couriers = {}, {}

    def compute_distance(order, courier) -> float:
        return math.dist(positions[order.order_id], positions[courier.courier_id])

    def record_arguments(order, courier) -> float:
        orders[order.order_id], couriers[courier.courier_id] = order, courier
        return compute_distance(order, courier)

    results = []
    with harness.create_namespace(lifecycle="delivery") as settings:
        send(_build_waiting_lane(size), settings=settings)
        time_command(harness, settings, *PROCESS_ARGUMENTS)
        harness.run_query(settings, "VACUUM ANALYZE")
        with Database(settings.database, settings.namespace) as database:
            # This round also imports the solver.
            _time_round(database, record_arguments, size)
            for _ in range(run_count):
                total_ms = _time_round(database, compute_distance, size) * 1000
                # Replay the calls, because a timer around each call would cost more than the call.
                start_time = time.perf_counter()
                deque(starmap(compute_distance, product(orders.values(), couriers.values())), 0)
                cost_ms = (time.perf_counter() - start_time) * 1000
                results.append(
                    {"total": total_ms, "in cost": cost_ms, "without cost": total_ms - cost_ms}
                )
    return results


def _build_waiting_lane(size: int) -> Iterator[dict[str, object]]:
    for index in range(size):
        courier = {"order_id": None, "courier_id": f"c-{index}", "capacity": 1}
        yield _build_decision("SET-COURIER", index, lane="city", **courier)
        yield _build_decision("PLACE-ORDER", index, lane="city", lifecycle="delivery", **_TERMS)
        yield _build_decision("ACCEPT-ORDER", index, lane="city")
        yield _build_decision("MARK-READY", index, lane="city")


def _time_round(database: Database, cost: Cost, size: int) -> float:
    catalog = get_cached_catalog(tuple(map(read_shipped_lifecycle, ("food", "delivery"))))
    scope = Scope(dict.fromkeys(range(PARTITIONS), time.time_ns() // 1000), None)
    start_time = time.perf_counter()
    with database.transaction(by_key=True) as connection:
        decisions = Dispatch(cost=cost).decide(SqlPolicyView(connection), scope, catalog)
    seconds = time.perf_counter() - start_time
    if len(decisions) != size:
        raise SystemExit(f"the round made {len(decisions):,} offers, expected {size:,}")
    return seconds
