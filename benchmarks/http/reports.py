"""The HTTP parts of `make bench`, and their options."""

import argparse
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from statistics import median

from ..harness import ORDERLANE, Harness, encode_workload
from ..latency import format_latency
from ..operations import PROCESS_ARGUMENTS, time_command
from ..workload import Workload
from . import reads, sinks, stored_orders
from .dbos_system import run_dbos
from .decisions import WORKLOAD, Session, Throughput
from .event_streams import measure_event_streams
from .orderlane_system import run_api, run_orderlane
from .restate_system import run_restate

_PEER_NAMES = "dbos", "restate"
_STORED_ORDER_COUNT = 1_000_000
_ROUND_WARM_UP_SECONDS = 2


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the http parts and sinks")
    group.add_argument(
        "--http-peers",
        nargs="*",
        choices=_PEER_NAMES,
        help="default: both for http, and none for http-latency",
    )
    for flag, default, description in (
        ("--seconds", 10.0, "the measured time of a round"),
        ("--warm-up", 20.0, "the seconds of load before a system's first round"),
        ("--connections", 256, "for http and http-latency"),
        ("--rate", 500.0, "requests per second for http-latency"),
        ("--lanes", WORKLOAD.lanes, "for http, http-latency and http-batch"),
        ("--batch-size", 1000, "decisions per request for http-batch"),
        ("--batch-connections", 4, "for http-batch"),
        ("--streams", 1000, "open event streams for http-streams"),
        ("--seed-orders", 20_000, "the orders that http-reads and sinks process"),
        ("--api-workers", 1, "for `serve`"),
        ("--process-workers", 1, "for `process`"),
        ("--dbos-workers", 2, "uvicorn processes"),
        ("--restate-partitions", 2, "the Restate server's partitions"),
    ):
        help_text = f"{description}; default: %(default)s"
        group.add_argument(flag, type=type(default), default=default, metavar="N", help=help_text)


@contextmanager
def _run_sessions(
    harness: Harness,
    options: argparse.Namespace,
    peer_names: list[str],
    client_count: int,
    batch_size: int = 0,
) -> Iterator[dict[str, Session]]:
    """Yields a session for Orderlane and for each peer, and checks their results afterwards."""
    runners = {
        ORDERLANE: lambda: run_orderlane(harness, options.api_workers, options.process_workers),
        "dbos": lambda: run_dbos(harness, options.dbos_workers),
        "restate": lambda: run_restate(harness, options.restate_partitions),
    }
    workload = replace(WORKLOAD, lanes=options.lanes)
    with ExitStack() as stack:
        sessions = {
            name: Session(stack.enter_context(runners[name]()), workload, client_count, batch_size)
            for name in (ORDERLANE, *peer_names)
        }
        yield sessions
        for session in sessions.values():
            session.check_result()


def _run_throughput_rounds(
    sessions: dict[str, Session], options: argparse.Namespace
) -> dict[str, list[Throughput]]:
    process_ids = {name: set(item.system.process_ids.values()) for name, item in sessions.items()}
    all_ids, results = frozenset().union(*process_ids.values()), {name: [] for name in sessions}
    for session in sessions.values():
        session.measure_throughput(options.warm_up / 2, options.warm_up / 2)
    warm_up_seconds = min(options.warm_up, _ROUND_WARM_UP_SECONDS)
    for _ in range(options.runs):
        for name, session in sessions.items():
            idle_ids = all_ids - process_ids[name]
            results[name].append(
                session.measure_throughput(warm_up_seconds, options.seconds, idle_ids)
            )
    return results


def _print_throughput(name: str, unit: str, runs: list[Throughput]) -> float:
    rate = median(run.rate for run in runs)
    samples = ", ".join(f"{run.rate:,.0f}" for run in runs)
    cpu_micros = ", ".join(
        f"{median(run.cpu_micros[process] for run in runs):,.0f} {process}"
        for process in runs[0].cpu_micros
    )
    print(f"{name}: {rate:,.0f} {unit}s/s ({samples}); CPU µs per {unit}: {cpu_micros}")
    return rate


