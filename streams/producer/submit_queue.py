"""Runs a client's asynchronous submissions on one thread, and groups them into shared commits."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from copy import copy
from itertools import islice
from threading import Lock

from ..runtime.threads import create_running_future, start_thread
from .outbox.storage import MAX_BATCH_BYTES
from .receipts import Receipt
from .validation import EncodedDecision

type Validate = Callable[[], list[EncodedDecision]]
type Submission = Future[list[Receipt]]


class SubmitQueue:
    """Stores submissions in call order. The thread exists only while the queue has work.

    Validation also runs on that thread, because it can read a custom currency from Kafka.
    """

    def __init__(self, store: Callable[[list[EncodedDecision]], list[Receipt]]) -> None:
        self._store = store
        self._lock = Lock()
        self._queue: deque[tuple[Validate, Submission]] = deque()
        self._worker: Future[None] | None = None

    def enqueue_submission(self, validate: Validate) -> Submission:
        submission: Submission = create_running_future()
        with self._lock:
            self._worker = self._worker or start_thread("orderlane-submitter", self._drain_queue)
            self._queue.append((validate, submission))
        return submission

    def wait_until_stored(self, timeout: float | None = None) -> None:
        """Waits up to `timeout` seconds for the submissions enqueued so far, but no later ones."""
        with self._lock:
            if not self._worker:
                return
            # An empty submission completes after every earlier submission.
            marker: Submission = create_running_future()
            self._queue.append((list, marker))
        wait([marker], timeout)

    def _drain_queue(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._worker = None
                    return
            if group := self._validate_group():
                self._store_group(group)

    def _validate_group(self) -> dict[Submission, list[EncodedDecision]]:
        """Dequeues one commit's submissions. An invalid submission fails only its own caller."""
        group, byte_count = {}, 0
        for _ in range(len(self._queue)):
            validate, submission = self._queue.popleft()
            try:
                group[submission] = records = validate()
            except BaseException as error:
                submission.set_exception(error)
                continue
            byte_count += sum(len(value) for _, value, _ in records)
            if byte_count > MAX_BATCH_BYTES:
                break
        return group

    def _store_group(self, group: dict[Submission, list[EncodedDecision]]) -> None:
        try:
            receipts = iter(self._store([*records for records in group.values()]))
        except Exception as error:
            for submission in group:
                submission.set_exception(copy(error))
        else:
            for submission, records in group.items():
                submission.set_result(list(islice(receipts, len(records))))
