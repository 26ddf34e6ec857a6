"""Runs a real client and the model through one seeded schedule, comparing after each step."""

import random
import secrets
from concurrent.futures import ThreadPoolExecutor

from orderlane.streams import Client, Outbox
from orderlane.streams.producer.outbox import leader
from tests.support.decisions import build_decision

from .helpers import read_logged_ids
from .interceptor import LEADER_EXITED, StepInterceptor
from .model import RESULT_KINDS, SENT, OutboxModel

_TIMEOUT_SECONDS = 60
"""A timeout raises `queue.Empty`, so a hang is never mistaken for a failed assertion."""
_MAX_STEPS = 1000


class LockstepRunner:
    def __init__(self, ns, settings, patch, seed, result_kind, *, is_mixed=False):
        """Assigns `result_kind` to the second of six rows, and random kinds to the rest if
        `is_mixed`.
        """
        self._ns, self._settings, self._patch = ns, settings, patch
        self._random = rng = random.Random(seed)
        self._prefix = prefix = secrets.token_hex(4)
        self._unsubmitted = operation_ids = [f"{prefix}-{index}" for index in range(6)]
        self._target = operation_ids[1]
        self._lanes = {operation_id: prefix + rng.choice("aab") for operation_id in operation_ids}
        self._result_kinds = {
            operation_id: rng.choice([SENT, *RESULT_KINDS]) if is_mixed else SENT
            for operation_id in operation_ids
        }
        self._result_kinds[self._target] = result_kind
        self._model = OutboxModel(self._lanes, self._result_kinds)
        self._sent, self._hook_calls = [], []
        patch.setattr(leader, "IDLE_POLL_SECONDS", 0.001)

    def run(self, *faults):
        """Runs one client per fault, then a fault-free client.

        Each fault is a (step, "before" or "after") pair.
        """
        start = self._ns.cluster.get_end_offsets(
            self._settings.decisions_topic, self._ns.partitions
        )
        with Outbox(self._settings) as self._outbox:
            for fault in (*faults, None):
                self._run_client(fault)
        assert not self._model.stored
        assert read_logged_ids(self._ns, self._prefix, start) == self._model.sent

    def _run_client(self, fault):
        self._fault = fault
        self._model.restart()
        self._interceptor = interceptor = StepInterceptor(self._patch, self._result_kinds)
        interceptor.sent, interceptor.hook_calls = self._sent, self._hook_calls
        self._client = Client(self._settings, should_retry=interceptor.should_retry)
        self._submits, self._write = {}, None
        with ThreadPoolExecutor(1) as self._pool:
            try:
                self._wait_for_leader()
                for _ in range(_MAX_STEPS):
                    self._assert_matches_model()
                    if not (actions := self._get_enabled_actions()):
                        break
                    self._random.choice(actions)()
                assert not actions, "the leader is idle with pending rows"
                assert self._fault is None, "the fault was never reached"
            finally:
                interceptor.release_all()
                self._client.close(0)

    def _get_enabled_actions(self):
        actions = []
        if self._write:
            actions.append(self._advance_write)
        elif self._unsubmitted:
            actions.append(self._submit_next)
        if self._call is not LEADER_EXITED and (
            actions or self._model.stored or self._call.step != "poll"
        ):
            # The leader runs more steps per row than the writer.
            actions += [self._advance_leader] * 2
        return actions

    def _submit_next(self):
        operation_id, writer = self._unsubmitted.pop(0), self._interceptor.writer_calls
        row = build_decision(
            "F-SUBMIT", operation_id, self._lanes[operation_id], operation_id=operation_id
        )
        self._submits[operation_id] = future = self._pool.submit(self._client.submit, row)
        future.add_done_callback(lambda _: writer.put(None))
        if call := writer.get(timeout=_TIMEOUT_SECONDS):
            self._model.assert_step_allowed("write", call.operation_ids)
        else:
            self._model.reject_submit(operation_id)
        self._write = call

    def _advance_write(self):
        self._release_call(self._write)
        self._write = self._interceptor.writer_calls.get(timeout=_TIMEOUT_SECONDS)

    def _advance_leader(self):
        self._release_call(self._call)
        self._wait_for_leader()

    def _wait_for_leader(self):
        self._call = call = self._interceptor.leader_calls.get(timeout=_TIMEOUT_SECONDS)
        if call is LEADER_EXITED:
            assert self._model.is_stopped, "the leader stopped without a storage failure"
        elif call.timing == "before":
            self._model.assert_step_allowed(call.step, call.operation_ids)

    def _release_call(self, call):
        affected_rows = self._model.stored if call.step == "read" else call.operation_ids
        if should_fail := (call.step, call.timing) == self._fault and self._target in affected_rows:
            self._fault = None
            self._model.fail_step(call.step)
        elif call.timing == "before":
            self._model.apply_step(call.step, call.operation_ids)
        else:
            self._model.acknowledge_step(call.step)
        call.success_flags.put(not should_fail)

    def _assert_matches_model(self):
        model, outbox = self._model, self._outbox
        stored_rows = [(row.decision["operation_id"], row.phase) for row in outbox.rows()]
        assert stored_rows == list(model.stored.items()), "the stored rows differ from the model"
        rejected_rows = {
            row.decision["operation_id"]: row.error.split(":")[0] for row in outbox.rejected()
        }
        assert rejected_rows == model.rejected, "the rejected rows differ from the model"
        assert self._sent == model.sent, "the sent rows differ from the model"
        assert self._hook_calls == model.hook_calls, "the should_retry calls differ from the model"
        caller_results = {
            operation_id: _get_caller_result(future)
            for operation_id, future in self._submits.items()
            if future.done()
        }
        assert caller_results == model.caller_results, "caller results differ from the model"
        submit_error = _get_error_name(self._client.submit_all, [])
        assert submit_error == ("StorageError" if model.is_stopped else None), (
            "the result of submit differs from the model"
        )


def _get_caller_result(submit):
    if error := submit.exception():
        return f"submit raised {type(error).__name__}"
    return _get_error_name(submit.result().sent, 0) or SENT


def _get_error_name(function, argument):
    try:
        function(argument)
    except Exception as error:
        return type(error).__name__
    return None
