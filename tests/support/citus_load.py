"""Keeps a namespace under load during a cluster fault, and checks the result."""

from contextlib import contextmanager

from orderlane import streams
from tests.support.baseline import assert_matches_fault_free_run
from tests.support.deployment import wait_until
from tests.support.fault_injection import read_outcome_end_offsets
from tests.support.processors import Processor
from tests.support.traffic import send_background_traffic

LEASE_SECONDS = 10


@contextmanager
def run_under_load(ns):
    """Runs traffic and one worker process around the block, and then asserts an exact result.

    Yields the `Processor`, which must survive the block.
    """
    options = "--workers=1", f"--partitions=0-{len(ns.partitions) - 1}"
    processor = Processor(ns, *options, lease_seconds=LEASE_SECONDS)
    with send_background_traffic(ns) as decisions:
        wait_for_outcomes(ns, ns.partitions)
        yield processor
        wait_for_outcomes(ns, ns.partitions)
    ns.wait_until_idle()
    assert processor.terminate() == 0
    assert_exact_result(ns, decisions)


def wait_for_outcomes(ns, partition_ids):
    """Waits until each of `partition_ids` publishes outcomes for records that are not yet sent.

    Reads only Kafka, so it works while any node is down.
    """
    sent_counts = ns.cluster.get_end_offsets(ns.settings.decisions_topic, partition_ids)

    def has_passed_sent_counts():
        published_counts = read_outcome_end_offsets(ns)
        return all(published_counts[key] > count for key, count in sent_counts.items())

    wait_until(has_passed_sent_counts)


def assert_exact_result(ns, decisions):
    """Asserts that the views, balances included, and the outcomes equal those of one server."""
    assert {outcome.status for outcome in ns.read_outcomes()}.isdisjoint({"parked", "dead_letter"})
    assert_matches_fault_free_run(ns, decisions)
    result = streams.rebuild(settings=ns.settings)
    assert (result.differences, result.unrestored) == ([], [])
