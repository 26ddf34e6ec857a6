"""`Client` stores decisions durably, sends them in order, and reads their outcomes."""

import asyncio
import atexit
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import batched
from threading import TIMEOUT_MAX, Lock
from typing import Self, Unpack

from sqlalchemy import Connection
lazy from sqlalchemy.orm import Session as OrmSession
lazy from sqlalchemy.orm import scoped_session

from ...schemas.clock import get_current_micros
from ...schemas.errors import InputError, OrderlaneError
from ...schemas.lifecycle.catalog import get_shipped_catalog
from ...schemas.messages.builders import DecisionLike
from ..runtime.threads import start_thread
from ..runtime.timeouts import WaitTimeout
from ..settings import Settings, SettingsArguments
from . import forks
from .outbox.connection import PermanentStorageError
from .outbox.inspection import PENDING, Outbox, OutboxRow
from .outbox.leader import ShouldRetry
from .outbox.sqlite import find_ephemeral_file_system
from .receipts import Receipt
from .session import Session
from .submit_queue import SubmitQueue, Validate
from .validation import DecisionValidator, EncodedDecision

type AnyConnection = Connection | OrmSession
type BeforeRetry = Callable[[list[OutboxRow]], Iterable[OutboxRow] | None]

CLOSE_TIMEOUT_SECONDS = 7
"""This timeout exceeds `LEASE_SECONDS`, so `close` can acquire the lease of a crashed leader."""

log = logging.getLogger("orderlane")


class Client:
    """A thread-safe and fork-safe client that starts and accepts decisions while Kafka is down.

    `should_retry(error, count)` is called after each failed attempt to send a lane's first row.
    `before_retry(rows)` receives the rows pending at startup, and returns the rows to keep.
    """

    def __init__(
        self,
        settings: Settings | None = None,
        *,
        should_retry: ShouldRetry | None = None,
        before_retry: BeforeRetry | None = None,
        **arguments: Unpack[SettingsArguments],
    ) -> None:
        self.settings = replace(settings, **arguments) if settings else Settings(**arguments)
        self.settings.read_kafka_properties()  # Fail now on an invalid properties file.
        self._should_retry = should_retry
        self._validator = DecisionValidator(
            get_shipped_catalog(), "decision", partial=True, settings=self.settings
        )
        with Outbox(self.settings) as outbox:
            outbox.destination.check_servers()
            if before_retry:
                _apply_before_retry(outbox, before_retry)
        _warn_if_ephemeral(self.settings)
        self._lock = Lock()
        self._submit_queue = SubmitQueue(self._store_decisions)
        self._session: Session | None = None
        if not forks.defer_to_uwsgi_workers(self._start_in_worker):
            self._session = Session(self.settings, should_retry)
        _open_clients.add(self)

    @classmethod
    async def open_async(
        cls,
        settings: Settings | None = None,
        *,
        should_retry: ShouldRetry | None = None,
        before_retry: BeforeRetry | None = None,
        **arguments: Unpack[SettingsArguments],
    ) -> Self:
        """Creates a client without blocking the loop. If cancelled, the client is closed."""
        opening = start_thread(
            "orderlane-open",
            lambda: cls(
                settings, should_retry=should_retry, before_retry=before_retry, **arguments
            ),
        )
        try:
            return await asyncio.wrap_future(opening)
        except asyncio.CancelledError:
            start_thread("orderlane-close", lambda: opening.result().close())
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close_async()

    @property
    def failure(self) -> Exception | None:
        """Returns the error that stopped this client and requires a service restart, or None."""
        forks.reset_if_forked()
        try:
            return self._get_session().leader.failure if self in _open_clients else None
        except PermanentStorageError as error:
            return error
        except OrderlaneError:
            return None  # An outage prevented `Session` from starting. The next call retries.

    def submit(self, decision: DecisionLike, *, connection: AnyConnection | None = None) -> Receipt:
        """Validates `decision`, and blocks until the decision is stored on disk.

        With `connection`, the decision is stored in that connection's transaction, and is sent only
        if the transaction commits. After `StorageError`, the decision may or may not be stored:
        resubmit the decision with the same operation id.
        """
        record = self._validator.validate_and_encode(None, decision, get_current_micros())
        connection = _resolve_connection(connection)
        return self._get_session().store_decisions([record], connection)[0]

    def submit_all(
        self, decisions: Iterable[DecisionLike], *, connection: AnyConnection | None = None
    ) -> list[Receipt]:
        """Submits up to 100,000 decisions or 64 MiB in one atomic commit. See `submit`."""
        records = self._validator.validate_submission(decisions, get_current_micros())
        connection = _resolve_connection(connection)
        return self._get_session().store_decisions(records, connection)

    async def submit_async(self, decision: DecisionLike) -> Receipt:
        """Runs `submit` without blocking the loop. Cancellation does not withdraw `decision`."""
        now = get_current_micros()
        receipts = await self._enqueue_submission(
            lambda: [self._validator.validate_and_encode(None, decision, now)]
        )
        return receipts[0]

    async def submit_all_async(self, decisions: Iterable[DecisionLike]) -> list[Receipt]:
        """Runs `submit_all` without blocking the loop. Another thread iterates over `decisions`."""
        now = get_current_micros()
        return await self._enqueue_submission(
            lambda: self._validator.validate_submission(decisions, now)
        )

    async def flush_async(self, timeout: float | None = None) -> int:
        return await asyncio.to_thread(self.flush, timeout)

    async def close_async(self, timeout: float | None = None) -> int:
        """Runs `close` without blocking the loop. Cancellation does not interrupt `close`."""
        return await asyncio.wrap_future(
            start_thread("orderlane-close", lambda: self.close(timeout))
        )

    def flush(self, timeout: float | None = None) -> int:
        """Waits until all rows stored so far are sent, and returns the unsent row count.

        If `timeout` is None, the call returns after 30 s without progress.
        """
        return self._get_session().flush(WaitTimeout(timeout))

    def close(self, timeout: float | None = None) -> int:
        """Flushes and stops the client. Returns the number of rows left for the next client.

        `timeout` covers both the wait for queued asynchronous submissions and the flush. If
        `timeout` is None, the flush ends after 7 s without progress.
        """
        forks.reset_if_forked()
        deadline = WaitTimeout(timeout, CLOSE_TIMEOUT_SECONDS)
        # `threading` rejects a timeout above `TIMEOUT_MAX`, such as infinity.
        self._submit_queue.wait_until_stored(None if timeout is None else min(timeout, TIMEOUT_MAX))
        deadline.record_progress()
        with self._lock:
            session, self._session = self._session, None
            _open_clients.discard(self)
        if session is None:
            return 0
        try:
            unsent_count = session.flush(deadline)
        finally:
            session.close()
        if unsent_count:
            log.warning(
                "%s unsent in the outbox, for the next client or `orderlane outbox --send`%s",
                "1 decision remains" if unsent_count == 1 else f"{unsent_count:,} decisions remain",
                f": {session.receipts.last_error}" if session.receipts.last_error else "",
            )
        return unsent_count

    def _enqueue_submission(self, validate: Validate) -> asyncio.Future[list[Receipt]]:
        forks.reset_if_forked()
        return asyncio.wrap_future(self._submit_queue.enqueue_submission(validate))

    def _store_decisions(self, records: list[EncodedDecision]) -> list[Receipt]:
        return self._get_session().store_decisions(records, None)

    def _start_in_worker(self) -> None:
        """Starts sending stored rows without waiting for the worker's first `submit`."""
        if failure := self.failure:
            log.error("the client failed to start in this uWSGI worker: %s", failure)

    def _get_session(self) -> Session:
        forks.reset_if_forked()
        if session := self._session:
            return session
        with self._lock:
            if self not in _open_clients:
                raise OrderlaneError("the client is closed")
            self._session = self._session or Session(self.settings, self._should_retry)
            return self._session


