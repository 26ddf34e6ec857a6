"""Manages the outbox's database connection across threads and forks, and classifies its errors."""

import os
import sqlite3
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from textwrap import shorten
from threading import RLock
from typing import Any

from sqlalchemy import Connection, Executable, NullPool, TextClause, exc

from ....schemas.errors import StorageError
from ....schemas.postgres.sqlstate import is_outage
from ....schemas.postgres.url import parse_postgres_url
from ..forks import prevent_finalization, register_child_callback, reset_if_forked
from . import postgres, sqlite
lazy from ....schemas.postgres.connection import create_postgres_engine

_TRANSIENT_SQLITE_CODES = (
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_INTERRUPT,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_NOMEM,
    sqlite3.SQLITE_PROTOCOL,
    sqlite3.SQLITE_READONLY,
)


class PermanentStorageError(StorageError):
    """A non-transient failure caused by a trigger, a constraint, a missing grant or invalid SQL."""


def translate_error(error: exc.DBAPIError) -> StorageError:
    """Converts `error` to a `StorageError` without the SQL parameters, which contain decisions."""
    cause = str(error.orig).strip().partition("\n")[0] + sqlite.get_error_hint(error.orig)
    message = f"outbox database error: {cause}"
    if _is_transient(error):
        return StorageError(message)
    statement = shorten(error.statement or "COMMIT", 200)
    return PermanentStorageError(f"{message}, in statement: {statement}")


def build_skipped_rows_error(operation: str, table: str) -> PermanentStorageError:
    return PermanentStorageError(
        f"the outbox database skipped rows in {operation} on table {table}; "
        f"remove the trigger, rule or row security policy that suppresses {operation}"
    )


def _is_transient(error: exc.DBAPIError) -> bool:
    cause: Any = error.orig
    if isinstance(cause, sqlite3.Error):
        return getattr(cause, "sqlite_errorcode", 0) & 0xFF in _TRANSIENT_SQLITE_CODES
    if getattr(cause, "sqlstate", None) is None:
        return isinstance(error, exc.OperationalError | exc.InterfaceError)
    return is_outage(cause)


