"""The outbox retries or rejects rows that Kafka does not accept."""

import sys
from dataclasses import replace
from queue import Queue

import pytest

from orderlane.schemas.errors import NonRetriableError, NotKnownYet, RejectedError, SendError
from orderlane.streams import Client, Outbox
from orderlane.streams.kafka import clients
from orderlane.streams.producer.outbox import leader
from orderlane.streams.producer.outbox.transport import Transport
from orderlane.streams.runtime import timeouts
from tests.support.deployment import wait_until
from tests.support.outbox.helpers import (
    build_oversized_decision,
    build_unique_orders,
    deduplicate_ids,
    extract_operation_ids,
    get_row_operation_ids,
    read_logged_ids,
    set_max_message_bytes,
    store_without_sending,
)
from tests.support.outbox.sql import on_both_databases

pytestmark = pytest.mark.single_server

HOUR_SECONDS = 3600


@pytest.fixture
def short_backoff(monkeypatch):
    monkeypatch.setattr(timeouts, "INITIAL_BACKOFF_SECONDS", 0.001)
    monkeypatch.setattr(timeouts, "MAX_BACKOFF_DELAY_SECONDS", 0.01)


def test_a_reconnect_resets_the_backoff_but_not_the_attempt_count(
    create_client, send_errors, lane, monkeypatch
):
    steps, counts, probes, is_reachable = Queue(), [], [], [True]
    monkeypatch.setattr(
        leader, "get_backoff_seconds", lambda step, _: steps.put(step) or HOUR_SECONDS * (step == 3)
    )
    monkeypatch.setattr(
        Transport, "is_reachable", lambda _: probes.append(is_reachable[0]) or probes[-1]
    )
    [head] = build_unique_orders(1, lane)
    send_errors[head["operation_id"]] = SendError("transient error")
    create_client(should_retry=lambda _, count: counts.append(count)).submit(head)
    assert [steps.get(timeout=60) for _ in range(3)] == [1, 2, 3]

    is_reachable[0] = False
    wait_until(lambda: probes.count(False) > 1)
    assert steps.empty()
    is_reachable[0] = True

    assert [steps.get(timeout=60) for _ in range(3)] == [1, 2, 3]
    assert counts == [1, 2, 3, 4, 5, 6]


def test_a_restart_resets_the_backoff(create_client, send_errors, lane, monkeypatch):
    monkeypatch.setattr(leader, "get_backoff_seconds", lambda *_: HOUR_SECONDS)
    [head], hook_calls = build_unique_orders(1, lane), []
    send_errors[head["operation_id"]] = SendError("transient error")
    first = create_client(should_retry=lambda *_: hook_calls.append(1))
    first.submit(head)
    wait_until(lambda: hook_calls)
    assert first.close(0) == 1

    send_errors.clear()

    assert create_client().flush() == 0


@on_both_databases
def test_a_retrying_row_blocks_only_its_own_lane(
    shared_ns, create_client, outbox, send_errors, lane, short_backoff
):
    blocked_decisions, ok_orders, counts = (
        build_unique_orders(3, lane + "a"),
        build_unique_orders(2, lane + "b"),
        [],
    )
    send_errors[blocked_decisions[0]["operation_id"]] = SendError("transient error")
    client = create_client(should_retry=lambda _, count: counts.append(count) or True)

    receipt, _, unblocked_receipt = client.submit_all([*blocked_decisions[:2], ok_orders[0]])
    unblocked_receipt.sent()
    last = client.submit(blocked_decisions[2])
    client.submit(ok_orders[1]).sent()
    wait_until(lambda: len(counts) > 3)

    assert get_row_operation_ids(outbox.rows()) == extract_operation_ids(blocked_decisions)
    with pytest.raises(NotKnownYet, match="transient error"):
        receipt.sent(0)
    send_errors.clear()
    last.sent()
    assert read_logged_ids(shared_ns, lane) == extract_operation_ids(ok_orders + blocked_decisions)


def test_should_retry_returning_false_rejects_the_row_with_its_send_error(
    shared_ns, create_client, outbox, send_errors, lane, short_backoff
):
    head, successor = build_unique_orders(2, lane)
    send_errors[head["operation_id"]] = SendError("transient error", 7)

    first, second = create_client(should_retry=lambda _, count: count < 3).submit_all(
        [head, successor]
    )

    second.sent()
    with pytest.raises(SendError) as exc_info:
        first.outcome()
    assert exc_info.value.code == 7
    assert [row.error for row in outbox.rejected()] == ["SendError: transient error"]
    assert read_logged_ids(shared_ns, lane) == extract_operation_ids([successor])


