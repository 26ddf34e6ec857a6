"""Runs `orderlane serve`, alone or with `orderlane process`."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from functools import partial

from orderlane import streams
from orderlane.streams import Settings

from ..harness import ORDERLANE, Harness
from ..throughput import check_result
from .client import encode_request
from .system import HttpSystem, find_free_ports, stop_on_exit, wait_until_ready


@contextmanager
def run_api(harness: Harness, settings: Settings, workers: int) -> Iterator[HttpSystem]:
    [port], secret = find_free_ports(1), secrets.token_hex(32)
    token = streams.token(
        tenant="default",
        role="service",
        expires=timedelta(days=1),
        secret=secret,
        settings=settings,
    )
    arguments = "serve", "--port", str(port), "--workers", str(workers)
    command = harness.start_command(settings, *arguments, ORDERLANE_API_SECRET=secret)
    with stop_on_exit(command):
        wait_until_ready(command, harness.log_path, port, encode_request("/healthz", {}))
        yield HttpSystem(
            port,
            {"serve": command.pid},
            partial(check_result, harness, settings),
            headers={"Authorization": f"Bearer {token}"},
        )


@contextmanager
def run_orderlane(harness: Harness, api_workers: int, process_workers: int) -> Iterator[HttpSystem]:
    with (
        harness.create_namespace() as settings,
        harness.run_system(ORDERLANE, settings, process_workers) as processor,
        run_api(harness, settings, api_workers) as api,
    ):
        process_ids = {
            **api.process_ids,
            "process": processor.process.pid,
            "PostgreSQL": harness.stack.postgres.pid,
            "Kafka": harness.stack.kafka.pid,
        }
        yield replace(api, process_ids=process_ids)