class OutboxConnection:
    def __init__(self, url: str, *, create: bool) -> None:
        reset_if_forked()
        if url.startswith("sqlite:"):
            self._engine = sqlite.create_sqlite_engine(url, create)
        else:
            self._engine = create_postgres_engine(
                parse_postgres_url(url, "the outbox address must be sqlite:///path, or"),
                isolation_level="AUTOCOMMIT",  # `transaction` sends BEGIN; the driver commits.
                poolclass=NullPool,
            )
        self.dialect = self._engine.dialect
        self._sqlite_path = self._engine.url.database if self.dialect.name == "sqlite" else None
        self._connection: Connection | None = None
        self._committer: postgres.StatementCommitter | None = None
        self.lock = RLock()
        self._is_closed = self._is_committing = False
        with _fork_lock:
            _connections.add(self)

    @contextmanager
    def transaction(self, *, is_write: bool = True) -> Iterator[Connection]:
        """Commits durably on exit. After `StorageError`, the commit's result is unknown."""
        reset_if_forked()
        with self.lock:
            try:
                connection = self._get_connection()
                with connection.begin():
                    if not self._sqlite_path:
                        begin = postgres.BEGIN_WRITE if is_write else postgres.BEGIN_READ
                        connection.exec_driver_sql(begin)
                    yield connection
                if is_write:
                    self.checkpoint_wal()
            except exc.DBAPIError as error:
                self._close_connection()
                raise translate_error(error) from None

    def commit_statement(self, statement: TextClause, parameters: Mapping[str, object]) -> int:
        """Runs `statement` as its own transaction, and returns the affected row count.

        The driver runs `statement`, because SQLAlchemy's overhead exceeds the cost of a commit.
        On PostgreSQL, `statement` must force a synchronous commit. After `StorageError`, the
        commit's result is unknown.
        """
        reset_if_forked()
        with self.lock:
            try:
                connection = self._get_connection()
            except exc.DBAPIError as error:
                raise translate_error(error) from None
            try:
                self._is_committing = True
                return self._commit_on_driver(connection, statement, parameters)
            except BaseException as error:
                # After an interrupt, the driver may still be in the middle of `statement`.
                connection.invalidate()
                self._close_connection()
                driver_error = self.dialect.loaded_dbapi.Error
                wrapped = exc.DBAPIError.instance(statement.text, None, error, driver_error)
                if isinstance(wrapped, exc.DBAPIError):
                    raise translate_error(wrapped) from None
                raise
            finally:
                self._is_committing = False

    def fetch_scalar(self, query: Executable) -> Any:
        with self.transaction(is_write=False) as connection:
            return connection.scalar(query)

    def checkpoint_wal(self) -> None:
        if self._sqlite_path:
            with self.lock:
                sqlite.checkpoint_if_due(self._sqlite_path)

    def close(self) -> None:
        reset_if_forked()
        with self.lock:
            self._is_closed = True
            self._close_connection()

    def _get_connection(self) -> Connection:
        """Returns the connection, and opens it if necessary. The caller must hold `lock`."""
        if self._is_closed:
            raise StorageError("the outbox connection is closed")
        if self._sqlite_path in _paths_in_use_at_fork:
            raise PermanentStorageError(
                f"process {os.getpid()} was forked without Python's fork hooks during a "
                f"transaction on {self._sqlite_path}, and cannot lock that file. Restart "
                "the process; to prevent this, create the Client after the fork"
            )
        if self._connection is None or self._connection.invalidated:
            self._connection, self._committer = self._engine.connect(), None
        elif self._is_committing or self._connection.in_transaction():
            # `lock` is reentrant, so a signal handler could otherwise join the open transaction.
            raise StorageError("this thread already has an open transaction on the outbox")
        return self._connection

    def _commit_on_driver(
        self, connection: Connection, statement: TextClause, parameters: Mapping[str, object]
    ) -> int:
        if self._sqlite_path:
            driver_connection: Any = connection.connection.driver_connection
            row_count: int = driver_connection.execute(statement.text, parameters).rowcount
            driver_connection.commit()
            self.checkpoint_wal()
            return row_count
        if self._committer is None:
            driver_connection = connection.connection.driver_connection
            self._committer = postgres.StatementCommitter(driver_connection)
        return self._committer.commit_statement(statement, parameters)

    def _close_connection(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            with suppress(exc.DBAPIError):
                connection.close()

    def _reset_in_child(self) -> None:
        """Discards `_connection`, which is still open if the fork skipped Python's hooks."""
        connection, self._connection = self._connection, None
        was_in_use, self.lock = self.lock.locked() and self not in _locked_connections, RLock()
        if connection:
            # SQLAlchemy's finalizer would roll back on the parent's socket or file.
            prevent_finalization(connection)
        if self._sqlite_path and was_in_use:
            # Closing `connection` would roll back in memory shared with the parent, or block on a
            # mutex held by a thread that does not exist in the child.
            _paths_in_use_at_fork.add(self._sqlite_path)
        elif self._sqlite_path and connection:
            driver_connection = connection.connection.driver_connection
            assert isinstance(driver_connection, sqlite3.Connection)
            sqlite.close_inherited(driver_connection)


_connections: weakref.WeakSet[OutboxConnection] = weakref.WeakSet()
_locked_connections: list[OutboxConnection] = []
_paths_in_use_at_fork: set[str] = set()
_fork_lock = RLock()


def _lock_before_fork() -> None:
    """Closes all connections: a child would treat the parent's SQLite locks as its own."""
    reset_if_forked()
    _fork_lock.acquire()
    _locked_connections[:] = _connections
    for connection in _locked_connections:
        connection.lock.acquire()
        connection._close_connection()


def _unlock_after_fork() -> None:
    while _locked_connections:
        _locked_connections.pop().lock.release()
    _fork_lock.release()


def _reset_connections_in_child() -> None:
    global _fork_lock
    for connection in _connections:
        connection._reset_in_child()
    _locked_connections.clear()
    _fork_lock = RLock()


os.register_at_fork(before=_lock_before_fork, after_in_parent=_unlock_after_fork)
register_child_callback(_reset_connections_in_child)