def _resolve_connection(connection: object) -> Connection | None:
    if connection is None or isinstance(connection, Connection):
        return connection
    if not isinstance(connection, OrmSession | scoped_session):
        raise InputError(
            f"connection is of type {type(connection).__name__}, expected a SQLAlchemy "
            "Connection or Session; with an async connection, call submit through run_sync"
        )
    return connection.connection()


def _apply_before_retry(outbox: Outbox, before_retry: BeforeRetry) -> None:
    for rows in batched((row for row in outbox.rows() if row.phase == PENDING), 1000, strict=False):
        if (retained_rows := before_retry(list(rows))) is not None:
            retained_sequences = {row.sequence for row in retained_rows}
            outbox.remove([row for row in rows if row.sequence not in retained_sequences])


def _warn_if_ephemeral(settings: Settings) -> None:
    if settings.outbox:
        return
    if file_system_type := find_ephemeral_file_system(settings.get_outbox_url()):
        log.warning(
            "the default outbox %s is on %s, so unsent decisions are lost with this container "
            "or at a reboot; mount a volume at its directory, or set ORDERLANE_OUTBOX",
            settings.get_outbox_url(),
            file_system_type,
        )


_open_clients: set[Client] = set()


def _close_all_clients() -> None:
    for client in list(_open_clients):
        with suppress(OrderlaneError):
            client.close()


def _reset_clients_in_child() -> None:
    for client in _open_clients:
        # The threads exist only in the parent, and librdkafka's destructor would wait for them.
        forks.prevent_finalization(client._session)
        client._session, client._lock = None, Lock()
        client._submit_queue = SubmitQueue(client._store_decisions)


atexit.register(_close_all_clients)
forks.register_child_callback(_reset_clients_in_child)
