"""A step-by-step reference model of the outbox invariants. It imports no product code.

A row is identified by its operation id, and an error by its type's name.
"""

from itertools import takewhile

PENDING, SENT, UNKNOWN, STORAGE = "pending", "sent", "NotKnownYet", "StorageError"
ERRORS = {
    "non-retriable": "NonRetriableError",
    "hook raises": "LookupError",
    "hook returns invalid value": "TypeError",
}
RESULT_KINDS = [SENT, *ERRORS]


class OutboxModel:
    def __init__(self, lanes, result_kinds):
        """`lanes` maps each row to its lane, and `result_kinds` each row to its send result."""
        self._lanes, self._result_kinds = lanes, result_kinds
        self.stored, self.rejected, self.sent, self.hook_calls = {}, {}, [], []
        self.restart()

    def restart(self):
        self.caller_results = {}
        self.is_stopped = False
        self._writing_id = None
        self._batch = {}

    def assert_step_allowed(self, step, operation_ids):
        """Asserts that the client may now run `step` on the rows in `operation_ids`."""
        if step == "write":
            assert not self.is_stopped, "a stopped client inserted a row"
            [self._writing_id] = operation_ids
            return
        assert not self.is_stopped, "the leader continued after a storage failure"
        ids = [operation_id for operation_id, phase in self.stored.items() if phase != PENDING]
        if step == "send":
            assert not self._batch, "a batch began before the last one was removed"
            assert not set(operation_ids) & set(ids), "a marked row was sent again"
            assert self._writing_id not in operation_ids, (
                "a row was sent before its write was acknowledged"
            )
            acknowledged_ids = takewhile(
                lambda operation_id: operation_id != self._writing_id, self.stored
            )
            assert (
                operation_ids
                == [operation_id for operation_id in acknowledged_ids if operation_id not in ids][
                    : len(operation_ids)
                ]
            )
        elif step == "mark":
            assert sorted(operation_ids) == sorted(self._batch), (
                "the marked rows differ from the batch"
            )
            assert not set(operation_ids) & set(ids), "a row was marked again"
        elif step == "remove":
            assert sorted(operation_ids) == sorted(ids), (
                "the removed rows differ from the marked rows"
            )

    def apply_step(self, step, operation_ids):
        if step == "write":
            self.stored[self._writing_id] = PENDING
        elif step == "send":
            self._send_rows(operation_ids)
        elif step == "mark":
            for operation_id, result in self._batch.items():
                self.stored[operation_id] = (
                    "deletion-pending" if result == SENT else "rejection-pending"
                )
        elif step == "remove":
            for operation_id in operation_ids:
                if self.stored.pop(operation_id) == "rejection-pending":
                    self.rejected[operation_id] = ERRORS[self._result_kinds[operation_id]]

    def acknowledge_step(self, step):
        if step == "write":
            self.caller_results[self._writing_id], self._writing_id = UNKNOWN, None
        elif step == "send":
            self.hook_calls += [
                operation_id
                for operation_id in self._batch
                if self._result_kinds[operation_id].startswith("hook")
            ]
        elif step == "remove":
            self._report_results(SENT)

    def fail_step(self, step):
        """Records a failure. A failed write affects only its caller; a failed read is retried."""
        if step == "write":
            self.caller_results[self._writing_id], self._writing_id = (
                f"submit raised {STORAGE}",
                None,
            )
        elif step in ("mark", "remove"):
            self.is_stopped = True
            self._report_results(STORAGE)

    def reject_submit(self, operation_id):
        assert self.is_stopped, "submit raised without a storage failure"
        self.caller_results[operation_id] = f"submit raised {STORAGE}"

    def _send_rows(self, operation_ids):
        blocked_lanes = set()
        for operation_id in operation_ids:
            if self._lanes[operation_id] not in blocked_lanes:
                self._batch[operation_id] = result = ERRORS.get(
                    self._result_kinds[operation_id], SENT
                )
                if result == SENT:
                    self.sent.append(operation_id)
                else:
                    blocked_lanes.add(self._lanes[operation_id])

    def _report_results(self, result_if_sent):
        for operation_id, result in self._batch.items():
            if self.caller_results.get(operation_id) == UNKNOWN:
                self.caller_results[operation_id] = result_if_sent if result == SENT else result
        self._batch = {}
