"""The `demo` command: local stack, simulation, processor crash and verification."""

import math
import os
import signal
import sys
import time
from contextlib import ExitStack, suppress
from subprocess import Popen
from typing import Annotated

import typer
from typer import Option

from ... import streams
from ...streams.settings import Settings
from ..options import Home
from ..render import format_count, print_table
from .audit import print_verification
from .queries import print_order_details
from .simulator import print_simulation, show_live_progress
lazy from ...compose.stack import LocalStack
lazy from ...compose.threads import run_jobs_concurrently
lazy from ...streams.simulator.simulation import Simulation
lazy from ..console.server import serve_console

Console = Annotated[bool, Option("--console", help="Also serve the console under simulated load.")]

_LIFECYCLE = "delivery"
_ORDERS_PER_SECOND, _DURATION_SECONDS = 300, 10
_POLICIES_COMMAND = "policies", "--timers", "--dispatch", "--settle"
_PROCESS_COMMAND = "process", "--partitions", "0-3", "--lease-seconds", "2"


def demo(home: Home = None, console: Console = False) -> None:
    """Simulate 3,000 deliveries and a processor crash on the local stack, then verify."""
    stack = LocalStack(home)
    stopped_servers = [server for server in (stack.kafka, stack.postgres) if server.pid is None]
    _print_heading("Starting Kafka and PostgreSQL")
    try:
        addresses = stack.up()
        namespace = f"demo_{time.strftime('%Y%m%d_%H%M%S')}"
        settings = _create_local_settings(addresses.kafka, addresses.database, namespace)
        streams.init(4, lifecycle=_LIFECYCLE, settings=settings)
        simulation = _simulate_with_crash(settings)
        has_passed = _report_and_verify(settings, simulation)
        if console:
            _serve_console(settings)
    finally:
        run_jobs_concurrently(*(server.stop for server in stopped_servers))
    start_command = "orderlane up; " if stopped_servers else ""
    show_command = f"orderlane show {simulation.example_order} --namespace {namespace}"
    print(f"\nTo inspect an order: {start_command}{show_command}")
    if not has_passed:
        raise typer.Exit(1)


def _create_local_settings(kafka: str, database: str, namespace: str) -> Settings:
    # Unset the variables of any other deployment, which child processes would inherit.
    for name in "KAFKA_CONFIG", "SCHEMA_REGISTRY", "OUTBOX", "REPLICAS":
        os.environ.pop(f"ORDERLANE_{name}", None)
    return Settings(kafka=kafka, database=database, namespace=namespace)


def _simulate_with_crash(settings: Settings) -> Simulation:
    _print_heading(f"Submitting orders for {_DURATION_SECONDS} s, with policies and a crash")
    order_count = _ORDERS_PER_SECOND * _DURATION_SECONDS
    with ExitStack() as children, show_live_progress(order_count) as show_progress:
        _start_child(children, settings, *_POLICIES_COMMAND)
        processor = _start_child(children, settings, *_PROCESS_COMMAND)

        def handle_progress(simulation: Simulation) -> None:
            show_progress(simulation)
            if processor.returncode is None and simulation.seconds > _DURATION_SECONDS / 2:
                processor.kill()
                processor.wait()
                _start_child(children, settings, *_PROCESS_COMMAND)
                print(f"SIGKILL, with {simulation.open:,} orders open. Started a new processor")

        result = streams.simulate(
            rate=_ORDERS_PER_SECOND,
            duration=_DURATION_SECONDS,
            lifecycle=_LIFECYCLE,
            policies=True,
            progress=handle_progress,
            settings=settings,
        )
        deadline = time.monotonic() + 30
        while time.monotonic() < deadline and any(
            partition.lag or partition.outbox for partition in streams.status(settings=settings)
        ):
            time.sleep(0.1)
    print_simulation(result)
    return result


def _serve_console(settings: Settings) -> None:
    with ExitStack() as children, suppress(KeyboardInterrupt):
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        for command in _POLICIES_COMMAND, _PROCESS_COMMAND:
            _start_child(children, settings, *command)
        url = children.enter_context(serve_console(settings, "127.0.0.1", 0, None))
        _print_heading(f"The console is at {url} (Ctrl-C stops it and the simulation)")
        rate = _ORDERS_PER_SECOND / 10
        streams.simulate(
            rate=rate, duration=math.inf, lifecycle=_LIFECYCLE, policies=True, settings=settings
        )


def _start_child(children: ExitStack, settings: Settings, *arguments: str) -> Popen[bytes]:
    variables = {
        "ORDERLANE_KAFKA": settings.get_bootstrap_servers(),
        "ORDERLANE_DATABASE": settings.get_database_url(),
        "ORDERLANE_NAMESPACE": settings.namespace,
    }
    command = [sys.executable, "-P", "-m", "orderlane.cli", *arguments]
    child = children.enter_context(Popen(command, env=os.environ | variables))
    children.callback(child.terminate)
    return child


def _report_and_verify(settings: Settings, simulation: Simulation) -> bool:
    _print_heading("One order, whose courier accepted while the food cooked")
    print_order_details(streams.show(simulation.example_order, settings=settings))
    _print_heading("Balances, in cents")
    print_table(streams.balances(settings=settings), "account currency amount")
    _print_heading("Verifying")
    replay_result = streams.replay(settings=settings)
    status = "passed" if replay_result.passed else "failed"
    print(f"replay {status}: {format_count(replay_result.records, 'record')}")
    verification = streams.verify(ready=True, settings=settings)
    print_verification(verification, ready=True)
    return replay_result.passed and verification.passed


def _print_heading(title: str) -> None:
    print(f"\n== {title}", flush=True)
