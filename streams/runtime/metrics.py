"""Defines the metrics that the docs list, and serves /metrics and /healthz."""

import json
import logging
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from threading import Thread
from typing import Any, NamedTuple
from wsgiref.simple_server import WSGIRequestHandler, make_server

from prometheus_client import CollectorRegistry, Counter, Histogram, make_wsgi_app
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.exposition import ThreadingWSGIServer
from prometheus_client.registry import Collector

from ...schemas.errors import OrderlaneError

BUSY_SECONDS = 2
"""The time for which a subscriber or policy runner reports `working` after its last activity."""
STALL_SECONDS = 15
"""The stall threshold, which exceeds the duration of a failover and of any single batch."""

STARTING, IDLE, WORKING, STALLED = "starting", "idle", "working", "stalled"
DEGRADED = "degraded"


class Health(NamedTuple):
    state: str
    cause: str | None = None


METRICS: dict[str, tuple[tuple[str, ...], str]] = {
    "stalled": ((), "1 while /healthz reports a stall."),
    "outcomes_total": (("status", "reason", "duplicate"), "Outcomes that this process committed."),
    "batch_records": ((), "Records in each batch."),
    "batch_seconds": ((), "Time to load, decide and commit each batch."),
    "retries_total": ((), "Failures after which a worker reloaded its state."),
    "partitions": ((), "Partitions of the namespace, regardless of owner."),
    "lag_records": (("partition",), "Offsets that can be read and are not yet applied."),
    "lag_seconds": (("partition",), "Age of the oldest record that is not yet applied."),
    "held_back_records": (("partition",), "Offsets behind a producer's open transaction."),
    "held_back_seconds": (("partition",), "Age of the oldest open transaction's first record."),
    "timer_overdue_seconds": (("partition",), "Time since the oldest unfired timer became due."),
    "overdue_orders": (("partition",), "Orders that have exceeded their state's overdue_seconds."),
    "outbox_outcomes": (("partition",), "Outcomes that are committed and not yet acknowledged."),
    "pending_operations": (("partition", "status"), "Operations that wait or are parked."),
    "dead_letters": (("partition",), "Dead letters that are not dismissed."),
    "halted": (("partition",), "1 if the partition is halted."),
    "topic_misconfigured": (("topic", "setting"), "1 for each topic setting that `init` rejects."),
    "durability_warning": (("resource", "setting"), "1 for each durability warning."),
    "policy_decisions_total": (("policy", "action"), "Decisions that a policy sent."),
    "policy_round_seconds": (("policy",), "Time for each round of a policy."),
    "policy_lag_seconds": (("policy", "partition"), "Age of the data that a policy last read."),
    "api_requests_total": (("endpoint", "status"), "API requests, by HTTP status."),
    "api_request_seconds": (("endpoint",), "Time until each API response starts."),
    "api_requests_in_progress": ((), "API requests in progress, without event streams."),
    "api_open_streams": ((), "Open event streams."),
    "sink_events_total": (("sink", "result"), "Events that were delivered or set aside."),
    "sink_failures_total": (("sink", "reason"), "Delivery attempts that failed."),
    "sink_failing_seconds": (("sink",), "Time for which the oldest failing event has failed."),
    "sink_lag_records": (("sink", "partition"), "Outcomes that a sink has not yet handled."),
    "sink_lag_seconds": (("sink", "partition"), "Age of a sink's oldest unhandled outcome."),
    "subscriber_calls_total": (("group", "result"), "Handler calls that returned or raised."),
    "subscriber_blocked_seconds": (
        ("group", "partition"),
        "Time since the first attempt at the current outcome.",
    ),
}
_SECONDS_BUCKETS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5)
_RECORDS_BUCKETS = (1, 3, 10, 30, 100, 300, 1000, 3000, 10_000, 40_000)

type GaugeSample = tuple[str, tuple[object, ...], float]
"""The elements are the gauge name, the label values and the gauge value."""
type GaugeReader = Callable[[], Iterable[GaugeSample]]


class Metrics(Collector):
    """Collects the metrics. Gauges are read on each scrape, so no stale series is exported."""

    def __init__(
        self, namespace: str, get_health: Callable[[], Health], read_gauges: GaugeReader
    ) -> None:
        self._namespace, self._get_health, self._read_gauges = namespace, get_health, read_gauges
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._metrics: dict[str, Any] = {}

    def get_series(self, name: str, *labels: object) -> Any:
        """Returns a counter or histogram series, which is created at zero on first use."""
        if name not in self._metrics:
            label_names, description = METRICS[name]
            arguments = f"orderlane_{name}", description, ("ns", *label_names)
            if name.endswith("_total"):
                self._metrics[name] = Counter(*arguments, registry=None)
            else:
                buckets = _SECONDS_BUCKETS if name.endswith("seconds") else _RECORDS_BUCKETS
                self._metrics[name] = Histogram(*arguments, registry=None, buckets=buckets)
        return self._metrics[name].labels(self._namespace, *labels)

    def collect(self) -> Iterable[Metric]:
        families: dict[str, GaugeMetricFamily] = {}
        is_stalled = self._get_health().state == STALLED
        for name, labels, value in [("stalled", (), is_stalled), *self._read_gauges()]:
            label_names, description = METRICS[name]
            gauge = GaugeMetricFamily(f"orderlane_{name}", description, labels=("ns", *label_names))
            families.setdefault(name, gauge).add_metric([self._namespace, *map(str, labels)], value)
        yield from families.values()
        for metric in list(self._metrics.values()):
            for family in metric.collect():
                # Drop the unused `_created` timestamp that prometheus_client adds to each series.
                family.samples = [
                    sample for sample in family.samples if not sample.name.endswith("_created")
                ]
                yield family

    @contextmanager
    def serve_http(self, host: str, port: int) -> Iterator[None]:
        class Server(ThreadingWSGIServer):
            address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

            def handle_error(self, *_: Any) -> None:
                """Logs at DEBUG. The base class prints a traceback for each client disconnect."""
                logging.getLogger("orderlane").debug("a metrics request failed", exc_info=True)

        try:
            server = make_server(host, port, self._handle_request, Server, _SilentRequestHandler)
        except (OSError, OverflowError) as error:
            raise OrderlaneError(
                f"cannot serve metrics on {host}:{port}: {getattr(error, 'strerror', error)}; "
                "set a different --metrics-port or --metrics-host"
            ) from None
        Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
            server.server_close()

    def _handle_request(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        if environ["PATH_INFO"] == "/metrics":
            body: Iterable[bytes] = make_wsgi_app(self._registry)(environ, start_response)
            return body
        if environ["PATH_INFO"] != "/healthz":
            start_response("404 Not Found", [("Content-Type", "text/plain")])
            return [b"Not found. The endpoints are /metrics and /healthz.\n"]
        health = self._get_health()
        status = "503 Service Unavailable" if health.state == STALLED else "200 OK"
        start_response(status, [("Content-Type", "application/json")])
        return [json.dumps(health._asdict()).encode() + b"\n"]


class _SilentRequestHandler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, *_: Any, **__: Any) -> None:
        """Disables the access log."""
