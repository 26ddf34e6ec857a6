"""Reads, sends, retries, marks and removes outbox rows, under the leader's lease."""

import logging
import random
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from copy import copy

from msgspec import Struct

from ....schemas.errors import NonRetriableError, OrderlaneError, StorageError
from ....schemas.fault_points import FaultPoint
from ...runtime.timeouts import get_backoff_seconds
from ..forks import PipeEvent
from ..outcome_version import OutcomeVersionError
from ..receipts import ReceiptRegistry
from ..sender import Position
from .commits import GroupCommitter
from .connection import PermanentStorageError
from .pacing import BatchPacer
from .storage import HeldLanes, Storage
from .tables import Row, RowKey
from .transport import SendResult, Transport

IDLE_POLL_SECONDS = 0.5
_HANDOVER_POLL_SECONDS = 0.01
WARNING_INTERVAL_SECONDS = 60
_HELD_RETRY_SECONDS = 2

BEFORE_STOP = FaultPoint[[]]()

type RowResult = tuple[Row, Position | Exception]
type RowFailure = tuple[Row, Exception]
type ShouldRetry = Callable[[Exception, int], bool | None]

log = logging.getLogger("orderlane")


class Leader:
    """Runs the sending thread. Only the process that holds the lease sends rows."""

    def __init__(
        self,
        storage: Storage,
        transport: Transport,
        retries: RetryScheduler,
        committer: GroupCommitter,
        receipts: ReceiptRegistry,
    ) -> None:
        self._storage, self._transport, self._retries = storage, transport, retries
        self._committer, self._receipts = committer, receipts
        self.wakeup, self.close_event = PipeEvent(), PipeEvent()
        self.pacer = BatchPacer(committer, receipts)
        self.is_leading = False
        self.failure: Exception | None = None
        """After `failure` is set, the client neither sends nor accepts decisions."""
        self._is_outage = self._is_unreachable = False
        self._fast_poll_until = self._next_warning_at = 0.0
        self._storage_outage: StorageError | None = None

    def run(self) -> None:
        try:
            self.wakeup.wait(IDLE_POLL_SECONDS)
            while not (self.close_event.is_set() or self.failure):
                if self.wakeup.is_set():
                    self.wakeup.clear()
                    self._fast_poll_until = time.monotonic() + IDLE_POLL_SECONDS
                self._poll_outbox()
        except Exception as error:
            self._stop_client(error)
        finally:
            self._transport.close()
            self._storage.batch_connection.close()

    def handle_error(self, error: Exception) -> None:
        """Reports an outage of the outbox's database. Any other error stops the client."""
        if isinstance(error, StorageError) and not isinstance(error, PermanentStorageError):
            if not self.close_event.is_set():
                self._storage_outage = error
                self._report_error(error)
        elif not self.failure:
            self._stop_client(error)

    def _deliver_batch(self, rows: Sequence[Row]) -> None:
        """Sends, marks and removes `rows`, in that order. A crash between steps loses no row."""
        if not (results := self._send_batch(rows)):
            return
        with self._receipts.delivery_lock:
            try:
                # 1. Once the rows are marked, a restart does not resend them.
                marks = [
                    (row, result if isinstance(result, Position) else _format_error(result))
                    for row, result in results
                ]
                if not self._storage.mark_rows(marks):
                    self.is_leading = False
                    return
                # 2. Remove the rows before starting the next batch or resolving their receipts.
                self._storage.remove_marked([row for row, _ in results])
            except StorageError as error:
                self._stop_client(error)
                results = [
                    (row, result if isinstance(result, Exception) else error)
                    for row, result in results
                ]
            submitter = self._storage.submitter
            self._receipts.resolve_receipts(
                (row.submission_id, result) for row, result in results if row.submitter == submitter
            )

    def _poll_outbox(self) -> None:
        try:
            self._refresh_retries()
            if self._is_outage and self._retries.get_seconds_until_retry():
                has_work = is_lease_available = False
            else:
                blocked_lanes = self._retries.get_blocked_lanes()
                has_work, is_lease_available = self._storage.poll_status(blocked_lanes)
            if has_work and is_lease_available and self._storage.acquire_lease():
                self._run_as_leader()
        except StorageError as error:
            # No row has an unknown delivery result, so retrying is safe.
            self.handle_error(error)
            self.close_event.wait(IDLE_POLL_SECONDS)
            return
        if self._storage_outage and self._receipts.last_error is self._storage_outage:
            self._receipts.set_last_error(self.failure)
        if has_work and not is_lease_available and time.monotonic() < self._fast_poll_until:
            # The current leader may release the lease before reading this process's new rows.
            self.close_event.wait(_HANDOVER_POLL_SECONDS)
        elif not self.failure:
            if (delay := self._retries.get_seconds_until_retry()) is not None:
                delay = max(min(delay, IDLE_POLL_SECONDS), 0.05)
            self.wakeup.wait(delay or IDLE_POLL_SECONDS)

    def _run_as_leader(self) -> None:
        self.is_leading = True
        try:
            while self.is_leading and not (self.close_event.is_set() or self.failure):
                self.pacer.start_interval()
                rows = self._storage.read_batch(self._retries.get_blocked_lanes())
                if marked_rows := [row for row in rows if row.phase]:
                    self._remove_marked(marked_rows)
                    continue
                if not (rows := self._filter_acknowledged(rows)):
                    break
                self._deliver_batch(rows)
                if self._is_outage:
                    break
                self.pacer.wait_for_interval(len(rows))
                if self.pacer.is_saturated() and not self.close_event.is_set():
                    self._storage.batch_connection.reserve_dedicated()
        finally:
            self.is_leading = False
            last_error = self._receipts.last_error
            try:
                self._storage.release_lease(_format_error(last_error) if last_error else None)
            except StorageError as error:  # An unreleased lease expires.
                self.handle_error(error)

    def _filter_acknowledged(self, rows: list[Row]) -> list[Row]:
        """Returns the rows that precede the first row whose `submit` can still raise."""
        if (first_id := self._committer.get_first_unacknowledged_id()) is None:
            return rows
        for index, row in enumerate(rows):
            if row.submission_id >= first_id and row.submitter == self._storage.submitter:
                return rows[:index]
        return rows

    def _send_batch(self, rows: Sequence[Row]) -> list[RowResult]:
        """Returns the sent and the rejected rows. A lane's first failure blocks its later rows."""
        send_results: Sequence[SendResult]
        try:
            send_results, self._is_outage = self._transport.send(rows), False
        except StorageError:
            raise  # The outbox failed, not the send, so should_retry must not reject the rows.
        except OrderlaneError as error:
            # Copy `error` to omit its traceback, which references Kafka clients that a forked
            # child cannot free.
            send_results, self._is_outage = [copy(error)] * len(rows), True
        row_results: list[RowResult] = []
        failures_by_lane: dict[str, RowFailure] = {}
        for row, result in zip(rows, send_results, strict=True):
            if isinstance(result, Position):
                row_results.append((row, result))
            elif result is not None:
                failures_by_lane.setdefault(row.lane, (row, result))
        if failures_by_lane:
            self._report_error(next(iter(failures_by_lane.values()))[1])
        elif not self._retries.get_blocked_lanes():
            self._receipts.set_last_error(None)
        if rejections := self._retries.record_failures(failures_by_lane.values()):
            self.wakeup.set()  # The lanes of the rejected rows are no longer blocked.
            cause = _format_error(rejections[0][1])
            log.error("the outbox rejected %d decisions: %s", len(rejections), cause)
        return [*row_results, *rejections]

    def _remove_marked(self, marked_rows: Sequence[Row]) -> None:
        """Removes rows that a previous leader marked but did not remove."""
        try:
            self._storage.remove_marked(marked_rows)
        except StorageError as error:
            self._stop_client(error)

    def _refresh_retries(self) -> None:
        if keys := self._retries.get_keys():
            self._retries.retain_keys(self._storage.find_existing_keys(keys))
            if not self._retries.get_keys():
                # If another process keeps the lease, a stale AccessError would end every wait.
                self._receipts.set_last_error(None)
        if not self._retries.get_keys():
            self._is_outage = self._is_unreachable = False
        elif not self._transport.is_reachable():
            self._is_unreachable = True
            self.close_event.wait(0.1)
        elif self._is_unreachable:
            self._is_unreachable = False
            self._retries.reset_backoff()

    def _report_error(self, error: Exception) -> None:
        if self.failure:
            return
        now = time.monotonic()
        if type(error) is not type(self._receipts.last_error) or now > self._next_warning_at:
            self._next_warning_at = now + WARNING_INTERVAL_SECONDS
            log.warning("cannot send the outbox's decisions, retrying: %s", error)
        self._receipts.set_last_error(error)

    def _stop_client(self, error: Exception) -> None:
        BEFORE_STOP.trigger()
        self.failure = error
        self._receipts.set_last_error(error)
        if not self.close_event.is_set():
            message = "the client stopped after a fatal error; create a new Client to resume: %s"
            log.error(message, error)


