"""The long-running commands: `process`, `policies` and `console`."""

import logging
import os
import re
from threading import Event
from typing import Annotated

from typer import Option

from ... import streams
from ...schemas.errors import InputError
from ...schemas.messages.validation import MAX_PARTITIONS
from ...streams.policies.dispatch import DEFAULT_LEAD_SECONDS
from ...streams.runtime.function_loader import load_function
from ...streams.runtime.logs import FORMAT_VARIABLE
from ...streams.runtime.signals import configure_worker_process
from ...streams.settings import LEASE_SECONDS, Settings
from ..options import Tenant
lazy from ..console.server import serve_console

_LOG_FORMAT_HELP = "Default: text. [ORDERLANE_LOG_FORMAT]"
_METRICS_PORT_HELP = "Serve /metrics and /healthz."
_CHOOSE_HELP = "Dispatch with a custom courier selector."
_COST_HELP = "Dispatch at the least total cost of (order, courier)."
_LEAD_HELP = "Dispatch an order this long before its ready_at."

LogFormat = Annotated[str | None, Option(metavar="text|json", help=_LOG_FORMAT_HELP)]
MetricsPort = Annotated[int | None, Option(min=1, max=65535, metavar="N", help=_METRICS_PORT_HELP)]
MetricsHost = Annotated[str, Option(metavar="ADDRESS", help="Bind address for --metrics-port.")]
Workers = Annotated[int, Option(metavar="N", help="Number of worker processes.")]
UntilIdle = Annotated[bool, Option("--until-idle", help="Exit when lag and outbox are both zero.")]
Lease = Annotated[float, Option(metavar="S", help="Expiry time of a worker's partition leases.")]
Timers = Annotated[bool, Option("--timers", help="Send activations, deadlines and timeouts.")]
Port = Annotated[int, Option(min=0, max=65535, metavar="N", help="0 selects a free port.")]
Host = Annotated[str, Option(help="A non-loopback address requires ORDERLANE_CONSOLE_TOKEN.")]


def process(
    settings: Settings,
    workers: Workers = 1,
    partitions: Annotated[
        str | None, Option(metavar="0-3", help="Static assignment, with no rebalancing.")
    ] = None,
    until_idle: UntilIdle = False,
    lease_seconds: Lease = LEASE_SECONDS,
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = "127.0.0.1",
    log_format: LogFormat = None,
) -> None:
    """Apply decisions and publish their outcomes."""
    stop_event = configure_service_process(log_format)
    streams.process(
        workers=workers,
        partitions=None if partitions is None else _parse_partitions(partitions),
        until_idle=until_idle,
        lease_seconds=lease_seconds,
        metrics_port=metrics_port,
        metrics_host=metrics_host,
        stop=stop_event,
        settings=settings,
    )


def policies(
    settings: Settings,
    timers: Timers = False,
    dispatch: Annotated[bool, Option("--dispatch", help="Assign couriers.")] = False,
    settle: Annotated[bool, Option("--settle", help="Settle after capture.")] = False,
    choose: Annotated[str | None, Option(metavar="MODULE:FUNCTION", help=_CHOOSE_HELP)] = None,
    cost: Annotated[str | None, Option(metavar="MODULE:FUNCTION", help=_COST_HELP)] = None,
    lead_seconds: Annotated[float, Option(metavar="S", help=_LEAD_HELP)] = DEFAULT_LEAD_SECONDS,
    tenant: Tenant = None,
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = "127.0.0.1",
    log_format: LogFormat = None,
) -> None:
    """Run the enabled policies."""
    if choose and cost:
        raise InputError("--choose and --cost are mutually exclusive; pass only one")
    stop_event = configure_service_process(log_format)
    streams.Policies(
        timers=timers,
        dispatch=load_function(choose, "--choose") if choose else dispatch,
        settle=settle,
        cost=load_function(cost, "--cost") if cost else None,
        lead_seconds=lead_seconds,
        tenant=tenant,
        settings=settings,
    ).run(stop_event, metrics_port=metrics_port, metrics_host=metrics_host)


def console(
    settings: Settings, port: Port = 8642, host: Host = "127.0.0.1", log_format: LogFormat = None
) -> None:
    """Serve a read-only web console for orders and engine health."""
    stop_event = configure_service_process(log_format)
    token = os.environ.get("ORDERLANE_CONSOLE_TOKEN") or None
    with serve_console(settings, host, port, token) as url:
        print(url, flush=True)
        stop_event.wait()


def configure_service_process(log_format: str | None) -> Event:
    """Sets up logging and signals for a long-running command, and returns its stop event."""
    format_name = (log_format or os.environ.get(FORMAT_VARIABLE) or "text").lower()
    if format_name not in ("text", "json"):
        raise InputError(f"invalid log format {format_name!r}: expected text or json")
    os.environ[FORMAT_VARIABLE] = format_name  # Worker processes inherit the variable.
    return configure_worker_process(logging.INFO)


def _parse_partitions(text: str) -> set[int]:
    partition_ids: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,4})\s*(?:-\s*(\d{1,4})\s*)?", part)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < MAX_PARTITIONS:
            raise InputError(f"--partitions is {text!r}; expected ids and ranges, such as 0-3,7")
        partition_ids.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return partition_ids
