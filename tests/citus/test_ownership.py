"""A partition's owner and its shard can both change while decisions arrive."""

import signal

import pytest

from tests.support.baseline import assert_matches_fault_free_run
from tests.support.citus_load import run_under_load, wait_for_outcomes
from tests.support.citus_nodes import move_shard, read_shards
from tests.support.deployment import wait_until
from tests.support.processors import Processor, read_lease_owner_pids
from tests.support.traffic import generate_mixed_traffic, take_decisions


def test_an_owner_that_is_suspended_with_row_locks_on_a_worker_node_is_replaced(ns):
    decisions = take_decisions(generate_mixed_traffic(), 1000)
    ns.send(decisions)
    suspended = Processor(ns, "--partitions=0-1", interrupt=("before_commit", "SIGSTOP"))
    suspended.wait_for_interruption()

    successor = Processor(ns, "--partitions=0-1", lease_seconds=30)
    wait_until(lambda: read_lease_owner_pids(ns) == [successor.pid] * 2)
    ns.wait_until_idle()
    suspended.child.send_signal(signal.SIGCONT)

    assert (suspended.terminate(), successor.terminate()) == (0, 0)
    assert_matches_fault_free_run(ns, decisions)


@pytest.mark.timeout(400)
def test_a_shard_moves_under_load_by_replication_and_by_blocking_writes(empty_ns):
    ns = empty_ns
    ns.init()

    with run_under_load(ns):
        for mode in "auto", "block_writes":
            target = move_shard(ns, 0, mode)
            assert read_shards(ns)[0].node == target
            wait_for_outcomes(ns, ns.partitions)
