"""Lets the engine wait for a handler's result without deadlocking the test's event loop."""

from collections.abc import Callable
from contextvars import ContextVar
lazy import asyncio
lazy import inspect
lazy from concurrent.futures import Future, wait

from ...schemas.errors import OrderlaneError

BLOCKED_LOOP_TIMEOUT_SECONDS = 5

_caller_loop: ContextVar[asyncio.AbstractEventLoop | None] = ContextVar("caller_loop", default=None)


async def run_in_thread[Result](function: Callable[[], Result]) -> Result:
    """Calls `function` on another thread. Its async handlers run on the caller's event loop."""
    loop = asyncio.get_running_loop()

    def call_function() -> Result:
        _caller_loop.set(loop)
        return function()

    return await asyncio.to_thread(call_function)


def schedule_result(result: object) -> object:
    """Returns a handler's deferred `result`, scheduled on the loop of an `_async` caller if any.

    Raises `OrderlaneError` if `result` needs the event loop that this thread is blocking.
    """
    try:
        blocked_loop = asyncio.get_running_loop()
    except RuntimeError:
        loop = _caller_loop.get()
        if loop and inspect.isawaitable(result) and not asyncio.isfuture(result):
            return asyncio.run_coroutine_threadsafe(asyncio.wait_for(result, None), loop)
        return result
    if asyncio.isfuture(result) and result.get_loop() is blocked_loop:
        problem = "belongs to the event loop that this synchronous call blocks"
    # A concurrent future does not expose its event loop, so only a timeout detects the deadlock.
    elif isinstance(result, Future) and wait([result], BLOCKED_LOOP_TIMEOUT_SECONDS).not_done:
        problem = (
            f"is not done after {BLOCKED_LOOP_TIMEOUT_SECONDS} s, "
            "while this synchronous call blocks the event loop"
        )
    else:
        return result
    result.cancel()  # The next call retries the outcome, so this attempt must not also run.
    raise OrderlaneError(
        f"a handler returned a future that {problem}; use submit_async, advance_async "
        "or another _async method"
    )
