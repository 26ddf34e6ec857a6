"""Measures the server's memory with many open event streams, and checks each stream's events."""

import asyncio
import itertools
import json
import resource
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace

import psutil
import uvloop

from .client import (
    RESPONSE_TIMEOUT_SECONDS,
    Connection,
    InvalidRun,
    encode_request,
    fetch_response,
    open_connection,
)
from .decisions import WORKLOAD, split_workload
from .generator import SCRIPT_LENGTH
from .system import HttpSystem

_BATCH_SIZE = 1000
_MEGABYTE = 1e6


def measure_event_streams(system: HttpSystem, stream_count: int) -> dict[str, float]:
    """Opens one stream for each of `stream_count` orders, and takes the orders to settlement."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, stream_count + 256), hard_limit))
    return uvloop.run(_run_streams(system, stream_count))


async def _run_streams(system: HttpSystem, stream_count: int) -> dict[str, float]:
    workload = replace(WORKLOAD, orders=stream_count)
    capacities, order_iterator = split_workload(workload)
    orders, server = list(order_iterator), psutil.Process(system.process_ids["serve"])

    def get_rss_megabytes() -> float:
        members = server, *server.children(recursive=True)
        return sum(member.memory_info().rss for member in members) / _MEGABYTE

    idle_rss, connections = get_rss_megabytes(), []
    with ExitStack() as stack:
        for submission, *_ in orders:
            connections.append(stack.enter_context(closing(await open_connection(system.port))))
            path = f"/v1/events?lane={submission['lane']}&order_id={submission['order_id']}"
            connections[-1].send_request(encode_request(path, system.headers))
        await _wait_until(lambda: all(connection.chunks for connection in connections))
        peak_rss = open_rss = get_rss_megabytes()
        for step in capacities, *zip(*orders, strict=True):
            for batch in itertools.batched(step, _BATCH_SIZE, strict=False):
                (await fetch_response(system.port, system.encode_batch(batch))).check_status()
                peak_rss = max(peak_rss, get_rss_megabytes())
        await _wait_until(
            lambda: all(len(_parse_operation_ids(item)) >= SCRIPT_LENGTH for item in connections)
        )
        for connection, order in zip(connections, orders, strict=True):
            expected_ids = [decision["operation_id"] for decision in order]
            if (actual_ids := _parse_operation_ids(connection)) != expected_ids:
                raise InvalidRun(f"a stream received {actual_ids}, expected {expected_ids}")
        peak_rss = max(peak_rss, get_rss_megabytes())
    system.check_result(workload)
    return {"no streams": idle_rss, "streams open": open_rss, "peak with events": peak_rss}


def _parse_operation_ids(connection: Connection) -> list[str]:
    complete_lines = b"".join(connection.chunks).split(b"\n")[:-1]
    return [
        json.loads(line.removeprefix(b"data:"))["operation_id"]
        for line in complete_lines
        if line.startswith(b"data:")
    ]


async def _wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + RESPONSE_TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise InvalidRun(f"a stream's data did not arrive within {RESPONSE_TIMEOUT_SECONDS} s")
        await asyncio.sleep(0.1)
