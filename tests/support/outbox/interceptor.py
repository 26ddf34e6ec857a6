"""Wraps the real storage and transport to block before and after each step until released."""

from queue import Queue

from orderlane.schemas.errors import NonRetriableError, SendError, StorageError
from orderlane.streams.producer import session
from orderlane.streams.producer.outbox.leader import Leader
from orderlane.streams.producer.outbox.storage import Storage
from orderlane.streams.producer.outbox.transport import Transport

from .helpers import get_row_operation_id, send_with_errors

LEADER_EXITED = "ended"


class InterceptedCall:
    def __init__(self, step, rows):
        self.step, self.operation_ids = step, [get_row_operation_id(row) for row in rows]
        self.timing = "before"
        self.success_flags = Queue()


class StepInterceptor:
    """Intercepts the steps of the next client that is created."""

    def __init__(self, patch, result_kinds):
        self.writer_calls, self.leader_calls = Queue(), Queue()
        self.sent, self.hook_calls = [], []
        self._result_kinds, self._calls, self._is_released = result_kinds, [], False
        intercept_step, send, leader_calls = (
            self._intercept_step,
            self._send_rows,
            self.leader_calls,
        )

        class InterceptedStorage(Storage):
            def insert_rows(self, rows):
                return intercept_step("write", rows, super().insert_rows, rows)

            # `poll_status` is also intercepted, so that an idle leader yields control and no test
            # has to sleep.
            def poll_status(self, lanes):
                return intercept_step("poll", [], super().poll_status, lanes)

            def read_batch(self, lanes):
                return intercept_step("read", [], super().read_batch, lanes)

            def mark_rows(self, row_results):
                return intercept_step(
                    "mark", [row for row, _ in row_results], super().mark_rows, row_results
                )

            def remove_marked(self, rows):
                return intercept_step("remove", rows, super().remove_marked, rows)

        class InterceptedTransport(Transport):
            def send(self, rows):
                return intercept_step("send", rows, send, super().send, rows)

        class ObservedLeader(Leader):
            def run(self):
                super().run()
                leader_calls.put(LEADER_EXITED)

        patch.setattr(session, "Storage", InterceptedStorage)
        patch.setattr(session, "Transport", InterceptedTransport)
        patch.setattr(session, "Leader", ObservedLeader)

    def should_retry(self, error, count):
        self.hook_calls.append(operation_id := str(error))
        if self._result_kinds[operation_id] == "hook raises":
            raise LookupError(operation_id)
        return "yes"

    def release_all(self):
        """Unblocks all calls for shutdown: blocked and later calls fail."""
        self._is_released = True
        for call in self._calls:
            call.success_flags.put(False)

    def _intercept_step(self, step, rows, function, *arguments):
        self._calls.append(call := InterceptedCall(step, rows))
        self._wait_for_release(call)
        result = function(*arguments)
        call.timing = "after"
        self._wait_for_release(call)
        return result

    def _wait_for_release(self, call):
        (self.writer_calls if call.step == "write" else self.leader_calls).put(call)
        if self._is_released or not call.success_flags.get():
            raise StorageError(f"the {call.step} failed")

    def _send_rows(self, send, rows):
        def send_and_record(rows):
            results = send(rows)
            self.sent += [get_row_operation_id(row) for row in rows]
            return results

        return send_with_errors(send_and_record, rows, self._get_error)

    def _get_error(self, operation_id):
        if self._result_kinds[operation_id] == "sent":
            return None
        return (
            NonRetriableError if self._result_kinds[operation_id] == "non-retriable" else SendError
        )(operation_id)
