"""Implements `serve`: runs one API worker in this process, or several as child processes."""

import asyncio
import os
import resource
import socket
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import ExitStack, suppress
from functools import partial
from threading import Event, Lock

import uvicorn
import uvloop

from ...schemas.errors import InputError, OrderlaneError
from ..processor.worker_processes import MAX_WORKERS, supervise_workers
from ..runtime.addresses import create_listener, format_url
from ..runtime.threads import start_thread
from ..settings import DEFAULT_API_PORT, Settings
from . import limits
from .app import create_app
from .backend import Backend
from .monitor import REPORT_INTERVAL_SECONDS, ApiMonitor, WorkerReport
from .protocol import BoundedHttpProtocol
from .tokens import TokenSettings, TokenVerifier

_DRAIN_SECONDS = 2
"""At shutdown, the time after which a request that waits for a server gets 503."""
_SHUTDOWN_SECONDS = _DRAIN_SECONDS + 1
_STOP_POLL_SECONDS = 0.05


def serve(
    *,
    host: str = "127.0.0.1",
    port: int = DEFAULT_API_PORT,
    workers: int = 1,
    secret: str | None = None,
    jwks: str | None = None,
    issuer: str | None = None,
    metrics_port: int | None = None,
    metrics_host: str = "127.0.0.1",
    on_ready: Callable[[str], object] | None = None,
    stop: Event | None = None,
    settings: Settings | None = None,
) -> None:
    """Serves the HTTP API until `stop` is set. Port 0 selects a free port.

    `secret`, `jwks` and `issuer` default to their `ORDERLANE_API_*` variables. `on_ready` receives
    the URL once every worker accepts requests. Kafka and PostgreSQL must be reachable at startup.
    """
    settings, stop = settings or Settings(), stop or Event()
    if not 1 <= workers <= MAX_WORKERS:
        raise InputError(f"workers is {workers}, expected 1 to {MAX_WORKERS}")
    token_settings = TokenSettings.load(secret, jwks, issuer)
    TokenVerifier(token_settings, settings.namespace)  # Fail before any server is contacted.
    settings = settings.resolve_addresses()
    _raise_file_limit()
    monitor, started_ids = ApiMonitor(settings.namespace, workers), set[int]()
    report_lock = Lock()  # Each worker's reports arrive on a separate thread.
    with ExitStack() as stack:
        listener = stack.enter_context(create_listener(host, port))
        if metrics_port is not None:
            stack.enter_context(monitor.metrics.serve_http(metrics_host, metrics_port))

        def record_report(report: WorkerReport) -> None:
            if metrics_port is not None:
                monitor.record_report(report)
            with report_lock:
                if report.worker_id not in started_ids:
                    started_ids.add(report.worker_id)
                    if on_ready and len(started_ids) == workers:
                        on_ready(format_url(host, listener))

        run_worker = partial(_run_worker, settings, token_settings, listener.fileno())
        if workers == 1:
            run_worker(stop, record_report)
        else:
            functions = [run_worker] * workers
            supervise_workers(functions, stop, record_report, descriptors=[listener.fileno()])


def _run_worker(
    settings: Settings,
    token_settings: TokenSettings,
    listener_descriptor: int,
    stop: Event,
    on_report: Callable[[WorkerReport], None] | None,
) -> None:
    backend = Backend(settings, token_settings)
    # The access log is off, because a URL can contain a token.
    config = uvicorn.Config(
        create_app(backend),
        http=BoundedHttpProtocol,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=limits.KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    with socket.socket(fileno=os.dup(listener_descriptor)) as listener:
        server = uvicorn.Server(config)
        main = _serve_until_stopped(server, listener, backend, stop, on_report)
        # On the main thread, uvloop and uvicorn would replace the process's signal handling.
        serving = start_thread("orderlane-api", lambda: uvloop.run(main))
        try:
            serving.result()
        finally:
            server.should_exit = True
            wait([serving])


async def _serve_until_stopped(
    server: uvicorn.Server,
    listener: socket.socket,
    backend: Backend,
    stop: Event,
    on_report: Callable[[WorkerReport], None] | None,
) -> None:
    loop, report_at = asyncio.get_running_loop(), 0.0
    with backend.run_threads():
        serving = asyncio.create_task(server.serve([listener]))
        while not (stop.is_set() or server.should_exit or serving.done() or backend.has_crashed):
            if on_report and server.started and loop.time() > report_at:
                report_at = loop.time() + REPORT_INTERVAL_SECONDS
                on_report(_take_report(backend))
            await asyncio.sleep(_STOP_POLL_SECONDS)
        server.should_exit = True
        abort_at = loop.time() + _DRAIN_SECONDS
        while not serving.done():  # Repeat, because a request can arrive during shutdown.
            backend.finish_requests()
            if loop.time() > abort_at:
                backend.abort_requests()
            await asyncio.wait([serving], timeout=_STOP_POLL_SECONDS)
        serving.result()
        if backend.has_crashed:
            raise OrderlaneError("a thread of the API crashed; see the log")


def _take_report(backend: Backend) -> WorkerReport:
    requests, backend.request_log = backend.request_log, []
    gauges = backend.quotas.streams.in_use, backend.quotas.requests.in_use
    return WorkerReport(os.getpid(), backend.get_health(), requests, *gauges)


def _raise_file_limit() -> None:
    """The usual soft limit of 1,024 descriptors is below `MAX_CONNECTIONS`."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    required_limit = 2 * limits.MAX_CONNECTIONS
    if 0 <= soft_limit < required_limit:
        new_limit = required_limit if hard_limit < 0 else min(hard_limit, required_limit)
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))
