"""Each partition has exactly one writer while workers join and leave a namespace."""

import signal
import sys

import psutil
import pytest

from orderlane.streams.processor import worker
from orderlane.streams.processor.ownership import Membership
from tests.support.baseline import assert_matches_fault_free_run
from tests.support.decisions import build_decision, find_lane_for_partition
from tests.support.deployment import wait_until
from tests.support.processors import (
    Processor,
    read_committed_sequences,
    read_lease_owner_pids,
    wait_for_progress,
)
from tests.support.traffic import generate_mixed_traffic, send_background_traffic, take_decisions


@pytest.mark.slow
def test_workers_share_the_partitions_as_one_joins_and_one_is_killed(empty_ns):
    empty_ns.init(4)
    first = Processor(empty_ns)
    with send_background_traffic(empty_ns) as sent_decisions:
        wait_until(lambda: read_lease_owner_pids(empty_ns) == [first.pid] * 4)
        wait_for_progress(empty_ns)

        second = Processor(empty_ns)
        wait_until(
            lambda: (
                [read_lease_owner_pids(empty_ns).count(worker.pid) for worker in (first, second)]
                == [2, 2]
            )
        )
        wait_for_progress(empty_ns)

        first.child.kill()
        wait_until(lambda: read_lease_owner_pids(empty_ns) == [second.pid] * 4)
        wait_for_progress(empty_ns)
    empty_ns.wait_until_idle()

    assert second.terminate() == 0
    assert_matches_fault_free_run(empty_ns, sent_decisions)


@pytest.mark.slow
def test_a_partition_can_be_released_while_its_outcomes_are_in_flight(ns, monkeypatch):
    ns.send(decisions := take_decisions(generate_mixed_traffic(), 200))
    assigned_partitions = {0, 1}

    def revoke_partition(_, batches):
        if any(batch.kafka_partition == 1 for batch in batches):
            assigned_partitions.discard(1)

    with monkeypatch.context() as patch, worker.AFTER_PUBLISH.inject(revoke_partition):
        patch.setattr(worker, "ASSIGNMENT_POLL_SECONDS", 0)
        patch.setattr(Membership, "poll_assignment", lambda _: assigned_partitions)
        with ns.run_worker_thread():
            wait_until(lambda: assigned_partitions == {0} and read_lease_owner_pids(ns)[1] is None)
            ns.send(
                later_decisions := [
                    build_decision(
                        "F-SUBMIT", lane=find_lane_for_partition(0), at="2026-01-02T00:00Z"
                    )
                ]
            )
            wait_until(lambda: not ns.get_status()[0].lag or read_lease_owner_pids(ns)[0] is None)
    ns.process()

    assert_matches_fault_free_run(ns, decisions + later_decisions)


def test_a_pinned_worker_processes_only_its_partitions(ns):
    ns.send(take_decisions(generate_mixed_traffic(), 200))

    assert ns.run_command("process", "--partitions", "1", "--until-idle").returncode == 0

    assert [partition.lag > 0 for partition in ns.get_status()] == [True, False]
    assert ns.execute_sql("SELECT DISTINCT kafka_partition FROM operation_facts") == [(1,)]
    assert {outcome.partition for outcome in ns.read_outcomes()} == {1}


@pytest.mark.slow
def test_of_two_workers_pinned_to_one_partition_the_second_is_a_standby(empty_ns):
    empty_ns.init(1)
    first = Processor(empty_ns, "--partitions", "0", lease_seconds=3600)
    first.wait_for_log("owns partitions [0]")
    with send_background_traffic(empty_ns) as sent_decisions:
        second = Processor(
            empty_ns, "--partitions", "0", "--database", _build_database_url(empty_ns, "second")
        )
        idle_session_query = (
            "SELECT 1 FROM pg_stat_activity WHERE application_name = 'second' AND state = 'idle'"
        )
        for _ in range(5):
            wait_until(lambda: empty_ns.execute_sql(idle_session_query))
            wait_for_progress(empty_ns)
        assert read_lease_owner_pids(empty_ns) == [first.pid]
        assert "owns" not in second.log

        assert first.terminate() == 0
        second.wait_for_log("owns partitions [0]")
        wait_for_progress(empty_ns)
    empty_ns.wait_until_idle()

    assert_matches_fault_free_run(empty_ns, sent_decisions)


@pytest.mark.parametrize("point", ["inside_copy", "before_commit", "after_commit"])
@pytest.mark.slow
def test_a_suspended_owner_is_replaced_writes_nothing_after_sigcont_and_rejoins(ns, point):
    decisions = take_decisions(generate_mixed_traffic(), 1200)
    ns.send(decisions[:1000])
    suspended_owner = Processor(
        ns, "--partitions", "0-1", lease_seconds=1, interrupt=(point, "SIGSTOP")
    )
    suspended_owner.wait_for_interruption()

    with ns.run_worker_thread(lease_seconds=3600):
        ns.wait_until_idle()
        state_before = read_committed_sequences(ns), read_lease_owner_pids(ns)
        suspended_owner.child.send_signal(signal.SIGCONT)
        suspended_owner.wait_for_log("retrying")
        assert (read_committed_sequences(ns), read_lease_owner_pids(ns)) == state_before
        assert suspended_owner.pid not in read_lease_owner_pids(ns)
    ns.send(decisions[1000:])
    ns.wait_until_idle()

    assert suspended_owner.terminate() == 0
    assert_matches_fault_free_run(ns, decisions)


@pytest.mark.slow
def test_more_workers_than_partitions_finish_the_work_and_exit(empty_ns):
    empty_ns.init(1)
    empty_ns.send(decisions := take_decisions(generate_mixed_traffic(1), 500))

    assert Processor(empty_ns, "--workers", "2", "--until-idle").wait_for_exit() == 0

    assert_matches_fault_free_run(empty_ns, decisions)


@pytest.mark.parametrize(
    ("target", "signal_number", "status"),
    [
        ("parent", signal.SIGTERM, 0),
        ("parent", signal.SIGKILL, -signal.SIGKILL),
        ("child", signal.SIGKILL, 1),
        ("child", signal.SIGTERM, 1),
    ],
)
@pytest.mark.slow
def test_workers_exit_with_the_command_that_started_them(ns, target, signal_number, status):
    parent = Processor(ns, "--workers", "2", "--partitions", "0-1")
    wait_until(lambda: len(set(read_lease_owner_pids(ns)) - {None}) == 2)
    children = psutil.Process(parent.pid).children()
    try:
        wait_until(lambda: set(read_lease_owner_pids(ns)) == {child.pid for child in children})

        (parent.child if target == "parent" else children[0]).send_signal(signal_number)

        assert parent.wait_for_exit() == status
        wait_until(lambda: all(map(_has_exited, children)))
    finally:
        for child in children:
            if not _has_exited(child):
                child.kill()


@pytest.mark.slow
def test_a_script_without_a_main_guard_starts_child_workers(ns, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "from orderlane import streams\n"
        "streams.process(workers=2, partitions=[0, 1], until_idle=True)\n"
    )
    ns.send([build_decision("F-SUBMIT")])

    assert ns.start_process(script, program=[sys.executable]).wait(90) == 0

    assert [outcome.status for outcome in ns.read_outcomes()] == ["applied"]


def _build_database_url(ns, application):
    url = ns.settings.database
    return f"{url}{'&' if '?' in url else '?'}application_name={application}"


def _has_exited(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
