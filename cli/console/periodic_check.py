"""Repeats one of the console's reads on a thread, and tracks whether its result is current."""

import logging
import time
from collections import deque
from collections.abc import Callable
from threading import Event

from ...schemas.errors import OrderlaneError, UnavailableError

MAX_PAUSE_SECONDS = 300

log = logging.getLogger("orderlane")


class PeriodicCheck:
    """Readers compute staleness from a deadline, so a hung or dead thread needs no watchdog."""

    def __init__(
        self,
        subject: str,
        task: Callable[[], None],
        interval_seconds: float,
        timeout_seconds: float,
        pause_factor: int = 0,
    ) -> None:
        """A nonzero `pause_factor` extends the pause to that multiple of the task's duration."""
        self.subject, self._task = subject, task
        self._interval_seconds, self._timeout_seconds = interval_seconds, timeout_seconds
        self._pause_factor = pause_factor
        self._durations: deque[float] = deque(maxlen=3)
        self._created_at = time.monotonic()
        self._expires_at = self._created_at + timeout_seconds
        self.read_at: float | None = None
        """The start time of the last successful run."""
        self.error: str | None = None
        self.recovered_at = float("-inf")
        """The end time of the last successful run that followed a failure or a stale result."""

    @property
    def has_failed(self) -> bool:
        """Whether the last run raised, or the next result is overdue."""
        return self.error is not None or time.monotonic() > self._expires_at

    @property
    def is_current(self) -> bool:
        return self.read_at is not None and not self.has_failed

    @property
    def age_seconds(self) -> float:
        return time.monotonic() - (self._created_at if self.read_at is None else self.read_at)

    def run(self, stop_event: Event) -> None:
        pause_seconds = 0.0
        while not stop_event.wait(pause_seconds):
            pause_seconds = self.run_once()

    def run_once(self) -> float:
        """Runs the task, and returns the pause in seconds before the next run."""
        started_at = time.monotonic()
        try:
            self._task()
        except Exception as error:
            self._record_error(error)
            return self._interval_seconds
        finished_at = time.monotonic()
        if self.has_failed:
            self.recovered_at = finished_at
        self._durations.append(finished_at - started_at)
        # Use the minimum, because a hung server or a lock may have blocked a single run.
        duration = min(self._durations) if self._pause_factor else 0
        pause_seconds = self._interval_seconds
        if len(self._durations) > 1:
            pause_seconds = max(
                pause_seconds, min(self._pause_factor * duration, MAX_PAUSE_SECONDS)
            )
        # The result is as old as the start of the run, so a blocked run's result is already stale.
        self._expires_at = started_at + pause_seconds + 3 * duration + self._timeout_seconds
        self.read_at, self.error = started_at, None
        return pause_seconds if finished_at + pause_seconds < self._expires_at else 0

    def _record_error(self, error: Exception) -> None:
        is_expected = isinstance(error, OrderlaneError)
        cause = str(error) if is_expected else f"Unexpected {type(error).__name__}; see the log."
        if cause != self.error and not isinstance(error, UnavailableError):
            log.error("cannot read %s: %s", self.subject, error, exc_info=not is_expected)
        self.error = cause
