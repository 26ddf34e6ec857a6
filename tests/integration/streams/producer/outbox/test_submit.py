"""Covers the inputs of `submit`, concurrent calls, and the rows left unsent by `close`."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime
from threading import Event

import pytest

from orderlane import streams
from orderlane.schemas.errors import InputError, NotKnownYet, OrderlaneError, StorageError
from orderlane.streams import Client
from orderlane.streams.producer import validation
from orderlane.streams.producer.outbox.storage import Storage
from tests.support.decisions import TERMS
from tests.support.deployment import wait_until
from tests.support.outbox.helpers import (
    build_unique_orders,
    extract_operation_ids,
    get_row_operation_ids,
    read_logged_ids,
    reserve_unused_address,
    store_without_sending,
)
from tests.support.outbox.sql import on_both_databases

pytestmark = pytest.mark.single_server


@on_both_databases
def test_every_thread_has_its_decisions_sent_once_and_in_order(shared_ns, create_client, lane):
    client, batches = create_client(), [build_unique_orders(30, lane) for _ in range(16)]

    with ThreadPoolExecutor(16) as pool:
        for receipts in pool.map(
            lambda batch: [client.submit(decision) for decision in batch], batches
        ):
            for receipt in receipts:
                receipt.sent()

    log = read_logged_ids(shared_ns, lane)
    for batch in map(extract_operation_ids, batches):
        assert [key for key in log if key in batch] == batch


def test_a_failed_group_commit_fails_only_its_own_submits(
    sessions, shared_ns, create_client, lane, monkeypatch
):
    client, write, sizes, release = create_client(), Storage.insert_rows, [], Event()
    first, *grouped_decisions, last = build_unique_orders(6, lane)

    def fail_second_write(storage, rows):
        sizes.append(len(rows))
        release.wait(60)
        if len(sizes) == 2:
            raise StorageError("full")
        write(storage, rows)

    monkeypatch.setattr(Storage, "insert_rows", fail_second_write)
    with ThreadPoolExecutor(5) as pool:
        pool.submit(client.submit, first)
        wait_until(lambda: sizes)
        submits = [pool.submit(client.submit, decision) for decision in grouped_decisions]
        wait_until(lambda: len(sessions[0].committer.queue) == 5)
        release.set()
    client.submit(last).sent()

    assert sizes == [1, 4, 1]
    assert [type(future.exception()) for future in submits] == [StorageError] * 4
    assert read_logged_ids(shared_ns, lane) == extract_operation_ids([first, last])


def test_submit_succeeds_without_kafka_and_close_reports_the_unsent_count(
    settings, outbox, lane, caplog
):
    with reserve_unused_address() as address, ThreadPoolExecutor(1) as pool:
        client = Client(replace(settings, kafka=address))
        receipts = client.submit_all(decisions := build_unique_orders(3, lane))
        outcome_future = pool.submit(receipts[0].outcome, None)

        assert (client.flush(0.05), client.close(0.05), client.close()) == (3, 3, 0)

        with pytest.raises(NotKnownYet, match="closed"):
            outcome_future.result(60)
    assert "3 decisions remain unsent" in caplog.text
    assert get_row_operation_ids(outbox.rows()) == extract_operation_ids(decisions)
    with pytest.raises(OrderlaneError, match="closed"):
        client.submit(decisions[0])


def test_exiting_the_context_manager_flushes_the_outbox(shared_ns, settings, lane):
    with Client(settings) as client:
        client.submit_all(decisions := build_unique_orders(5001, lane))

    assert read_logged_ids(shared_ns, lane) == extract_operation_ids(decisions)


def test_a_batch_with_invalid_decisions_stores_none_and_reports_each_error(
    create_client, outbox, lane
):
    valid_decision, invalid_decision = build_unique_orders(2, lane)

    with pytest.raises(InputError, match=r"(?s)decision 2: tip.*decision 3: "):
        create_client().submit_all([valid_decision, {**invalid_decision, "tip": -1}, "text"])

    assert outbox.count() == 0


@pytest.mark.parametrize(
    ("limit", "value"), [("MAX_SUBMIT_DECISIONS", 3), ("MAX_SUBMIT_BYTES", 1000)]
)
def test_a_batch_above_the_limit_is_rejected_atomically(
    shared_ns, create_client, lane, monkeypatch, limit, value
):
    monkeypatch.setattr(validation, limit, value)
    client = create_client()

    with pytest.raises(InputError, match="split the batch"):
        client.submit_all(iter(lambda: build_unique_orders(1, lane)[0], None))

    client.submit_all(decisions := build_unique_orders(3, lane))[-1].sent()
    assert read_logged_ids(shared_ns, lane) == extract_operation_ids(decisions)


def test_typed_decisions_equal_their_json_representation(settings, outbox):
    at, text = datetime(2026, 1, 2, 3, 4, 5, tzinfo=UTC), "2026-01-02T03:04:05Z"
    common_fields = {"operation_id": "op", "lane": "l", "tenant": "t", "metadata": {"k": "v"}}
    order, fulfilled_line = {"order_id": "o"}, {"sku": "ramen", "quantity": 1}
    cases = [
        (streams.Submit, "F-SUBMIT", order | TERMS),
        (streams.Transition, "F-PAY-PARTIAL", order | {"action": "F-PAY-PARTIAL"}),
        (streams.Allocate, "ALLOCATE", order | {"courier_id": "c", "wait_seconds": 5}),
        (streams.Refund, "REFUND", order | {"amount": 1, "payer": "merchant"}),
        (streams.SetMerchant, "SET-MERCHANT", {"merchant_id": "m", "capacity": 0}),
        (streams.SetCourier, "SET-COURIER", {"courier_id": "c", "capacity": 2}),
    ]
    cases[1][2]["fulfilled"] = [fulfilled_line]
    nested_fields = {
        "lines": tuple(streams.Line(**line) for line in TERMS["lines"]),
        "fulfilled": [streams.Fulfilled(**fulfilled_line)],
    }
    typed_decisions = [
        kind(
            **common_fields,
            at=at,
            **{key: nested_fields.get(key, value) for key, value in fields.items()},
        )
        for kind, _, fields in cases
    ]
    json_decisions = [
        {**common_fields, "at": text, "action": action, **fields} for _, action, fields in cases
    ]

    store_without_sending(settings, typed_decisions + json_decisions)

    stored_decisions = [row.decision for row in outbox.rows()]
    assert stored_decisions[:6] == stored_decisions[6:]
    assert extract_operation_ids(stored_decisions) == ["op"] * 12


@pytest.mark.parametrize("url", ["sqlite://", "sqlite:///:memory:", "mysql://host/db", "a.sqlite"])
def test_a_non_durable_or_unsupported_outbox_url_is_rejected(url):
    with pytest.raises(InputError, match="sqlite:///"):
        Client(outbox=url)
