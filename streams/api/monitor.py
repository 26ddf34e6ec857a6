"""Collects the metrics and the health of `serve` from its workers' reports."""

import time
from collections.abc import Iterator
from functools import cache

from msgspec import Struct

from ..runtime import metrics
from ..runtime.metrics import GaugeSample, Health, Metrics

REPORT_INTERVAL_SECONDS = 0.5

type RequestLog = list[tuple[str, int, float]]
"""The endpoint name, the status and the duration in seconds of each finished request."""


class WorkerReport(Struct):
    worker_id: int
    health: Health
    requests: RequestLog
    """The requests since the worker's last report."""
    open_streams: int
    requests_in_progress: int


class ApiMonitor:
    def __init__(self, namespace: str, worker_count: int) -> None:
        self.metrics = Metrics(namespace, self._get_health, self._get_gauges)
        self._worker_count = worker_count
        self._reports: dict[int, tuple[float, WorkerReport]] = {}

    def record_report(self, report: WorkerReport) -> None:
        self._reports[report.worker_id] = time.monotonic(), report
        get_series = cache(self.metrics.get_series)
        for endpoint, status, seconds in report.requests:
            get_series("api_requests_total", endpoint, status).inc()
            get_series("api_request_seconds", endpoint).observe(seconds)

    def _get_gauges(self) -> Iterator[GaugeSample]:
        reports = [report for _, report in list(self._reports.values())]
        yield "api_open_streams", (), sum(report.open_streams for report in reports)
        yield "api_requests_in_progress", (), sum(item.requests_in_progress for item in reports)

    def _get_health(self) -> Health:
        entries = list(self._reports.values())
        if len(entries) < self._worker_count:
            return Health(metrics.STARTING)
        if (age := time.monotonic() - min(at for at, _ in entries)) > metrics.STALL_SECONDS:
            return Health(metrics.STALLED, f"a worker has not reported for {age:.0f} s")
        return max((report.health for _, report in entries), key=_get_severity)


def _get_severity(health: Health) -> tuple[bool, ...]:
    return health.state == metrics.STALLED, bool(health.cause), health.state == metrics.WORKING
