"""Bounds a sink's waits, so that a sink stops promptly and keeps its group membership."""

import time
from threading import Event

from ...schemas.errors import SendError
from ..kafka.writer import LogWriter

ACKNOWLEDGEMENT_TIMEOUT_SECONDS = 10
STOP_GRACE_SECONDS = 2
"""The time that a delivery in progress gets after `stop`, so that a restart rarely repeats it."""
_STOP_POLL_SECONDS = 0.1


class Deadline:
    """Expires after `seconds`, or shortly after `stop` is set."""

    def __init__(self, seconds: float, stop: Event) -> None:
        self._expires_at, self._stop = time.monotonic() + seconds, stop

    def get_poll_seconds(self) -> float:
        """Returns the timeout for the next wait, or 0 if the deadline has expired."""
        now = time.monotonic()
        if self._stop.is_set():
            self._expires_at = min(self._expires_at, now + STOP_GRACE_SECONDS)
        return min(max(self._expires_at - now, 0), _STOP_POLL_SECONDS)


def wait_for_acknowledgements(writer: LogWriter, stop: Event) -> None:
    """Returns when Kafka has every record of `writer`. Raises `SendError` after the timeout."""
    deadline = Deadline(ACKNOWLEDGEMENT_TIMEOUT_SECONDS, stop)
    while poll_seconds := deadline.get_poll_seconds():
        if not writer.drain(poll_seconds):
            return
    raise SendError(f"timed out waiting for Kafka to acknowledge a write to topic {writer.topic}")
