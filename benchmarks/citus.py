"""Compares the CPU time of each Citus node with plain PostgreSQL's, on the standard workload."""

import time
from collections.abc import Iterator
from dataclasses import replace
from statistics import median

import psutil
import psycopg

from orderlane.streams.kafka.cluster import Cluster

from .harness import ORDERLANE, Harness, Records, add_stall_timeout, encode_workload
from .throughput import check_result, get_cpu_seconds
from .workload import Workload

PARTITION_COUNT = 4
WORKER_COUNT = 2

_COORDINATOR = "coordinator"
_WORKER_NODES = """
    SELECT nodename, nodeport FROM pg_dist_node
    WHERE isactive AND noderole = 'primary' AND groupid <> 0 ORDER BY nodeid
"""


def generate_report(
    harness: Harness, workload: Workload, url: str, run_count: int
) -> Iterator[str]:
    """Alternates runs on the local server and on the coordinator at `url`, and yields the lines."""
    workload = replace(workload, partitions=PARTITION_COUNT)
    citus_harness = Harness(harness.stack, harness.work_directory, database=url)
    node_urls = _read_node_urls(citus_harness)
    records = encode_workload(workload)
    plain_runs, citus_runs = [], []
    for _ in range(run_count):
        plain_urls = {"plain": harness.addresses.database}
        plain_runs.append(_measure_cpu(harness, plain_urls, workload, records)["plain"])
        citus_runs.append(_measure_cpu(citus_harness, node_urls, workload, records))
    totals = [sum(run.values()) for run in citus_runs]
    yield f"CPU µs per decision, with {PARTITION_COUNT} partitions and {WORKER_COUNT} workers:"
    yield _format_samples("plain PostgreSQL", plain_runs, ".1f")
    for name in node_urls:
        yield _format_samples(name, [run[name] for run in citus_runs], ".1f")
    yield _format_samples("Citus total", totals, ".1f")
    shares = [run[_COORDINATOR] / total for run, total in zip(citus_runs, totals, strict=True)]
    yield _format_samples("coordinator's share", shares, ".1%")
    ratios = [total / plain for total, plain in zip(totals, plain_runs, strict=True)]
    yield _format_samples("ratio to plain PostgreSQL", ratios, ".2f")


def _read_node_urls(harness: Harness) -> dict[str, str]:
    url = harness.addresses.database
    try:
        nodes = harness.connection.execute(_WORKER_NODES).fetchall()
    except psycopg.errors.UndefinedTable:
        nodes = []
    if not nodes:
        raise SystemExit("--citus must be the URL of a Citus coordinator that has worker nodes")
    return {_COORDINATOR: url} | {
        f"node {host}:{port}": psycopg.conninfo.make_conninfo(url, host=host, port=port)
        for host, port in nodes
    }


def _measure_cpu(
    harness: Harness, server_urls: dict[str, str], workload: Workload, records: Records
) -> dict[str, float]:
    """Returns each server's CPU µs per decision, from the launch to the last outcome."""
    with harness.create_namespace(records, PARTITION_COUNT) as settings:
        servers = {name: _prepare_server(name, url) for name, url in server_urls.items()}
        cluster, partition_ids = Cluster(settings), range(PARTITION_COUNT)
        # Progress is read from Kafka, because a query would add to the measured CPU time.
        count_published = add_stall_timeout(
            ORDERLANE,
            lambda: sum(cluster.get_end_offsets(settings.outcomes_topic, partition_ids).values()),
        )
        initial_seconds = {name: get_cpu_seconds(server) for name, server in servers.items()}
        with harness.run_system(ORDERLANE, settings, WORKER_COUNT) as system:
            while count_published() < workload.decision_count + system.configuration_count:
                system.process.poll()
                harness.check_exit_status(system.process, "process")
                time.sleep(0.1)
            cpu_micros = {
                name: (get_cpu_seconds(server) - initial_seconds[name])
                * 1e6
                / workload.decision_count
                for name, server in servers.items()
            }
        check_result(harness, settings, workload)
    return cpu_micros


def _prepare_server(name: str, url: str) -> psutil.Process:
    """Runs a checkpoint on the server at `url`, and returns its postmaster."""
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute("CHECKPOINT")
        pid = connection.info.backend_pid
        if not psutil.pid_exists(pid) or not psutil.Process(pid).name().startswith("postgres"):
            raise SystemExit(f"{name} is not a local process: no PostgreSQL backend has pid {pid}")
        return psutil.Process(psutil.Process(pid).ppid())


def _format_samples(name: str, samples: list[float], number_format: str) -> str:
    values = ", ".join(format(sample, number_format) for sample in samples)
    return f"{name}: {median(samples):{number_format}} ({values})"
