"""Implements each outbox operation as one database transaction."""

import logging
import random
import secrets
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import nullcontext
from operator import attrgetter

import msgspec
from sqlalchemy import Connection, TextClause, exc

from ....schemas.clock import get_current_micros
from ....schemas.errors import InputError, StorageError
from ...settings import Settings
from ..sender import Position
from .batch_connection import BatchConnection
from .connection import OutboxConnection, build_skipped_rows_error
from .sqlite import disable_unsafe_checkpoints
from .statements import MAX_LOOK_AHEAD, LeaseObserver, Statements
from .tables import DELETION_PENDING, REJECTION_PENDING, NewRow, Notification, Row, RowKey, Tables

MAX_BATCH_ROWS = 5000
MAX_BATCH_BYTES = 8 * 1024 * 1024
_REMOVAL_REASON = "the decision was removed from the outbox before Kafka acknowledged it"

type Parameters = dict[str, object]
type Backlog = Parameters
"""These SQL parameters select the rows that were stored at one moment: the last sequence, and each
submitter's last submission id.
"""
type Selection = Collection[tuple[int, int | None]]
"""Each pair is a sequence and the `stored_at` that its row must have, or None to match any row."""
type SubmissionResult = tuple[int, int, Position | str]
"""A submitter, its submission id, and the row's position or the reason for its rejection."""

log = logging.getLogger("orderlane")

_random = random.SystemRandom()
_decode_rows = msgspec.json.Decoder(list[Row]).decode
_decode_notifications = msgspec.json.Decoder(list[Notification]).decode


class HeldLanes(list[str]):
    """Blocked lanes of which one can await an upgrade for days, so `MAX_LOOK_AHEAD` is lifted."""


