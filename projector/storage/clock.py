"""The database server's clock, which all processes use instead of their local clocks."""

import time

from sqlalchemy import Connection, text

from .database import Database

SERVER_TIME = "CAST(extract(epoch FROM statement_timestamp()) * 1000000 AS bigint)"
"""SQL for the current time, in microseconds since 1970."""


def read_server_time(connection: Connection) -> int:
    """Returns the database server's current time, in microseconds since 1970."""
    return int(connection.scalar(text(f"SELECT {SERVER_TIME}")))


class ServerClock:
    """Extrapolates a server's time with the monotonic clock, never exceeding the server's time."""

    def __init__(self, lifetime_seconds: float) -> None:
        self._lifetime_seconds = lifetime_seconds
        self._server_time, self._synchronized_at = 0, float("-inf")

    def synchronize(self, server_time: int) -> None:
        """Records a time that the server has just reported, in microseconds since 1970."""
        self._server_time, self._synchronized_at = server_time, time.monotonic()

    def get_time(self) -> int | None:
        """Returns the server's time, or None if `lifetime_seconds` passed since `synchronize`."""
        age = time.monotonic() - self._synchronized_at
        return self._server_time + int(age * 1e6) if age < self._lifetime_seconds else None


class DatabaseClock:
    """Provides the database server's time, with at most one query per second."""

    def __init__(self, database: Database) -> None:
        self._database, self._clock = database, ServerClock(lifetime_seconds=1)

    def get_time(self) -> int:
        if (now := self._clock.get_time()) is None:
            with self._database.transaction() as connection:
                self._clock.synchronize(now := read_server_time(connection))
        return now
