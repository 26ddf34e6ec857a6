"""Policies act exactly once despite lost or repeated notifications, peers, signals and outages."""

import itertools
import signal
import sys
import time
from contextlib import contextmanager, suppress
from threading import Event, Thread

import pytest

from orderlane.schemas.errors import UnavailableError
from tests.support.decisions import (
    COURIER_ACTIONS,
    HAPPY_PATH,
    MERCHANT_ACTIONS,
    build_decisions,
    find_lane_for_partition,
    set_courier,
)
from tests.support.deployment import wait_until
from tests.support.fault_injection import publish_outcome_values
from tests.support.policies.driver import apply_decision_groups, get_order_states, get_policy_facts
from tests.support.policies.workers import ALL_POLICY_FLAGS, build_patched_command
from tests.support.policies.workload import (
    assert_actions_applied_once,
    build_policy_workload,
    is_workload_complete,
)

LANES = find_lane_for_partition(0), find_lane_for_partition(1)


def build_groups(indexes):
    return [
        decision
        for index in indexes
        for decision in build_policy_workload(str(index), LANES[index % 2])
    ]


def is_namespace_available(ns):
    with suppress(UnavailableError):
        return ns.get_status()


@contextmanager
def generate_load(ns):
    """Yields a list with the index of each group sent so far."""
    stop, sent_indexes = Event(), []

    def send_groups():
        for start_index in itertools.count(0, 10):
            ns.send(build_groups(indexes := range(start_index, start_index + 10)))
            sent_indexes.extend(indexes)
            if stop.wait(0.1):
                return

    (thread := Thread(target=send_groups, daemon=True)).start()
    try:
        yield sent_indexes
    finally:
        stop.set()
        thread.join()


def wait_for_facts_on_both_partitions(ns, worker):
    def count_facts():
        return [
            sum(fact.kafka_partition == index for fact in get_policy_facts(ns))
            for index in ns.partitions
        ]

    initial_counts = count_facts()
    worker.wait_until(
        lambda: all(
            count > baseline for count, baseline in zip(count_facts(), initial_counts, strict=True)
        )
    )


def test_sweeps_without_notifications_find_all_work_and_sigterm_exits_cleanly(ns, start_worker):
    sweep_only = start_worker(
        *ALL_POLICY_FLAGS,
        program=build_patched_command("rounds.PolicyWorker.notify = lambda *_: None"),
    )
    apply_decision_groups(ns, build_groups(range(2)))
    with ns.run_worker_thread():
        sweep_only.wait_until(lambda: is_workload_complete(ns, 6))
        ns.send(build_groups(range(2, 4)))
        sweep_only.wait_until(lambda: is_workload_complete(ns, 12))
        assert_actions_applied_once(ns, 4)

    assert sweep_only.terminate() == 0
    # A forced shutdown would log a warning.
    assert [line for line in sweep_only.log.splitlines() if "are assigned" not in line] == []
    assert list(sweep_only.temporary_directory.iterdir()) == []


@pytest.mark.slow
def test_outcomes_trigger_policies_without_sweeps_and_duplicates_are_ignored(ns, start_worker):
    disable_sweeps = "dispatch.Dispatch.sweep_seconds = timers.Settle.sweep_seconds = 3600"
    event_driven = start_worker(
        "--dispatch", "--settle", program=build_patched_command(disable_sweeps)
    )
    apply_decision_groups(ns, [set_courier(1)], build_decisions(MERCHANT_ACTIONS, "a"))

    def send_and_wait(decisions, order_id, state):
        ns.wait_until_idle()
        time.sleep(0.3)  # Wait for the previous round, which could do this step's work.
        ns.send(decisions)
        event_driven.wait_until(lambda: get_order_states(ns).get(order_id) == state)

    with ns.run_worker_thread():
        send_and_wait([], "a", "courier_assigned")
        send_and_wait(build_decisions(MERCHANT_ACTIONS, "b"), "b", "ready")
        send_and_wait(build_decisions(COURIER_ACTIONS[2:], "a"), "b", "courier_assigned")
        send_and_wait(build_decisions(["F-PAY-OK"], "a"), "a", "settled")
        send_and_wait(build_decisions(MERCHANT_ACTIONS, "c"), "c", "ready")
        send_and_wait([set_courier(3)], "c", "courier_assigned")
        for partition in ns.partitions:
            publish_outcome_values(ns, partition, ns.read_outcome_values(partition) * 3)
        send_and_wait(build_decisions(HAPPY_PATH[:4], "d"), "d", "courier_assigned")
        ns.wait_until_idle()

    assert {(outcome.status, outcome.duplicate) for outcome in ns.read_outcomes()} == {
        ("applied", False)
    }


