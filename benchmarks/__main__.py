"""Runs the benchmarks of docs/reference/performance.md and prints the medians of alternating
runs.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median

from orderlane.compose.stack import LocalStack

from . import (
    chart,
    citus,
    clients,
    commands,
    console,
    engine,
    latency,
    ledger,
    operations,
    policies,
    retention,
    revisions,
    throughput,
    variations,
)
from .harness import LATENCY_PEER, ORDERLANE, Harness, encode_workload
from .http import reports as http_reports
from .mdrp.report import generate_report
from .peers import PEERS
from .workload import Workload

MEGABYTE = 1e6
DEFAULT_RUN_COUNT = 3
THROUGHPUT_RUN_COUNT = 5


def report_throughput(harness: Harness, workload: Workload, options: argparse.Namespace) -> None:
    workloads = {ORDERLANE: workload} | {
        name: PEERS[name].scale_workload(workload) for name in options.peers
    }
    records = {variant: encode_workload(variant) for variant in set(workloads.values())}
    for name in options.peers:
        PEERS[name].build()  # Excludes the build time from the first run.
    # Warm-up run, so that the broker's JIT compilation does not slow the first measured run.
    with harness.create_namespace(records[workload]) as settings:
        throughput.measure_throughput(harness, ORDERLANE, settings, workload)
    results = {name: [] for name in workloads}
    for _ in range(options.runs):
        for name, runs in results.items():
            with harness.create_namespace(records[workloads[name]]) as settings:
                runs.append(throughput.measure_throughput(harness, name, settings, workloads[name]))
    medians = {
        name: _print_throughput(name, workloads[name], runs) for name, runs in results.items()
    }
    if options.chart:
        median_rates = {name: median_run.rate for name, median_run in medians.items()}
        options.chart.write_text(chart.render_bar_chart(median_rates, ORDERLANE))
    rates = {name: [run.rate for run in runs] for name, runs in results.items()}
    orderlane_run = medians.pop(ORDERLANE)
    for name, peer_run in medians.items():
        if not all(rates[ORDERLANE] + rates[name]):
            print(f"no ratio to {name}: a run was too short to measure; increase --orders")
            continue
        line = f"ratio to {name}: {throughput.format_ratio(rates[ORDERLANE], rates[name])}"
        if workloads[name] == workload:
            line += f"; from launch {peer_run.seconds / orderlane_run.seconds:.2f}x"
        print(line)


def _print_throughput(
    name: str, workload: Workload, runs: list[throughput.Throughput]
) -> throughput.Throughput:
    """Prints and returns the median of each field of `runs`."""
    median_run = throughput.Throughput(
        **{field: median(vars(run)[field] for run in runs) for field in vars(runs[0])}
    )
    rates = [run.rate for run in runs]
    samples = ", ".join(f"{rate:,.0f}" for rate in rates)
    print(
        f"{name}, on {workload.decision_count:,} decisions: "
        f"{median_run.rate:,.0f} decisions/s "
        f"(range {min(rates):,.0f} to {max(rates):,.0f}; rounds {samples}), "
        f"{median_run.seconds:.1f} s from launch; CPU µs per decision: "
        f"{median_run.system_cpu_micros:.1f} {name}, "
        f"{median_run.postgres_cpu_micros:.1f} PostgreSQL, "
        f"{median_run.kafka_cpu_micros:.1f} Kafka; "
        f"{median_run.peak_memory / MEGABYTE:.0f} MB; "
        f"{median_run.stored_bytes:.0f} bytes stored per decision"
    )
    return median_run


def report_latency(harness: Harness, workload: Workload, options: argparse.Namespace) -> None:
    results = {
        name: [] for name in (ORDERLANE, *options.peers) if name in (ORDERLANE, LATENCY_PEER)
    }
    arguments = latency.WORKLOAD, encode_workload(latency.WORKLOAD), latency.RATE
    # Warm-up runs: the broker's JIT compiler uses CPU for about a minute.
    for name in results:
        latency.measure_latency(harness, name, *arguments)
    for _ in range(options.runs):
        for name, runs in results.items():
            runs.append(latency.measure_latency(harness, name, *arguments))
    for name, runs in results.items():
        print(latency.format_latency(name, latency.RATE, runs))


def report_half_speed(harness: Harness, workload: Workload, options: argparse.Namespace) -> None:
    records = encode_workload(workload)
    with harness.create_namespace(records) as settings:
        rate = throughput.measure_throughput(harness, ORDERLANE, settings, workload).rate / 2
    runs = [
        latency.measure_latency(harness, ORDERLANE, workload, records, rate)
        for _ in range(options.runs)
    ]
    print(latency.format_latency(ORDERLANE, rate, runs))


def report_variations(harness: Harness, workload: Workload, options: argparse.Namespace) -> None:
    results = variations.compare_variations(harness, workload, options.variations, options.runs)
    for name, runs in results.items():
        rate, ratio, peak_memory = map(median, zip(*runs, strict=True))
        samples = ", ".join(f"{run[1]:.2f}" for run in runs)
        print(f"{name}: {rate:,.0f}/s, {ratio:.2f}x ({samples}), {peak_memory / MEGABYTE:.0f} MB")


def report_revision(harness: Harness, workload: Workload, options: argparse.Namespace) -> None:
    for line in revisions.generate_report(harness, workload, options.revision, options.runs):
        print(line, flush=True)


def report_send(harness: Harness, workload: Workload, options: argparse.Namespace) -> None:
    runs = [operations.measure_send(harness, workload) for _ in range(options.runs)]
    rate = workload.decision_count / median(run.seconds for run in runs)
    peak_memory = median(run.peak_memory for run in runs)
    print(f"send: {rate:,.0f} decisions/s, {peak_memory / MEGABYTE:.0f} MB")


def report_recovery(harness: Harness, workload: Workload, options: argparse.Namespace) -> None:
    records = encode_workload(workload)
    runs = [operations.measure_recovery(harness, workload, records) for _ in range(options.runs)]
    for name in runs[0]:
        print(
            f"{name}: {median(run[name].seconds for run in runs):.1f} s, "
            f"{median(run[name].seconds / run['process'].seconds for run in runs):.2f}x process, "
            f"{median(run[name].peak_memory for run in runs) / MEGABYTE:.0f} MB"
        )


def report_cleanup(harness: Harness, workload: Workload, options: argparse.Namespace) -> None:
    records = encode_workload(workload)
    runs = [operations.measure_cleanup(harness, workload, records) for _ in range(options.runs)]
    seconds, peak_memory = (
        median(vars(run[1])[field] for run in runs) for field in ("seconds", "peak_memory")
    )
    print(
        f"cleanup of {runs[0][0]:,} open orders: {seconds:.1f} s, {peak_memory / MEGABYTE:.0f} MB"
    )


def report_retention(harness: Harness, workload: Workload, options: argparse.Namespace) -> None:
    workload = replace(workload, orders=options.orders or retention.DEFAULT_ORDER_COUNT)
    for line in retention.generate_report(harness, workload, options.retention_parts):
        print(line, flush=True)


def report_citus(harness: Harness, workload: Workload, options: argparse.Namespace) -> None:
    if not options.citus:
        print("citus is omitted; pass --citus URL, the coordinator of a cluster on this machine")
        return
    for line in citus.generate_report(harness, workload, options.citus, options.runs):
        print(line)


def report_commands(harness: Harness, workload: Workload, options: argparse.Namespace) -> None:
    print(commands.build_timing_table(harness, workload, options.runs))


def report_failover(harness: Harness, workload: Workload, options: argparse.Namespace) -> None:
    seconds = median(operations.measure_failover(harness) for _ in range(options.runs))
    print(f"failover: {seconds:.1f} s")


def report_client(harness: Harness, workload: Workload, options: argparse.Namespace) -> None:
    for backend in "SQLite", "PostgreSQL":
        runs = [clients.measure_submit(harness, workload, backend) for _ in range(options.runs)]
        print(f"outbox on {backend}:", _format_medians(runs))


def report_backlog(harness: Harness, workload: Workload, options: argparse.Namespace) -> None:
    for row_count in 100_000, 1_000_000:
        run = clients.measure_outbox_drain(harness, row_count)
        print(f"backlog of {row_count:,}: {run.seconds:.1f} s, {run.peak_memory / MEGABYTE:.0f} MB")


def report_subscribe(harness: Harness, workload: Workload, options: argparse.Namespace) -> None:
    rates = clients.measure_subscribe(harness, workload, options.runs)
    samples = ", ".join(f"{rate:,.0f}" for rate in rates)
    print(f"subscribe: {median(rates):,.0f} outcomes/s ({samples})")


def report_policies(harness: Harness, workload: Workload, options: argparse.Namespace) -> None:
    print(
        "ready to assigned:",
        _format_medians([policies.measure_dispatch(harness) for _ in range(options.runs)]),
    )


def report_sweep(harness: Harness, workload: Workload, options: argparse.Namespace) -> None:
    print("sweep duration, ms:", _format_medians([policies.measure_sweep(harness)]))


def report_dispatch_round(
    harness: Harness, workload: Workload, options: argparse.Namespace
) -> None:
    size = min(workload.orders, policies.ROUND_SIZE)
    runs = policies.measure_dispatch_rounds(harness, size, options.runs)
    print(f"dispatch round of {size:,} orders and couriers, ms:", _format_medians(runs))


def report_dispatch_quality(workload: Workload, options: argparse.Namespace) -> None:
    if not options.mdrp:
        print("dispatch-quality is omitted; pass --mdrp DIRECTORY, a copy of grubhub/mdrplib")
        return
    arguments = options.mdrp, options.mdrp_days, options.mdrp_output, options.mdrp_python
    for line in generate_report(*arguments):
        print(line, flush=True)


def report_engine(workload: Workload, options: argparse.Namespace) -> None:
    runs = [engine.measure_engine(workload) for _ in range(options.runs)]
    print("test engine:", _format_medians(runs))


def report_console(harness: Harness, workload: Workload, options: argparse.Namespace) -> None:
    print(
        "response time at 1,000,000 orders, ms:", _format_medians([console.measure_pages(harness)])
    )


def report_ledger(harness: Harness, workload: Workload, options: argparse.Namespace) -> None:
    print("ledger at 1,000,000 orders, ms:", _format_medians([ledger.measure_ledger(harness)]))


def report_console_overhead(
    harness: Harness, workload: Workload, options: argparse.Namespace
) -> None:
    print(
        "with a console open:",
        _format_medians([console.measure_overhead(harness, workload, options.runs)]),
    )


def _format_medians(runs: list[dict[str, float]]) -> str:
    medians = {name: median(run[name] for run in runs) for name in runs[0]}
    return "; ".join(
        f"{name} {value:,.{0 if value > 100 else 2}f}" for name, value in medians.items()
    )


REPORTS = {
    "throughput": report_throughput,
    "latency": report_latency,
    "half-speed": report_half_speed,
    "variations": report_variations,
    "revision": report_revision,
    "send": report_send,
    "client": report_client,
    "backlog": report_backlog,
    "subscribe": report_subscribe,
    "policies": report_policies,
    "sweep": report_sweep,
    "dispatch-round": report_dispatch_round,
    "console": report_console,
    "console-overhead": report_console_overhead,
    "ledger": report_ledger,
    "recovery": report_recovery,
    "cleanup": report_cleanup,
    "retention": report_retention,
    "commands": report_commands,
    "failover": report_failover,
    "citus": report_citus,
    **http_reports.REPORTS,
}
SERVERLESS_REPORTS = {"engine": report_engine, "dispatch-quality": report_dispatch_quality}


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    all_names = [*SERVERLESS_REPORTS, *REPORTS]
    parser.add_argument(
        "benchmarks", nargs="*", help=f"any of {', '.join(all_names)}; default: all"
    )
    parser.add_argument(
        "--runs",
        type=int,
        help=f"default: {THROUGHPUT_RUN_COUNT} for throughput, otherwise {DEFAULT_RUN_COUNT}",
    )
    parser.add_argument(
        "--orders",
        type=int,
        help=f"default: {Workload.orders}, a million for http-reads, and "
        f"{retention.DEFAULT_ORDER_COUNT} (7 million decisions) for retention",
    )
    parser.add_argument("--open-orders", type=int, default=Workload.open_orders)
    parser.add_argument("--chart", type=Path, metavar="FILE", help="write an SVG throughput chart")
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=PEERS,
        default=list(PEERS),
        metavar="NAME",
        help=f"any of {', '.join(PEERS)}, or none; default: all",
    )
    parser.add_argument(
        "--variations",
        nargs="+",
        choices=variations.VARIATIONS,
        default=list(variations.VARIATIONS),
        metavar="NAME",
        help=f"any of {', '.join(variations.VARIATIONS)}; default: all",
    )
    parser.add_argument(
        "--retention-parts",
        nargs="+",
        choices=retention.PARTS,
        default=retention.PARTS,
        metavar="NAME",
        help=f"any of {', '.join(retention.PARTS)}; default: all",
    )
    parser.add_argument(
        "--revision",
        default=revisions.RELEASE_REVISION,
        help="the commit that `revision` compares with; default: release 0.1",
    )
    parser.add_argument(
        "--citus", metavar="URL", help="the coordinator of a Citus cluster on this machine"
    )
    parser.add_argument("--mdrp", type=Path, metavar="DIRECTORY", help="a copy of grubhub/mdrplib")
    parser.add_argument("--mdrp-days", type=int, nargs="+", default=[0], metavar="DAY")
    parser.add_argument(
        "--mdrp-python", metavar="PROGRAM", help="a Python with pandas, to run mdrplib's checker"
    )
    parser.add_argument(
        "--mdrp-output",
        type=Path,
        default=Path("build", "mdrp"),
        metavar="DIRECTORY",
        help="where to write the solutions; default: %(default)s",
    )
    http_reports.add_options(parser)
    options = parser.parse_args()
    if unknown_names := set(options.benchmarks) - set(all_names):
        parser.error(f"unknown benchmark {min(unknown_names)!r}")
    workload = Workload(orders=options.orders or Workload.orders, open_orders=options.open_orders)
    names = options.benchmarks or all_names
    if set(names) - {*http_reports.REPORTS, "retention"}:
        run_counts = sorted({_resolve_options(name, options).runs for name in names})
        run_text = " or ".join(map(str, run_counts))
        print(f"{workload.decision_count:,} decisions; medians of {run_text} runs", flush=True)
    for name in names:
        if name in SERVERLESS_REPORTS:
            SERVERLESS_REPORTS[name](workload, _resolve_options(name, options))
    if server_names := [name for name in names if name in REPORTS]:
        _run_with_servers(server_names, workload, options)


def _resolve_options(report_name: str, options: argparse.Namespace) -> argparse.Namespace:
    """Returns a copy of `options` in which `runs` defaults to the run count of `report_name`."""
    default_count = THROUGHPUT_RUN_COUNT if report_name == "throughput" else DEFAULT_RUN_COUNT
    return argparse.Namespace(**vars(options) | {"runs": options.runs or default_count})


def _run_with_servers(names: list[str], workload: Workload, options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as work_directory:
        stack = LocalStack(Path(work_directory) / "home")
        try:
            harness = Harness(stack, Path(work_directory))
            for name in names:
                REPORTS[name](harness, workload, _resolve_options(name, options))
        finally:
            stack.down()


if __name__ == "__main__":
    main()
