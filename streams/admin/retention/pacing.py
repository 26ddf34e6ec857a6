"""Pauses a bulk command while the processors are busy, so that live traffic keeps its rate."""

import time
from collections.abc import Callable

from ....projector.storage.database import Database
from ....projector.storage.partitions import count_outcomes

_MIN_WORK_SECONDS = 0.25
_MAX_PAUSE_SECONDS = 5
_BUSY_OUTCOMES_PER_SECOND = 1000
_PAUSE_FACTOR = 2
"""The duration of a pause, as a multiple of the preceding work's duration."""


class Pacer:
    def __init__(
        self,
        database: Database,
        clock: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], object] = time.sleep,
    ) -> None:
        self._database, self._clock, self._sleep = database, clock, sleep
        self._resumed_at = clock()
        self._last_sample: tuple[float, int] | None = None

    def pause_if_busy(self) -> None:
        """Call this between units of work. It sleeps if the outcome rate is high."""
        now = self._clock()
        if (work_seconds := now - self._resumed_at) < _MIN_WORK_SECONDS:
            return
        with self._database.transaction() as connection:
            outcome_count = count_outcomes(connection)
        sampled_at, previous_count = self._last_sample or (now, outcome_count)
        # A large batch can take longer than a unit of work, so a rate is kept for several units.
        if self._last_sample is None or now - sampled_at > 2 * _MAX_PAUSE_SECONDS:
            self._last_sample = now, outcome_count
        if outcome_count - previous_count > _BUSY_OUTCOMES_PER_SECOND * (now - sampled_at):
            self._sleep(min(_PAUSE_FACTOR * work_seconds, _MAX_PAUSE_SECONDS))
        self._resumed_at = self._clock()
