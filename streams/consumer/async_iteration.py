"""Adapts `subscribe` and `tail` to `async for`.

The Kafka reader runs on a thread, and passes the event loop an iterator for each batch of outcomes.
The thread blocks until the loop acknowledges the batch, so the two never iterate concurrently.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Collection, Iterator
from contextlib import closing, suppress
from threading import Event, Semaphore, current_thread
from typing import override

from ...schemas.outcome import APPLIED, STATUSES, Outcome, Status
from ..runtime.threads import start_thread
from ..settings import Settings
from .start_offsets import Start
from .subscription import BatchHandler, run_subscription
from .tail import tail_batches

STOP_TIMEOUT_SECONDS = 7
"""The maximum wait for the reader to close. After this timeout, it closes in the background."""
_TIME_SLICE_SECONDS = 0.002
"""The interval at which other tasks get to run, if the loop body never awaits."""
_LOOP_CHECK_SECONDS = 0.2


def subscribe_async(
    group: str,
    *,
    start: Start | None = None,
    statuses: Collection[Status] = (APPLIED,),
    metrics_port: int | None = None,
    metrics_host: str = "127.0.0.1",
    stop: asyncio.Event | Event | None = None,
    settings: Settings | None = None,
) -> AsyncGenerator[Outcome]:
    """Yields the outcomes that `subscribe` would pass to a handler, until `stop` is set.

    An outcome is acknowledged when the next one is requested. After `break`, an exception or a
    cancellation in the loop body, the group therefore receives the current outcome again.
    """

    def read_batches(handle_batch: BatchHandler, reader_stop: Event) -> None:
        run_subscription(
            group, handle_batch, start, statuses, metrics_port, metrics_host, reader_stop, settings
        )

    return _iterate_outcomes(read_batches, stop)


def tail_async(
    *,
    tenant: str | None = None,
    lane: str | None = None,
    order_id: str | None = None,
    statuses: Collection[Status] = STATUSES,
    start: Start = "latest",
    follow: bool = True,
    stop: asyncio.Event | Event | None = None,
    settings: Settings | None = None,
) -> AsyncGenerator[Outcome]:
    """Yields the outcomes of `tail`. The offsets are resolved when the iteration starts."""

    def read_batches(handle_batch: BatchHandler, reader_stop: Event) -> None:
        with closing(
            tail_batches(tenant, lane, order_id, statuses, start, follow, reader_stop, settings)
        ) as batches:
            for outcomes in batches:
                handle_batch(outcomes)

    return _iterate_outcomes(read_batches, stop)


async def _iterate_outcomes(
    read_batches: Callable[[BatchHandler, Event], None], stop: asyncio.Event | Event | None
) -> AsyncGenerator[Outcome]:
    channel = _BatchChannel(stop)
    reader = asyncio.wrap_future(
        start_thread("orderlane-reader", lambda: read_batches(channel.submit_batch, channel))
    )
    reader.add_done_callback(lambda _: channel.batches.put_nowait(None))
    try:
        while outcomes := await channel.batches.get():
            slice_end = time.monotonic() + _TIME_SLICE_SECONDS
            for outcome in outcomes:
                if time.monotonic() > slice_end:
                    await asyncio.sleep(0)
                    slice_end = time.monotonic() + _TIME_SLICE_SECONDS
                yield outcome
            channel.acknowledge_batch()
        reader.result()
    finally:
        channel.close()
        if reader.get_loop().is_running():
            await asyncio.wait([reader], timeout=STOP_TIMEOUT_SECONDS)


class _BatchChannel(Event):
    """Passes batches to the running event loop. `is_set` reports whether the reader must stop."""

    def __init__(self, stop: asyncio.Event | Event | None) -> None:
        super().__init__()
        self.batches: asyncio.Queue[Iterator[Outcome] | None] = asyncio.Queue()
        self._stop, self._acknowledgements = stop, Semaphore(0)
        self._was_stopped = False
        self._loop, self._loop_thread = asyncio.get_running_loop(), current_thread()

    @override
    def is_set(self) -> bool:
        # Latch `stop`: a reader that resumed after `stop.clear()` would skip part of a batch.
        if self._stop is not None and self._stop.is_set():
            self._was_stopped = True
        return self._was_stopped or self._is_closed()

    def submit_batch(self, outcomes: Iterator[Outcome]) -> None:
        """Blocks the reader's thread until the loop has finished with `outcomes`."""
        with suppress(RuntimeError):  # The loop is closed.
            self._loop.call_soon_threadsafe(self.batches.put_nowait, outcomes)
        while not (
            self._is_closed() or self._acknowledgements.acquire(timeout=_LOOP_CHECK_SECONDS)
        ):
            pass

    def acknowledge_batch(self) -> None:
        self._acknowledgements.release()

    def close(self) -> None:
        self.set()
        self.acknowledge_batch()

    def _is_closed(self) -> bool:
        # A loop can end without finalizing its generators, and the reader must not outlive it.
        return super().is_set() or self._loop.is_closed() or not self._loop_thread.is_alive()