class UnprintableError(Exception):
    def __str__(self):
        return self.missing


def raise_error(error):
    raise error


@pytest.mark.parametrize(
    ("settings", "hook", "expected_error"),
    [
        ("sqlite", lambda *_: 1, "TypeError: should_retry returned 1"),
        ("sqlite", lambda *_: sys.exit(3), "RuntimeError: should_retry raised SystemExit(3)"),
        ("sqlite", lambda *_: raise_error(UnprintableError()), "UnprintableError"),
        ("postgresql", lambda *_: raise_error(ValueError("a\0b\ud800")), "ValueError: a b?"),
    ],
    indirect=["settings"],
    ids=["invalid_return_value", "system_exit", "unprintable_error", "unstorable_message"],
)
def test_a_faulty_should_retry_hook_rejects_only_one_row(
    create_client, outbox, send_errors, lane, hook, expected_error
):
    head, successor = build_unique_orders(2, lane)
    send_errors[head["operation_id"]] = SendError("transient error")

    create_client(should_retry=hook).submit_all([head, successor])[1].sent(10)

    [row] = outbox.rejected()
    assert row.error.startswith(expected_error)


def test_removing_a_retrying_row_rejects_its_receipt_and_unblocks_its_lane(
    create_client, outbox, send_errors, lane, monkeypatch
):
    monkeypatch.setattr(leader, "get_backoff_seconds", lambda *_: HOUR_SECONDS)
    head, successor = build_unique_orders(2, lane)
    send_errors[head["operation_id"]] = SendError("transient error")
    first, second = create_client().submit_all([head, successor])
    assert wait_until(outbox.get_last_error) == "SendError: transient error"

    assert outbox.remove([next(outbox.rows()).sequence]) == 1

    second.sent()
    with pytest.raises(RejectedError, match="removed"):
        first.sent()


def test_before_retry_removes_the_rows_that_it_omits(shared_ns, settings, create_client, lane):
    decisions, pages = build_unique_orders(1003, lane), []
    store_without_sending(settings, decisions)

    def keep_odd_sequences(rows):
        pages.append(get_row_operation_ids(rows))
        return [row for row in rows if row.sequence % 2]

    assert create_client(before_retry=keep_odd_sequences).flush() == 0
    assert pages == [
        extract_operation_ids(decisions[:1000]),
        extract_operation_ids(decisions[1000:]),
    ]
    assert read_logged_ids(shared_ns, lane) == extract_operation_ids(decisions[::2])


def test_before_retry_removes_no_row_if_it_raises_or_returns_none(
    shared_ns, settings, create_client, lane
):
    store_without_sending(settings, decisions := build_unique_orders(2, lane))

    with pytest.raises(KeyError):
        create_client(before_retry=lambda _: raise_error(KeyError()))

    assert create_client(before_retry=lambda _: None).flush() == 0
    assert read_logged_ids(shared_ns, lane) == extract_operation_ids(decisions)


@pytest.mark.parametrize("preceding_count", [0, 3])
def test_only_the_oversized_row_of_a_batch_is_rejected(
    ns, tmp_path, lane, preceding_count, monkeypatch
):
    """A broker accepts any batch as a producer's first batch, even after rejecting an earlier
    batch.
    """
    set_max_message_bytes(ns, 15_000)
    settings = replace(ns.settings, outbox=f"sqlite:///{tmp_path}/outbox.sqlite")
    oversized_decision, hook_calls = build_oversized_decision(lane), []
    decisions = build_unique_orders(preceding_count + 4, lane)
    # Small batches put several batches in flight at once, as under load.
    properties = clients.build_client_properties(settings) | {"batch.num.messages": 2}
    monkeypatch.setattr(clients, "build_client_properties", lambda _: properties)

    with Client(settings, should_retry=lambda error, _: hook_calls.append(error)) as client:
        receipts = client.submit_all(
            [*decisions[:preceding_count], oversized_decision, *decisions[preceding_count:]]
        )
        assert client.flush() == 0

    with pytest.raises(NonRetriableError):
        receipts[preceding_count].sent(0)
    with Outbox(settings) as outbox:
        assert get_row_operation_ids(outbox.rejected()) == extract_operation_ids(
            [oversized_decision]
        )
    assert deduplicate_ids(read_logged_ids(ns, lane)) == extract_operation_ids(decisions)
    assert hook_calls == []
