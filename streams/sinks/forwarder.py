"""Implements `forward`, which runs each sink on its own thread and in its own subscriber group."""

import logging
from collections.abc import Callable, Collection
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from threading import Event

from ...schemas.errors import InputError, OrderlaneError, UnavailableError
from ...schemas.lifecycle.catalog import get_cached_catalog
from ...schemas.outcome import APPLIED
from ..consumer.start_offsets import Start
from ..consumer.subscription import run_subscription
from ..kafka.cluster import Cluster
from ..kafka.configuration import read_producer_configuration
from ..kafka.topics import require_topics
from ..runtime.threads import start_thread
from ..settings import Settings
from .config import SinkConfig, WebhookConfig, read_sinks
from .failed_event_store import FailedEventStore
from .monitor import ForwardMonitor, SinkMonitor
from .topic_sink import TopicSink
from .webhook_client import read_secrets
from .webhook_sink import WebhookSink

type Sink = WebhookSink | TopicSink

_POLL_SECONDS = 0.05
_RESTART_SECONDS = 1

log = logging.getLogger("orderlane")


def forward(
    file: str | Path,
    *,
    sinks: Collection[str] | None = None,
    metrics_port: int | None = None,
    metrics_host: str = "127.0.0.1",
    on_ready: Callable[[], object] | None = None,
    stop: Event | None = None,
    settings: Settings | None = None,
) -> None:
    """Delivers applied outcomes to the sinks of the TOML `file`, or only `sinks`, until `stop`.

    Each sink gets its events in partition order and at least once. `on_ready` is called when every
    running sink has a stored position. Kafka must be reachable at startup; later outages are
    retried. If a sink cannot start or continue, the others keep running, and its error is raised
    when they end.
    """
    configs = check_sinks(file, sinks)
    settings, stop = settings or Settings(), stop or Event()
    cluster = Cluster(settings)
    require_topics(cluster)
    _warn_of_unknown_names(cluster, configs)
    monitor = ForwardMonitor(settings.namespace, list(configs))
    # The threads have their own event, so that an exception here does not set the caller's.
    thread_stop = Event()
    runs: dict[str, Future[None]] = {}
    with ExitStack() as stack:
        stack.callback(lambda: wait(runs.values()))
        stack.callback(thread_stop.set)
        if metrics_port is not None:
            stack.enter_context(monitor.metrics.serve_http(metrics_host, metrics_port))
            start_thread("orderlane-sink-lag", partial(monitor.sample_lag, cluster, thread_stop))
        sinks_by_name = {
            name: _create_sink(config, monitor.sinks[name], thread_stop, settings)
            for name, config in configs.items()
        }
        for name, sink in sinks_by_name.items():
            run = partial(_run_sink, sink, configs[name].start, thread_stop, settings)
            runs[name] = start_thread(f"orderlane-sink-{name}", run)
        is_ready = False
        while not (all(run.done() for run in runs.values()) or stop.wait(_POLL_SECONDS)):
            if not is_ready and (names := _get_ready_names(monitor)):
                is_ready = True
                log.info("forwarding to %d sinks: %s", len(names), ", ".join(names))
                if on_ready:
                    on_ready()
    for finished_run in runs.values():
        finished_run.result()


def check_sinks(file: str | Path, names: Collection[str] | None) -> dict[str, SinkConfig]:
    """Returns the sinks after validating the file and the secrets, with no network request."""
    if not (configs := read_sinks(file, names)):
        raise InputError("sinks is empty; name at least one sink, or pass None for all sinks")
    for name, config in configs.items():
        if isinstance(config, WebhookConfig):
            read_secrets(name, config.secret_env)
    return configs


def _get_ready_names(monitor: ForwardMonitor) -> list[str]:
    """Returns the names of the running sinks, or an empty list while any sink is starting."""
    sinks = [sink for sink in monitor.sinks.values() if sink.stop_cause is None]
    is_ready = all(sink.subscriber.has_started for sink in sinks)
    return [sink.name for sink in sinks] if is_ready else []


def _warn_of_unknown_names(cluster: Cluster, configs: dict[str, SinkConfig]) -> None:
    """Logs each filter that can match nothing. It is no error: a lifecycle can be added later."""
    if not any(config.action or config.state for config in configs.values()):
        return
    catalog = get_cached_catalog(read_producer_configuration(cluster).lifecycles)
    states = {state for lifecycle in catalog.versions for state in lifecycle.states}
    known_names = {"action": set(catalog.action_schemas_by_name), "state": states}
    for sink, config in configs.items():
        for key, names in known_names.items():
            for name in sorted(set(getattr(config, key) or ()) - names):
                log.warning("sink %s: no installed lifecycle has the %s %s", sink, key, name)


def _create_sink(config: SinkConfig, monitor: SinkMonitor, stop: Event, settings: Settings) -> Sink:
    if isinstance(config, WebhookConfig):
        return WebhookSink(config, FailedEventStore(settings), monitor, stop)
    return TopicSink(config, Cluster(settings), monitor, stop)


def _run_sink(sink: Sink, start: Start, stop: Event, settings: Settings) -> None:
    with closing(sink):
        try:
            # This is not retried, because a missing ACL also raises `UnavailableError`.
            sink.prepare_topic()
            _subscribe_until_stopped(sink, start, stop, settings)
        except Exception as error:
            sink.monitor.stop_cause = str(error) or type(error).__name__
            is_unexpected = not isinstance(error, OrderlaneError)
            log.error("sink %s stopped: %s", sink.monitor.name, error, exc_info=is_unexpected)
            raise


def _subscribe_until_stopped(sink: Sink, start: Start, stop: Event, settings: Settings) -> None:
    monitor = sink.monitor
    while not stop.is_set():
        try:
            run_subscription(
                monitor.group,
                sink.handle_batch,
                start,
                (APPLIED,),
                stop=stop,
                settings=settings,
                monitor=monitor.subscriber,
                is_buffered=sink.is_buffered,
            )
        except UnavailableError as error:
            monitor.subscriber.error = str(error)
            log.warning("sink %s cannot start: %s; retrying", monitor.name, error)
            stop.wait(_RESTART_SECONDS)