class Storage:
    """Methods return only after their commit is acknowledged, and may raise `StorageError`."""

    def __init__(self, settings: Settings, *, create: bool = True) -> None:
        self.submitter = secrets.randbits(62)
        self.database = OutboxConnection(settings.get_outbox_url(), create=create)
        self.batch_connection = BatchConnection(settings.get_outbox_url(), self.database)
        self.tables = Tables(settings.namespace, self.database.dialect.name)
        self._sql = Statements(self.tables, self.database.dialect)
        self._lease = LeaseObserver(self.submitter)
        self._next_cleanup_at = 0.0
        try:
            with self.database.transaction(is_write=False) as connection:
                identity = self.tables.read_identity(connection)
            if identity is None and not create:
                raise InputError(
                    f"the database has no outbox for namespace {settings.namespace!r}; "
                    "check the outbox URL and the namespace"
                )
            if identity is None:
                with self.database.transaction() as connection:
                    identity = self.tables.create(connection)
        except BaseException:
            self.database.close()
            raise
        self._identity = identity

    def ensure_replica_identity(self) -> bool:
        """Upgrades an outbox that release 0.1 created. Returns False if the upgrade failed."""
        try:
            with self.database.transaction(is_write=False) as connection:
                self.tables.ensure_replica_identity(connection)
        except StorageError as error:
            log.warning(
                "could not set REPLICA IDENTITY FULL on table %s, which a publication needs: %s",
                self.tables.notifications.fullname,
                error,
            )
            return False
        return True

    def insert_rows(self, rows: Sequence[NewRow]) -> None:
        parameters = self._build_insert_parameters(rows)
        statement = self._sql.insert_rows
        if len(rows) == 1:
            self._check_inserted(rows, self.database.commit_statement(statement, parameters))
            return
        # A trigger can skip some of the rows, so their count is checked before the commit.
        with self.database.transaction() as connection:
            self._check_inserted(rows, connection.execute(statement, parameters).rowcount)

    def insert_in_transaction(self, connection: Connection, rows: Sequence[NewRow]) -> int:
        """Inserts `rows` in the caller's transaction, and returns the first row's sequence.

        The INSERT itself checks the outbox's identity. After a read, SQLite would not wait for the
        write lock, and serializable transactions that read the rows would conflict with each other.
        """
        parameters = self._build_insert_parameters(rows[:1]) | {"identity": self._identity}
        try:
            sequence = connection.scalar(self._sql.insert_if_identity_matches, parameters)
        except exc.DBAPIError:
            # Check whether `connection` points to another database, whose rows would never be
            # sent. Re-raise any other failure.
            # PostgreSQL has aborted the transaction, so the check needs another connection.
            is_usable = connection.dialect.name == "sqlite"
            context = nullcontext(connection) if is_usable else connection.engine.connect()
            with context as probe_connection:
                if self.tables.read_identity(probe_connection) == self._identity:
                    raise
            sequence = None
        else:
            if sequence is None and self.tables.read_identity(connection) == self._identity:
                raise build_skipped_rows_error("INSERT", self.tables.decisions.fullname)
        if sequence is None:
            raise InputError(
                "connection does not point to the outbox's database; "
                "set ORDERLANE_OUTBOX, or outbox=, to the database of this connection"
            )
        if other_rows := rows[1:]:
            parameters = self._build_insert_parameters(other_rows)
            result = connection.execute(self._sql.insert_rows, parameters)
            self._check_inserted(other_rows, result.rowcount)
        if connection.dialect.name == "sqlite":
            disable_unsafe_checkpoints(connection)
        return int(sequence)

    def has_row(self, submission_id: int, min_sequence: int) -> bool:
        parameters = {"submission_id": submission_id, "min_sequence": min_sequence}
        return bool(self._fetch_rows(self._sql.select_submission, **parameters))

    def find_existing_keys(self, keys: Collection[RowKey]) -> set[RowKey]:
        rows = self._fetch_rows(self._sql.select_keys, **_build_key_parameters(keys))
        return {(row[0], row[1], row[2]) for row in rows}

    def has_rows(self) -> bool:
        return bool(self.database.fetch_scalar(self._sql.select_any_row))

    def get_backlog(self) -> Backlog | None:
        """Returns the bounds of the rows stored so far, or None if the outbox is empty."""
        if not (rows := self._fetch_rows(self._sql.select_backlog)):
            return None
        keys = _build_key_parameters((row[0], row[1]) for row in rows)
        return {"last_sequence": max(row[2] for row in rows), **keys}

    def get_backlog_head(self, backlog: Backlog) -> RowKey | None:
        """Returns the key of the backlog's first remaining row, or None if no row remains."""
        rows = self._fetch_rows(self._sql.select_backlog_head, **backlog)
        return (rows[0][0], rows[0][1], rows[0][2]) if rows else None

    def count_backlog(self, backlog: Backlog) -> int:
        return self._fetch_rows(self._sql.count_backlog, **backlog)[0][0]

    def poll_status(self, blocked_lanes: Collection[str]) -> tuple[bool, bool]:
        """Returns whether any row is ready to process, and whether the lease is available."""
        with self.batch_connection.get_connection().transaction(is_write=False) as connection:
            parameters = _build_head_parameters(blocked_lanes, 1)
            max_row_size, *lease = connection.execute(self._sql.select_status, parameters).one()
        return max_row_size is not None, self._lease.is_available(*lease)

    def read_batch(self, blocked_lanes: Collection[str]) -> list[Row]:
        """Returns the first rows in sequence order, except unmarked rows of `blocked_lanes`."""
        with self.batch_connection.get_connection().transaction(is_write=False) as connection:
            head = self._build_parameters(**_build_head_parameters(blocked_lanes, MAX_BATCH_ROWS))
            if not (max_row_size := connection.scalar(self._sql.select_status, head)):
                return []
            limit = min(MAX_BATCH_ROWS, MAX_BATCH_BYTES // max_row_size)
            parameters = _build_head_parameters(blocked_lanes, limit)
            rows = connection.scalar(self._sql.select_batch, parameters)
        return sorted(_decode_rows(rows or "[]"), key=attrgetter("sequence"))

    def acquire_lease(self) -> bool:
        with self.database.transaction() as connection:
            if connection.execute(self._sql.acquire_lease, self._build_parameters()).rowcount:
                return True
            if not self._lease.is_available(*connection.execute(self._sql.lock_lease).one()):
                return False
            if not connection.execute(self._sql.take_over_lease, self._build_parameters()).rowcount:
                raise build_skipped_rows_error("UPDATE", self.tables.leader.fullname)
        return True

    def renew_lease(self) -> None:
        self._execute_write(self._sql.renew_lease)

    def release_lease(self, last_error: str | None) -> None:
        self._execute_write(self._sql.release_lease, last_error=last_error)

    def mark_rows(self, results: Sequence[tuple[Row, Position | str]]) -> bool:
        """Records each row's position or rejection reason. Returns False if the lease was lost."""
        keys_by_error: dict[str | None, list[RowKey]] = defaultdict(list)
        foreign_results: list[SubmissionResult] = []
        for row, result in results:
            keys_by_error[result if isinstance(result, str) else None].append(row.key)
            if row.submitter != self.submitter:
                foreign_results.append((row.submitter, row.submission_id, result))
        with self.batch_connection.get_connection().transaction() as connection:
            if not connection.execute(self._sql.renew_lease, self._build_parameters()).rowcount:
                return False
            for error, keys in keys_by_error.items():
                phase = DELETION_PENDING if error is None else REJECTION_PENDING
                parameters = {"phase": phase, "error": error, **_build_key_parameters(keys)}
                if connection.execute(self._sql.mark_rows, parameters).rowcount < len(keys):
                    self._check_row_phases(connection, "UPDATE", keys)
            self._store_notifications(connection, foreign_results, is_removed=False)
        return True

    def remove_marked(self, marked_rows: Sequence[Row]) -> None:
        """Deletes marked rows, and moves the rejected rows to the `rejected` table.

        A row whose mark was lost in a failover stays pending.
        """
        keys = [row.key for row in marked_rows]
        values = _build_key_parameters(keys)
        with self.batch_connection.get_connection().transaction() as connection:
            row_count = connection.execute(self._sql.delete_sent, values).rowcount
            if row_count < len(keys):
                row_count += self._move_rejected(connection, values)
            if row_count < len(keys):
                self._check_row_phases(connection, "DELETE", keys)
            connection.execute(self._sql.confirm_notifications)
            if time.monotonic() > self._next_cleanup_at:
                self._next_cleanup_at = time.monotonic() + 60
                connection.execute(self._sql.reset_notification_expiry, self._build_parameters())
                connection.execute(self._sql.expire_notifications, self._build_parameters())

    def remove_pending(self, selection: Selection) -> int:
        """Deletes the selected rows that are not marked, and returns their count."""
        with self.database.transaction() as connection:
            rows = connection.execute(self._sql.delete_pending, _build_key_parameters(selection))
            results = [(row.submitter, row.ticket, _REMOVAL_REASON) for row in rows]
            self._store_notifications(connection, results, is_removed=True)
        return len(results)

    def discard_rejected(self, selection: Selection) -> int:
        return self._execute_write(self._sql.discard_rejected, **_build_key_parameters(selection))

    def take_notifications(self) -> list[Notification]:
        """Deletes and returns the delivery results that other processes stored for `submitter`."""
        if not self._fetch_rows(self._sql.select_any_notification):
            return []
        with self.database.transaction() as connection:
            parameters = self._build_parameters()
            contents = connection.scalars(self._sql.take_notifications, parameters).all()
        return [item for content in contents for item in _decode_notifications(content)]

    def _check_inserted(self, rows: Sequence[NewRow], inserted_count: int) -> None:
        if inserted_count < len(rows):
            raise build_skipped_rows_error("INSERT", self.tables.decisions.fullname)

    def _move_rejected(self, connection: Connection, values: Parameters) -> int:
        rows = [row._asdict() for row in connection.execute(self._sql.delete_rejected, values)]
        if rows and connection.execute(self._sql.insert_rejected, rows).rowcount < len(rows):
            raise build_skipped_rows_error("INSERT", self.tables.rejected.fullname)
        return len(rows)

    def _check_row_phases(self, connection: Connection, operation: str, keys: list[RowKey]) -> None:
        """Raises if `operation` left a row unchanged, which the leader would retry forever."""
        stale_phases = (None,) if operation == "UPDATE" else (DELETION_PENDING, REJECTION_PENDING)
        rows = connection.execute(self._sql.select_keys, _build_key_parameters(keys)).all()
        if any(row.phase in stale_phases for row in rows):
            raise build_skipped_rows_error(operation, self.tables.decisions.fullname)

    def _store_notifications(
        self, connection: Connection, results: Iterable[SubmissionResult], *, is_removed: bool
    ) -> None:
        notifications: dict[int, list[Notification]] = defaultdict(list)
        for submitter, submission_id, result in results:
            notifications[submitter].append((submission_id, result))
        for recipient, items in notifications.items():
            values = {"recipient": recipient, "removed": is_removed, "content": _encode_json(items)}
            connection.execute(self._sql.insert_notification, self._build_parameters(**values))

    def _build_insert_parameters(self, rows: Sequence[NewRow]) -> Parameters:
        now = get_current_micros()
        return {"submitter": self.submitter, "now": now, "rows": _encode_json(rows)}

    def _fetch_rows(self, statement: TextClause, **values: object) -> Sequence[Sequence[int]]:
        with self.database.transaction(is_write=False) as connection:
            return connection.execute(statement, self._build_parameters(**values)).all()

    def _execute_write(self, statement: TextClause, **values: object) -> int:
        with self.database.transaction() as connection:
            return connection.execute(statement, self._build_parameters(**values)).rowcount

    def _build_parameters(self, **values: object) -> Parameters:
        clock = {"monotonic": time.monotonic(), "jitter": _random.random() / 1000}
        return {"submitter": self.submitter, **clock, **values}


def _build_head_parameters(blocked_lanes: Collection[str], limit: int) -> Parameters:
    is_limited = blocked_lanes and not isinstance(blocked_lanes, HeldLanes)
    look_ahead = MAX_LOOK_AHEAD if is_limited else 0
    return {"lanes": _encode_json(list(blocked_lanes)), "look_ahead": look_ahead, "limit": limit}


def _build_key_parameters(keys: Iterable[tuple[int | None, ...]]) -> Parameters:
    return {"keys": _encode_json(list(keys))}


def _encode_json(value: object) -> str:
    return msgspec.json.encode(value).decode()
