"""Sends the decisions of concurrent requests to Kafka together, and matches their outcomes."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import Event

from msgspec.structs import replace

from ...schemas.errors import OrderlaneError
from ...schemas.messages.decision import Decision
from ...schemas.outcome import WAITING, Outcome, decode_outcome
from ..producer.outcome_matcher import ends_wait
from ..producer.sender import Position, Sender
from ..runtime.timeouts import WaitTimeout
from ..settings import Settings
from .feed import FeedRecord
from .problems import Problem

ACKNOWLEDGEMENT_SECONDS = 5
_MIN_SEND_INTERVAL_SECONDS = 0.008
"""A produce request costs the broker and the processor far more than a record in it does."""

log = logging.getLogger("orderlane")


class _Submission:
    """The decisions of one request. Only `records` and `is_abandoned` are read off the loop."""

    def __init__(self, decisions: Sequence[Decision], values: Sequence[bytes]) -> None:
        self.records = [(item.lane, value) for item, value in zip(decisions, values, strict=True)]
        self.outcomes: list[Outcome | None] = [None] * len(decisions)
        self.is_abandoned = False
        self.acknowledged, self.decided = asyncio.Event(), asyncio.Event()
        self.indexes: dict[tuple[int, int], int] = {}
        """Each decision's index by partition and offset, once Kafka has acknowledged them all."""
        self._waiting_indexes: dict[tuple[str | None, ...], list[int]] = {}
        self._undecided_count = len(decisions)
        self._early_outcomes: list[Outcome] = []

    def set_positions(self, positions: list[Position]) -> None:
        """`positions` is empty if Kafka did not acknowledge."""
        self.indexes = {
            (item.partition, item.offset): index for index, item in enumerate(positions)
        }
        self.acknowledged.set()
        for outcome in self._early_outcomes if positions else ():
            self.add_outcome(outcome)

    def add_outcome(self, outcome: Outcome) -> None:
        """Records `outcome` for each decision from which it results."""
        if not self.indexes:  # An outcome can be read before the acknowledgement.
            self._early_outcomes.append(outcome)
            return
        key = outcome.tenant, outcome.lane, outcome.operation_id
        if (index := self.indexes.get((outcome.partition, outcome.offset))) is not None:
            self._set_outcome(index, outcome)
            if outcome.status == WAITING:
                self._waiting_indexes.setdefault(key, []).append(index)
        # The final outcome of a waiting operation's duplicate has the original's offset.
        if key in self._waiting_indexes and ends_wait(outcome):
            for index in self._waiting_indexes.pop(key):
                self._set_outcome(index, replace(outcome, duplicate=True))

    def _set_outcome(self, index: int, outcome: Outcome) -> None:
        if (current := self.outcomes[index]) is None or current.status == WAITING:
            self.outcomes[index] = outcome
            self._undecided_count -= outcome.status != WAITING
            if not self._undecided_count:
                self.decided.set()


class Submitter:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._sender: Sender | None = self._create_sender()
        self._queue = SimpleQueue[_Submission]()
        self._waiters: dict[str | None, set[_Submission]] = {}
        """The submissions in progress, by each of their operation ids."""

    async def submit_decisions(
        self, decisions: Sequence[Decision], values: Sequence[bytes], wait_seconds: float
    ) -> list[Outcome | None]:
        """Returns each decision's latest outcome within `wait_seconds`, or None if it has none.

        Raises a 503 `Problem` unless Kafka acknowledges every decision.
        """
        submission, now = _Submission(decisions, values), asyncio.get_running_loop().time()
        operation_ids = {decision.operation_id for decision in decisions}
        for operation_id in operation_ids:
            self._waiters.setdefault(operation_id, set()).add(submission)
        self._queue.put(submission)
        try:
            await _wait_until(submission.acknowledged, now + ACKNOWLEDGEMENT_SECONDS)
            if not submission.indexes:
                raise create_unacknowledged()
            await _wait_until(submission.decided, now + wait_seconds)
            return submission.outcomes
        finally:
            submission.is_abandoned = True
            for operation_id in operation_ids:
                self._waiters[operation_id].remove(submission)
                if not self._waiters[operation_id]:
                    del self._waiters[operation_id]

    def match_records(self, _: int, records: list[FeedRecord]) -> None:
        for head, message in records:
            if waiters := self._waiters.get(head.operation_id):
                outcome = decode_outcome(message.value(), self._settings.namespace)
                for submission in waiters:
                    submission.add_outcome(outcome)

    def end_waits(self, *, include_acknowledgements: bool = False) -> None:
        """Makes each request respond as soon as Kafka has its decisions, as at shutdown.

        With `include_acknowledgements`, an unacknowledged request gets 503 immediately.
        """
        for submission in set().union(*self._waiters.values()):
            submission.decided.set()
            if include_acknowledgements:
                submission.acknowledged.set()

    def run(self, loop: asyncio.AbstractEventLoop, stop: Event) -> None:
        """Sends the queued submissions in groups, until `stop` is set."""
        while not stop.is_set():
            if group := self._take_group():
                next_send_at = time.monotonic() + _MIN_SEND_INTERVAL_SECONDS
                positions = self._send_group(group)
                with suppress(RuntimeError):  # The loop is closed.
                    loop.call_soon_threadsafe(_distribute_positions, group, positions)
                time.sleep(max(next_send_at - time.monotonic(), 0))
        self._discard_sender()

    def _take_group(self) -> list[_Submission]:
        try:
            group = [self._queue.get(timeout=0.1)]
        except Empty:
            return []
        group += [self._queue.get() for _ in range(self._queue.qsize())]
        return [submission for submission in group if not submission.is_abandoned]

    def _send_group(self, group: list[_Submission]) -> list[Position]:
        try:
            sender = self._sender = self._sender or self._create_sender()
            sender.enqueue(record for submission in group for record in submission.records)
            sender.flush()
            return [position for position in sender.take_positions() if position]
        except OrderlaneError as error:
            log.warning("cannot send the decisions of %d requests: %s", len(group), error)
            self._discard_sender()
            return []

    def _create_sender(self) -> Sender:
        timeout = WaitTimeout(seconds=ACKNOWLEDGEMENT_SECONDS)
        return Sender(self._settings, timeout, track_offsets=True)

    def _discard_sender(self) -> None:
        if self._sender:
            self._sender.abandon()
        self._sender = None


def create_unacknowledged() -> Problem:
    detail = "Kafka did not acknowledge, so the result is not known. Retry with the same id."
    return Problem(503, "not_known_yet", detail)


def _distribute_positions(group: list[_Submission], positions: list[Position]) -> None:
    start = 0
    for submission in group:
        end = start + len(submission.records)
        submission.set_positions(positions[start:end])
        start = end


async def _wait_until(event: asyncio.Event, deadline: float) -> None:
    timer = asyncio.get_running_loop().call_at(deadline, event.set)
    try:
        await event.wait()
    finally:
        timer.cancel()