def test_policy_exception_exits_process_with_traceback(ns, start_worker):
    ns.process()
    failing_worker = start_worker(
        *ALL_POLICY_FLAGS, program=build_patched_command("timers.Settle.decide = lambda *_: 1 / 0")
    )

    assert failing_worker.child.wait(90) == 1
    assert "ZeroDivisionError" in failing_worker.log.splitlines()[-1]
    assert "rounds.py" in failing_worker.log


@pytest.mark.slow
def test_workers_of_two_groups_apply_each_action_once(ns, start_worker):
    workers = (
        start_worker(*ALL_POLICY_FLAGS),
        start_worker(*ALL_POLICY_FLAGS, "--tenant", "default"),
    )
    wait_until(lambda: [process.partitions for process in workers] == [[0, 1], [0, 1]])

    with ns.run_worker_thread():
        with generate_load(ns) as sent_indexes:
            workers[0].wait_until(
                lambda: (
                    len(sent_indexes) > 200
                    and any(outcome.duplicate for outcome in ns.read_outcomes())
                )
            )
        workers[0].wait_until(lambda: is_workload_complete(ns, 3 * len(sent_indexes)))
        assert [process.terminate() for process in workers] == [0, 0]
        assert_actions_applied_once(ns, len(sent_indexes))


@pytest.mark.slow
@pytest.mark.parametrize("signal_name", ["SIGKILL", "SIGSTOP", "SIGTERM"])
def test_workers_of_one_group_share_partitions_and_fail_over(ns, start_worker, signal_name):
    signaled_worker, peer = start_worker(*ALL_POLICY_FLAGS), start_worker(*ALL_POLICY_FLAGS)
    wait_until(lambda: sorted([signaled_worker.partitions, peer.partitions]) == [[0], [1]])

    with ns.run_worker_thread():
        with generate_load(ns) as sent_indexes:
            wait_for_facts_on_both_partitions(ns, peer)
            signaled_worker.child.send_signal(getattr(signal, signal_name))
            peer.wait_until(lambda: peer.partitions == [0, 1])
            wait_for_facts_on_both_partitions(ns, peer)
            if signal_name == "SIGSTOP":
                signaled_worker.child.send_signal(signal.SIGCONT)
                signaled_worker.wait_until(
                    lambda: sorted([signaled_worker.partitions, peer.partitions]) == [[0], [1]]
                )
                wait_for_facts_on_both_partitions(ns, signaled_worker)
        peer.wait_until(lambda: is_workload_complete(ns, 3 * len(sent_indexes)))
        assert peer.terminate() == 0
        assert_actions_applied_once(ns, len(sent_indexes))


@pytest.mark.slow
@pytest.mark.parametrize("server_name", ["postgres", "kafka"])
def test_worker_retries_during_outage_until_sigterm(ns, servers, start_worker, server_name):
    server = getattr(servers, server_name)
    running_worker, terminated_worker = (
        start_worker(*ALL_POLICY_FLAGS),
        start_worker(*ALL_POLICY_FLAGS, "--tenant", "other"),
    )
    wait_until(lambda: running_worker.partitions and terminated_worker.partitions)
    apply_decision_groups(ns, build_groups(range(20)))
    try:
        server.kill()
        running_worker.wait_until(lambda: "retrying" in running_worker.log)
        assert terminated_worker.terminate() == 0
    finally:
        server.start()

    wait_until(lambda: is_namespace_available(ns))
    with ns.run_worker_thread():
        ns.send(build_groups(range(20, 40)))
        running_worker.wait_until(lambda: is_workload_complete(ns, 120))
        assert_actions_applied_once(ns, 40)
    assert running_worker.terminate() == 0


CUSTOM_PROGRAM = """
import logging, signal, threading
from orderlane.streams import Policies

logging.basicConfig()
logging.getLogger("orderlane").setLevel("INFO")
stop = threading.Event()
signal.signal(signal.SIGTERM, lambda *_: stop.set())
Policies(timers=True, name="own").run(stop)
"""


@pytest.mark.slow
def test_shutdown_during_kafka_outage_logs_no_traceback(ns, servers, start_worker):
    workers = (
        start_worker(*ALL_POLICY_FLAGS),
        start_worker(program=[sys.executable, "-P", "-c", CUSTOM_PROGRAM]),
    )
    wait_until(lambda: all(process.partitions for process in workers))
    with ns.run_worker_thread():
        ns.send(build_groups(range(20)))
        workers[0].wait_until(lambda: is_workload_complete(ns, 60))
    try:
        servers.kafka.kill()
        for process in workers:
            process.child.terminate()
        assert [process.child.wait(40) for process in workers] == [0, 0]
    finally:
        servers.kafka.start()
        wait_until(lambda: is_namespace_available(ns))

    for process in workers:
        assert "Traceback" not in process.log and "forcing exit" not in process.log, process.log
