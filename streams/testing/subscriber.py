"""Calls a `subscribe` handler with the engine's outcomes."""

import weakref
from collections.abc import Collection, Sequence
from functools import cached_property
from threading import Lock
lazy import asyncio
lazy from concurrent.futures import ThreadPoolExecutor

from ...schemas.outcome import Outcome, Status
from ..consumer import handlers
from ..consumer.handlers import Handler
from .event_loops import schedule_result


class Subscriber:
    def __init__(
        self, outcomes: Sequence[Outcome], handler: Handler, statuses: Collection[Status]
    ) -> None:
        handlers.check_handler(handler)
        self._outcomes, self._handler = outcomes, handler
        self._statuses = handlers.validate_statuses(statuses)
        self._next_index = len(outcomes)
        self._call_lock = Lock()

    @property
    def is_busy(self) -> bool:
        return self._call_lock.locked()

    def handle_outcomes(self) -> int:
        """Handles the unread outcomes and returns their count, or 0 if the handler is running.

        If the handler raises, the next call retries that outcome.
        """
        if self._next_index == len(self._outcomes) or not self._call_lock.acquire(blocking=False):
            return 0
        try:
            indexes = range(self._next_index, len(self._outcomes))
            for index in indexes:
                outcome = self._outcomes[index]
                if handlers.is_selected(outcome, self._statuses):
                    self._call_handler(outcome)
                self._next_index = index + 1
        finally:
            self._call_lock.release()
        return len(indexes)

    def _call_handler(self, outcome: Outcome) -> None:
        result = self._handler(outcome)
        if handlers.is_deferred(result):
            result = schedule_result(result)
            # Use another thread, because an async test already runs an event loop on this thread.
            with ThreadPoolExecutor(1) as executor:
                executor.submit(handlers.wait_for_result, result, self._async_runner).result()

    @cached_property
    def _async_runner(self) -> asyncio.Runner:
        runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        weakref.finalize(self, runner.get_loop().close)
        return runner
