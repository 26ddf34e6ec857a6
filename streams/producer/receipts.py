"""Defines `Receipt`, which `submit` returns, and resolves receipts from the outcomes topic."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from copy import copy
from operator import attrgetter
from threading import Event, Lock
from typing import Any
from weakref import WeakValueDictionary

from msgspec.structs import replace

from ...schemas.errors import AccessError, NotKnownYet, OrderlaneError, RejectedError
from ...schemas.outcome import DEAD_LETTER, Outcome, decode_outcome, decode_outcome_prefix
from ..kafka.cluster import Cluster
from ..kafka.continuity import ContinuousReader
from ..runtime.timeouts import DEFAULT_INACTIVITY_SECONDS
from ..settings import Settings
from .forks import PipeEvent
from .outcome_matcher import OutcomeMatcher
from .sender import Position

_MAX_UNIDENTIFIED_OUTCOMES = 1000
CONSUMER_IDLE_TIMEOUT_SECONDS = 30
"""The consumer stays open for this duration after the last wait, for reuse by the next wait."""

log = logging.getLogger("orderlane")


class _Outcomes(list[Outcome]):
    """Holds one operation id's outcomes, which can arrive before the record's offset is known."""

    __slots__ = ("__weakref__",)


class _Waiter:
    def __init__(self, receipt: Receipt, needs_outcome: bool) -> None:
        self.receipt, self.needs_outcome = receipt, needs_outcome
        self.future: Future[None] = Future()
        self.future.set_running_or_notify_cancel()


class Receipt:
    """Tracks a stored decision. A wait that times out raises `NotKnownYet`, and can be repeated.

    `await receipt` is equivalent to `await receipt.outcome_async()`.
    """

    __slots__ = ("__weakref__", "_delivery_result", "_outcomes", "_registry", "operation_id")

    def __init__(self, registry: ReceiptRegistry, operation_id: str, outcomes: _Outcomes) -> None:
        self.operation_id = operation_id
        self._registry, self._outcomes = registry, outcomes
        self._delivery_result: Position | Exception | None = None

    def __repr__(self) -> str:
        return f"Receipt({self.operation_id!r})"

    def __await__(self) -> Generator[Any, None, Outcome]:
        return self.outcome_async().__await__()

    def sent(self, timeout: float | None = DEFAULT_INACTIVITY_SECONDS) -> None:
        """Blocks until Kafka acknowledges the decision and its outbox row is deleted.

        If the outbox rejected the row, this method raises the error that caused the rejection.
        """
        if self._delivery_result is None:
            with self._registry.register_waiter(self, needs_outcome=False) as future:
                wait([future], timeout)
        self._require_position()

    def outcome(self, timeout: float | None = DEFAULT_INACTIVITY_SECONDS) -> Outcome:
        """Blocks until the outcome is final or `parked`. A rejection is returned, not raised."""
        with self._registry.register_waiter(self, needs_outcome=True) as future:
            wait([future], timeout)
        return self._require_outcome()

    async def sent_async(self, timeout: float | None = DEFAULT_INACTIVITY_SECONDS) -> None:
        with self._registry.register_waiter(self, needs_outcome=False) as future:
            await asyncio.wait([asyncio.wrap_future(future)], timeout=timeout)
        self._require_position()

    async def outcome_async(self, timeout: float | None = DEFAULT_INACTIVITY_SECONDS) -> Outcome:
        with self._registry.register_waiter(self, needs_outcome=True) as future:
            await asyncio.wait([asyncio.wrap_future(future)], timeout=timeout)
        return self._require_outcome()

    def _require_position(self) -> Position:
        if isinstance(self._delivery_result, Exception):
            raise self._delivery_result.with_traceback(None)
        if self._delivery_result is None:
            raise self._registry.build_not_known_error(
                f"operation {self.operation_id!r} is stored, but its delivery is not confirmed"
            )
        return self._delivery_result

    def _require_outcome(self) -> Outcome:
        if outcome := self._find_outcome(self._require_position()):
            return outcome
        raise self._registry.build_not_known_error(
            f"operation {self.operation_id!r} was sent, but its outcome is not known yet",
            "check in `orderlane status` that a processor is running, and its lag falls",
        )

    def _find_outcome(self, position: Position) -> Outcome | None:
        partition_id = position.partition
        outcomes = [outcome for outcome in self._outcomes if outcome.partition == partition_id]
        outcomes.sort(key=attrgetter("sequence"))
        matcher = OutcomeMatcher([position.offset])
        for _, index, is_duplicate in matcher.match_outcomes(outcomes, outcomes.__getitem__):
            return replace(outcomes[index], duplicate=True) if is_duplicate else outcomes[index]
        return self._registry.unidentified_outcomes.get((partition_id, position.offset))


class ReceiptRegistry:
    """Holds receipts by weak reference, so that discarded receipts are garbage-collected."""

    def __init__(self, subscribe: Callable[[Position], None]) -> None:
        self._subscribe = subscribe
        self._pid = os.getpid()
        self._lock = Lock()
        self._next_submission_id = 1
        self._receipts_by_id = WeakValueDictionary[int, Receipt]()
        self._outcomes_by_operation_id = WeakValueDictionary[str, _Outcomes]()
        self._waiters: dict[str, set[_Waiter]] = {}
        self._is_closed = False
        self.unidentified_outcomes: dict[tuple[int, int], Outcome] = {}
        """Maps partition and offset to the outcome of a dead letter that has no operation id."""
        self.last_error: Exception | None = None
        self.delivery_lock = Lock()
        """The leader holds this lock while marking rows and resolving their receipts, because any
        process may delete a marked row.
        """
        self.monitor_wakeup = PipeEvent()

    def create_receipts(self, operation_ids: list[str]) -> tuple[range, list[Receipt]]:
        with self._lock:
            first_id = self._next_submission_id
            submission_ids = range(first_id, first_id + len(operation_ids))
            self._next_submission_id = submission_ids.stop
            get_outcomes = self._outcomes_by_operation_id.setdefault
            receipts = [Receipt(self, key, get_outcomes(key, _Outcomes())) for key in operation_ids]
            for submission_id, receipt in zip(submission_ids, receipts, strict=True):
                self._receipts_by_id[submission_id] = receipt
        return submission_ids, receipts

    def resolve_receipts(self, results: Iterable[tuple[int, Position | Exception | str]]) -> None:
        with self._lock:
            for submission_id, result in results:
                receipt = self._receipts_by_id.get(submission_id)
                if receipt and receipt._delivery_result is None:
                    delivery_result = RejectedError(result) if isinstance(result, str) else result
                    receipt._delivery_result = delivery_result
                    self._notify_waiters(receipt.operation_id)

    def is_resolved(self, receipt: Receipt) -> bool:
        return receipt._delivery_result is not None

    def receive_outcome(self, operation_id: str, value: bytes, namespace: str) -> None:
        outcomes = self._outcomes_by_operation_id.get(operation_id)
        if outcomes is not None and (outcome := decode_outcome(value, namespace)) not in outcomes:
            with self._lock:
                outcomes.append(outcome)
                self._notify_waiters(operation_id)

    def receive_unidentified_outcome(self, outcome: Outcome) -> None:
        with self._lock:
            self.unidentified_outcomes[outcome.partition, outcome.offset] = outcome
            if len(self.unidentified_outcomes) > _MAX_UNIDENTIFIED_OUTCOMES:
                del self.unidentified_outcomes[next(iter(self.unidentified_outcomes))]
        self.notify_all_waiters()

    def set_last_error(self, error: Exception | None) -> None:
        self.last_error = error
        if isinstance(error, AccessError):
            self.notify_all_waiters()

    def close(self) -> None:
        self._is_closed = True
        self.notify_all_waiters()

    def notify_all_waiters(self) -> None:
        with self._lock:
            for operation_id in self._waiters:
                self._notify_waiters(operation_id)

    def has_waiters(self, *, is_resolved: bool) -> bool:
        """Returns whether the resolved state of any awaited receipt equals `is_resolved`."""
        with self._lock:
            receipts = (waiter.receipt for group in self._waiters.values() for waiter in group)
            return any((item._delivery_result is not None) == is_resolved for item in receipts)

    @contextmanager
    def register_waiter(self, receipt: Receipt, *, needs_outcome: bool) -> Iterator[Future[None]]:
        """Yields a future that completes when the wait ends, for a thread or an event loop."""
        if os.getpid() != self._pid:
            raise NotKnownYet(
                f"{receipt} belongs to process {self._pid}, not process {os.getpid()}"
            )
        waiter, operation_id = _Waiter(receipt, needs_outcome), receipt.operation_id
        with self._lock:
            self._waiters.setdefault(operation_id, set()).add(waiter)
            self._resolve_if_ready(waiter)
        if receipt._delivery_result is None:
            self.monitor_wakeup.set()
        try:
            yield waiter.future
        finally:
            with self._lock:
                self._waiters[operation_id].remove(waiter)
                if not self._waiters[operation_id]:
                    del self._waiters[operation_id]

    def build_not_known_error(self, message: str, hint: str = "") -> NotKnownYet:
        cause = "the client is closed" if self._is_closed else str(self.last_error or hint)
        return NotKnownYet(f"{message}: {cause}" if cause else message)

    def _notify_waiters(self, operation_id: str) -> None:
        for waiter in self._waiters.get(operation_id, ()):
            self._resolve_if_ready(waiter)

    def _resolve_if_ready(self, waiter: _Waiter) -> None:
        receipt, result = waiter.receipt, waiter.receipt._delivery_result
        if waiter.future.done():
            return
        # An AccessError ends the wait early, because retries cannot fix rejected credentials.
        is_done = self._is_closed or (result is None and isinstance(self.last_error, AccessError))
        if isinstance(result, Position) and waiter.needs_outcome and not is_done:
            if not (is_done := receipt._find_outcome(result) is not None):
                self._subscribe(result)
        elif result is not None:
            is_done = True
        if is_done:
            waiter.future.set_result(None)


class OutcomeListener:
    """Reads outcomes for receipts, only on partitions that a caller has waited on."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lock = Lock()
        self._subscribed_offsets: dict[int, int] = {}
        """Maps each partition to the offset from which all outcomes are or will be received."""
        self._pending_starts: dict[int, int] = {}
        self._last_subscribed_at = 0.0
        self.wakeup = PipeEvent()

    def subscribe(self, position: Position) -> None:
        """Ensures that the outcome of the record at `position` is received."""
        partition_id, start_offset = position.partition, position.outcome_start_offset
        with self._lock:
            self._last_subscribed_at = time.monotonic()
            if start_offset < self._subscribed_offsets.get(partition_id, start_offset + 1):
                self._subscribed_offsets[partition_id] = start_offset
                self._pending_starts[partition_id] = start_offset
                self.wakeup.set()

    def run(self, receipts: ReceiptRegistry, close_event: Event) -> None:
        while self.wakeup.wait() and not close_event.is_set():
            try:
                cluster = Cluster(self._settings)
                with ContinuousReader(cluster, self._settings.outcomes_topic) as reader:
                    while not close_event.is_set() and self._is_consumer_needed(receipts):
                        self._read_outcomes(cluster, reader, receipts)
            except OrderlaneError as error:
                log.warning("cannot read outcomes, retrying in 1 s: %s", error)
                receipts.set_last_error(copy(error))  # The traceback references the consumer.
                close_event.wait(1)
            with self._lock:
                self._subscribed_offsets, self._pending_starts = {}, {}
                self.wakeup.clear()
            if close_event.is_set():
                return
            receipts.notify_all_waiters()  # Remaining waiters subscribe again.

    def _is_consumer_needed(self, receipts: ReceiptRegistry) -> bool:
        idle_seconds = time.monotonic() - self._last_subscribed_at
        return idle_seconds < CONSUMER_IDLE_TIMEOUT_SECONDS or receipts.has_waiters(
            is_resolved=True
        )

    def _read_outcomes(
        self, cluster: Cluster, reader: ContinuousReader, receipts: ReceiptRegistry
    ) -> None:
        with self._lock:
            starts, self._pending_starts = self._pending_starts, {}
        if starts:
            # A receipt can be older than a trim, and must not block the other receipts.
            log_starts = cluster.get_start_offsets(reader.topic, starts)
            reader.stop(starts)
            reader.start({key: max(offset, log_starts[key]) for key, offset in starts.items()})
        namespace = self._settings.namespace
        for batch in reader.read(0.02).values():
            for message in batch.messages:
                prefix = decode_outcome_prefix(value := message.value())
                if prefix.operation_id is not None:
                    receipts.receive_outcome(prefix.operation_id, value, namespace)
                elif prefix.status == DEAD_LETTER:
                    receipts.receive_unidentified_outcome(decode_outcome(value, namespace))
