"""After a failover, a sequence that a client has read can be reused for a different row."""

from threading import Event

import pytest

from orderlane.schemas.errors import NonRetriableError, SendError
from orderlane.streams import Client
from orderlane.streams.producer.outbox import leader
from orderlane.streams.producer.outbox.storage import Storage
from tests.support.deployment import wait_until
from tests.support.outbox.helpers import (
    build_unique_orders,
    extract_operation_ids,
    get_row_operation_ids,
    read_logged_ids,
    store_without_sending,
)
from tests.support.outbox.sql import execute_sql, on_both_databases, simulate_failover

pytestmark = [pytest.mark.single_server, on_both_databases]


def run_before_first_call(monkeypatch, method_name, action):
    """Returns an event that is set once `action` has run."""
    method, finish_event = getattr(Storage, method_name), Event()

    def wrapper(*arguments):
        monkeypatch.setattr(Storage, method_name, method)
        action()
        finish_event.set()
        return method(*arguments)

    monkeypatch.setattr(Storage, method_name, wrapper)
    return finish_event


def replace_rows(settings, decisions):
    simulate_failover(settings)
    store_without_sending(settings, decisions)


@pytest.mark.parametrize("method_name", ["mark_rows", "remove_marked"])
@pytest.mark.parametrize("is_rejected", [False, True])
def test_the_leader_keeps_a_new_row_with_the_sequence_of_a_finished_row(
    shared_ns,
    settings,
    create_client,
    outbox,
    send_errors,
    lane,
    monkeypatch,
    method_name,
    is_rejected,
):
    old_decision, new_decision = build_unique_orders(2, lane)
    if is_rejected:
        send_errors[old_decision["operation_id"]] = NonRetriableError("too large")
    replace_event = run_before_first_call(
        monkeypatch, method_name, lambda: replace_rows(settings, [new_decision])
    )

    create_client().submit(old_decision)

    assert replace_event.wait(90)
    wait_until(lambda: outbox.count() == 0)
    assert read_logged_ids(shared_ns, lane) == extract_operation_ids(
        [new_decision] if is_rejected else [old_decision, new_decision]
    )
    assert get_row_operation_ids(outbox.rejected()) == []


def test_a_row_whose_rejection_mark_was_lost_is_still_moved_to_the_rejected_table(
    settings, create_client, outbox, send_errors, lane, monkeypatch
):
    [decision] = build_unique_orders(1, lane)
    send_errors[decision["operation_id"]] = NonRetriableError("too large")
    clear_marks = "UPDATE {decisions} SET phase = NULL, error = NULL"
    run_before_first_call(monkeypatch, "remove_marked", lambda: execute_sql(settings, clear_marks))

    create_client().submit(decision)

    wait_until(lambda: outbox.count() == 0)
    assert get_row_operation_ids(outbox.rejected()) == extract_operation_ids([decision])


def test_two_rejected_rows_with_one_sequence_are_both_listed(
    settings, create_client, outbox, send_errors, lane
):
    client, decisions = create_client(), build_unique_orders(2, lane)
    for decision in decisions:
        send_errors[decision["operation_id"]] = NonRetriableError("too large")
        simulate_failover(settings)
        client.submit(decision)
        assert client.flush() == 0

    assert get_row_operation_ids(outbox.rejected()) == extract_operation_ids(decisions)


def test_a_new_row_inherits_neither_the_retry_count_nor_the_delay(
    settings, create_client, send_errors, lane, monkeypatch
):
    monkeypatch.setattr(leader, "get_backoff_seconds", lambda *_: 3600)
    decisions, counts = build_unique_orders(2, lane), []
    send_errors |= dict.fromkeys(extract_operation_ids(decisions), SendError("unavailable"))
    run_before_first_call(
        monkeypatch, "find_existing_keys", lambda: replace_rows(settings, decisions[1:])
    )

    create_client(should_retry=lambda _, count: counts.append(count)).submit(decisions[0])

    wait_until(lambda: len(counts) == 2, 30)
    assert counts == [1, 1]


def test_flush_does_not_count_a_later_row(sessions, settings, create_client, lane, monkeypatch):
    monkeypatch.setattr(Storage, "acquire_lease", lambda _: False)
    client, (old_decision, new_decision) = create_client(), build_unique_orders(2, lane)
    client.submit(old_decision)

    class FailoverDuringFlush:
        def has_expired(self):
            simulate_failover(settings)
            client.submit(new_decision)
            return True

    assert sessions[0].flush(FailoverDuringFlush()) == 0


def test_before_retry_removes_only_the_rows_passed_to_it(shared_ns, settings, lane):
    old_decision, new_decision = build_unique_orders(2, lane)
    store_without_sending(settings, [old_decision])

    def drop_all(rows):
        replace_rows(settings, [new_decision])
        return []

    with Client(settings, before_retry=drop_all) as client:
        assert client.flush() == 0

    assert read_logged_ids(shared_ns, lane) == extract_operation_ids([new_decision])


def test_remove_by_row_skips_another_row_with_its_sequence(settings, outbox, lane):
    old_decision, new_decision = build_unique_orders(2, lane)
    store_without_sending(settings, [old_decision])
    old_rows = list(outbox.rows())
    replace_rows(settings, [new_decision])

    assert outbox.remove(old_rows) == 0
    assert outbox.remove(list(outbox.rows())) == 1