def _format_error(error: Exception) -> str:
    # Sanitize `text`: an error from `should_retry` can contain any characters, and the client
    # would stop if the database rejected them.
    text = type(error).__name__
    with suppress(Exception):
        text = f"{text}: {error}"[:1000]
    return text.replace("\0", " ").encode(errors="replace").decode()


class _RetryState(Struct):
    key: RowKey
    attempt_count: int = 0
    backoff_step: int = 0
    due_at: float = 0
    is_held: bool = False
    """Whether the row waits for the outcome version to be raised."""


class RetryScheduler:
    """Tracks the backoff of each lane whose first row failed."""

    def __init__(self, should_retry: ShouldRetry | None) -> None:
        self._should_retry = should_retry
        self._states_by_lane: dict[str, _RetryState] = {}
        self._random = random.SystemRandom()

    def record_failures(self, failures: Collection[RowFailure]) -> list[RowFailure]:
        """Schedules retries for `failures`, which has the first failed row of each lane.

        Returns the rows to reject, each with its error.
        """
        # Share one jitter value, so that lanes that failed together are retried together.
        jitter, rejections = self._random.random(), []
        for row, error in failures:
            state = self._states_by_lane.pop(row.lane, None)
            if isinstance(error, OutcomeVersionError):
                # No send was attempted, so `should_retry` has no failure to count.
                due_at = time.monotonic() + _HELD_RETRY_SECONDS
                self._states_by_lane[row.lane] = _RetryState(row.key, due_at=due_at, is_held=True)
                continue
            if state is None or state.key != row.key or state.is_held:
                state = _RetryState(row.key)
            state.attempt_count += 1
            state.backoff_step += 1
            if final_error := get_final_error(self._should_retry, error, state.attempt_count):
                rejections.append((row, final_error))
            else:
                state.due_at = time.monotonic() + get_backoff_seconds(state.backoff_step, jitter)
                self._states_by_lane[row.lane] = state
        return rejections

    def get_blocked_lanes(self) -> list[str]:
        now, states = time.monotonic(), self._states_by_lane
        lanes = [lane for lane, state in states.items() if state.due_at > now]
        return HeldLanes(lanes) if any(states[lane].is_held for lane in lanes) else lanes

    def get_seconds_until_retry(self) -> float | None:
        """Returns the time until the earliest retry, or None if no row is retrying."""
        due_at = min((state.due_at for state in self._states_by_lane.values()), default=None)
        return None if due_at is None else max(due_at - time.monotonic(), 0)

    def get_keys(self) -> list[RowKey]:
        return [state.key for state in self._states_by_lane.values()]

    def retain_keys(self, keys: Collection[RowKey]) -> None:
        """Drops the retry state of rows not in `keys`, which were sent or removed."""
        states = self._states_by_lane
        self._states_by_lane = {lane: state for lane, state in states.items() if state.key in keys}

    def reset_backoff(self) -> None:
        for state in self._states_by_lane.values():
            state.backoff_step, state.due_at = 0, 0


def get_final_error(
    should_retry: ShouldRetry | None, error: Exception, attempt_count: int
) -> Exception | None:
    """Returns the error with which to reject the row, or None to retry the row."""
    if isinstance(error, NonRetriableError):
        return error
    try:
        result: object = should_retry(error, attempt_count) if should_retry else None
    except Exception as hook_error:
        return hook_error
    except BaseException as hook_error:
        # Wrap `hook_error`: a BaseException would terminate the leader thread, or the caller's
        # thread if re-raised.
        return RuntimeError(f"should_retry raised {hook_error!r:.80}")
    if result is None or result is True:
        return None
    if result is False:
        return error
    return TypeError(f"should_retry returned {result!r:.80}, expected True, False or None")
