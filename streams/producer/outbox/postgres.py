"""Configures the outbox's PostgreSQL transactions, and commits one statement in one round trip."""

from collections.abc import Mapping

from sqlalchemy import TextClause, text

from ....schemas.postgres.url import FORCE_SYNCHRONOUS_COMMIT
from .sqlite import LOCK_TIMEOUT_SECONDS
lazy from ....schemas.postgres.connection import MonitoredConnection
lazy from ....schemas.postgres.pipeline import Pipeline

_LOCK_TIMEOUT = f"lock_timeout = '{LOCK_TIMEOUT_SECONDS}s'"
_ISOLATION_LEVEL = "ISOLATION LEVEL READ COMMITTED"
# SET LOCAL lets a pooler reuse the connection.
_BEGIN_STATEMENTS = f"BEGIN {_ISOLATION_LEVEL}", f"SET LOCAL {_LOCK_TIMEOUT}"
_BEGIN_CLAUSES, _COMMIT = tuple(map(text, _BEGIN_STATEMENTS)), text("COMMIT")
BEGIN_READ = "; ".join(_BEGIN_STATEMENTS)
# A queue table's statistics are always stale, so without enable_seqscan = off the planner would
# scan its dead rows.
BEGIN_WRITE = f"""
    {BEGIN_READ};
    SET LOCAL idle_in_transaction_session_timeout = '5s';
    SET LOCAL jit = off;
    SET LOCAL enable_seqscan = off;
    SELECT {FORCE_SYNCHRONOUS_COMMIT}
"""
_CONFIGURE_SESSION = (
    f"SET SESSION CHARACTERISTICS AS TRANSACTION {_ISOLATION_LEVEL}; SET {_LOCK_TIMEOUT}"
)


class StatementCommitter:
    """Commits single statements on one autocommit connection, which an error leaves unusable."""

    def __init__(self, connection: MonitoredConnection) -> None:
        self._connection = connection
        self._is_configured = False

    def commit_statement(self, statement: TextClause, parameters: Mapping[str, object]) -> int:
        """Returns the affected row count. `statement` must force a synchronous commit itself."""
        # A pooler retains no settings, so each statement then needs an explicit transaction.
        is_pooled = self._connection.backend_pid is None
        if not (is_pooled or self._is_configured):
            self._connection.execute(_CONFIGURE_SESSION)
            self._is_configured = True
        with Pipeline(self._connection) as pipeline:
            for begin_clause in _BEGIN_CLAUSES if is_pooled else ():
                pipeline.execute(begin_clause, {})
            request = pipeline.execute(statement, parameters)
            if is_pooled:
                pipeline.execute(_COMMIT, {})
        return request.row_count
