"""Checks the client against a model of its invariants, and the model against injected bugs."""

import random
from itertools import product

import pytest
from msgspec.structs import replace

from orderlane.schemas.errors import StorageError
from orderlane.streams.producer.outbox import leader
from orderlane.streams.producer.outbox.commits import GroupCommitter
from orderlane.streams.producer.outbox.storage import Storage
from orderlane.streams.producer.receipts import ReceiptRegistry
from tests.support.outbox.lockstep import LockstepRunner
from tests.support.outbox.model import RESULT_KINDS
from tests.support.outbox.sql import on_both_databases, on_postgresql

pytestmark = pytest.mark.single_server

FAULTS = list(product(["write", "read", "mark", "remove"], ["before", "after"]))


@pytest.fixture
def create_runner(shared_ns, settings, monkeypatch):
    return lambda *case, **options: LockstepRunner(
        shared_ns, settings, monkeypatch, *case, **options
    )


@pytest.mark.parametrize("fault", FAULTS, ids="-".join)
@pytest.mark.parametrize(
    "result_kind",
    [
        pytest.param(kind, marks=pytest.mark.slow if index >= 2 else ())
        for index, kind in enumerate(RESULT_KINDS)
    ],
)
def test_invariants_hold_after_every_step_for_each_storage_fault(create_runner, result_kind, fault):
    create_runner(f"{result_kind} {fault}", result_kind).run(fault)


@on_postgresql
@pytest.mark.parametrize(
    ("result_kind", "fault"),
    list(zip(RESULT_KINDS, [FAULTS[1], *FAULTS[4:7]], strict=True)),
    ids=str,
)
def test_invariants_hold_on_postgresql(create_runner, result_kind, fault):
    create_runner(1, result_kind).run(fault)


@pytest.mark.parametrize("timing", ["before", "after"])
def test_a_restarted_client_stops_if_it_cannot_remove_marked_rows(create_runner, timing):
    create_runner(2, "non-retriable").run(("mark", "after"), ("remove", timing))


@pytest.mark.slow
@on_both_databases
@pytest.mark.parametrize("seed", range(30))
def test_invariants_hold_with_mixed_send_results(create_runner, seed):
    rng = random.Random(seed)
    create_runner(seed, rng.choice(RESULT_KINDS), is_mixed=True).run(rng.choice(FAULTS))


def propagate_hook_errors(patch, sessions):
    patch.setattr(
        leader, "get_final_error", lambda should_retry, *arguments: should_retry(*arguments)
    )


def send_unacknowledged_rows(patch, sessions):
    patch.setattr(GroupCommitter, "get_first_unacknowledged_id", lambda _: None)


def report_errors_to_queued_callers(patch, sessions):
    resolve_receipts = ReceiptRegistry.resolve_receipts

    def settle_queued_rows(receipts, results):
        resolve_receipts(receipts, results := list(results))
        for error in (result for _, result in results if isinstance(result, Exception)):
            rows = Storage.read_batch(sessions[-1].storage, [])
            resolve_receipts(receipts, [(row.submission_id, error) for row in rows])

    patch.setattr(ReceiptRegistry, "resolve_receipts", settle_queued_rows)


def retry_after_storage_failure(patch, sessions):
    set_last_error = ReceiptRegistry.set_last_error

    def set_error_and_retry(receipts, error):
        set_last_error(receipts, error)
        session = sessions[-1]
        is_fatal = isinstance(error, StorageError) and error is session.leader.failure
        if is_fatal and not session.leader.close_event.is_set():
            session.storage.remove_marked(Storage.read_batch(session.storage, []))

    patch.setattr(ReceiptRegistry, "set_last_error", set_error_and_retry)


def send_marked_rows(patch, sessions):
    read_batch = Storage.read_batch

    def read_without_marks(*arguments):
        return [replace(row, phase=None) for row in read_batch(*arguments)]

    patch.setattr(Storage, "read_batch", read_without_marks)


@pytest.mark.parametrize(
    ("inject_bug", "result_kind", "fault", "expected_message"),
    [
        (propagate_hook_errors, "hook raises", None, "stopped without a storage failure"),
        (send_unacknowledged_rows, "sent", None, "sent before its write was acknowledged"),
        (report_errors_to_queued_callers, "non-retriable", None, "caller results differ"),
        (retry_after_storage_failure, "sent", ("remove", "before"), "continued after a storage"),
        (send_marked_rows, "sent", ("mark", "after"), "a marked row was sent again"),
    ],
)
def test_the_model_detects_an_injected_bug(
    create_runner, monkeypatch, sessions, inject_bug, result_kind, fault, expected_message
):
    inject_bug(monkeypatch, sessions)

    with pytest.raises(AssertionError, match=expected_message):
        for seed in range(10):
            create_runner(seed, result_kind).run(fault)
