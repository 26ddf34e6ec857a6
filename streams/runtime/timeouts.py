"""Provides timeouts for blocking operations, and the exponential backoff between retries."""

import time

DEFAULT_INACTIVITY_SECONDS = 30
INITIAL_BACKOFF_SECONDS = 1
MAX_BACKOFF_DELAY_SECONDS = 60


class WaitTimeout:
    """Expires after `timeout` seconds, or after `seconds` without progress if `timeout` is None."""

    def __init__(
        self, timeout: float | None = None, seconds: float = DEFAULT_INACTIVITY_SECONDS
    ) -> None:
        self.seconds = seconds
        self._timeout = timeout
        self._start_time = self._last_progress_time = time.monotonic()

    def record_progress(self) -> None:
        self._last_progress_time = time.monotonic()

    def has_expired(self) -> bool:
        if self._timeout is None:
            return time.monotonic() - self._last_progress_time > self.seconds
        return time.monotonic() - self._start_time > self._timeout


def get_backoff_seconds(failure_count: int, jitter: float) -> float:
    """Returns a delay in seconds that doubles with each failure.

    `jitter`, from 0 to 1, reduces the delay by up to 25%.
    """
    delay_seconds = INITIAL_BACKOFF_SECONDS * 2.0 ** min(failure_count - 1, 30)
    return min(delay_seconds, MAX_BACKOFF_DELAY_SECONDS) * (1 - jitter / 4)
