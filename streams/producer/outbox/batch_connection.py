"""Moves the leader's batches to a second PostgreSQL connection while `submit` keeps one busy."""

import logging
import time

from sqlalchemy import select

from ....schemas.errors import StorageError
from .connection import OutboxConnection

RESERVATION_SECONDS = 1
"""The duration is short, because an unused connection could break unnoticed, and a failure to mark
rows stops the client."""
_CONNECT_RETRY_SECONDS = 60

log = logging.getLogger("orderlane")


class BatchConnection:
    """Selects the connection that reads, marks and removes batches. Only the leader may use it."""

    def __init__(self, url: str, shared_connection: OutboxConnection) -> None:
        self._url, self._shared_connection = url, shared_connection
        self._dedicated_connection: OutboxConnection | None = None
        self._expires_at = self._next_connect_at = 0.0

    def get_connection(self) -> OutboxConnection:
        if time.monotonic() > self._expires_at:
            self.close()
        return self._dedicated_connection or self._shared_connection

    def reserve_dedicated(self) -> None:
        """Selects a dedicated connection for `RESERVATION_SECONDS`, if the server accepts one."""
        # SQLite has one write lock per file, so a second connection would only wait for the first.
        if self._shared_connection.dialect.name == "sqlite":
            return
        if self._dedicated_connection is None and time.monotonic() >= self._next_connect_at:
            connection = OutboxConnection(self._url, create=False)
            try:
                connection.fetch_scalar(select(1))
                self._dedicated_connection = connection
            except StorageError as error:
                self._next_connect_at = time.monotonic() + _CONNECT_RETRY_SECONDS
                log.info("cannot open a second outbox connection, so submit is slower: %s", error)
        self._expires_at = time.monotonic() + RESERVATION_SECONDS

    def close(self) -> None:
        """Closes the dedicated connection, if one is open."""
        connection, self._dedicated_connection = self._dedicated_connection, None
        if connection:
            connection.close()
