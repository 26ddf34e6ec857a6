"""Owns a client's per-process state: its storage, its three threads, and their shutdown."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from threading import Thread
from typing import NamedTuple
from weakref import ref

from sqlalchemy import Connection, Transaction

from ...schemas.errors import StorageError
from ...schemas.fault_points import FaultPoint
from ..runtime.timeouts import WaitTimeout
from ..settings import Settings
from .outbox.commits import GroupCommitter
from .outbox.leader import Leader, RetryScheduler, ShouldRetry
from .outbox.statements import LEASE_SECONDS
from .outbox.storage import Storage
from .outbox.tables import NewRow
from .outbox.transport import Destination, Transport
from .receipts import OutcomeListener, Receipt, ReceiptRegistry
from .validation import EncodedDecision

BEFORE_THREAD_START: FaultPoint[[Session]] = FaultPoint()
BEFORE_ROLLBACK_CHECK = FaultPoint[[]]()
_ACTIVE_POLL_SECONDS = 0.004
_IDLE_POLL_SECONDS = LEASE_SECONDS / 5
UPGRADE_RETRY_SECONDS = 60


class Session:
    """Holds the state of a `Client` in one process. A forked child creates its own session."""

    def __init__(self, settings: Settings, should_retry: ShouldRetry | None) -> None:
        self.storage = storage = Storage(settings)
        self.listener = listener = OutcomeListener(settings)
        self.receipts = receipts = ReceiptRegistry(listener.subscribe)
        self.committer = GroupCommitter(self._insert_rows)
        transport = Transport(settings, Destination(storage, settings))
        retries = RetryScheduler(should_retry)
        self.leader = leader = Leader(storage, transport, retries, self.committer, receipts)
        self.monitor = OutboxMonitor(storage, leader, receipts)
        tasks: dict[str, Callable[[], None]] = {
            "orderlane-leader": leader.run,
            "orderlane-monitor": self.monitor.run,
            "orderlane-listener": lambda: listener.run(receipts, leader.close_event),
        }
        self._threads = [Thread(target=run, name=name, daemon=True) for name, run in tasks.items()]
        BEFORE_THREAD_START.trigger(self)
        # If the outbox is empty, the threads start idle, so that an immediate fork interrupts
        # no transaction.
        if storage.has_rows():
            leader.wakeup.set()
        for thread in self._threads:
            thread.start()

    def store_decisions(
        self, decisions: list[EncodedDecision], connection: Connection | None
    ) -> list[Receipt]:
        self._check_running()
        operation_ids = [decision[2] for decision in decisions]
        submission_ids, receipts = self.receipts.create_receipts(operation_ids)
        rows = [
            NewRow(submission_id, lane, len(value), value)
            for submission_id, (lane, value, _) in zip(submission_ids, decisions, strict=True)
        ]
        if rows and connection is None:
            try:
                self.committer.commit_rows(rows)
            finally:
                if not self.leader.wakeup.is_set():
                    self.leader.wakeup.set()
        elif rows and connection:
            sequence = self.storage.insert_in_transaction(connection, rows)
            transaction = connection.get_transaction()
            assert transaction
            write = TransactionalWrite(ref(transaction), submission_ids, sequence, receipts[-1])
            self.monitor.track_write(write)
        return receipts

    def flush(self, deadline: WaitTimeout) -> int:
        """Waits for the rows stored so far to be sent, and returns the unsent row count."""
        if not (backlog := self.storage.get_backlog()):
            return 0
        head = self.storage.get_backlog_head(backlog)
        self.leader.wakeup.set()
        poll_interval = 0.001
        while head and not (deadline.has_expired() or self.leader.failure):
            self.leader.pacer.skip_event.set()
            time.sleep(poll_interval := min(2 * poll_interval, 0.05))
            previous_head, head = head, self.storage.get_backlog_head(backlog)
            if head != previous_head:
                deadline.record_progress()
        return self.storage.count_backlog(backlog) if head else 0

    def close(self) -> None:
        leader = self.leader
        leader.close_event.set()
        leader.pacer.skip_event.set()
        for wakeup in leader.wakeup, self.listener.wakeup, self.receipts.monitor_wakeup:
            wakeup.set()
        # A thread blocked on an unresponsive server exits later, on its next access to the
        # closed `storage`.
        deadline = time.monotonic() + 1
        for thread in self._threads:
            with suppress(RuntimeError):  # A hook may call `close` from `thread` itself.
                thread.join(max(deadline - time.monotonic(), 0))
        if leader.is_leading:
            with suppress(StorageError):
                self.storage.release_lease(None)
        with suppress(StorageError):
            self.receipts.resolve_receipts(self.storage.take_notifications())
        self.receipts.close()
        self.storage.database.close()

    def _insert_rows(self, rows: list[NewRow]) -> None:
        self._check_running()
        self.storage.insert_rows(rows)

    def _check_running(self) -> None:
        if self.leader.failure:
            raise copy(self.leader.failure)


class TransactionalWrite(NamedTuple):
    """Identifies rows that were written in the transaction of a caller-supplied connection."""

    transaction: ref[Transaction]
    """A strong reference would keep an abandoned transaction open, along with its locks."""
    submission_ids: range
    first_sequence: int
    last_receipt: Receipt

    def has_ended(self) -> bool:
        transaction = self.transaction()
        return not (transaction and transaction.is_active)


class OutboxMonitor:
    """Renews the lease, fetches delivery notifications, and detects rolled-back writes."""

    def __init__(self, storage: Storage, leader: Leader, receipts: ReceiptRegistry) -> None:
        self._storage, self._leader, self._receipts = storage, leader, receipts
        self.pending_writes: list[TransactionalWrite] = []
        self._next_maintenance_at = time.monotonic() + _IDLE_POLL_SECONDS
        self._next_upgrade_at = 0.0
        self._upgrade_outbox()

    def track_write(self, write: TransactionalWrite) -> None:
        self.pending_writes.append(write)
        self._receipts.monitor_wakeup.set()

    def run(self) -> None:
        close_event, wakeup = self._leader.close_event, self._receipts.monitor_wakeup
        while not close_event.is_set():
            wakeup.clear()
            has_waiters = self._receipts.has_waiters(is_resolved=False)
            try:
                self._poll_storage(has_waiters)
            except Exception as error:
                self._leader.handle_error(error)
                close_event.wait(_IDLE_POLL_SECONDS)
            if has_waiters or self.pending_writes:
                # Poll less often after an error, since no row is sent during an outage.
                close_event.wait(0.1 if self._receipts.last_error else _ACTIVE_POLL_SECONDS)
            else:
                wakeup.wait(_IDLE_POLL_SECONDS)

    def _poll_storage(self, has_waiters: bool) -> None:
        if is_maintenance_due := time.monotonic() > self._next_maintenance_at:
            self._next_maintenance_at = time.monotonic() + _IDLE_POLL_SECONDS
            if self._leader.is_leading:
                self._storage.renew_lease()
            self._upgrade_outbox()
            # Caller-supplied connections also append to the WAL.
            self._storage.database.checkpoint_wal()
        if is_maintenance_due or (has_waiters and not self._leader.is_leading):
            self._receipts.resolve_receipts(self._storage.take_notifications())
        # Poll `pending_writes`, because SQLAlchemy's commit event fires before COMMIT has a result.
        for write in [write for write in self.pending_writes[:] if write.has_ended()]:
            self._leader.wakeup.set()
            self._check_rollback(write)
            self.pending_writes.remove(write)

    def _upgrade_outbox(self) -> None:
        if time.monotonic() >= self._next_upgrade_at:
            is_upgraded = self._storage.ensure_replica_identity()
            delay = math.inf if is_upgraded else UPGRADE_RETRY_SECONDS
            self._next_upgrade_at = time.monotonic() + delay

    def _check_rollback(self, write: TransactionalWrite) -> None:
        """Rejects the receipts of `write` if its last row is neither stored nor resolved.

        Such a row indicates that the transaction was rolled back.
        """
        BEFORE_ROLLBACK_CHECK.trigger()
        receipts = self._receipts
        with receipts.delivery_lock:
            if self._storage.has_row(write.submission_ids[-1], write.first_sequence):
                return
            receipts.resolve_receipts(self._storage.take_notifications())
            if not receipts.is_resolved(write.last_receipt):
                cause = "the transaction that stored this decision was rolled back"
                receipts.resolve_receipts(
                    (submission_id, cause) for submission_id in write.submission_ids
                )
