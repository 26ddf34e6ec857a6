"""Benchmarks the test engine: its start-up time and its decisions per second."""

import subprocess
import sys
import time
from dataclasses import replace
from itertools import batched

from orderlane.streams.testing import Engine

from .workload import Decision, Workload

_MAX_ORDERS = 5000
_BATCH_SIZE = 100
_START_PROGRAM = """
from orderlane.streams.testing import Engine

engine = Engine(lifecycles=["delivery"], timers=True, dispatch=True, settle=True)
decision = {"operation_id": "1", "lane": "a", "action": "SET-COURIER"}
assert engine.submit(decision | {"courier_id": "c", "capacity": 1}).status == "applied"
"""


def measure_engine(workload: Workload) -> dict[str, float]:
    """Measures a new interpreter up to its first outcome, and then the rates of submission."""
    start_time = time.perf_counter()
    subprocess.run([sys.executable, "-P", "-c", _START_PROGRAM], check=True)
    results = {"start-up, ms": (time.perf_counter() - start_time) * 1000}
    order_count = min(workload.orders, _MAX_ORDERS)
    workload = replace(workload, orders=order_count, open_orders=100, lanes=1)
    decisions = list(workload.generate_decisions())
    for name, submit, has_timers in (
        ("submit_all, decisions/s", _submit_batches, False),
        ("submit", _submit_each, False),
        ("submit with timers", _submit_each, True),
    ):
        engine = Engine(lifecycles=["food"], timers=has_timers)
        start_time = time.perf_counter()
        statuses = submit(engine, decisions)
        results[name] = len(decisions) / (time.perf_counter() - start_time)
        if statuses != {"applied"}:
            raise SystemExit(f"invalid run: the statuses are {statuses}, expected only applied")
    return results


def _submit_each(engine: Engine, decisions: list[Decision]) -> set[str]:
    return {engine.submit(decision).status for decision in decisions}


def _submit_batches(engine: Engine, decisions: list[Decision]) -> set[str]:
    batches = batched(decisions, _BATCH_SIZE, strict=False)
    return {receipt.status for batch in batches for receipt in engine.submit_all(batch)}
