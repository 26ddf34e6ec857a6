"""The load generator for every system. Each client advances its own orders in sequence."""

import asyncio
import gc
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, closing

import uvloop

from ..workload import STEPS
from .client import RESPONSE_TIMEOUT_SECONDS, Connection, open_connection

SCRIPT_LENGTH = 1 + len(STEPS)

type Script = Sequence[bytes]
"""The encoded requests that take one order, or one batch of orders, to settlement."""


class LoadGenerator:
    """Keeps each client's position between phases. Any status but 200 raises `InvalidRun`."""

    def __init__(self, port: int, scripts: Iterator[Script], client_count: int) -> None:
        self._port, self._scripts = port, scripts
        self._encoded_scripts = deque[Script]()
        self._client_requests = [deque[bytes]() for _ in range(client_count)]
        self.started_count = 0
        """The number of scripts that a client has started."""
        self.response_count = 0
        self.first_script: Script = ()

    def encode_ahead(self, request_count: float) -> None:
        """Encodes requests before a phase. A phase that needs more encodes them as it runs."""
        while len(self._encoded_scripts) * SCRIPT_LENGTH < request_count:
            self._encoded_scripts.append(next(self._scripts))

    def send_all(self, requests: Sequence[bytes]) -> None:
        remaining_requests = iter(requests)

        async def run_client(_: int, connection: Connection) -> None:
            for request in remaining_requests:
                (await connection.send_request(request)).check_status()

        self._run_clients(run_client)

    def stagger_clients(self) -> None:
        """Spreads the clients over the steps, so that any interval has the same mix of actions."""

        async def run_client(index: int, connection: Connection) -> None:
            for _ in range(index * SCRIPT_LENGTH // len(self._client_requests)):
                await self._send_next(index, connection)

        self._run_clients(run_client)

    def finish_scripts(self) -> None:
        async def run_client(index: int, connection: Connection) -> None:
            while self._client_requests[index]:
                await self._send_next(index, connection)

        self._run_clients(run_client)

    def run_closed_loop(
        self, warm_up_seconds: float, seconds: float, on_boundary: Callable[[], None]
    ) -> None:
        """Sends at full speed, and calls `on_boundary` as the measured interval starts and ends."""
        is_running = True

        async def run_client(index: int, connection: Connection) -> None:
            while is_running:
                await self._send_next(index, connection)

        async def run_timer() -> None:
            nonlocal is_running
            for duration in warm_up_seconds, seconds:
                await asyncio.sleep(duration)
                on_boundary()
            is_running = False

        self._run_clients(run_client, run_timer, warm_up_seconds + seconds)

    def run_open_loop(self, rate: float, warm_up_seconds: float, seconds: float) -> list[float]:
        """Returns each measured request's seconds from its scheduled send time to its response."""
        schedule, latencies = asyncio.Queue[tuple[float, bool] | None](), []

        async def run_client(index: int, connection: Connection) -> None:
            while entry := await schedule.get():
                await self._send_next(index, connection)
                scheduled_time, is_measured = entry
                if is_measured:
                    latencies.append(time.perf_counter() - scheduled_time)

        async def run_timer() -> None:
            start_time = time.perf_counter()
            for index in range(round(rate * (warm_up_seconds + seconds))):
                scheduled_time = start_time + index / rate
                # uvloop rounds a delay to milliseconds, so a shorter delay would busy-wait.
                while (delay := scheduled_time - time.perf_counter()) > 0:
                    await asyncio.sleep(max(delay, 0.001))
                schedule.put_nowait((scheduled_time, index >= rate * warm_up_seconds))
            for _ in self._client_requests:
                schedule.put_nowait(None)

        self._run_clients(run_client, run_timer, warm_up_seconds + seconds)
        return latencies

    async def _send_next(self, index: int, connection: Connection) -> None:
        if not (requests := self._client_requests[index]):
            self.encode_ahead(1)
            script = self._encoded_scripts.popleft()
            self.first_script = self.first_script or script
            self.started_count += 1
            requests.extend(script)
        (await connection.send_request(requests.popleft())).check_status()
        self.response_count += 1

    def _run_clients(
        self,
        run_client: Callable[[int, Connection], Awaitable[None]],
        run_timer: Callable[[], Awaitable[None]] = lambda: asyncio.sleep(0),
        seconds: float = 0,
    ) -> None:
        async def run_phase() -> None:
            with ExitStack() as stack:
                connections = [
                    stack.enter_context(closing(await open_connection(self._port)))
                    for _ in self._client_requests
                ]
                clients = (run_client(*entry) for entry in enumerate(connections))
                async with asyncio.timeout(seconds + RESPONSE_TIMEOUT_SECONDS):
                    await asyncio.gather(run_timer(), *clients)

        gc.disable()  # A collection in the generator would count as the system's latency.
        try:
            uvloop.run(run_phase())
        finally:
            gc.enable()
