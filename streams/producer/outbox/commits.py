"""Implements group commit: threads that submit at the same time share one commit."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from threading import Lock

from ....schemas.errors import StorageError
from .storage import MAX_BATCH_BYTES
from .tables import NewRow


class PendingWrite:
    __slots__ = ("error", "is_done", "rows", "wakeup")

    def __init__(self, rows: list[NewRow]) -> None:
        self.rows = rows
        self.is_done = False
        self.error: Exception | None = None
        self.wakeup = Lock()
        """This lock is released when the write finishes or when its thread must write the group."""
        self.wakeup.acquire()


class GroupCommitter:
    def __init__(self, write: Callable[[list[NewRow]], None]) -> None:
        self._write = write
        self._lock = Lock()
        self.queue: deque[PendingWrite] = deque()
        """The thread at the head of the queue writes the group."""
        self.write_seconds = 0.0
        """The total duration of all finished writes."""

    def commit_rows(self, rows: list[NewRow]) -> None:
        """Writes `rows` atomically, and blocks until they are stored on disk."""
        own_write = PendingWrite(rows)
        try:
            with self._lock:
                self.queue.append(own_write)
                is_head = len(self.queue) == 1
            if not is_head:
                own_write.wakeup.acquire()
            if not own_write.is_done:
                self._write_group()
        finally:
            if not own_write.is_done:
                self._dequeue_write(own_write)
        if own_write.error:
            raise copy(own_write.error)

    def get_first_unacknowledged_id(self) -> int | None:
        """Returns the lowest submission id whose write has not returned, or None.

        The row with that submission id may already be visible to other connections.
        """
        with self._lock:
            return min((write.rows[0].submission_id for write in self.queue), default=None)

    def _write_group(self) -> None:
        group: list[PendingWrite] = []
        byte_count = 0
        with self._lock:
            for write in self.queue:
                group.append(write)
                byte_count += sum([row.size for row in write.rows])
                if byte_count > MAX_BATCH_BYTES:
                    break
        error: Exception | None = StorageError("the outbox's group commit was interrupted")
        started_at = time.monotonic()
        try:
            self._write([row for write in group for row in write.rows])
            error = None
        except Exception as failure:
            error = failure
        finally:
            with self._lock:
                self.write_seconds += time.monotonic() - started_at
                for write in group:
                    write.is_done, write.error = True, error
                    with suppress(ValueError):
                        self.queue.remove(write)
                for write in group[1:]:
                    write.wakeup.release()
                self._notify_head()

    def _dequeue_write(self, interrupted_write: PendingWrite) -> None:
        with self._lock, suppress(ValueError):
            index = self.queue.index(interrupted_write)
            del self.queue[index]
            if index == 0:
                self._notify_head()

    def _notify_head(self) -> None:
        if self.queue:
            self.queue[0].wakeup.release()
