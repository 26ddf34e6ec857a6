"""Workers of one group join, leave and are suspended, with the default timeouts."""

import signal
import time
from collections import Counter

import pytest

from orderlane.streams.settings import LEASE_SECONDS
from tests.support.baseline import assert_matches_fault_free_run
from tests.support.deployment import wait_until
from tests.support.processors import (
    Processor,
    read_committed_sequences,
    read_lease_owner_pids,
    wait_for_progress,
)
from tests.support.traffic import generate_mixed_traffic, send_background_traffic, take_decisions

pytestmark = pytest.mark.slow

TAKEOVER_SECONDS = 15
"""The runbook's limit: two timeouts plus a margin, independent of machine speed."""


def wait_for_even_assignment(ns, workers):
    def is_even():
        owner_counts = Counter(read_lease_owner_pids(ns))
        partition_counts = [owner_counts[worker.pid] for worker in workers]
        return (
            sum(partition_counts) == len(ns.partitions)
            and max(partition_counts) - min(partition_counts) <= 1
        )

    wait_until(is_even)
    wait_for_progress(ns)


def wait_for_stable_assignment(ns, workers):
    """Waits for a full lease period with progress and no change of partition ownership."""

    def is_stable():
        initial_state = read_lease_owner_pids(ns), [worker.log.count("owns") for worker in workers]
        time.sleep(LEASE_SECONDS + 1)
        wait_for_progress(ns)
        return initial_state == (
            read_lease_owner_pids(ns),
            [worker.log.count("owns") for worker in workers],
        )

    wait_until(is_stable)


def test_one_three_one_and_two_workers_under_load(empty_ns):
    empty_ns.init(4)

    def start_processor():
        return Processor(empty_ns, lease_seconds=LEASE_SECONDS)

    first = start_processor()
    with send_background_traffic(empty_ns) as sent_decisions:
        wait_for_even_assignment(empty_ns, [first])
        second, third = start_processor(), start_processor()
        wait_for_even_assignment(empty_ns, [first, second, third])
        first.child.kill()
        assert second.terminate() == 0
        wait_for_even_assignment(empty_ns, [third])
        fourth = start_processor()
        wait_for_even_assignment(empty_ns, [third, fourth])
    empty_ns.wait_until_idle()

    assert [third.terminate(), fourth.terminate()] == [0, 0]
    assert_matches_fault_free_run(empty_ns, sent_decisions)


@pytest.mark.parametrize("flags", [(), ("--partitions", "0-1")], ids=["in a group", "pinned"])
def test_three_workers_for_two_partitions_reach_a_stable_assignment(ns, flags):
    workers = [Processor(ns, *flags, lease_seconds=LEASE_SECONDS) for _ in range(3)]
    with send_background_traffic(ns) as sent_decisions:
        wait_for_progress(ns) if flags else wait_for_even_assignment(ns, workers)
        wait_for_stable_assignment(ns, workers)
    ns.wait_until_idle()

    assert [worker.terminate() for worker in workers] == [0, 0, 0]
    assert_matches_fault_free_run(ns, sent_decisions)


@pytest.mark.parametrize("point", ["inside_copy", "after_commit"])
def test_a_peer_takes_over_from_a_suspended_owner_in_time_and_rebalances_later(ns, point):
    decisions = take_decisions(generate_mixed_traffic(), 2000)
    suspended_owner = Processor(ns, lease_seconds=LEASE_SECONDS, interrupt=(point, "SIGSTOP"))
    peer = Processor(ns, lease_seconds=LEASE_SECONDS)
    wait_until(lambda: set(read_lease_owner_pids(ns)) == {suspended_owner.pid, peer.pid})
    ns.send(decisions[:1500])
    suspended_owner.wait_for_interruption()

    wait_until(lambda: read_lease_owner_pids(ns) == [peer.pid] * 2, TAKEOVER_SECONDS)

    ns.wait_until_idle()
    sequences_before = read_committed_sequences(ns)
    suspended_owner.child.send_signal(signal.SIGCONT)
    wait_until(lambda: set(read_lease_owner_pids(ns)) == {suspended_owner.pid, peer.pid})
    assert read_committed_sequences(ns) == sequences_before
    ns.send(decisions[1500:])
    ns.wait_until_idle()
    assert [suspended_owner.terminate(), peer.terminate()] == [0, 0]
    assert_matches_fault_free_run(ns, decisions)