def report_http(harness: Harness, _: Workload, options: argparse.Namespace) -> None:
    peer_names = _PEER_NAMES if options.http_peers is None else options.http_peers
    with _run_sessions(harness, options, peer_names, options.connections) as sessions:
        results = _run_throughput_rounds(sessions, options)
    rates = {name: _print_throughput(name, "request", runs) for name, runs in results.items()}
    orderlane_rate = rates.pop(ORDERLANE)
    if any(rates.values()):
        fastest = max(rates, key=rates.get)
        print(f"ratio to the faster peer, {fastest}: {orderlane_rate / rates[fastest]:.2f}x")


def report_batch(harness: Harness, _: Workload, options: argparse.Namespace) -> None:
    arguments = options.batch_connections, options.batch_size
    with _run_sessions(harness, options, [], *arguments) as sessions:
        results = _run_throughput_rounds(sessions, options)
    _print_throughput(f"batches of {options.batch_size:,}", "decision", results[ORDERLANE])


def report_latency(harness: Harness, _: Workload, options: argparse.Namespace) -> None:
    with _run_sessions(harness, options, options.http_peers or [], options.connections) as sessions:
        results = {name: [] for name in sessions}
        for session in sessions.values():
            session.measure_latency(options.rate, 0, options.warm_up)
        warm_up_seconds = min(options.warm_up, _ROUND_WARM_UP_SECONDS)
        for _ in range(options.runs):
            for name, session in sessions.items():
                results[name].append(
                    session.measure_latency(options.rate, warm_up_seconds, options.seconds)
                )
    for name, runs in results.items():
        print(format_latency(f"{name} over HTTP", options.rate, runs))


def report_streams(harness: Harness, _: Workload, options: argparse.Namespace) -> None:
    with run_orderlane(harness, options.api_workers, options.process_workers) as system:
        megabytes = measure_event_streams(system, options.streams)
    figures = "; ".join(f"{name} {value:.0f}" for name, value in megabytes.items())
    print(f"{options.streams:,} event streams received their events; RSS of serve, MB: {figures}")


def report_reads(harness: Harness, _: Workload, options: argparse.Namespace) -> None:
    order_count = options.orders or _STORED_ORDER_COUNT
    seed_count = min(options.seed_orders, order_count)
    copy_count = -(-order_count // seed_count) - 1

    def print_reads(settled_count: int, operations: list[tuple[str, str]]) -> None:
        with run_api(harness, settings, options.api_workers) as api:
            medians = reads.measure_reads(harness, settings, api, operations)
        figures = "; ".join(f"{name} {value:.1f}" for name, value in medians.items())
        print(f"reads at {settled_count:,} settled orders, ms: {figures}", flush=True)

    with harness.create_namespace() as settings:
        stored_orders.process_seed(harness, settings, seed_count)
        print_reads(seed_count, reads.sample_operations(harness, settings))
        if copy_count:
            operations, start_time = reads.sample_operations(harness, settings), time.monotonic()
            stored_orders.copy_settled_orders(harness, settings, copy_count)
            print(f"copied the orders in {time.monotonic() - start_time:.0f} s", flush=True)
            print_reads(seed_count * (copy_count + 1), operations)


def report_sinks(harness: Harness, _: Workload, options: argparse.Namespace) -> None:
    workload = Workload(orders=options.seed_orders, merchants=10, couriers=20)
    measurements = {"webhook": sinks.measure_webhook, "topic": sinks.measure_topic}
    rates = {name: [] for name in measurements}
    with harness.create_namespace(encode_workload(workload)) as settings:
        time_command(harness, settings, *PROCESS_ARGUMENTS)
        for _ in range(options.runs):
            for name, measure in measurements.items():
                rates[name].append(
                    measure(harness, settings, workload.decision_count, options.seconds)
                )
    for name, runs in rates.items():
        samples = ", ".join(f"{rate:,.0f}" for rate in runs)
        print(f"{name} sink: {median(runs):,.0f} events/s ({samples})")


REPORTS = {
    "http": report_http,
    "http-latency": report_latency,
    "http-batch": report_batch,
    "http-streams": report_streams,
    "http-reads": report_reads,
    "sinks": report_sinks,
}
