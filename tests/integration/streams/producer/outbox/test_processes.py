"""Producers share an outbox while they crash, are suspended, fork or run out of disk space."""

import signal
from dataclasses import replace

import psutil
import pytest

from tests.support.deployment import wait_until
from tests.support.outbox.helpers import (
    build_unique_orders,
    deduplicate_ids,
    extract_operation_ids,
    read_logged_ids,
    set_max_message_bytes,
)
from tests.support.outbox.producer import start_producer, wait_for_producer
from tests.support.outbox.sql import on_both_databases

pytestmark = pytest.mark.single_server


@pytest.mark.parametrize(
    ("settings", "method_name", "signal_name"),
    [
        ("sqlite", "mark_rows", "SIGKILL"),
        ("postgresql", "remove_marked", "SIGKILL"),
        ("postgresql", "mark_rows", "SIGSTOP"),
        ("sqlite", "remove_marked", "SIGSTOP"),
    ],
    indirect=["settings"],
)
@pytest.mark.slow
def test_another_process_takes_over_from_a_killed_or_suspended_leader(
    shared_ns, settings, create_client, lane, method_name, signal_name
):
    leader = start_producer(
        shared_ns, settings, "signal_before_step", lane, method_name, signal_name
    )
    wait_until(lambda: psutil.Process(leader.pid).status() in ("stopped", "zombie"))

    create_client().submit_all(later_decisions := build_unique_orders(1, lane))[0].sent()

    leader.send_signal(signal.SIGCONT)
    stored_ids = wait_for_producer(leader, 0 if signal_name == "SIGSTOP" else -signal.SIGKILL)
    assert read_logged_ids(shared_ns, lane) == stored_ids * (
        2 if method_name == "mark_rows" else 1
    ) + extract_operation_ids(later_decisions)


@on_both_databases
def test_only_one_client_of_a_shared_outbox_sends_at_a_time(shared_ns, create_client, lane):
    clients, decisions = [create_client() for _ in range(3)], build_unique_orders(90, lane)

    receipts = [clients[index % 3].submit(decision) for index, decision in enumerate(decisions)]

    for receipt in receipts:
        receipt.sent()
    assert read_logged_ids(shared_ns, lane) == extract_operation_ids(decisions)


@on_both_databases
@pytest.mark.slow
def test_a_client_created_before_fork_works_in_parent_and_children(
    shared_ns, settings, outbox, lane
):
    stored_ids = wait_for_producer(start_producer(shared_ns, settings, "fork_while_active", lane))

    assert (len(stored_ids), outbox.count()) == (7, 0)
    assert read_logged_ids(shared_ns, lane) == stored_ids


@pytest.mark.parametrize("failure", ["no topic", "rejected record"])
@pytest.mark.slow
def test_a_child_forked_after_a_failed_attempt_exits(empty_ns, tmp_path, lane, failure):
    if failure == "rejected record":
        empty_ns.init()
        set_max_message_bytes(empty_ns, 70)
    settings = replace(empty_ns.settings, outbox=f"sqlite:///{tmp_path}/outbox.sqlite")

    assert wait_for_producer(start_producer(empty_ns, settings, "fork_after_failure", lane)) == [
        f"{lane}-0"
    ]


@pytest.mark.parametrize("max_file_bytes", [100_000, 1_000_000])
def test_on_a_full_disk_submit_raises_and_nothing_acknowledged_is_lost(
    shared_ns, settings, create_client, lane, max_file_bytes
):
    stored_ids = wait_for_producer(
        start_producer(shared_ns, settings, "exceed_file_size_limit", lane, str(max_file_bytes))
    )

    assert create_client().flush() == 0
    assert [
        operation_id
        for operation_id in deduplicate_ids(read_logged_ids(shared_ns, lane))
        if operation_id in stored_ids
    ] == stored_ids
