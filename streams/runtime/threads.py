"""Runs a blocking function on its own thread, so that an event loop can await the result."""

from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread


def create_running_future[Result]() -> Future[Result]:
    """Returns a future that cannot be cancelled, so cancelling a wait does not affect the work."""
    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()
    return future


def start_thread[Result](name: str, function: Callable[[], Result]) -> Future[Result]:
    """Calls `function` on a new thread. Unlike an executor's job, the call is never dropped."""
    future: Future[Result] = create_running_future()

    def run_function() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run_function, name=name).start()
    return future
