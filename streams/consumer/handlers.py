"""Selects the outcomes for a handler and awaits its result, for `subscribe` and the test engine."""

from collections.abc import Awaitable, Callable, Collection
lazy import asyncio
lazy import inspect
lazy from concurrent.futures import Future

from ...schemas.errors import InputError
from ...schemas.outcome import ORDER_ARCHIVED, STATUSES, Outcome

type Handler = Callable[[Outcome], object]


def check_handler(handler: Handler) -> None:
    is_generator = inspect.isgeneratorfunction(handler) or inspect.isasyncgenfunction(handler)
    if is_generator or not callable(handler):
        actual_type = "generator function" if is_generator else type(handler).__name__
        raise InputError(f"handler must be a function and not a generator, got {actual_type}")


def validate_statuses(statuses: Collection[str]) -> frozenset[str]:
    status_set = frozenset([statuses] if isinstance(statuses, str) else statuses)
    if not status_set or not status_set.issubset(STATUSES):
        unknown_names = sorted(status_set.difference(STATUSES))
        raise InputError(
            f"statuses must be one or more of {', '.join(STATUSES)}, not {unknown_names}"
        )
    return status_set


def is_selected(outcome: Outcome, statuses: Collection[str]) -> bool:
    """Returns whether a handler that subscribes to `statuses` receives `outcome`."""
    # `order_archived` can be the outcome of a retry, which a handler must not treat as a failure.
    return outcome.status in statuses and not (
        outcome.duplicate or outcome.historical or outcome.reason == ORDER_ARCHIVED
    )


def is_deferred(result: object) -> bool:
    """Returns whether a handler's `result` is an awaitable or a future."""
    return result is not None and (inspect.isawaitable(result) or isinstance(result, Future))


def wait_for_result(result: object, runner: asyncio.Runner) -> None:
    """Waits for an awaitable or future that a handler returned, and propagates its error."""
    while True:
        if asyncio.isfuture(result) and (loop := result.get_loop()).is_running():
            result = asyncio.run_coroutine_threadsafe(_await_result(result), loop)
        elif inspect.isawaitable(result):
            result = runner.run(_await_result(result))
        elif isinstance(result, Future):
            result = result.result()
        else:
            return


async def _await_result(awaitable: Awaitable[object]) -> object:
    return await awaitable
