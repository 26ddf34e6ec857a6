"""Implements `process`: runs one worker in this process, or several as child processes."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from threading import Event

from ...schemas.errors import InputError, OrderlaneError
from ..kafka.cluster import Cluster
from ..kafka.registry import DECISION_SCHEMA_VERSIONS, get_schema_registry
from ..kafka.topics import check_topics
from ..projection import create_database_handle
from ..settings import LEASE_SECONDS, Settings
from .config_checks import ConfigMonitor
from .monitor import Monitor, ReportCallback
from .partition_status import read_available_partitions
from .worker import Worker
from .worker_processes import MAX_WORKERS, supervise_workers

type WorkerFactory = Callable[[ReportCallback | None], Worker]


def process(
    *,
    workers: int = 1,
    partitions: Collection[int] | None = None,
    until_idle: bool = False,
    lease_seconds: float = LEASE_SECONDS,
    metrics_port: int | None = None,
    metrics_host: str = "127.0.0.1",
    stop: Event | None = None,
    settings: Settings | None = None,
) -> None:
    """Applies decisions and publishes outcomes until `stop` is set.

    With `until_idle`, `process` also returns when no work remains. Kafka and PostgreSQL must be
    reachable at startup. During a later outage, or one of a Citus worker node, the workers retry.
    """
    settings, stop = settings or Settings(), stop or Event()
    if not 1 <= workers <= MAX_WORKERS:
        raise InputError(f"workers is {workers}, expected 1 to {MAX_WORKERS}")
    if not 1 <= lease_seconds <= 3600:
        raise InputError(f"lease_seconds is {lease_seconds}, expected 1 to 3600")
    settings = settings.resolve_addresses()
    cluster = Cluster(settings)
    _check_preconditions(cluster, partitions)
    factories: list[WorkerFactory] = [
        partial(Worker, settings, group, lease_seconds)
        for group in _split_partitions(partitions, workers)
    ]
    with ExitStack() as stack:
        config_monitor = ConfigMonitor(cluster)
        stack.enter_context(config_monitor.run_in_background())
        on_report = None
        if metrics_port is not None:
            monitor = Monitor(settings, len(factories), config_monitor.read_gauges)
            stack.enter_context(monitor.serve_metrics(metrics_host, metrics_port))
            on_report = monitor.record_report
        if len(factories) == 1:
            factories[0](on_report).run(stop, until_idle)
        else:
            functions = [partial(_run_worker, factory, until_idle) for factory in factories]
            supervise_workers(functions, stop, on_report, until_done=until_idle)


def _check_preconditions(cluster: Cluster, partitions: Collection[int] | None) -> None:
    settings = cluster.settings
    if registry := get_schema_registry(settings):
        for version in DECISION_SCHEMA_VERSIONS:
            registry.fetch_header(settings.decisions_topic, version)
    with create_database_handle(settings) as database:
        stored_partitions, _, node_errors = read_available_partitions(database)
    check_topics(cluster)
    decisions, outcomes = cluster.get_topics()
    if not (decisions and outcomes):
        topic = cluster.topic_names[bool(decisions)]
        hint = "Check the addresses. If the topic was permanently deleted, run `orderlane adopt`"
        raise OrderlaneError(f"Kafka has no topic {topic}, but the database refers to it. {hint}")
    if partitions is None:
        return
    max_id = max(len(stored_partitions) + len(node_errors), decisions.partitions) - 1
    if not partitions or not all(0 <= partition_id <= max_id for partition_id in partitions):
        raise InputError(f"partitions is {sorted(partitions)}, expected ids from 0 to {max_id}")


def _split_partitions(partitions: Collection[int] | None, workers: int) -> list[list[int] | None]:
    """Returns each worker's pinned partitions, or None if the consumer group assigns them."""
    if partitions is None:
        return [None] * workers
    partition_ids = sorted(set(partitions))
    return [partition_ids[index::workers] for index in range(min(workers, len(partition_ids)))]


def _run_worker(
    factory: WorkerFactory, until_idle: bool, stop: Event, on_report: ReportCallback | None
) -> None:
    factory(on_report).run(stop, until_idle)
