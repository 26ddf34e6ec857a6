"""Runs blocking calls for an event loop, on threads that do not delay the process's exit."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Queue, ShutDown
from threading import Thread
from typing import Any

from ...schemas.errors import UnavailableError

_CLOSED_MESSAGE = "the server is stopping"


class ThreadPool:
    """`ThreadPoolExecutor` joins its threads at exit, so a hung server would block SIGTERM."""

    def __init__(self, name: str, thread_count: int) -> None:
        self._name, self._unstarted_count = name, thread_count
        self._jobs = Queue[tuple[Future[Any], Callable[[], Any]]]()
        self._waiters: set[asyncio.Future[Any]] = set()

    async def run_job[Result](self, function: Callable[[], Result]) -> Result:
        """Returns the result of `function`. Cancellation drops a job that has not started."""
        future = Future[Result]()
        try:
            self._jobs.put((future, function))
        except ShutDown:
            raise UnavailableError(_CLOSED_MESSAGE) from None
        if self._unstarted_count:
            self._unstarted_count -= 1
            Thread(target=self._run_jobs, name=self._name, daemon=True).start()
        loop = asyncio.get_running_loop()
        waiter: asyncio.Future[None] = loop.create_future()

        def notify_loop(_: object) -> None:
            with suppress(RuntimeError):  # The loop is closed.
                loop.call_soon_threadsafe(_complete_waiter, waiter)

        self._waiters.add(waiter)
        future.add_done_callback(notify_loop)
        try:
            await waiter
            if not future.done():
                raise UnavailableError(_CLOSED_MESSAGE)
            return future.result()
        finally:
            self._waiters.remove(waiter)
            future.cancel()

    def close(self) -> None:
        """Makes each unfinished or later call of `run_job` raise `UnavailableError`."""
        self._jobs.shutdown(immediate=True)
        for waiter in self._waiters:
            _complete_waiter(waiter)

    def _run_jobs(self) -> None:
        with suppress(ShutDown):
            while True:
                _run_job(*self._jobs.get())


def _run_job[Result](future: Future[Result], function: Callable[[], Result]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)


def _complete_waiter(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
