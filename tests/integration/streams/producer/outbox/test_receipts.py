"""Receipts wait for a decision's delivery and outcome."""

import asyncio
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from orderlane.schemas.errors import (
    AccessError,
    NonRetriableError,
    NotKnownYet,
    RejectedError,
    SendError,
)
from orderlane.streams import Client
from orderlane.streams.producer import receipts as receipts_module
from tests.support.decisions import build_decision, build_decisions, find_lane_for_partition
from tests.support.deployment import Deployment, wait_until
from tests.support.outbox.helpers import build_unique_orders
from tests.support.outbox.sql import on_both_databases

pytestmark = pytest.mark.single_server


@pytest.fixture(scope="module")
def shared_ns(servers):
    """The namespace has a running processor."""
    with Deployment(servers) as deployment:
        deployment.init()
        with deployment.run_worker_thread():
            yield deployment


def test_each_receipt_returns_its_own_outcome_including_rejections(create_client, lane):
    decisions = [
        message
        for partition in (0, 1)
        for message in build_decisions(
            ["F-SUBMIT", "F-SETTLE"], lane=find_lane_for_partition(partition, prefix=lane)
        )
    ]

    receipts = create_client().submit_all(decisions)

    outcomes = [receipt.outcome() for receipt in reversed(receipts)][::-1]
    assert [outcome.operation_id for outcome in outcomes] == [
        message["operation_id"] for message in decisions
    ]
    assert [outcome.status == "applied" for outcome in outcomes] == [True, False, True, False]


def test_receipts_are_awaitable_and_cancellation_affects_only_one_waiter(
    create_client, send_errors, lane
):
    client, (late_decision, invalid_decision), early_decision = (
        create_client(),
        build_unique_orders(2, lane),
        build_unique_orders(20, lane + "b"),
    )
    send_errors[late_decision["operation_id"]] = SendError("transient error")
    send_errors[invalid_decision["operation_id"]] = NonRetriableError("permanent error")

    async def await_outcomes():
        receipt, rejected_receipt = client.submit_all([late_decision, invalid_decision])
        cancelled_task, live_task = (asyncio.create_task(receipt.outcome_async()) for _ in range(2))
        with pytest.raises(NotKnownYet):
            await receipt.sent_async(0.01)
        cancelled_task.cancel()
        del send_errors[late_decision["operation_id"]]
        with pytest.raises(NonRetriableError):
            await rejected_receipt
        await receipt.sent_async()
        return await asyncio.gather(live_task, *client.submit_all(early_decision))

    outcomes = asyncio.run(await_outcomes())

    assert [outcome.operation_id for outcome in outcomes] == [
        decision["operation_id"] for decision in [late_decision, *early_decision]
    ]


def test_receipts_of_one_operation_id_distinguish_original_duplicate_and_conflict(
    create_client, lane
):
    [first] = build_unique_orders(1, lane)

    receipts = create_client().submit_all([first, first, {**first, "tip": 1}])

    assert [
        (outcome.status == "applied", outcome.duplicate, outcome.reason)
        for outcome in map(get_outcome, receipts)
    ] == [
        (True, False, None),
        (True, True, None),
        (False, False, "operation_conflict"),
    ]


def get_outcome(receipt):
    return receipt.outcome()


def test_a_duplicate_of_a_waiting_operation_gets_its_final_outcome(create_client, lane):
    client = create_client()
    submit, accept, prepare = build_decisions(
        ["F-SUBMIT", "F-MERCHANT-ACCEPT", "F-PREPARE"], lane=lane
    )
    prepare["wait_seconds"] = 600
    _, first = client.submit_all([submit, prepare])
    repeat = create_client().submit(prepare)
    repeat.sent()
    client.submit({**prepare, "action": "F-READY"}).outcome()
    for receipt in first, repeat:
        with pytest.raises(NotKnownYet, match="outcome is not known yet"):
            receipt.outcome(0.2)

    client.submit(accept)

    assert [
        (outcome.status, outcome.duplicate) for outcome in map(get_outcome, (first, repeat))
    ] == [
        ("applied", False),
        ("applied", True),
    ]


def test_an_outcome_is_found_after_the_idle_consumer_was_closed(
    sessions, shared_ns, create_client, lane, monkeypatch
):
    monkeypatch.setattr(receipts_module, "CONSUMER_IDLE_TIMEOUT_SECONDS", 0)
    client = create_client()
    early_receipt = client.submit(build_decision("F-SUBMIT", lane=lane))
    client.submit_all(build_unique_orders(50, lane))[-1].outcome()
    wait_until(lambda: not sessions[0].listener.wakeup.is_set())
    late_receipt = client.submit(build_decision("F-MERCHANT-ACCEPT", lane=lane))
    late_receipt.sent()
    shared_ns.wait_until_idle()

    assert (late_receipt.outcome().version, early_receipt.outcome().version) == (2, 1)


def test_a_wait_can_be_repeated_after_a_timeout_until_the_namespace_is_initialized(
    sessions, empty_ns, tmp_path
):
    with Client(replace(empty_ns.settings, outbox=f"sqlite:///{tmp_path}/outbox")) as client:
        receipt = client.submit(build_decision("F-SUBMIT"))
        wait_until(lambda: sessions[0].receipts.last_error)
        with pytest.raises(TimeoutError, match="orderlane init"):
            receipt.outcome(0)
        empty_ns.init()
        receipt.sent()
        with pytest.raises(NotKnownYet, match="orderlane status"):
            receipt.outcome(0.1)

        empty_ns.process()

        assert receipt.outcome().status == "applied"
    assert receipt.outcome(0).status == "applied"


@on_both_databases
def test_receipts_are_settled_when_another_client_is_the_leader(
    sessions, create_client, send_errors, lane
):
    follower, (sent_decision, invalid_decision) = create_client(), build_unique_orders(2, lane)
    sessions[0].storage.acquire_lease = lambda: False
    send_errors[invalid_decision["operation_id"]] = NonRetriableError("permanent error")
    first, second = follower.submit_all([sent_decision, invalid_decision])

    create_client()

    assert first.outcome().operation_id == sent_decision["operation_id"]
    with pytest.raises(RejectedError, match="NonRetriableError: permanent error"):
        second.sent()


def test_the_first_example_of_the_docs_runs_without_faust_or_the_projector(shared_ns, tmp_path):
    page = Path(__file__).parents[5] / "docs" / "how-to" / "client.md"
    example = re.search(r"```python\n(.*?)```", page.read_text(), re.DOTALL)[1]

    result = subprocess.run(
        [sys.executable, "-P", "-c", f"{example}\nimport sys; print(*sys.modules)"],
        env=shared_ns.environment | {"ORDERLANE_HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )

    assert (result.returncode, result.stderr) == (0, "")
    assert not {"faust", "orderlane.projector"} & set(result.stdout.split())
    assert (tmp_path / "outbox.sqlite").stat().st_mode & 0o777 == 0o600


def test_an_access_error_is_cleared_once_its_row_is_removed(
    sessions, create_client, outbox, send_errors, lane
):
    client, (denied_decision, later_decision) = create_client(), build_unique_orders(2, lane)
    send_errors[denied_decision["operation_id"]] = AccessError("wrong password")
    with pytest.raises(NotKnownYet, match="wrong password"):
        client.submit(denied_decision).sent()

    outbox.remove([row.sequence for row in outbox.rows()])

    wait_until(lambda: sessions[0].receipts.last_error is None)
    client.submit(later_decision).sent()
